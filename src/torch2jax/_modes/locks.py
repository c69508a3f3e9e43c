"""Decides which calls may overlap. XLA runs each device's calls on a thread of its own."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import torch

from .. import _core
from .._base.side_table import SideTable
from .._program.function import Function
from .._program.policy import Policy

# One lock serves all the functions that change shared state, because two of them may share it.
PROCESS_LOCK = threading.RLock()
NO_LOCK = contextlib.nullcontext()
_PATIENCE = 5  # Seconds.


@dataclasses.dataclass
class _ModuleUse:
    modules: weakref.WeakSet[torch.nn.Module] = dataclasses.field(default_factory=weakref.WeakSet)
    contended: bool = False  # Some wrapped function changes one of these modules.


_mutex = threading.Lock()
_uses: SideTable[_ModuleUse] = SideTable("modules", lambda _: _ModuleUse())
_functions: weakref.WeakSet[Function] = weakref.WeakSet()
_changed_modules: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def lock_for(function: Function, needed: bool) -> Any:
    """The user's choice of lock, or else the process's if one is `needed`. None for no lock."""
    lock = function.options.lock
    if lock is None:
        lock = needed or _uses[function].contended
    if isinstance(lock, bool):
        return PROCESS_LOCK if lock else None
    return lock


@contextlib.contextmanager
def taken(lock: Any, function: Function, policy: Callable[[], Policy]) -> Iterator[bool]:
    """Holds a lock from `lock_for`, and gives True. It gives False if it goes ahead without.

    The call after a change to the closure takes the lock only as a precaution. If the function's
    calls wait for each other across devices, the one that holds the lock would never end.
    """
    if not policy().has_overlapped or lock_for(function, False) is not None:
        with lock:
            yield True
        return
    while not lock.acquire(timeout=_PATIENCE):
        if policy().has_overlapped:
            yield False
            return
    try:
        yield True
    finally:
        lock.release()


def note_modules(function: Function, modules: Iterable[torch.nn.Module], changes: bool) -> None:
    """A function that only reads a module must also wait for one that swaps its weights."""
    with _mutex:
        _uses[function].modules.update(modules)
        _functions.add(function)
        affected = [function]
        if changes:
            _changed_modules.update(_uses[function].modules)
            affected = list(_functions)
        for other in affected:
            use = _uses[other]
            use.contended = any(module in _changed_modules for module in use.modules)
    if changes:
        _core.clear_fast_paths()  # The fast path takes no lock.


class LeaveTogether:
    """A context that its threads leave together.

    The devices of one program take turns at their first call, which may compile for seconds. The
    first one to finish would then wait at a collective for all the others, and XLA aborts the
    process after 40 seconds there. So it waits here. It waits only for threads that are inside, and
    so not for a device that never makes the call.
    """

    def __init__(self) -> None:
        self._inside, self._condition = 0, threading.Condition()

    def __enter__(self) -> None:
        with self._condition:
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._condition:
            self._inside -= 1
            self._condition.notify_all()
            self._condition.wait_for(lambda: self._inside == 0)


class _Eager:
    """`torch.compiler.set_stance` is process-wide, so overlapping uses must share one."""

    users: ClassVar[set[tuple[int, object]]] = set()  # Each is a thread's id and a token.
    stance: Any = None


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Runs `torch.compile`d code as plain Python, without spoiling its compiled form."""
    user = threading.get_ident(), object()
    try:
        with _mutex:
            _Eager.users.add(user)
            if _Eager.stance is None:
                _Eager.stance = torch.compiler.set_stance("force_eager")
        yield
    finally:
        _stop_running_uncompiled({user})


def _stop_running_uncompiled(users: set[tuple[int, object]]) -> None:
    with _mutex:
        _Eager.users -= users
        if not _Eager.users and _Eager.stance is not None:
            _Eager.stance.__exit__(None, None, None)
            _Eager.stance = None


def release_thread() -> None:
    """Gives up whatever this thread still holds, after an interrupt has cut its cleanup short."""
    ident = threading.get_ident()
    _stop_running_uncompiled({user for user in list(_Eager.users) if user[0] == ident})
    with contextlib.suppress(RuntimeError):  # That ends the loop, once the lock is not ours.
        while True:
            PROCESS_LOCK.release()
