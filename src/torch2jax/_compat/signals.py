"""Holds back Ctrl-C while torch runs under our modes, until it is safe to raise.

Python runs a signal's handler between any two instructions of the main thread. Under a mode, many
of those instructions lie in callbacks from torch's C++, where an exception can abort the process.
Others lie in the code that undoes a trial run. So the handler waits for `deliver`.
"""

import contextlib
import signal
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

_pending: list[Callable[[], Any]] = []
_deferring = threading.Lock()


def deliver() -> None:
    """Runs the handlers that are waiting, which may raise."""
    while _pending and threading.current_thread() is threading.main_thread():
        _pending.pop(0)()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Handlers wait for `deliver`, or for the end of the outermost such block."""
    if threading.current_thread() is not threading.main_thread() or _deferring.locked():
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
        with _deferring:
            yield
    finally:
        is_over = True
        for number, handler in handlers.items():
            if signal.getsignal(number) is defer:
                signal.signal(number, handler)
        deliver()
