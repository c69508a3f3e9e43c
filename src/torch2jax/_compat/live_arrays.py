"""Finds the arrays that JAX still holds, and the threads that may be making more."""

import threading
from typing import Any

from . import jax_api


def if_settled(dtype: Any, last_axis: int) -> list[Any] | None:
    """The local shards of every such array, or None while a computation may be under way."""
    if jax_api.computations_are_refused():  # This thread is inside one.
        return None
    found = []
    for array in jax_api.live_arrays():
        try:
            if not array.is_ready():
                return None
            if array.shape[-1:] == (last_axis,) and array.dtype == dtype:
                shards = [shard.data for shard in array.addressable_shards]
                found += [s.block_until_ready() for s in shards if s.shape[-1] == last_axis]
        except (RuntimeError, ValueError):  # It was deleted or donated, or its program failed.
            continue
    return found


def is_python_thread(thread: threading.Thread) -> bool:
    """False for one of XLA's, which `threading` lists too once Python code has asked about it."""
    return not isinstance(thread, threading._DummyThread)
