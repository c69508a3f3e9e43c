"""Whether this thread is running a wrapped function."""

import jax


def is_inside_call() -> bool:
    """JAX then refuses to run any computation."""
    return bool(jax.no_execution.value)
