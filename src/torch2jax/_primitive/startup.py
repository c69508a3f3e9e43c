"""Connects the compiled library to XLA, to torch and to the life of the process, on import."""

import atexit
import contextlib
import os
import time
import warnings
import weakref
from typing import Any

import jax
import torch

from .. import _core
from .._compat import abi, jax_api, torch_api
from .._execute import hooks

TARGET = "torch2jax"
forked = False


def _from_capsule(capsule: Any, float8: str | None) -> torch.Tensor:
    tensor = torch_api.from_capsule(capsule)
    return tensor if float8 is None else tensor.view(getattr(torch, float8))


def _drain() -> None:
    """A thread that asks for the GIL during shutdown is killed, which aborts the process."""
    with contextlib.suppress(RuntimeError, ValueError):  # JAX reports these itself, right after.
        jax.effects_barrier()
    _core.refuse_after_exit()
    while _core.active_calls():
        time.sleep(0.005)


def _after_fork() -> None:
    global forked
    if jax_api.backends_started():
        forked = True
        _core.refuse_after_fork()


def _check_jaxlib() -> None:
    """Comes before the handler is registered, so that JAX can still start if it is unusable."""
    problem = abi.check(_core.ffi_version, *abi.installed_jaxlib())
    if problem and problem.fatal:
        raise ImportError(problem.message)
    abi.require_accepted(_core.handlers["cpu"], _core.ffi_version)
    if problem:
        warnings.warn(problem.message, RuntimeWarning, stacklevel=2)


_check_jaxlib()
_core.set_converter(torch.Tensor, torch_api.EXCHANGE_API, _from_capsule)
_core.set_call_hooks(hooks)
_core.set_view_hooks(*torch_api.storage_counters(), weakref.getweakrefcount)
for _platform, _handler in _core.handlers.items():
    # XLA's names are "CUDA" and "ROCM". It would queue a lower-case one for ever, silently.
    jax.ffi.register_ffi_target(TARGET, _handler, platform=_platform)
atexit.register(_drain)
os.register_at_fork(after_in_child=_after_fork)
