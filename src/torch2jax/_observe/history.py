"""Tells whether one call of a function can affect the next.

Many functions change their closure harmlessly: they build a table on first use, or keep their last
activations for a plot. A step counter looks just the same after one run. So a function that changes
anything is watched for a second run, and the two are compared.

The tensors may have no data. So each is known by its *origin*: a hash of the operators that made
it, back to the arguments and the closed-over tensors.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.trees import SCALARS
from .._compat import torch_api
from .._program.operand import Role
from .._program.signature import Inputs
from . import holders
from .closure import Change
from .isolation import Subject


class History:
    """All its tables are keyed by storage, so that views count with their base."""

    def __init__(self) -> None:
        self.runs = 0
        self.from_arguments: set[int] = set()  # Computed from the data that this run was given.
        self._from_parameters: set[int] = set()
        self._shared_caches: dict[int, str] = {}  # Those of them that a reset leaves, with labels.
        self._origins: dict[int, int] = {}
        self._first: tuple[int, dict[str, int]] | None = None  # Its results, and what it left.
        # What this run had changed when Python first saw values from its data. None until then.
        self._before_reading: dict[str, int] | None = None
        self._first_values: list[Tensor] | None = None
        self.carried: str | None = None  # The label of some state that one call hands to the next.
        self.latest_changes: tuple[str, ...] = ()
        self.is_erratic = False  # Two runs differed, though neither was seen to change anything.
        self.stores_arguments = False  # A run has left floating-point values from its data.

    def start(self, arguments: Sequence[Tensor], inputs: Inputs) -> None:
        for storage in self.from_arguments:  # So that a result which uses one of these differs.
            self._origins[storage] = hash(("earlier", self._origins.get(storage)))
        self._before_reading = None
        ids = [torch_api.storage_id(tensor) for tensor in arguments]
        self.from_arguments = {ids[i] for i in inputs.indices(Role.ARGUMENT)}
        self._from_parameters = {ids[i] for i in inputs.parameters}
        for i, storage in enumerate(ids):
            self._origins[storage] = hash(("argument", i))

    def note(self, recipe: Any, sources: Sequence[int], targets: Sequence[int]) -> None:
        """An operator has read the storages `sources`, and has made or written `targets`."""
        origins = self._origins
        origin = hash((recipe, *[origins.get(storage, storage) for storage in sources]))
        for k, storage in enumerate(targets):
            origins[storage] = origin + k
        for derived in (self.from_arguments, self._from_parameters):
            if derived.isdisjoint(sources):
                derived.difference_update(targets)  # An id may be that of a freed storage.
            else:
                derived.update(targets)

    def note_read(self, subject: Subject, storage: int) -> None:
        """Python code is about to see the values in this storage."""
        if self._before_reading is None and storage in self.from_arguments:
            self._before_reading = {c.label: self._value(subject, c.new) for c in subject.changes()}

    def note_copy(self, source: int, target: int) -> None:
        """A copy has its source's origin, so a weight that is saved and restored is unchanged."""
        self.note(None, [source], [target])
        self._origins[target] = self._origins.get(source, source)

    def alias(self, sources: Sequence[int], copies: Iterable[int]) -> None:
        """The bridge has copied a tensor to another device, which is no part of its history."""
        for storage in copies:
            self.from_arguments.discard(storage)
            self._origins[storage] = self._origins.get(sources[0], sources[0]) if sources else 0

    def write_home(self, replica: int, original: int) -> None:
        """A write to a replica counts as one to its original, though a trial never sends it."""
        self._origins[original] = self._origins.get(replica, replica)
        if replica in self.from_arguments:
            self.from_arguments.add(original)

    def first_change(self) -> str | None:
        return next(iter(self._first[1]), None) if self._first else None

    def end(
        self,
        subject: Subject,
        results: Sequence[Tensor],
        changes: Sequence[Change],
        written: Sequence[Tensor],
        values: list[Tensor] | None,
    ) -> None:
        """`written` has closed-over tensors.

        `values` has copies of the results, if both runs have the same real arguments.
        """
        self.runs += 1
        outcome = hash(tuple(map(self._origin, results)))
        left = {label_of(subject, tensor): self._origin(tensor) for tensor in written}
        for change in changes:
            left[change.label] = hash((left.get(change.label), self._value(subject, change.new)))
            if not subject.is_lent(change.node):
                self._shared_caches |= dict.fromkeys(self._cached(subject, change), change.label)
            if self._may_be_from_data(subject, change):
                self.carried = self.carried or change.label
        self.latest_changes = tuple(left)
        stored = [*written, *(t for change in changes for t in subject.new_tensors(change.new))]
        self.stores_arguments |= any(
            t.is_floating_point() and torch_api.storage_id(t) in self.from_arguments for t in stored
        )
        if self._first is None:
            self._first = outcome, left
            self._first_values = values
            return
        first_outcome, first_left = self._first
        moved = [label for label, value in left.items() if first_left.get(label) != value]
        # A cache may give the same values by other operators. With data, the values can show that.
        is_same = outcome == first_outcome or (
            not self.stores_arguments and _equal(values, self._first_values)
        )
        if moved or not is_same:
            self.carried = self.carried or next(iter(moved), None) or self.first_change()
            self.is_erratic = self.carried is None

    def stores_data(self, subject: Subject, change: Change) -> bool:
        """Whether the new value is a number, or holds a tensor computed from the arguments."""
        stored = map(torch_api.storage_id, subject.new_objects(change.new).of_type(Tensor))
        return _has_numbers(subject, change.new) or not self.from_arguments.isdisjoint(stored)

    def caches_parameters(self, subject: Subject, change: Change) -> bool:
        """Whether the new value holds a tensor computed from the parameters, and not from data."""
        return bool(self._cached(subject, change))

    def shared_cache_among(self, read: Iterable[Tensor]) -> str | None:
        """The label of such a cache that an earlier run has left, where no reset reaches it."""
        labels = (self._shared_caches.get(torch_api.storage_id(tensor)) for tensor in read)
        return next(filter(None, labels), None)

    def depends_on_call(self, tensor: Tensor) -> bool:
        storage = torch_api.storage_id(tensor)
        return storage in self.from_arguments or storage in self._from_parameters

    def _may_be_from_data(self, subject: Subject, change: Change) -> bool:
        """A number cannot be traced back, so any that is stored after data was read may be."""
        if self._before_reading is None:
            return False
        if self._before_reading.get(change.label) == self._value(subject, change.new):
            return False
        return type(change.node.value) is np.ndarray or _has_numbers(subject, change.new)

    def _cached(self, subject: Subject, change: Change) -> set[int]:
        stored = set(map(torch_api.storage_id, subject.new_tensors(change.new)))
        return (stored - self.from_arguments) & self._from_parameters

    def _origin(self, tensor: Tensor) -> int:
        storage = torch_api.storage_id(tensor)
        return self._origins.get(storage, storage)

    def _value(self, subject: Subject, value: Any) -> int:
        """A hash of what `value` holds, which does not depend on the identity of new objects."""
        found = subject.new_objects(value)

        def token(item: Any) -> Any:
            if issubclass(type(item), Tensor):
                return self._origin(item)
            if type(item) in SCALARS or issubclass(type(item), np.generic):
                return repr(item)
            is_new = id(item) in found.nodes or holders.is_definition(item)
            return type(item).__qualname__ if is_new else id(item)

        nodes = [n for n in found.nodes.values() if not issubclass(type(n.value), Tensor)]
        return hash((token(value), *(token(v) for node in nodes for v in node.contents.values)))


def label_of(subject: Subject, tensor: Tensor) -> str:
    storage = torch_api.storage_id(tensor)
    for node in subject.closure.nodes.values():
        if issubclass(type(node.value), Tensor) and torch_api.storage_id(node.value) == storage:
            return node.label()
    return "a tensor that it closes over"


def _equal(a: list[Tensor] | None, b: list[Tensor] | None) -> bool:
    if a is None or b is None or [(t.shape, t.dtype) for t in a] != [(t.shape, t.dtype) for t in b]:
        return False
    return all(torch.allclose(x, y, equal_nan=True) for x, y in zip(a, b, strict=True))


def _has_numbers(subject: Subject, value: Any) -> bool:
    inside = (v for node in subject.new_objects(value).nodes.values() for v in node.contents.values)
    kinds = set(map(type, (value, *inside)))
    # A new object's own integers are its sizes and settings.
    is_integer = type(value) is int or (type(value) in (list, tuple, dict) and int in kinds)
    return is_integer or any(issubclass(k, float | np.number | np.ndarray) for k in kinds)
