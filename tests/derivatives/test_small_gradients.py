"""From the second call on, the handler calls a plan directly, and small graphs hold copies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import XLA_ERRORS, close, normal

from torch2jax import torch2jax, wrap_module
from torch2jax._execute.autograd import tapes
from torch2jax._execute.runner import Runner

pytestmark = pytest.mark.filterwarnings("error::torch2jax.errors.DerivativeWarning")


@pytest.fixture
def runner_calls(monkeypatch):
    """Counts the calls that reach the runner, instead of going straight to their plan."""
    calls, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *args: calls.append(None) or run(*args))
    return calls


FUNCTIONS = {
    "plain": (lambda a, b: (a * b).sin(), lambda a, b: jnp.sin(a * b)),
    "its input": (lambda a, b: a, lambda a, b: a),
    "in place": (lambda a, b: a.mul_(b).tanh(), lambda a, b: jnp.tanh(a * b)),
    "several results": (
        lambda a, b: (a * b.max(), a.argmax(), torch.ones(3), b.double().sum().expand(3)),
        lambda a, b: (a * b.max(), a.argmax(), jnp.ones(3), b.sum()),
    ),
}


def scanned(f):
    def step(a, b):
        return sum(jax.tree.leaves(f(a, b))) / 4, None

    return jax.grad(lambda a, bs: jax.lax.scan(step, a, bs)[0].sum(), (0, 1))


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_scan_of_small_steps(name, mapped, runner_calls):
    f, g = torch2jax(FUNCTIONS[name][0]), FUNCTIONS[name][1]
    a, bs, before = normal(3), normal(8, 3, seed=1), tapes.held_bytes()
    f, g = scanned(f), scanned(g)
    if mapped:
        f, g, a, bs = jax.vmap(f), jax.vmap(g), jnp.stack([a, -a]), jnp.stack([bs, bs / 2])
    close(jax.jit(f)(a, bs), jax.jit(g)(a, bs))
    assert len(runner_calls) == 2  # The first forward call and the first backward call.
    assert tapes.held_bytes() <= before


@pytest.mark.parametrize("size", [3, 20_000])
def test_seeded_gradients_of_any_size_skip_the_runner(size, runner_calls):
    f = torch2jax(lambda x: torch.nn.functional.dropout(x, 0.5).square().sum())
    x, keys = 1 + normal(size) ** 2, jax.random.split(jax.random.key(0), 6)
    step = jax.value_and_grad(lambda x, key: f(x, rng=key))
    values, gradients = jax.lax.map(lambda key: step(x, key), keys)
    close((gradients * x).sum(1), 2 * values, 1e-3)  # Both passes had one mask.
    assert len(runner_calls) == 2
    close(values, np.stack([f(x, rng=key) for key in keys]))


def test_any_derivative_can_use_a_small_graph():
    f, g = torch2jax(lambda x: x.sin() * x.flip(0)), lambda x: jnp.sin(x) * x[::-1]
    for seed in range(3):
        x = normal(3, seed=seed)
        pullback, expected = jax.vjp(f, x)[1], jax.vjp(g, x)[1](x)
        close([pullback(x), pullback(x)], [expected] * 2)
        for transform in (jax.jacrev, jax.jacfwd):
            close(transform(f)(x), transform(g)(x))


def test_a_small_module():
    net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Tanh())
    apply, params, state = wrap_module(net)

    def loss(params, state, x):
        out, state = apply(params, state, x)
        return (out**3).sum(), state

    step = jax.jit(jax.grad(loss, has_aux=True))
    for seed in range(3):
        x = normal(5, 3, seed=seed)
        grads, state = step(params, state, x)
        net.zero_grad()
        (net(torch.tensor(np.asarray(x))) ** 3).sum().backward()
        close(grads, {name: p.grad for name, p in net.named_parameters()}, 1e-4)
        close(dict(state), dict(net.named_buffers()))


def test_errors_on_the_shorter_paths():
    def log_det(a):
        try:
            return torch.linalg.cholesky(a).diagonal().log().sum()
        except torch.linalg.LinAlgError:
            return a.sum() * 0

    good, bad = jnp.stack([4 * jnp.eye(2)] * 2), jnp.stack([4 * jnp.eye(2), -jnp.eye(2)])
    f = jax.jit(jax.vmap(torch2jax(log_det)))
    close([f(good), f(good)], [np.log([4.0, 4.0])] * 2)
    with pytest.warns(UserWarning, match="loop over 2 rows"):
        close(f(bad), np.log([4.0, 1.0]))
    g = jax.jit(jax.grad(torch2jax(lambda a: torch.linalg.cholesky(a).sum())))
    close(g(good[0]), g(good[0]))
    with pytest.raises(XLA_ERRORS, match="positive-definite"):
        jax.block_until_ready(g(bad[1]))
