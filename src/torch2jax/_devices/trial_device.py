"""Chooses the device for a trial run, before XLA has said where the call will run."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from .._compat import jax_api
from .placement import CPU


def trial_device(values: Sequence[Any], closed_over: Iterable[Tensor]) -> torch.device:
    """The kind of device that the arguments are on, and the GPU that the weights are on if any."""
    arrays = [v for v in values if isinstance(v, jax.Array) and not isinstance(v, jax_api.Tracer)]
    devices = [d for array in arrays[:1] for d in array.sharding.addressable_devices]
    device = (devices or jax.local_devices())[0]
    if device.platform == "cpu" or not torch.cuda.is_available():
        return CPU
    gpus = (tensor.device for tensor in closed_over if tensor.is_cuda)
    return next(gpus, torch.device("cuda", device.local_hardware_id))
