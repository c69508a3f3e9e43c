"""Running the function again: whether that is harmless, and what the user is told of it."""

import sys
from typing import Any

import torch

from .._base.warn import warn_once
from .._observe.learned import learned
from .._program.signature import Signature
from .._program.task import Task
from ..errors import PerformanceWarning
from . import call_log
from .autograd import tapes
from .statistics import Recomputation, of_task

OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)


def is_repeatable(signature: Signature) -> bool:
    """Whether the function has no side effect, as far as it was declared or seen."""
    known = learned[signature]
    has_effect = signature.function.options.has_side_effect or known.policy.remembers
    return not (has_effect or known.policy.carries_state)


class Attempt:
    """A block that a slower way can stand in for. It swallows an error, and keeps what it was.

    The error itself is let go, since its frames hold tensors. One that Ctrl-C caused, by leaving
    some cleanup half done, is not swallowed.
    """

    kind: type[BaseException] | None = None
    text = ""

    def __enter__(self) -> "Attempt":
        self._callers = sys.exception()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if not isinstance(error, Exception):
            return False
        cause: BaseException | None = error
        while cause is not None and cause is not self._callers:
            if isinstance(cause, KeyboardInterrupt):
                return False
            cause = cause.__context__
        self.kind, self.text = kind, str(error)
        return True

    @property
    def ran_out_of_memory(self) -> bool:
        return self.kind is not None and issubclass(self.kind, OUT_OF_MEMORY)


def note_recomputation(task: Task, cause: Recomputation) -> None:
    of_task[task].recomputations[cause] += 1
    call_log.note_recomputation(cause)
    learned[task.signature].note_recomputation()
    if cause is Recomputation.EVICTED:
        function = task.signature.function
        message = (
            f"{function.name} runs its forward pass again for its derivative, because "
            f"{cause.value}. If there is memory to spare, set {tapes.BUDGET_VARIABLE} to more "
            "bytes. If not, use jax.checkpoint to choose what is recomputed."
        )
        warn_once(function, message, PerformanceWarning, topic="evicted")


def make_room(task: Task, queue: tapes.Queue, error: BaseException) -> bool:
    """Drops the waiting graphs after a call ran out of memory. Returns whether to try it again."""
    freed, function = tapes.drop_for_memory(queue), task.signature.function
    if not freed:
        return False
    dropped = f"torch2jax dropped {freed / 2**20:,.1f} MiB of graphs that awaited a backward pass"
    remedy = f"Set {tapes.BUDGET_VARIABLE} to fewer bytes, or use jax.checkpoint."
    if task.aliases or not is_repeatable(task.signature):  # It may have updated an operand already.
        error.add_note(f"{dropped}, but did not repeat a call that has side effects. {remedy}")
        return False
    message = (
        f"{function.name} ran out of memory, so {dropped}, and called it again. Those backward "
        f"passes will repeat their forward passes. {remedy}"
    )
    warn_once(function, message, PerformanceWarning, topic="out of memory")
    return True
