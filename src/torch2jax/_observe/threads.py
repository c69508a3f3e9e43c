"""Tells whether any other thread can have run Python code during a stretch of time."""

import contextlib
import sys
import threading
import time

from .. import _core


class OtherThreads:
    """The stretch starts when this is made."""

    def __init__(self, inside_call: bool) -> None:
        """`inside_call` says that this thread is itself serving a call from XLA."""
        self._own_calls = int(inside_call)
        self._start = _progress()

    def may_have_run(self) -> bool:
        return _core.active_calls() > self._own_calls or _progress() != self._start


def _progress() -> dict[object, object]:
    """The CPU time of each other Python thread, and the count of calls from XLA's threads."""
    found: dict[object, object] = {"XLA": _core.call_counts()}
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and thread.native_id is not None:
            if sys.platform != "linux":
                return {"unknown": object()}
            # This is how Linux numbers a thread's CPU clock. `pthread_getcpuclockid` gives the same
            # number, but it can crash if the thread has ended.
            with contextlib.suppress(OSError):
                found[thread] = time.clock_gettime_ns(~thread.native_id << 3 | 6)
    return found
