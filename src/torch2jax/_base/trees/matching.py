"""Matches a tree against a known `Structure`: an option such as `batch_axes`, or a result."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .flattening import ARRAYS
from .splitting import split
from .structure import Branch, Container, Path, Static, Structure, count, describe, describe_path


def broadcast_prefix(
    prefix: Any, structure: Structure, is_leaf: Callable[[Any], bool], label: str
) -> list:
    """One entry of `prefix` for each array leaf of `structure`, as with `vmap`'s `in_axes`."""
    if is_leaf(prefix):
        return [prefix] * count(structure)
    parts = split(prefix, every_object=False)
    if parts is not None and isinstance(structure, Branch):
        children = _align(structure.node, *parts)
        if children is not None:
            return [
                entry
                for key, child, below in zip(
                    structure.node.keys, children, structure.children, strict=True
                )
                for entry in broadcast_prefix(child, below, is_leaf, describe_path(label, (key,)))
            ]
    raise ValueError(
        f"{label} is {prefix!r}, which does not fit {describe(structure)}. Give one entry for the "
        "whole value, or a container with one entry for each of its items."
    )


class Mismatch(Exception):
    """A tree is not the expected one. `path` says where."""

    def __init__(self, expected: Structure, found: Any) -> None:
        parts = None if isinstance(found, ARRAYS) else split(found, every_object=True)
        self.expected = "a tensor" if expected is None else describe(expected)
        if isinstance(found, ARRAYS):
            self.found = f"a {type(found).__name__}"
        else:
            self.found = describe(Static(found) if parts is None else Branch(parts[0], ()))
        self.path: Path = ()


def collect(structure: Structure, value: Any, leaves: list[torch.Tensor]) -> None:
    """Appends the tensors of `value`, which must match `structure`, static leaves included."""
    if structure is None:
        if not isinstance(value, torch.Tensor):
            raise Mismatch(structure, value)
        leaves.append(value)
    elif isinstance(structure, Static):
        # A device is expected to differ: the same trace serves all of them.
        if structure != Static(value) and not type(value) is type(structure.value) is torch.device:
            raise Mismatch(structure, value)
    else:
        parts = None if isinstance(value, ARRAYS) else split(value, every_object=True)
        children = None if parts is None else _align(structure.node, *parts)
        if children is None:
            raise Mismatch(structure, value)
        for key, below, child in zip(
            structure.node.keys, structure.children, children, strict=True
        ):
            try:
                collect(below, child, leaves)
            except Mismatch as mismatch:
                mismatch.path = (key, *mismatch.path)
                raise


def _align(wanted: Container, node: Container, children: Sequence[Any]) -> Sequence[Any] | None:
    """`children` in the order of `wanted`'s keys, or None if they cannot be matched up."""
    if node.keys == wanted.keys:
        return children
    if len(node.keys) != len(wanted.keys):
        return None
    if issubclass(node.cls, tuple | list) and issubclass(wanted.cls, tuple | list):
        return children
    by_key = dict(zip(node.keys, children, strict=True))
    return [by_key[k] for k in wanted.keys] if all(k in by_key for k in wanted.keys) else None
