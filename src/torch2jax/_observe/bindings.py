"""Notices a variable that is rebound in a trace, after a call that reads it.

The function reads its closure when it runs, not when it is traced. So the calls made in
`for s in scales: x = torch2jax(lambda t: t * s)(x)` would all see the last `s` under `jit`.
"""

import contextlib
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .._base import trees
from ..errors import ContractError
from .closure import ClosureScan, assigned_names, cell_contents, named_cells

_ABSENT = object()


class Bindings:
    """The variables and attributes that a function reads, watched for the length of one trace."""

    def __init__(self, function_name: str, closure: ClosureScan) -> None:
        self._name, self._functions = function_name, closure.of_type(types.FunctionType)
        attributes = closure.names | {"training"}
        modules = map(vars, closure.of_type(torch.nn.Module))
        self._variables: list[tuple[str, Any]] = [
            *((name, space) for space, names in closure.namespaces.values() for name in names),
            *((name, space) for space in modules for name in space if name in attributes),
            *named_cells(self._functions),
        ]
        self.forget()

    def forget(self) -> None:
        self._watch: tuple[weakref.ref, list[Any]] | None = None  # A trace, and the values in it.
        self._changed: set[str] = set()

    @contextlib.contextmanager
    def watching(self, trace: Any) -> Iterator[None]:
        """Goes around a call within `trace`, which is the outermost one."""
        watch = self._watch
        if watch and watch[0]() is trace:
            self.check()
        self.forget()
        yield  # Under eager differentiation the function runs here, and may change things itself.
        self._watch = weakref.ref(trace, self._on_end), self._values()

    def check(self) -> None:
        changed = self._changed | self._differences()
        # What the function assigns itself, such as a counter or a cache, is its own business.
        for name in sorted(changed and changed - assigned_names(self._functions)):
            remedy = (
                "Use wrap_module and its train= instead."
                if name == "training"
                else f"Pass the value as an argument, or bind it: `lambda x, {name}={name}: ...`."
            )
            raise ContractError(
                f"{self._name} reads {name!r}, which changed after the call was traced. The "
                f"function runs later, so it would see the new value. {remedy}"
            )

    def _on_end(self, _: weakref.ref) -> None:
        self._changed, self._watch = self._differences(), None

    def _values(self) -> list[Any]:
        return [
            (*cell_contents(home), _ABSENT)[0]
            if type(home) is types.CellType
            else home.get(name, _ABSENT)
            for name, home in self._variables
        ]

    def _differences(self) -> set[str]:
        if (watch := self._watch) is None:
            return set()
        return {
            name
            for (name, _), old, new in zip(self._variables, watch[1], self._values(), strict=True)
            if old is not new and not (type(old) is type(new) in trees.SCALARS and old == new)
        }
