"""What `fuse=` lowers to, and how it differs from an ordinary call."""

import gc
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from fused_support import count, optimised, strict, torch_calls
from support import close, normal, tensor
from torch import nn
from torch.distributions import Normal

from torch2jax import torch2jax, wrap_module
from torch2jax.errors import ContractError, MissingDerivative, PerformanceWarning

pytestmark = pytest.mark.filterwarnings("error::torch2jax.errors.PerformanceWarning")
KEY = jax.random.key(0)


def in_torch(w, x):
    return (torch.tanh(x @ w) ** 2).sum()


def in_jax(w, x):
    return (jnp.tanh(x @ w) ** 2).sum()


def summed(f, *axes):
    """`f` under one `vmap` for each of `axes`, outermost first, with its results added up."""
    for in_axes in reversed(axes):
        f = jax.vmap(f, in_axes)
    return lambda *args: jnp.sin(f(*args)).sum()


def laplacian(f):
    return lambda w, x: jnp.trace(jax.hessian(f, 1)(w, x))


@pytest.mark.parametrize(
    ("transform", "w_shape", "x_shape"),
    [
        (lambda f: jax.value_and_grad(f, (0, 1)), (), (2,)),
        (lambda f: jax.jacfwd(jax.jacrev(jax.jacfwd(f, 1))), (), ()),
        (lambda f: jax.vmap(jax.grad(f), (None, 0)), (), (5,)),
        (lambda f: jax.grad(summed(f, (None, 0)), (0, 1)), (), (5,)),
        (lambda f: jax.grad(summed(f, (0, None), (None, 0)), (0, 1)), (2,), (5,)),
        (lambda f: jax.grad(summed(laplacian(f), (None, 0))), (), (5,)),
        (lambda f: jax.hessian(summed(f, (None, 0))), (), (5,)),
        (lambda f: jax.vmap(jax.grad(summed(f, (None, 0))), (None, 0)), (), (2, 5)),
        (lambda f: jax.grad(jax.checkpoint(f)), (), ()),
    ],
)
def test_transformations_need_no_torch(transform, w_shape, x_shape):
    w, x = normal(*w_shape, 3, 4), normal(*x_shape, 3, seed=1)
    fused = transform(strict(in_torch))
    assert torch_calls(fused, w, x) == 0
    close(jax.jit(fused)(w, x), jax.jit(transform(in_jax))(w, x), 2e-4)


def test_the_compiled_program_calls_no_python():
    w, x = normal(3, 4), normal(2, 3)
    compiled = jax.jit(jax.value_and_grad(strict(in_torch))).lower(w, x).compile()
    assert not re.search('custom_call_target="(torch2jax|xla_.*python)', compiled.as_text())
    close(compiled(w, x), jax.value_and_grad(in_jax)(w, x))


@pytest.mark.host
@pytest.mark.parametrize("mapped", ["no", "inside", "outside"])
def test_value_and_grad_runs_the_forward_pass_once(mapped):
    net = nn.Sequential(
        nn.Linear(6, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 5), nn.Dropout(0.2)
    )
    apply, params, state = wrap_module(net, fuse="strict")
    one = lambda params, x: jnp.sum(apply(params, state, x, rng=KEY)[0] ** 2)
    step = {
        "no": jax.value_and_grad(one),
        "inside": jax.value_and_grad(summed(one, (None, 0))),
        "outside": jax.vmap(jax.value_and_grad(one), (None, 0)),
    }[mapped]
    lowered = jax.jit(step).lower(params, normal(7, 3, 6))
    # Without this pass, XLA copies cheap operators into each kernel that uses them.
    hlo = lowered.compile({"xla_disable_hlo_passes": "fusion"}).as_text()
    assert count("tanh", hlo) == 1
    assert count("dot", hlo) == 5  # Two forward, two for the weights and one between the layers.


@pytest.mark.parametrize(
    ("layer", "x", "per_lane"),
    [
        (lambda: nn.Linear(11, 13), lambda: normal(7, 11), "7x(11x13|13x11)x"),
        (lambda: nn.Conv1d(11, 13, 2), lambda: normal(7, 11, 4), "(7x13|91)x11x2x"),
        (lambda: nn.Embedding(11, 13), lambda: jnp.arange(14).reshape(7, 2) % 5, "7x11x13x"),
    ],
)
def test_a_shared_weight_gets_no_gradient_for_each_lane(layer, x, per_lane):
    net, x = layer(), x()
    apply, params, state = wrap_module(net, fuse="strict")
    step = jax.grad(summed(lambda params, x: apply(params, state, x)[0], (None, 0)))
    assert not re.search(per_lane.replace("x", ",")[:-1] + r"\]", optimised(step, params, x))
    net(tensor(x)).sin().sum().backward()
    close(jax.jit(step)(params, x), {k: p.grad for k, p in net.named_parameters()}, 1e-4)


# Derivatives are torch's


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def with_backward(rule):
    methods = {
        "forward": staticmethod(lambda ctx, x: ctx.save_for_backward(x) or 4 * x),
        "backward": staticmethod(lambda ctx, gradient: rule(*ctx.saved_tensors, gradient)),
    }
    function = type("Custom", (torch.autograd.Function,), methods)
    return lambda x: function.apply(x)


def test_derivatives_are_torchs():
    x = jnp.array([0.0, 0.3, -1.7])
    close(jax.grad(strict(lambda x: x.abs().sum()))(x), jnp.sign(x))
    close(jax.grad(strict(lambda x: StraightThrough.apply(x).sum()))(x), jnp.ones(3))
    close(jax.hessian(strict(lambda x: Cube.apply(x).sum()))(x), jnp.diag(6 * x))


@pytest.mark.parametrize("rule", [lambda x, g: (4 * g).clamp(-1, 1), lambda x, g: g.sign()])
def test_a_backward_that_defines_no_forward_mode_is_refused(rule):
    x = normal(3)
    with pytest.raises(ContractError, match="linear"):
        jax.jvp(strict(with_backward(rule)), (x,), (x,))
    with pytest.warns(PerformanceWarning), pytest.raises(Exception, match="is not linear"):
        jax.block_until_ready(jax.jvp(torch2jax(with_backward(rule), fuse=True), (x,), (x,)))


def test_once_differentiable_is_refused():
    rule = torch.autograd.function.once_differentiable(lambda x, g: x * g)
    f = strict(with_backward(rule))
    with pytest.raises(MissingDerivative, match="is not itself differentiable"):
        jax.grad(lambda x: jax.grad(lambda x: f(x) ** 2)(x))(jnp.float32(2))


def test_a_backward_that_is_not_linear_for_some_data_gives_nan_there():
    f = strict(with_backward(lambda x, g: torch.where(x > 10, g.sign(), 4 * g)))
    slopes = jax.vmap(jax.jacfwd(f))(jnp.array([1.0, 20.0]))
    np.testing.assert_array_equal(slopes, [4, np.nan])


# Closed-over tensors


def test_an_eager_call_sees_current_values_without_compiling():
    w, compilations = nn.Parameter(torch.ones(3)), []
    f, x = strict(lambda x: x * w), normal(3)
    close(f(x), x)
    close(jax.grad(lambda x: f(x).sum())(x), jnp.ones(3))
    with jax.log_compiles(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("logging.Logger.handle", lambda self, record: compilations.append(record))
        w.data.mul_(2)  # This leaves the version counter as it is.
        doubled = f(x)
        w.data = torch.full((3,), 3.0)
        tripled = f(x)
    close([doubled, tripled], [2 * x, 3 * x])
    assert compilations == []
    close(jax.grad(lambda x: f(x).sum())(x), jnp.full(3, 3.0))
    w.data = torch.full((1,), 4.0)
    close(f(x), 4 * x)


def test_under_jit_they_are_constants():
    w = torch.ones(3)
    f, x = strict(lambda x: x * w), normal(3)
    jitted = jax.jit(f)
    close(jitted(x), x)
    w.mul_(2)
    close(jitted(x), x)
    close(jax.jit(lambda x: f(x))(x), 2 * x)


def test_a_pullback_is_never_that_of_a_changed_function():
    settings = {"scale": 2.0}
    out, pullback = jax.vjp(strict(lambda x: settings["scale"] * x), jnp.ones(2))
    settings["scale"] = 3.0
    with pytest.raises(ContractError, match="changed"):
        pullback(out)


def test_a_module_on_the_calls_own_device(platform):
    net, x = nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True).eval(), normal(1, 3, 4)
    leaf = tensor(x, grad=True)
    expected = net(leaf).sin().sum()
    expected = expected, *torch.autograd.grad(expected, leaf)
    net.to("cuda" if platform == "gpu" else "cpu")
    close(jax.jit(jax.value_and_grad(strict(lambda x: net(x).sin().sum())))(x), expected, 1e-4)


@pytest.mark.skipif(jax.__version_info__ < (0, 8), reason="JAX repeats a constant for each use")
def test_each_is_in_the_program_once():
    w = torch.randn(17, 17)
    f, g = strict(lambda x: (x @ w).sin()), strict(lambda x: (x @ w.T).sum())
    loss = lambda x: g(jax.lax.scan(lambda x, _: (f(x), None), f(x), length=2)[0])
    text = jax.jit(jax.value_and_grad(loss)).lower(normal(17)).as_text()
    lines = re.findall("constant dense.*|@main.*", text)  # JAX 0.12 makes it an argument.
    assert "".join(lines).count("tensor<17x17xf32>") == 1


def test_one_that_only_the_backward_pass_reads_is_current_too():
    scale = torch.tensor(2.0)
    slope = jax.grad(strict(with_backward(lambda x, g: g * scale)))
    assert slope(jnp.float32(1)) == 2
    scale.fill_(5)
    assert slope(jnp.float32(1)) == 5


@pytest.mark.parametrize(
    "w",
    [
        torch.tensor([1 + 2**-40, 3], dtype=torch.float64),
        torch.tensor([2**40 + 1, 2**40 + 3]),
        torch.tensor([1j + 2**-40, 3], dtype=torch.complex128),
        torch.tensor([[1.5, 2], [3, 4]], dtype=torch.bfloat16)[:, 0],
        torch.tensor([True, False]),
    ],
)
def test_they_keep_their_dtypes_with_x64_off(w):
    fn = lambda x: x + (w.real.double() % 2**-10 * 2**40 + w.real.double() % 7).float()
    close(strict(fn)(jnp.zeros(2)), fn(torch.zeros(2)))


def test_a_dropped_wrapper_frees_its_model():
    net = nn.Linear(3, 2)
    weight = weakref.ref(net.weight)
    f = strict(net)
    jax.jit(jax.grad(lambda x, f=f: f(x).sum()))(normal(3))
    del net, f
    gc.collect()
    gc.collect()
    assert weight() is None


# Dtypes and precision


def test_intermediates_have_64_bits_with_x64_off():
    f = strict(lambda x, n: (((x.double() + 1e-10) - x.double()) * 1e10, n * 2**40 // 2**39))
    small, doubled = f(jnp.ones(2), jnp.arange(2))
    assert (small.dtype, doubled.dtype) == (jnp.float32, jnp.int32)
    close([small, doubled], [jnp.ones(2), jnp.array([0, 2])])


def test_an_integer_that_does_not_fit_is_marked():
    np.testing.assert_array_equal(strict(lambda n: n * 2**32)(jnp.arange(2)), [0, -(2**31)])


def test_products_follow_torchs_precision():
    f, x = strict(lambda x: x @ x), normal(3, 3)
    text = lambda: jax.jit(lambda x: f(x)).lower(x).as_text()
    assert "[HIGHEST, HIGHEST]" in text()
    torch.set_float32_matmul_precision("high")
    try:
        assert "[HIGH, HIGH]" in text()
    finally:
        torch.set_float32_matmul_precision("highest")


# Random draws


def test_draws_are_the_same_in_every_pass():
    f, ones = strict(nn.Dropout(0.4)), jnp.ones(200)
    mask = f(ones, rng=KEY)
    assert 90 < (mask > 0).sum() < 150
    total = lambda x: (f(x, rng=KEY) ** 2).sum() / 2
    close(jax.grad(total)(ones), mask**2)
    close(jax.jit(jax.grad(jax.checkpoint(total)))(ones), mask**2)
    close(jax.jvp(jax.grad(total), (ones,), (ones,))[1], mask**2)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_each_key_draws_as_it_would_alone(impl):
    f = strict(lambda w: w * torch.randn(4))
    keys, w = jax.random.split(jax.random.key(0, impl=impl), 3), jnp.ones(4)
    alone = jnp.stack([f(w, rng=key) for key in keys])
    assert len(np.unique(alone)) == 12
    every = lambda w: jax.vmap(lambda key: f(w, rng=key))(keys)
    close(every(w), alone)
    close(jax.grad(lambda w: every(w).sum())(w), alone.sum(0))


# Where torch would raise


def test_a_failure_gives_nan_in_its_own_lane():
    f = strict(lambda scale, a: torch.linalg.cholesky(scale * a).sum())
    a = jnp.stack([jnp.eye(2), -jnp.eye(2)])
    np.testing.assert_array_equal(jax.vmap(f, (None, 0))(jnp.float32(1), a), [2, np.nan])
    by_scale, by_a = jax.grad(lambda *xs: jax.vmap(f, (None, 0))(*xs).sum(), (0, 1))(
        1.0 * a[0, 0, 0], a
    )
    assert np.isnan(by_scale) and np.isnan(by_a[1]).all() and np.isfinite(by_a[0]).all()


def test_a_bad_index_gives_nan():
    f, x = strict(lambda x, i: x[i].sum()), normal(3)
    assert np.isnan(f(x, jnp.array([0, 3])))
    assert np.isnan(jax.grad(f)(x, jnp.array([0, 3]))).all()


def test_distributions_do_not_validate():
    f = strict(lambda scale: Normal(0.0, scale).log_prob(torch.tensor(0.0)))
    close(f(jnp.float32(2)), jax.scipy.stats.norm.logpdf(0, 0, 2))
    assert np.isnan(f(jnp.float32(-2)))
    with pytest.raises(ValueError, match="scale"):
        Normal(0.0, -2.0)


def test_a_policy_with_a_key_for_each_row_is_one_product():
    net = torch.nn.Linear(3, 2)
    f = strict(lambda x: torch.distributions.Normal(net(x), 0.1).sample())
    act = jax.vmap(lambda x, key: f(x, rng=key))
    x, keys = normal(5, 3), jax.random.split(jax.random.key(0), 5)
    (product,) = re.findall("dot_general.*", jax.jit(act).lower(x, keys).as_text())
    assert "5x" in product
    close(act(x, keys), jnp.stack([f(row, rng=key) for row, key in zip(x, keys, strict=True)]))


@pytest.mark.host
def test_a_weight_is_not_copied_for_a_product_with_a_vector():
    f = strict(lambda x, weight: torch.nn.functional.linear(x, weight).tanh().sum())
    hlo = optimised(jax.value_and_grad(f), normal(16), normal(8, 16))
    assert count("transpose", hlo) == 0
