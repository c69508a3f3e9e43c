"""Gradients of functions so small that the bridge is most of the cost."""

import functools

import jax
import jax.numpy as jnp
import torch
from harness import OURS, TORCH, Case, Contenders, Step, torch_device
from torch import Tensor

from torch2jax import torch2jax

STEPS = 1000


def tiny_step(x: Tensor) -> Tensor:
    return x + 1e-5 * x.sin()


def through_a_scan() -> Contenders:
    def ours() -> Step:
        f = torch2jax(tiny_step)

        def loss(x: jax.Array) -> jax.Array:
            return jax.lax.scan(lambda x, _: (f(x), None), x, length=STEPS)[0].sum()

        return functools.partial(jax.jit(jax.grad(loss)), jnp.ones(4))

    def plain() -> Tensor:
        x = start = torch.ones(4, device=torch_device(), requires_grad=True)
        for _ in range(STEPS):
            x = tiny_step(x)
        return torch.autograd.grad(x.sum(), start)[0]

    return {OURS: ours, TORCH: lambda: plain}


CASES = {
    "small_gradient": Case(
        "a tiny step under grad(scan)", through_a_scan, (TORCH,), target=4, calls=STEPS
    ),
}
