"""One object of a closure as it was found: how it has changed since, and how to take that back."""

import collections
import dataclasses
import itertools
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from .. import _core
from .._base import trees
from .._base.trees import SCALARS, Attribute
from .._compat import torch_api
from . import holders
from .holders import ABSENT, Contents, Global

_LONG_SEQUENCE = 256
_NAMED_BY_THEMSELVES = (Global, types.CellType, type)

# One entry of one object: the object's id, and the entry's key. None stands for all its entries.
Place = tuple[int, Any]


@dataclasses.dataclass(eq=False)
class Holder:
    """One object of a closure, with the way to it and the contents that it had when found."""

    value: Any
    parent: "Holder | None" = None
    key: Any = None  # In the parent. For a root, its label.
    named: bool = True  # See `ClosureScan`.
    contents: Contents = holders.NOTHING
    watched: tuple[Any, Any] = (), ()  # Probes and their readings. See src/cpp/watch.h.

    def __post_init__(self) -> None:
        parent, is_variable = self.parent, type(self.value) is Global
        self.is_global: bool = is_variable or bool(parent and parent.is_global)
        # A library's object is reached through a step such as `library.name`, whose key has a dot.
        is_qualified = is_variable and "." in self.key
        self.is_of_library: bool = is_qualified or bool(parent and parent.is_of_library)
        self.links: list[Any] = []  # What the object leads to, such as its class or its variables.

    @property
    def is_generator(self) -> bool:
        return issubclass(type(self.value), holders.HOST_GENERATORS)

    def record(self) -> "Holder":
        """Reads the contents. Probes go first, to show what another thread changes meanwhile."""
        probes = holders.probes_for(self.value)
        self.watched = probes, _core.read_watched(probes)
        self.contents = holders.read(self.value)
        return self

    def ancestry(self) -> Iterator["Holder"]:
        """This holder, and each one before it on the way from a root."""
        holder: Holder | None = self
        while holder is not None:
            yield holder
            holder = holder.parent

    def place(self, key: Any) -> Place:
        if type(self.value) is Global:
            return id(self.value.namespace), self.value.name
        return id(self.value), key if isinstance(key, str) else None

    def label(self, key: Any = None) -> str:
        """How the user would write this object, or its entry `key`."""
        path = [key]
        for holder in self.ancestry():
            if holder.parent is None or issubclass(type(holder.value), _NAMED_BY_THEMSELVES):
                break
            path.append(holder.key)
        root = holder.value.__name__ if issubclass(type(holder.value), type) else holder.key
        steps = [step for step in reversed(path) if step is not None]
        return trees.describe_path(str(root), tuple(torch_api.without_module_tables(steps)))

    def is_in_module(self) -> bool:
        """Whether this is a torch module, or one of its dicts, such as that of its parameters."""
        owner = self.parent if self.parent and issubclass(type(self.value), dict) else self
        return issubclass(type(owner.value), torch.nn.Module)

    def changes(self, before: Contents, after: Contents) -> list["Change"]:
        """The entries that differ between two readings of this object, or of a copy of it."""
        if before is after:
            return []
        before, after = self._past_common_start(before, after)
        if type(self.value) in (list, collections.deque) and len(before.values) > _LONG_SEQUENCE:
            return self._changes_of_long_sequence(before, after)
        if len(before.values) == len(after.values):
            same_keys = map(operator.eq, map(_identity, before.keys), map(_identity, after.keys))
            if all(map(operator.is_, before.values, after.values)) and all(same_keys):
                return []
            is_set = issubclass(type(self.value), set | frozenset)  # A copy may have another order.
            if is_set and set(map(_identity, before.values)) == set(map(_identity, after.values)):
                return []
        old, new = ({_identity(e[0]): e for e in c.items()} for c in (before, after))
        found = []
        for identity, (key, _) in (old | new).items():
            was, now = (side.get(identity, (key, ABSENT))[1] for side in (old, new))
            if not holders.same(was, now):
                found.append(Change(self, key, was, now))
        if not found and issubclass(type(self.value), dict) and self.is_in_module():
            # A module runs its layers and its hooks in the order of a dict, so that order counts.
            entries = zip(before.keys, before.values, after.values, strict=False)
            found = [Change(self, *entry) for entry in entries if not holders.same(*entry[1:])]
        return found

    def _past_common_start(self, before: Contents, after: Contents) -> Iterator[Contents]:
        """A long container mostly changes at its end. The rest is compared without Python code."""
        differs = map(operator.is_not, before.values, after.values)
        if type(self.value) not in (tuple, *holders.SEQUENCES):
            differs = map(operator.or_, differs, map(operator.is_not, before.keys, after.keys))
        shorter = min(len(before.values), len(after.values))
        start = next(itertools.compress(itertools.count(), differs), shorter)
        return (Contents(keys[start:], values[start:]) for keys, values in (before, after))

    def _changes_of_long_sequence(self, before: Contents, after: Contents) -> list["Change"]:
        """One push can move every item. So after the first difference, only new items count."""
        pairs = itertools.zip_longest(before.values, after.values, fillvalue=ABSENT)
        old_ids, found = {id(ABSENT), *map(id, before.values)}, list[Change]()
        for index, (was, now) in enumerate(pairs, before.keys[0]):
            if not (was is now or (found and id(now) in old_ids) or holders.same(was, now)):
                found.append(Change(self, index, was, now))
        return found

    def added_in(self, now: Contents) -> list[Any]:
        """The items that are new in a later reading of this sequence, wherever they stand."""
        items = {id(item): item for item in now.values}
        new = collections.Counter(map(id, now.values))
        new.subtract(map(id, self.contents.values))
        return [items[identity] for identity in new.elements()]

    def changes_so_far(self) -> list["Change"]:
        return self.changes(self.contents, holders.read(self.value))


class Change(NamedTuple):
    """An entry of an object that is not what it was. A value is ABSENT where there was none."""

    holder: Holder
    key: Any
    old: Any
    new: Any

    @property
    def label(self) -> str:
        grew = self.old is ABSENT and isinstance(self.key, int)
        return self.holder.label(None if grew else self.key)

    @property
    def place(self) -> Place:
        return self.holder.place(self.key)


def undo(changes: Iterable[Change], before: Contents | None = None) -> None:
    """Takes back these changes, and leaves all other entries.

    A sequence goes back as a whole: to `before`, or else to what it held when it was found.
    """
    by_holder = collections.defaultdict(list)
    for change in changes:
        by_holder[change.holder].append((change.key, change.old))
    with torch_api.without_function_modes():
        for holder, entries in by_holder.items():
            is_sequence = issubclass(type(holder.value), holders.SEQUENCES)
            whole = holder.contents if before is None else before
            holders.write(holder.value, whole.items() if is_sequence else entries)


def _identity(key: Any) -> Any:
    """Stands for a dict's key without calling its `__hash__`."""
    return (type(key), key) if type(key) in SCALARS or type(key) is Attribute else id(key)
