"""torch's process-wide settings that decide how an operator computes."""

from typing import Any, NamedTuple

import torch

_backends: Any = torch.backends


class Settings(NamedTuple):
    """Each precision is for float32 operands, and is one of "highest", "high" and "medium"."""

    matmul: str
    convolution: str
    recurrence: str
    deterministic: bool
    deterministic_convolution: bool


def current() -> Settings:
    cudnn, everywhere = _backends.cudnn, torch.are_deterministic_algorithms_enabled()
    determinism = everywhere, everywhere or cudnn.deterministic
    if not hasattr(cudnn, "conv"):  # Before torch 2.9, the settings are coarser.
        of_cudnn = "high" if cudnn.allow_tf32 else "highest"
        return Settings(torch.get_float32_matmul_precision(), of_cudnn, of_cudnn, *determinism)
    # The older functions write these settings too, but cannot read a mixture of old and new.
    matmul, convolution, recurrence = (
        "high" if backend.fp32_precision == "tf32" else "highest"
        for backend in (_backends.cuda.matmul, cudnn.conv, cudnn.rnn)
    )
    if matmul == "high" and _backends.mkldnn.matmul.fp32_precision == "bf16":
        matmul = "medium"
    return Settings(matmul, convolution, recurrence, *determinism)
