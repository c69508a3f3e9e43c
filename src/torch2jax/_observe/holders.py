"""Reads, writes and copies Python objects, without running any code of their classes.

An object *holds* entries: its items and its attributes. This file lists every kind of object in
which torch2jax can see state. Any other kind, such as a lock, a file or a queue, is opaque: it has
no entries, and every copy of a closure shares it.
"""

import collections
import contextlib
import copy
import enum
import functools
import gc
import itertools
import operator
import pickle
import random
import sys
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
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
# A framework's objects are opaque, except for those of these modules, which hold a user's state.
_OPEN_MODULES = ("collections", "argparse", "weakref", "_weakrefset")
# torch's objects hold a user's state too, except for those of these modules.
_TORCH_MACHINERY = (
    *("torch._", "torch.utils._", "torch.autograd", "torch.backends", "torch.cuda", "torch.fx"),
    *("torch.distributed", "torch.export", "torch.jit", "torch.library", "torch.multiprocessing"),
    *("torch.overrides", "torch.profiler", "torch.storage", "torch.utils.hooks"),
)
SEQUENCES = (list, set, collections.deque)  # Their items have no keys of their own.
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)  # A subclass keeps its own workings in attributes.
_OF_AUTOGRAD = ("requires_grad", "grad")
_UNPROBED = (set, collections.deque, weakref.ref, np.ndarray, Tensor, Iterator, *HOST_GENERATORS)
_READ_CELL = vars(types.CellType)["cell_contents"].__get__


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
    if type(a) is type(b) is float:
        return a is b or a.hex() == b.hex()  # 0.0 equals -0.0, but gives other results.
    return a is b or (type(a) is type(b) and type(a) in SCALARS and a == b)


def _slots(cls: type) -> dict[str, Any]:
    bases = [base for base in cls.__mro__ if "__slots__" in vars(base) and _is_open(cls)]
    members = (item for base in bases for item in vars(base).items())
    return {name: m for name, m in members if type(m) is types.MemberDescriptorType}


def attributes_of(value: Any) -> dict[str, Any] | None:
    """The object's own `__dict__`, if that can hold state of the user's."""
    cls = type(value)
    if cls.__dictoffset__ and _is_open(cls):
        return object.__getattribute__(value, "__dict__")
    return None


def _is_open(cls: type) -> bool:
    if issubclass(cls, threading.Thread):  # A thread changes its own attributes at any time.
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


def walk(value: Any, skip: Callable[[Any], bool] = lambda _: False) -> list[tuple[Any, Contents]]:
    """Each object that `value` leads to, with its contents, short of those to `skip`.

    Classes and Python modules are left out.
    """
    found, seen, pending = [], set[int](), collections.deque([value])
    while pending:
        item = pending.popleft()
        cls = type(item)
        if cls in SCALARS or id(item) in seen or item is ABSENT or skip(item):
            continue
        seen.add(id(item))
        if not issubclass(cls, type | types.ModuleType):
            found.append((item, contents := read(item)))
            pending += parts_of(item, contents)
    return found


def parts_of(value: Any, contents: Contents) -> Sequence[Any]:
    """The values in `contents`, and for a function also the variables that it closes over."""
    cells = value.__closure__ if type(value) is types.FunctionType else None
    return [*contents.values, *cells] if cells else contents.values


def tensors_among(objects: list[tuple[Any, Contents]]) -> list[Tensor]:
    return [value for value, _ in objects if issubclass(type(value), Tensor)]


def probes_for(value: Any) -> list[Any] | None:
    """What `_core.read_watched` can read to notice any change to `value`. None if nothing can."""
    cls = type(value)
    if cls is Global:
        return [(value.namespace.get, value.name)]
    if cls is types.CellType:
        return [(_READ_CELL, value)]
    if issubclass(cls, type):
        return gc.get_referents(vars(value))  # The dict behind the class's read-only view.
    if cls is set:
        return [(frozenset(value).__eq__, value)]
    if issubclass(cls, _UNPROBED):
        return None
    probes = [value] if issubclass(cls, dict | list) else []
    probes += [(slot.__get__, value) for slot in _slots(cls).values()]
    own = None if issubclass(cls, types.ModuleType) else attributes_of(value)
    return probes if own is None else [*probes, own]


def cell_contents(cell: types.CellType) -> list[Any]:
    """A list of the cell's one value, or an empty list."""
    return [value for value in read(cell).values if value is not ABSENT]


def _items(value: Any, cls: type) -> list[tuple[Any, Any]]:
    if issubclass(cls, dict):
        ordered = issubclass(cls, OrderedDict)
        return list((OrderedDict if ordered else dict).items(value))
    for base in (list, tuple, collections.deque, set, frozenset):
        if issubclass(cls, base):
            return list(enumerate(list(base.__iter__(value))))  # type: ignore[attr-defined]
    if cls is types.CellType:
        try:
            return [(None, value.cell_contents)]
        except ValueError:  # The variable has not been assigned yet.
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
        return [(None, f"{value!r} {operator.length_hint(value)}")]  # See `hides_position`.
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
            with contextlib.suppress(AttributeError):  # The slot has no value.
                found[name] = slot.__get__(value)
    return [(Attribute(name), item) for name, item in found.items()]


_FIXED_PARTS = {
    types.FunctionType: ("__defaults__", "__kwdefaults__"),
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords", "__dict__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    type(functools.cache(len)): ("__wrapped__",),
}


def is_live_iterator(cls: type) -> bool:
    """An iterator with a finaliser has workers or files, which its attributes must match."""
    return issubclass(cls, Iterator) and cls is not types.GeneratorType and _has_finaliser(cls)


def _has_finaliser(cls: type) -> bool:
    return any("__del__" in vars(base) for base in cls.__mro__)


def can_write(value: Any) -> bool:
    cls = type(value)
    if issubclass(cls, Iterator):
        return attributes_of(value) is not None and not is_live_iterator(cls)
    return True


def hides_position(iterator: Any) -> bool:
    """Whether `read` may give the same contents after the iterator has advanced."""
    cls = type(iterator)
    has_length = cls.__module__ == "builtins" and hasattr(cls, "__length_hint__")
    return not (has_length or cls is itertools.count)


def write(value: Any, contents: Contents) -> None:
    """Assigns each entry, or removes it if it is ABSENT. A sequence's items are all replaced."""
    cls, entries = type(value), list(zip(*contents, strict=True))
    items = [(key, item) for key, item in entries if type(key) is not Attribute]
    if issubclass(cls, list):
        list.__setitem__(value, slice(None), [item for _, item in items])
    elif issubclass(cls, set | collections.deque):
        base: Any = set if issubclass(cls, set) else collections.deque
        base.clear(value)
        (set.update if base is set else base.extend)(value, [item for _, item in items])
    else:
        for key, item in items:
            _write_item(value, cls, key, item)
    slots = _slots(cls) if len(items) < len(entries) else {}
    for key, item in entries:
        if type(key) is Attribute:
            _write_attribute(value, cls, str(key), item, slots.get(key))


def _write_item(value: Any, cls: type, key: Any, item: Any) -> None:
    if issubclass(cls, dict):
        _write_entry(value, key, item)
    elif cls is Global:
        _write_entry(value.namespace, value.name, item)
    elif cls is types.CellType:
        value.cell_contents = item
        if item is ABSENT:
            del value.cell_contents
    elif cls is np.ndarray:
        value[...] = np.frombuffer(item, value.dtype).reshape(value.shape)
    elif issubclass(cls, random.Random):
        random.Random.setstate(value, pickle.loads(item))
    elif issubclass(cls, np.random.RandomState):
        value.set_state(pickle.loads(item))
    elif issubclass(cls, np.random.Generator):
        value.bit_generator.state = pickle.loads(item)


def _write_attribute(value: Any, cls: type, name: str, item: Any, slot: Any) -> None:
    if issubclass(cls, type):
        type.__setattr__(value, name, item)
        if item is ABSENT:
            type.__delattr__(value, name)
    elif name in _FIXED_PARTS.get(cls, ()) or (issubclass(cls, Tensor) and name in _OF_AUTOGRAD):
        if not issubclass(cls, Tensor) or value.is_leaf:
            setattr(value, name, item)
    elif slot is not None:
        slot.__set__(value, item)
        if item is ABSENT:
            slot.__delete__(value)
    else:
        _write_entry(object.__getattribute__(value, "__dict__"), name, item)


def _write_entry(table: Any, key: Any, item: Any) -> None:
    base: Any = OrderedDict if issubclass(type(table), OrderedDict) else dict
    if item is not ABSENT:
        base.__setitem__(table, key, item)
    elif dict.__contains__(table, key):
        base.__delitem__(table, key)


def can_copy(value: Any) -> bool:
    return type(value) in (Global, types.FunctionType) or _is_rebuilt(value) or is_mutable(value)


_NEVER_COPIED = (enum.Enum, weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_NATIVE_BASES = (dict, OrderedDict, collections.defaultdict, types.SimpleNamespace, types.CellType)


def _base_to_copy(cls: type) -> Any:
    """The built-in class that gives instances of `cls` their layout, if they can be copied."""
    if cls in HOST_GENERATORS:
        return cls
    # A finaliser would run twice, and release something that the original still uses.
    if _has_finaliser(cls) or issubclass(cls, _NEVER_COPIED):
        return None
    for base in cls.__mro__:
        if base in _NATIVE_BASES or base in SEQUENCES:
            return base
        # A class written in C has more to it than its attributes.
        if type(vars(base).get("__new__")) is types.BuiltinFunctionType or base is object:
            return object if base is object and cls is not object and _is_open(cls) else None
    return None


def is_mutable(value: Any) -> bool:
    return _base_to_copy(type(value)) is not None


def blank(value: Any) -> Any:
    """An empty object of the same class as a mutable `value`, to `write` a copy into."""
    cls, base = type(value), _base_to_copy(type(value))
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
        made.__setstate__(tuple(parts))  # type: ignore[attr-defined]  # This copies no dict.
        return made
    if cls is weakref.ref:
        return weakref.ref(parts[0])
    return (frozenset if cls is frozenset else tuple).__new__(cls, parts)
