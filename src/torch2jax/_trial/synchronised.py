"""Finds a `SyncBatchNorm` that is at work in a call.

It promises statistics over the rows of every device. torch keeps that promise through its own
process group, which JAX's devices are not part of, and without one it quietly acts as a BatchNorm.
So such a call must never be given only some of the rows.
"""

import jax
import torch

from .._observe.closure import ClosureScan
from .._program.signature import Inputs
from .attempt import Findings


def synchronising_layer(
    inputs: Inputs, found: Findings, closure: ClosureScan, updates_state: bool
) -> str | None:
    """The class name of such a layer, or None. Inside `shard_map`, finding one is an error."""
    seen, mode = found.observations, inputs.function.mode(inputs.structure)
    may_track = seen is None or updates_state or bool(seen.written_closed_over)
    for layer in closure.of_type(torch.nn.SyncBatchNorm):
        is_training = layer.training if mode is None else mode
        # One that tracks statistics has not run unless something was updated.
        is_unused = layer.track_running_stats and not may_track
        if not is_training or is_unused or _torch_has_every_device():
            continue
        mesh = jax.sharding.get_abstract_mesh()
        if any(mesh.shape[axis] > 1 for axis in mesh.manual_axes):
            raise inputs.function.unsynchronised(type(layer).__name__)
        return type(layer).__name__
    return None


def _torch_has_every_device() -> bool:
    """With one process for each device, and a process group of them all, torch does synchronise."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return False
    return distributed.get_world_size() == jax.process_count() == jax.device_count() > 1
