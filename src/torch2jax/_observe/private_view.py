"""Tells a function's own changes to shared objects from those of other threads.

A trial is repeated with a private view of the places that changed. While the function's Python
runs, this thread holds the GIL, and the places have their values from before the first trial.
Wherever the GIL may be released, as in a kernel or in `sleep`, the real values are swapped back in.
So the function's own change comes again in the private view, and other threads never see that view.
"""

import contextlib
import sys
import time
import types
from collections.abc import Iterator
from typing import Any

from .._compat import torch_api
from . import holders
from .closure import Change, Holder
from .profiling import profiled

# Built-in functions of these modules, and methods of their classes, keep the GIL.
_KEEP_GIL = {"builtins", "collections", "itertools", "_operator", "_heapq", "_bisect", "_functools"}
_BLOCKING = (print, open, input)
_LONG_INTERVAL = 10.0  # Seconds, before Python would take the GIL from the function by force.


class PrivateView:
    def __init__(self, changes: list[Change]) -> None:
        """`changes` happened during the first trial, on this thread or on another."""
        # A place leaves this set as soon as another thread is seen to change it.
        self.places = {change.place for change in changes}
        self._private = {change.holder: change.holder.contents for change in changes}
        self._public = {holder: _read(holder) for holder in self._private}
        self._interval = sys.getswitchinterval()
        self._is_private = False
        self._stack = [False]  # For each call in progress, whether it has the private view.
        time.sleep(self._interval)  # A thread that never pauses would take the GIL by force.
        self._drop_other_threads_places()

    def changes(self) -> list[Change]:
        """What the function has changed in its view."""
        return [c for h, now in self._private.items() for c in self._between(h, h.contents, now)]

    def restarted(self) -> "PrivateView":
        self._private = {holder: holder.contents for holder in self._private}
        return self

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        try:
            with profiled(self._on_event):
                yield
        finally:
            self._switch(False)

    def _on_event(self, frame: types.FrameType, event: str, builtin: Any) -> None:
        if event == "call":
            # The modes that run torch's operators are ours, so no kernel has the private view.
            module = str(frame.f_globals.get("__name__"))
            is_users = module.startswith("torch.nn.") or not holders.in_framework(module)
            self._stack.append(is_users or (self._stack[-1] and not module.startswith("torch2jax")))
        elif event == "c_call":
            self._stack.append(self._stack[-1] and self._keeps_gil(builtin))
        elif len(self._stack) > 1:
            self._stack.pop()
        self._switch(self._stack[-1])

    def _keeps_gil(self, builtin: Any) -> bool:
        owner = getattr(builtin, "__self__", None)
        if type(owner) is types.ModuleType:
            return owner.__name__ in _KEEP_GIL and builtin not in _BLOCKING
        is_container = owner is not None and type(owner).__module__ in _KEEP_GIL
        return is_container or any(owner is holder.value for holder in self._private)

    def _switch(self, to_private: bool) -> None:
        if to_private == self._is_private:
            return
        self._is_private = to_private
        if to_private:
            sys.setswitchinterval(_LONG_INTERVAL)
            self._drop_other_threads_places()
            shown, hidden = self._private, self._public
        else:
            self._private = {holder: _read(holder) for holder in self._private}
            shown, hidden = self._public, self._private
        for holder, contents in shown.items():
            holder.restore(contents, self._between(holder, contents, hidden[holder]))
        if not to_private:
            sys.setswitchinterval(self._interval)

    def _drop_other_threads_places(self) -> None:
        for holder, before in self._public.items():
            self._public[holder] = now = _read(holder)
            self.places -= {change.place for change in holder.changes(before, now)}

    def _between(self, holder: Holder, a: holders.Contents, b: holders.Contents) -> list[Change]:
        return [change for change in holder.changes(a, b) if change.place in self.places]


def _read(holder: Holder) -> holders.Contents:
    with torch_api.without_function_modes():
        return holders.read(holder.value)
