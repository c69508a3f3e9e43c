"""What the C++ handler calls around each call, in this order. See `src/cpp/call.h`."""

import torch

from .._compat import compiler_settings, jax_api, thread_state
from .._devices import streams
from . import interrupts

# The next four are written in C, so Ctrl-C cannot cut them short.
refuse_computations = jax_api.set_no_execution  # Takes True, and returns what `restore` takes.
restore_computations = jax_api.restore_no_execution
is_grad_enabled = torch.is_grad_enabled
thread_settings = thread_state.SETTINGS


def adopt_settings() -> None:
    """Runs on XLA's own threads, once in each run of a program.

    `torch.set_num_threads` only reaches its own thread, and those that have not yet run torch.
    Catching up empties one of torch's caches, so it is not done for every call.
    """
    torch.init_num_threads()
    compiler_settings.adopt()


# Each of the next two gives an object with `enter()` and `leave()`.
caller_state = thread_state.ThreadState  # Only if the thread's settings are not a new thread's.
gpu_scope = streams.call_scope

# After an interrupt.
pristine_state = thread_state.PristineState
deliver_interrupt = interrupts.deliver
