"""Turns a whole tree into its arrays and its `Structure`, and back."""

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
    return leaves, _flatten(tree, leaves, leaf_types, every_object, native, 0)


def flatten_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], leaf_types: tuple[type, ...] = ARRAYS
) -> tuple[list[Any], Branch]:
    """The arguments of a call, as the one tree `(args, kwargs)`."""
    leaves, structure = flatten((args, kwargs), leaf_types)
    assert isinstance(structure, Branch)
    return leaves, structure


def _flatten(
    value: Any,
    leaves: list[Any],
    leaf_types: tuple[type, ...],
    every_object: bool,
    native: type,
    depth: int,
) -> Structure:
    if type(value) not in (tuple, list, dict) and isinstance(value, leaf_types):
        leaves.append(value)
        return None
    parts = split(value, every_object, native)
    if parts is None:
        return Static(value)
    if depth > MAX_DEPTH:
        raise ContractError(
            f"An argument or result contains itself, or is nested more than {MAX_DEPTH} deep "
            f"(in a {type(value).__name__}). Pass a flatter structure, or close over the object."
        )
    node, children = parts
    below = [_flatten(c, leaves, leaf_types, every_object, native, depth + 1) for c in children]
    return Branch(node, tuple(below))


def builder(structure: Structure) -> Callable[[Sequence[Any]], Any]:
    """A function from leaves to the tree. The walk over `structure` happens once, here."""
    return _builder(structure, 0)[0]


def _builder(structure: Structure, start: int) -> tuple[Callable[[Sequence[Any]], Any], int]:
    if structure is None:
        return (lambda leaves: leaves[start]), start + 1
    if isinstance(structure, Static):
        value = structure.value
        return (lambda _: value.get()) if isinstance(value, Deferred) else (lambda _: value), start
    node, children = structure
    build = node.build
    if all(child is None for child in children):
        stop = start + len(children)
        return (lambda leaves: build(node, leaves[start:stop])), stop
    parts, stop = [], start
    for child in children:
        part, stop = _builder(child, stop)
        parts.append(part)
    return (lambda leaves: build(node, [part(leaves) for part in parts])), stop


def build(
    structure: Structure,
    leaves: Iterator[Any],
    static: Callable[[Any], Any],
    on_container: Callable[[Path, Any], None] | None,
) -> Any:
    """Like `builder`, for one use. Static leaves go through `static`.

    `on_container` sees each container once the whole tree stands, since a parent completes a child
    that refers back to it.
    """
    built: list[tuple[Path, Any]] = []
    tree = _build(structure, leaves, static, built, ())
    if on_container is not None:
        for path, container in built:
            on_container(path, container)
    return tree


def _build(
    structure: Structure,
    leaves: Iterator[Any],
    static: Callable[[Any], Any],
    built: list,
    path: Path,
) -> Any:
    if structure is None:
        return next(leaves)
    if isinstance(structure, Static):
        value = structure.value
        return value.get() if isinstance(value, Deferred) else static(value)
    node, children = structure
    below = zip(node.keys, children, strict=True)
    value = node.build(node, [_build(c, leaves, static, built, (*path, k)) for k, c in below])
    built.append((path, value))
    return value


def can_rebuild(value: Any) -> bool:
    """Whether `value` is a plain object, of which a tree of its attributes makes a true copy."""
    try:
        structure = flatten(value, (torch.Tensor,), every_object=True)[1]
    except ContractError:  # It contains itself.
        return False
    return isinstance(structure, Branch)
