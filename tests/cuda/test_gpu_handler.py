"""What mock CUDA cannot show of the GPU handlers: the one for ROCm, and what they tell XLA.

They are called with a frame made by hand, and no GPU is involved.
"""

import types

import ffi_frame
import numpy as np
import pytest

from torch2jax import _core
from torch2jax._primitive.startup import HOOKS

pytestmark = pytest.mark.host

STREAM = 0x7F12_3456_7800


@pytest.fixture
def log():
    """Records the handler's steps, in place of putting torch on a stream."""
    steps = []

    def gpu_scope(ordinal, stream, num_devices, run):
        steps.append((ordinal, stream))
        enter, leave = (lambda: steps.append("enter")), (lambda: steps.append("leave"))
        return types.SimpleNamespace(enter=enter, leave=leave)

    _core.set_call_hooks(HOOKS | {"gpu_scope": gpu_scope})
    yield steps
    _core.set_call_hooks(HOOKS)


@pytest.mark.parametrize("handler", ["CUDA", "ROCM"])
def test_a_call_runs_within_the_scope_of_xlas_stream(handler, log):
    def run(frame):
        log.append((frame.on_cpu, frame.ordinal, frame.stream))
        raise ArithmeticError("no good")

    settle = lambda frame, error: f"settled: {error}"
    runner = types.SimpleNamespace(run=run, cure=lambda *_: False, settle=settle, fast_paths={})
    _core.add_target("made by hand", runner)
    try:
        with pytest.raises(ffi_frame.HandlerError, match=r"^settled: no good$"):
            inputs = [np.ones((2, 3), np.float32)]
            ffi_frame.call(
                _core.handlers[handler], "made by hand", inputs, stream=STREAM, ordinal=1
            )
    finally:
        _core.remove_target("made by hand")
    assert log == [(1, STREAM), "enter", (False, 1, STREAM), "leave"]


@pytest.mark.parametrize("handler", ["CUDA", "ROCM"])
def test_the_handler_is_not_offered_to_command_buffers(handler):
    assert ffi_frame.metadata(_core.handlers[handler]) == (tuple(_core.ffi_version), 0)
