"""Decides which calls may overlap. XLA runs each device's calls on a thread of its own."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .. import _core
from .._base.side_table import SideTable
from .._program.function import Function

# One lock serves all the functions that change shared state, because two of them may share it.
PROCESS_LOCK = threading.RLock()
NO_LOCK = contextlib.nullcontext()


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
        _core.clear_shortcuts()  # The fast path takes no lock.


class _Eager:
    """`torch.compiler.set_stance` is process-wide, so overlapping uses must share one."""

    users = 0
    stance = contextlib.ExitStack()


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Runs `torch.compile`d code as plain Python, without spoiling its compiled form."""
    with _mutex:
        if _Eager.users == 0:
            _Eager.stance.enter_context(torch.compiler.set_stance("force_eager"))
        _Eager.users += 1
    try:
        yield
    finally:
        with _mutex:
            _Eager.users -= 1
            if _Eager.users == 0:
                _Eager.stance.close()
