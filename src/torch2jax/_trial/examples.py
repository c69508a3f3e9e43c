"""Reads the example arguments and shapes that a user gives when wrapping."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from .._base import trees
from .._base.dtypes import shared_dtype
from .._compat import jax_api
from .._program.function import Function

DESCRIPTIONS = (*trees.ARRAYS, jax.ShapeDtypeStruct, torch.Size)


@dataclasses.dataclass(frozen=True)
class Example:
    """What an example argument tells us. It holds no tracer and no autograd history."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None  # As torch should see it.
    value: Any = None


def read_examples(function: Function, args: Sequence[Any], kwargs: Any) -> dict[Any, Example]:
    leaves, structure = trees.flatten_arguments(tuple(args), dict(kwargs or {}), DESCRIPTIONS)
    examples = {}
    for path, leaf in zip(trees.paths(structure), leaves, strict=True):
        if isinstance(leaf, torch.Size):
            examples[path] = Example(tuple(leaf), None)
            continue
        dtype: Any = shared_dtype(leaf.dtype, f"The example for {function.argument_label(path)}")
        if dtype == torch.int32 and not isinstance(leaf, Tensor) and not jax_api.x64_enabled():
            dtype = None  # JAX has no other way to say "an integer".
        value = leaf.detach() if isinstance(leaf, Tensor) else leaf
        empty = isinstance(leaf, jax_api.Tracer | jax.ShapeDtypeStruct) or getattr(
            leaf, "is_meta", False
        )
        examples[path] = Example(tuple(leaf.shape), dtype, None if empty else value)
    return examples


def without_values(output_shapes: Any) -> Any:
    """An array may stand for its shape, but it must not be held: it can be large, or a tracer."""
    leaves, structure = trees.flatten(output_shapes, (jax.Array,))
    return trees.builder(structure)([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves])
