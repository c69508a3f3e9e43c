"""Graphs that wait for their backward pass: the budget, eviction, and freeing the unclaimed."""

import gc
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import XLA_ERRORS, close, normal, tensor

from torch2jax import torch2jax
from torch2jax._execute import borrowed, log
from torch2jax._execute.autograd import memory, tapes
from torch2jax.errors import PerformanceWarning

MB = 1 << 20
pytestmark = pytest.mark.filterwarnings("error::torch2jax.errors.PerformanceWarning")


@pytest.fixture(autouse=True)
def empty_shelves(monkeypatch):
    monkeypatch.setattr(tapes, "_shelves", {})


@pytest.fixture
def small_device(monkeypatch):
    """Its default budget is 4 MB."""
    monkeypatch.setattr(memory, "capacity", lambda device: 16 * MB)


def holding(megabytes, **options):
    """The identity, with a graph of about that size, and a list with an entry for each call."""
    calls = []

    def fn(x):
        calls.append(None)
        return (x[:, None] * x.new_ones(int(megabytes * MB) // 4))[:, 0]

    return torch2jax(fn, output_shapes=lambda x: x, **options), calls


X = np.arange(4, dtype=np.float32)


def chain(*functions):
    def loss(x):
        for f in functions:
            x = f(x)
        return (x**2).sum()

    return jax.jit(jax.grad(loss))


@pytest.mark.parametrize("backbone_size", [3.9, 10])
def test_a_head_does_not_evict_its_backbone(backbone_size, small_device):
    (backbone, first), (head, second) = holding(backbone_size), holding(0.5)
    step = chain(backbone, head, head)
    close([step(X), step(X)], [2 * X] * 2)
    assert (len(first), len(second), tapes.held_bytes()) == (2, 4, 0)


def test_under_a_strict_budget_the_small_graph_goes(monkeypatch):
    monkeypatch.setenv("TORCH2JAX_TAPE_BYTES", str(int(4.2 * MB)))
    (backbone, first), (head, second) = holding(4), holding(0.5)
    with pytest.warns(PerformanceWarning, match="budget.*TORCH2JAX_TAPE_BYTES"):
        close(chain(backbone, head)(X), 2 * X)
    assert (len(first), len(second)) == (1, 2)


def test_a_large_graph_that_is_never_claimed_goes_in_the_end(monkeypatch):
    monkeypatch.setenv("TORCH2JAX_TAPE_BYTES", str(int(4.2 * MB)))
    (large, _), (small, _) = holding(4), holding(1)
    pullbacks = [jax.block_until_ready(jax.vjp(f, X)) for f in (large, *[small] * 4)]
    assert len(pullbacks) == 5 and MB < tapes.held_bytes() < 2 * MB


def test_eviction_warns_once_and_is_counted(small_device):
    f, calls = holding(1.5)
    step = chain(*[f] * 5)
    with warnings.catch_warnings(record=True, action="always") as caught, log.logging() as made:
        close([step(X), step(X)], [2 * X] * 2)
    assert [w.category for w in caught] == [PerformanceWarning]
    assert len(calls) == 2 * (5 + 2)
    assert sum(1.5 * MB < call.bytes_kept < 1.6 * MB for call in made) == 10
    assert [call.recomputation for call in made].count(log.Recomputation.EVICTED) == 4


def test_a_budget_of_zero_and_a_second_pullback_are_quiet(monkeypatch):
    f, calls = holding(1)
    _, pullback = jax.vjp(f, X)
    close([pullback(X), pullback(X)], [X, X])
    monkeypatch.setenv("TORCH2JAX_TAPE_BYTES", "0")
    close(jax.vjp(f, X)[1](X), X)
    assert len(calls) == 4


@pytest.mark.host
def test_the_hosts_memory_is_the_least_of_the_limits(tmp_path, monkeypatch):
    files = {
        "own": "4:cpu,memory:/old\n0::/job/step\n",
        "job/step/memory.max": "max\n",
        "job/memory.max": "5000\n",
        "memory/old/memory.limit_in_bytes": "7000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    host = lambda: memory.capacity.__wrapped__(torch.device("cpu"))
    assert host() == 5000
    (tmp_path / "job/memory.max").unlink()
    assert host() == 7000
    (tmp_path / "own").unlink()
    assert host() > 256 * MB


def short_of_memory(**options):
    """A function that runs out of memory while any graph is waiting."""

    def fn(x):
        if tapes.held_bytes():
            raise torch.OutOfMemoryError("no room")
        return x * 2

    return torch2jax(fn, output_shapes=lambda x: x, **options)


def test_out_of_memory_drops_graphs_and_tries_again():
    f, calls = holding(1)
    _, pullback = jax.block_until_ready(jax.vjp(f, X))
    with pytest.warns(PerformanceWarning, match="ran out of memory.*called it again"):
        close(short_of_memory()(X), 2 * X)
    close(pullback(X), X)
    assert len(calls) == 2


@pytest.mark.parametrize("pack", [lambda y: y, lambda y: [y, y]], ids=["a tensor", "a list"])
def test_out_of_memory_is_cured_in_a_later_call_too(pack):
    """By then the handler calls the function, or its one step, without the runner."""

    def fn(x):
        if tapes.held_bytes():
            raise torch.OutOfMemoryError("no room")
        return pack(x * 2)

    f = jax.jit(torch2jax(fn))
    close([f(X) for _ in range(3)], [pack(2 * X)] * 3)
    _, pullback = jax.block_until_ready(jax.vjp(holding(1)[0], X))
    with pytest.warns(PerformanceWarning, match="ran out of memory.*called it again"):
        close(f(X), pack(2 * X))
    close(pullback(X), X)


def test_out_of_memory_does_not_repeat_a_side_effect():
    f, _ = holding(1)
    _, pullback = jax.block_until_ready(jax.vjp(f, X))
    with pytest.raises((torch.OutOfMemoryError, *XLA_ERRORS), match="did not repeat"):
        jax.block_until_ready(short_of_memory(has_side_effect=True)(X))
    assert tapes.held_bytes() == 0
    close(pullback(X), X)


def test_graphs_that_nothing_can_claim_are_freed():
    (teacher, _), (student, calls) = holding(1), holding(1)
    _, pullback = jax.vjp(student, X)
    step = jax.grad(lambda x: (x * jax.lax.stop_gradient(teacher(x))).sum())
    for _ in range(30):
        close(step(X), X)
        assert tapes.held_bytes() < 10 * MB
    jax.block_until_ready(jax.jit(lambda x: jax.vjp(teacher, x))(X))
    gc.collect()
    assert MB < tapes.held_bytes() < 2 * MB
    close(pullback(X), X)
    assert len(calls) == 1 and tapes.held_bytes() == 0


def test_the_pullbacks_of_a_scan_and_a_vmap_keep_their_graphs():
    f, calls = holding(1)
    scanned = lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=3)[0]
    pullbacks = [jax.vjp(g, x)[1] for g, x in ((scanned, X), (jax.vmap(f), X[None]))]
    jax.block_until_ready(pullbacks)
    gc.collect()
    close([pullbacks[0](X), pullbacks[1](X[None])], [X, X[None]])
    assert len(calls) == 4


class Holder:
    def __init__(self, value):
        self.value = value


KEPT = {
    "a tensor": lambda t: t,
    "in containers": lambda t: {"all": [(t, t)]},
    "in an object": Holder,
    "in NumPy": lambda t: t.cpu().numpy().copy(),
}


def bytes_for(fn, x):
    result = jax.block_until_ready(jax.vjp(torch2jax(fn), x))
    held = tapes.held_bytes()
    jax.block_until_ready(result[1](result[0]))
    return held


@pytest.mark.parametrize("name", KEPT)
def test_the_budget_counts_what_a_function_keeps_on_ctx(name):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.kept = KEPT[name](x.cos())
            return x * 2

        @staticmethod
        def backward(ctx, g):
            return g * 2

    assert MB < bytes_for(Double.apply, jnp.ones(MB // 4)) < 1.1 * MB


@pytest.mark.host  # On a GPU, the replica of `weights` is counted.
def test_the_budget_counts_nodes_but_not_what_has_gone_or_was_there():
    def long(x):
        for _ in range(500):
            x = -x
        return x

    weights = torch.ones(MB // 4)
    assert bytes_for(long, normal(2)) > 500 * 400
    assert bytes_for(lambda x: [x.exp().exp(), x * weights][1], jnp.ones(MB // 4)) < MB / 10


def first_row_in_place(x, w):
    out = x.clone()
    out[0] *= w[0]  # torch hides what this saves inside another node.
    return out


SAVERS = {
    "views": lambda x, w: (x.T @ w[:, ::2]).tanh().sum() * x.exp(),
    "lists": lambda x, w: (x * w)[x.argsort(0)[:, 0]].sin(),
    "a write to a view": first_row_in_place,
    "a checkpoint": lambda x, w: torch.utils.checkpoint.checkpoint(
        torch.mul, x, w, use_reentrant=False
    ),
}


@pytest.mark.parametrize("name", SAVERS)
def test_later_graphs_hold_no_input_either(name, monkeypatch):
    """From the second call on, the graph is not searched, since it is like the first."""
    monkeypatch.setattr(borrowed, "reclaim", lambda *_: pytest.fail("An input was still held."))
    f, sizes = torch2jax(SAVERS[name]), []
    for seed in range(3):
        x, w = normal(2, 100, 100, seed=seed) / 9
        result, pullback = jax.block_until_ready(jax.vjp(f, x, w))
        sizes.append(tapes.held_bytes())
        inputs = tensor(x, grad=True), tensor(w, grad=True)
        expected = torch.autograd.grad(SAVERS[name](*inputs), inputs, tensor(result))
        # Sums of 10,000 terms cancel here, so the error goes with the largest value.
        scale = max(t.abs().max().item() for t in expected)
        close([g / scale for g in pullback(result)], [t / scale for t in expected], 1e-5)
    assert sizes == [sizes[0]] * 3
