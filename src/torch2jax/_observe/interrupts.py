"""Holds back Ctrl-C during a trial run until it is safe to raise.

Python runs a signal's handler between any two instructions of the main thread. In a trial run, many
of those lie inside callbacks from torch's C++, where an exception can abort the process, or in the
code that undoes the run. So the handler is put off until the function next calls into torch.
"""

import contextlib
import signal
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

_pending: list[Callable[[], Any]] = []


def deliver() -> None:
    """Runs the handlers that are waiting, which may raise."""
    while _pending and threading.current_thread() is threading.main_thread():
        _pending.pop(0)()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {n: h for n in signal.valid_signals() if callable(h := signal.getsignal(n))}
    is_over = False

    def defer(number: int, frame: types.FrameType | None) -> None:
        handler: Any = handlers[number]  # type: ignore[index]
        # A second signal gets through at once, in case the function is stuck outside torch.
        if is_over or _pending:
            _pending.clear()
            handler(number, frame)
        else:
            _pending.append(lambda: handler(number, frame))

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        is_over = True
        for number, handler in handlers.items():
            if signal.getsignal(number) is defer:
                signal.signal(number, handler)
        deliver()
