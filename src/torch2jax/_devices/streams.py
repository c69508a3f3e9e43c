"""Runs a call's GPU work on torch's default stream, in order with the work on XLA's stream.

Many extensions launch their kernels on the default stream, whatever torch's current stream is. So
the whole call runs there, as it would in plain torch. XLA's streams never synchronise with that one
by themselves. As a call begins, the default stream waits for XLA's, which computes the arguments.
As it ends, XLA's stream waits for the default one. Both waits are on the device, and the host does
not block. If the caller has selected another stream, that one is treated like XLA's: the call sees
an earlier weight update there, and no later update overtakes the call.

Threads that run programs on one GPU share its default stream. Their kernels interleave, and each
call's stay in order. torch's allocator reuses memory in that same order, so they may share it too.

A program on several GPUs needs more care. XLA launches each GPU's part from a thread of its own,
and one may run ahead. Its XLA stream, and then its default stream, wait for a collective that a
slower GPU has not launched yet. If the slower GPU waited for either, neither GPU would go on. So:

- A call reaches another GPU only through that GPU's *visitors' stream*, which never waits for a
  pending collective. It follows the default stream as that was when the program began.
- Before a call gives work to a visitors' stream, or takes a lock, the host waits for XLA's stream
  on the call's own GPU. Every GPU has then launched the collectives that came before the call.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._compat import cuda_api, torch_api

Stream = torch.cuda.Stream


def start_cuda() -> None:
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


@contextlib.contextmanager
def selected(device: torch.device) -> Iterator[None]:
    """For a trial run: a bare "cuda" means `device`, and backward passes stay on this thread."""
    if not is_gpu(device):
        yield
        return
    start_cuda()
    with torch.cuda.device(device.index), torch.autograd.set_multithreading_enabled(False):
        yield


class _Gpu:
    """What all threads share of one GPU."""

    def __init__(self, ordinal: int) -> None:
        self.default = torch.cuda.default_stream(ordinal)
        self.default_id = cuda_api.stream_id(self.default)
        self._visitors: Stream | None = None
        self._run: int | None = None
        self._mutex, self._event = threading.Lock(), cuda_api.new_event()

    def visitors_stream(self, run: int) -> Stream:
        """Every call of a program on several GPUs asks for this before it touches the GPU."""
        with self._mutex:
            if self._visitors is None:
                self._visitors = Stream(self.default.device)
            if self._run != run:
                self._event.record(self.default)
                self._event.wait(self._visitors)
                self._run = run
            return self._visitors


_gpus: dict[int, _Gpu] = {}


def _gpu(ordinal: int) -> _Gpu:
    return _gpus.get(ordinal) or _gpus.setdefault(ordinal, _Gpu(ordinal))


class CallScope:
    """One thread's use of one of XLA's streams. It serves one call after another.

    `enter` and `leave` can each be cut short by Ctrl-C, and are then called again.
    """

    def __init__(self, ordinal: int, pointer: int) -> None:
        start_cuda()
        self._ordinal, self._gpu = ordinal, _gpu(ordinal)
        self._xla_stream = torch.cuda.ExternalStream(pointer, device=ordinal)
        self._event = cuda_api.new_event()  # A wait refers to the record that came before it.
        # For each other GPU that the call has reached, the thread's stream there before it did.
        self._visited: dict[int, cuda_api.StreamId] = {}

    def begin(self, num_devices: int, run: int) -> None:
        """Notes the thread's state, and changes none of it."""
        self._run = run if num_devices > 1 else None
        if self._run is not None:
            self._gpu.visitors_stream(self._run)
        self._drained = False
        self._their_device = cuda_api.current_device()
        self._their_id = cuda_api.current_stream_id(self._ordinal)
        self._multithreading = cuda_api.is_multithreading_enabled()
        self._neighbours: list[Stream] = [self._xla_stream]  # The call is ordered with these.
        if self._their_id != self._gpu.default_id:
            self._neighbours.append(cuda_api.stream_from_id(self._their_id))

    def enter(self) -> None:
        _thread.active = self
        cuda_api.set_stream(self._gpu.default_id)
        # torch would run a backward pass on a thread of its own, without this thread's modes.
        cuda_api.set_multithreading_enabled(False)
        for stream in self._neighbours:
            self._event.record(stream)
            self._event.wait(self._gpu.default)

    def leave(self) -> None:
        if self._visited:
            self._end_visits()
        self._event.record(self._gpu.default)
        for stream in self._neighbours:
            self._event.wait(stream)
        cuda_api.set_stream(self._their_id)
        if self._their_device != self._ordinal:
            cuda_api.restore_device(self._their_device)
        cuda_api.set_multithreading_enabled(self._multithreading)
        _thread.active = None

    def drain(self) -> None:
        """Waits, on the host, until no collective is pending on this GPU."""
        if self._run is not None and not self._drained:
            self._xla_stream.synchronize()
            self._drained = True

    def visit(self, ordinal: int) -> None:
        """Call before giving another GPU any work, or copying from it."""
        if self._run is None or ordinal == self._ordinal or ordinal in self._visited:
            return
        self.drain()
        self._visited[ordinal] = cuda_api.current_stream_id(ordinal)
        device = cuda_api.current_device()
        cuda_api.set_stream(cuda_api.stream_id(_gpu(ordinal).visitors_stream(self._run)))
        cuda_api.restore_device(device)

    def _end_visits(self) -> None:
        for ordinal, before in list(self._visited.items()):
            _gpu(ordinal).default.wait_stream(torch.cuda.current_stream(ordinal))
            cuda_api.set_stream(before)
            del self._visited[ordinal]
        cuda_api.set_stream(self._gpu.default_id)

    def before_unlocking(self) -> None:
        """A lock orders only the hosts' launches. This orders the kernels of the next holder too.

        A call on another GPU may use this GPU's tensors as soon as the lock is released.
        """
        self._end_visits()
        if self._run is not None:
            self._event.record(self._gpu.default)
            self._event.wait(self._gpu.visitors_stream(self._run))


class _Thread(threading.local):
    active: CallScope | None = None

    def __init__(self) -> None:
        self.scopes: dict[tuple[int, int], CallScope] = {}


_thread = _Thread()


def call_scope(ordinal: int, pointer: int, num_devices: int, run: int) -> CallScope:
    """The scope for a call on XLA's stream at `pointer`, ready to be entered."""
    scope = _thread.scopes.get((ordinal, pointer))
    if scope is None:
        scope = _thread.scopes[ordinal, pointer] = CallScope(ordinal, pointer)
    scope.begin(num_devices, run)
    return scope


def active_scope() -> Any:
    """The `CallScope` of the GPU call that this thread is in, or None."""
    return _thread.active


def visit(device: torch.device) -> None:
    """Call before using a tensor on `device`, if that may not be the call's own."""
    if _thread.active is not None and device.type == "cuda" and device.index is not None:
        _thread.active.visit(device.index)


def current(device: torch.device) -> cuda_api.StreamId | None:
    """The stream on which work for `device` will run. A CUDA graph's runs on the default one."""
    if device.type != "cuda":
        return None
    if torch.cuda.is_current_stream_capturing():
        return _gpu(device.index).default_id
    return cuda_api.current_stream_id(device.index)


def hand_over(tensor: Tensor, source: cuda_api.StreamId, target: cuda_api.StreamId) -> None:
    """Lets `target` use a tensor that was made, or last used, on `source`."""
    stream = cuda_api.stream_from_id(target)
    stream.wait_stream(cuda_api.stream_from_id(source))
    if tensor.layout == torch.strided:
        tensor.record_stream(stream)  # Or its memory could be reused while `target` reads it.


def is_read_at_once(tensor: Tensor, target: torch.device) -> bool:
    """Whether a copy to `target` can do without torch's sync.

    CUDA has read ordinary host memory by the time that it has queued the copy. It reads pinned
    memory only when the copy runs.
    """
    if not (is_gpu(target) and tensor.is_cpu and type(tensor) is Tensor):
        return False
    return torch_api.unwrapped(tensor) is tensor and not tensor.is_pinned()
