"""Whether this thread is running a wrapped function, through JAX's private API."""

from jax._src import config


def is_inside_call() -> bool:
    """JAX then refuses to run any computation."""
    return bool(config.no_execution.value)
