"""Turns the changes that a run made to its closure into fields of its `Observations`."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .._compat import torch_api
from . import holders
from .closure import Change, is_in_module
from .history import History
from .isolation import Subject
from .watch import Place, place_of


def describe_changes(
    subject: Subject,
    history: History,
    changes: Sequence[Change],
    is_derived: Callable[[Tensor], bool],
) -> tuple[dict[str, Any], set[Place]]:
    """The fields, and the places that were changed."""
    generators = [c for c in changes if _is_generator(c)]
    lasting = [c for c in changes if not subject.is_lent(c.node) and not _is_generator(c)]
    stored = [c for c in lasting if any(map(is_derived, subject.new_tensors(c.new)))]
    # To add an item disturbs no concurrent call. To replace one, or to change a module, may.
    rebinds = any(c.old is not holders.ABSENT for c in stored) or any(
        is_in_module(c.node) for c in lasting
    )
    reset = [c.label for c in changes if subject.is_lent(c.node)]
    fields = {
        "changed": history.latest_changes,
        "weight_caches": tuple(c.label for c in changes if history.caches_parameters(subject, c)),
        "rebinds_state": rebinds,
        "stores_tensors": bool(stored),
        "carried_state": history.carried,
        "state_is_reset": history.carried in reset,
        "stores_arguments": history.stores_arguments,
        "host_generator": next((c.node.label() for c in generators), None),
    }
    if history.carried in [c.label for c in generators]:
        fields["carried_state"] = None  # The warning about the generator says it better.
    if history.is_erratic and subject.may_have_drawn():
        # Another thread has run, so the generator's moving proves nothing. But two runs on the same
        # arguments computed different things, and nothing else explains that.
        fields["host_generator"] = fields["host_generator"] or "Python's or NumPy's generator"
    return fields, {place_of(c.node, c.key) for c in lasting}


def likely_state(subject: Subject, changes: Sequence[Change], read: Container[int]) -> str | None:
    """The label of what looks like state after one real call. `read` has the storages it has read.

    A second call would show for certain, but JAX may have merged all the calls into this one.
    """
    for change in changes:
        if subject.is_lent(change.node) or _is_generator(change):
            continue
        old, holder = change.old, type(change.node.value)
        counts = type(old) in (int, float) and type(change.new) in (int, float)
        is_reused = issubclass(type(old), Tensor) and torch_api.storage_id(old) in read
        if counts or is_reused or holder is np.ndarray:
            return change.label
    return subject.advanced_iterator()


def _is_generator(change: Change) -> bool:
    return issubclass(type(change.node.value), holders.HOST_GENERATORS)
