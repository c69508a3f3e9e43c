"""Runs a function at trace time so that it leaves no trace, and undoes nothing of another thread's.

The function runs on a structural copy of its closure. Whatever differs between the copy and the
original afterwards is the function's own doing.

Classes, Python modules, tensors and sets cannot be copied, nor can what they lead to, such as a
global that a method uses. Those objects are *shared*, and the function's changes are put back.
Python does not say which thread made a change. So while other threads exist, the program decides:

- An entry that now holds one of the run's tensors is the function's.
- An entry that the function's code does not mention is another thread's, unless two runs give
  different results for which nothing else accounts.
- Any other entry is *in doubt*, since the function may only be reading what another thread writes.
  It is the function's if it changes again in a repeated trial: see `private_view.py`.
"""

import contextlib
import io
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from .. import _core
from .._base import trees
from .._base.side_table import SideTable
from .._base.trees import Attribute
from .._compat import thread_state, torch_api
from .._program.function import Function
from .._program.signature import Inputs
from . import holders
from .changes import Change, Holder, Place, undo
from .closure import LARGE_ARRAY, ClosureScan
from .holders import GLOBAL_GENERATORS, Contents
from .private_view import PrivateView
from .structural_copy import copied_contents, copyable, mutable_base, structural_copy

T = TypeVar("T")


class Sandbox:
    """A function and its static arguments, with a record of all the objects that they can reach."""

    def __init__(self, inputs: Inputs, module: Any, is_trial: bool) -> None:
        """`module` is the `ObservedModule` that runs in place of a wrapped module."""
        function = inputs.function
        self.inputs, self._module, self.is_trial = inputs, module, is_trial
        self._fn = function.fn if module is None else module
        roots = {function.name: function.fn} if module is None else module.roots()
        has_objects = False  # A scan that is kept must not keep an argument alive.
        for path, value in trees.static_leaves(inputs.structure):
            has_objects |= type(value) not in trees.SCALARS
            is_deferred = isinstance(value, trees.Deferred)
            roots[function.argument_label(path)] = value.fixed if is_deferred else value
        self._threads = _threads()
        self.closure = _scan(function, roots | GLOBAL_GENERATORS, keep=not has_objects)
        self.not_undone: str | None = None  # The label of a change that a trial had to leave.
        self.is_own_tensor: Callable[[Tensor], bool] = torch_api.is_fake  # Made by the run.
        self.changed_by_others: set[Place] = set()  # Places that changed between its calls.
        # What `changes` has put down to other threads, and what is in doubt, in any run so far. A
        # second run may take back the change that the first has made, as when it flips a flag.
        self.unexplained: dict[Place, Change] = {}
        self.doubts: dict[Place, Change] = {}
        # The global generator's state from before a run in which some thread seeded it.
        self.state_before_seed: Tensor | None = None
        self._view: PrivateView | None = None  # Of the entries that are in doubt.
        self._copies: dict[int, Any] = {}  # By the id of each original.
        self._originals: dict[int, Holder] = {}  # By the id of each copy.
        self._has_run = False  # On these copies.

    def trial(
        self,
        run: Callable[[], T],
        is_own_tensor: Callable[[Tensor], bool] = torch_api.is_fake,
        on_copy: bool = True,
    ) -> T:
        """Calls `run`, which runs the function, and undoes it. A doubt takes up to three runs."""
        self.is_own_tensor, self._threads = is_own_tensor, _threads()
        # Methods that were not scanned may know an original, and would not recognise its copy.
        self._on_copy = on_copy and not self.closure.data_only
        self.unexplained, self.doubts = {}, {}
        try:
            self._begin()
            try:
                result = run()
            except Exception:
                if not (doubts := self._doubts()):
                    raise
            else:
                doubts = self._doubts()
            return self._settle(doubts, run) if doubts else result
        finally:
            self._undo()

    def _doubts(self) -> list[Change]:
        found = *self.doubts.values(), *self._changes_to_originals()[1]
        return [change for change in found if _can_swap(change.holder)]

    def _settle(self, doubts: list[Change], run: Callable[[], T]) -> T:
        """Another thread can slip into the view, where NumPy releases the GIL. It is unlikely to do
        that twice, so a change is the function's own only if it comes in two more runs."""
        self.restart()  # First, or the view would take what this undoes for another thread's work.
        view = self._view = PrivateView(doubts)
        contested = None
        for _ in range(2):
            self.restart()
            self.unexplained = {}
            with view.in_force():
                result = run()
            view.places = view.own_places()
            if contested is not None:
                view.contested = {p: c for p, c in view.contested.items() if p in contested}
            if not (view.places or view.contested):
                break
            contested = view.contested
        return result

    def restart(self) -> None:
        """Within `trial`, takes the closure back to its start, for another run of the function."""
        if self._has_run:
            view, self._view = self._view, None
            self._undo()
            self._begin()
            if view is not None:
                view.restart()
            self._view = view

    def arguments(
        self, tensors: Sequence[Tensor], built: list[tuple[trees.Path, Any]] | None = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return trees.build(self.inputs.structure, iter(tensors), self.copy_of, built)

    def run(self, tensors: Sequence[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._has_run = True
        with self.inputs.function.options.autocasting(tensors):
            return self.copy_of(self._fn)(*args, **kwargs)

    def copy_of(self, value: Any) -> Any:
        """The object that the function sees in place of one of the user's."""
        return self._copies.get(id(value), value)

    def original(self, value: Any) -> Any:
        """The inverse of `copy_of`."""
        return self._originals[id(value)].value if id(value) in self._originals else value

    def is_reset(self, holder: Holder) -> bool:
        """Whether this is part of a module's weightless copy, which is reset after each call."""
        return self._module is not None and self._module.owns(holder.value)

    def is_shared(self, holder: Holder) -> bool:
        """Whether the function runs on this very object, which the user can see too."""
        return id(holder.value) not in self._copies and not self.is_reset(holder)

    def replaced_weights(self) -> frozenset[int]:
        """The indices of the parameters in whose place a module has put other tensors."""
        keys, operands = self._module.replaced if self._module else (), self.inputs.operands
        return frozenset(i for i in self.inputs.parameters if operands[i].key in keys)

    def new_objects(self, value: Any) -> list[tuple[Any, Contents]]:
        """What `value` leads to, short of the objects that were there before the run."""

        def is_old(item: Any) -> bool:
            if type(item) is types.FunctionType and holders.in_framework(item.__module__):
                return True  # The scan omits most of a framework's.
            return id(item) in self.closure.holders or id(item) in self._originals

        return holders.walk(value, skip=is_old)

    def new_tensors(self, value: Any) -> list[Tensor]:
        return holders.tensors_among(self.new_objects(value))

    def changes(self) -> list[Change]:
        """What the function has changed since the closure was scanned, or seems to have."""
        own, doubtful, others = self._changes_to_originals()
        # A real call cannot be repeated, so there it is enough that the code mentions the entry.
        (others if self.is_trial else own).extend(doubtful)
        self.unexplained |= {change.place: change for change in others}
        self.doubts |= {change.place: change for change in doubtful}
        found = []
        for holder in self._originals.values():
            before = copied_contents(holder.contents, self._copies)
            found += holder.changes(before, holders.read(self.copy_of(holder.value)))
        return found + own

    def advanced_iterator(self) -> str | None:
        """The label of an iterator that a run may have advanced, which nothing can undo.

        Some, such as `itertools.cycle`, hide their position. Then it is enough that code names one.
        """
        for holder in self.closure.holders_of(Iterator):
            cls, key = type(holder.value), holder.key
            is_used = holder.named and (type(key) is not Attribute or key in self.closure.names)
            is_stuck = holders.cannot_rewind(cls) and not issubclass(cls, io.IOBase)
            if is_used and is_stuck and (holders.hides_position(cls) or holder.changes_so_far()):
                return holder.label()
        return None

    def reset_module(self) -> None:
        """Resets a module's weightless copy, as the end of any call does."""
        if self._module is not None:
            in_place = (h for identity, h in self._originals.items() if id(h.value) == identity)
            undo([change for holder in in_place for change in holder.changes_so_far()])
            self._module.reset()

    def _begin(self) -> None:
        self._has_run = False
        if self._on_copy:
            if copyable not in self.closure.memo:
                self.closure.memo[copyable] = self._plan_copy()
            originals, in_place = self.closure.memo[copyable]
            self._copies = structural_copy(originals, dict(in_place))
            self._originals = {id(c): self.closure.holders[i] for i, c in self._copies.items()}

    def _plan_copy(self) -> tuple[list[Holder], dict[int, Any]]:
        """A module's weightless copy needs no second copy, but must point at the other copies."""
        found = copyable(self.closure)
        copied = {
            id(h.value) for h in found if not (self.is_reset(h) and mutable_base(type(h.value)))
        }
        found = [h for h in found if copied & set(map(id, itertools.chain([h.value], *h.contents)))]
        return found, {id(h.value): h.value for h in found if id(h.value) not in copied}

    def _changes_to_originals(self) -> tuple[list[Change], ...]:
        """The changes that are the function's own, those in doubt, and those of other threads."""
        own, doubtful, others = list[Change](), list[Change](), list[Change]()
        may_be_own: dict[Place, bool] = {}  # All the new items of a long list are at one place.
        own += self._view.changes() if self._view else ()
        settled = {change.place for change in own}
        is_alone = self.is_alone()
        for change in self.closure.changes():
            holder = change.holder
            if self.is_reset(holder):
                if id(holder.value) not in self._copies:  # `changes` compares the copies.
                    own.append(change)
            elif change.place in settled:
                continue
            elif change.old is holders.ABSENT and holders.is_definition(change.new):
                continue  # To import a module or define a class on first use is no state.
            elif is_alone or self._holds_own_tensor(change.new):
                own.append(change)
            elif id(holder.value) not in self._copies:
                if change.place not in may_be_own:
                    may_be_own[change.place] = self._may_be_own(change)
                (doubtful if may_be_own[change.place] else others).append(change)
        return own, doubtful, others

    def is_alone(self) -> bool:
        """Whether no other thread or call can have run. A real call counts itself as a call."""
        return self._threads[0] == int(not self.is_trial) and self._threads == _threads()

    def _holds_own_tensor(self, value: Any) -> bool:
        return any(map(self.is_own_tensor, self.new_tensors(value)))

    def _may_be_own(self, change: Change) -> bool:
        holder = change.holder
        if change.place in self.changed_by_others:
            return False
        if holder.is_generator and holder.parent is None:  # A real call cannot be repeated.
            return self.is_trial and self.closure.may_draw_from(holder.value)
        return self.closure.data_only or self.closure.is_spelt(holder, change.key)

    def _undo(self) -> None:
        self.reset_module()
        own, doubtful, _ = self._changes_to_originals()
        if self._view is not None:  # The first trial has made its changes outside the view.
            places = self._view.own_places()
            own += (change for change in self.closure.changes() if change.place in places)
        stuck = {c.holder for c in own if holders.cannot_rewind(type(c.holder.value))}
        stuck |= set(filter(self._spares_others_items, {c.holder for c in own}))
        undo(c for c in own if not (c.holder in stuck or self.is_reset(c.holder)))
        left = [change for change in own if change.holder in stuck]
        left += [change for change in doubtful if not _can_swap(change.holder)]
        left += self._view.contested.values() if self._view else ()
        labels = (c.label for c in left if c.holder.named and not c.holder.is_generator)
        self.not_undone = self.advanced_iterator() or next(labels, None)
        self._copies, self._originals, self._view = {}, {}, None

    def _spares_others_items(self, holder: Holder) -> bool:
        """A sequence is undone as a whole, which would lose what another thread has put in it. So
        if it has more new items than the function accounts for, only the run's tensors go."""
        is_sequence = issubclass(type(holder.value), holders.SEQUENCES)
        if not (is_sequence and self.is_shared(holder)) or self.is_alone():
            return False
        added = holder.added_in(holders.read(holder.value))
        repeated = self._view.added_to(holder) if self._view else []
        own, own_repeated = (list(filter(self._holds_own_tensor, x)) for x in (added, repeated))
        if len(added) - len(own) <= len(repeated) - len(own_repeated):
            return False
        holders.remove(holder.value, own)
        return True


def _can_swap(holder: Holder) -> bool:
    is_large = type(holder.value) is np.ndarray and holder.value.nbytes > LARGE_ARRAY
    return not (is_large or holders.cannot_rewind(type(holder.value)))


def _threads() -> tuple[int, Any]:
    """The number of other Python threads and calls from XLA, and the counts of calls so far."""
    return thread_state.other_threads() + _core.active_calls(), _core.call_counts()


_latest_scan: SideTable[list[ClosureScan]] = SideTable("scan", lambda _: [])


def _scan(function: Function, roots: dict[str, Any], keep: bool) -> ClosureScan:
    """A library's model reaches many thousands of objects, and is traced again for each shape."""
    latest, options = _latest_scan[function], function.options
    for scan in latest[:]:
        if scan.is_current_for(roots):
            return scan
    is_thorough = options.builds_closure_in
    scan = ClosureScan(roots, options.assume_pure and not is_thorough, is_thorough)
    latest[:] = [scan] if keep and not scan.holds_much_memory() else []
    return scan


@contextlib.contextmanager
def opened(inputs: Inputs, is_trial: bool = True) -> Iterator[Sandbox]:
    """A sandbox for the function as it is now."""
    function: Any = inputs.function
    if function.module is None:
        yield Sandbox(inputs, None, is_trial)
    else:
        with function.fn.observed(function.mode(inputs.structure), is_trial) as module:
            yield Sandbox(inputs, module, is_trial)
