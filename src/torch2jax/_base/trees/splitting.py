"""Decides which values are containers, takes one level of them apart, and rebuilds that level."""

import collections
import dataclasses
import enum
import types
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from ..._compat import jax_api
from . import owners
from .structure import Attribute, Branch, Container, Deferred, Structure, is_data_class

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_OPAQUE = (type, types.ModuleType, enum.Enum, np.generic, torch.Size, BaseException)
_MOST_SEARCHED = 10_000  # Objects, when looking for an array inside another object.

# Classes that `pytrees.py` has registered with JAX. They are still taken apart by our own rules.
taught_to_jax: set[type] = set()


def split(
    value: Any, every_object: bool, native: type = jax.Array
) -> tuple[Container, Sequence[Any]] | None:
    """One level of `value`, or None for a leaf.

    A plain object is a container if it holds `native` arrays, which are those of the calling
    framework. With `every_object` it need hold none, unless it is callable.
    """
    cls = type(value)
    if cls is tuple or cls is list:
        return Container(_build_sequence, cls, range(len(value))), value
    if cls is dict:
        return Container(_build_dict, cls, tuple(value)), list(value.values())
    if cls in SCALARS or isinstance(value, (*_OPAQUE, Deferred)) or jax_api.is_reference(value):
        return None
    if cls in taught_to_jax:
        # An object with no array yet, such as a cache that the function fills, stays a leaf.
        is_container = every_object or is_data_class(cls) or holds(value, (native, np.ndarray))
        return split_container(value) if is_container or owners.has_owner(value) else None
    is_named_tuple = isinstance(value, tuple) and hasattr(cls, "_fields")
    if is_named_tuple or cls in (collections.OrderedDict, collections.defaultdict):
        return split_container(value)
    if class_known_to_jax(cls):
        pairs, treedef = jax.tree_util.tree_flatten_with_path(value, lambda v: v is not value)
        keys = tuple(_key_of(path[0]) for path, _ in pairs)
        return Container(_build_jax_node, cls, keys, treedef), [child for _, child in pairs]
    if isinstance(value, dict | list | tuple):
        return split_container(value)
    if isinstance(value, torch.nn.Module):
        return None
    if dataclasses.is_dataclass(value):
        return split_container(value)
    if not _is_plain_object(value):
        return None
    if not callable(value):
        is_container = every_object or holds(value, (native,))
    elif every_object:
        is_container = holds(value, (jax.Array, torch.Tensor))
    else:  # torch could not use the object's JAX arrays, so it must be data, and not a function.
        is_container = native is jax.Array and holds(value, (native,))
    return split_container(value) if is_container or owners.has_owner(value) else None


def split_container(value: Any) -> tuple[Container, list[Any]]:
    """Takes apart a container, or any object with attributes, without asking JAX."""
    cls = type(value)
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return Container(_build_named_tuple, cls, tuple(map(Attribute, cls._fields))), list(value)
    if isinstance(value, tuple | list):
        return Container(_build_sequence, cls, range(len(value))), list(value)
    items = dict(value.items()) if isinstance(value, dict) else {}
    # A ModelOutput mirrors its items as attributes.
    attributes = {k: owners.unlinked(value, v) for k, v in _attributes(value) if k not in items}
    factory = value.default_factory if isinstance(value, collections.defaultdict) else None
    node = Container(_build_object, cls, (*items, *map(Attribute, attributes)), factory)
    return node, [*items.values(), *attributes.values()]


def holds(value: Any, kinds: tuple[type, ...]) -> bool:
    """Whether an instance of `kinds` lies in `value`, or in containers and plain objects in it."""
    pending = [value]
    seen: set[int] = set()
    while pending and len(seen) < _MOST_SEARCHED:
        item = pending.pop()
        if isinstance(item, kinds):
            return True
        if type(item) not in SCALARS and id(item) not in seen and not isinstance(item, _OPAQUE):
            seen.add(id(item))
            is_data = item is value or not callable(item) or type(item) in taught_to_jax
            if isinstance(item, dict | list | tuple) or (is_data and _is_plain_object(item)):
                pending.extend(split_container(item)[1])
    return False


def class_known_to_jax(cls: type) -> bool:
    return jax_api.is_node_class(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))


def tuple_of(*children: Structure) -> Branch:
    return Branch(Container(_build_sequence, tuple, range(len(children))), children)


def _is_plain_object(value: Any) -> bool:
    """Whether the attributes of `value` are all there is to it, with no state in C."""
    if not hasattr(value, "__dict__") or isinstance(value, torch.nn.Module):
        return False
    new = type(value).__new__
    is_python = new is object.__new__ or isinstance(new, types.FunctionType)
    return is_python or isinstance(value, types.SimpleNamespace)


def _attributes(value: Any) -> Iterable[tuple[str, Any]]:
    found = dict(getattr(value, "__dict__", ()))
    if dataclasses.is_dataclass(value):  # Its fields may be slots.
        for field in dataclasses.fields(value):
            if field.name not in found and hasattr(type(value), "__slots__"):
                found[field.name] = getattr(value, field.name)
    return found.items()


def _key_of(entry: Any) -> Any:
    if isinstance(entry, jax.tree_util.GetAttrKey):
        return Attribute(entry.name)
    return getattr(entry, "key", getattr(entry, "idx", str(entry)))


def _build_sequence(node: Container, children: list[Any]) -> Any:
    return node.cls(children)


def _build_named_tuple(node: Container, children: list[Any]) -> Any:
    return tuple.__new__(node.cls, children)


def _build_dict(node: Container, children: list[Any]) -> Any:
    return dict(zip(node.keys, children, strict=True))


def _build_jax_node(node: Container, children: list[Any]) -> Any:
    return node.extra.unflatten(children)


def _build_object(node: Container, children: list[Any]) -> Any:
    # Constructors are skipped: they validate or convert, and expect the other framework's arrays.
    result: Any = node.cls.__new__(node.cls)  # type: ignore[call-overload]
    if node.extra is not None:
        result.default_factory = node.extra
    for key, child in zip(node.keys, children, strict=True):
        if not isinstance(key, Attribute):
            result[key] = child
        elif isinstance(getattr(node.cls, key, None), types.MemberDescriptorType):  # A slot.
            object.__setattr__(result, str(key), child)
        else:  # A property of the same name may refuse the value, or convert it.
            vars(result)[str(key)] = child
    owners.link_parts(result)
    return result
