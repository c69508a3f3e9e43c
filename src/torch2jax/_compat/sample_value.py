"""Finds real values behind JAX's tracers, where a transformation runs outside `jit`."""

from typing import Any

import jax
import numpy as np

from . import jax_api


def sample_value(value: Any) -> Any:
    """An array that `value` stands for: under `vmap`, the first row. None under `jit`.

    The attributes of a tracer are private. If a release renames them, values are made up instead.
    """
    if not isinstance(value, jax_api.Tracer):
        return value
    if hasattr(value, "primal"):  # It is being differentiated.
        return sample_value(value.primal)
    if not hasattr(value, "batch_dim"):
        return jax_api.concrete(value)
    batch, axis = sample_value(value.val), value.batch_dim
    if batch is None or axis is None:
        return batch
    is_readable = not isinstance(batch, jax.Array) or batch.is_fully_addressable
    return np.take(np.asarray(batch), 0, axis) if is_readable and batch.shape[axis] else None
