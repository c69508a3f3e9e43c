"""Notices when a function's closure has changed, cheaply enough to ask on each call."""

import collections
import operator
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .. import _core
from .._base.trees import Attribute
from .._compat import torch_api
from . import holders
from .closure import Node
from .holders import Global
from .isolation import Subject

# One entry of one object: the object's identity, and the entry's key. None is for all its entries.
Place = tuple[Any, Any]
_LONGEST_WATCHED = 4096  # Of a longer container, only the length is watched.
_FIRST_OF_A_DEQUE = 64  # Its items must be looked up one by one.


def place_of(node: Node, key: Any) -> Place:
    value = node.value
    if type(value) is Global:
        return id(value.namespace), value.name
    return id(value), key if isinstance(key, str) else None


class Watch:
    """The named objects of a closure, apart from the places in `ignored`."""

    def __init__(self, subject: Subject, ignored: set[Place]) -> None:
        self.names, self._users_names = subject.closure.names, subject.closure.users_names
        self._ignored, self._partly_ignored = ignored, {identity for identity, _ in ignored}
        self._entries: list[tuple[Node, Any]] = []  # For each probe, its object and its key.
        # A call always reads current values, so a missed change only leaves its policy as it was.
        # A fused function has the values built in, so for that, nothing may be missed.
        options = subject.inputs.function.options
        self._is_thorough = bool(options.fuse or options.cuda_graph)
        arrays = (node for node in subject.closure.named if type(node.value) is np.ndarray)
        self.host_arrays = [(node.label(), node.value) for node in arrays]
        probes = []
        for node in subject.closure.nodes.values() if self._is_thorough else subject.closure.named:
            if not subject.is_lent(node):
                for key, probe in self._probes(node):
                    self._entries.append((node, key))
                    probes.append(probe)
        self.probes = tuple(probes)
        self.readings = _core.read_watched(self.probes)

    def holds(self) -> bool:
        """Whether the closure is as it was when this was made."""
        return _core.watched_unchanged(self.probes, self.readings) or not self.differences()

    def differences(self, readings: tuple[Any, ...] | None = None) -> list[tuple[Node, Any, Any]]:
        """Each entry that differs from `readings`, or from the first: object, key and old value."""
        found = []
        before, now = readings or self.readings, _core.read_watched(self.probes)
        for (node, key), probe, old, new in zip(
            self._entries, self.probes, before, now, strict=True
        ):
            if type(probe) is tuple:
                if not holders.same(old, new):
                    found.append((node, key, old))
            elif len(old) != len(new):
                found.append((node, None, None))
            elif isinstance(probe, list):
                items = enumerate(zip(old, new, strict=True))
                found += [(node, i, a) for i, (a, b) in items if not holders.same(a, b)]
            else:
                for i in range(0, len(old), 2):  # Keys and values come by turns.
                    if not all(map(holders.same, old[i : i + 2], new[i : i + 2])):
                        name = old[i] if probe is node.value else Attribute(old[i])
                        found.append((node, name, old[i + 1]))
        return found

    def _probes(self, node: Node) -> Iterator[tuple[Any, Any]]:
        """Pairs of a key, or None for the whole object, and a probe for `_core.read_watched`."""
        value, cls = node.value, type(node.value)
        if place_of(node, None) in self._ignored:
            return
        if type(node.key) is Attribute and node.key in torch_api.MODULE_BOOKKEEPING:
            return
        # Of an installed package, the settings are watched, and not its registries and caches.
        if node.in_package and cls is not Global and not issubclass(cls, type):
            return
        if cls is Global:
            if not (node.in_package and holders.is_definition(node.contents.values[0])):
                yield None, (value.namespace.get, value.name)
        elif cls is types.CellType:
            yield None, (holders.READ_CELL, value)
        elif issubclass(cls, dict | list) and len(node.contents.keys) > _LONGEST_WATCHED:
            yield None, ((dict if issubclass(cls, dict) else list).__len__, value)
        elif issubclass(cls, dict) and id(value) in self._partly_ignored:
            keys = [key for key in node.contents.keys if type(key) is str]
            yield from self._by_key(node, dict.get.__get__(value), keys)
        elif issubclass(cls, dict | list):
            yield None, value
        elif cls is set:
            yield None, (len, value)
        elif cls is collections.deque:
            yield None, (len, value)
            for index in node.contents.keys[:_FIRST_OF_A_DEQUE]:
                yield index, (value.__getitem__, index)
        elif issubclass(cls, torch.nn.Module) and id(value) not in self._partly_ignored:
            yield None, vars(value)
        elif issubclass(cls, torch.Tensor):
            if self._is_thorough:
                yield None, vars(value)
                if "grad" in self._users_names and value.is_leaf:
                    yield Attribute("grad"), (operator.attrgetter("grad"), value)
        elif issubclass(cls, type):
            if not holders.in_framework(value.__module__):
                settings = zip(*node.contents, strict=True)
                keys = [k for k, v in settings if k in self.names and not holders.is_definition(v)]
                yield from self._by_key(node, vars(value).get, keys)
        elif not issubclass(cls, types.FunctionType | types.ModuleType):
            # torch's own code is not scanned, so it may read any attribute of its objects.
            is_torchs = any(base.__module__.startswith("torch.") for base in cls.__mro__)
            every = is_torchs or self._is_thorough
            for key in node.contents.keys:
                if type(key) is Attribute and (every or key in self.names):
                    yield from self._attribute(node, key)
            # A new attribute may hide a default of the class.
            if (own := holders.attributes_of(value)) is not None:
                defaults = {name for base in cls.__mro__[:-1] for name in vars(base)} - own.keys()
                named = defaults & (self.names if self._is_thorough else self._users_names)
                yield from self._by_key(node, own.get, list(map(Attribute, sorted(named))))

    def _by_key(self, node: Node, get: Any, keys: list[Any]) -> Iterator[tuple[Any, Any]]:
        for key in keys:
            if place_of(node, key) not in self._ignored:
                yield key, (get, str(key))

    def _attribute(self, node: Node, key: Attribute) -> Iterator[tuple[Any, Any]]:
        own = holders.attributes_of(node.value)
        if own is not None and key in own:
            yield from self._by_key(node, own.get, [key])
        elif place_of(node, key) not in self._ignored:
            reader = holders.slot_reader(node.value, key)
            if reader is not None:
                yield key, (reader, node.value)
