"""A derivative that autograd would get wrong is right or loud, and one that is right is quiet."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import XLA_ERRORS, close, normal
from torch.autograd.function import once_differentiable

from torch2jax import torch2jax
from torch2jax.errors import DerivativeWarning, PerformanceWarning

X = np.array([-1.0, 2.0, -3.0], np.float32)
NO_DERIVATIVE = (NotImplementedError, *XLA_ERRORS)
pytestmark = pytest.mark.filterwarnings("error::torch2jax.errors.DerivativeWarning")


def total(f):
    return lambda *args: sum(leaf.sum() for leaf in jax.tree.leaves(f(*args)))


def forces(q, **options):
    energy = (q.requires_grad_() ** 3).sum()
    return energy, -torch.autograd.grad(energy, q, retain_graph=True, **options)[0]


def through_weights(store):
    net = torch.nn.Linear(2, 1)

    def fn(a, b):
        store(net, b)
        return net(a[:2])

    return fn


def copy_in(net, b):
    with torch.no_grad():
        net.weight.copy_(b[None, :2])


def flat_vector(net, b):
    torch.nn.utils.vector_to_parameters(b, net.parameters())


# Each takes (a, b). The path from `a` is whole, and one from `b` is cut by accident.
ACCIDENTS = {
    "a gradient": (lambda a, b: (a * 2, *forces(b)), r"result\[2\].*create_graph=True"),
    "a flat vector": (through_weights(flat_vector), "functional_call"),
    "a copy into a weight": (through_weights(copy_in), "functional_call"),
    "a new parameter": (lambda a, b: a * torch.nn.Parameter(b), "nn.Parameter"),
    "a new leaf": (lambda a, b: a * b.detach().requires_grad_().sin(), "requires_grad_"),
    "item": (lambda a, b: a * b[0].item(), r"\.item\(\)"),
    "a list": (lambda a, b: a[:2] * torch.tensor([b[0], b[1]]), "torch.stack"),
    "NumPy": (lambda a, b: (a, a.new_tensor(np.sin(b.detach().cpu().numpy()))), "NumPy"),
    "from_numpy": (lambda a, b: a * torch.from_numpy(b.detach().cpu().numpy() * 2).to(a), "NumPy"),
}


@pytest.mark.parametrize("name", ACCIDENTS)
def test_a_path_that_is_cut_by_accident_warns(name, platform):
    if (name, platform) == ("from_numpy", "gpu"):
        pytest.xfail("on a GPU, values are not followed through torch.from_numpy")
    fn, remedy = ACCIDENTS[name]
    with warnings.catch_warnings(record=True, action="always") as caught:
        jax.block_until_ready(jax.grad(total(torch2jax(fn)), (0, 1))(X, X))
    texts = [str(w.message) for w in caught if w.category is DerivativeWarning]
    assert any("args[1]" in text and re.search(remedy, text) for text in texts), texts


def test_only_the_derivatives_that_are_asked_for_count():
    f = torch2jax(forces)
    close(jax.grad(lambda q: f(q)[0])(X), 3 * X**2)
    for transform in (jax.jacrev, jax.jacfwd):
        f = torch2jax(forces)
        with pytest.warns(DerivativeWarning, match="create_graph"):
            jax.block_until_ready(transform(lambda q, f=f: f(q)[1])(X))
    f = torch2jax(lambda q: forces(q, create_graph=True))
    close(jax.jacrev(lambda q: f(q)[1])(X), np.diag(-6 * X))


def without_grad(a, b):
    with torch.no_grad():
        target = b * 2
    return a * target


def logged(a, b):
    assert b.sum().item() < 100 and np.isfinite(b.detach().cpu().numpy()).all()
    return a * 2


ON_PURPOSE = {
    "unused": lambda a, b: a * 2,
    "constant results": lambda a, b: (a * b, torch.ones(3), torch.zeros_like(b), b.new_ones(2)),
    "detached": lambda a, b: (a * b.detach(), b.detach()[1:], a.data),
    "no_grad": without_grad,
    "a mask": lambda a, b: a * (b > 0).float() + a[b.argmax()],
    "only its type": lambda a, b: a.to(b).expand_as(b) + b.new_tensor([1.0, 2.0, 3.0]),
    "only looked at": logged,
    "detached forces": lambda a, b: (lambda e, f: (a * e, f.detach()))(*forces(b)),
}


@pytest.mark.parametrize("name", ON_PURPOSE)
def test_a_zero_that_is_meant_is_quiet(name):
    a, b = (torch.tensor(X, requires_grad=True) for _ in range(2))
    results = torch.utils._pytree.tree_leaves(ON_PURPOSE[name](a, b))
    expected = torch.autograd.grad(sum(t.sum() for t in results), (a, b), materialize_grads=True)
    close(jax.grad(total(torch2jax(ON_PURPOSE[name])), (0, 1))(X, X), expected)


def test_with_no_path_at_all_it_warns_only_if_values_flow():
    for fn in (lambda a, b: a * 2, lambda a, b: torch.zeros_like(b), lambda a, b: a * (b > 0)):
        close(jax.grad(total(torch2jax(fn)), 1)(X, X), np.zeros(3))
    through_python = lambda a, b: torch.tensor(float(np.exp(b.tolist()).sum()))
    for fn in (without_grad, through_python):
        with pytest.warns(DerivativeWarning, match="no path from"):
            jax.block_until_ready(jax.grad(total(torch2jax(fn)), 1)(X, X))


def test_a_cut_on_a_path_that_the_first_call_did_not_take():
    def gradient(otherwise):
        f = jax.jit(jax.grad(torch2jax(lambda x: x.sum() if x[0] < 0 else otherwise(x))))
        close(f(X), np.ones(3))
        return f

    close(gradient(lambda x: x.new_ones(()))(-X), np.zeros(3))
    f = gradient(lambda x: x.detach().sum())
    with pytest.warns(DerivativeWarning, match="no path from"):
        jax.block_until_ready(f(-X))


def function_of(forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Mine", (torch.autograd.Function,), methods).apply


def saving(keep, slope, value=torch.sin):
    """A Function that saves `keep(x, y)`, and whose derivative is `slope` of that."""

    def forward(ctx, x):
        y = value(x)
        ctx.save_for_backward(*keep(x, y))
        return y

    return function_of(forward, lambda ctx, g: g * slope(*ctx.saved_tensors))


def on_ctx(keep, slope):
    def forward(ctx, x):
        ctx.kept = {"value": keep(x)}
        return x.sin()

    return function_of(forward, lambda ctx, g: g * slope(ctx.kept["value"]))


@torch.library.custom_op("lost_derivatives::sine", mutates_args=())
def sine(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


sine.register_autograd(
    lambda ctx, g: g * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0].cos()),
)
NO_HISTORY = {
    "saved": saving(lambda x, y: [x.cos()], lambda c: c),
    "half of it": saving(lambda x, y: [x, x.cos()], lambda x, c: (x.cos() + c) / 2),
    "on ctx": on_ctx(torch.cos, lambda c: c),
    "a detached input": on_ctx(torch.detach, torch.cos),
    "detached in backward": saving(lambda x, y: [x], lambda x: x.detach().cos()),
    "a custom operator": sine,
}
relu = lambda x: jnp.maximum(x, 0)
RIGHT = {
    "its input": (saving(lambda x, y: [x], torch.cos), jnp.sin),
    "its input on ctx": (on_ctx(lambda x: x, torch.cos), jnp.sin),
    "its output": (saving(lambda x, y: [y], lambda y: y, torch.exp), jnp.exp),
    "a boolean mask": (saving(lambda x, y: [x > 0], lambda m: m, torch.relu), relu),
    "a float mask": (saving(lambda x, y: [(x > 0).float()], lambda m: m, torch.relu), relu),
    "a sign": (saving(lambda x, y: [x.sign()], lambda s: s, torch.abs), jnp.abs),
    "only compared": (saving(lambda x, y: [x * 2], lambda d: d > 0, torch.relu), relu),
    "unused": (saving(lambda x, y: [x, x.exp()], lambda x, _: x.cos()), jnp.sin),
    "a constant": (saving(lambda x, y: [x, x.new_ones(3)], lambda x, c: c * x.cos()), jnp.sin),
}


@pytest.mark.parametrize("name", NO_HISTORY)
def test_a_value_without_history_in_a_backward_warns_at_second_order(name):
    f = torch2jax(lambda x: (NO_HISTORY[name](x) * x).sum())
    close(jax.grad(f)(X), np.cos(X) * X + np.sin(X))
    with pytest.warns(DerivativeWarning, match="no history in .*Backward"):
        jax.block_until_ready(jax.jit(jax.hessian(f))(X))


@pytest.mark.parametrize("effect", [False, True])
def test_that_warning_comes_in_any_mode(effect):
    seconds = (lambda f: jax.jacrev(jax.jacrev(f)), lambda f: jax.jacfwd(jax.jacfwd(f)))
    for second in seconds:
        f = torch2jax(lambda x: NO_HISTORY["saved"](x).sum(), has_side_effect=effect)
        with pytest.warns(DerivativeWarning, match="no history in MineBackward"):
            jax.block_until_ready(jax.jit(second(f))(X))


@pytest.mark.parametrize("name", RIGHT)
def test_a_function_that_is_right_at_second_order_is_quiet(name):
    fn, reference = RIGHT[name]
    f = torch2jax(lambda x: (fn(fn(x / 2)) * x).sum())
    g = lambda x: (reference(reference(x / 2)) * x).sum()
    close(jax.jit(jax.hessian(f))(X), jax.jit(jax.hessian(g))(X), 1e-4)


def hooked(hook):
    def fn(x):
        y = x.sin()
        if y.requires_grad:
            y.register_hook(hook)
        return y * y * y.new_tensor([100.0, 1.0, 1.0])

    return torch2jax(fn), lambda x: jnp.sin(x) ** 2 * jnp.array([100.0, 1.0, 1.0])


HOOKS = {
    "clips": lambda g: g.clamp(-5, 5),
    "clips one sign": lambda g: g.clamp(min=0),
    "normalises": lambda g: g / g.norm(),
    "detaches": lambda g: g.detach(),
}


@pytest.mark.parametrize("name", HOOKS)
def test_forward_mode_ignores_a_hook_that_is_not_linear_as_torch_does(name):
    f, reference = hooked(HOOKS[name])
    close(jax.jvp(f, (X,), (X,)), jax.jvp(reference, (X,), (X,)))


def test_such_a_hook_is_an_error_in_forward_mode_of_higher_order():
    f, _ = hooked(HOOKS["clips"])
    with pytest.raises(NO_DERIVATIVE, match=r"hook.*no forward mode"):
        jax.block_until_ready(jax.jit(jax.jacfwd(jax.jacfwd(f)))(X))


def test_a_linear_hook_counts_in_both_modes():
    f, reference = hooked(torch.neg)
    close([jax.jacfwd(f)(X), jax.jacrev(f)(X)], [-jax.jacrev(reference)(X)] * 2)


def reverse_only(change=lambda g: g):
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return (a * b).sin()

    @once_differentiable
    def backward(ctx, g):
        a, b = ctx.saved_tensors
        g = change(g) * (a * b).cos().conj()
        return g * b.conj(), g * a.conj()

    mine = function_of(forward, backward)
    return torch2jax(lambda a, b: (mine(a, b).cumsum(0), a.sum(), torch.ones(2)))


FORWARD = {
    "jvp": lambda f: lambda a, b: jax.jvp(f, (a, b), (b, a)),
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1)),
    "vmap of jacfwd": lambda f: lambda a, b: jax.vmap(jax.jacfwd(f), (None, 0))(a, b + X[:2, None]),
    "jvp of vmap": lambda f: lambda a, b: jax.jacfwd(jax.vmap(f, (None, 0)))(a, b + X[:2, None]),
    "complex": lambda f: lambda a, b: jax.jvp(f, (a + 0.2j, b + 0j), (b - 1j, 1j * a)),
}


@pytest.mark.filterwarnings("ignore:.*(loop|backward passes):torch2jax.errors.PerformanceWarning")
@pytest.mark.parametrize("name", FORWARD)
def test_forward_mode_by_backward_passes(name):
    reference = lambda a, b: (jnp.sin(a * b).cumsum(), a.sum(), jnp.ones(2))
    f, a, b = jax.jit(FORWARD[name](reverse_only())), normal(3), normal(3, seed=1)
    close([f(a, b), f(a, b)], [jax.jit(FORWARD[name](reference))(a, b)] * 2)


def test_many_backward_passes_warn_once():
    f = reverse_only()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for size in (3, 40, 40):
            jax.block_until_ready(jax.jvp(f, (normal(size),) * 2, (normal(size),) * 2))
    (warning,) = (w for w in caught if w.category is PerformanceWarning)
    assert "41 backward passes" in str(warning.message) and "MineBackward" in str(warning.message)


def test_backward_passes_that_clip_give_no_forward_mode():
    with pytest.raises(NO_DERIVATIVE, match="not linear"):
        jax.block_until_ready(jax.jvp(reverse_only(lambda g: g.clamp(-1, 1)), (X, X), (X, X)))
