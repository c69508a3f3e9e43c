"""The compiled GPU handlers, called with a frame made by hand. No GPU is involved."""

import contextlib

import ffi_frame
import numpy as np
import pytest
import stand_in
import torch
from support import close, normal

from torch2jax import _core, torch2jax
from torch2jax._primitive import startup

pytestmark = pytest.mark.host

STREAM = 0x7F12_3456_7800


@contextlib.contextmanager
def target(function):
    _core.add_target("made by hand", function)
    try:
        yield "made by hand"
    finally:
        _core.remove_target("made by hand")


def call(function, inputs, outputs, handler="CUDA"):
    with target(function) as name:
        ffi_frame.call(_core.handlers[handler], name, inputs, outputs, stream=STREAM, ordinal=1)


@pytest.mark.parametrize("handler, kind", [("CUDA", 2), ("ROCM", 10)])
def test_buffers_are_described_as_on_xlas_device(handler, kind):
    inputs = [np.ones((2, 3), np.float32), np.ones((0, 3), np.int32)]
    outputs, seen, described = [np.ones((), np.float32)], [], []

    def record(capsule, float8):
        t = ffi_frame.dl_tensor(capsule)
        layout = tuple(t.shape[: t.rank]), tuple(t.strides[: t.rank])
        described.append((t.device_type, t.device_index, t.data, *layout))

    def function(frame):
        frame.inputs(), frame.output(0)
        seen.extend([frame.on_cpu, frame.ordinal, frame.stream, frame.lent()])

    with stand_in.converter(record):
        call(function, inputs, outputs, handler)
    assert seen == [False, 1, STREAM, []]
    assert described == [
        (kind, 1, inputs[0].ctypes.data, (2, 3), (3, 1)),
        (kind, 1, None, (0, 3), (3, 1)),
        (kind, 1, outputs[0].ctypes.data, (), ()),
    ]


@pytest.mark.parametrize("fast", [True, False], ids=["installed_converter", "capsules"])
def test_torch_takes_a_null_buffer_at_its_word_about_the_device(fast, monkeypatch):
    """Looking the pointer up would need CUDA, so this passes only if torch does not."""
    seen = []
    if not torch.cuda.is_available():  # The capsule converter starts CUDA itself.
        monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    with contextlib.nullcontext() if fast else stand_in.converter(startup._from_capsule):
        call(lambda frame: seen.extend(frame.inputs()), [np.ones((0, 3), np.float32)], [])
    assert [(t.device, t.shape) for t in seen] == [(torch.device("cuda", 1), (0, 3))]


def test_the_host_never_copies_into_a_gpu_buffer():
    output, results, done = np.zeros(3, np.float32), [torch.ones(3)], []
    call(lambda frame: done.append(frame.store(results)), [], [output])
    assert done == [False] and results[0] is not None
    close(output, np.zeros(3))


@pytest.mark.parametrize("handler", ["CUDA", "ROCM"])
def test_the_handler_is_not_offered_to_command_buffers(handler):
    assert ffi_frame.metadata(_core.handlers[handler]) == (tuple(_core.ffi_version), 0)


def test_errors_reach_xla():
    with pytest.raises(ffi_frame.HandlerError, match=r"^it failed$"):
        call(lambda frame: "it failed", [], [])
    with pytest.raises(ffi_frame.HandlerError, match="has no function 'unknown'"):
        ffi_frame.call(_core.handlers["CUDA"], "unknown", [], [], stream=STREAM, ordinal=0)


def test_empty_arguments_and_results_through_the_runner(machine):
    x, empty = normal(2, 3), normal(0, 3)
    with machine.on(1):
        joined, nothing = torch2jax(lambda a, b: (torch.cat([a, b]), b * 2))(x, empty)
    close((joined, nothing), (x, empty))
    assert {loan[:2] for loan in machine.loans} == {(stand_in.DL_CUDA, 1)}
    assert [data for *_, data, shape in machine.loans if shape == (0, 3)] == [None, None]
