"""Fused attention, which works through long sequences in tiles. Here the tiles are tiny."""

import re

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from fused_support import strict
from support import close, normal, tensor

from torch2jax._fusion import whole_operators
from torch2jax._fusion.ops import attention

attend = F.scaled_dot_product_attention


@pytest.fixture
def tiny_tiles(monkeypatch):
    monkeypatch.setattr(attention, "TILE", 4)
    monkeypatch.setattr(whole_operators, "TILE", 4)


def assert_like_torch(fn, *shapes):
    arrays = [normal(*shape, seed=k) for k, shape in enumerate(shapes)]
    loss = lambda *xs: (y := fn(*xs), y.sin().sum())[::-1]
    step = jax.value_and_grad(strict(loss), tuple(range(len(arrays))), has_aux=True)
    leaves = [tensor(array, grad=True) for array in arrays]
    expected = loss(*leaves)
    close(jax.jit(step)(*arrays), (expected, torch.autograd.grad(expected[0], leaves)), 1e-4)


def padding():
    """The second row of the batch has no key at all."""
    return torch.arange(11) < torch.tensor([6, 0]).view(2, 1, 1, 1)


CASES = {
    "causal": (lambda *x: attend(*x, is_causal=True), (2, 2, 10, 3), (2, 2, 10, 3), (2, 2, 10, 3)),
    "causal, more keys": (
        lambda q, k: attend(q, k, k.cos(), is_causal=True, scale=0.7),
        *((1, 2, 7, 3), (1, 2, 13, 3)),
    ),
    "padding": (lambda q, k: attend(q, k, k.cos(), padding()), (2, 2, 8, 3), (2, 2, 11, 3)),
    "one query": (lambda q, k: attend(q, k, k.cos()), (1, 2, 1, 3), (1, 2, 37, 3)),
    "grouped": (lambda *x: attend(*x, enable_gqa=True), (1, 4, 6, 3), (1, 2, 9, 3), (1, 2, 9, 3)),
    "three axes, wider values": (
        lambda *x: attend(*x, torch.arange(45.0).view(5, 9).sin()),
        *((2, 5, 3), (2, 9, 3), (1, 9, 4)),
    ),
    "five axes": (lambda q, k: attend(q, k, k, padding()), (3, 2, 2, 5, 3), (3, 1, 2, 11, 3)),
    "learnt bias": (lambda q, bias: attend(q, q, q, bias), (1, 2, 6, 3), (2, 6, 6)),
}


@pytest.mark.parametrize("case", CASES)
def test_tiles_give_torchs_values_and_gradients(tiny_tiles, case):
    assert_like_torch(*CASES[case])


@pytest.mark.slow
def test_a_function_can_differentiate_its_own_attention(tiny_tiles):
    def force(x):
        with torch.enable_grad():
            x = x if x.requires_grad else x.detach().requires_grad_()
            return torch.autograd.grad(attend(x, x, x).square().sum(), x, create_graph=True)[0]

    assert_like_torch(force, (6, 3))


@pytest.mark.slow
def test_dropout_has_one_mask_in_every_pass(tiny_tiles):
    """Forward mode spells attention out, and reverse mode works in tiles."""
    f = strict(lambda x: F.dropout(attend(x, x.cos(), x.sin(), dropout_p=0.4, is_causal=True), 0.1))
    loss = lambda x: jnp.sin(f(x, rng=jax.random.key(1))).sum()
    x, direction = normal(2, 2, 7, 3), normal(2, 2, 7, 3, seed=1)
    assert "stablehlo.while" in jax.jit(loss).lower(x).as_text()
    value, gradient = jax.jit(jax.value_and_grad(loss))(x)
    close(
        jax.jit(lambda x: jax.jvp(loss, (x,), (direction,)))(x),
        (value, (gradient * direction).sum()),
        1e-4,
    )


@pytest.mark.slow
def test_dropout_keeps_its_share(tiny_tiles):
    zeros = torch.zeros(1, 1, 60, 60)
    f = strict(lambda values: attend(zeros, zeros, values, dropout_p=0.25))
    weights = f(jnp.eye(60)[None, None], rng=jax.random.key(0)) * 60
    close(jnp.unique(weights.round(3)), jnp.array([0, 1.333]))
    assert abs((weights == 0).mean() - 0.25) < 0.03


@pytest.mark.host
@pytest.mark.parametrize(("shape", "dropout"), [((1, 2), 0.0), ((1, 2), 0.1), ((2,), 0.0)])
def test_no_array_has_a_score_for_each_pair(shape, dropout):
    f = strict(lambda x: attend(x, x, x, dropout_p=dropout, is_causal=True).sum())
    step = jax.jit(jax.value_and_grad(lambda x: f(x, rng=jax.random.key(0))))
    text = step.lower(jax.ShapeDtypeStruct((*shape, 4096, 8), jnp.float32)).as_text()
    assert "512x512" in text
    assert not re.search("4096x4096|4096x512|512x4096", text)


@pytest.mark.host
def test_a_short_sequence_needs_no_loop():
    step = jax.jit(jax.grad(strict(lambda x: attend(x, x, x).sum())))
    assert "while" not in step.lower(jax.ShapeDtypeStruct((1, 2, 512, 8), jnp.float32)).as_text()


def test_half_precision_on_whatever_the_device_has():
    """On a GPU that can, this is cuDNN's kernel."""
    fn = lambda q, k: attend(q, k, k.cos(), is_causal=True, scale=0.2)
    loss = lambda q, k: fn(q.half(), k.half()).float().sin().sum()
    arrays = normal(1, 2, 64, 8), normal(1, 2, 64, 8, seed=1)
    leaves = [tensor(array, grad=True) for array in arrays]
    expected = torch.autograd.grad(fn(*leaves).sin().sum(), leaves)
    close(jax.jit(jax.grad(strict(loss), (0, 1)))(*arrays), expected, 1e-2)
