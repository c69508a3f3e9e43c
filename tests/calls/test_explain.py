"""`explain` reports how each call really ran, and each costly finding has a remedy."""

import re

import jax
import jax.numpy as jnp
import pytest
import torch
from support import close, normal, tensor
from torch import nn

from torch2jax import explain, torch2jax, wrap_module

pytestmark = pytest.mark.filterwarnings("ignore")


def finding(report, topic, pattern):
    """The one finding on that topic that matches."""
    (found,) = (
        f
        for c in report.calls
        for f in c.findings
        if f.topic == topic and re.search(pattern, f.text)
    )
    return found


def test_a_compiled_loop_of_small_calls():
    f = torch2jax(torch.sin)
    loop = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda _, x: f(x), x))
    expected = loop(x := normal(3)).block_until_ready()
    report = explain(lambda x, scale: scale * loop(x), x, scale=2)
    close(report.result, 2 * expected)
    assert "fuse=True" in finding(report, "runs", "sin is called 50 times").remedy
    assert not finding(report, "copies", "No input").remedy
    assert not finding(report, "lock", "None").remedy
    assert not finding(report, "state", "changes nothing").remedy
    assert str(report).startswith("sin(float32[3])\n  runs ")


def test_fused_calls_show_although_they_run_no_python():
    whole = torch2jax(lambda x: x.sin().sum(), fuse=True)
    branching = torch2jax(lambda x: x if x.sum() > 0 else -x, fuse=True)
    step = jax.jit(jax.grad(lambda x: whole(branching(x))))
    step(normal(3))
    report = explain(lambda: step(normal(3)))
    assert not finding(report, "runs", "^vjp lambda is fused, with no operator").remedy
    assert finding(report, "runs", r"^lambda is not fused.*test_explain\.py").remedy


def test_operators_that_stay_in_torch():
    @torch.library.custom_op("explained::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    double.register_fake(torch.empty_like)
    report = explain(torch2jax(lambda x: double(x.sin()), fuse=True), normal(3))
    assert finding(report, "runs", "stay in torch, in 1 call: explained::double").remedy


def test_vmap():
    xs, branching = normal(4, 2, 3), lambda x: x * (x.sum().item() != 0)
    run = lambda fn, **options: explain(jax.vmap(torch2jax(fn, **options)), xs)
    assert not finding(run(torch.sin), "vmap", "vectorised").remedy
    assert "batch_axes" in finding(run(branching), "vmap", "looped over, because.*item").remedy
    assert not finding(run(branching, batch_axes=0), "vmap", "folded").remedy


def test_copies():
    f = torch2jax(lambda a, b, index: (a.add_(1), b.mul_(2)[index]))
    report = explain(f, normal(3), normal(1024), jnp.array([1]))
    assert not finding(report, "copies", r"args\[0\] .*in place").remedy
    assert finding(report, "copies", r"args\[1\] \(4.0 KiB\).*writes").remedy
    assert finding(report, "copies", r"args\[2\] .*cast").remedy


def test_the_lock_and_the_state():
    norm = nn.BatchNorm1d(3)
    report = explain(torch2jax(lambda x: norm(x) + torch.rand(3)), normal(4, 3))
    assert "wrap_module" in finding(report, "lock", "changes what it closes over").remedy
    assert finding(report, "state", r"carries norm\.num_batches_tracked").remedy
    assert finding(report, "state", r"sets .*norm\.running_mean")
    assert finding(report, "state", "global generator").remedy == "Pass rng=."
    assert norm.num_batches_tracked == 1


def test_graphs_and_recomputations(monkeypatch):
    apply, params, state = wrap_module(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    step = jax.jit(jax.grad(lambda p, x: apply(p, state, x)[0].sum()))
    report = explain(step, params, x := normal(16_384, 4))
    kept = finding(report, "backward", "kept")
    assert 256 <= float(kept.text.split(" KiB")[0]) < 300 and "checkpoint" in kept.remedy
    assert "ran again" not in str(report) and "2 weights, float32[16384, 4]" in str(report)
    monkeypatch.setenv("TORCH2JAX_TAPE_BYTES", "1000")
    again = finding(explain(step, params, x), "backward", "ran again 1 time, because.*budget")
    assert "TORCH2JAX_TAPE_BYTES" in again.remedy


def test_replicas(platform):
    net, x = nn.Linear(3, 2), normal(3)
    report = explain(torch2jax(net), x)
    close(report.result, net(tensor(x)))
    if platform == "gpu":
        assert finding(
            report, "replicas", r"2 closed-over tensors \(32 B\) on cpu, copied to"
        ).remedy
    else:
        assert "replicas" not in str(report)


def test_no_calls_and_bad_input():
    assert str(explain(jnp.sin, 1.0)) == "It made no torch calls."
    with pytest.raises(TypeError, match="fn must be a function"):
        explain(jnp.ones(2))
    with pytest.raises(TypeError, match="cannot be inside jit"):
        jax.jit(lambda x: explain(jnp.sin, x))(1.0)


def test_a_wrapped_module_is_not_told_to_use_wrap_module():
    total = torch.zeros(())

    class Counting(torch.nn.Module):
        def forward(self, x):
            return x + total.add_(1)

    apply, params, state = wrap_module(Counting(), has_side_effect=True)
    for _ in range(3):
        report = explain(apply, params, state, normal(3))
    assert "buffer of the module" in finding(report, "lock", "take turns").remedy
    assert "wrap_module" not in repr(report)
