"""Turns a whole tree into its arrays and its `Structure`, and back."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch

from ...errors import ContractError
from .splitting import split
from .structure import Branch, Deferred, Path, Static, Structure

MAX_DEPTH = 100
ARRAYS = (jax.Array, np.ndarray, torch.Tensor)


def flatten(
    tree: Any,
    leaf_types: tuple[type, ...] = ARRAYS,
    every_object: bool = False,
    native: type = jax.Array,
) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, leaf_types, lambda v: split(v, every_object, native), 0)


def flatten_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], leaf_types: tuple[type, ...] = ARRAYS
) -> tuple[list[Any], Branch]:
    """The arguments of a call, as the one tree `(args, kwargs)`."""
    if not kwargs and all(map(isinstance, args, itertools.repeat(leaf_types))):
        return list(args), _only_arrays(len(args))  # This saves a tenth of an eager call.
    leaves, structure = flatten((args, kwargs), leaf_types)
    assert isinstance(structure, Branch)
    return leaves, structure


@functools.cache
def _only_arrays(count: int) -> Any:
    return flatten(((np.empty(0),) * count, {}))[1]


def _flatten(value: Any, leaves: list, leaf_types: tuple, splitter: Any, depth: int) -> Structure:
    if type(value) not in (tuple, list, dict) and isinstance(value, leaf_types):
        leaves.append(value)
        return None
    parts = splitter(value)
    if parts is None:
        return Static(value)
    if depth > MAX_DEPTH:
        raise ContractError(
            f"An argument or result contains itself, or is nested more than {MAX_DEPTH} deep "
            f"(in a {type(value).__name__}). Pass a flatter structure, or close over the object."
        )
    node, children = parts
    below = [_flatten(c, leaves, leaf_types, splitter, depth + 1) for c in children]
    return Branch(node, tuple(below))


def builder(structure: Structure) -> Callable[[Sequence[Any]], Any]:
    """A function from leaves to the tree."""
    return lambda leaves: build(structure, iter(leaves))


def build(
    structure: Structure,
    leaves: Iterator[Any],
    static: Callable[[Any], Any] = lambda value: value,
    built: list[tuple[Path, Any]] | None = None,
    path: Path = (),
) -> Any:
    """The tree. Its static leaves go through `static`, and `built` collects its containers."""
    if structure is None:
        return next(leaves)
    if isinstance(structure, Static):
        value = structure.value
        return value.get() if isinstance(value, Deferred) else static(value)
    node, children = structure
    if any(children):
        below = zip(node.keys, children, strict=True)
        items = [build(child, leaves, static, built, (*path, key)) for key, child in below]
    else:  # Each call of a module builds a dict of all its weights, so this case must be quick.
        items = list(itertools.islice(leaves, len(children)))
    container = node.build(node, items)
    if built is not None:
        built.append((path, container))
    return container


def can_rebuild(value: Any) -> bool:
    """Whether `value` is a plain object, of which a tree of its attributes makes a true copy."""
    try:
        structure = flatten(value, (torch.Tensor,), every_object=True)[1]
    except ContractError:  # It contains itself.
        return False
    return isinstance(structure, Branch)
