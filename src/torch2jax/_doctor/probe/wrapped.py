"""Checks of torch inside JAX.

The model's weights stay on the CPU, so on a GPU these also cover the making of replicas. No
program here has a collective in it, because NCCL would open sockets.
"""

from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..._api.wrap import torch2jax
from . import on_torch, reference


def _model(x: torch.Tensor) -> torch.Tensor:
    return on_torch.model(x)


_wrapped = torch2jax(_model, batch_axes=0)


@jax.jit
def _pull_back(x: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    y, back = jax.vjp(_wrapped, x)
    return y, back(cotangent)[0]


def _put(data: np.ndarray, devices: list[Any]) -> jax.Array:
    if len(devices) == 1:
        return jax.device_put(data, devices[0])
    return jax.device_put(data, NamedSharding(Mesh(devices, ("rows",)), PartitionSpec("rows")))


def call(devices: list[Any]) -> None:
    x, _ = reference.inputs(len(devices))
    y = jax.jit(_wrapped)(_put(x, devices))
    reference.compare("the result", jax.device_get(y), reference.result(x))


def gradient(devices: list[Any]) -> None:
    x, cotangent = reference.inputs(len(devices))
    y, dx = jax.device_get(_pull_back(_put(x, devices), _put(cotangent, devices)))
    reference.compare("the result", y, reference.result(x))
    reference.compare("the gradient", dx, reference.gradient(x, cotangent))
