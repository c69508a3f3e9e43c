"""Has the operator that makes a large result write it straight into XLA's buffer.

The trial run notes which operator call made each result. A real call then gives that call the
buffer as its `out=`, which saves an allocation and a copy. If the guess is wrong, the buffer has
only served as scratch space, and the real result is copied over it as usual.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat import torch_api
from .randomness import TransparentMode

# Watching an operator costs about as much as copying this many bytes.
_BYTES_PER_OPERATOR = 512 * 1024
_MATMULS = (torch_api.aten.mm.default, torch_api.aten.addmm.default, torch_api.aten.bmm.default)


def pays_off(result_bytes: int, operators: int) -> bool:
    return result_bytes > (operators + 2) * _BYTES_PER_OPERATOR


@functools.cache
def _out_variant(op: Any) -> Any:
    eligible = op.namespace == "aten" and (torch.Tag.pointwise in op.tags or op in _MATMULS)
    return torch_api.out_variant(op) if eligible else None


def call_key(op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Equal for calls whose results have one shape, dtype and layout; None if it has no `out=`."""
    if _out_variant(op) is None:
        return None
    values = (*args, *kwargs.values())
    if any(isinstance(v, Tensor) and torch_api.storage_of(v) is None for v in values):
        return None
    return op, *(
        (v.shape, v.stride(), v.dtype) if isinstance(v, Tensor) else type(v) for v in values
    )


class DirectOutputs(TransparentMode):
    def __init__(self, producers: dict[Any, int], output: Callable[[int], Tensor]) -> None:
        super().__init__()
        self._producers, self._output = producers, output
        self._calls: collections.Counter[Any] = collections.Counter()
        self._buffers: dict[int, Tensor] = {}

    def dispatch(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        key = call_key(op, args, kwargs)
        self._calls[key] += 1
        index = self._producers.get((key, self._calls[key]))
        if index is None:
            return op(*args, **kwargs)
        buffer = self._output(index)
        if any(t.device != buffer.device and t.dim() for t in torch_api.tensors_in(args)):
            return op(*args, **kwargs)
        self._buffers[index] = buffer
        return _out_variant(op)(*args, **kwargs, out=buffer)

    def settle(self, results: list[Any]) -> None:
        """Puts None for each result that is in place, and moves the rest out of the way."""
        scratch = {torch_api.storage_id(buffer) for buffer in self._buffers.values()}
        for index, result in enumerate(results):
            if torch_api.storage_id(result) in scratch:
                buffer = self._buffers.get(index)
                in_place = buffer is not None and _layout(result) == _layout(buffer)
                results[index] = None if in_place else result.clone()
        self._buffers.clear()


def _layout(t: Tensor) -> tuple[Any, ...]:
    return t.data_ptr(), t.shape, t.is_contiguous(), t.dtype, t.is_conj(), t.is_neg()
