"""What has been learnt about a signature by running it. The signature itself never changes.

Observations hold only for the closure as it was when they were made: a module in eval mode shows
nothing of its dropout. So each set is kept with a watch on that closure, and a call that finds
the closure in no known state is observed again.
"""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

from .. import _core
from .._base.side_table import SideTable
from .._program.observations import Observations
from .._program.operand import Role
from .._program.policy import Policy, policy
from .._program.signature import Signature
from . import contract, handovers
from .bindings import Bindings
from .changes import Place
from .judge import Judge
from .sandbox import Sandbox
from .watch import ClosureWatch, watch_closure

_KNOWN_STATES = 4
# A place that has changed this often, such as a step number, is *volatile* and no longer watched.
# Calls then take the precautions for an unseen path, which cost less than observing every call.
_CHANGES_BEFORE_VOLATILE = 3
_EXCUSED = ("carried_state", "effect", "filled_once", "not_undone", "lost_argument_change")
_ASSUMED_PURE: dict[str, Any] = {**dict.fromkeys(_EXCUSED), "leaves_at": (), "not_replaced": ()}


class Learned:
    """The tracing thread and XLA's threads both update this, by replacing whole attributes."""

    def __init__(self, signature: Signature) -> None:
        self._signature, self._function = signature, signature.function
        self._own: set[Place] = set()  # The places that the function itself changes.
        # How often other code has changed each place.
        self.others_changes: collections.Counter[Place] = collections.Counter()
        self._volatile: set[Place] = set()
        self.unwatched: str | None = None  # The label of a volatile place.
        # The states that the closure has had, each with how calls run in it.
        self._known: list[tuple[Policy, Observations, ClosureWatch | None]] = []
        self._device_types: set[str] = set()  # The kinds on which real calls have run.
        self.bindings = Bindings(self._function, self._own)
        self.failed_calls = 0  # The calls that `on_error="nan"` absorbed.
        self.judge = Judge()  # For the real calls that are observed.
        self._settings_watch: ClosureWatch | None = None  # See `is_current_for_fusion`.
        # Whether the next observed call may have an effect that no earlier call has shown.
        self.may_have_new_effects = False
        self.observe_next_call = False
        self._transformations: set[str] = set()  # See `note_transformation`.
        self.policy = policy(None, self._function.options)
        self._enter(self.policy)

    def closure_changed(self) -> bool:
        """Whether the policy may have changed. If so, `policy` is now the one to follow."""
        if self.observe_next_call:
            self.observe_again()
            return True
        if (watch := self.watch) is None or _core.watched_unchanged(watch.probes, watch.readings):
            return False
        if not (differences := watch.differences()):  # Only equal numbers have been assigned.
            watch.readings = _core.read_watched(watch.probes)
            return False
        for known in self._known:
            if known[2] is not None and known[2].holds():
                self._enter(*known)
                return True
        self.others_changes.update({change.place for change in differences})
        for change in differences:
            if type(change.old) is not bool:  # A flag has two states, and each is worth knowing.
                self._known = []  # Other values seldom come back, and old tensors must be let go.
                if self.others_changes[change.place] >= _CHANGES_BEFORE_VOLATILE:
                    self._volatile.add(change.place)
                    self.unwatched = change.label
        self.observe_again()
        return True

    def note_device(self, device_type: str) -> None:
        """Under `jit`, the trial run may have been on another kind of device than the calls are."""
        if device_type not in self._device_types:
            self._device_types.add(device_type)
            if self.observations is not None and self.observations.device_type != device_type:
                self.observe_again()

    def observe_again(self) -> None:
        old = self.policy
        if self.observations is not None:
            loops = old.loop_always or old.loop_for_derivatives
            is_second_look = self.observe_next_call and self.is_current() and not loops
            self.may_have_new_effects = not is_second_look
        self.observe_next_call = False
        unknown = policy(None, self._function.options)
        has_overlapped = old.has_overlapped or not old.take_turns
        self._enter(dataclasses.replace(unknown, has_overlapped=has_overlapped))

    def record(self, seen: Observations | None, sandbox: Sandbox | None = None) -> None:
        """Takes in what a run showed. `seen` is None if the results were declared, and none ran."""
        options, watch = self._function.options, None
        self._own.update(seen.own_places if seen else ())
        ignored = frozenset(self._own | self._volatile)
        if sandbox is not None:
            watch = self.bindings.watch = watch_closure(sandbox, ignored)
        if seen is None:
            return
        if sandbox is not None:
            self.bindings.note_arrays(seen)
            if options.fuse and sandbox.is_trial and self._own and not options.assume_pure:
                scratch = frozenset(place for place, _ in seen.leaves_at if place in self._own)
                self._settings_watch = watch_closure(sandbox, scratch)
        if options.assume_pure:
            seen = dataclasses.replace(seen, **_ASSUMED_PURE)
        if self._volatile or seen.carried_state:
            seen = dataclasses.replace(seen, covers_every_path=False)
        contract.check(self._signature.inputs, seen)
        handovers.check_lost_writes(self._function, seen)
        state = policy(seen, options), seen, watch
        self._known = [*self._known[1 - _KNOWN_STATES :], state]
        self._enter(*state)
        contract.warn_of_state(self._function, seen, self._transformations)

    def use_global_generator(self, on_cpu: bool) -> None:
        """A call has shown that the function seeds or rewinds torch's generator on some path."""
        seen, watch = self.observations, self.watch
        if seen is not None:
            seen = dataclasses.replace(seen, draws=True, uses_global_generator=True)
            self._known = [(policy(seen, self._function.options), seen, watch)]
            self._enter(*self._known[0])
            if seen.generators or not on_cpu:  # Otherwise a key gives the numbers that it gave.
                contract.warn(self._function, "other numbers", "torch's own generators")

    def note_transformation(self, name: str) -> None:
        """`name` is "trace" for any transformation, "derivative", or "recomputation"."""
        self._transformations.add(name)
        if (seen := self.observations) is not None:
            contract.warn_of_state(self._function, seen, self._transformations)

    def note_recomputation(self) -> None:
        """A derivative has found no graph, and is about to run the function again."""
        self.note_transformation("recomputation")
        if self.observe_next_call:  # This run will show whether the first one left any state.
            self.observe_again()
        if (watch := self.watch) is not None:
            used = (c.label for c in watch.differences() if watch.closure.is_used(c.holder, c.key))
            contract.warn(self._function, "changed since", next(used, None))

    def is_current(self) -> bool:
        """Whether the closure is still in the state that the policy is for."""
        return (watch := self.watch) is None or watch.holds()

    def is_current_for_fusion(self, traces_alike: Callable[[], bool], in_call: bool) -> bool:
        """Whether the values that a fused function has built in are still those of its closure.

        Some changes may or may not matter: one to an entry that no code mentions, such as another
        thread's counter, and one to a setting that the function would fill in itself. After those,
        `traces_alike` says whether new traces equal the old ones. Within one call, whose trial
        has been run, that decides for any change.
        """
        watches = [watch for watch in (self.watch, self._settings_watch) if watch is not None]
        if all(watch.holds() for watch in watches):
            return True
        if in_call:
            return traces_alike()
        readings = [_core.read_watched(watch.probes) for watch in watches]
        changes = watches[0].differences()
        if any(watches[0].closure.is_spelt(c.holder, c.key) for c in changes) or not traces_alike():
            return False
        for watch, now in zip(watches, readings, strict=True):
            watch.readings = now
        return True

    def _enter(
        self, decided: Policy, seen: Observations | None = None, watch: ClosureWatch | None = None
    ) -> None:
        """`watch` has the closure as it was when the function showed what is in `seen`."""
        inputs, copied = self._signature.inputs, decided.copied_inputs
        if copied is None:
            copied = frozenset(range(len(inputs.arguments)))
        if decided.copy_state:
            unchanged = {argument for _, argument in self._signature.forwarded}
            copied |= set(inputs.indices(Role.STATE)) - unchanged
        self.copied_inputs = tuple(sorted(copied - set(inputs.casts)))  # A cast is a copy anyway.
        had_policy = not self.policy.observe
        self.watch, self.observations, self.policy = watch, seen, decided
        if watch is not None:
            self.bindings.watch = watch
        if had_policy:
            _core.clear_fast_paths()  # The fast paths were made for the old policy.


learned: SideTable[Learned] = SideTable("learned", Learned)
