"""torch's private API for CUDA's devices and streams. The public one costs ten times as much.

A CPU build of torch has none of these functions, so each is looked up when it is called.
"""

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C

StreamId = tuple[int, int, int]  # torch's number for a stream, its GPU, and the kind of device.
is_multithreading_enabled = _C._is_multithreading_enabled
set_multithreading_enabled = _C._set_multithreading_enabled


def stream_id(stream: torch.cuda.Stream) -> StreamId:
    return stream.stream_id, stream.device_index, stream.device_type


def current_stream_id(ordinal: int) -> StreamId:
    return _C._cuda_getCurrentStream(ordinal)


def stream_from_id(ident: StreamId) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream_id=ident[0], device_index=ident[1], device_type=ident[2])


def set_stream(ident: StreamId) -> None:
    """Also selects the stream's GPU."""
    _C._cuda_setStream(*ident)


def current_device() -> int:
    return _C._cuda_getDevice()


def restore_device(ordinal: int) -> None:
    """Selects a GPU without starting it, which would take hundreds of megabytes of its memory."""
    _C._cuda_maybeExchangeDevice(ordinal)


def new_event() -> Any:
    """An event with `record(stream)` and `wait(stream)`."""
    return _C._CudaEventBase()


def when_cuda_starts(callback: Callable[[], object]) -> None:
    torch.cuda._lazy_call(callback)
