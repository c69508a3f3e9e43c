"""Notices a tensor that one wrapped function leaves behind and another one reads.

Each of them looks pure by itself: one writes an attribute that it never reads, and the other reads
a constant. But JAX sees no link between them, so it may drop or reorder the first call, and a
derivative leaves out that path.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._base.warn import warn_once
from .._compat import torch_api
from .._program.function import Function
from .._program.observations import Observations
from ..errors import StateWarning
from .closure import Change
from .history import History, label_of
from .isolation import Subject
from .watch import place_of

# For each trace in progress, the functions that it has called so far.
_calls: weakref.WeakKeyDictionary[Any, dict[Observations, str]] = weakref.WeakKeyDictionary()
# The tensor attributes that `wrap_module` puts back after a call: the writer's name and a label.
_put_back = WeakIdKeyDictionary()


def describe(
    subject: Subject,
    history: History,
    changes: Sequence[Change],
    read: Sequence[Tensor],
    written: Sequence[Tensor],
) -> dict[str, Any]:
    """The `Observations` fields for one run, which has read and written closed-over tensors.

    A spot is a `Place` that holds a tensor, or else the storage of one that is written in place.
    """
    leaves: dict[Any, str] = {}
    put_back = []
    for tensor in written:
        if history.depends_on_call(tensor):
            leaves[torch_api.storage_id(tensor)] = label_of(subject, tensor)
    for change in changes:
        if any(map(history.depends_on_call, subject.new_tensors(change.new))):
            if not subject.is_lent(change.node):
                leaves[place_of(change.node, change.key)] = change.label
            elif issubclass(type(change.old), Tensor):
                put_back.append((change.old, change.label))

    storages = set(map(torch_api.storage_id, read))
    reads: set[Any] = set(storages)
    for node in subject.closure.nodes.values():
        if issubclass(type(node.value), Tensor) and torch_api.storage_id(node.value) in storages:
            while node.parent is not None:
                reads.add(place_of(node.parent, node.key))
                node = node.parent
    return {
        "leaves_at": tuple(leaves.items()),
        "reads_at": frozenset(reads - leaves.keys()),
        "put_back": tuple(put_back),
    }


def note_call(trace: Any, function: Function, seen: Observations) -> None:
    """`function` is being called within `trace`, which is the outermost one."""
    earlier = _calls.setdefault(trace, {})
    if seen in earlier:
        return
    for other, name in earlier.items():
        pairs = (other, name, seen, function.name), (seen, function.name, other, name)
        for writer, writer_name, reader, reader_name in pairs:
            for spot, label in writer.leaves_at:
                if spot in reader.reads_at:
                    reason = (
                        "JAX may drop or reorder the calls, and derivatives leave out that path"
                    )
                    _warn(function, writer_name, label, reader_name, reason)
    earlier[seen] = function.name


def check_module(function: Function, seen: Observations) -> None:
    """A module's attributes are reset after each call, so even eager calls hand nothing over."""
    for tensor, label in seen.put_back:
        _put_back[tensor] = function.name, label
    if seen.carried_state is not None:  # That has a warning of its own.
        return
    for tensor in seen.closed_over:
        if tensor in _put_back:
            writer, label = _put_back[tensor]
            _warn(function, writer, label, function.name, "wrap_module resets it after each call")


def _warn(owner: Function, writer: str, label: str, reader: str, reason: str) -> None:
    message = (
        f"{writer} sets {label}, and {reader} reads it. But {reason}. Return that value from the "
        "first and pass it to the second, or wrap both as one function."
    )
    warn_once(owner, message, StateWarning, topic="handover")
