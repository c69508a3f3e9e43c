"""Wrote the files beside it. It ran on commit cf37c32, JAX 0.7.2 and torch 2.6.

They show what users of that release have stored, so they must never be written again.
"""

import pickle
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import orbax.checkpoint as ocp
import torch
from flax import nnx
from torch import nn

import torch2jax.equinox
import torch2jax.nnx
from torch2jax import torch2jax as wrap
from torch2jax import wrap_module

HERE = Path(__file__).resolve().parent
X = np.linspace(-1, 2, 12, dtype=np.float32).reshape(4, 3) ** 3


def network(seed):
    """Trainable, frozen and tied weights, and buffers, with values that no seed decides."""
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 3))
    net[3].weight = net[0].weight
    net[3].bias.requires_grad_(False)
    for k, weight in enumerate([*net.parameters(), net[1].running_mean]):
        weight.data = (torch.arange(weight.numel()) + seed + k).sin().view_as(weight)
    return net.eval()


def write():
    net = network(seed=1)
    apply, params, state = wrap_module(net, torch.tensor(X), batch_axes=0, shard_state="mean")
    apply(params, state, X)
    stored = {
        "module": wrap(net, torch.tensor(X), batch_axes=0, vmap_method="sequential"),
        "declared": wrap(torch.sin, output_shapes=torch.Size(X.shape)),
        "peer": wrap(torch.mul, nondiff_argnums=1),
        "decorator": wrap(on_error="nan"),
        "by_name": [wrap, wrap_module, torch2jax.write_back, torch2jax.t2j, torch2jax.dtype_t2j],
        "apply": (apply, *jax.tree.map(np.asarray, (params, state))),
    }
    (HERE / "format1.pickle").write_bytes(pickle.dumps(stored))
    model = eqx.nn.make_with_state(torch2jax.equinox.TorchModule)(net)
    eqx.tree_serialise_leaves(HERE / "format1.eqx", model)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(HERE / "format1_nnx", nnx.state(torch2jax.nnx.TorchModule(net)))


if __name__ == "__main__":
    write()
