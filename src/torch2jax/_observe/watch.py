"""Notices when a function's closure has changed, cheaply enough to ask on each call."""

import collections
import operator
import types
from collections.abc import Iterator
from typing import Any

import torch

from .. import _core
from .._base.trees import Attribute
from .._compat import torch_api
from . import holders
from .changes import Change, Holder, Place
from .closure import ClosureScan
from .holders import Contents, Global
from .sandbox import Sandbox

_LONGEST_WATCHED = 4096  # Of a longer container, only the length is watched, unless it is built in.
_FIRST_OF_A_DEQUE = 64  # A deque's items must be looked up one by one.

# An object, the key of one entry or None for all, and a probe. See src/cpp/watch.h for probes.
Entry = tuple[Holder, Any, Any]


class ClosureWatch:
    """Tells how some entries of a closure differ from what they were when the watch was made."""

    def __init__(self, closure: ClosureScan, entries: list[Entry]) -> None:
        self.closure, self.entries = closure, entries
        self.probes = tuple(map(operator.itemgetter(2), entries))
        self.readings = _core.read_watched(self.probes)

    def holds(self) -> bool:
        return not self.differences()

    def differences(self) -> list[Change]:
        before, found = self.readings, []
        if not _core.watched_unchanged(self.probes, before):
            now = _core.read_watched(self.probes)
            for entry, old, new in zip(self.entries, before, now, strict=True):
                if old is not new:
                    found += entry[0].changes(_contents(*entry, old), _contents(*entry, new))
        return found


def watch_closure(sandbox: Sandbox, ignored: frozenset[Place]) -> ClosureWatch:
    """Watches the named objects of a closure, apart from the places in `ignored`.

    An ordinary call reads current values, so a missed change only leaves its policy as it was. A
    fused function or a CUDA graph has the values built in, so there the watch is *thorough*: it
    takes in the unnamed objects and attributes too.
    """
    closure, options = sandbox.closure, sandbox.inputs.function.options
    is_thorough, in_part = options.builds_closure_in, {i for i, _ in ignored}
    if (key := (watch_closure, ignored)) not in closure.memo:
        closure.memo[key] = [
            (holder, entry, probe)
            for holder in (closure.holders.values() if is_thorough else closure.named)
            if not (sandbox.is_reset(holder) or holder.place(None) in ignored)
            for entry, probe in _probes(closure, holder, is_thorough, id(holder.value) in in_part)
            if holder.place(entry) not in ignored
        ]
    return ClosureWatch(closure, closure.memo[key])


def _contents(holder: Holder, key: Any, probe: Any, reading: Any) -> Contents:
    if type(probe) is tuple:
        return Contents([key], [reading])
    if isinstance(probe, list):
        return Contents(range(len(reading)), reading)
    keys = reading[::2] if probe is holder.value else list(map(Attribute, reading[::2]))
    return Contents(keys, reading[1::2])


def _probes(
    closure: ClosureScan, holder: Holder, is_thorough: bool, by_entry: bool
) -> Iterator[tuple[Any, Any]]:
    """Pairs of a key and a probe. `by_entry` rules out one probe for the whole object."""
    value, cls, keys = holder.value, type(holder.value), holder.contents.keys
    is_long = len(keys) > _LONGEST_WATCHED and not (is_thorough and closure.may_read(holder))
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
        yield None, holders.probes_for(value)[0]
    elif issubclass(cls, dict | list) and is_long:
        yield None, ((dict if issubclass(cls, dict) else list).__len__, value)
    elif issubclass(cls, dict) and by_entry:
        yield from ((key, (dict.get.__get__(value), key)) for key in keys if type(key) is str)
    elif issubclass(cls, dict | list):
        yield None, value
    elif cls is set or cls is collections.deque:
        yield None, (len, value)
        if cls is set and is_thorough and keys and not is_long:
            yield None, (frozenset(value).__eq__, value)
        for index in keys[:_FIRST_OF_A_DEQUE] if cls is collections.deque else ():
            yield index, (value.__getitem__, index)
    elif issubclass(cls, torch.Tensor):
        if is_thorough:
            yield None, vars(value)
            if "grad" in closure.names and value.is_leaf:
                yield Attribute("grad"), (operator.attrgetter("grad"), value)
    elif issubclass(cls, type):
        for key, item in holder.contents.items():
            # The scan has followed each method that a call may use.
            is_used_code = is_thorough and id(item) in closure.holders
            if is_used_code if _is_code(item) else key in closure.names:
                yield key, (vars(value).get, str(key))
    elif cls is types.FunctionType:
        own = vars(value)
        yield from (
            (Attribute(name), (own.get, name)) for name in list(own) if name in closure.names
        )
    elif holders.is_open(cls):
        # Code that is not scanned, as torch's own, may read any attribute.
        is_torchs = any(base.__module__.startswith("torch.") for base in cls.__mro__)
        every = is_thorough or is_torchs or closure.data_only
        attributes = holders.attributes_of(value)
        for key, slot in holders.fields_of(cls).items():
            if every or key in closure.names:
                yield key, (slot.__get__, value)
        if attributes is not None and every and not by_entry:
            yield None, attributes
        elif attributes is not None:
            # A new attribute may hide a default of the class.
            defaults = (item for base in cls.__mro__[:-1] for item in list(vars(base).items()))
            names = closure.names & {k for k, item in defaults if is_thorough or not _is_code(item)}
            names |= {str(key) for key in keys if every or key in closure.names}
            yield from ((Attribute(name), (attributes.get, name)) for name in sorted(names))


def _is_code(value: Any) -> bool:
    return holders.is_definition(value) or hasattr(type(value), "__get__")
