"""Arithmetic that XLA would rearrange, against plain torch."""

import jax
import jax.numpy as jnp
import pytest
import torch
from fused_support import strict
from support import close


def test_a_small_constant_is_not_merged_with_a_large_one():
    target = torch.ones(2)
    fn = lambda p: (
        torch.stack([1 - p + 1e-8, target - p + 1e-8, torch.full_like(p, 1e-8) + (p - 1)])
        .log()
        .sum()
    )
    p = torch.tensor([1.0, 1.0], requires_grad=True)
    expected = fn(p), torch.autograd.grad(fn(p), p)[0]
    close(jax.jit(jax.value_and_grad(strict(fn)))(jnp.ones(2)), expected)


def test_division_by_a_constant_is_exact():
    count = torch.tensor(41.0)
    fn = lambda x: (x / 41, x / count, (x / x).mean(), torch.div(x, 41, rounding_mode="trunc"))
    x = 41 * torch.arange(1.0, 42)
    close(jax.jit(strict(fn))(x.numpy()), fn(x), tol=0)


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: (-0.5 * x * x).logsumexp(-1), [75_001.3, 81_234.7]),
        (lambda x: (0.3 * x).log_softmax(-1)[1], [1.1e10, 1.3e10]),
        (lambda x: ((y := 0.3 * x) - y.max().detach()).exp().sum(), [1.1e10, 1.3e10]),
        (lambda x: (x[0] * x[1] - x[1] * x[0]).detach().exp() * x[0], [1.1e5, 1.3e5]),
        (lambda x: (x / 3.086e22 / 3.086e22 * 1e9).sum(), [1e36]),
        (lambda x: (x * 1.989e30 * 5.97e24).log().sum(), [1e-22]),
        (lambda x: x.std(1).sum(), [[0.1] * 7] * 2),
    ],
)
def test_each_operator_is_rounded_as_in_torch(fn, x):
    """XLA fuses a product with a sum only when LLVM optimises, which it does not in other tests."""
    x = torch.tensor(x, requires_grad=True)
    options = {"xla_backend_optimization_level": 3}
    step = jax.jit(jax.value_and_grad(strict(fn)), compiler_options=options)
    close(step(x.detach().numpy()), (fn(x), torch.autograd.grad(fn(x), x)[0]))
