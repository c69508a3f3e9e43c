"""The tensors that a graph saves for its backward pass, when that pass is another call of XLA's."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ..._base.subclasses import plain_parts, recipe_for, wrapped_tensors
from ..._compat import torch_api
from . import memory


class _InputView(NamedTuple):
    """A saved tensor that lies in an input, as a recipe to find it in the next call's input."""

    input: int
    dtype: torch.dtype
    geometry: tuple[Any, ...]
    conj: bool
    neg: bool


class _Wrapper(NamedTuple):
    """A saved tensor subclass, such as a quantised weight, some of whose parts lie in inputs."""

    recipe: Any
    parts: dict[str, Any]


class SavedTensors:
    """The hooks that keep XLA's buffers out of a graph. They hold no reference to the graph."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.inputs: Sequence[Tensor] | None = inputs
        self._indices = {torch_api.storage_id(t): i for i, t in enumerate(inputs)}
        # Weakly, since a part of the graph that no result uses has gone by the end of the run.
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []
        self.count = 0

    def nbytes(self, contexts: Iterable[Any], except_in: Sequence[Tensor]) -> int:
        """The memory of the saved tensors, and of what the `contexts` of Functions hold."""
        storages = [reference() for reference in self._storages]
        self._storages.clear()
        others = {}
        for array in itertools.chain.from_iterable(map(memory.arrays_on, contexts)):
            if isinstance(array, Tensor):
                storages.append(torch_api.storage_of(torch_api.unwrapped(array)))
            else:
                others[id(array)] = array.nbytes
        free = {id(torch_api.storage_of(t)) for t in except_in}
        held = {id(s): s.nbytes() for s in storages if s is not None and id(s) not in free}
        return sum(held.values()) + sum(others.values())

    def run(self, run: Callable[[Any], list], tracked: Any, compiled: bool) -> list[Tensor]:
        """Runs the forward pass under the hooks. `torch.compile` must not trace them."""
        pack = torch.compiler.disable(self.pack) if compiled else self.pack
        try:
            with saved_tensors_hooks(pack, self.unpack):
                return run(tracked)
        finally:
            self.inputs = None

    def pack(self, t: Tensor) -> Any:
        if type(t) is not Tensor and any(
            torch_api.storage_id(part) in self._indices for part in wrapped_tensors(t)
        ):
            recipe = recipe_for("", t)
            return _Wrapper(recipe, {k: self.pack(p) for k, p in plain_parts("", t, recipe)})
        self.count += 1
        index = self._indices.get(torch_api.storage_id(t))
        if index is not None:
            geometry = t.shape, t.stride(), t.storage_offset()
            return _InputView(index, t.dtype, geometry, t.is_conj(), t.is_neg())
        if (storage := torch_api.storage_of(t)) is not None:
            self._storages.append(weakref.ref(storage))
        return t.detach(), torch_api.version(t)

    def unpack(self, packed: Any) -> Tensor:
        if type(packed) is _Wrapper:
            return packed.recipe.build("", {k: self.unpack(p) for k, p in packed.parts.items()})
        if type(packed) is not _InputView:
            tensor, version = packed
            if torch_api.version(tensor) != version:  # Hooks turn off torch's own check.
                raise RuntimeError(
                    f"A tensor of shape {tuple(tensor.shape)} that the gradient needs was modified "
                    "by an in-place operation after it was saved. Use the out-of-place form."
                )
            return tensor
        if self.inputs is None:
            raise RuntimeError("This graph belongs to a torch2jax call that has ended.")
        base = self.inputs[packed.input]
        if base.dtype != packed.dtype:
            base = base.new_empty(0, dtype=packed.dtype).set_(base.untyped_storage())
        view = base.as_strided(*packed.geometry)
        view = view.conj() if packed.conj else view
        return torch_api.lazily_negated(view) if packed.neg else view
