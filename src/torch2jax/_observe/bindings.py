"""Notices a closure that changes within a trace, after a call that reads it.

The function reads its closure when it runs, not when it is traced. So the calls made in
`for s in scales: x = torch2jax(lambda t: t * s)(x)` would all see the last `s` under `jit`.
Freezing the closure at trace time is no cure, since users rely on each call seeing current values.
"""

import contextlib
import types
import weakref
from collections.abc import Iterator
from typing import Any

from .. import _core
from .._base.trees import Attribute
from .._base.warn import warn_once
from .._program.function import Function
from ..errors import ContractError, StateWarning
from .closure import Node
from .holders import Global
from .watch import Place, Watch, place_of


class Bindings:
    """Compares a function's closure at each of its calls in one trace, and at the trace's end."""

    def __init__(self, function: Function, own: set[Place]) -> None:
        """`own` is kept up to date with the places that the function changes itself."""
        self._function, self._own = function, own
        self.watch: Watch | None = None
        self.forget()

    def forget(self) -> None:
        self._last: tuple[weakref.ref, Watch, tuple[Any, ...]] | None = None
        self._changed: list[tuple[Node, Any, Any]] = []

    @contextlib.contextmanager
    def watching(self, trace: Any) -> Iterator[None]:
        """Goes around a call within `trace`, which is the outermost one."""
        self.check_within(trace)
        self.forget()
        yield  # Under eager differentiation the function runs here, and may change things itself.
        assert self.watch is not None
        readings = _core.read_watched(self.watch.probes)
        self._last = weakref.ref(trace, self._on_end), self.watch, readings

    def check_within(self, trace: Any) -> None:
        if self._last and self._last[0]() is trace:
            self.check()

    def check(self) -> None:
        name = self._function.name
        for node, key, _ in self._changed + self._differences():
            if place_of(node, key) in self._own or (id(node.value), None) in self._own:
                continue
            is_variable = type(node.value) in (Global, types.CellType)
            what = str(node.key).rpartition(".")[2] if is_variable else key
            assert self.watch is not None
            is_named = type(key) is Attribute and key in {"training", *self.watch.names}
            # If the function changes this object itself, a call that is still running may have.
            is_its_own = any(identity == id(node.value) for identity, _ in self._own)
            if is_variable or (is_named and not is_its_own):
                remedy = (
                    f"Pass the value as an argument, or bind it: `lambda x, {what}={what}: ...`."
                )
                if what == "training":
                    remedy = "Use wrap_module and its train= instead."
                raise ContractError(
                    f"{name} reads {str(what)!r}, which changed after the call was traced. The "
                    f"function runs later, so it would see the new value. {remedy}"
                )
            # Nothing shows whether the function reads this item, so the result may well be right.
            message = (
                f"{name} closes over {node.label(key)}, which changed after the call was traced. "
                "The function runs later, so it will see the new value. If it reads that value, "
                "pass it as an argument instead."
            )
            warn_once(self._function, message, StateWarning, topic="changed while tracing")

    def _on_end(self, _: weakref.ref) -> None:
        self._changed, self._last = self._differences(), None

    def _differences(self) -> list[tuple[Node, Any, Any]]:
        if (last := self._last) is None or _core.watched_unchanged(last[1].probes, last[2]):
            return []
        return last[1].differences(last[2])
