"""Copies of captured tensors on other devices, kept equal to their originals."""

import ctypes
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._base.side_table import SideTable
from .._compat import torch_api
from . import streams
from .placement import CPU

_SAMPLE_BYTES = 1024


def _sample(storage: torch.UntypedStorage, tensor: Tensor) -> bytes:
    """Some bytes of a host tensor, to notice writes that torch does not count."""
    if tensor.device != CPU or type(tensor) not in (Tensor, torch.nn.Parameter):
        return b""
    start, end = _extent(tensor)
    if not start < end <= storage.nbytes():
        return b""
    memory = (ctypes.c_char * (end - start)).from_address(storage.data_ptr() + start)
    step = (end - start - 1) // _SAMPLE_BYTES + 1
    # An odd step visits low and high bytes alike.
    return np.frombuffer(memory, np.uint8)[:: step | 1].tobytes()  # type: ignore[call-overload]


def _extent(tensor: Tensor) -> tuple[int, int]:
    """The range of bytes that a tensor spans in its storage."""
    if tensor.numel() == 0:
        return 0, 0
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return first * tensor.itemsize, (first + last + 1) * tensor.itemsize


def stamp_of(tensor: Tensor) -> tuple[Any, ...]:
    """Changes when the tensor is written to, or is pointed at other data."""
    stamp = torch_api.version(tensor), tensor.shape, tensor.dtype, tensor.requires_grad
    storage = torch_api.storage_of(tensor)
    if storage is None:
        return *stamp, torch_api.storage_id(tensor)
    # Weakly, since a new storage can reuse an old address.
    memory = weakref.ref(storage), tensor.storage_offset(), tensor.stride()
    return *stamp, *memory, _sample(storage, tensor)


@dataclasses.dataclass
class _Replica:
    original: weakref.ref[Tensor]
    tensor: Tensor
    stamps: tuple[Any, ...]  # Of the original and of the copy, when they were equal.
    stream: streams.Stream | None  # Where it was last used.

    def matches(self, original: Tensor, stamp: Any) -> bool:
        """A trial run, or a call that failed, may have changed the copy instead."""
        same = self.original() is original and self.stamps == (stamp, stamp_of(self.tensor))
        return same and self.tensor.grad is None


class Replicas:
    """One function's copies of captured tensors. Each dies with its original or the function."""

    def __init__(self) -> None:
        self._copies: dict[int, dict[torch.device, _Replica]] = {}
        self._norms: weakref.WeakSet[Any] = weakref.WeakSet()

    def watch(self, modules: Iterable[torch.nn.Module]) -> None:
        """BatchNorm updates its statistics unseen, but it does count its batches."""
        self._norms.update(
            m for m in modules if isinstance(getattr(m, "num_batches_tracked", None), Tensor)
        )

    def batches_seen(self) -> dict[int, int]:
        """A stand-in for the version of each running statistic, by its id."""
        return {
            id(buffer): torch_api.version(norm.num_batches_tracked)
            for norm in list(self._norms)
            for buffer in norm.buffers(recurse=False)
            if norm.num_batches_tracked is not None
        }

    def get(self, original: Tensor, device: torch.device, batches: int | None = None) -> Tensor:
        stamp, stream = (stamp_of(original), batches), streams.current(device)
        copies = self._copies.get(id(original), {})
        replica = copies.get(device)
        if replica is not None and replica.matches(original, stamp):
            if stream is not None and replica.stream is not None and replica.stream != stream:
                streams.hand_over(replica.tensor, replica.stream, stream)
                replica.stream = stream
            return replica.tensor
        del replica
        copies.pop(device, None)  # First, so that the new copy can take its memory.
        with torch.inference_mode(False), torch.no_grad():
            # Between GPUs, torch orders the copy with the current streams of both.
            tensor = torch_api.unwrapped(original.detach().to(device))
        tensor.requires_grad = original.requires_grad
        reference = weakref.ref(original, _forgetter(weakref.ref(self), id(original)))
        replica = _Replica(reference, tensor, (stamp, stamp_of(tensor)), stream)
        self._copies.setdefault(id(original), {})[device] = replica
        _watched_for_steps().add(self)
        return tensor

    def forget(self, key: int) -> None:
        """Drops the copies of the tensor that has this id."""
        self._copies.pop(key, None)


replicas_of: SideTable[Replicas] = SideTable("replicas", lambda _: Replicas())  # By function.


def _forgetter(owner: weakref.ref[Replicas], key: int) -> Callable[[Any], None]:
    def forget(_: Any) -> None:
        if (replicas := owner()) is not None:
            replicas.forget(key)

    return forget


@functools.cache
def _watched_for_steps() -> weakref.WeakSet[Replicas]:
    """Fused optimizers, and those that write through `.data`, leave versions as they were."""
    watched: weakref.WeakSet[Replicas] = weakref.WeakSet()

    def after_step(optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling():  # A compiled step does count its writes.
            for replicas in list(watched):
                for group in optimizer.param_groups:
                    for parameter in group["params"]:
                        replicas.forget(id(parameter))

    register_optimizer_step_post_hook(after_step)
    return watched


def overlap(a: Tensor, b: Tensor) -> bool:
    if torch_api.storage_id(a) != torch_api.storage_id(b):
        return False
    if torch_api.storage_of(a) is None:
        return True
    (a_start, a_end), (b_start, b_end) = _extent(a), _extent(b)
    return a_start < b_end and b_start < a_end
