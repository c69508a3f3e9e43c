"""Notices when a function's closure has changed, cheaply enough to ask on each call."""

import collections
import math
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
from .closure import Change, ClosureScan, Holder, Place
from .holders import Contents, Global
from .sandbox import Sandbox

_LONGEST_WATCHED = 4096  # Of a longer container, only the length is watched, unless it is built in.
_FIRST_OF_A_DEQUE = 64  # A deque's items must be looked up one by one.


class ClosureWatch:
    """Watches the named objects of a closure, apart from the places in `ignored`.

    An ordinary call reads current values, so a missed change only leaves its policy as it was. A
    fused function or a CUDA graph has the values built in, so there the watch is *thorough*: it
    takes in the unnamed objects and attributes too.
    """

    def __init__(self, sandbox: Sandbox, ignored: frozenset[Place]) -> None:
        self.closure, options = sandbox.closure, sandbox.inputs.function.options
        is_thorough = bool(options.fuse or options.cuda_graph)
        if (key := (ClosureWatch, ignored)) not in self.closure.memo:
            watched = self.closure.holders.values() if is_thorough else self.closure.named
            self.closure.memo[key] = [
                (holder, entry, probe)
                for holder in watched
                if not (sandbox.is_reset(holder) or holder.place(None) in ignored)
                for entry, probe in _probes(self.closure, holder, is_thorough, ignored)
                if holder.place(entry) not in ignored
            ]
        self._entries: list[tuple[Holder, Any, Any]] = self.closure.memo[key]
        self.probes = tuple(probe for _, _, probe in self._entries)
        self.readings = _core.read_watched(self.probes)
        arrays = (holder for holder in self.closure.holders_of(np.ndarray) if holder.named)
        self.host_arrays = [(holder.label(), holder.value) for holder in arrays]

    def holds(self) -> bool:
        """Whether the closure is as it was when the watch was made."""
        return not self.differences()

    def differences(self, readings: tuple[Any, ...] | None = None) -> list[Change]:
        """How the closure differs from `readings`, which are by default the watch's first."""
        before, found = readings or self.readings, []
        if not _core.watched_unchanged(self.probes, before):
            now = _core.read_watched(self.probes)
            for entry, old, new in zip(self._entries, before, now, strict=True):
                if old is not new:
                    found += entry[0].changes(_contents(*entry, old), _contents(*entry, new))
        return found


def _contents(holder: Holder, key: Any, probe: Any, reading: Any) -> Contents:
    """See src/cpp/watch.h for the three kinds of probe, and their readings."""
    if type(probe) is tuple:
        return Contents([key], [reading])
    if isinstance(probe, list):
        return Contents(range(len(reading)), reading)
    keys = reading[::2] if probe is holder.value else list(map(Attribute, reading[::2]))
    return Contents(keys, reading[1::2])


def _probes(
    closure: ClosureScan, holder: Holder, is_thorough: bool, ignored: frozenset[Place]
) -> Iterator[tuple[Any, Any]]:
    """Pairs of a key, or None for the whole object, and a probe for `_core.read_watched`."""
    value, cls, keys = holder.value, type(holder.value), holder.contents.keys
    longest = math.inf if is_thorough and holder.named else _LONGEST_WATCHED
    is_whole = not any(identity == id(value) for identity, _ in ignored)
    if type(holder.key) is Attribute and holder.key in torch_api.MODULE_BOOKKEEPING:
        return
    if is_thorough and issubclass(cls, torch.nn.Module):
        yield Attribute("__class__"), (type, value)
    if cls is Global:
        # Scripts and notebooks define their functions anew, but a package does not.
        (item,), is_in_package = holder.contents.values, value.namespace.get("__package__")
        is_fixed = holders.is_definition(item) and is_in_package and not is_thorough
        if item is not holders.ABSENT and not is_fixed:
            yield None, (value.namespace.get, value.name)
    elif cls is types.CellType:
        yield from ((None, probe) for probe in holders.probes_for(value) or ())
    elif issubclass(cls, dict | list) and len(keys) > longest:
        yield None, ((dict if issubclass(cls, dict) else list).__len__, value)
    elif issubclass(cls, dict) and not is_whole:
        yield from ((key, (dict.get.__get__(value), key)) for key in keys if type(key) is str)
    elif issubclass(cls, dict | list):
        yield None, value
    elif cls is set or cls is collections.deque:
        yield None, (len, value)
        for index in keys[:_FIRST_OF_A_DEQUE] if cls is collections.deque else ():
            yield index, (value.__getitem__, index)
    elif issubclass(cls, torch.nn.Module) and is_whole:
        yield None, vars(value)
    elif issubclass(cls, torch.Tensor):
        if is_thorough:
            yield None, vars(value)
            if "grad" in closure.names and value.is_leaf:
                yield Attribute("grad"), (operator.attrgetter("grad"), value)
    elif issubclass(cls, type):
        for key, item in zip(*holder.contents, strict=True):
            # The scan has followed each method that a call may use.
            is_used_code = is_thorough and id(item) in closure.holders
            if is_used_code if _is_code(item) else key in closure.names:
                yield key, (vars(value).get, str(key))
    elif cls is types.FunctionType:
        own = vars(value)
        yield from (
            (Attribute(name), (own.get, name)) for name in sorted(closure.names & own.keys())
        )
    elif not issubclass(cls, types.ModuleType):
        # torch's own code is not scanned, so it may read any attribute of its objects.
        every = is_thorough or any(base.__module__.startswith("torch.") for base in cls.__mro__)
        names = {str(k) for k in keys if type(k) is Attribute and (every or k in closure.names)}
        # A new attribute may hide a default of the class.
        defaults = (item for base in cls.__mro__[:-1] for item in list(vars(base).items()))
        names |= closure.names & {k for k, item in defaults if is_thorough or not _is_code(item)}
        attributes = holders.attributes_of(value)
        for name in sorted(names):
            if reader := holders.slot_reader(value, name):
                yield Attribute(name), (reader, value)
            elif attributes is not None:
                yield Attribute(name), (attributes.get, name)


def _is_code(value: Any) -> bool:
    return holders.is_definition(value) or hasattr(type(value), "__get__")
