"""Tensor subclasses that wrap other tensors, as quantised weights do.

torch has a protocol, `__tensor_flatten__` and `__tensor_unflatten__`, that takes such a subclass
apart into plain tensors and puts it together again.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to rebuild one subclass tensor. It holds none of the tensor's data."""

    cls: Any
    parts: dict[str, "Recipe | None"]  # By attribute. A part may be a subclass in its turn.
    context: Any
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def build(self, name: str, plain: Mapping[str, Tensor]) -> Tensor:
        parts = {}
        for attribute, recipe in self.parts.items():
            key = f"{name}.{attribute}"
            parts[attribute] = plain[key] if recipe is None else recipe.build(key, plain)
        return self.cls.__tensor_unflatten__(parts, self.context, self.shape, self.stride)


def recipe_for(name: str, tensor: Any) -> Recipe | None:
    """None for a tensor that holds its own data."""
    cls = type(tensor)
    if cls.__torch_dispatch__ is Tensor.__torch_dispatch__:
        return None
    if not (hasattr(cls, "__tensor_flatten__") and hasattr(cls, "__tensor_unflatten__")):
        raise TypeError(
            f"{name!r} is a {cls.__name__}, a tensor subclass that cannot be taken apart into "
            "plain tensors. Give it __tensor_flatten__ and __tensor_unflatten__, or use "
            "torch2jax(module) and leave the weights in torch."
        )
    attributes, context = tensor.__tensor_flatten__()
    parts = {}
    for attribute in attributes:
        part = getattr(tensor, attribute)
        if not isinstance(part, Tensor):
            raise TypeError(
                f"{name!r} is a {cls.__name__} whose part {attribute!r} is no tensor, so JAX "
                "cannot hold it. Use torch2jax(module) and leave the weights in torch."
            )
        parts[attribute] = recipe_for(f"{name}.{attribute}", part)
    return Recipe(cls, parts, context, tuple(tensor.shape), tensor.stride())


def plain_parts(name: str, tensor: Tensor, recipe: Recipe | None) -> Iterator[tuple[str, Tensor]]:
    """The tensors that hold a tensor's data, with their keys."""
    if recipe is None:
        yield name, tensor
        return
    for attribute, inner in recipe.parts.items():
        yield from plain_parts(f"{name}.{attribute}", getattr(tensor, attribute), inner)


def wrapped_tensors(tensor: Tensor) -> list[Tensor]:
    """The plain tensors inside a subclass, at any depth. A plain tensor has none."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return []
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])  # type: ignore
    return [
        t for part in parts if isinstance(part, Tensor) for t in wrapped_tensors(part) or [part]
    ]
