"""Runs a function on XLA's device, wherever the tensors that it closes over live."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.side_table import SideTable
from .._compat import function_modes, torch_api
from .._program.function import Function
from .._program.policy import Policy
from . import mixing
from .replicas import Replicas, replicas_of
from .router import Router, Use

__all__ = ["Router", "backward", "forward", "gpus_used", "is_needed"]


class _Habit(NamedTuple):
    """What a call did, if it only read replicas, with functions that stay on the device."""

    functions: frozenset[Any]
    originals: tuple[weakref.ref[Tensor], ...]


gpus_used: SideTable[set[torch.device]] = SideTable("gpus", lambda _: set())
_habits: SideTable[dict[torch.device, _Habit]] = SideTable("habits", lambda _: {})  # By policy.


def is_needed(function: Function, policy: Policy, device: torch.device) -> bool:
    """Whether the function may close over a tensor that is not on `device`."""
    if policy.remembers and len(gpus_used[function]) > 1:
        return True  # What it stored on one GPU, it may read on another.
    return any(t.device != device for t in policy.closed_over)


@contextlib.contextmanager
def forward(function: Function, policy: Policy, device: torch.device) -> Iterator[None]:
    """Routes one run of the function, and then copies home the replicas that it wrote to."""
    habits = _habits[policy]
    router = _HabitRouter(device, replicas_of[function], habits.pop(device, None))
    try:
        with router:
            yield
    finally:
        router.write_back(policy.written_closed_over)
    if not policy.written_closed_over and (habit := router.habit()) is not None:
        habits[device] = habit


def backward(function: Function, policy: Policy, device: torch.device) -> Router:
    """Routes the user's code in a backward pass."""
    return Router(device, replicas_of[function], only=policy.closed_over)


class _HabitRouter(Router):
    """A `Router` that costs a third as much, for as long as the call does what the last one did.

    It checks the replicas once, and then only looks operands up in a table. At the first function
    or tensor that is new to it, it becomes an ordinary `Router`.
    """

    def __init__(self, device: torch.device, replicas: Replicas, habit: _Habit | None) -> None:
        super().__init__(device, replicas)
        self._habit: _Habit | None = None
        self._known: frozenset[Any] = frozenset()
        # It takes torch's refusal to reveal a new tensor, and an outer mode would cure that first.
        if habit is None or replicas.has_scripts or function_modes.active():
            return
        originals = [reference() for reference in habit.originals]
        with torch_api.without_function_modes():
            found = replicas.find_all(originals, device, self._batches)
        if found is not None:
            self._habit, self._known = habit, habit.functions
            self._pairs = list(zip(originals, found, strict=True))
            self._swap = dict(zip(map(id, originals), (r.tensor for r in found), strict=True)).get

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._known:
            try:
                swapped = map(self._swap, map(id, args), args)
                return func(*swapped, **kwargs) if kwargs else func(*swapped)
            except (RuntimeError, TypeError) as error:
                if not mixing.is_about_devices(error):
                    raise
        if self._habit is not None:
            self._break_habit()
        return super().__torch_function__(func, types, args, kwargs)

    def _break_habit(self) -> None:
        self._habit, self._known, self._simple = None, frozenset(), None
        for original, replica in self._pairs:
            assert original is not None
            self._uses[id(original)] = {self.device: Use(original, replica.tensor, replica.version)}

    def pause(self) -> None:
        if self._habit is not None:
            self._break_habit()
        super().pause()

    def write_back(self, mutated: Iterable[Tensor]) -> None:
        if self._habit is not None:
            with torch_api.without_function_modes():
                if all(replica.is_untouched() for _, replica in self._pairs):
                    return
            self._break_habit()
        super().write_back(mutated)

    def habit(self) -> _Habit | None:
        """For the next call, once this one has ended."""
        if self._habit is not None or self._simple is None:
            return self._habit
        originals = (weakref.ref(use.original) for use in self._every_use())
        return _Habit(frozenset(self._simple), tuple(originals))
