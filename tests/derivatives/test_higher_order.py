"""Forward mode and derivatives of any order."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import XLA_ERRORS, close, normal
from torch.utils.checkpoint import checkpoint

from torch2jax import torch2jax

X = np.array([-1.0, 2.0, -3.0], np.float32)
F_TORCH = torch2jax(lambda x: (x.sin() * x.flip(0)).tanh())
F_JAX = lambda x: jnp.tanh(jnp.sin(x) * x[::-1])
NO_DERIVATIVE = (NotImplementedError, *XLA_ERRORS)

TRANSFORMS = {
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x + 1,)),
    "jacfwd": jax.jacfwd,
    "jacrev": jax.jacrev,
    "hessian": jax.hessian,
    "linearize": lambda f: lambda x: list(map(jax.linearize(f, x)[1], (x, x + 1, -x))),
    "transposed twice": lambda f: lambda x: jax.linear_transpose(jax.vjp(f, x)[1], x)((x,)),
    "transposed vmap": lambda f: (
        lambda x: jax.linear_transpose(
            lambda t: jax.vmap(lambda p: jax.jvp(f, (p,), (t,))[1])(jnp.stack([x, -x])), x
        )(jnp.ones((2, 3)))
    ),
    "third": lambda f: jax.jacfwd(jax.jacrev(jax.jacfwd(f))),
    "fifth": lambda f: lambda x: repeated(jax.grad, lambda s: f(s * x).sum(), 5)(0.1),
}


def repeated(transform, f, times):
    return repeated(transform, transform(f), times - 1) if times else f


@pytest.mark.parametrize("name", TRANSFORMS)
def test_equal_to_jax_numpy(name):
    close(jax.jit(TRANSFORMS[name](F_TORCH))(X), jax.jit(TRANSFORMS[name](F_JAX))(X), tol=2e-4)


@pytest.mark.parametrize("kind", ["real", "complex"])
def test_check_grads(kind, x64):
    f = torch2jax(lambda a, b: ((a @ b).tanh(), (a * a.conj()).sum(0).real))
    a, b = (normal(2, 2, seed=s).astype("float64") / 2 for s in (0, 1))
    a, b = (a + 0.3j * b, b - 0.2j * a) if kind == "complex" else (a, b)
    jax.test_util.check_grads(f, (a, b), order=2, modes=("fwd", "rev"))


@pytest.mark.parametrize("declared", [False, True])
def test_attention(declared):
    mask = np.tri(3, dtype=bool)
    shapes = (lambda q, mask: q) if declared else None
    f = torch2jax(lambda q, m: F.scaled_dot_product_attention(q, q, q, m), output_shapes=shapes)
    g = lambda q, m: jax.nn.softmax(jnp.where(m, q @ q.mT / 8**0.5, -jnp.inf)) @ q
    q = normal(1, 1, 3, 8)
    for transform in (jax.hessian, jax.jacfwd, jax.jacrev):
        actual, expected = (transform(lambda q, h=h: (h(q, mask) ** 2).sum())(q) for h in (f, g))
        close(actual, expected, tol=1e-4)


def test_a_transformer_layer_in_eval_mode():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    f, x, t = torch2jax(layer.requires_grad_(False)), normal(2, 1, 3, 8), normal(1, 3, 8, seed=1)
    loss = lambda x: jnp.sin(f(x)).sum()
    gradients = jnp.stack([jax.grad(loss)(row) for row in x])
    close(jax.grad(lambda x: jax.vmap(loss)(x).sum())(x), gradients)
    close(jax.jvp(loss, (x[0],), (t,))[1], (gradients[0] * t).sum())


def test_forward_mode_on_many_threads():
    f = jax.jit(lambda x: jax.jvp(F_TORCH, (x,), (x,))[1])
    xs = [normal(3, seed=s) for s in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: jax.block_until_ready(f(x)), xs))
    close(jnp.stack(results), jax.vmap(lambda x: jax.jvp(F_JAX, (x,), (x,))[1])(jnp.stack(xs)))


def opaque_sine(backward, jvp=None):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return x.sin()

    Sine.backward = staticmethod(backward)
    if jvp:
        Sine.jvp = staticmethod(jvp)
    return torch2jax(lambda x: (Sine.apply(x) + x**2).sum())


by_torch = lambda ctx, g: g * ctx.saved_tensors[0].cos()
OPAQUE = {
    "once": torch.autograd.function.once_differentiable(by_torch),
    "detached": lambda ctx, g: by_torch(ctx, g).detach(),
}


@pytest.mark.parametrize("name", OPAQUE)
def test_a_backward_that_is_not_differentiable_is_never_a_silent_zero(name):
    f = opaque_sine(OPAQUE[name])
    close(jax.grad(f)(X), np.cos(X) + 2 * X)
    close(jax.jvp(f, (X,), (X,))[1], (np.cos(X) + 2 * X) @ X)
    for second in (jax.jit(jax.hessian(f)), jax.grad(lambda x: jax.grad(f)(x).sum())):
        with pytest.raises(NO_DERIVATIVE, match=r"order 2.*SineBackward"):
            jax.block_until_ready(second(X))


def test_a_functions_own_jvp_is_the_fallback():
    f = opaque_sine(OPAQUE["once"], jvp=by_torch)
    close(jax.jacfwd(f)(X), np.cos(X) + 2 * X)
    close(jax.vmap(jax.jacfwd(f))(np.stack([X, X]))[1], np.cos(X) + 2 * X)


def test_an_operator_without_the_derivative_is_named():
    with pytest.raises(NO_DERIVATIVE, match=r"order 1.*zeta"):
        f = torch2jax(lambda x: torch.special.zeta(x.abs() + 1, 2.0).sum())
        jax.block_until_ready(jax.grad(f)(X))
    # Its first derivative in `q` is another zeta, so this fails only at the second order.
    f = torch2jax(lambda s, q: torch.special.zeta(s, q).sum())
    slope = lambda s: jax.grad(f, 1)(s, X**2 + 1).sum()
    with pytest.raises(NO_DERIVATIVE, match=r"order 2.*zeta"):
        jax.block_until_ready(jax.jit(jax.grad(slope))(X**2 + 2))


def test_a_backward_that_clips_defines_no_forward_mode():
    clipping = lambda ctx, g: by_torch(ctx, g).clamp(-0.1, 0.1)
    with pytest.raises(NO_DERIVATIVE, match=r"SineBackward is not linear.*jvp method"):
        jax.block_until_ready(jax.jacfwd(opaque_sine(clipping))(X))
    close(jax.jacfwd(opaque_sine(clipping, jvp=by_torch))(X), np.cos(X) + 2 * X)


def test_a_backward_with_a_factor_from_numpy_warns_at_second_order():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            values = x.detach().cpu().numpy()
            ctx.slope = x.new_tensor(np.cos(values))
            return x.new_tensor(np.sin(values))

        @staticmethod
        def backward(ctx, g):
            return g * ctx.slope

    f = torch2jax(lambda x: Sine.apply(x).sum())
    with warnings.catch_warnings(action="error"):
        close([jax.grad(f)(X), jax.jacfwd(f)(X)], [np.cos(X)] * 2)
    with pytest.warns(UserWarning, match="SineBackward. Higher derivatives take"):
        jax.block_until_ready(jax.hessian(f)(X))


def test_a_derivative_that_torch_cannot_see_warns():
    f = torch2jax(lambda x: x.new_tensor(x.detach().cpu().numpy() * 2).sum())
    with warnings.catch_warnings(action="error"):
        close(jax.grad(lambda x: jax.lax.stop_gradient(f(x)) + x.sum())(X), np.ones(3))
    with pytest.warns(UserWarning, match="no path from lambda's arguments.*stop_gradient"):
        close(jax.grad(f)(X), np.zeros(3))


def test_a_centred_result_does_not_hide_an_opaque_backward():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        backward = staticmethod(OPAQUE["detached"])

    f = torch2jax(lambda x: (y := Sine.apply(x)) - y.roll(1))
    close(jax.jvp(f, (X,), (X,))[1], np.cos(X) * X - np.roll(np.cos(X) * X, 1))


@pytest.mark.parametrize("scale", [0.1, 1, 30])
def test_a_hand_written_softmax_counts_as_linear(scale):
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.softmax(0))
            return y

        @staticmethod
        def backward(ctx, g):
            (y,) = ctx.saved_tensors
            return y * (g - (g * y).sum())

    f = jax.jit(jax.jacfwd(torch2jax(Softmax.apply)))
    for x in scale * normal(10, 4):
        close(f(x), jax.jacfwd(jax.nn.softmax)(x))


@torch.library.custom_op("kernels::slope", mutates_args=())
def slope(x: torch.Tensor, g: torch.Tensor) -> torch.Tensor:
    return g * x.cos()


@torch.library.custom_op("kernels::sine", mutates_args=())
def sine(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


sine.register_autograd(
    lambda ctx, g: slope(*ctx.saved_tensors, g),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_forward_mode_does_not_drop_a_custom_operators_tangent():
    f = torch2jax(lambda x: (sine(x) * x).sum())
    close(jax.grad(f)(X), np.cos(X) * X + np.sin(X))
    close(jax.jvp(f, (X,), (X,))[1], (np.cos(X) * X + np.sin(X)) @ X)


def test_forward_mode_of_a_checkpointed_compiled_function():
    compiled = torch.compile(lambda x: x.sin() * x, backend="aot_eager")
    f = torch2jax(lambda x: checkpoint(compiled, x, use_reentrant=False))
    close(jax.jvp(f, (X,), (np.ones_like(X),))[1], np.cos(X) * X + np.sin(X))
