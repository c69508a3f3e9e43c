"""Finds the Python objects that a function can reach: its variables, globals, modules and so on."""

import collections
import functools
import inspect
import itertools
import math
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from .. import _core
from .._base import trees
from .._base.trees import SCALARS, Attribute
from .._compat import torch_api
from . import holders
from .changes import Change, Holder
from .holders import ABSENT, Global

# A container with more items than this is data, not configuration.
_BULK_SEQUENCE, _BULK_DICT = 256, 4096
_BULK_NEST = 4096  # So are containers within containers, if their lengths multiply to more.
# NumPy counts no writes, so an array's bytes are copied to compare them later, up to this total.
_ARRAY_BYTES, LARGE_ARRAY = 64 << 20, 1 << 20
_BY_COMPUTED_NAME = {"getattr", "attrgetter", "vars", "__dict__", "__getattribute__", "globals"}
# Python calls special methods without any code naming them. These never run during a call.
_UNCALLED = {"__init__", "__new__", "__init_subclass__", "__repr__", "__str__", "__reduce__"}

Entry = tuple[Any, Any, Any]  # An object, the holder that has it, and its key there.


class ClosureScan:
    """The objects that `roots` lead to, in an order that is the same in every process.

    The scan runs none of the user's code. A function leads to the globals that its code mentions.

    An object is *named* if reachable code mentions each attribute on the way to it. Only named
    objects go into the digest and are watched between calls, so a function that reads `args.scale`
    does not depend on `args.rank`. What a library in turn finds in other modules is unnamed too.

    `getattr` can reach unnamed objects too, so the scan includes them, with two bounds on its cost.
    It does not look inside the items of a long unnamed container, or of a large nest of them. And a
    global, such as a logger, can lead to the whole process, so from there it takes only one unnamed
    step. A *thorough* scan, whose values will be built into a program, drops the first bound if the
    code mentions `getattr` or its kind. Such a scan `covers_unnamed`.

    Most of the objects that a library's model reaches lie behind its classes and Python modules. A
    `data_only` scan leaves those out. It cannot tell which attributes methods use, so it takes all.
    """

    def __init__(self, roots: dict[str, Any], data_only: bool, is_thorough: bool) -> None:
        """The keys of `roots` are their labels."""
        self.roots, self.data_only, self._is_thorough = roots, data_only, is_thorough
        self.holders: dict[int, Holder] = {}  # By the id of each object.
        self.names: set[str] = set()  # The globals and attributes that reachable code mentions.
        self.strings: set[str] = set()  # The string constants in that code.
        # The ids of objects that the function may reach in a way that the scan does not follow.
        self.exposed: set[int] = set(map(id, holders.GLOBAL_GENERATORS.values()))
        self.memo: dict[Any, Any] = {}  # For what is derived from this scan alone.
        self._variables: dict[tuple[int, str], Global] = {}
        self._array_bytes = 0
        self._pending: collections.deque[Holder] = collections.deque()
        self._awaiting_name: dict[str, list[Entry]] = collections.defaultdict(list)
        self._passed_modules: list[Holder] = []  # Python modules that are held like any data.
        self._unnamed: list[Entry] = []
        self._is_named, self.covers_unnamed = True, False
        with torch_api.without_function_modes():
            self._visit_all([(root, None, label) for label, root in roots.items()])
            # A dict of which the code spells out no key is a table, and any key may be used.
            items = (e for e in itertools.chain(*self._awaiting_name.values()) if type(e[2]) is str)
            self._visit_all([item for item in items if not self._is_other_field(*item[1:])])
            self.named, self._is_named = list(self.holders.values()), False
            self.covers_unnamed = is_thorough and not self.names.isdisjoint(_BY_COMPUTED_NAME)
            while self._unnamed:
                unnamed, self._unnamed = self._unnamed, []
                self._visit_all(unnamed)

    def holders_of(self, cls: Any) -> list[Holder]:
        if cls not in self.memo:
            self.memo[cls] = [h for h in self.holders.values() if issubclass(type(h.value), cls)]
        return self.memo[cls]

    def of_type(self, cls: Any, only_named: bool = False) -> list[Any]:
        return [holder.value for holder in self.holders_of(cls) if holder.named or not only_named]

    def tensors_in(self, tensors: Iterable[torch.Tensor]) -> list[Holder]:
        """The closure's tensors that share memory with any of `tensors`."""
        storages = set(map(torch_api.storage_id, tensors))
        candidates = self.holders_of(torch.Tensor) if storages else ()
        return [holder for holder in candidates if torch_api.storage_id(holder.value) in storages]

    def label_of(self, tensor: torch.Tensor) -> str:
        return next((h.label() for h in self.tensors_in([tensor])), "a tensor that it closes over")

    def mentions(self, holder: Holder, key: Any) -> bool:
        """Whether the code appears to use this entry. torch may use any entry of a module."""
        if type(key) is Attribute:
            return key in self.names or not _goes_by_name(type(holder.value))
        return not self._is_other_field(holder, key) or holder.is_in_module()

    def _is_other_field(self, holder: Holder, key: Any) -> bool:
        """Whether the code spells out some key of this dict, as of a record, but not this key."""
        if type(key) is not str or key in self.strings or not issubclass(type(holder.value), dict):
            return False
        if holder not in self.memo:  # This may be asked for each key of a large dict.
            names = (k for k in holder.contents.keys if type(k) is str)
            self.memo[holder] = not self.strings.isdisjoint(names)
        return self.memo[holder]

    def is_used(self, holder: Holder, key: Any) -> bool:
        """Whether the code mentions this entry, and each entry on the way to its object."""
        # Python and torch call some methods that no code mentions, such as `forward`.
        steps = (h for h in holder.ancestry() if not (h.named and _is_method(h.value)))
        way = [(step.parent, step.key) for step in steps if step.parent]
        return all(self.mentions(*entry) for entry in [(holder, key), *way])

    def is_spelt(self, holder: Holder, key: Any) -> bool:
        """Like `is_used`, but it takes no attribute of a torch module on trust."""
        way = [(holder, key), *((step.parent, step.key) for step in holder.ancestry())]
        return self.is_used(holder, key) and not any(self.is_extra(*entry) for entry in way)

    def is_extra(self, holder: Holder | None, key: Any) -> bool:
        """Whether only a computed name reads this attribute of a torch module, or this item of a
        dict that the user has put there."""
        if holder and self._is_other_field(holder, key):
            return not str(holder.key).startswith("_")  # Such as torch's table of parameters.
        cls = type(holder and holder.value)
        if self.data_only or type(key) is not Attribute or not issubclass(cls, torch.nn.Module):
            return False
        torchs = (base for base in cls.__mro__ if holders.in_framework(base.__module__))
        known = self.names, self.strings, *map(_names_in_torchs_class, torchs)
        return not (key.startswith("_") or any(key in names for names in known))

    def may_read(self, holder: Holder) -> bool:
        """Whether to follow this object's values, whatever their number."""
        return holder.named or (self.covers_unnamed and not holder.is_of_library)

    def host_arrays(self) -> list[Holder]:
        """The NumPy arrays whose values a program may have built in. No probe watches those."""
        arrays = filter(self.may_read, self.holders_of(np.ndarray))
        return [h for h in arrays if h.named or h.value.nbytes <= LARGE_ARRAY]

    def may_draw_from(self, generator: Any) -> bool:
        """Whether the code leads to a method of this global generator."""
        methods = self.of_type(types.MethodType | types.BuiltinMethodType)
        return any(method.__self__ is generator for method in methods)

    def changes(self) -> list[Change]:
        """How the objects differ from the contents that they had when they were found."""
        with torch_api.without_function_modes():
            suspects = [h for h in self.holders.values() if not _core.watched_unchanged(*h.watched)]
            return [change for holder in suspects for change in holder.changes_so_far()]

    def holds_much_memory(self) -> bool:
        """Whether it has copies of large arrays, or gradients that their owner may want to free."""
        has_gradients = any(t.is_leaf and t.grad is not None for t in self.of_type(torch.Tensor))
        return self._array_bytes > LARGE_ARRAY or has_gradients

    def is_current_for(self, roots: dict[str, Any]) -> bool:
        """Whether a new scan from these roots would find the same."""
        if roots.keys() != self.roots.keys():
            return False
        for holder in self.holders_of(holders.HOST_GENERATORS):  # A draw leads to no new object.
            holder.record()
        return all(map(holders.same, roots.values(), self.roots.values())) and not self.changes()

    def _add(self, value: Any, parent: Holder | None, key: Any) -> None:
        if type(value) not in SCALARS and value is not ABSENT:
            if parent is not None:
                parent.links.append(value)
            if id(value) not in self.holders:
                self.holders[id(value)] = holder = Holder(value, parent, key, self._is_named)
                self._pending.append(holder)

    def _add_unnamed(self, value: Any, parent: Holder, key: Any) -> None:
        if parent.named or not parent.is_global:
            self._unnamed.append((value, parent, key))

    def _visit_all(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._add(*entry)
        while self._pending:
            self._visit(self._pending.popleft())

    def _visit(self, holder: Holder) -> None:
        value, cls = holder.value, type(holder.value)
        if self.data_only and issubclass(cls, type | types.ModuleType):
            return
        if cls is np.ndarray:
            is_unread_data = value.nbytes > LARGE_ARRAY and not holder.named
            if is_unread_data or self._array_bytes + value.nbytes > _ARRAY_BYTES:
                return
            self._array_bytes += value.nbytes
        holder.record()
        if self._is_unread_dataset(holder) or holders.cannot_rewind(cls):
            self.exposed.add(id(value))
            return
        if cls is types.FunctionType:
            self._visit_function(holder)
        elif issubclass(cls, types.ModuleType):
            if holder.parent is None or type(holder.parent.value) is not Global:
                self._passed_modules.append(holder)
                self._follow_module(holder, value, sorted(self.names))
        elif issubclass(cls, type):
            for base in value.__bases__:
                self._add(base, holder, None)
        elif not holders.in_framework(cls.__module__):
            self._add(cls, holder, None)
        self._visit_entries(holder)

    def _is_unread_dataset(self, holder: Holder) -> bool:
        """Whether this unnamed container is long, by itself or with the unnamed ones around it."""
        if self.may_read(holder) or (length := _length(holder.value)) <= 1:
            return False
        nest = itertools.takewhile(lambda step: not step.named, holder.ancestry())
        if length <= _BULK_SEQUENCE and math.prod(_length(h.value) for h in nest) <= _BULK_NEST:
            return False
        # The items of a long named container are unnamed too, but an index reaches them.
        return holder.is_of_library or not self.is_spelt(holder, None)

    def _visit_entries(self, holder: Holder) -> None:
        cls, is_bulk = type(holder.value), _is_bulk(holder.value)
        by_name = _goes_by_name(cls) and not self.data_only
        for key, child in holder.contents.items():
            if type(key) not in SCALARS and type(key) is not Attribute:
                self._unnamed.append((key, holder, None))
            if type(child) in SCALARS:
                continue
            if names := self._names_needed(holder, key, child, by_name):
                for name in names:
                    self._awaiting_name[name].append((child, holder, key))
                if not (issubclass(cls, type) and (_is_method(child) or key.startswith("__"))):
                    self._add_unnamed(child, holder, key)
            elif is_bulk:
                self._unnamed.append((child, holder, key))
            else:
                self._add(child, holder, key)

    def _names_needed(self, holder: Holder, key: Any, child: Any, by_name: bool) -> list[str]:
        """If the entry is unnamed so far, the names of which code must mention one to name it."""
        if type(key) is str:  # Nothing shows a computed key, and a thorough scan must miss none.
            may_wait = self._is_named and key not in self.strings and not self._is_thorough
            return [key] if may_wait and _holds_bulk(child) else []
        if type(key) is not Attribute or self._is_used(key, child):
            return []
        # torch reads a module's own tables, but not a dataset that the user has put there.
        if by_name or (not key.startswith("_") and _holds_bulk(child)):
            return [key]
        is_spare = self.is_extra(holder, key) and self.names.isdisjoint(_BY_COMPUTED_NAME)
        return [key, *_BY_COMPUTED_NAME] if is_spare else []

    def _is_used(self, name: str, value: Any) -> bool:
        special = name.startswith("__") and name not in _UNCALLED and _is_method(value)
        return name in self.names or special or name in torch_api.METHODS_THAT_TORCH_CALLS

    def _visit_function(self, holder: Holder) -> None:
        function = holder.value
        is_framework = holders.in_framework(function.__globals__.get("__name__"))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            # A framework's function matters only for the user's code that it wraps.
            if not is_framework or callable(holders.read(cell).values[0]):
                self._add(cell, holder, name)
        if is_framework:
            return
        codes = list(code_objects(function))
        strings = [c for code in codes for c in code.co_consts if type(c) is str]
        self.strings.update(strings)
        names = sorted({name for code in codes for name in code.co_names})
        for name in names:
            if name in function.__globals__:
                self._add(self._variable(function.__globals__, name), holder, name)
            else:  # Most such names are attributes, but the function may define this global.
                self._add_unnamed(self._variable(function.__globals__, name), holder, name)
            # The function may import the module itself.
            module = function.__globals__.get(name, sys.modules.get(name))
            if issubclass(type(module), types.ModuleType):
                self._follow_module(holder, module, names)
        fresh = [name for name in names if name not in self.names]
        self.names.update(fresh)
        for name in (*fresh, *strings):
            for entry in self._awaiting_name.pop(name, ()):
                self._add(*entry)
        for owner in self._passed_modules:
            self._follow_module(owner, owner.value, fresh)

    def _follow_module(self, user: Holder, module: Any, names: list[str]) -> None:
        """Adds the variables of a Python module, and of its submodules, that have these names.

        A module of random numbers leads to its generator instead.
        """
        modules = [module]
        for module in modules:
            namespace = object.__getattribute__(module, "__dict__")
            if module is random or module is np.random or (module is np and "random" in names):
                self._add((np.random if module is np else module).random, user, None)
            if self.data_only or holders.in_framework(namespace.get("__name__")):
                continue
            for name in names:
                if name in namespace and not name.startswith("__"):
                    label = f"{namespace.get('__name__')}.{name}"
                    value, variable = namespace[name], self._variable(namespace, name)
                    self.exposed.add(id(variable))
                    if user.is_of_library and type(value) not in SCALARS:
                        self._unnamed.append((variable, user, label))
                    else:
                        self._add(variable, user, label)
                    is_module = issubclass(type(value), types.ModuleType)
                    if is_module and not any(value is known for known in modules):
                        modules.append(value)

    def _variable(self, namespace: dict[str, Any], name: str) -> Global:
        return self._variables.setdefault((id(namespace), name), Global(namespace, name))


def code_objects(function: types.FunctionType) -> Iterator[types.CodeType]:
    """The function's code, and that of the functions and comprehensions inside it."""
    found = trees.reachable(function.__code__, inspect.iscode, lambda code: code.co_consts)
    return filter(inspect.iscode, found)


@functools.cache
def _names_in_torchs_class(cls: type) -> frozenset[str]:
    """The scan leaves out torch's code. A layer's methods spell each attribute that torch reads."""
    if cls is torch.nn.Module:  # Its code also spells `data` or `items`, but of other objects.
        return frozenset(dir(cls()))
    members = list(vars(cls).values())
    codes = (code for f in filter(inspect.isfunction, members) for code in code_objects(f))
    return frozenset(name for code in codes for name in code.co_names)


def _goes_by_name(cls: type) -> bool:
    """False if a framework's code, which is not scanned, may read any attribute of an instance."""
    is_users = issubclass(cls, type) or not holders.in_framework(cls.__module__)
    is_record = is_users or cls.__name__.endswith("Namespace")
    return is_record and not issubclass(cls, torch.nn.Module)


def _length(value: Any) -> int:
    """The number of a container's items. Any other object counts as one item."""
    if issubclass(type(value), dict):
        return dict.__len__(value)
    return len(value) if type(value) in (tuple, *holders.SEQUENCES) else 1


def _is_bulk(value: Any) -> bool:
    return _length(value) > (_BULK_DICT if issubclass(type(value), dict) else _BULK_SEQUENCE)


def _holds_bulk(value: Any) -> bool:
    """Whether this is a long container, or one with many more items inside its own."""
    if _length(value) <= 1 or _is_bulk(value):
        return _is_bulk(value)
    totals = itertools.accumulate(map(_length, trees.reachable(value)))
    return any(total > _BULK_NEST for total in totals)


def _is_method(value: Any) -> bool:
    return type(value) in (types.FunctionType, staticmethod, classmethod, property)
