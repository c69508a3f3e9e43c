"""Helpers for the tests of `fuse=`."""

import re

import jax
import torch

from torch2jax import torch2jax


def strict(fn, **options):
    return torch2jax(fn, fuse="strict", **options)


def torch_calls(fn, *args):
    """How many calls to torch the lowered program has."""
    return jax.jit(fn).lower(*args).as_text().count("custom_call @torch2jax")


def optimised(fn, *args):
    return jax.jit(fn).lower(*args).compile().as_text()


def count(operation, hlo):
    return len(re.findall(rf" {operation}\(", hlo))


def custom_operator(name, forward, backward=None):
    """An operator that has no XLA form. `backward(x, gradient)` gives its gradient."""

    def kernel(x: torch.Tensor) -> torch.Tensor:
        return forward(x)

    op = torch.library.custom_op(f"fusion_tests::{name}", kernel, mutates_args=())
    op.register_fake(torch.empty_like)
    if backward is not None:
        op.register_autograd(
            lambda ctx, gradient: backward(*ctx.saved_tensors, gradient),
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        )
    return op
