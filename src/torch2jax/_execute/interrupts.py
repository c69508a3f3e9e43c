"""Ctrl-C during a call that XLA is running on the main thread."""

import gc
import sys
import threading
from typing import Any

from .._compat import thread_state
from .._modes import locks, randomness


def interrupt_in(error: BaseException | None, callers_error: BaseException | None) -> bool:
    """Whether `error` is an interrupt, or one caused it by leaving some cleanup half done.

    `callers_error` is what was being handled when the call began, which may be an interrupt too.
    """
    while error is not None and error is not callers_error:
        if isinstance(error, KeyboardInterrupt):
            return True
        error = error.__context__
    return False


def recover() -> None:
    """Does the cleanup that the interrupt may have skipped. The handler resets torch's state."""
    gc.collect()  # An abandoned context manager would otherwise end at some later time.
    thread_state.drop_unreadable_hooks()
    randomness.forget_thread()
    locks.release_thread()


def deliver(error: BaseException | None) -> bool:
    """Has an interrupt come out of the jitted call as itself, and not as XLA's error.

    XLA takes only a string from a failed call, and JAX raises its own exception type for it.
    Raising the signal again does not help: Python would handle it only after the caller's
    `except KeyboardInterrupt` had been passed over. Nor can the call pretend to succeed, since the
    rest of the program would then run on garbage. That leaves a trace function, which Python calls
    as an exception arrives in a frame. What it raises takes that exception's place, and Python then
    removes it.

    Returns True if a debugger is tracing already. The handler then does raise the signal again.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and interrupt_in(error, sys.exception())):
        return False
    if sys.gettrace() not in (None, _trace_nothing):
        return True
    caller = sys._getframe().f_back  # The handler is C++, so this is the frame that called JAX.
    if caller is not None:
        caller.f_trace = _raise_interrupt
        sys.settrace(_trace_nothing)
    return False


def _trace_nothing(*_: Any) -> None:
    """A frame's own trace function is only called while the thread has one too."""


def _raise_interrupt(*_: Any) -> None:
    raise KeyboardInterrupt
