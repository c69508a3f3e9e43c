"""Checks of JAX and torch side by side, with no call between them."""

from typing import Any

import jax
import torch

from . import reference
from .session import WrongData


def share_pool(device: Any, name: str) -> None:
    """When torch uses CUDA's default pool, it reports all that the pool has lent, to anyone."""
    torch.zeros(1, device=name)
    torch.cuda.synchronize(name)  # Until then, the pool may count memory that has been freed.
    before = torch.cuda.memory_allocated(name)
    array = jax.device_put(reference.pattern(0), device).block_until_ready()
    seen = torch.cuda.memory_allocated(name) - before
    # JAX frees in the background, so small buffers of earlier checks may have gone meanwhile.
    if seen < array.nbytes / 2:
        raise WrongData(f"JAX allocated {array.nbytes} bytes, and torch's pool grew by {seen}")
