"""torch's settings for the current thread, through its private API.

XLA runs some programs on the caller's thread. The caller's settings must not leak into the call,
and the call must leave them as they were, even if Ctrl-C has skipped some of its cleanup.
"""

import _thread
import contextlib
import functools
import itertools
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

from . import private

# The dispatch keys of `interception.py`. Neither is a backend key. Under one of those, composite
# kernels would displace the real ones.
RANDOM_KEY = "TESTING_ONLY_GenericWrapper"
HIGHER_ORDER_KEY = "TESTING_ONLY_GenericMode"

_C = private.module("torch._C")
_python_dispatch = private.module("torch.utils._python_dispatch")
_function_mode_count = _C._len_torch_function_stack
_dispatch_mode_count = _C._len_torch_dispatch_stack
_transform_depth = _C._functorch.get_dynamic_layer_stack_depth
_pop_level = _C._functorch.pop_dynamic_layer_stack
_push_level = _C._functorch.push_dynamic_layer_stack
_pop_hooks = _C._autograd._pop_saved_tensors_default_hooks
_push_hooks = _C._autograd._push_saved_tensors_default_hooks
_refuse_hooks = _C._autograd._saved_tensors_hooks_disable
_allow_hooks = _C._autograd._saved_tensors_hooks_enable
_why_hooks_are_refused = _C._autograd._saved_tensors_hooks_get_disabled_error_message
# In this block, new tensors have storage even inside `torch.func.grad` and its kind.
without_torch_func = _C._DisableFuncTorch
# Before torch 2.8, the saved-tensor hooks that are in force cannot be read.
_CAN_READ_HOOKS = private.exists(_C._autograd._top_saved_tensors_default_hooks)
_read_hooks = functools.partial(_C._autograd._top_saved_tensors_default_hooks, True)
_top_hooks: Any = _read_hooks if _CAN_READ_HOOKS else lambda: None

# On a new thread, gradients are enabled and each of these returns something false.
SETTINGS = (
    torch.is_inference_mode_enabled,
    _C._is_any_autocast_enabled,
    _function_mode_count,
    _dispatch_mode_count,
    _transform_depth,
    _why_hooks_are_refused,
    *([_top_hooks] if _CAN_READ_HOOKS else []),
)


def other_threads() -> int:
    """How many there are. `threading` does not list one that a library starts with `_thread`."""
    listed = set(threading.enumerate()) - {threading.current_thread()}
    return max(len(listed), _thread._count())


def users_threads() -> set[int | None]:
    """Their ids. `threading` lists one of XLA's threads too, once Python code has asked for it."""
    return {t.ident for t in threading.enumerate() if not isinstance(t, threading._DummyThread)}


def function_modes() -> list[Any]:
    """This thread's, outermost first."""
    return [_C._get_function_stack_at(i) for i in range(_function_mode_count())]


def dispatch_modes() -> list[Any]:
    return [_C._get_dispatch_stack_at(i) for i in range(_dispatch_mode_count())]


def _set_modes(of_functions: list[Any], of_dispatch: list[Any]) -> None:
    while _function_mode_count():
        _C._pop_torch_function_stack()
    while _dispatch_mode_count():
        _C._pop_torch_dispatch_stack(None)
    for mode in of_functions:
        _C._push_on_torch_function_stack(mode)
    for mode in of_dispatch:
        _C._push_on_torch_dispatch_stack(mode)


def _has_unreadable_hooks() -> bool:
    if _CAN_READ_HOOKS or _why_hooks_are_refused() is not None:
        return False
    # torch's context manager for this is written in Python, so Ctrl-C could skip its cleanup.
    try:
        _refuse_hooks("hooks are installed")
    except RuntimeError:
        return True
    finally:
        _allow_hooks()
    return False


def _pop_all_hooks() -> None:
    with contextlib.suppress(RuntimeError):  # That ends the loop, once there are none.
        while True:
            _pop_hooks()


def drop_unreadable_hooks() -> None:
    """After an interrupt, where hooks that it left behind cannot be told from the caller's own."""
    if not _CAN_READ_HOOKS:
        _pop_all_hooks()


class ThreadState:
    """A record of the thread's settings. Making one changes nothing.

    `enter` gives the thread the settings of a new one, and `leave` puts back those on record.
    Ctrl-C can cut either short, and it is then called again. So each step either assigns a state,
    or is one built-in call that uses up an iterator, which runs no Python and cannot be cut short.
    """

    def __init__(self) -> None:
        self._modes = function_modes(), dispatch_modes()
        self._guard: Any = contextlib.nullcontext()
        # Through `jax2torch`, the caller may be in `torch.func.grad`, which has a level on torch's
        # stack and forbids saved-tensor hooks, or in a checkpoint, which has installed such hooks.
        self._levels: list[Any] = []
        self._hooks: list[Any] = []
        self._refusal = _why_hooks_are_refused()
        # Hooks that cannot be read cannot be put back either, so idle hooks cover them.
        self._covers = (
            [(torch.Tensor.detach, lambda saved: saved)] if _has_unreadable_hooks() else []
        )
        self._cover = itertools.starmap(_push_hooks, self._covers)
        self._is_suspended = False
        self._restore: Iterator[Any] | None = None

    def enter(self) -> None:
        self._guard.__exit__(None, None, None)
        self._suspend()
        # This guard turns autograd on. When it ends, it restores the grad mode and all the dispatch
        # keys, which include autocast's.
        self._guard = _C._InferenceMode(False)
        self._guard.__enter__()
        _set_modes([], [])
        _C._dispatch_tls_set_dispatch_key_included(torch.DispatchKey.PreDispatch, False)
        torch.set_autocast_enabled("cpu", False)
        torch.set_autocast_enabled("cuda", False)

    def _suspend(self) -> None:
        """Takes the caller's levels and hooks off their stacks, innermost first."""
        if self._is_suspended:
            return
        self._levels.extend(itertools.starmap(_pop_level, [()] * _transform_depth()))
        self._hooks.extend(zip(iter(_top_hooks, None), iter(_pop_hooks, True), strict=False))
        list(self._cover)
        if self._refusal is not None:
            _allow_hooks()
        self._is_suspended = True

    def leave(self) -> None:
        self._suspend()
        if self._restore is None:  # Whatever is on the stacks now, the call has left there.
            _C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(0)
            while _top_hooks() is not None:
                _pop_hooks()
            _allow_hooks()
            self._restore = itertools.chain(
                itertools.starmap(_pop_hooks, [()] * len(self._covers)),
                itertools.starmap(_push_hooks, [hooks for hooks, _ in reversed(self._hooks)]),
                map(_push_level, reversed(self._levels)),
            )
        _set_modes(*self._modes)
        self._guard.__exit__(None, None, None)
        try:
            list(self._restore)
        except RuntimeError:  # `drop_unreadable_hooks` has taken the cover off already.
            list(self._restore)
        if self._refusal is not None:
            _refuse_hooks(self._refusal)


class PristineState:
    """The settings of a new thread. A call that starts from them needs no record of its own."""

    @staticmethod
    def leave() -> None:
        _C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(0)
        _pop_all_hooks()
        _allow_hooks()
        _set_modes([], [])
        # A dispatch mode also sets these, and `torch.compile` does nothing while they are set.
        flags = vars(sys.modules[_python_dispatch.TorchDispatchMode.__module__])
        for name, value in list(flags.items()):
            if name.startswith("_is_in_") and value is True:
                flags[name] = False
        for key in map(_C._dispatch_key_parse, (RANDOM_KEY, HIGHER_ORDER_KEY)):
            _C._dispatch_tls_set_dispatch_key_included(key, False)
            _C._dispatch_tls_set_dispatch_key_excluded(key, False)
        torch.set_grad_enabled(True)
        torch.autograd.set_multithreading_enabled(True)
        torch.set_autocast_enabled("cpu", False)
        torch.set_autocast_enabled("cuda", False)
