"""Finds weights that are different tensors but share memory, as after `b.data = a.data.t()`.

Each has a key of its own, and JAX arrays share nothing, so such a tie is lost. That is harmless for
as long as neither weight changes.
"""

import collections
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from .._compat import torch_api
from ..errors import StateWarning

Tie = tuple[str, str]


def find_ties(weights: Mapping[str, Tensor]) -> list[Tie]:
    """Each pair of keys whose tensors have an element in common."""
    spans: dict[Any, list[tuple[Any, Any, str]]] = collections.defaultdict(list)
    for key, tensor in weights.items():
        if tensor.layout != torch.strided or tensor.numel() == 0:
            continue
        if tensor.is_meta:  # It has no address, only a place in its storage.
            memory, start = torch_api.storage_id(tensor), tensor.storage_offset() * tensor.itemsize
        else:
            memory, start = tensor.device, tensor.data_ptr()  # type: ignore[assignment]
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        spans[memory].append((start, start + (last + 1) * tensor.itemsize, key))

    ties = []
    for group in spans.values():
        earlier: list[tuple[int, int, str]] = []
        for start, end, key in sorted(group):
            earlier = [span for span in earlier if span[1] > start]
            for other_start, _, other in earlier:
                if _overlap(weights[other], weights[key], start - other_start):
                    ties.append((other, key))
            earlier.append((start, end, key))
    return ties


def _overlap(first: Tensor, second: Tensor, distance: int) -> bool:
    """Columns of one matrix interleave without overlapping, so their ranges alone do not tell.

    NumPy can, from addresses and strides. It never reads the memory that these arrays describe.
    """
    origin = as_strided(np.empty(1, np.uint8), (distance + 1,), (1,))

    def bytes_of(tensor: Tensor, offset: int) -> np.ndarray:
        strides = [step * tensor.itemsize for step in tensor.stride()]
        return as_strided(origin[offset:], (*tensor.shape, tensor.itemsize), (*strides, 1))

    return np.shares_memory(bytes_of(first, 0), bytes_of(second, distance))


def warn_of_lost_tie(tie: Tie, consequence: str, stacklevel: int) -> None:
    warnings.warn(
        f"{tie[0]!r} and {tie[1]!r} share memory in torch, but they are separate arrays in JAX, so "
        f"{consequence}. To tie them, make them one nn.Parameter, or compute one from the other in "
        "forward. To untie them, clone one.",
        StateWarning,
        stacklevel=stacklevel + 1,
    )
