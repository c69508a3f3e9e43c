"""A `Structure` is a tree without its arrays. This file defines it, with its queries."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

Path = tuple[Any, ...]  # The keys that lead from the root of a tree to one place in it.


class Attribute(str):
    """A key that is an attribute's name rather than an item's."""


class Static:
    """A leaf that is not an array: compared by type and value, or by identity if unhashable."""

    __slots__ = ("key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        if isinstance(value, float | complex | np.inexact | slice):
            token: Any = repr(value)  # Tells 0.0 from -0.0, and makes nan equal itself.
        elif isinstance(value, torch.nn.Module):
            token = id(value)  # Two that compare equal may still hold different weights.
        elif isinstance(value, set):
            self.value, token = set(value), frozenset(value)
        else:
            try:
                hash(value)
                token = value
            except TypeError:
                token = id(value)
        self.key = (type(value), token)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.key == other.key


class Deferred:
    """A static leaf whose value is made anew each time that its tree is built."""

    fixed: Any = None  # The one value to use instead, if there is one.

    def get(self) -> Any:
        raise NotImplementedError


class Container(NamedTuple):
    """One list, dict or object of a tree, without its children."""

    build: Callable[["Container", list[Any]], Any]  # Makes the real container from its children.
    cls: type
    keys: Sequence[Any]
    extra: Any = None  # Whatever else `build` needs.


class Branch(NamedTuple):
    """A container, with the structure of each of its children."""

    node: Container
    children: tuple["Structure", ...]


# A tree without its arrays. None marks where an array goes.
Structure = Branch | Static | None


def walk(structure: Structure, path: Path = ()) -> Iterator[tuple[Path, Structure]]:
    """Each container and each leaf, in order, with the keys that lead to it."""
    yield path, structure
    if isinstance(structure, Branch):
        for key, child in zip(structure.node.keys, structure.children, strict=True):
            yield from walk(child, (*path, key))


def paths(structure: Structure) -> Iterator[Path]:
    """The keys that lead to each array leaf."""
    return (path for path, part in walk(structure) if part is None)


def count(structure: Structure) -> int:
    return sum(1 for _ in paths(structure))


def static_leaves(structure: Structure, prefix: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf that is not an array, with the keys that lead to it."""
    return ((path, s.value) for path, s in walk(structure, prefix) if isinstance(s, Static))


def deferred_leaves(structure: Structure) -> list[tuple[Path, Deferred]]:
    return [(path, v) for path, v in static_leaves(structure) if isinstance(v, Deferred)]


def is_data_class(cls: type) -> bool:
    """Whether numbers in such a container are data, rather than an object's settings."""
    return dataclasses.is_dataclass(cls) or issubclass(cls, tuple | list | dict)


def number_paths(
    structure: Structure, prefix: Path = (), in_object: bool = False
) -> Iterator[Path]:
    """The keys that lead to each Python number, other than a plain object's flags and sizes."""
    if isinstance(structure, Static):
        is_setting = in_object and isinstance(structure.value, int)
        if isinstance(structure.value, int | float | complex | np.number) and not is_setting:
            yield prefix
    elif structure is not None:
        node, children = structure
        in_object = in_object or not is_data_class(node.cls)
        for key, child in zip(node.keys, children, strict=True):
            yield from number_paths(child, (*prefix, key), in_object)


def outline(structure: Structure) -> list[Any]:
    """The containers' classes and keys, in values that are the same in every process."""
    if not isinstance(structure, Branch):
        return [structure is None]
    node, children = structure
    keys = [str(key) for key in node.keys if isinstance(key, str | int)]
    return [node.cls.__qualname__, keys, [outline(child) for child in children]]


def map_static(function: Callable[[Any], Any], structure: Structure) -> Structure:
    if isinstance(structure, Branch):
        return Branch(structure.node, tuple(map_static(function, c) for c in structure.children))
    return structure and Static(function(structure.value))


def describe_path(root: str, path: Path) -> str:
    return root + "".join(f".{k}" if isinstance(k, Attribute) else f"[{k!r}]" for k in path)


def describe(structure: Structure) -> str:
    if structure is None:
        return "an array"
    if isinstance(structure, Static):
        return f"{structure.value!r:.80}"
    node = structure.node
    if isinstance(node.keys, range):
        return f"a {node.cls.__name__} of {len(node.keys)}"
    return f"a {node.cls.__name__} with keys {list(node.keys)!r:.200}"
