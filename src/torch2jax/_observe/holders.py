"""Reads, writes and copies one level of a Python object, without running any code of its class.

Everything that torch2jax knows about where state can live is here. An object of another kind, such
as a lock, a file or a queue, is opaque: it has no contents, and every copy shares it.
"""

import collections
import contextlib
import copy
import enum
import functools
import operator
import pickle
import random
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.trees import SCALARS, Attribute

ABSENT: Any = object()
HOST_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
GLOBAL_GENERATORS = {
    "Python's random": random.random.__self__,  # type: ignore[attr-defined]
    "numpy.random": np.random.rand.__self__,  # type: ignore[attr-defined]
}
_FRAMEWORKS = {"torch", "jax", "jaxlib", "numpy", "torch2jax", *sys.stdlib_module_names}
# Objects of these modules of the standard library hold their user's state. The others hold their
# own.
_OPEN_MODULES = ("collections", "argparse", "weakref", "_weakrefset")
# So do torch's objects, apart from those of its machinery.
_TORCH_MACHINERY = (
    *("torch._", "torch.utils._", "torch.autograd", "torch.backends", "torch.cuda", "torch.fx"),
    *("torch.distributed", "torch.export", "torch.jit", "torch.library", "torch.multiprocessing"),
    *("torch.overrides", "torch.profiler", "torch.storage", "torch.utils.hooks"),
)
_CONTAINERS = (dict, list, set, collections.deque)
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)  # A subclass keeps its own workings in attributes.
_OF_AUTOGRAD = ("requires_grad", "grad")
READ_CELL = vars(types.CellType)["cell_contents"].__get__
_NEVER_CHANGES: list[Any] = []


class Global:
    """One variable of a Python module. Like a closure's cell, it is an object of its own here."""

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self.namespace, self.name = namespace, name


class Contents(NamedTuple):
    keys: Sequence[Any]
    values: Sequence[Any]


NOTHING = Contents((), ())


def in_framework(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] in _FRAMEWORKS


def is_definition(value: Any) -> bool:
    return issubclass(type(value), types.ModuleType | type | types.FunctionType)


def same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in SCALARS and a == b)


def is_installed(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a module that pip has installed."""
    return "-packages" in str(namespace.get("__file__"))


_without_slots: weakref.WeakSet[type] = weakref.WeakSet()


def _slots(cls: type) -> dict[str, Any]:
    if cls in _without_slots:
        return {}
    bases = [base for base in cls.__mro__ if "__slots__" in vars(base) and _is_open(cls)]
    members = (item for base in bases for item in vars(base).items())
    slots = {name: m for name, m in members if type(m) is types.MemberDescriptorType}
    if not slots:
        _without_slots.add(cls)
    return slots


def attributes_of(value: Any) -> dict[str, Any] | None:
    """The object's own `__dict__`, if that can hold state of the user's."""
    cls = type(value)
    if cls.__dictoffset__ and _is_open(cls):
        return object.__getattribute__(value, "__dict__")
    return None


def _is_open(cls: type) -> bool:
    if issubclass(cls, threading.Thread):  # It changes its own attributes, at any time.
        return False
    if not in_framework(cls.__module__) or cls.__module__.startswith(_OPEN_MODULES):
        return True
    if cls.__module__.startswith("torch.") and not cls.__module__.startswith(_TORCH_MACHINERY):
        return True
    return issubclass(cls, torch.nn.Module | types.SimpleNamespace | types.FunctionType)


def slot_reader(value: Any, name: str) -> Any:
    slot = _slots(type(value)).get(name)
    return slot and slot.__get__


def read(value: Any) -> Contents:
    """What `value` holds now. The keys of attributes are `Attribute`s."""
    cls = type(value)
    if cls is dict:
        value = value.copy()  # In one step, since another thread may be changing it.
        return Contents(list(value), list(value.values()))
    if cls is list or cls is tuple:
        return Contents(range(len(items := list(value))), items)
    if cls is Global:
        return Contents((None,), (value.namespace.get(value.name, ABSENT),))
    entries = [*_items(value, cls), *_attributes(value, cls)]
    return Contents(*zip(*entries, strict=True)) if entries else NOTHING


def probe_for(value: Any) -> Any:
    """What `_core.read_watched` can read to notice any change to `value`. None if it cannot."""
    cls = type(value)
    if cls is Global:
        return value.namespace.get, value.name
    if cls is types.CellType:
        return READ_CELL, value
    if cls is dict or cls is list or (cls is collections.OrderedDict and not vars(value)):
        return value
    if cls is tuple or cls is frozenset or issubclass(cls, types.ModuleType):
        return _NEVER_CHANGES
    if cls is types.FunctionType or (_base_to_copy(cls) is object and not _slots(cls)):
        return attributes_of(value)
    return None


def cell_contents(cell: types.CellType) -> list[Any]:
    """A list of its one value, or an empty list."""
    return [value for value in read(cell).values if value is not ABSENT]


def values_in(value: Any) -> Iterable[Any]:
    """The values of a dict, or of an object's attributes. It is quicker than `read`."""
    return dict.values(value if issubclass(type(value), dict) else vars(value))


def _items(value: Any, cls: type) -> list[tuple[Any, Any]]:
    if issubclass(cls, dict):
        ordered = issubclass(cls, collections.OrderedDict)
        return list((collections.OrderedDict if ordered else dict).items(value))
    for base in (list, tuple, collections.deque, set, frozenset):
        if issubclass(cls, base):
            return list(enumerate(list(base.__iter__(value))))  # type: ignore[attr-defined]
    if cls is types.CellType:
        try:
            return [(None, value.cell_contents)]
        except ValueError:  # It has not been assigned yet.
            return [(None, ABSENT)]
    if issubclass(cls, weakref.ref):
        return [(None, weakref.ref.__call__(value))]
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return [(None, pickle.dumps(random.Random.getstate(value)))]
    if issubclass(cls, np.random.RandomState):
        return [(None, pickle.dumps(value.get_state(legacy=False)))]
    if issubclass(cls, np.random.Generator):
        return [(None, pickle.dumps(value.bit_generator.state))]
    if cls is np.ndarray and value.flags.writeable and not value.dtype.hasobject:
        return [(None, value.tobytes())]
    if cls is types.GeneratorType and (frame := value.gi_frame) is not None:
        return [(None, frame.f_lasti), *frame.f_locals.items()]
    if cls.__module__ in ("builtins", "itertools") and issubclass(cls, Iterator):
        return [(None, f"{value!r} {operator.length_hint(value)}")]  # Its position, for most.
    return []


def _attributes(value: Any, cls: type) -> list[tuple[Attribute, Any]]:
    if issubclass(cls, type):
        found = {} if in_framework(value.__module__) else dict(vars(value))
        found = {k: v for k, v in found.items() if k not in ("__annotations__", "__slotnames__")}
    elif issubclass(cls, Tensor):
        is_leaf = value.is_leaf
        found = dict(vars(value)) if cls in _PLAIN_TENSORS else {}
        found |= {
            "requires_grad": is_leaf and value.requires_grad,
            "grad": value.grad if is_leaf else None,
        }
    elif issubclass(cls, types.ModuleType):
        found = {}
    else:
        found = {name: getattr(value, name, None) for name in _FIXED_PARTS.get(cls, ())}
        found |= attributes_of(value) or {}
        for name, slot in _slots(cls).items():
            with contextlib.suppress(AttributeError):  # It has no value.
                found[name] = slot.__get__(value)
    return [(Attribute(name), item) for name, item in found.items()]


_FIXED_PARTS = {
    types.FunctionType: ("__defaults__", "__kwdefaults__"),
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    type(functools.cache(len)): ("__wrapped__",),
}


def is_live_iterator(cls: type) -> bool:
    """One with a finaliser has workers or files, with which its attributes must stay in step."""
    return issubclass(cls, Iterator) and cls is not types.GeneratorType and _has_finaliser(cls)


def _has_finaliser(cls: type) -> bool:
    return any("__del__" in vars(base) for base in cls.__mro__)


def can_write(value: Any) -> bool:
    cls = type(value)
    if issubclass(cls, Iterator):
        return attributes_of(value) is not None and not is_live_iterator(cls)
    return True


def write(value: Any, contents: Contents) -> None:
    """Makes a mutable object hold `contents`, and nothing else."""
    cls, entries = type(value), list(zip(*contents, strict=True))
    attributes = {str(key): item for key, item in entries if type(key) is Attribute}
    items = [(key, item) for key, item in entries if type(key) is not Attribute]
    _write_items(value, cls, items)
    if issubclass(cls, type):
        for name in {str(key) for key in read(value).keys} - attributes.keys():
            type.__delattr__(value, name)
        for name, item in attributes.items():
            if vars(value).get(name, ABSENT) is not item:
                type.__setattr__(value, name, item)
    elif issubclass(cls, Tensor):
        if value.is_leaf:
            value.requires_grad, value.grad = attributes["requires_grad"], attributes["grad"]
        if cls in _PLAIN_TENSORS:
            _refill(
                vars(value), dict, [(k, v) for k, v in attributes.items() if k not in _OF_AUTOGRAD]
            )
    else:
        for name in _FIXED_PARTS.get(cls, ()):
            setattr(value, name, attributes.pop(name))
        for name, slot in _slots(cls).items():
            if name in attributes:
                slot.__set__(value, attributes.pop(name))
        if (own := attributes_of(value)) is not None:
            _refill(own, dict, list(attributes.items()))


def _write_items(value: Any, cls: type, items: list[tuple[Any, Any]]) -> None:
    values = [item for _, item in items]
    if issubclass(cls, dict):
        ordered = issubclass(cls, collections.OrderedDict)
        _refill(value, collections.OrderedDict if ordered else dict, items)
    elif issubclass(cls, list):
        list.__setitem__(value, slice(None), values)
    elif issubclass(cls, collections.deque):
        collections.deque.clear(value)
        collections.deque.extend(value, values)
    elif issubclass(cls, set):
        set.clear(value)
        set.update(value, values)
    elif cls is Global and values[0] is ABSENT:
        value.namespace.pop(value.name, None)
    elif cls is Global:
        value.namespace[value.name] = values[0]
    elif cls is types.CellType:
        value.cell_contents = values[0]
        if values[0] is ABSENT:
            del value.cell_contents
    elif cls is np.ndarray:
        value[...] = np.frombuffer(values[0], value.dtype).reshape(value.shape)
    elif issubclass(cls, random.Random) and values:
        random.Random.setstate(value, pickle.loads(values[0]))
    elif issubclass(cls, np.random.RandomState):
        value.set_state(pickle.loads(values[0]))
    elif issubclass(cls, np.random.Generator):
        value.bit_generator.state = pickle.loads(values[0])


def _refill(table: Any, base: Any, items: list[tuple[Any, Any]]) -> None:
    """Never empties the table on the way, since another thread may be reading it."""
    wanted = dict(items)
    for key in [key for key in list(base.keys(table)) if key not in wanted]:
        base.__delitem__(table, key)
    for key, item in items:
        base.__setitem__(table, key, item)


def can_copy(value: Any) -> bool:
    cls = type(value)
    return cls in _COPIED_BY_CALLER or _is_rebuilt(value) or _base_to_copy(cls) is not None


_COPIED_BY_CALLER = (Global, types.FunctionType)
_NEVER_COPIED = (enum.Enum, weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_NATIVE_BASES = (
    *_CONTAINERS,
    *(collections.OrderedDict, collections.defaultdict, types.SimpleNamespace, types.CellType),
)


def _base_to_copy(cls: type) -> Any:
    """The built-in class that gives instances of `cls` their layout, if they can be copied."""
    if cls in HOST_GENERATORS:
        return cls
    # A finaliser would run twice, and release something that the original still uses.
    if _has_finaliser(cls) or issubclass(cls, _NEVER_COPIED):
        return None
    for base in cls.__mro__:
        if base in _NATIVE_BASES:
            return base
        # A class written in C has more to it than its attributes.
        if type(vars(base).get("__new__")) is types.BuiltinFunctionType or base is object:
            return object if base is object and cls is not object and _is_open(cls) else None
    return None


def is_mutable(value: Any) -> bool:
    return _base_to_copy(type(value)) is not None


def blank(value: Any) -> Any:
    """An object of the same class to `write` a copy into. None unless `value` is mutable."""
    cls, base = type(value), _base_to_copy(type(value))
    if base is None:
        return None
    if base in HOST_GENERATORS:
        return copy.deepcopy(value)
    result = base.__new__(cls)
    if base is collections.deque:
        base.__init__(result, (), value.maxlen)
    elif base is collections.defaultdict:
        result.default_factory = value.default_factory
    return result


def _is_rebuilt(value: Any) -> bool:
    cls = type(value)
    if cls is types.BuiltinMethodType:
        return _base_to_copy(type(value.__self__)) is not None
    if issubclass(cls, tuple):
        return cls is tuple or (hasattr(cls, "_fields") and not cls.__dictoffset__)
    return cls in (frozenset, types.MethodType, functools.partial, weakref.ref)


def rebuilt(value: Any, parts: Sequence[Any]) -> Any:
    """An immutable object like `value`, of a kind that can be copied, that has these `parts`."""
    cls = type(value)
    if cls is types.MethodType:
        return types.MethodType(*parts)
    if cls is types.BuiltinMethodType:
        return getattr(parts[0], value.__name__)
    if cls is functools.partial:
        made = functools.partial(parts[0])
        made.__setstate__((*parts, None))  # type: ignore[attr-defined]  # Its keywords stay shared.
        return made
    if cls is weakref.ref:
        return weakref.ref(parts[0])
    return (frozenset if cls is frozenset else tuple).__new__(cls, parts)
