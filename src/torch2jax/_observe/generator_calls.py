"""Sees a function seed, save or restore a `torch.Generator`.

With `rng=`, draws go to a private generator. A function that saves the global generator's state in
order to repeat a draw, as a reversible layer does, would then get other numbers the second time.
These methods are no operators, so no mode sees them. Python reports them to a profile function.
"""

import contextlib
import cProfile
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from .._compat import torch_api

_WRITES = {"manual_seed", "seed", "set_state", "set_offset", "graphsafe_set_state"}
_READS = {"get_state", "clone_state", "graphsafe_get_state"}


class GeneratorCalls:
    """Each set has the ids of generators."""

    def __init__(self) -> None:
        self.touched: set[int] = set()  # Its state was read or written.
        self.written: set[int] = set()
        self.seeded: set[int] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """It slows Python code, on this thread, to about half its speed."""
        before = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            if isinstance(before, cProfile.Profile):  # It is no function, so it must set itself.
                before.enable()
            else:
                sys.setprofile(before)

    def _on_event(self, frame: types.FrameType, event: str, method: Any) -> None:
        if event != "c_call" or type(getattr(method, "__self__", None)) is not torch.Generator:
            return
        if frame.f_globals.get("__name__", "").startswith("torch2jax."):
            return
        name, generator = method.__name__, torch_api.generator_id(method.__self__)
        if name in _READS | _WRITES:
            self.touched.add(generator)
        if name in _WRITES:
            self.written.add(generator)
        if name == "manual_seed":
            self.seeded.add(generator)
