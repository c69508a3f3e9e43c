"""Functions that look at their data, to check it or to pick rows, and that fuse all the same."""

import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from emitted import assert_like_torch, with_gradient
from fused_support import strict, torch_calls
from support import XLA_ERRORS, close, normal, tensor

from torch2jax import torch2jax
from torch2jax._compat import torch_fx
from torch2jax._fusion import selections
from torch2jax._fusion.capture import capture
from torch2jax._fusion.untraceable import Untraceable
from torch2jax.errors import ContractError, PerformanceWarning

pytestmark = pytest.mark.filterwarnings("error::torch2jax.errors.PerformanceWarning")
X = torch.arange(15.0).reshape(5, 3).mul(1.7).sin()
OLD_TORCH = torch.__version__ < "2.13"  # Its fake kernels need the values of more sizes.


def gradient_in_torch(fn, x):
    return torch.autograd.functional.vjp(fn, tensor(x))


# Checks that only raise


def checked_root(x):
    assert torch.isfinite(x).all(), f"not finite: {x[~torch.isfinite(x)]}"
    if x.min().item() < 0:
        if x.max() < 0:
            raise ValueError("all are negative")
        raise ValueError(f"{x.min().item():.2f} is negative, and so may be {x[0]:.2f}")
    if torch.equal(x, torch.ones_like(x)) or torch.allclose(x, 2 * torch.ones_like(x)):
        raise ValueError("too plain")
    if not x.sum():
        raise ValueError("all are zero")
    return x.sqrt().sum()


def test_a_check_that_only_raises_marks_its_row():
    rows = jnp.array([[1.0, 4], [1, -4], [-1, -4], [jnp.inf, 1], [1, 1], [2, 2], [0, 0]])
    values, gradients = jax.vmap(jax.value_and_grad(strict(checked_root)))(rows)
    close((values[0], gradients[0]), (3.0, jnp.array([0.5, 0.25])))
    assert np.isnan(values[1:]).all() and np.isnan(gradients[1:]).all()


def test_a_check_may_raise_any_error():
    def fn(x):
        if (x < 0).any(): raise RuntimeError("It is negative.")  # noqa: E701  # fmt: skip
        return x + 1

    close(strict(fn)(jnp.ones(2)), jnp.full(2, 2.0))
    assert np.isnan(strict(fn)(-jnp.ones(2))).all()


def caught(x):
    try:
        assert (x > 0).all()
    except AssertionError:
        return [-x]
    return [x]


def iterated(x):
    for _ in range(3):
        x = x / 2
        if x.abs().max() < 1:
            return [x]
    raise RuntimeError("It has not converged.")


def endless(x):
    while x.abs().max() > 1:
        x = x / 2
    return [x]


def only_if_both(x):
    if x.sum() > 0 and x.max() > 1:
        raise ValueError
    return [x]


def asks_for_the_type(x):
    return [x if isinstance(total := x.sum().item(), float) and total > 0 else -x]


def catches_our_error(x):
    try:
        return [x * len(x[x > 0])]
    except Exception:
        return [x]


BRANCHES = [
    *(caught, iterated, endless, only_if_both, asks_for_the_type, catches_our_error),
    lambda x: [x if x[x > 0].numel() else -x],
    lambda x: [x * x.sum().item()],
    lambda x: [x * int(f"{x.argmax().item()}") if x.sum() > 0 else x],  # `int` fails without data.
    lambda x: [torch.full((2,), x.sum().item())],
    lambda x: [x * len(f"{x.sum().item()}")],
    lambda x: [x[(x[:, 0] > 0).nonzero().squeeze()].sum(0)],  # One row would lose its axis.
]


@pytest.mark.host
@pytest.mark.parametrize("fn", BRANCHES)
def test_a_branch_is_never_taken_for_a_check(fn):
    with pytest.raises(Untraceable, match=r"(value|depends on data).*test_around_data\.py"):
        capture(fn, [X])


def test_a_path_that_is_only_tried_gives_no_warning():
    def fn(x):
        if x.isnan().any():
            warnings.warn("There is a NaN.", stacklevel=1)
        return x + 1

    with pytest.warns(PerformanceWarning, match="close over the tensor") as seen:
        close(torch2jax(fn, fuse=True)(jnp.ones(2)), jnp.full(2, 2.0))
    assert len(seen) == 1


# torch.compiler.is_compiling


@pytest.mark.parametrize("options", [{}, {"output_shapes": torch.Size([2])}])
def test_a_shortcut_that_is_left_out_when_compiling(options):
    is_compiling = torch.compiler.is_compiling

    def masked(x, mask):
        if not torch.compiler.is_compiling() and mask.all():
            return x
        return x * mask

    f, mask = strict(masked, **options), jnp.array([True, False])
    close(jax.value_and_grad(lambda x: f(x, mask).sum())(jnp.ones(2)), (1.0, mask * 1.0))
    assert torch.compiler.is_compiling is is_compiling


@pytest.mark.host
def test_no_other_thread_is_told_of_compiling():
    seen = []
    with torch_fx.seemingly_compiling():
        thread = threading.Thread(target=lambda: seen.append(torch.compiler.is_compiling()))
        thread.start()
        thread.join()
        assert torch.compiler.is_compiling() is True
    assert seen == [False]


def test_a_function_that_fuses_anyway_keeps_its_checks():
    def fn(x):
        # pytest rewrites an `assert`, which would put all of pytest's state in this closure.
        if not torch.compiler.is_compiling() and not (x > 0).all():
            raise ValueError("x must be positive")
        return x + 1

    assert np.isnan(strict(fn)(-jnp.ones(())))


def test_a_path_for_compiling_must_give_the_same_types():
    fn = lambda x: x[:1] if torch.compiler.is_compiling() else x if x.sum() > 0 else -x
    with pytest.warns(PerformanceWarning, match="reads a tensor's value"):
        close(torch2jax(fn, fuse=True)(-jnp.ones(2)), jnp.ones(2))


# Sizes that depend on data


def piecewise(x):
    out = torch.zeros_like(x)
    out[x > 0] = x[x > 0].sqrt()  # The rows that are left out would give NaN.
    out[:, x[0] > 0] += 1
    return out


def with_self_loops(x):
    edges = (x[:, :2] * 2.4 + 2.5).long().T
    edges = torch.cat([edges[:, x[:, 2] > 0], torch.arange(5).expand(2, 5)], 1)
    messages = x.index_select(0, edges[0]) * torch.cat([x[x[:, 2] > 0, :1].log(), x[:, 1:2]])
    target = edges[1][:, None].expand_as(messages)
    largest = torch.zeros(5, 3).scatter_reduce(0, target, messages, "amax", include_self=False)
    return largest.index_add(0, edges[1], messages)


def experts(x):
    (rows,) = torch.where(x[:, 0] > 0)
    hidden = F.layer_norm(F.gelu(F.linear(x[rows], x[:2], x[0, :2])), (2,), x[1, :2])
    return torch.zeros(5, 2).index_add_(0, rows, hidden.softmax(-1))


def twice_masked(x):
    y = x[x > -0.5]
    y[y > 0.5] = 0.25
    return y[y > 0].log().sum() + (y > 0).nonzero().sum()


SELECTIONS = {
    "assignment": piecewise,
    "sums": lambda x: x[x > 0].log().sum() + x[x[:, 0] > 0].mean(0) + x[x > 0].norm(),
    "spread": lambda x: x[x > 0].std() + x[x[:, 0] > 0].var(0, correction=0),
    "extremes": lambda x: x[x < 0].max() + x.masked_select(x > 0).amin(),
    "count": lambda x: x.sum() / x[x > 0].numel() + (x[x > 0] > 0).all() + x[x > 9].sum(),
    "pairs": lambda x: x[(x > 0).nonzero(as_tuple=True)].square().mean(),
    "flattened": lambda x: x[x[:, 0] > 0].view(-1).exp().mean(),
    "graph": with_self_loops,
    "experts": experts,
    "twice": twice_masked,
    "loss": lambda x: F.mse_loss(x[x > 0], x.cos()[x > 0]),
    "classes": lambda x: F.cross_entropy(x[x[:, 0] > 0], x.argmin(1)[x[:, 0] > 0]),
}


@pytest.mark.host
@pytest.mark.parametrize("name", SELECTIONS)
def test_a_mask_becomes_a_selection(name):
    if OLD_TORCH and name in ("extremes", "experts", "twice", "loss", "classes"):
        pytest.skip("This torch cannot trace it.")
    assert_like_torch(with_gradient(lambda x: [SELECTIONS[name](x)]), X)


def test_a_selection_under_transformations():
    fn, xs = lambda x: piecewise(x).square().mean() + x[x > 0].log().mean(), normal(2, 2, 3)
    expected = [torch.autograd.functional.hessian(fn, tensor(x)) for x in xs]
    close(jax.vmap(jax.hessian(strict(fn)))(xs), torch.stack(expected), 1e-4)


def test_where_torch_would_raise_a_selection_is_marked():
    assert np.isnan(strict(lambda x: x[x > 0].max())(-jnp.ones(3)))
    f = strict(lambda x, i: torch.zeros(2).index_add(0, i[x > 0], x[x > 0]))
    close(f(jnp.array([3.0, -1]), jnp.array([1, 7])), jnp.array([0.0, 3]))
    assert np.isnan(f(jnp.array([3.0, 1]), jnp.array([1, 2]))).all()


@pytest.mark.skipif(OLD_TORCH, reason="This torch cannot trace it.")
def test_both_passes_drop_the_same_rows():
    def fn(x):
        return torch.zeros_like(x).index_put([x > 0], F.dropout(x[x > 0]))

    f, x, key = strict(fn), jnp.ones(40).at[::4].set(-1), jax.random.key(0)
    y = f(x, rng=key)
    assert set(y[::4].tolist()) == {0} and set(y.tolist()) == {0, 2}
    close(jax.grad(lambda x: f(x, rng=key).sum())(x), y)


def ranked(x):
    y = x.sin()
    ordered = y[y > 0].sort().values
    return (
        ordered * torch.arange(ordered.shape[0])
    ).sum().exp() + x.detach().round().unique().sum()


def test_what_is_no_selection_runs_as_one_torch_call():
    f, step = (
        torch2jax(ranked, fuse=True),
        jax.jit(jax.value_and_grad(torch2jax(ranked, fuse=True))),
    )
    assert torch_calls(f, normal(6)) == 1
    for x in (normal(6), normal(6, seed=1), -jnp.ones(6)):
        close(step(x), gradient_in_torch(ranked, x), 1e-4)
    with pytest.raises(ContractError, match=r"nonzero.*sort"):
        strict(ranked)(normal(6))


def test_two_masks_pair_their_rows_in_order():
    fn = lambda x: (x[x > 0] * x[x < 0]).sum()
    f, x = torch2jax(fn, fuse=True), jnp.array([1.0, 2, -3, -4])
    close(jax.value_and_grad(f)(x), gradient_in_torch(fn, x))
    with pytest.raises((RuntimeError, *XLA_ERRORS), match="size"):
        jax.block_until_ready(f(x.at[0].set(0)))


def test_a_selection_that_would_be_huge_is_left_to_torch(monkeypatch):
    monkeypatch.setattr(selections, "_FREE_ELEMENTS", 0)
    fn, x = lambda x: (x[x > 0][:, None] * torch.arange(30)).sum(), normal(30)
    assert torch_calls(torch2jax(fn, fuse=True), x) == 1
    close(torch2jax(fn, fuse=True)(x), fn(tensor(x)), 1e-4)


@pytest.mark.host
@pytest.mark.parametrize("driver", [None, "gels", "gelsd"])
def test_least_squares(driver):
    def fn(a):
        found = torch.linalg.lstsq(a, a[:, :2].cos(), driver=driver)
        return [found.solution, found.residuals.detach().sum(), found.rank, found[3].detach()]

    assert_like_torch(with_gradient(fn), X + torch.eye(5, 3), atol=1e-4, rtol=1e-4)


@pytest.mark.host
def test_a_hessian_under_torch_vmap():
    assert_like_torch(lambda x: [torch.vmap(torch.func.hessian(lambda r: r.sin().sum()))(x)], X)
