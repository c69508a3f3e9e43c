"""Notices, and can undo, what a run changes in the Python state that the function reaches."""

import collections
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .closure import ClosureScan, assigned_names, cell_contents, named_cells

_ABSENT = object()


class Snapshot:
    """Modules are restored whole. Elsewhere only entries that hold the run's tensors are, because
    another thread may have made any other change; `undo_the_rest` goes further."""

    def __init__(self, closure: ClosureScan) -> None:
        self.modules = closure.of_type(torch.nn.Module)
        owned = {id(vars(m)) for m in self.modules}
        owned |= {id(v) for m in self.modules for v in vars(m).values() if isinstance(v, dict)}
        tables = closure.of_type(dict) + [n for n, _ in closure.namespaces.values()]
        self._tables = [(t, _items(t), id(t) in owned) for t in tables]
        self._closure = closure
        self._lists = [(s, list(s)) for s in closure.of_type(list | collections.deque)]
        self._cells = [(c, cell_contents(c)) for c in closure.of_type(types.CellType)]
        self._grads = [
            (t, t.grad) for t in closure.of_type(Tensor) if t.is_leaf and t.requires_grad
        ]

    def modules_changed(self) -> bool:
        return any(_changes(table, saved) for table, saved, owned in self._tables if owned)

    def review(self, from_run: Callable[[Tensor], bool], undo: bool) -> tuple[bool, bool]:
        """Whether the run replaced shared values, and whether it stored any of its tensors."""

        def tainted(value: Any) -> bool:
            return any(
                from_run(t) for t in ClosureScan(value, every_attribute=True).of_type(Tensor)
            )

        replaced = stored = False
        for table, saved, owned in self._tables:
            changes = _changes(table, saved)
            dirty = bool(changes) and any(map(tainted, map(_items(table).get, changes)))
            stored |= dirty
            if changes and (owned or dirty):
                replaced |= owned or any(key in saved for key in changes)
                for key in changes if undo else ():
                    self._restore(table, saved, key)
        for sequence, before in self._lists:
            old = {id(item) for item in before}
            dirty_at = [i for i, v in enumerate(list(sequence)) if id(v) not in old and tainted(v)]
            stored |= bool(dirty_at)
            in_place = len(sequence) == len(before)
            replaced |= bool(dirty_at) and in_place
            for i in reversed(dirty_at) if undo else ():
                if in_place and not isinstance(sequence, collections.deque):
                    sequence[i] = before[i]
                else:
                    del sequence[i]
        cells = [(c, old) for c, old in self._cells if not _same(cell_contents(c), old)]
        if any(tainted(cell_contents(cell)) for cell, _ in cells):
            replaced = stored = True
            for cell, contents in cells if undo else ():
                _refill(cell, contents)
        for tensor, grad in self._grads:
            if undo and tensor.grad is not grad and tainted(tensor.grad):
                tensor.grad = grad
        return replaced, stored

    def undo_the_rest(self, containers: bool) -> None:
        """Restores each variable and attribute that the function assigns to.

        With `containers`, every dict and list too. That is only safe if its calls take turns.
        """
        functions = self._closure.of_type(types.FunctionType)
        names = assigned_names(functions)
        for table, saved, _ in self._tables:
            for key in _changes(table, saved):
                if key in names if id(table) in self._closure.namespaces else containers:
                    self._restore(table, saved, key)
        for sequence, before in self._lists if containers else ():
            if not _same(list(sequence), before):
                sequence.clear()
                sequence.extend(before)
        assigned = {id(cell) for name, cell in named_cells(functions) if name in names}
        for cell, contents in self._cells:
            if id(cell) in assigned and not _same(cell_contents(cell), contents):
                _refill(cell, contents)

    def _restore(self, table: Any, saved: dict[Any, Any], key: Any) -> None:
        cls = self._closure.classes.get(id(table))  # A class's namespace is read-only.
        if cls and key in saved:
            setattr(cls, key, saved[key])
        elif cls:
            delattr(cls, key)
        elif key in saved:
            table[key] = saved[key]
        else:
            del table[key]


def _refill(cell: types.CellType, contents: list[Any]) -> None:
    if contents:
        cell.cell_contents = contents[0]
    else:
        del cell.cell_contents


def _items(table: Any) -> dict[Any, Any]:
    """A copy of a dict, or of a class's namespace, that runs none of a subclass's code."""
    return dict(dict.items(table) if isinstance(table, dict) else table)


def _same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))


def _changes(table: dict[Any, Any], saved: dict[Any, Any]) -> list[Any]:
    now = _items(table)
    return [k for k in {**saved, **now} if now.get(k, _ABSENT) is not saved.get(k, _ABSENT)]
