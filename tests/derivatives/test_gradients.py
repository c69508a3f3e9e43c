"""Reverse mode: values, the single forward pass, and what happens to its graphs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from support import XLA_ERRORS, close, normal, tensor

from torch2jax import torch2jax
from torch2jax._execute.autograd import tapes

X = np.array([-1.0, 2.0, -3.0], np.float32)
both = pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])


def counted(fn, **options):
    """A wrapped function, and a list with an entry for each real call."""
    calls = []

    def body(*args):
        calls.append([t.requires_grad for t in args])
        return fn(*args)

    return torch2jax(body, output_shapes=lambda x, *_: x, **options), calls


@pytest.fixture(autouse=True)
def no_old_tapes(monkeypatch):
    monkeypatch.setattr(tapes, "_shelves", {})


@both
def test_the_forward_runs_once_for_the_inputs_asked_for(run):
    f, calls = counted(lambda a, b: a.sin() * b)
    actual = run(jax.value_and_grad(lambda a, b: f(a, b).sum()))(X, 2 * X)
    close(actual, ((np.sin(X) * 2 * X).sum(), np.cos(X) * 2 * X))
    assert calls == [[True, False]]
    assert tapes.held_bytes() == 0


def test_once_under_scan_and_cond():
    f, calls = counted(lambda a, w: (a * w).tanh())

    def loss(step, w):
        body = lambda c, p: (jax.lax.cond(p, lambda: step(c, w), lambda: c * w), None)
        return jax.lax.scan(body, jnp.ones(3), jnp.array([True, False, True, True]))[0].sum()

    expected = jax.grad(lambda w: loss(lambda a, w: jnp.tanh(a * w), w))(X)
    close(jax.jit(jax.grad(lambda w: loss(f, w)))(X), expected)
    assert len(calls) == 3 and tapes.held_bytes() == 0


def test_closed_over_weights_get_no_gradient():
    net, x = torch.nn.Linear(3, 2), tensor(X, grad=True)
    actual = jax.grad(lambda x: torch2jax(net)(x).sum())(X)
    assert net.weight.grad is None
    close(actual, torch.autograd.grad(net(x).sum(), x))


def test_a_pullback_can_be_called_many_times_in_any_order():
    f = torch2jax(lambda x: (x * x.flip(0)).sin())
    pullbacks = [jax.vjp(f, X * k)[1] for k in (1, 2)]
    for k, seed in itertools.product((2, 1), range(3)):
        expected = jax.vjp(lambda x: jnp.sin(x * x[::-1]), X * k)[1](normal(3, seed=seed))
        close(pullbacks[k - 1](normal(3, seed=seed)), expected)


def test_a_rearranged_pullback_does_not_use_the_old_graph():
    xs = normal(4, 3)
    pullbacks = jax.vmap(lambda x: jax.vjp(torch2jax(lambda v: (v * 2).sin()), x)[1])(xs)
    flipped = jax.tree.map(lambda leaf: leaf[::-1], pullbacks)
    close(jax.vmap(lambda p: p(jnp.ones(3))[0])(flipped), 2 * jnp.cos(2 * xs[::-1]))


def test_unclaimed_graphs_stay_under_the_budget(monkeypatch):
    monkeypatch.setenv("TORCH2JAX_TAPE_BYTES", "1000000")
    f, x = torch2jax(lambda x: (x * 2).sin()), normal(100_000)
    pullbacks = [jax.block_until_ready(jax.vjp(f, x + k))[1] for k in range(6)]
    assert 400_000 < tapes.held_bytes() <= 1_000_000
    for k, pullback in enumerate(pullbacks):
        close(pullback(jnp.ones_like(x))[0], 2 * jnp.cos(2 * (x + k)))
    assert tapes.held_bytes() == 0


@both
def test_checkpoint_keeps_no_graph(run):
    f, calls = counted(lambda x: x.exp().sin())
    _, pullback = jax.block_until_ready(run(lambda x: jax.vjp(jax.checkpoint(f), x))(X))
    assert calls == [[False]] and tapes.held_bytes() == 0
    close(pullback(jnp.ones(3))[0], np.cos(np.exp(X)) * np.exp(X))
    assert len(calls) == 2 and tapes.held_bytes() == 0


def test_complex_conventions():
    close(jax.grad(torch2jax(lambda z: (z.abs() ** 2).sum()))(jnp.array(1 + 2j)), 2 - 4j)
    close(jax.grad(lambda x: torch2jax(lambda x: (1j * x).exp())(x).imag.sum())(X), np.cos(X))
    z, ct = normal(3) + 1j * normal(3, seed=1), normal(3, seed=2) - 2j
    f = torch2jax(lambda z: z.conj() * z.sin() + torch.view_as_real(z).prod(-1))
    g = lambda z: z.conj() * jnp.sin(z) + z.real * z.imag
    close(jax.vjp(f, z)[1](ct), jax.vjp(g, z)[1](ct))
    close(jax.jvp(f, (z,), (ct,)), jax.jvp(g, (z,), (ct,)))


@both
def test_integer_and_boolean_values(run):
    f = torch2jax(lambda x, mask, i: (*(x * mask).max(0), x > 0, x[i]))

    def loss(x):
        top, index, positive, picked = f(x, jnp.array([True, True, False]), jnp.array([2, 2]))
        return top + (x * positive).sum() + x[index] + picked.sum()

    close(run(jax.grad(loss))(X), np.array([0.0, 3.0, 2.0]))


class Clip(torch.autograd.Function):
    """Old style, with an unused argument, and a backward that writes to its cotangent."""

    @staticmethod
    def forward(ctx, x, unused):
        ctx.save_for_backward(x)
        return torch.from_numpy(x.detach().cpu().numpy().clip(0)).to(x)

    @staticmethod
    def backward(ctx, g):
        g[ctx.saved_tensors[0] < 0] = 0
        return g.mul_(7), None


@pytest.mark.parametrize("size", [3, 100_000])
def test_an_old_style_function(size):
    x, ct = normal(size), jnp.ones(size)
    close(jax.vjp(torch2jax(Clip.apply), x, x)[1](ct), (7.0 * (x > 0), jnp.zeros(size)))
    close(ct, np.ones(size))


@torch.library.custom_op("torch2jax_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_autograd(
    lambda ctx, g: 5 * g * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_a_custom_operator_and_its_backward_are_honoured():
    f = lambda x: torch2jax(cube)(x).sum()
    close(jax.jit(jax.value_and_grad(f))(X), ((X**3).sum(), 5 * X))
    close(jax.hessian(f)(X), 5 * np.eye(3))


@both
def test_data_dependent_python(run):
    f = run(jax.grad(torch2jax(lambda x: x.sin().sum() if x.sum() > 0 else (x**2).sum())))
    close([f(X), f(-X)], [2 * X, np.cos(X)])


def test_results_that_are_inputs_constants_or_each_other():
    def fn(a, b):
        y = a * b
        return a, y, y, b.detach(), torch.ones(3)

    loss = lambda a, b: sum(t.sum() for t in torch2jax(fn)(a, b))
    close(jax.grad(loss, (0, 1))(X, X + 1), (1 + 2 * (X + 1), 2 * X))


def test_sparse_gradients():
    f = torch2jax(lambda w, i: torch.nn.functional.embedding(i, w, sparse=True))
    w, i = normal(4, 2), jnp.array([1, 1, 3])
    close(jax.grad(lambda w: f(w, i).sum())(w), jax.grad(lambda w: w[i].sum())(w))


def test_a_saved_tensor_changed_in_place_is_an_error():
    with pytest.raises((RuntimeError, *XLA_ERRORS), match=r"in-?place"):
        jax.block_until_ready(jax.grad(lambda x: torch2jax(lambda x: x.exp().add_(1))(x).sum())(X))


def test_torch_checkpoint_inside():
    fn = lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False).sum()
    close(jax.jit(jax.grad(torch2jax(fn)))(X), np.cos(X))


def test_a_linear_function_can_be_transposed():
    f = torch2jax(lambda x: x.cumsum(0))
    close(jax.linear_transpose(f, X)(X), jax.linear_transpose(jnp.cumsum, X)(X))
