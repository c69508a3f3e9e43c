"""Gradients of functions so small that the bridge is most of the cost."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import torch
from harness import OURS, TORCH, Case, Contenders, Step, torch_device
from torch import Tensor

from torch2jax import torch2jax

STEPS = 1000


def tiny_step(x: Tensor) -> Tensor:
    return x + 1e-5 * x.sin()


def tiny_step_with_dropout(x: Tensor) -> Tensor:
    # Each contender draws its own masks, so the term is kept below the tolerance of the comparison.
    return x + 1e-7 * torch.nn.functional.dropout(x.sin(), 0.5)


def through_a_scan(step: Callable[[Tensor], Tensor], seeded: bool) -> Contenders:
    def ours() -> Step:
        f = torch2jax(step)

        def loss(x: jax.Array) -> jax.Array:
            keys = jax.random.split(jax.random.key(0), STEPS) if seeded else None
            return jax.lax.scan(lambda x, key: (f(x, rng=key), None), x, keys, STEPS)[0].sum()

        return functools.partial(jax.jit(jax.grad(loss)), jnp.ones(4))

    def plain() -> Tensor:
        x = start = torch.ones(4, device=torch_device(), requires_grad=True)
        for _ in range(STEPS):
            x = step(x)
        return torch.autograd.grad(x.sum(), start)[0]

    return {OURS: ours, TORCH: lambda: plain}


CASES = {
    "small_gradient": Case(
        "a tiny step under grad(scan)",
        functools.partial(through_a_scan, tiny_step, seeded=False),
        (TORCH,),
        calls=STEPS,
    ),
    "seeded_gradient": Case(
        "the same with rng= and dropout",
        functools.partial(through_a_scan, tiny_step_with_dropout, seeded=True),
        (TORCH,),
        calls=STEPS,
    ),
}
