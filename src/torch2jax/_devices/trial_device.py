"""Chooses the device for a trial run, before XLA has said where the call will run."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from .._compat import jax_api
from .placement import CPU


def trial_device(values: Sequence[Any], closed_over: Iterable[Tensor]) -> torch.device:
    """The likeliest kind of device, and of GPUs the one that the weights are on, if any.

    Under `jit` this can be wrong, since a tracer does not say where its array is.
    """
    device = _likeliest(values)
    if device.platform == "cpu" or not torch.cuda.is_available():
        return CPU
    gpus = (tensor.device for tensor in closed_over if tensor.is_cuda)
    return next(gpus, torch.device("cuda", device.local_hardware_id))


def _likeliest(values: Sequence[Any]) -> Any:
    """JAX's own rule: a committed argument decides, then the mesh, then the default device."""
    for value in map(jax_api.concrete, values):
        if isinstance(value, jax.Array) and value.committed and value.sharding.addressable_devices:
            return value.addressable_shards[0].device
    for mesh in (*(jax.typeof(v).sharding.mesh for v in values), jax.sharding.get_abstract_mesh()):
        described = getattr(mesh, "abstract_device", None)
        if described is not None:
            return jax.local_devices(backend="cpu" if described.device_kind == "cpu" else None)[0]
    default = jax.default_device.value
    if default is None or isinstance(default, str):
        return jax.local_devices(backend=default)[0]
    return default
