"""torch's settings for the current thread, through its private API.

XLA runs some programs on the caller's thread. The caller's settings must not leak into the call,
and the call must leave them as they were, even if Ctrl-C has skipped some of its cleanup.
"""

import contextlib
import functools
import sys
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
# Before torch 2.8, the saved-tensor hooks that are in force cannot be read.
_CAN_READ_HOOKS = private.exists(_C._autograd._top_saved_tensors_default_hooks)


def _no_hooks() -> None:
    return None


_top_hooks: Any = _no_hooks
if _CAN_READ_HOOKS:
    _top_hooks = functools.partial(_C._autograd._top_saved_tensors_default_hooks, True)

# On a new thread, gradients are enabled and each of these returns something false.
SETTINGS = (
    torch.is_inference_mode_enabled,
    _C._is_any_autocast_enabled,
    _function_mode_count,
    _dispatch_mode_count,
    _transform_depth,
    *([_top_hooks] if _CAN_READ_HOOKS else []),
)


def _set_modes(function_modes: list[Any], dispatch_modes: list[Any]) -> None:
    while _function_mode_count():
        _C._pop_torch_function_stack()
    while _dispatch_mode_count():
        _C._pop_torch_dispatch_stack(None)
    for mode in function_modes:
        _C._push_on_torch_function_stack(mode)
    for mode in dispatch_modes:
        _C._push_on_torch_dispatch_stack(mode)


def _pop_hooks_down_to(hooks: Any) -> None:
    while _top_hooks() not in (hooks, None):
        _C._autograd._pop_saved_tensors_default_hooks()


def _pop_all_hooks() -> None:
    with contextlib.suppress(RuntimeError):  # That ends the loop, once there are none.
        while True:
            _C._autograd._pop_saved_tensors_default_hooks()


def drop_unreadable_hooks() -> None:
    """After an interrupt, where hooks that it left behind cannot be told from the caller's own."""
    if not _CAN_READ_HOOKS:
        _pop_all_hooks()


def without_torch_func() -> Any:
    """In this block, new tensors have storage even inside `torch.func.grad` and its kind."""
    return _C._DisableFuncTorch()


class ThreadState:
    """A record of the thread's settings. Making one changes nothing.

    `enter` gives the thread the settings of a new one, and `leave` puts back those on record. Both
    assign a state, rather than push or pop one, so either can be cut short and called again.
    """

    def __init__(self) -> None:
        self._function_modes = [_C._get_function_stack_at(i) for i in range(_function_mode_count())]
        self._dispatch_modes = [_C._get_dispatch_stack_at(i) for i in range(_dispatch_mode_count())]
        self._depth, self._hooks = _transform_depth(), _top_hooks()
        self._guard: Any = contextlib.nullcontext()

    def enter(self) -> None:
        self._guard.__exit__(None, None, None)
        # This guard turns autograd on. When it ends, it restores the grad mode and all the dispatch
        # keys, which include autocast's.
        self._guard = _C._InferenceMode(False)
        self._guard.__enter__()
        _set_modes([], [])
        _C._dispatch_tls_set_dispatch_key_included(torch.DispatchKey.PreDispatch, False)
        torch.set_autocast_enabled("cpu", False)
        torch.set_autocast_enabled("cuda", False)

    def leave(self) -> None:
        _C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(self._depth)
        _pop_hooks_down_to(self._hooks)
        _set_modes(self._function_modes, self._dispatch_modes)
        self._guard.__exit__(None, None, None)


class PristineState:
    """The settings of a new thread. A call that starts from them needs no record of its own."""

    @staticmethod
    def leave() -> None:
        _C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(0)
        _pop_all_hooks()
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
