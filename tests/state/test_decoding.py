"""Arguments that a function updates and returns, as a language model does with its cache."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import XLA_ERRORS, close, normal, tensor
from torch import nn

from torch2jax import torch2jax, tree_t2j, wrap_module
from torch2jax.errors import StateWarning

pytestmark = pytest.mark.filterwarnings("error::torch2jax.errors.StateWarning")
X = np.array([1.0, 3.0], np.float32)


def add_into(total, x):
    return total.add_(x)


def test_a_loop_updates_one_buffer(platform):
    addresses = torch.zeros(9, dtype=torch.int64)

    def fn(total, x):
        if type(total) is torch.Tensor:  # In the trial run it has no memory.
            addresses.numpy()[int(total[0])] = total.data_ptr()
        return add_into(total, x)

    f = torch2jax(fn)
    loop = jax.jit(
        lambda t: jax.lax.fori_loop(0, 9, lambda _, t: f(t, jnp.ones(())), t), donate_argnums=0
    )
    total = jnp.zeros(1000) + 0
    address = total.unsafe_buffer_pointer()
    close(loop(total), np.full(1000, 9.0))
    assert set(addresses.tolist()) == {address}


@pytest.mark.parametrize("size", [3, 100_000])
def test_a_jax_array_is_never_changed(size):
    f, total, x = torch2jax(add_into), jnp.ones(size), jnp.full(size, 2.0)
    both = jax.jit(lambda t: (f(t * 1.5, x), t * 1.5, f(t, t)))
    for _ in range(3):
        close([f(total, x), jax.jit(f)(total, x)], [np.full(size, 3.0)] * 2)
        close(both(total), [np.full(size, v) for v in (3.5, 1.5, 2.0)])
    close(jax.vmap(f, (None, 0))(total, jnp.stack([x, 2 * x]))[:, 0], np.array([3.0, 5.0]))
    close(jax.grad(lambda t: (f(t, x) * t).sum())(total), np.full(size, 4.0))
    close(total, np.ones(size))


def test_one_array_as_two_arguments():
    f = torch2jax(lambda a, b: (a.add_(1), b * 2))
    twice = jax.jit(lambda x: f(*[x + 0] * 2), donate_argnums=0)
    for _ in range(3):
        close(twice(jnp.array(X)), [X + 1, 2 * X])


def test_a_failing_call_changes_nothing():
    def fn(total):
        total.add_(1)
        assert total.sum() < 100
        return total

    f, total = torch2jax(fn), jnp.full(2, 99.0)
    close(f(X), X + 1)
    for g in (f, jax.jit(f)):
        with pytest.raises((AssertionError, *XLA_ERRORS)):
            g(total).block_until_ready()
    close(total, np.full(2, 99.0))


def test_a_path_that_returns_something_else_in_that_place():
    fn = lambda x: (x.add_(1), x * 2) if x.sum() < 100 else (x * 3, x)
    f = jax.jit(torch2jax(fn))
    for x in (X, X, 100 * X, X):
        close(f(x), fn(tensor(x)))


def test_a_modules_buffer_is_updated_in_place():
    apply, params, state = wrap_module(nn.BatchNorm1d(2))
    step = jax.jit(lambda state, x: apply(params, state, x)[1])
    assert "output_operand_alias" in step.lower(state, normal(4, 2)).as_text()
    reference = nn.BatchNorm1d(2)
    reference(tensor(normal(4, 2)))
    close(step(state, normal(4, 2)), dict(reference.named_buffers()))
    close(state["running_mean"], np.zeros(2))


def cache_class():
    """A new class for each test, since JAX's knowing it changes how it is passed."""

    class Cache:
        def __init__(self):
            self.length, self.values = torch.zeros((), dtype=torch.int64), None

    return Cache


def attend(x, cache):
    if cache.values is None:
        cache.values = x.new_zeros(8, 2)
    cache.values.index_copy_(0, cache.length[None], x[None])
    cache.length.add_(1)
    return cache.values.sum(0) / 2, cache


def expected(steps):
    x, cache = tensor(X), cache_class()()
    for _ in range(steps):
        x, cache = attend(x, cache)
    return x


def generate(f, x, cache):
    return jax.lax.scan(lambda carry, _: (f(*carry), None), f(x, cache), length=3)[0][0]


def test_a_cache_that_is_made_inside_jit_is_fresh_for_each_run():
    f, cls = torch2jax(attend), cache_class()
    run = jax.jit(lambda x: generate(f, x, cls()))
    close([run(X) for _ in range(3)], [expected(4)] * 3)
    close(jax.jit(lambda xs: jax.lax.map(run, xs))(np.stack([X, X])), expected(4).expand(2, 2))


@pytest.mark.parametrize("fuse", [False, "strict"])
def test_a_fresh_cache_is_an_argument_of_jit(fuse):
    f, cls = torch2jax(attend, fuse=fuse), cache_class()
    run, fresh = jax.jit(lambda x, cache: generate(f, x, cache)), tree_t2j(cls())
    close([run(X, fresh), run(X, fresh)], [expected(4)] * 2)


def test_a_cache_of_the_callers_is_still_filled():
    f, cache = torch2jax(attend), cache_class()()
    close(f(f(X, cache)[0], cache)[0], expected(2))
    step = jax.jit(lambda x: f(x, cache)[0])
    with pytest.warns(StateWarning, match=r"changes its argument args\[1\]|from call to call"):
        close(step(step(np.asarray(expected(2)))), expected(4))
    assert cache.length == 4


def test_a_cache_whose_update_is_dropped():
    f, cls = torch2jax(attend), cache_class()

    def prefill_dropped(x):
        f(x, cache := cls())
        return f(x, cache)[0]

    def not_carried(x):
        cache = cls()
        return jax.lax.fori_loop(0, 3, lambda _, x: f(x, cache)[0], x)

    with pytest.warns(StateWarning, match=r"args\[1\]"):
        jax.jit(prefill_dropped)(X)
    f = torch2jax(attend)
    with pytest.warns(StateWarning, match=r"args\[1\].*is not used"):
        jax.jit(not_carried)(X)


def test_an_outdated_cache_that_is_passed_again():
    f = torch2jax(attend)
    x, cache = f(X, cache_class()())
    x, newer = f(x, cache)
    close(f(x, newer)[0], expected(3))
    with pytest.warns(StateWarning, match=r"updates args\[1\], and an earlier call"):
        f(x, cache)


def test_a_cache_that_grows():
    class Growing:
        values = None

    def fn(x, cache):
        cache.values = x[None] if cache.values is None else torch.cat([cache.values, x[None]])
        return cache.values * 2

    f, cache = torch2jax(fn), Growing()
    for length in range(1, 6):
        close(f(X, cache), np.tile(2 * X, (length, 1)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, torch.bfloat16])
@pytest.mark.parametrize("run", [lambda f: f, jax.jit])
def test_autocast(dtype, run, platform):
    net, x = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2)), normal(3, 4)
    apply, params, state = wrap_module(net, autocast=dtype)
    assert apply(params, state, x)[0].dtype == jnp.bfloat16
    loss = lambda params: apply(params, state, x)[0].astype("float32").sum()
    with warnings.catch_warnings(action="error"):
        value, grads = run(jax.value_and_grad(loss))(params)
    device = "cuda" if platform == "gpu" else "cpu"
    with torch.autocast(device, torch.bfloat16):
        reference = net.to(device)(tensor(x).to(device)).float().sum()
    reference.backward()
    close([value, grads], [reference, {k: p.grad for k, p in net.named_parameters()}], tol=1e-6)
    with pytest.raises(ValueError, match="autocast must be bfloat16 or float16"):
        torch2jax(net, autocast=True)
