"""`rng=`."""

import contextlib
import cProfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from support import XLA_ERRORS, close, normal, run_python

from torch2jax import torch2jax
from torch2jax.errors import RandomnessWarning

KEY, ONES = jax.random.key(7), np.ones(200, np.float32)
own_generator = torch.Generator()
DROPOUTS = {
    "plain": lambda x: F.dropout(x, 0.5),
    "factory": lambda x: x * (torch.rand(x.shape) > 0.5) * 2,
    "like": lambda x: x * torch.randint_like(x, 2) * 2,
    "data-dependent": lambda x: F.dropout(x, 0.5) if x.sum() > 0 else x,
    "own generator": lambda x: (
        x * (torch.rand(200, generator=own_generator, device="cpu") > 0.5).to(x) * 2
    ),
    "torch checkpoint": lambda x: torch.utils.checkpoint.checkpoint(
        F.dropout, x, use_reentrant=False
    ),
}


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("name", DROPOUTS)
def test_one_mask_throughout(name, declared):
    wrapped = torch2jax(DROPOUTS[name], output_shapes=(lambda x: x) if declared else None)
    f, state = (lambda x: wrapped(x, rng=KEY)), torch.get_rng_state()
    mask, pullback = jax.vjp(f, ONES)
    assert set(mask.tolist()) == {0, 2} and 60 < (mask == 0).sum() < 140
    results = [
        f(ONES),
        jax.jit(f)(ONES),
        *pullback(ONES),
        *pullback(ONES),
        jax.grad(lambda x: jax.checkpoint(f)(x).sum())(ONES),
        jax.jvp(f, (ONES,), (ONES,))[1],
        jax.vmap(f)(np.stack([ONES, ONES]))[1],
    ]
    close(results, [mask] * len(results), tol=0)
    assert not np.array_equal(wrapped(ONES, rng=jax.random.key(8)), mask)
    assert torch.equal(torch.get_rng_state(), state)


def test_each_key_under_vmap_draws_as_it_would_alone():
    f, keys = torch2jax(lambda x: x + torch.randn_like(x), batch_axes=0), jax.random.split(KEY, 4)
    together = jax.vmap(lambda key: f(ONES, rng=key))(keys)
    close(together, jnp.stack([f(ONES, rng=key) for key in keys]), tol=0)
    assert len(np.unique(together[:, 0])) == 4


def test_draws_have_the_right_distribution():
    draws = torch2jax(lambda: torch.randn(100_000))(rng=KEY)
    close([draws.mean(), draws.std()], [0.0, 1.0], tol=0.02)


def test_raw_keys_are_keys():
    f = torch2jax(lambda: torch.rand(3))
    close(f(rng=jax.random.PRNGKey(7)), f(rng=KEY), tol=0)
    with pytest.raises(ValueError, match="one key"):
        f(rng=jax.random.split(KEY))


def test_other_threads_neither_disturb_nor_are_disturbed():
    f = jax.jit(lambda key: torch2jax(lambda: sum(torch.rand(50) for _ in range(20)))(rng=key))
    expected, done, theirs = f(KEY), threading.Event(), []

    def draw():
        while not done.is_set():
            theirs.append(torch.rand(()).item())

    torch.manual_seed(3)
    with ThreadPoolExecutor(5) as pool:
        pool.submit(draw)
        results = list(pool.map(lambda _: jax.block_until_ready(f(KEY)), range(20)))
        done.set()
    close(results, [expected] * 20, tol=0)
    torch.manual_seed(3)
    assert theirs == [torch.rand(()).item() for _ in theirs]


@pytest.mark.parametrize("declared", [False, True])
def test_without_a_key(declared):
    f = torch2jax(lambda x: F.dropout(x), output_shapes=(lambda x: x) if declared else None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        first, second = jax.block_until_ready([f(ONES), f(ONES)])
    assert ["rng=" in str(w.message) for w in caught] == [True]
    assert not np.array_equal(first, second)
    with pytest.raises(XLA_ERRORS, match="rng="):
        jax.block_until_ready(jax.grad(lambda x: f(x).sum())(ONES))


def test_a_draw_that_tracing_missed_cannot_be_differentiated():
    f = torch2jax(lambda x: F.dropout(x) if x[0] < 0 else x)
    with pytest.raises(XLA_ERRORS, match="rng="):
        jax.block_until_ready(jax.jit(jax.grad(lambda x: f(x).sum()))(-ONES))


def test_what_is_not_random():
    def seeded(x):
        torch.manual_seed(5)
        return x * torch.rand(x.shape)

    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    local = lambda x: (
        x * torch.rand(8, generator=torch.Generator().manual_seed(0), device="cpu").to(x)
    )
    x = normal(2, 3, 8)
    for fn in (layer, torch.nn.RReLU().eval(), lambda x: F.dropout(x, 0.0), local, seeded):
        with warnings.catch_warnings(action="error"):
            value, pullback = jax.vjp(torch2jax(fn), x)
            close(pullback(x), pullback(x), tol=0)
            close(value, torch2jax(fn)(x))


def test_a_random_backward_is_seeded():
    class Noisy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: torch.rand_like(g))

    f = lambda key: jax.vjp(lambda x: torch2jax(Noisy.apply)(x, rng=key), ONES)[1]
    pullback = f(KEY)
    close(pullback(ONES), pullback(ONES), tol=0)
    assert not np.array_equal(pullback(ONES), f(jax.random.key(1))(ONES))


def test_a_function_with_its_own_rng_argument():
    close(torch2jax(lambda x, rng: x * rng)(ONES, rng=3), 3 * ONES)
    close(torch2jax(lambda x: x)(ONES, rng=None), ONES)


def forked(x):
    with torch.random.fork_rng():
        first = torch.rand_like(x)
    return first, torch.rand_like(x)


def rewound(x, generator):
    state, first = generator.get_state(), torch.rand(x.shape, generator=generator, device="cpu")
    return first, torch.rand(x.shape, generator=generator.set_state(state), device="cpu")


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("generator", [None, torch.default_generator, torch.Generator()])
def test_a_function_can_repeat_its_own_draws(generator, declared):
    fn = forked if generator is None else lambda x: rewound(x, generator)
    f = torch2jax(fn, output_shapes=(lambda x: (x, x)) if declared else None)
    results = [f(jnp.ones(4), rng=jax.random.key(seed)) for seed in (0, 0, 1)]
    close(results[0], (results[1][1], results[1][0]), tol=0)
    close(results[2][0], results[2][1], tol=0)
    assert (results[0][0] != results[2][0]).all()


@pytest.mark.host
def test_a_backward_pass_can_repeat_the_forward_passs_draws():
    class Reversible(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.state = torch.get_rng_state()
            return torch.dropout(x, 0.5, True)

        @staticmethod
        def backward(ctx, gradient):
            with torch.random.fork_rng():
                torch.set_rng_state(ctx.state)
                return torch.dropout(gradient, 0.5, True)

    f, ones = torch2jax(Reversible.apply), jnp.ones(32)
    y, pullback = jax.vjp(lambda x: f(x, rng=jax.random.key(0)), ones)
    close(pullback(ones)[0], y, tol=0)


@pytest.mark.filterwarnings("error::torch2jax.errors.RandomnessWarning")
@pytest.mark.parametrize("has_key", [False, True])
def test_a_function_can_seed_a_generator_that_it_closes_over(has_key):
    generator = torch.Generator()
    fn = lambda x: x + torch.rand(4, generator=generator.manual_seed(1), device="cpu").to(x)
    actual = torch2jax(fn)(jnp.zeros(4), rng=jax.random.key(0) if has_key else None)
    close(actual, fn(torch.zeros(4)), tol=0)


def test_a_profiler_keeps_running_after_a_trial():
    def afterwards():
        pass

    with cProfile.Profile() as profile:
        torch2jax(forked)(jnp.ones(2), rng=jax.random.key(0))
        afterwards()
    assert any(entry.code is afterwards.__code__ for entry in profile.getstats())


def checkpointed_dropout(x):
    return torch.utils.checkpoint.checkpoint(torch.nn.Dropout(0.5), x, use_reentrant=False)


RARE_CHECKPOINTS = {
    "if it requires a gradient": lambda x: x.requires_grad,
    "if it has a history": lambda x: x.grad_fn is not None,
    "for some keys": lambda x: torch.rand(()) < 0.3,
    "for some data": lambda x: x[0] > 4,
}


@pytest.mark.parametrize("name", RARE_CHECKPOINTS)
@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.filterwarnings("ignore::torch2jax.errors.PerformanceWarning")
def test_a_checkpoint_on_a_path_that_the_trial_missed_repeats_its_draws(name, is_mapped):
    def fn(x):
        y = checkpointed_dropout(x) if RARE_CHECKPOINTS[name](x) else x
        return torch.nn.functional.dropout(y).sum()

    f, keys = torch2jax(fn), jax.random.split(jax.random.key(0), 8)
    rows = jnp.arange(8.0)[:, None] * jnp.ones(64)
    step = jax.jit(jax.value_and_grad(lambda x, key: f(x, rng=key)))
    over_rows = jax.vmap(step) if is_mapped else lambda *xs: jax.lax.map(lambda x: step(*x), xs)
    values, gradients = over_rows(rows, keys)
    close(values, (gradients * rows).sum(1))  # `fn` is linear.


@pytest.mark.host
@pytest.mark.slow
def test_a_seed_on_a_path_that_the_trial_missed_is_followed():
    script = """
import jax, numpy as np, torch
from torch2jax import torch2jax

def fn(x):
    if x[0] > 50:
        torch.manual_seed(3)
    return torch.rand(2) + 0 * x

f, x = torch2jax(fn), np.ones(2, np.float32)
f(x, rng=jax.random.key(0))
assert (f(100 * x, rng=jax.random.key(0)) == fn(torch.tensor(100 * x)).numpy()).all()
"""
    done = run_python(script, env={"JAX_PLATFORMS": "cpu"})  # A worker of pytest's has threads.
    assert done.returncode == 0, done.stderr


def test_such_a_checkpoint_stops_a_gradient_once_if_the_call_cannot_be_repeated():
    f = torch2jax(lambda x: checkpointed_dropout(x) if x[0] > 4 else x, has_side_effect=True)
    ones, key = jnp.ones(64), jax.random.key(0)
    f(ones, rng=key)
    assert set(f(5 * ones, rng=key).tolist()) == {0, 10}  # Without a backward pass, all is well.
    with pytest.raises(XLA_ERRORS, match="checkpoint, on a path"):
        jax.vjp(lambda x: f(x, rng=key), 5 * ones)
    with contextlib.suppress(*XLA_ERRORS):
        jax.effects_barrier()
    y, pullback = jax.vjp(lambda x: f(x, rng=key), 5 * ones)
    close(pullback(5 * ones)[0], y)


def test_a_function_cannot_catch_the_stop_at_such_a_checkpoint():
    def fn(x):
        try:
            return checkpointed_dropout(x) if x[0] > 4 else x
        except ValueError:
            return x * 7

    f = torch2jax(fn)
    f(ONES, rng=KEY)
    assert set(f(5 * ONES, rng=KEY).tolist()) == {0, 10}


@pytest.mark.host
def test_such_a_checkpoint_warns_if_it_changes_a_keys_numbers():
    def fn(x):
        y = x * torch.rand(x.shape, generator=own_generator)
        return checkpointed_dropout(y) if x[0] > 4 else y

    f = torch2jax(fn)
    f(ONES, rng=KEY)
    with pytest.warns(RandomnessWarning, match="other numbers than it gave before"):
        f(5 * ONES, rng=KEY)
