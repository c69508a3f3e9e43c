"""Borrowed inputs, kept tensors and the lifetime of wrappers."""

import gc
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import XLA_ERRORS, close, normal

from torch2jax import torch2jax, wrap_module

X = np.array([-1.0, 2.0, -3.0], np.float32)


def test_inputs_are_not_copied():
    addresses, x = [], normal(1000)
    f = torch2jax(lambda x: addresses.append(x.data_ptr()) or x * 2)
    jax.block_until_ready([f(x), jax.jit(f)(x), jax.grad(lambda x: f(x).sum())(x)])
    assert addresses[-3:] == [x.unsafe_buffer_pointer()] * 3


WRITERS = {
    "relu": torch.nn.ReLU(inplace=True),
    "view": lambda x: (x[::2].zero_(), x)[1],
    "data": lambda x: (x.data.clamp_(min=0), x)[1],
    "numpy": lambda x: (x.detach().cpu().numpy().__setitem__([0, 2], 0), x.relu())[1],
    "out": lambda x: torch.clamp(x, min=0, out=x),
    "shape": lambda x: x.unsqueeze_(0).relu()[0],
}


@pytest.mark.parametrize("name", WRITERS)
def test_writes_do_not_reach_the_jax_array(name):
    x, f = jnp.array(X), torch2jax(WRITERS[name])
    close([f(x), f(x), jax.jit(f)(x), jax.vmap(f)(x[None])[0]], [X.clip(0)] * 4)
    close(x, X)


def test_gradient_through_a_write():
    x = jnp.array(X)
    close(jax.grad(lambda x: torch2jax(torch.nn.ReLU(inplace=True))(x).sum())(x), 1.0 * (X > 0))
    close(x, X)


def test_a_write_that_tracing_missed_is_an_error():
    f = torch2jax(lambda y, x: x.mul_(2) if x.sum() > 100 else x + y)
    jax.block_until_ready(f(X, jnp.array(X)))
    with pytest.raises(XLA_ERRORS, match=r"changed args\[1\] in place.*clone"):
        jax.block_until_ready(f(X, jnp.full(3, 99.0)))


def test_the_same_buffer_twice_and_donated():
    f = torch2jax(lambda a, b: (a.add_(1) * b, b))
    twice = jax.jit(lambda x: f(x, x), donate_argnums=0)
    close(twice(jnp.array(X)), ((X + 1) * X, X))
    g = torch2jax(lambda a, b: (a * b.sin()).sum())
    gradient = jax.jit(jax.grad(lambda x: g(x, x)), donate_argnums=0)
    close(gradient(jnp.array(X)), np.sin(X) + X * np.cos(X))


@pytest.mark.parametrize("size", [3, 20_000_000])
@pytest.mark.parametrize("when", ["always", "later", "declared"])
def test_kept_inputs_stay_valid(size, when):
    kept, keeping = [], when != "later"

    def fn(x):
        if keeping:
            kept.append(x[1:])
        return x + 1

    f = torch2jax(fn, output_shapes=(lambda x: x) if when == "declared" else None)
    loop = jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, v: f(v), x))
    if when == "later":
        loop(jnp.zeros(size)).block_until_ready()
        keeping = True
    loop(jnp.zeros(size)).block_until_ready().delete()
    jnp.full(size, -1.0).block_until_ready()
    assert [(t.min().item(), t.max().item()) for t in kept] == [(0, 0), (1, 1), (2, 2)]


def test_a_graph_that_holds_an_input_itself():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x.detach()
            return x * x

        @staticmethod
        def backward(ctx, g):
            return 2 * g * ctx.x

    f = torch2jax(Square.apply)
    loss = lambda g, x: jax.lax.scan(lambda c, _: (g(c + 0.1), None), x, length=3)[0].sum()
    close(jax.grad(lambda x: loss(f, x))(X / 3), jax.grad(lambda x: loss(jnp.square, x))(X / 3))


@pytest.mark.parametrize("use", ["eager", "jit", "grad", "unclaimed", "module"])
def test_dropped_wrappers_free_their_modules(use):
    def make():
        net, x = torch.nn.Linear(3, 3), jnp.array(X)
        net.marker = marker = torch.zeros(1)
        f = torch2jax(net)
        if use == "module":
            apply, params, state = wrap_module(net)
            f = lambda x: apply(params, state, x)[0]
        run = {
            "jit": jax.jit(f),
            "grad": jax.grad(lambda x: f(x).sum()),
            "unclaimed": lambda x: jax.vjp(f, x)[0],
        }
        jax.block_until_ready(run.get(use, f)(x))
        return weakref.ref(marker)

    references = [make() for _ in range(5)]
    for _ in range(3):
        gc.collect()
    assert [reference() for reference in references] == [None] * 5


def test_a_wrapper_may_be_dropped_while_its_call_is_queued():
    slow = jax.jit(lambda m: jax.lax.fori_loop(0, 40, lambda _, v: jnp.tanh(v @ v), m))
    m = normal(500, 500)
    expected = slow(m).block_until_ready() * 2
    f = torch2jax(lambda x: x * 2)
    f(m).block_until_ready()
    result = f(slow(m))
    del f
    gc.collect()
    close(result, expected)


MARKS = {
    "attribute": lambda x, kept: setattr(x, "note", 1),
    "requires_grad": lambda x, kept: x.requires_grad_(),
    "weak reference": lambda x, kept: kept.append(weakref.ref(x)),
    "other data": lambda x, kept: setattr(x, "data", torch.zeros_like(x)),
    "other shape": lambda x, kept: setattr(x, "data", x[:2]),
    "kept": lambda x, kept: kept.append(x),
    "kept alias": lambda x, kept: kept.append(x.detach()),
    "kept by a graph": lambda x, kept: kept.append(x * torch.ones_like(x, requires_grad=True)),
}


@pytest.mark.parametrize("mark", MARKS.values(), ids=MARKS)
def test_each_call_gets_a_tensor_as_good_as_new(mark):
    """The handler reuses the tensor of the last call if nothing has touched it."""
    x, kept, marking, seen = jnp.array(X), [], [], []

    def fn(x):
        seen.append((dict(vars(x)), x.requires_grad, weakref.getweakrefcount(x)))
        result = x + 1
        if marking:
            mark(x, kept)
        return result

    f = jax.jit(torch2jax(fn))
    for step in range(6):
        marking[:] = [True] * (step == 3)
        close(f(x), X + 1)
    assert seen[-4:] == [({}, False, 0)] * 4
    address = x.unsafe_buffer_pointer()
    tensors = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.layout == torch.strided]
    assert not any(torch._C._has_storage(t) and t.data_ptr() == address for t in tensors)


def test_reused_tensors_follow_the_buffers():
    f = jax.jit(torch2jax(lambda a, b: a - 2 * b))
    pool = [normal(5, seed=seed) for seed in range(3)]
    for i, j in np.random.default_rng(0).integers(3, size=(40, 2)):
        close(f(pool[i], pool[j]), pool[i] - 2 * pool[j])
        pool[i] = pool[i] + 1 if i == j else pool[i]


@pytest.mark.parametrize("collect", [False, True])
def test_names_in_the_hlo_do_not_depend_on_the_garbage_collector(collect):
    def look_alike():
        return lambda x: x + collect

    def number(fn):
        text = jax.jit(torch2jax(fn)).lower(jnp.ones(2)).as_text()
        if collect:
            jax.clear_caches()
            for _ in range(3):
                gc.collect()
        return re.search(r'"lambda:\w+~?(\d*)"', text)[1]

    kept = look_alike()
    numbers = [number(kept), number(look_alike()), number(look_alike()), number(kept)]
    assert numbers == ["", "1", "2", ""]
