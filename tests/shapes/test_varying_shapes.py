"""Outside `jit`, the shape of a result may depend on the data."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import XLA_ERRORS, close, tensor
from torch import nn

from torch2jax import torch2jax, wrap_module
from torch2jax._api import wrapped

ROWS = jnp.array([[1.0, -2, -3], [1, 2, -3], [-1, -2, -3], [1, 2, 3], [4, 5, -6]])


def positive(x):
    return {"values": x[x > 0] ** 3, "where": (x > 0).nonzero(), "whole": x}


@pytest.mark.filterwarnings("ignore::torch2jax.errors.PerformanceWarning")
@pytest.mark.parametrize("options", [{}, {"fuse": True}, {"on_error": "nan"}], ids=str)
@pytest.mark.parametrize("first", [0, 2], ids=["some", "none"])
def test_values_and_derivatives(first, options):
    f = torch2jax(positive, **options)
    loss, expected = lambda x: f(x)["values"].sum(), lambda x: (jnp.maximum(x, 0) ** 3).sum()
    for x in jnp.roll(ROWS, -first, 0):
        close(f(x), positive(tensor(x)))
        assert f(x)["where"].dtype == jnp.int32 and f(x)["where"].devices() == x.devices()
        close(jax.value_and_grad(loss)(x), jax.value_and_grad(expected)(x))
    close(jax.jvp(jax.grad(loss), [x], [x]), jax.jvp(jax.grad(expected), [x], [x]))
    jax.effects_barrier()


def test_results_are_on_the_arguments_device(devices):
    f, device = torch2jax(lambda x: x[x > 0]), devices(2)[1]
    for x in jax.device_put(list(ROWS[:2]), device):
        assert f(x).devices() == {device}


def test_a_shape_that_depends_on_the_key():
    f = torch2jax(lambda x: x[torch.rand(len(x)) > 0.5])
    x, sizes = jnp.arange(16.0), set()
    for key in jax.random.split(jax.random.key(0), 3):
        kept = f(x, rng=key)
        sizes.add(len(kept))
        close(jax.grad(lambda x: f(x, rng=key).sum())(x), jnp.isin(x, kept).astype(float))  # noqa: B023
    assert len(sizes) > 1


@pytest.mark.filterwarnings("ignore::torch2jax.errors.StateWarning")
def test_state_advances_once_for_each_call():
    steps, log = torch.zeros(()), []

    @torch2jax
    def f(x):
        log.append(len(log))
        return x[x > 0] * steps.add_(1).item()

    for step, x in enumerate(ROWS, 1):
        close(f(x), x[x > 0] * step)
    for step, x in enumerate(ROWS, 6):
        close(jax.grad(lambda x: f(x).sum())(x), (x > 0) * float(step))
    assert steps == 10 and log == list(range(10))


def test_a_side_effect_happens_once(capsys):
    f = torch2jax(lambda x: print("ran") or x[x > 0], has_side_effect=True)
    f(ROWS[0])
    capsys.readouterr()
    close(f(ROWS[1]), ROWS[1, :2])
    jax.effects_barrier()
    assert capsys.readouterr().out == "ran\n"
    with pytest.raises(ValueError, match="has shape") as caught:
        jax.grad(lambda x: f(x).sum())(ROWS[1])
    assert "repeat its side effects" in "".join(caught.value.__notes__)
    assert capsys.readouterr().out == "ran\n"


def test_a_module_returns_its_state():
    class Detector(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x[:, None])[x > 0]

    net = Detector(1)
    apply, params, state = wrap_module(net)
    for x in ROWS:
        grads = jax.grad(lambda p: apply(p, state, x)[0].sum())(params)  # noqa: B023
        close(grads["bias"], (x > 0).sum()[None])
        out, state = apply(params, state, x)
        close(out, net(tensor(x)))
    close(state, dict(net.named_buffers()))


@pytest.mark.filterwarnings("ignore::torch2jax.errors.PerformanceWarning")
def test_where_a_shape_must_be_fixed():
    f = torch2jax(lambda x: x[x > 0], ROWS[0])
    for transformed in (lambda: jax.jit(f)(ROWS[1]), lambda: jax.vmap(f)(ROWS[:2])):
        with pytest.raises(XLA_ERRORS, match="fixed capacity"):
            transformed().block_until_ready()
    with pytest.raises(ValueError, match="output_shapes says"):
        torch2jax(lambda x: x[x > 0], output_shapes=torch.Size([1]))(ROWS[1])


@pytest.mark.host
@pytest.mark.parametrize("fuse", [False, True])
def test_old_sizes_are_let_go(fuse, monkeypatch):
    monkeypatch.setattr(wrapped, "_MAX_SPECIALISATIONS", 2)
    f, signatures = torch2jax(lambda x: x.sin().sum(), fuse=fuse), []
    for size in range(1, 6):
        jax.grad(f)(np.ones(size, np.float32))
        signatures.append(weakref.ref([*f._specialisations.values()][-1].signature))
    gc.collect()
    gc.collect()  # The first one retires the runners, and the second frees what they held.
    assert [signature() is None for signature in signatures] == [True] * 3 + [False] * 2
