"""What the trial run guesses, what it must undo, and what may change before the real run."""

import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import XLA_ERRORS, close, normal, tensor
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from torch2jax import torch2jax

X = np.arange(1.0, 7.0, dtype=np.float32)


@pytest.mark.parametrize(
    ("fn", "argument"),
    [
        (lambda x: x[x > 3], X),
        (lambda k: torch.arange(6.0).topk(k).values, 2),
        (lambda labels: labels.unique(), np.array([0, 1, 2, 2], np.int32)),
        (nn.functional.one_hot, np.array([0, 1, 2, 2], np.int32)),
    ],
)
def test_a_shape_is_not_taken_from_made_up_values(fn, argument):
    f = torch2jax(fn)
    with pytest.raises(ValueError, match=r"shape of result depends on the data.*static_argnums"):
        jax.jit(lambda a: f(a).size)(argument)
    expected = fn(torch.tensor(argument).to(torch.float32 if argument is X else torch.int64))
    close(f(jnp.asarray(argument)), expected)


@pytest.mark.parametrize("shapes", [None, torch.Size([0])])
def test_a_result_that_was_empty_when_traced_is_still_checked(shapes):
    f = torch2jax(lambda x: x[x > 1000], output_shapes=shapes)
    total = jax.jit(jax.value_and_grad(lambda x: f(x).sum() + x.sum()))
    assert total(X)[0] == X.sum() and f(X).shape == (0,)
    for g in (jax.jit(f) if shapes is None else f, jax.jit(lambda x: f(x).sum()), total):
        with pytest.raises(XLA_ERRORS, match=r"has shape \(5,\)"):
            jax.block_until_ready(g(1000 * X))
    # JAX raises a failed effect again at each barrier, until a later one succeeds.
    assert total(X)[0] == X.sum()
    jax.effects_barrier()


def test_a_fixed_count_comes_from_the_examples():
    f = torch2jax(lambda x: x[x > 3], torch.tensor(X))
    close(jax.jit(f)(X[::-1].copy()), np.array([6.0, 5, 4]))


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, lambda f: jax.jit(jax.grad(f))])
def test_a_loop_variable_that_would_be_read_too_late(transform):
    def late(x):
        for scale in (2.0, 3.0, 5.0):
            x = torch2jax(lambda t: t * scale)(x)  # noqa: B023
        return x

    def bound(x):
        for scale in (2.0, 3.0, 5.0):
            x = torch2jax(lambda t, scale=scale: t * scale)(x)
        return x

    assert late(jnp.float32(1)) == transform(bound)(1.0) == 30
    with pytest.raises(ValueError, match=r"reads 'scale', which changed.*scale=scale"):
        transform(late)(1.0)


def test_an_attribute_or_a_mode_that_changes_within_one_trace():
    settings, net = types.SimpleNamespace(scale=1.0), nn.BatchNorm1d(6).eval()
    f = torch2jax(lambda x, settings: net(x) * settings.scale)

    def around(change):
        return jax.jit(lambda x: (f(x, settings), change(), f(x, settings))[::2])

    with pytest.raises(ValueError, match="reads 'scale'"):
        around(lambda: setattr(settings, "scale", 2.0))(normal(2, 6))
    with pytest.raises(ValueError, match=r"reads 'training'.*wrap_module"):
        around(net.train)(normal(2, 6))


@pytest.mark.parametrize("inner", [lambda f: f, lambda f: jax.checkpoint(lambda x: f(x))])
def test_a_change_that_is_undone_or_made_between_inner_traces(inner):
    net = nn.Identity()
    net.scale = 1.0
    f = torch2jax(lambda x: x * net.scale)

    @jax.jit
    def scaled(x):
        for net.scale in (2.0, 3.0, 2.0):
            x = inner(f)(x)
        return x

    for _ in range(2):
        with pytest.raises(ValueError, match="reads 'scale'"):
            scaled(X)


def test_a_change_after_the_trace_has_ended_is_allowed():
    scale = 1.0
    f = torch2jax(lambda x: x * scale)
    jax.eval_shape(f, X)
    scale = 2.0
    close(jax.jit(f)(X), 2 * X)


def test_changes_between_runs_and_the_functions_own_counter_are_allowed():
    scale, calls = 1.0, 0

    @torch2jax
    def f(x):
        nonlocal calls
        calls += 1
        return (x * scale).sum()

    jitted = jax.jit(f)
    for scale in (2.0, 3.0):
        assert jitted(X) == f(X) == jax.jit(lambda x: f(x))(X) == scale * X.sum()
        close(jax.grad(f)(X), np.full(6, scale))


def test_a_function_may_set_its_modules_mode_itself():
    net = nn.Dropout()
    close(jax.grad(torch2jax(lambda x: net.eval()(x).sum()))(X), np.ones(6))


def test_an_eager_call_has_run_before_the_weights_change():
    weight, slow = torch.zeros(()), jnp.ones((512, 512))
    f, results = torch2jax(lambda x: x * weight), []
    for value in range(6):
        weight.fill_(value)
        results.append(f(slow @ slow / 512))
    assert [float(r[0, 0]) for r in results] == list(range(6))


@pytest.mark.parametrize("kind", ["Adam", "SGD"])
def test_the_trial_run_leaves_an_optimizer_as_it_was(kind):
    def trainer():
        torch.manual_seed(0)
        net = nn.Linear(3, 1)
        extra = {"momentum": 0.9} if kind == "SGD" else {}
        optimizer = getattr(torch.optim, kind)(net.parameters(), 0.1, **extra)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def step(x):
            optimizer.zero_grad()
            loss = net(x).square().mean()
            loss.backward()
            optimizer.step()
            schedule.step()
            return loss.detach()

        return step

    f, reference = torch2jax(trainer(), has_side_effect=True), trainer()
    for rows in (2, 2, 3, 3):
        close(f(normal(rows, 3)), reference(tensor(normal(rows, 3))))


def test_initialisation_from_the_first_batch_uses_real_data():
    class Centre:
        def __init__(self):
            self.mean, self.ready = torch.zeros(()), False

        def __call__(self, x):
            if not self.ready:
                self.mean.copy_(x.mean())
                self.ready = True
            return x - self.mean

    f = torch2jax(Centre())
    close([f(X), f(2 * X)], [X - 3.5, 2 * X - 3.5])


def test_a_hook_that_is_installed_on_first_use():
    net, installed = nn.Identity(), []

    def fn(x):
        if not installed:
            installed.append(net.register_forward_hook(lambda module, args, out: 2 * out))
        return net(x)

    f = torch2jax(fn)
    close([f(X), f(X)], [2 * X] * 2)


def test_caches_on_a_class_and_in_another_file(tmp_path, monkeypatch):
    class Masked(nn.Module):
        mask = None

        def forward(self, x):
            if Masked.mask is None:
                Masked.mask = x > 3
            return x * Masked.mask

    (tmp_path / "caching.py").write_text(
        "seen = {}\ndef first(x): return seen.setdefault(0, x + 1)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    caching = __import__("caching")
    del sys.modules["caching"]
    close(torch2jax(Masked())(X), X * (X > 3))
    close(torch2jax(lambda x: caching.first(x) + x)(X), 2 * X + 1)


def test_a_function_that_repeats_the_callers_seed():
    def fn(x):
        torch.manual_seed(0)
        return x + torch.randn(6, device="cpu").to(x)

    expected = fn(torch.tensor(X))
    state = torch.manual_seed(0).get_state()
    close(torch2jax(fn)(X, rng=jax.random.key(1)), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_returning_an_object_does_not_change_how_others_of_its_class_are_passed():
    class Cache:
        def __init__(self, *items):
            self.items = list(items)

    def fill(x, cache):
        cache.items.append(x + 1)
        return x

    close(jax.jit(torch2jax(lambda x: Cache(x * 2)))(X).items, [X * 2])
    torch2jax(fill)(X, cache := Cache())
    close(cache.items, [X + 1])


@pytest.mark.skipif(
    not hasattr(TorchDispatchMode, "supports_higher_order_operators"),
    reason="this torch cannot run torch.cond under a dispatch mode",
)
def test_torch_cond():
    f = torch2jax(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    close([jax.jit(f)(X), jax.jit(f)(-X)], [np.sin(X), np.cos(X)])
