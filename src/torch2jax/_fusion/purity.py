"""A fused call runs no Python, so a function that has any effect must stay an ordinary call."""

import contextlib
from collections.abc import Sequence

from torch import Tensor

from .._compat import torch_api
from .._compat import torch_fx as compat
from .._devices.placement import CPU
from .._modes import locks
from .._observe import holders
from .._observe.closure import Change
from .._observe.isolation import Subject, opened
from .._observe.learned import learned
from .._program.signature import Signature
from .._trial.run import run_trial
from .graph import Graph, Value, needed_for
from .untraceable import Untraceable


class _NeedsData(Exception):
    pass


def observe_without_data(signature: Signature) -> None:
    """With `output_shapes` there was no trial. This makes one, but never on made-up values."""

    def no_values() -> list:
        raise _NeedsData

    with (
        locks.lock_for(signature.function, True) or locks.NO_LOCK,
        opened(signature.inputs) as subject,
        compat.distributions_unvalidated(),
        contextlib.suppress(_NeedsData),
    ):
        found = run_trial(subject, CPU, no_values)
        learned[signature].record(found.observations, subject, found.own_places)


def require_no_known_effect(signature: Signature) -> None:
    """For what the options and the trial run say. A trace finds the rest."""
    if signature.function.options.has_side_effect:
        raise Untraceable("has a side effect, as has_side_effect=True says")
    seen = learned[signature].observations
    if seen is None:
        return
    if learned[signature].policy.carries_state:
        raise Untraceable(f"changes {seen.carried_state}")
    if seen.not_undone:
        raise Untraceable(f"changes {seen.not_undone}, unless another thread did")
    if seen.host_generator:  # A number that it drew would be the same in every call.
        raise Untraceable(f"draws random numbers from {seen.host_generator}")
    if seen.uses_global_generator:
        raise Untraceable("seeds or rewinds torch's generator, as a checkpoint with dropout does")


def cached_tensors(subject: Subject) -> list[tuple[str, Tensor]]:
    """What a traced run has stored in places that were empty, each with the place's label.

    Those may be caches, as `torch.distributions` keeps. Any other change is refused.
    """
    found: list[tuple[str, Tensor]] = []
    if subject.inputs.function.options.assume_pure:
        return found
    with compat.real_tensors():
        for change in subject.changes():
            if not subject.is_lent(change.node):  # A module's copy is reset after any call.
                tensors = list(filter(torch_api.is_fake, subject.new_tensors(change.new)))
                if not (tensors and _fills_a_blank(change)):
                    raise Untraceable(f"changes {change.label}")
                found += [(change.label, tensor) for tensor in tensors]
    return found


def require_caches(graph: Graph, stored: Sequence[tuple[str, Value | None]]) -> None:
    """A cache is the same in every call, so nothing is lost if each call computes it again."""
    for label, value in stored:
        nodes, values = needed_for(graph.nodes, [value], checks=False)
        if values.intersection(graph.inputs) or any(node.ordinal is not None for node in nodes):
            raise Untraceable(f"changes {label}")


def _fills_a_blank(change: Change) -> bool:
    was_blank = change.old is holders.ABSENT or change.old is None
    return was_blank and not isinstance(change.node.value, Sequence)
