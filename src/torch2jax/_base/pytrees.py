"""Teaches JAX the container types that torch code returns, so that they can leave `jit`."""

import enum
import threading
from typing import Any

import jax
import torch

from . import trees
from .result_methods import explain_methods

_NEVER_ARRAYS = (str, bytes, enum.Enum, type, torch.dtype, torch.device, torch.Size)
_mutex = threading.Lock()


def register_containers(structure: trees.Structure) -> None:
    if not isinstance(structure, trees.Branch) or not trees.count(structure):
        return
    node, children = structure
    for child in children:
        register_containers(child)
    with _mutex:
        if not trees.class_known_to_jax(node.cls):
            jax.tree_util.register_pytree_with_keys(node.cls, _flatten, _unflatten)
            trees.taught_to_jax.add(node.cls)
            if not trees.is_data_class(node.cls):
                explain_methods(node.cls)


def _is_static(owner: Any, value: Any) -> bool:
    if isinstance(value, _NEVER_ARRAYS):
        return True
    return isinstance(value, int | float) and not trees.is_data_class(type(owner))


def _flatten(value: Any) -> tuple[list[tuple[Any, Any]], Any]:
    node, children = trees.split_container(value)
    statics = tuple(trees.Static(c) if _is_static(value, c) else None for c in children)
    entries = zip(node.keys, children, statics, strict=True)
    return [(_key(k), child) for k, child, static in entries if static is None], (node, statics)


def _key(key: Any) -> Any:
    if isinstance(key, trees.Attribute):
        return jax.tree_util.GetAttrKey(str(key))
    return jax.tree_util.DictKey(key)


def _unflatten(aux: Any, dynamic: Any) -> Any:
    node, statics = aux
    remaining = iter(dynamic)
    return node.build(node, [next(remaining) if s is None else s.value for s in statics])
