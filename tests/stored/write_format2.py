"""Wrote format2.pickle. It ran on commit ae4238f, JAX 0.7.2 and torch 2.6.

That file shows what users of the release have stored, so it must never be written again.
"""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from torch2jax import jax2torch, torch2jax, wrap_module

PICKLE = Path(__file__).resolve().with_name("format2.pickle")
X = np.linspace(-1, 2, 12, dtype=np.float32).reshape(4, 3) ** 3


class Tower(nn.Module):
    """Like layers, with values that no seed decides."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))
        for k, weight in enumerate(self.parameters()):
            weight.data = (torch.arange(weight.numel()) + k).sin().view_as(weight)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.tanh()


def sine(x):
    return jnp.sin(x)


def used(apply, params, state):
    """A module that has been called, so that its pickle has whatever a call leaves in it."""
    jax.block_until_ready(apply(params, state, X))
    return apply, *jax.tree.map(np.asarray, (params, state))


def write():
    stored = {
        "fuse": torch2jax(Tower(), fuse="strict"),
        "autocast": torch2jax(Tower(), autocast=torch.bfloat16),
        "fused module": used(*wrap_module(Tower(), fuse=True)),
        "autocast module": used(*wrap_module(Tower(), autocast=jnp.bfloat16)),
        "scan": used(*wrap_module(Tower(), scan="layers")),
        "jax2torch": jax2torch(sine),
    }
    jax.block_until_ready([stored["fuse"](X), stored["autocast"](X)])
    stored["jax2torch"](torch.tensor(X))
    PICKLE.write_bytes(pickle.dumps(stored))
