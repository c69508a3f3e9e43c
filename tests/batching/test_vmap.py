"""`vmap`: vectorised where torch can be, looped where not, and exact either way."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import close, normal

from torch2jax import torch2jax


def logged(fn, shapes=lambda x, *_: x, **options):
    seen = []
    body = lambda *args: seen.append(tuple(args[0].shape)) or fn(*args)
    return torch2jax(body, output_shapes=shapes, **options), seen


def test_one_call_and_each_row_alone():
    f, seen = logged(lambda v: v / v.sum())
    x = normal(16, 3) + 5
    close(jax.vmap(f)(x), x / x.sum(1, keepdims=True))
    assert seen == [(3,)]


@pytest.mark.parametrize(
    ("outer", "inner"), [((0, None), (None, 1)), ((2, 1), (0, 0)), ((None, 2), (1, None))]
)
@pytest.mark.parametrize("loop", [False, True])
def test_nested_with_any_axes(outer, inner, loop):
    f = torch2jax(lambda a, b: a.sum() * b.sin() * (1 + loop * 0 * (loop and a.sum().item())))
    g = lambda a, b: a.sum() * jnp.sin(b)
    a, b = normal(3, 3, 3), normal(3, 3, 3, seed=1)
    for derivative in (lambda h: h, lambda h: jax.grad(lambda *v: h(*v).sum(), (0, 1))):
        actual, expected = (jax.vmap(jax.vmap(derivative(h), inner), outer)(a, b) for h in (f, g))
        close(actual, expected)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return g * 2 if g.sum() != 1e9 else None


@pytest.mark.parametrize(
    ("fn", "reference"),
    [
        (lambda x: x * (x.sum() > 0).item(), lambda x: x * (x.sum() > 0)),
        (lambda x: x.exp() if x[0] > 0 else -x, lambda x: jnp.where(x[0] > 0, jnp.exp(x), -x)),
        (lambda x: Double.apply(x).sin(), lambda x: jnp.sin(2 * x)),
    ],
)
def test_what_torch_cannot_vectorise_is_looped_in_one_call(fn, reference):
    f, x = torch2jax(fn), normal(5, 3)
    for transform in (jax.vmap, lambda h: jax.vmap(jax.jacrev(h))):
        close(transform(f)(x), transform(reference)(x))
    text = jax.jit(jax.vmap(f)).lower(x).as_text()
    assert text.count("@torch2jax") == 1 and "while" not in text


def test_derivatives_vectorise_too():
    w, x = normal(3), normal(16, 3, seed=1)
    cases = [
        (lambda h: jax.jacrev(h)(w, x[0]), 2),
        (lambda h: jax.vmap(jax.grad(lambda *v: h(*v).sum()), (None, 0))(w, x), 2),
        (lambda h: jax.vmap(jax.value_and_grad(lambda *v: h(*v).sum(), 1), (None, 0))(w, x), 1),
        (lambda h: jax.grad(lambda w: jax.vmap(h, (None, 0))(w, x).sum())(w), 1),
    ]
    for use, most_calls in cases:
        f, seen = logged(lambda w, x: (w * x).tanh())
        close(use(f), use(lambda w, x: jnp.tanh(w * x)))
        assert 1 <= len(seen) <= most_calls


def test_batch_axes_folds_into_the_functions_own_batch():
    shapes = lambda x, w: jax.ShapeDtypeStruct((x.shape[1], 2), x.dtype)
    f, seen = logged(lambda x, w: x.t() @ w, shapes, batch_axes=(1, None))
    g, x, w = (lambda x, w: x.T @ w), normal(6, 5, 3, 4), normal(3, 2)
    nested = lambda h: jax.vmap(jax.vmap(h, (0, None)), (0, None))
    close(nested(f)(x, w), nested(g)(x, w))
    assert seen == [(3, 120)]
    for use in (
        lambda h: jax.grad(lambda w: jnp.sin(nested(h)(x, w)).sum())(w),
        lambda h: jax.vmap(jax.grad(lambda x, w: jnp.sin(h(x, w)).sum(), 1), (0, None))(x[0], w),
    ):
        close(use(f), use(g), tol=1e-4)


@pytest.mark.parametrize(
    ("method", "calls"),
    [
        ("sequential", [((3,), (3,))] * 4),
        ("sequential_unrolled", [((3,), (3,))] * 4),
        ("expand_dims", [((4, 3), (1, 3))]),
        ("broadcast_all", [((4, 3), (4, 3))]),
        ("legacy_vectorized", [((4, 3), (3,))]),
    ],
)
def test_jaxs_method_names(method, calls):
    seen, a, b = [], normal(4, 3), normal(3)
    fn = lambda a, b: seen.append((a.shape, b.shape)) or a * b
    f = torch2jax(fn, output_shapes=torch.Size([3]), vmap_method=method)
    close(jax.vmap(f, (0, None))(a, b), a * b)
    assert seen == calls
    close(jax.vmap(jax.grad(lambda a, b: f(a, b).sum(), 1), (0, None))(a, b), a)


def test_an_empty_batch():
    f = torch2jax(lambda x: x.sum() * x.max().item())
    assert [v.shape for v in jax.vmap(jax.value_and_grad(f))(jnp.ones((0, 3)))] == [(0,), (0, 3)]


def test_cond_and_while_with_a_mapped_predicate():
    def program(h, x):
        y = jax.lax.cond(x[0] > 0, h, lambda v: h(2 * v), x)
        return y.sum()

    x = normal(6, 3)
    for order in itertools.permutations([jax.vmap, lambda h: jax.grad(lambda v: h(v).sum())]):
        f, g = (lambda v, h=h: program(h, v) for h in (torch2jax(torch.sin), jnp.sin))
        close(order[0](order[1](f))(x), order[0](order[1](g))(x))


def test_a_function_that_keeps_tensors_sees_real_rows():
    kept, x = [], normal(3, 2)
    jax.block_until_ready(jax.vmap(torch2jax(lambda v: kept.append(v) or v + 1))(x))
    close(torch.stack(kept), np.asarray(x))


def test_an_error_that_the_function_catches_affects_only_its_row():
    def log_det(a):
        try:
            factor = torch.linalg.cholesky(a)
        except torch.linalg.LinAlgError:
            factor = torch.linalg.cholesky(a + torch.eye(2))
        return 2 * factor.diagonal().log().sum()

    matrices = jnp.stack([2 * jnp.eye(2), jnp.zeros((2, 2))])
    close(jax.vmap(torch2jax(log_det))(matrices), np.log([4.0, 1.0]))


@pytest.mark.parametrize("shapes", [None, torch.Size([])])
def test_a_function_that_asks_for_requires_grad(shapes):
    def reverse(x):
        y = x * 2
        if y.requires_grad:
            y.register_hook(torch.neg)
        return y.sum()

    f = torch2jax(reverse, output_shapes=shapes)
    close(jax.jit(jax.vmap(jax.grad(f)))(jnp.ones((2, 3))), np.full((2, 3), -2.0))
