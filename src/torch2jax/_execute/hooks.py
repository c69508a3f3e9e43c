"""What the C++ handler calls around each call, in this order. See `src/cpp/call.h`."""

import torch

from .._compat import jax_api, thread_state
from .._devices import streams
from . import interrupts

# These are compiled functions, which Ctrl-C cannot cut short.
refuse_computations = jax_api.set_no_execution  # Takes True, and returns what `restore` takes.
restore_computations = jax_api.restore_no_execution
adopt_thread_count = torch.init_num_threads
is_grad_enabled = torch.is_grad_enabled
thread_settings = thread_state.SETTINGS

# Each of these gives an object with `enter()` and `leave()`.
caller_state = thread_state.ThreadState  # Only if the thread's settings are not a new thread's.
gpu_scope = streams.call_scope

# After an interrupt.
pristine_state = thread_state.PristineState
deliver_interrupt = interrupts.deliver
