"""The settings with which JAX and torch both allocate from CUDA's default memory pool."""

import re
from collections.abc import Mapping

SETTINGS = (
    "XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async and PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync"
)


def requested(environment: Mapping[str, str]) -> bool:
    xla = environment.get("XLA_PYTHON_CLIENT_ALLOCATOR", "")
    # Newer releases of torch read the second name too, if the first is not set.
    torch = environment.get("PYTORCH_CUDA_ALLOC_CONF", environment.get("PYTORCH_ALLOC_CONF", ""))
    options = re.sub(r"\s", "", torch).split(",")
    return xla.lower() == "cuda_async" and "backend:cudaMallocAsync" in options
