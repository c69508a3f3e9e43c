"""Runs a function at trace time so that it leaves no trace, and undoes nothing of another thread's.

The function runs on a structural copy of its closure. Whatever differs between the copy and the
original afterwards is the function's own doing.

Classes, Python modules and tensors cannot be copied, nor can what they lead to, such as a global
that a method uses. Those objects are *shared* with the copy, and are put back afterwards. A change
to a shared object is the function's own if no other thread exists, if the new value holds one of
the run's tensors, or if the change comes again in a repeated run: see `private_view.py`.
"""

import contextlib
import io
import operator
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from .. import _core
from .._base import trees
from .._base.side_table import SideTable
from .._compat import torch_api
from .._program.function import Function
from .._program.signature import Inputs
from . import holders
from .closure import LARGE_ARRAY, Change, ClosureScan, Holder, Place
from .holders import GLOBAL_GENERATORS, Contents
from .private_view import PrivateView
from .structural_copy import copied_contents, copyable, structural_copy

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
        # The ids of the tensors whose `grad` or `requires_grad` the function has assigned.
        self.assigned_tensors: set[int] = set()
        self.changed_by_others: frozenset[Place] = frozenset()  # These changed between calls.
        self._copies: dict[int, Any] = {}
        self._has_run = False  # On these copies.
        self._old_ids: Any = self.closure.holders
        self.is_own_tensor: Callable[[Tensor], bool] = torch_api.is_fake  # Made by the run.
        self._view: PrivateView | None = None
        self._modules = [h for h in self.closure.named if h.is_in_module() and not self.is_reset(h)]

    def trial(
        self,
        run: Callable[[], T],
        is_own_tensor: Callable[[Tensor], bool] = torch_api.is_fake,
        on_copy: bool = True,
    ) -> T:
        """Calls `run`, which runs the function, and undoes it. It may do that up to three times."""
        self.is_own_tensor, self._on_copy, self._threads = is_own_tensor, on_copy, _threads()
        try:
            self._begin()
            try:
                result = run()
                self._view = self._view_of_doubts()
            except Exception:
                if (view := self._view_of_doubts()) is None:
                    raise
                self._view = view
            # Another thread can slip into the view, where NumPy releases the GIL. It is unlikely to
            # do that twice, so a change is the function's own only if it comes in two more runs.
            contested = None
            for _ in range(2 if self._view else 0):
                assert self._view is not None
                self.restart()
                with self._view.in_force():
                    result = run()
                self._view.places &= {change.place for change in self._view.changes()}
                found = self._view.contested
                contested = self._view.contested = {
                    place: found[place]
                    for place in found
                    if contested is None or place in contested
                }
                if not (self._view.places or contested):
                    break
            return result
        finally:
            self._undo()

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
        self,
        tensors: Sequence[Tensor],
        on_container: Callable[[trees.Path, Any], None] | None = None,
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return trees.build(self.inputs.structure, iter(tensors), self.copy_of, on_container)

    def run(self, tensors: Sequence[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._has_run = True
        with self.inputs.function.options.autocasting(tensors):
            return self.copy_of(self._fn)(*args, **kwargs)

    def copy_of(self, value: Any) -> Any:
        """The object that the function sees in place of one of the user's."""
        return self._copies.get(id(value), value)

    def original(self, value: Any) -> Any:
        """The inverse of `copy_of`."""
        if id(value) in self._old_ids and id(value) not in self.closure.holders:
            (identity,) = (i for i, made in self._copies.items() if made is value)
            return self.closure.holders[identity].value
        return value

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
            is_function = type(item) is types.FunctionType  # The scan omits most of a framework's.
            return id(item) in self._old_ids or (
                is_function and holders.in_framework(item.__module__)
            )

        return holders.walk(value, skip=is_old)

    def new_tensors(self, value: Any) -> list[Tensor]:
        return holders.tensors_among(self.new_objects(value))

    def changes(self) -> list[Change]:
        """What the function has changed since the closure was scanned."""
        found = []
        for identity, made in self._copies.items():
            holder = self.closure.holders[identity]
            before = copied_contents(holder.contents, self._copies)
            found += holder.changes(before, holders.read(made))
        return found + self._changes_to_originals()[0]

    def may_have_drawn(self) -> bool:
        """Whether a global generator of Python's or NumPy's has moved, on whichever thread."""
        generators = (self.closure.holders[id(g)] for g in GLOBAL_GENERATORS.values())
        return any(h.changes_so_far() for h in generators)

    def modules_changed(self) -> bool:
        """Whether any module's attributes or weights are other objects than they were."""
        for holder in self._modules:
            now = self.copy_of(holder.value)
            values = dict.values(now if issubclass(type(now), dict) else vars(now))
            if not all(map(operator.is_, map(self.copy_of, holder.contents.values), values)):
                return True
        return False

    def advanced_iterator(self) -> str | None:
        """The label of an iterator that a run may have advanced, which nothing can undo.

        Some, such as `itertools.cycle`, hide their position. Then it is enough that code names one.
        """
        for holder in self.closure.holders_of(Iterator):
            value, key = holder.value, holder.key
            is_used = holder.named and (
                type(key) is not trees.Attribute or key in self.closure.names
            )
            is_stuck = not (holders.can_write(value) or issubclass(type(value), io.IOBase))
            if is_used and is_stuck and (holders.hides_position(value) or holder.changes_so_far()):
                return holder.label()
        return None

    def reset_module(self) -> None:
        """Resets a module's weightless copy, as the end of any call does."""
        if self._module is not None:
            for identity, made in self._copies.items():
                if id(made) == identity:
                    holder = self.closure.holders[identity]
                    holder.restore(holder.contents, holder.changes_so_far())
            self._module.reset()

    def _begin(self) -> None:
        """A module's weightless copy needs no second copy, but must point at the other copies."""
        self._has_run = False
        if self._on_copy:
            if copyable not in self.closure.memo:
                self.closure.memo[copyable] = self._plan_copy()
            originals, rewritten = self.closure.memo[copyable]
            self._copies = structural_copy(originals, dict(rewritten))
        self._old_ids = self.closure.holders.keys() | set(map(id, self._copies.values()))

    def _plan_copy(self) -> tuple[list[Holder], dict[int, Any]]:
        found = copyable(self.closure)
        in_place = [h for h in found if self.is_reset(h) and holders.is_mutable(h.value)]
        copied = {id(h.value) for h in found} - {id(h.value) for h in in_place}
        rewritten = {
            id(h.value): h.value
            for h in in_place
            if not copied.isdisjoint(map(id, (*h.contents.keys, *h.contents.values)))
        }
        return [h for h in found if id(h.value) in copied or id(h.value) in rewritten], rewritten

    def _changes_to_originals(self) -> tuple[list[Change], list[Change]]:
        """The changes that are the function's own, and those that may be another thread's."""
        own: list[Change] = self._view.changes() if self._view else []
        doubtful: list[Change] = []
        known = {change.place for change in own}
        # A real call counts itself among XLA's calls.
        is_alone = self._threads[0] == int(not self.is_trial) and self._threads == _threads()
        for change in self.closure.changes():
            holder = change.holder
            # To import a module or define a class on first use is no state, and must stay.
            is_import = change.old is holders.ABSENT and holders.is_definition(change.new)
            if self.is_reset(holder):
                if id(holder.value) not in self._copies:  # Otherwise it is compared as a copy.
                    own.append(change)
            elif not (is_import or change.place in known):
                (own if is_alone or self._is_surely_own(change) else doubtful).append(change)
        return own, doubtful

    def _is_surely_own(self, change: Change) -> bool:
        holder, tensors = change.holder, self.new_tensors(change.new)
        if id(holder.value) in self.assigned_tensors or any(map(self.is_own_tensor, tensors)):
            return True
        # A real call cannot be repeated, so there it is enough that the code uses the entry.
        is_global_generator = holder.parent is None and change.holder.is_generator
        is_anothers = is_global_generator or change.place in self.changed_by_others
        return not (self.is_trial or is_anothers) and self.closure.is_used(holder, change.key)

    def _view_of_doubts(self) -> PrivateView | None:
        doubtful = [c for c in self._changes_to_originals()[1] if self.is_shared(c.holder)]
        doubtful = [change for change in doubtful if _can_swap(change.holder.value)]
        return PrivateView(doubtful) if doubtful else None

    def _undo(self) -> None:
        self.reset_module()
        own, doubtful = self._changes_to_originals()
        by_holder: dict[Holder, list[Change]] = {}
        for change in own:
            if holders.can_write(change.holder.value) and not self.is_reset(change.holder):
                by_holder.setdefault(change.holder, []).append(change)
        for holder, changes in by_holder.items():
            holder.restore(holder.contents, changes)
        left = [c for c in own if not holders.can_write(c.holder.value)]
        left += [c for c in doubtful if self.is_shared(c.holder) and not _can_swap(c.holder.value)]
        left += self._view.contested.values() if self._view else ()
        labels = (change.label for change in left if change.holder.named)
        self.not_undone = self.advanced_iterator() or next(labels, None)
        self._copies, self._view = {}, None


def _threads() -> tuple[int, Any]:
    """The number of other Python threads and calls from XLA, and the counts of calls so far."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    return len(others) + _core.active_calls(), _core.call_counts()


def _can_swap(value: Any) -> bool:
    is_large = type(value) is np.ndarray and value.nbytes > LARGE_ARRAY
    return holders.can_write(value) and not is_large


_latest_scan: SideTable[list[ClosureScan]] = SideTable("scan", lambda _: [])


def _scan(function: Function, roots: dict[str, Any], keep: bool) -> ClosureScan:
    """A library's model reaches many thousands of objects, and is traced again for each shape."""
    latest = _latest_scan[function]
    for scan in latest[:]:
        if scan.is_current_for(roots):
            return scan
    scan = ClosureScan(roots)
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
