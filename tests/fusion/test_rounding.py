"""Arithmetic that XLA would rearrange, against plain torch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from emitted import assert_like_torch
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


def test_a_quotient_has_torchs_last_digit():
    """`assert_like_torch` emits the correction that a GPU needs, on a CPU too."""
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(2, 4000, generator=generator) * 30).exp().clamp(1e-15, 1e15)
    ends = torch.tensor([0.0, -0.0, 1.0, -3.0, 2e-38, 3.4e38, torch.inf, -torch.inf, torch.nan])
    top, bottom = torch.cartesian_prod(ends, ends).T
    is_normal = ~((top / bottom).abs() < 2e-38) | (top == 0)
    a, b = torch.cat([a, top[is_normal]]), torch.cat([b, bottom[is_normal]])
    assert_like_torch(lambda a, b: [(a / b)[:4000], b.reciprocal()[:4000]], a, b, rtol=0, atol=0)
    assert_like_torch(lambda a, b: [a / b, (a / b).signbit() & (a == 0) & (b > 0)], a, b)


def test_the_floor_of_an_exact_quotient():
    def fn(x):
        image, where = x.expand(1, 3, 41).repeat_interleave(3, -1), torch.arange(41).repeat(41)
        return (
            (x / 41).floor(),
            (x / x[0]).int(),
            x // 41,
            x % 41,
            torch.addcdiv(x, x, x[0]).trunc(),
            F.avg_pool2d(image, 3).floor(),
            F.adaptive_avg_pool2d(image, (1, 41)).floor(),
            x.scatter_reduce(0, where, x.repeat(41), "mean").floor(),
            (x / 100).round(decimals=2),
        )

    x = 41 * torch.arange(1.0, 42)
    close(jax.jit(strict(fn))(x.numpy()), fn(x), tol=0)


NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"]


@pytest.mark.parametrize("dtype", [getattr(torch, name) for name in NARROW], ids=NARROW)
def test_a_cast_rounds_and_overflows_as_in_torch(dtype):
    """Every value of the dtype, each tie between two of them, and the neighbours of each tie."""
    bits = torch.arange(2 ** (8 * dtype.itemsize))
    held = bits.to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype).double()
    held = held[held.isfinite()].unique()
    held = torch.cat([held, 2 * held[-1:] - held[-2]])
    ties = ((held[1:] + held[:-1]) / 2).float()
    beyond = torch.tensor([7e4, -1e30, torch.inf, -torch.inf, torch.nan])
    x = torch.cat([held.float(), ties, ties.nextafter(2 * ties), ties.nextafter(ties / 2), beyond])
    x = x[~(x.abs() < 2e-38)]  # XLA takes float32's own denormals for zero on a CPU.
    fn = lambda x: (x.to(dtype).float(), x.double().to(dtype).float())
    for actual, expected in zip(jax.jit(strict(fn))(x.numpy()), fn(x), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_narrow_intermediates_are_rounded():
    fn = lambda x: (
        x - x.half().float(),
        x - x.to(torch.float8_e4m3fn).float(),
        ((x.half() + 1024) - 1024).float(),
        (x.double() / 3 - (x.double() / 3).float().double()).sign().float(),
    )
    x = torch.linspace(0.1, 3, 8)
    close(jax.jit(strict(fn))(x.numpy()), fn(x), tol=0)
