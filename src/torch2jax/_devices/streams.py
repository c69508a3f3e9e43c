"""Puts torch's GPU work on XLA's stream.

XLA's streams are non-blocking, so they never synchronise with torch's by themselves. Every wait
here is for an event, on the device: the host does not block.
"""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

Stream = torch.cuda.Stream


def _start_cuda() -> None:
    """Neither the DLPack converter nor `torch.cuda.default_generators` does this itself."""
    if not torch.cuda.is_initialized():
        if not torch.cuda.is_available():
            raise RuntimeError(
                f"JAX is running on a GPU, but torch {torch.__version__} cannot use one. Install a "
                "GPU build of torch, or set JAX_PLATFORMS=cpu. `python -m torch2jax doctor` says "
                "more."
            )
        torch.cuda.init()


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def selected(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Makes a bare "cuda" mean `device` on this thread."""
    if not is_gpu(device):
        return contextlib.nullcontext()
    _start_cuda()
    return torch.cuda.device(device.index)


@functools.cache
def _external_stream(ordinal: int, pointer: int) -> Stream:
    return torch.cuda.ExternalStream(pointer, device=ordinal)


@contextlib.contextmanager
def _between(ours: Stream, theirs: set[Stream]) -> Iterator[None]:
    """The body's work on `ours` comes after what `theirs` hold now, and before their later work."""
    for stream in theirs:
        ours.wait_stream(stream)
    try:
        yield
    finally:
        for stream in theirs:
            stream.wait_stream(ours)


@contextlib.contextmanager
def on_xla_stream(ordinal: int, pointer: int) -> Iterator[None]:
    """Runs the body on XLA's stream, in order with torch's own work on that device.

    The first wait lets the function see an earlier weight update. The last keeps a later update,
    or torch's reuse of freed memory, from overtaking the function.
    """
    with selected(torch.device("cuda", ordinal)):
        ours = _external_stream(ordinal, pointer)
        theirs = {torch.cuda.current_stream(ordinal), torch.cuda.default_stream(ordinal)}
        with _between(ours, theirs), torch.cuda.stream(ours):
            yield


def fence(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """The waits of `on_xla_stream` once more, for use inside a lock.

    A lock orders only the hosts' launches. Another GPU's call reaches this GPU's tensors through
    the default stream, and may have done so while this call was waiting for the lock.
    """
    return _between(torch.cuda.current_stream(device), {torch.cuda.default_stream(device)})


def current(device: torch.device) -> Stream | None:
    return torch.cuda.current_stream(device) if is_gpu(device) else None


def hand_over(tensor: Tensor, source: Stream, target: Stream) -> None:
    """Lets `target` use a tensor that was made, or last used, on `source`."""
    target.wait_stream(source)
    if tensor.layout == torch.strided:
        tensor.record_stream(target)  # Or its memory could be reused while `target` reads it.
