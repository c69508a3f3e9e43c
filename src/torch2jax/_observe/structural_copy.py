"""Copies Python objects, and the way in which they refer to each other. Tensors are shared.

`copy.deepcopy` will not do. It runs the objects' own code, it copies tensors, and it shares
functions, so a lambda would go on using the original of whatever it closes over.
"""

import collections
import copy
import enum
import functools
import graphlib
import itertools
import types
import weakref
from collections.abc import Sequence
from typing import Any

from . import holders
from .changes import Holder
from .closure import ClosureScan
from .holders import Contents, Global

Copies = dict[int, Any]  # By the id of each original.

_NEVER_COPIED = (enum.Enum, weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_HEAP_TYPE = 1 << 9  # A flag that each class written in Python has.
_SEALED = 1 << 7 | 1 << 8  # The class allows no new instances or attributes, as in Cython.
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_MUTABLE_BASES = (*_DICTS, *holders.SEQUENCES, types.SimpleNamespace, types.CellType)
_IMMUTABLE = (tuple, frozenset, types.MethodType, functools.partial, weakref.ref)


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
        elif id(value) not in copies and (base := mutable_base(type(value))):
            copies[id(value)] = _blank(value, base)
    for holder in originals:
        if type(holder.value) is types.FunctionType:
            copies[id(holder.value)] = _blank_function(holder, copies, namespaces)
    mutable = [holder for holder in originals if id(holder.value) in copies]
    _copy_immutable([holder for holder in originals if id(holder.value) not in copies], copies)
    # Dicts and sets go last, since they hash their keys, and a hash may read attributes.
    for holder in sorted(mutable, key=lambda holder: issubclass(type(holder.value), dict | set)):
        holders.write(copies[id(holder.value)], copied_contents(holder.contents, copies).items())
    return copies


def copied_contents(contents: Contents, copies: Copies) -> Contents:
    return Contents(*([copies.get(id(part), part) for part in parts] for parts in contents))


def can_copy(value: Any) -> bool:
    cls = type(value)
    if cls is types.BuiltinMethodType:
        return mutable_base(type(value.__self__)) is not None
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):  # A named tuple.
        return not cls.__dictoffset__
    return cls in (*_IMMUTABLE, types.FunctionType, Global) or mutable_base(cls) is not None


def loses_order(value: Any) -> bool:
    """A set's order follows from its history, so a loop over a copy could give other results."""
    return issubclass(type(value), set | frozenset) and len(holders.read(value).values) > 1


def mutable_base(cls: type) -> Any:
    """The built-in class that makes an empty instance of `cls`, for a copy to fill. Or None."""
    if cls in holders.HOST_GENERATORS:
        return cls
    # A finaliser would run twice, and release something that the original still uses.
    if holders.has_finaliser(cls) or issubclass(cls, _NEVER_COPIED):
        return None
    for base in cls.__mro__[:-1]:
        if base in _MUTABLE_BASES:
            return base
        has_native_new = type(vars(base).get("__new__")) is types.BuiltinFunctionType
        if has_native_new or base.__flags__ & _SEALED or not base.__flags__ & _HEAP_TYPE:
            return None  # A class written in C has more to it than its attributes.
    return object if holders.is_open(cls) else None


def copyable(closure: ClosureScan) -> list[Holder]:
    """The closure's objects, without those that cannot be copied and all that those lead to.

    If one route to an object were copied and another were not, the function would see two objects.
    """
    found, shared = closure.holders, set[int]()
    fixed = (i for i, h in found.items() if not can_copy(h.value) or loses_order(h.value))
    pending = [*closure.exposed, *fixed]
    for table in closure.holders_of(dict):  # A table by `id(...)` would not know the copy.
        pending += [key for key in table.contents.keys if type(key) is int]
    while pending:
        while pending:
            if (identity := pending.pop()) in found and identity not in shared:
                shared.add(identity)
                holder = found[identity]
                pending += map(id, itertools.chain(*holder.contents, holder.links))
        # A function has one dict of globals. If it has a variable in common with a shared function,
        # either may assign to that variable, so this function must keep the original dict too.
        for function in closure.holders_of(types.FunctionType):
            variables = _own_variables(function)
            if any(id(v) in shared and _is_data(v) for v in variables):
                pending += [id(v) for v in variables if id(v) not in shared]
    return [holder for identity, holder in found.items() if identity not in shared]


def _blank(value: Any, base: Any) -> Any:
    if base in holders.HOST_GENERATORS:
        return copy.deepcopy(value)
    made = base.__new__(type(value))
    if base is collections.deque:
        base.__init__(made, (), value.maxlen)
    elif base is collections.defaultdict:
        made.default_factory = value.default_factory
    return made


def _blank_function(holder: Holder, copies: Copies, namespaces: Copies) -> types.FunctionType:
    function = holder.value
    namespace = function.__globals__
    if not any(id(v) not in copies and _is_data(v) for v in _own_variables(holder)):
        namespace = namespaces.get(id(namespace), namespace)
    cells = tuple(copies.get(id(cell), cell) for cell in function.__closure__ or ())
    made = types.FunctionType(function.__code__, namespace, function.__name__, None, cells)
    made.__qualname__ = function.__qualname__
    return made


def _copy_immutable(originals: list[Holder], copies: Copies) -> None:
    """Copies tuples, methods and so on, each after its parts. They cannot contain themselves."""
    waiting = {id(holder.value): holder for holder in originals}
    parts = {i: waiting.keys() & map(id, holder.contents.values) for i, holder in waiting.items()}
    for holder in map(waiting.__getitem__, graphlib.TopologicalSorter(parts).static_order()):
        if any(id(part) in copies for part in holder.contents.values):
            values = copied_contents(holder.contents, copies).values
            copies[id(holder.value)] = _with_parts(holder.value, values)


def _with_parts(value: Any, parts: Sequence[Any]) -> Any:
    cls = type(value)
    if cls is types.MethodType or cls is weakref.ref:
        return cls(*parts)
    if cls is types.BuiltinMethodType:
        return getattr(parts[0], value.__name__)
    if cls is functools.partial:
        made = functools.partial(parts[0])
        made.__setstate__(tuple(parts))  # type: ignore[attr-defined]  # This copies no dict.
        return made
    return (frozenset if cls is frozenset else tuple).__new__(cls, parts)


def _own_variables(function: Holder) -> list[Global]:
    namespace = function.value.__globals__
    return [v for v in function.links if type(v) is Global and v.namespace is namespace]


def _is_data(variable: Global) -> bool:
    value = variable.namespace.get(variable.name, holders.ABSENT)
    return value is not holders.ABSENT and not holders.is_definition(value)
