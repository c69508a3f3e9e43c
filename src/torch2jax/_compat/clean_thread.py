"""Sets up the calling thread for torch code that runs outside a call from XLA.

The trial run, the trace for fusion and the self-test all run on whichever thread first uses a
wrapped function. Through `jax2torch`, that thread may be inside `torch.func.grad`, a checkpoint or
`autocast`. None of that may affect what the run finds.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from . import jax_api, signals, torch_api

_autograd: Any = torch._C._autograd


@contextlib.contextmanager
def clean_thread() -> Iterator[None]:
    """torch has the state of a new thread, JAX refuses to compute, and Ctrl-C is deferred.

    A long run should call `signals.deliver()` wherever an exception is safe.
    """
    with (
        signals.deferred(),
        temporarily_clear_interpreter_stack(),
        _without_saved_tensor_hooks(),
        torch_api.pristine_thread(),
        jax_api.computations_refused(),
    ):
        yield


@contextlib.contextmanager
def _without_saved_tensor_hooks() -> Iterator[None]:
    """A checkpoint installs such hooks, and `torch.func.grad` forbids them. Both are suspended."""
    with contextlib.ExitStack() as restore:
        if (refusal := _autograd._saved_tensors_hooks_get_disabled_error_message()) is not None:
            _autograd._saved_tensors_hooks_enable()
            restore.callback(_autograd._saved_tensors_hooks_disable, refusal)
        if hasattr(_autograd, "_top_saved_tensors_default_hooks"):
            while (hooks := _autograd._top_saved_tensors_default_hooks(True)) is not None:
                _autograd._pop_saved_tensors_default_hooks()
                restore.callback(_autograd._push_saved_tensors_default_hooks, *hooks)
        elif _has_hooks():  # Before torch 2.8 they cannot be read, so idle hooks cover them.
            restore.enter_context(
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
            )
        yield


def _has_hooks() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are installed"):
            return False
    except RuntimeError:
        return True
