"""Reads and writes Python objects, without running any code of their classes.

An object *holds* entries of three sorts: items, the attributes in its `__dict__`, and *fields*,
which a descriptor reads, such as a slot or a cell's contents. This file lists every kind of object
in which torch2jax can see state. Any other kind, such as a lock, a file or a queue, is opaque: it
has no entries, and every copy of a closure shares it.
"""

import collections
import contextlib
import dataclasses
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
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.trees import SCALARS, Attribute, reachable

ABSENT: Any = object()  # The value of an entry that does not exist.
HOST_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
GLOBAL_GENERATORS = {
    "Python's random": random.random.__self__,  # type: ignore[attr-defined]
    "numpy.random": np.random.rand.__self__,  # type: ignore[attr-defined]
}
SEQUENCES: Any = (list, set, collections.deque)  # The containers whose items have no keys.
_FRAMEWORKS = {"torch", "jax", "jaxlib", "numpy", "torch2jax", *sys.stdlib_module_names}
# A framework's objects are opaque, except for these, which hold a user's state or code.
_OPEN_MODULES = ("collections", "argparse", "weakref", "_weakrefset")
_WRAPPERS = (types.FunctionType, functools.cached_property, type(functools.cache(len)))
# torch's objects hold a user's state too, except for those of these modules.
_TORCH_MACHINERY = (
    *("torch._", "torch.utils._", "torch.autograd", "torch.backends", "torch.cuda", "torch.fx"),
    *("torch.distributed", "torch.export", "torch.jit", "torch.library", "torch.multiprocessing"),
    *("torch.overrides", "torch.profiler", "torch.storage", "torch.utils.hooks"),
)
_ADDED_BY_PYTHON = ("__annotations__", "__slotnames__")  # To a class, when first asked for.


@dataclasses.dataclass(eq=False)
class Global:
    """One variable of a Python module. Like a closure's cell, it is an object of its own here."""

    namespace: dict[str, Any]
    name: str


class Contents(NamedTuple):
    """An object's entries. The key of an attribute is an `Attribute`."""

    keys: Sequence[Any] = ()
    values: Sequence[Any] = ()

    def items(self) -> Iterator[tuple[Any, Any]]:
        return zip(self.keys, self.values, strict=True)


NOTHING = Contents()


def in_framework(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] in _FRAMEWORKS


def is_definition(value: Any) -> bool:
    return issubclass(type(value), types.ModuleType | type | types.FunctionType)


def same(a: Any, b: Any) -> bool:
    if type(a) is type(b) is float:
        return a is b or a.hex() == b.hex()  # 0.0 equals -0.0, but gives other results.
    return a is b or (type(a) is type(b) and type(a) in SCALARS and a == b)


def is_open(cls: type) -> bool:
    """Whether the attributes of an instance can hold state of the user's."""
    if issubclass(cls, threading.Thread):  # A thread changes its own attributes at any time.
        return False
    if issubclass(cls, Tensor):  # A subclass keeps its own workings in attributes.
        return cls in (Tensor, torch.nn.Parameter)
    if not in_framework(cls.__module__) or cls.__module__.startswith(_OPEN_MODULES):
        return not issubclass(cls, types.ModuleType)  # A module's variables are `Global`s.
    if cls.__module__.startswith("torch.") and not cls.__module__.startswith(_TORCH_MACHINERY):
        return True
    return issubclass(cls, (torch.nn.Module, types.SimpleNamespace, *_WRAPPERS))


def attributes_of(value: Any) -> dict[str, Any] | None:
    """The object's own `__dict__`, if that can hold state of the user's."""
    cls = type(value)
    if issubclass(cls, type):  # `vars` gives only a read-only view, which refers to the dict.
        return None if in_framework(value.__module__) else gc.get_referents(vars(value))[0]
    if cls.__dictoffset__ and is_open(cls):
        return object.__getattribute__(value, "__dict__")
    return None


def _members(cls: type, *names: str) -> dict[Any, Any]:
    return {Attribute(name): vars(cls)[name] for name in names}


def _pickled(get_state: Any, set_state: Any) -> dict[Any, Any]:
    """A generator's state as bytes, which `same` compares by value."""
    field = property(
        lambda generator: pickle.dumps(get_state(generator)),
        lambda generator, state: set_state(generator, pickle.loads(state)),
    )
    return {None: field}


def _array_bytes(array: np.ndarray) -> Any:
    has_bytes = type(array) is np.ndarray and array.flags.writeable and not array.dtype.hasobject
    return array.tobytes() if has_bytes else ABSENT


def _fill_array(array: np.ndarray, data: bytes) -> None:
    array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)


_Tensor: Any = Tensor
# The descriptors of each built-in class's fields, by key. None is the key of an only entry.
_FIELDS: dict[type, dict[Any, Any]] = {
    types.CellType: {None: vars(types.CellType)["cell_contents"]},
    types.FunctionType: _members(types.FunctionType, "__defaults__", "__kwdefaults__"),
    types.MethodType: _members(types.MethodType, "__func__", "__self__"),
    types.BuiltinMethodType: _members(types.BuiltinMethodType, "__self__"),
    types.MethodWrapperType: _members(types.MethodWrapperType, "__self__"),
    functools.partial: _members(functools.partial, "func", "args", "keywords", "__dict__"),
    staticmethod: _members(staticmethod, "__func__"),
    classmethod: _members(classmethod, "__func__"),
    property: _members(property, "fget", "fset"),
    weakref.ref: {None: property(weakref.ref.__call__)},
    # A proxy hides its target, but hands out the target's bound methods.
    **{cls: {None: property(lambda p: p.__sizeof__.__self__)} for cls in weakref.ProxyTypes},
    random.Random: _pickled(random.Random.getstate, random.Random.setstate),
    np.random.RandomState: _pickled(lambda g: g.get_state(False), np.random.RandomState.set_state),
    np.random.Generator: _pickled(
        lambda g: g.bit_generator.state, lambda g, state: setattr(g.bit_generator, "state", state)
    ),
    np.ndarray: {None: property(_array_bytes, _fill_array)},
    Tensor: {
        Attribute("requires_grad"): property(
            lambda t: t.is_leaf and t.requires_grad, _Tensor.requires_grad.__set__
        ),
        Attribute("grad"): property(lambda t: t.grad if t.is_leaf else None, _Tensor.grad.__set__),
    },
}


def fields_of(cls: type) -> dict[Any, Any]:
    fields: dict[Any, Any] = {}
    for base in cls.__mro__[:-1]:
        if base in _FIELDS:
            fields |= _FIELDS[base]
        elif vars(base).get("__slots__") and is_open(cls):
            slots = (k for k, v in vars(base).items() if type(v) is types.MemberDescriptorType)
            fields |= _members(base, *slots)
    return fields


def read(value: Any) -> Contents:
    """What `value` holds now. Each container is copied in one step, since threads may change it."""
    cls = type(value)
    if cls is dict:
        value = value.copy()
        return Contents(list(value), list(value.values()))
    if cls is tuple or cls in SEQUENCES:
        return Contents(range(len(items := list(value))), items)
    if cls is Global:
        return Contents((None,), (value.namespace.get(value.name, ABSENT),))
    entries = _items(value, cls)
    for key, field in fields_of(cls).items():
        try:
            entries.append((key, field.__get__(value)))
        except (AttributeError, ValueError, ReferenceError):  # An empty slot, cell or proxy.
            entries.append((key, ABSENT))
    if attributes := attributes_of(value):
        named = attributes.copy().items()
        entries += [(Attribute(k), item) for k, item in named if k not in _ADDED_BY_PYTHON]
    return Contents(*zip(*entries, strict=True))


def _items(value: Any, cls: type) -> list[tuple[Any, Any]]:
    if issubclass(cls, dict):
        flat = _keys_and_values(value)
        return list(zip(flat[::2], flat[1::2], strict=True))
    for base in (tuple, frozenset, *SEQUENCES):
        if issubclass(cls, base):
            return list(enumerate(list(base.__iter__(value))))
    if cls is types.GeneratorType and value.gi_frame is not None:
        return [(None, value.gi_frame.f_lasti), *value.gi_frame.f_locals.items()]
    if cls.__module__ in ("builtins", "itertools") and is_iterator(cls):
        return [(None, f"{value!r} {operator.length_hint(value)}")]  # See `hides_position`.
    return []


def _keys_and_values(table: Any) -> list[Any]:
    """A list of pairs would start the garbage collector, and so let another thread run."""
    if issubclass(type(table), OrderedDict):
        # To find its own order, it hashes each key. That may run Python code, and other threads.
        with contextlib.suppress(RuntimeError, KeyError):
            return list(itertools.chain.from_iterable(OrderedDict.items(table)))
    return list(itertools.chain.from_iterable(dict.items(table)))


def write(value: Any, entries: Iterable[tuple[Any, Any]]) -> None:
    """Assigns each entry, or removes it if it is ABSENT. A sequence's items are all replaced."""
    cls, fields, items = type(value), fields_of(type(value)), []
    for key, item in entries:
        if cls is Global:
            _write_entry(value.namespace, value.name, item)
        elif (key is None or type(key) is Attribute) and key in fields:
            fields[key].__set__(value, item)
            if item is ABSENT:
                fields[key].__delete__(value)
        elif type(key) is Attribute and issubclass(cls, type):
            type.__setattr__(value, str(key), item)
            if item is ABSENT:
                type.__delattr__(value, key)
        elif type(key) is Attribute:
            _write_entry(attributes_of(value), str(key), item)
        elif issubclass(cls, dict):
            _write_entry(value, key, item)
        else:
            items.append(item)
    if issubclass(cls, set):  # To fill it anew could change the order of the items that stay.
        set.difference_update(value, set.difference(value, items))
        set.update(value, items)
    for base in (list, collections.deque):
        if issubclass(cls, base):
            base.clear(value)
            base.extend(value, items)


def remove(sequence: Any, items: Iterable[Any]) -> None:
    """Takes out these very objects, one by one, so that another thread's items all stay."""
    base = next(base for base in SEQUENCES if issubclass(type(sequence), base))
    for item in items:
        if base is set:
            set.discard(sequence, item)
        elif places := [i for i, held in read(sequence).items() if held is item]:
            base.__delitem__(sequence, places[-1])


def _write_entry(table: Any, key: Any, item: Any) -> None:
    base: Any = OrderedDict if issubclass(type(table), OrderedDict) else dict
    if item is not ABSENT:
        base.__setitem__(table, key, item)
    elif dict.__contains__(table, key):
        base.__delitem__(table, key)


def probes_for(value: Any) -> tuple[Any, ...]:
    """What `_core.read_watched` must read to notice any change to `value`. See src/cpp/watch.h."""
    cls = type(value)
    if cls is Global:
        return ((value.namespace.get, value.name),)
    if cls is set:
        return ((frozenset(value).__eq__, value),)
    if issubclass(cls, (set, collections.deque, np.ndarray, *HOST_GENERATORS)) or is_iterator(cls):
        return ((list, ()),)  # This probe always reports a change, and so leaves it to `read`.
    tables = (value if issubclass(cls, dict | list) else None), attributes_of(value)
    fields = [(field.__get__, value) for field in fields_of(cls).values()]
    return *fields, *(table for table in tables if table is not None)


def walk(value: Any, skip: Callable[[Any], bool] = lambda _: False) -> list[tuple[Any, Contents]]:
    """Each object that `value` leads to, with its contents, short of those to `skip`.

    Classes and Python modules are left out.
    """
    found: list[tuple[Any, Contents]] = []

    def parts(item: Any) -> Sequence[Any]:
        found.append((item, contents := read(item)))
        return parts_of(item, contents)

    def enters(item: Any) -> bool:
        return not (item is ABSENT or issubclass(type(item), type | types.ModuleType) or skip(item))

    list(reachable(value, enters, parts))
    return found


def parts_of(value: Any, contents: Contents) -> Sequence[Any]:
    """The values in `contents`, and for a function also the variables that it closes over."""
    cells = value.__closure__ if type(value) is types.FunctionType else None
    return [*contents.values, *cells] if cells else contents.values


def cell_contents(cell: types.CellType) -> list[Any]:
    """A list of the cell's one value, or an empty list."""
    return [value for value in read(cell).values if value is not ABSENT]


def tensors_among(objects: list[tuple[Any, Contents]]) -> list[Tensor]:
    return [value for value, _ in objects if issubclass(type(value), Tensor)]


def has_finaliser(cls: type) -> bool:
    return any("__del__" in vars(base) for base in cls.__mro__)


def is_iterator(cls: type) -> bool:
    """A proxy has every special method, whatever its target is."""
    return issubclass(cls, Iterator) and cls not in weakref.ProxyTypes


def cannot_rewind(cls: type) -> bool:
    """Whether `cls` is an iterator whose position lies in C, or in workers or files."""
    return is_iterator(cls) and (has_finaliser(cls) or not (cls.__dictoffset__ and is_open(cls)))


def hides_position(cls: type) -> bool:
    """Whether `read` may give the same contents after an iterator of this class has advanced."""
    has_length = cls.__module__ == "builtins" and hasattr(cls, "__length_hint__")
    return not (has_length or cls is itertools.count)
