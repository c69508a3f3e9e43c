"""Finds a cache that a module filled from its parameters before it was wrapped.

Such a tensor does not follow `params`. If it was made under `no_grad`, nothing about it tells it
from a constant. But a cache comes back: so the module is tried with that place emptied, to see
whether it fills the place again from its parameters.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._compat import torch_api
from .._observe import holders
from .._observe.closure import Node
from .._observe.isolation import Subject
from .._program.observations import Observations

# Makes a trial run, and returns its `Findings`. The function that it is given prepares the copy of
# the closure first.
Rerun = Callable[[Callable[[], None]], Any]


def old_cache(subject: Subject, seen: Observations, rerun: Rerun) -> str | None:
    """The label of one that the run which gave `seen` has read."""
    if not (subject.inputs.parameters and seen.closed_over):
        return None
    for places in _places_read(subject, seen):
        for blank in (None, holders.ABSENT):  # Code asks `is None`, or else `hasattr` or `in`.
            with contextlib.suppress(Exception):  # It cannot do without a constant.
                found = rerun(functools.partial(_empty, subject, places, blank))
                for holder, key in places:
                    if holder.label(key) in found.observations.weight_caches:
                        return holder.label(key)
    return None


def _places_read(subject: Subject, seen: Observations) -> list[list[tuple[Node, Any]]]:
    """The object and key of each tensor that is no weight. Like layers are tried together."""
    read = {torch_api.storage_id(t) for t in seen.closed_over if t.is_floating_point()}
    groups: dict[Any, list[tuple[Node, Any]]] = {}
    for node in subject.closure.nodes.values():
        if issubclass(type(node.value), Tensor) and torch_api.storage_id(node.value) in read:
            while node.parent is not None and issubclass(type(node.parent.value), tuple | list):
                node = node.parent
            if (holder := node.parent) is not None:
                name = holder.key if issubclass(type(holder.value), dict) else node.key
                groups.setdefault((type(holder.value), str(name)), []).append((holder, node.key))
    return list(groups.values())


def _empty(subject: Subject, places: list[tuple[Node, Any]], blank: Any) -> None:
    for holder, key in places:
        if subject.has_copy(holder) or subject.is_lent(holder):
            copy = subject.copy_of(holder.value)
            entries = dict(zip(*holders.read(copy), strict=True)) | {subject.copy_of(key): blank}
            keys = [k for k, value in entries.items() if value is not holders.ABSENT]
            holders.write(copy, holders.Contents(keys, [entries[k] for k in keys]))
