"""Makes a trace follow the autocast rules of the platform that the program is lowered for.

A trace is made on CPU tensors, so that torch picks operators that we translate. But CUDA's rules
differ from the CPU's: there `exp`, `sum`, `softmax` and the norms run in float32. So a function
that uses autocast is traced again for CUDA. Its tensors then say that they are on a GPU, since
torch has a switch for each device, and `torch.autocast(x.device.type, enabled=False)` must find it.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._base import trees
from .._compat import cuda_autocast
from .._program.signature import Signature
from .graph import replace

_CPU = torch.device("cpu")
_ON_GPU: dict[Any, Any] = {
    Tensor.device.__get__: cuda_autocast.GPU,  # type: ignore[attr-defined]
    Tensor.is_cuda.__get__: True,  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: False,  # type: ignore[attr-defined]
}


class AutocastRules(TorchFunctionMode):
    """CUDA's rules or the CPU's. `were_used` says whether a trace has met autocast."""

    def __init__(self, of_cuda: bool) -> None:
        super().__init__()
        self.of_cuda, self.were_used = of_cuda, False

    def kernels(self) -> contextlib.AbstractContextManager:
        """For the backward pass too, where `torch.amp.custom_bwd` turns autocast back on."""
        return cuda_autocast.on_cpu_tensors(self) if self.of_cuda else contextlib.nullcontext()

    def call(self, signature: Signature, function: Callable[[], Any]) -> Any:
        """The user's function. JAX fixed its results' dtypes before the platform was known."""
        with self:
            result = function()
        if not self.were_used or (signature.declared and not self.of_cuda):
            return result
        leaves, structure = trees.flatten(result, (Tensor,))
        forwarded = dict(signature.forwarded)
        returned = [i for i in range(len(leaves)) if i not in forwarded]
        for i, wanted in zip(returned, signature.results, strict=False):
            if leaves[i].is_floating_point() and wanted.dtype.is_floating_point:
                leaves[i] = leaves[i].to(wanted.dtype)
        return trees.builder(structure)(leaves)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.were_used |= torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
        if self.of_cuda and func in _ON_GPU:
            return _ON_GPU[func]
        if self.of_cuda:
            args, kwargs = replace((args, kwargs), torch.device, _in_the_trace)
        return func(*args, **(kwargs or {}))


def _in_the_trace(device: torch.device) -> torch.device:
    return _CPU if device.type == "cuda" else device
