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
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .. import _core
from .._compat import torch_api
from . import holders
from .changes import Change, Holder, Place, undo
from .holders import Contents
from .profiling import profiled

# Built-in functions of these modules, and methods of their classes, keep the GIL.
_KEEP_GIL = {"builtins", "collections", "itertools", "_operator", "_heapq", "_bisect", "_functools"}
_BLOCKING = (print, open, input)
_LONG_INTERVAL = 0.25  # Seconds, before Python would take the GIL from the function by force.


class PrivateView:
    def __init__(self, changes: list[Change]) -> None:
        """`changes` happened during the first trial, on this thread or on another."""
        # A place leaves this set as soon as another thread is seen to change it.
        self.places = {change.place for change in changes}
        # The function's changes, in its latest run, to places that have left that set.
        self.contested: dict[Place, Change] = {}
        self._changed: set[Place] = set()  # By the function, in any run of its latest trial.
        self._doubtful = frozenset(self.places)
        self._private = {change.holder: change.holder.contents for change in changes}
        # To read a NumPy generator releases the GIL, so that comes before any value is swapped.
        in_order = sorted(self._private, key=lambda holder: not holder.is_generator)
        self._readings: dict[Holder, Holder] = {}  # The latest reading of each object.
        self._public = {holder: self._read(holder) for holder in in_order}
        self._interval = sys.getswitchinterval()
        self._is_private = False
        self._stack = [False]  # For each call in progress, whether it has the private view.
        # To free a tensor releases the GIL, so the function never holds the last reference to one.
        self._tensors: list[Tensor] = []
        time.sleep(self._interval)  # A thread that never pauses would take the GIL by force.
        for holder in self._public:
            self._read_public(holder)

    def changes(self) -> list[Change]:
        """What the function has changed in its view."""
        found = [c for h, now in self._private.items() for c in self._between(h, h.contents, now)]
        self._changed.update(change.place for change in found)
        return found

    def own_places(self) -> set[Place]:
        """Where only the function has made a change, even if a later run has taken that back."""
        self.changes()
        return self.places & self._changed

    def added_to(self, holder: Holder) -> list[Any]:
        """The items that the function has put in a sequence, if its view of that is private."""
        return holder.added_in(self._private[holder]) if holder.place(None) in self.places else []

    def restart(self) -> None:
        self._private = {holder: holder.contents for holder in self._private}

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        self.contested, self._changed = {}, set()
        try:
            with profiled(self._on_event):
                yield
        finally:
            self._switch(False)

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if event == "call":
            # The modes that run torch's operators are ours, so no kernel has the private view.
            module = str(frame.f_globals.get("__name__"))
            is_users = module.startswith("torch.nn.") or not holders.in_framework(module)
            is_users &= bool(frame.f_builtins)  # A named tuple's constructor has no module.
            self._stack.append(is_users or (self._stack[-1] and not module.startswith("torch2jax")))
        elif event == "c_call":
            self._stack.append(self._stack[-1] and self._keeps_gil(argument))
        elif len(self._stack) > 1:
            self._stack.pop()
        was_private = self._is_private
        self._switch(self._stack[-1])
        if event == "return" and self._is_private and not was_private:
            results = argument if type(argument) in (tuple, list) else [argument]
            self._tensors += [result for result in results if issubclass(type(result), Tensor)]
        elif self._tensors and not self._is_private and (was_private or not any(self._stack)):
            references, self._tensors = list(map(weakref.ref, self._tensors)), []
            self._tensors = [t for reference in references if (t := reference()) is not None]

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
            time.sleep(0)  # A thread that is waiting for the GIL would soon take it by force.
            sys.setswitchinterval(_LONG_INTERVAL)
            for holder in self._public:
                now = self._read_public(holder)
                self._show(holder, self._private[holder], now)
        else:
            for holder in reversed(self._public):
                now = self._read(holder)
                if not holder.is_generator:
                    for change in holder.changes(self._public[holder], now):
                        if change.place in self._doubtful and change.place not in self.places:
                            self.contested[change.place] = change
                    self._private[holder] = now
                    self._show(holder, self._public[holder], now)
                elif holder.changes(self._public[holder], now):
                    self._private[holder] = self._public[holder] = now
            sys.setswitchinterval(self._interval)

    def _read_public(self, holder: Holder) -> Contents:
        before, self._public[holder] = self._public[holder], (now := self._read(holder))
        self.places -= {change.place for change in self._between(holder, before, now)}
        return now

    def _show(self, holder: Holder, wanted: Contents, now: Contents) -> None:
        if not holder.is_generator:  # A draw comes again from any state.
            undo(self._between(holder, wanted, now), wanted)

    def _between(self, holder: Holder, a: Contents, b: Contents) -> list[Change]:
        """The changes at the places that are still private."""
        owner, _ = holder.place(None)
        if not any(identity == owner for identity, _ in self.places):
            return []
        return [change for change in holder.changes(a, b) if change.place in self.places]

    def _read(self, holder: Holder) -> Contents:
        """The view is switched around every operator, so what has not changed is not read again."""
        with torch_api.without_function_modes():
            latest = self._readings.get(holder)
            if latest is None or not _core.watched_unchanged(*latest.watched):
                latest = self._readings[holder] = Holder(holder.value, key="").record()
        return latest.contents
