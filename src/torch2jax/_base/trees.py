"""Trees of arguments and results.

JAX's own pytrees will not do: they sort dicts, treat every Python value as a leaf, and do not know
dataclasses or torch's containers. Here a tree is a hashable `Structure` plus its array leaves.
"""

import collections
import dataclasses
import enum
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from .._compat import jax_api
from ..errors import ContractError

MAX_DEPTH = 100
ARRAYS = (jax.Array, np.ndarray, torch.Tensor)
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_OPAQUE = (type, types.ModuleType, enum.Enum, np.generic, torch.Size, BaseException)

Path = tuple[Any, ...]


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


class Node(NamedTuple):
    """One container, without its children."""

    build: Callable[["Node", list[Any]], Any]
    cls: type
    keys: Sequence[Any]
    extra: Any = None


class Branch(NamedTuple):
    """A container, with the structure of each of its children."""

    node: Node
    children: tuple["Structure", ...]


# A tree without its arrays. None marks where an array goes.
Structure = Branch | Static | None


def tuple_of(*children: Structure) -> Branch:
    return Branch(Node(_build_sequence, tuple, range(len(children))), children)


def _build_sequence(node: Node, children: list[Any]) -> Any:
    return node.cls(children)


def _build_named_tuple(node: Node, children: list[Any]) -> Any:
    return tuple.__new__(node.cls, children)


def _build_dict(node: Node, children: list[Any]) -> Any:
    return dict(zip(node.keys, children, strict=True))


def _build_jax_node(node: Node, children: list[Any]) -> Any:
    return node.extra.unflatten(children)


def _build_object(node: Node, children: list[Any]) -> Any:
    # Constructors are skipped: they validate or convert, and expect the other framework's arrays.
    result: Any = node.cls.__new__(node.cls)  # type: ignore[call-overload]
    if node.extra is not None:
        result.default_factory = node.extra
    for key, child in zip(node.keys, children, strict=True):
        if isinstance(key, Attribute):
            object.__setattr__(result, str(key), child)
        else:
            result[key] = child
    return result


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", ()))
    if dataclasses.is_dataclass(value):  # Its fields may be slots.
        for field in dataclasses.fields(value):
            if field.name not in found and hasattr(type(value), "__slots__"):
                found[field.name] = getattr(value, field.name)
    return found


def split_container(value: Any) -> tuple[Node, list[Any]]:
    """Takes apart a container, or any object with attributes, without asking JAX."""
    cls = type(value)
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return Node(_build_named_tuple, cls, tuple(map(Attribute, cls._fields))), list(value)
    if isinstance(value, tuple | list):
        return Node(_build_sequence, cls, range(len(value))), list(value)
    items = dict(value.items()) if isinstance(value, dict) else {}
    # A ModelOutput mirrors its items as attributes.
    attributes = {k: v for k, v in _attributes(value).items() if k not in items}
    factory = value.default_factory if isinstance(value, collections.defaultdict) else None
    node = Node(_build_object, cls, (*items, *map(Attribute, attributes)), factory)
    return node, [*items.values(), *attributes.values()]


# Classes that this package has taught JAX. They are still taken apart by our own rules.
taught_to_jax: set[type] = set()


def class_known_to_jax(cls: type) -> bool:
    return jax_api.is_node_class(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))


def _is_record(value: Any, or_callable: bool = False) -> bool:
    """Whether `value` is a plain object whose attributes are all there is to it."""
    new = type(value).__new__
    return (
        hasattr(value, "__dict__")
        and (or_callable or not callable(value))
        and not isinstance(value, torch.nn.Module)
        and (new is object.__new__ or isinstance(value, types.SimpleNamespace) or _in_python(new))
    )


def _in_python(function: Any) -> bool:
    return isinstance(function, types.FunctionType)


def holds(value: Any, kinds: tuple[type, ...]) -> bool:
    pending = [value]
    seen: set[int] = set()
    while pending and len(seen) < 10_000:
        item = pending.pop()
        if isinstance(item, kinds):
            return True
        if type(item) not in SCALARS and id(item) not in seen and not isinstance(item, _OPAQUE):
            seen.add(id(item))
            if isinstance(item, dict | list | tuple) or _is_record(item, or_callable=item is value):
                pending.extend(split_container(item)[1])
    return False


def split(
    value: Any, every_object: bool, native: type = jax.Array
) -> tuple[Node, Sequence[Any]] | None:
    """One level of `value`, or None for a leaf.

    A plain object is a container if it holds `native` arrays, which are those of the calling
    framework, or always with `every_object`.
    """
    cls = type(value)
    if cls is tuple or cls is list:
        return Node(_build_sequence, cls, range(len(value))), value
    if cls is dict:
        return Node(_build_dict, cls, tuple(value)), list(value.values())
    if cls in SCALARS or isinstance(value, (*_OPAQUE, Deferred)) or jax_api.is_reference(value):
        return None
    taught_object = cls in taught_to_jax and not (every_object or is_data_class(cls))
    if taught_object and not holds(value, (native, np.ndarray)):
        return None  # As before JAX knew its class: a cache that the function fills, say.
    ours = cls in taught_to_jax or cls in (collections.OrderedDict, collections.defaultdict)
    if ours or (isinstance(value, tuple) and hasattr(cls, "_fields")):
        return split_container(value)
    if class_known_to_jax(cls):
        pairs, treedef = jax.tree_util.tree_flatten_with_path(value, lambda v: v is not value)
        keys = tuple(_key_of(path[0]) for path, _ in pairs)
        return Node(_build_jax_node, cls, keys, treedef), [child for _, child in pairs]
    if isinstance(value, dict | list | tuple):
        return split_container(value)
    if isinstance(value, torch.nn.Module):
        return None
    if dataclasses.is_dataclass(value) or (every_object and _is_record(value)):
        return split_container(value)
    # torch could not use such an object's JAX arrays, so it must be data even if it is callable.
    if _is_record(value, or_callable=native is jax.Array) and holds(value, (native,)):
        return split_container(value)
    return None


def _key_of(entry: Any) -> Any:
    if isinstance(entry, jax.tree_util.GetAttrKey):
        return Attribute(entry.name)
    return getattr(entry, "key", getattr(entry, "idx", str(entry)))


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


def paths(structure: Structure, prefix: Path = ()) -> Iterator[Path]:
    """The keys that lead to each array leaf."""
    if structure is None:
        yield prefix
    elif not isinstance(structure, Static):
        node, children = structure
        for key, child in zip(node.keys, children, strict=True):
            yield from paths(child, (*prefix, key))


def number_paths(structure: Structure, prefix: Path = ()) -> Iterator[Path]:
    """The keys that lead to each Python number, other than an ordinary object's flags and sizes."""
    if isinstance(structure, Static):
        if isinstance(structure.value, int | float | complex | np.number):
            yield prefix
    elif structure is not None:
        node, children = structure
        for key, child in zip(node.keys, children, strict=True):
            setting = isinstance(child, Static) and isinstance(child.value, int)
            if is_data_class(node.cls) or not setting:
                yield from number_paths(child, (*prefix, key))


def is_data_class(cls: type) -> bool:
    """Whether numbers in such a container are data, rather than an object's settings."""
    return dataclasses.is_dataclass(cls) or issubclass(cls, tuple | list | dict)


def static_leaves(structure: Structure, prefix: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf that is not an array, with the keys that lead to it."""
    if isinstance(structure, Static):
        yield prefix, structure.value
    elif structure is not None:
        for key, child in zip(structure.node.keys, structure.children, strict=True):
            yield from static_leaves(child, (*prefix, key))


def containers(structure: Structure, prefix: Path = ()) -> Iterator[tuple[Path, type]]:
    """The class of each container, with the keys that lead to it."""
    if isinstance(structure, Branch):
        yield prefix, structure.node.cls
        for key, child in zip(structure.node.keys, structure.children, strict=True):
            yield from containers(child, (*prefix, key))


def deferred_leaves(structure: Structure) -> list[tuple[Path, Deferred]]:
    return [(path, v) for path, v in static_leaves(structure) if isinstance(v, Deferred)]


def can_rebuild(value: Any) -> bool:
    """Whether `value` is a plain object, of which a tree of its attributes makes a true copy."""
    try:
        structure = flatten(value, (torch.Tensor,), every_object=True)[1]
    except ContractError:  # It contains itself.
        return False
    return isinstance(structure, Branch)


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


def build(
    structure: Structure,
    leaves: Iterator[Any],
    static: Callable[[Any], Any],
    on_container: Callable[[Path, Any], None] | None,
    path: Path = (),
) -> Any:
    """Like `builder`, for one use. Static leaves go through `static`, and containers are shown."""
    if structure is None:
        return next(leaves)
    if isinstance(structure, Static):
        value = structure.value
        return value.get() if isinstance(value, Deferred) else static(value)
    node, children = structure
    below = zip(node.keys, children, strict=True)
    value = node.build(node, [build(c, leaves, static, on_container, (*path, k)) for k, c in below])
    if on_container is not None:
        on_container(path, value)
    return value


def describe_path(root: str, path: Path) -> str:
    return root + "".join(f".{k}" if isinstance(k, Attribute) else f"[{k!r}]" for k in path)


def count(structure: Structure) -> int:
    return sum(1 for _ in paths(structure))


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


def _align(wanted: Node, node: Node, children: Sequence[Any]) -> Sequence[Any] | None:
    """`children` in the order of `wanted`'s keys, or None if they cannot be matched up."""
    if node.keys == wanted.keys:
        return children
    if len(node.keys) != len(wanted.keys):
        return None
    if issubclass(node.cls, tuple | list) and issubclass(wanted.cls, tuple | list):
        return children
    by_key = dict(zip(node.keys, children, strict=True))
    return [by_key[k] for k in wanted.keys] if all(k in by_key for k in wanted.keys) else None


def describe(structure: Structure) -> str:
    if structure is None:
        return "an array"
    if isinstance(structure, Static):
        return f"{structure.value!r:.80}"
    node = structure.node
    if isinstance(node.keys, range):
        return f"a {node.cls.__name__} of {len(node.keys)}"
    return f"a {node.cls.__name__} with keys {list(node.keys)!r:.200}"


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
