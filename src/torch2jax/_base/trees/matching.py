"""Matches a tree against a known `Structure`: an option such as `batch_axes`, or a result."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from .flattening import ARRAYS
from .splitting import split
from .structure import Branch, Path, Static, Structure, count, describe, describe_path


def broadcast_prefix(
    prefix: Any, structure: Structure, is_leaf: Callable[[Any], bool], label: str
) -> list:
    """One entry of `prefix` for each array leaf of `structure`, as with `vmap`'s `in_axes`."""
    if is_leaf(prefix):
        return [prefix] * count(structure)
    if (children := _pairs(structure, prefix, every_object=False)) is None:
        raise ValueError(
            f"{label} is {prefix!r}, which does not fit {describe(structure)}. Give one entry for "
            "the whole value, or a container with one entry for each of its items."
        )
    entries = []
    for key, below, child in children:
        entries += broadcast_prefix(child, below, is_leaf, describe_path(label, (key,)))
    return entries


class Mismatch(Exception):
    """A tree is not the expected one. `path` says where."""

    def __init__(self, expected: Structure, found: Any) -> None:
        self.expected = "a tensor" if expected is None else describe(expected)
        if isinstance(found, ARRAYS):
            self.found = f"a {type(found).__name__}"
        else:
            parts = split(found, every_object=True)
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
    elif (children := _pairs(structure, value, every_object=True)) is None:
        raise Mismatch(structure, value)
    else:
        for key, below, child in children:
            try:
                collect(below, child, leaves)
            except Mismatch as mismatch:
                mismatch.path = (key, *mismatch.path)
                raise


def _pairs(structure: Structure, value: Any, every_object: bool) -> Iterable[Any] | None:
    """Each key of `structure`, with the child of both there. None if the two cannot be matched."""
    parts = None if isinstance(value, ARRAYS) else split(value, every_object)
    if parts is None or not isinstance(structure, Branch):
        return None
    (node, children), wanted = parts, structure.node
    # Any two sequences match by position, unless both have names for their items.
    are_sequences = issubclass(node.cls, (tuple, list)) and issubclass(wanted.cls, (tuple, list))
    by_position = are_sequences and range in (type(node.keys), type(wanted.keys))
    if not by_position and node.keys != wanted.keys:
        by_key = dict(zip(node.keys, children, strict=True))
        children = [by_key[key] for key in wanted.keys if key in by_key]
    if len(node.keys) == len(wanted.keys) == len(children):
        return zip(wanted.keys, structure.children, children, strict=True)
    return None
