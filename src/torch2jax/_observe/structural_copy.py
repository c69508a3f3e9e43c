"""Copies Python objects, and the way in which they refer to each other. Tensors are shared.

`copy.deepcopy` will not do. It runs the objects' own code, it copies tensors, and it shares
functions, so a lambda would go on using the original of whatever it closes over.
"""

import itertools
import types
from collections.abc import Sequence
from typing import Any

from . import holders
from .closure import ClosureScan, Holder
from .holders import Contents, Global

Copies = dict[int, Any]  # By the id of each original.


def structural_copy(originals: Sequence[Holder], copies: Copies) -> Copies:
    """Adds a copy of each of `originals` to `copies`, which may already have some replacements.

    Every mutable object is made before any is filled, so cycles need no special care.
    """
    namespaces: Copies = {}
    for holder in originals:
        value = holder.value
        if type(value) is Global:
            if id(value.namespace) not in namespaces:
                namespaces[id(value.namespace)] = dict(value.namespace)
            copies[id(value)] = Global(namespaces[id(value.namespace)], value.name)
        elif id(value) not in copies and holders.is_mutable(value):
            copies[id(value)] = holders.blank(value)
    for holder in originals:
        if type(holder.value) is types.FunctionType:
            copies[id(holder.value)] = _blank_function(holder, copies, namespaces)
    mutable = [holder for holder in originals if id(holder.value) in copies]
    _rebuild_immutable([holder for holder in originals if id(holder.value) not in copies], copies)
    # Dicts and sets go last, since they hash their keys, and a hash may read attributes.
    for holder in sorted(mutable, key=lambda holder: issubclass(type(holder.value), dict | set)):
        holders.write(copies[id(holder.value)], copied_contents(holder.contents, copies))
    return copies


def copied_contents(contents: Contents, copies: Copies) -> Contents:
    keys = contents.keys
    if type(keys) is not range:
        keys = [copies.get(id(key), key) for key in keys]
    return Contents(keys, [copies.get(id(value), value) for value in contents.values])


def copyable(closure: ClosureScan) -> list[Holder]:
    """The closure's objects, without those that cannot be copied and all that those lead to.

    If one route to an object were copied and another were not, the function would see two objects.
    """
    found, shared = closure.holders, set[int]()
    pending = [h for h in found.values() if h.is_skimmed or not holders.can_copy(h.value)]
    pending += [found[id(generator)] for generator in holders.GLOBAL_GENERATORS.values()]
    pending += [found[identity] for identity in closure.module_variables]
    for table in closure.holders_of(dict):  # A table by `id(...)` would not know the copy.
        pending += [found[key] for key in table.contents.keys if type(key) is int and key in found]
    while pending:
        while pending:
            holder = pending.pop()
            if id(holder.value) not in shared:
                shared.add(id(holder.value))
                below = map(id, itertools.chain(*holder.contents, holder.links))
                pending += [found[identity] for identity in found.keys() & below]
        # A function has one dict of globals. If it has a variable in common with a shared function,
        # either may assign to that variable, so this function must keep the original dict too.
        for function in closure.holders_of(types.FunctionType):
            variables = _own_variables(function)
            if any(id(v) in shared and _is_data(v) for v in variables):
                pending += [found[id(v)] for v in variables if id(v) not in shared]
    return [holder for identity, holder in found.items() if identity not in shared]


def _blank_function(holder: Holder, copies: Copies, namespaces: Copies) -> types.FunctionType:
    function = holder.value
    namespace = function.__globals__
    if not any(id(v) not in copies and _is_data(v) for v in _own_variables(holder)):
        namespace = namespaces.get(id(namespace), namespace)
    cells = tuple(copies.get(id(cell), cell) for cell in function.__closure__ or ())
    made = types.FunctionType(function.__code__, namespace, function.__name__, None, cells)
    made.__qualname__ = function.__qualname__
    return made


def _rebuild_immutable(originals: list[Holder], copies: Copies) -> None:
    """Copies tuples, methods and so on, each after its parts. They cannot contain themselves."""
    waiting = {id(holder.value): holder for holder in originals}
    stack = list(originals)
    while stack:
        holder = stack.pop()
        if id(holder.value) not in waiting:
            continue
        if parts := [waiting[id(v)] for v in holder.contents.values if id(v) in waiting]:
            stack += [holder, *parts]
            continue
        del waiting[id(holder.value)]
        if any(id(value) in copies for value in holder.contents.values):
            values = copied_contents(holder.contents, copies).values
            copies[id(holder.value)] = holders.rebuilt(holder.value, values)


def _own_variables(function: Holder) -> list[Global]:
    namespace = function.value.__globals__
    return [v for v in function.links if type(v) is Global and v.namespace is namespace]


def _is_data(variable: Global) -> bool:
    value = variable.namespace.get(variable.name, holders.ABSENT)
    return value is not holders.ABSENT and not holders.is_definition(value)
