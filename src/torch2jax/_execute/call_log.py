"""A log of the calls that XLA makes while `explain` is running a function."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator

import torch

from .. import _core
from .._observe.learned import learned
from .._program.task import Task
from .statistics import Recomputation


@dataclasses.dataclass(frozen=True)
class LoggedCall:
    task: Task
    device: torch.device
    seconds: float  # On the host.
    took_lock: bool
    was_observed: bool
    recomputations: list[Recomputation]


_thread = threading.local()
open_logs: list[list[LoggedCall]] = []  # While there is one, every call goes through its runner.


@contextlib.contextmanager
def logging() -> Iterator[list[LoggedCall]]:
    log: list[LoggedCall] = []
    open_logs.append(log)
    try:
        _core.clear_fast_paths()
        yield log
    finally:
        open_logs[:] = [other for other in open_logs if other is not log]


@contextlib.contextmanager
def entry(task: Task, device: torch.device, took_lock: bool) -> Iterator[None]:
    """Logs the call that is made inside."""
    was_observed, causes = learned[task.signature].policy.observe, list[Recomputation]()
    _thread.causes, start = causes, time.perf_counter()
    try:
        yield
    finally:
        del _thread.causes
        seconds = time.perf_counter() - start
        for log in open_logs:
            log.append(LoggedCall(task, device, seconds, took_lock, was_observed, causes))


def note_recomputation(cause: Recomputation) -> None:
    getattr(_thread, "causes", []).append(cause)
