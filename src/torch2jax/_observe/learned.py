"""What has been learnt about a signature by running it. The signature itself never changes.

Observations hold only for the closure as it was when they were made: a module in eval mode shows
nothing of its dropout. So each set is kept with a watch on that closure, and a call that finds
the closure in no known state is observed again.
"""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _core
from .._base.side_table import SideTable
from .._compat import torch_api
from .._program.observations import Observations
from .._program.operand import Role
from .._program.policy import Policy, policy
from .._program.signature import Signature
from . import contract
from .bindings import Bindings
from .closure import Place
from .judge import Judge
from .sandbox import Sandbox
from .watch import ClosureWatch

_KNOWN_STATES = 4
# A place that has changed this often, such as a step number, is *volatile* and no longer watched.
# Calls then take the precautions for an unseen path, which cost less than observing every call.
_CHANGES_BEFORE_VOLATILE = 3
_ASSUMED_PURE: dict[str, Any] = {
    **dict.fromkeys(("carried_state", "effect", "filled_once", "not_undone")),
    "lost_argument_change": None,
    **dict.fromkeys(("leaves_at", "not_replaced"), ()),
}


@dataclasses.dataclass(frozen=True)
class _State:
    """One state of the closure, and how calls run in it."""

    watch: ClosureWatch | None
    observations: Observations | None
    policy: Policy
    copied_inputs: tuple[int, ...]


class Learned:
    """The tracing thread and XLA's threads both update this, by replacing whole attributes."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._own: set[Place] = set()  # The places that the function itself changes.
        # How often other code has changed each place.
        self.others_changes: collections.Counter[Place] = collections.Counter()
        self._volatile: set[Place] = set()
        self.unwatched: str | None = None  # The label of a volatile place.
        self._known: list[_State] = []
        self._device_types: set[str] = set()  # The kinds on which real calls have run.
        self.bindings = Bindings(signature.function, self._own)
        self.failed_calls = 0  # The calls that `on_error="nan"` absorbed.
        self.judge = Judge()  # For the real calls that are observed.
        self._settings_watch: ClosureWatch | None = None  # See `is_current_for_fusion`.
        # Whether the next observed call may have an effect that no earlier call has shown.
        self.may_have_new_effects = False
        self.observe_next_call = False
        self.transformations: set[str] = set()  # See `note_transformation`.
        self._adopt(self._state(None, None))

    def closure_changed(self) -> bool:
        """Whether the policy may have changed. If so, `policy` is now the one to follow."""
        if self.observe_next_call:
            self.observe_again()
            return True
        watch = self._current.watch
        if watch is None or _core.watched_unchanged(watch.probes, watch.readings):
            return False
        differences = watch.differences()
        if not differences:  # Only equal numbers have been assigned.
            watch.readings = _core.read_watched(watch.probes)
            return False
        for state in self._known:
            if state.watch is not None and state.watch.holds():
                self._enter(state)
                return True
        for place, change in {change.place: change for change in differences}.items():
            self.others_changes[place] += 1
            # A flag has only two states, so each is worth knowing.
            if (
                self.others_changes[place] >= _CHANGES_BEFORE_VOLATILE
                and type(change.old) is not bool
            ):
                self._volatile.add(place)
                self.unwatched = change.label
        if any(type(change.old) is not bool for change in differences):
            # Only flags are likely to change back, and old tensors must be let go.
            self._known = []
        self.observe_again()
        return True

    def note_device(self, device_type: str) -> None:
        """Under `jit`, the trial run may have been on another kind of device than the calls are."""
        if device_type not in self._device_types:
            self._device_types.add(device_type)
            if self.observations is not None and self.observations.device_type != device_type:
                self.observe_again()

    @property
    def watch(self) -> ClosureWatch | None:
        """It watches the closure as that was when the present policy was decided."""
        return self._current.watch

    def observe_again(self) -> None:
        if self.observations is not None:
            loops = self.policy.loop_always or self.policy.loop_for_derivatives
            is_second_look = self.observe_next_call and self.is_current() and not loops
            self.may_have_new_effects = not is_second_look
        self.observe_next_call = False
        state = self._state(None, None)
        if self.policy.has_overlapped or not self.policy.take_turns:
            unknown = dataclasses.replace(state.policy, has_overlapped=True)
            state = dataclasses.replace(state, policy=unknown)
        self._enter(state)

    def record(self, seen: Observations | None, sandbox: Sandbox | None = None) -> None:
        """Takes in what a run showed. `seen` is None if the results were declared, and none ran."""
        options = self._signature.function.options
        self._own.update(seen.own_places if seen else ())
        watch = ClosureWatch(sandbox, frozenset(self._own | self._volatile)) if sandbox else None
        self.bindings.watch = watch
        if seen is None:
            return
        if sandbox is not None:
            arrays = [
                h for h in sandbox.closure.holders_of(np.ndarray) if h.named and h.contents.keys
            ]
            read = (t for t in seen.closed_over if torch_api.storage_id(t) in seen.reads_at)
            arrays += sandbox.closure.tensors_in(read)
            self.bindings.arrays = [h for h in arrays if h.place(None) not in self._own]
            if options.fuse and sandbox.is_trial and self._own and not options.assume_pure:
                scratch = frozenset(place for place, _ in seen.leaves_at if place in self._own)
                self._settings_watch = ClosureWatch(sandbox, scratch)
        if options.assume_pure:
            seen = dataclasses.replace(seen, **_ASSUMED_PURE)
        if self._volatile or seen.carried_state:
            seen = dataclasses.replace(seen, covers_every_path=False)
        contract.check(self._signature.inputs, seen)
        state = self._state(watch, seen)
        self._known = [*self._known[1 - _KNOWN_STATES :], state]
        self._enter(state)
        self._warn()

    def note_transformation(self, name: str) -> None:
        """`name` is "trace" for any transformation, "derivative", or "recomputation"."""
        self.transformations.add(name)
        self._warn()

    def note_recomputation(self) -> None:
        """A derivative has found no graph, and is about to run the function again."""
        self.note_transformation("recomputation")
        if self.observe_next_call:  # This run will show whether the first one left any state.
            self.observe_again()
        if self.watch is not None and not self.watch.holds():
            for change in self.watch.differences()[:1]:
                contract.warn_of_changed_closure(self._signature.function, change.label)

    def is_current(self) -> bool:
        """Whether the closure is still in the state that the policy is for."""
        return self.watch is None or self.watch.holds()

    def is_current_for_fusion(self, traces_alike: Callable[[], bool]) -> bool:
        """Whether the values that a fused function has built in are still those of its closure.

        Some changes may or may not matter: one to an entry that no code mentions, such as another
        thread's counter, and one to a setting that the function would fill in itself. After those,
        `traces_alike` says whether new traces equal the old ones.
        """
        watches = [watch for watch in (self.watch, self._settings_watch) if watch is not None]
        if all(watch.holds() for watch in watches):
            return True
        readings = [_core.read_watched(watch.probes) for watch in watches]
        is_used = watches[0].closure.is_used
        if any(is_used(c.holder, c.key) for c in watches[0].differences()) or not traces_alike():
            return False
        for watch, now in zip(watches, readings, strict=True):
            watch.readings = now
        return True

    def _warn(self) -> None:
        if self.observations is not None:
            contract.warn_of_state(
                self._signature.function, self.observations, self.transformations
            )

    def _state(self, watch: ClosureWatch | None, seen: Observations | None) -> _State:
        inputs = self._signature.inputs
        decided = policy(seen, inputs.function.options)
        copied = decided.copied_inputs
        if copied is None:
            copied = frozenset(range(len(inputs.arguments)))
        if decided.copy_state:
            unchanged = {argument for _, argument in self._signature.forwarded}
            copied |= set(inputs.indices(Role.STATE)) - unchanged
        # A cast makes a copy anyway.
        return _State(watch, seen, decided, tuple(sorted(copied - set(inputs.casts))))

    def _enter(self, state: _State) -> None:
        had_policy = not self.policy.observe
        self._adopt(state)
        if had_policy:
            _core.clear_fast_paths()  # They were made for the old policy.

    def _adopt(self, state: _State) -> None:
        self._current, self.observations = state, state.observations
        self.copied_inputs = state.copied_inputs
        self.policy = state.policy
        if state.watch is not None:
            self.bindings.watch = state.watch


learned: SideTable[Learned] = SideTable("learned", Learned)
