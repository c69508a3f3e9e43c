"""Drawn stateful functions: each equals plain torch, or gives a warning that names its state."""

import collections
import random
import types
import warnings

import jax
import numpy as np
import pytest
import torch

from torch2jax import torch2jax, wrap_module
from torch2jax.errors import ContractError, StateWarning

pytestmark = pytest.mark.host
XS = np.array([[0.5, 1.5], [2.0, -1.0], [0.25, 3.0]], np.float32)

# Where the state lives: the code that sets it up, and the expression for it. Its name is `memo`.
HOMES = {
    "cell": ("memo = start", "memo"),
    "global": ("global memo; memo = start", "memo"),
    "dict": ("table = {'memo': start}", "table['memo']"),
    "list": ("memo = [start]", "memo[0]"),
    "deque": ("memo = collections.deque([start])", "memo[0]"),
    "object": (
        "box = types.SimpleNamespace(inner=Plain()); box.inner.memo = start",
        "box.inner.memo",
    ),
    "slots": ("box = Slotted(); box.memo = start", "box.memo"),
    "class": ("Plain.memo = start", "Plain.memo"),
    "library": ("library.memo = start", "library.memo"),
    "module": ("net = torch.nn.Identity(); net.memo = start", "net.memo"),
    "wrap_module": ("", "self.memo"),
    "function": ("helper = lambda: 0; helper.memo = start", "helper.memo"),
}
# How it changes: its first value, the statement, and the expression that reads it.
CHANGES = {
    "counter": ("1", "S += 1", "S"),
    "toggle": ("False", "S = not S", "(1 + S)"),
    "first call": ("True", "S = False", "(1 + S)"),
    "sum": ("torch.ones(())", "S = S + x.sum()", "S"),
    "in place": ("torch.ones(())", "S.add_(x.detach().sum())", "S.clone()"),
    "previous": ("torch.ones(2)", "S = x", "S"),
    "initialised": ("None", "S = x.sum() if S is None else S", "(1 if S is None else S)"),
    "from data": ("1.0", "S = x.sum().item()", "S"),
    "appended": ("[]", "S.append(1)", "(1 + len(S))"),
    "set": ("set()", "S.add(len(S))", "(1 + len(S))"),
    "array": ("np.ones(1)", "S[0] += 1", "float(S[0])"),
    "generator": ("random.Random(0)", "pass", "S.random()"),
    # These two are pure.
    "constant": ("2.0", "pass", "S"),
    "cache": ("{}", "pass", "S.setdefault('table', torch.arange(2.0) + 1)"),
}
PURE = "constant", "cache"
READS = {
    "before": "y = x.sin() * {read}; {change}",
    "after": "{change}; y = x.sin() * {read}",
    "on one branch": "{change}; y = x.sin() * ({read} if x[0] > 1 else 1)",
}


class Slotted:
    __slots__ = ("memo",)


def build(home, change, read):
    """A torch function with fresh state."""
    (setup, place), (start, statement, expression) = HOMES[home], CHANGES[change]
    body = READS[read].format(read=expression, change=statement).replace("S", place)
    scope = {"cell": "nonlocal memo; ", "global": "global memo; "}.get(home, "")
    source = f"""
def make(start):
    {setup}
    def fn(x):
        {scope}{body}; return y
    class Net(torch.nn.Module):
        def forward(self, x):
            {body if home == "wrap_module" else "pass"}; return y
    if {home != "wrap_module"}:
        return fn
    net = Net(); net.memo = start
    return net
made = make({start})
"""
    library = types.ModuleType("library")
    library.__file__ = "site-packages/library.py"
    names = {"collections": collections, "np": np, "random": random, "torch": torch, "types": types}
    names |= {"Plain": type("Plain", (), {}), "Slotted": Slotted, "library": library}
    exec(source, names)
    return names["made"]


def in_order(f, xs):
    return [f(x) for x in xs]


def chained(f, x):
    return f(f(f(x))).sum()


def torch_gradient(fn, xs):
    x = xs[1].requires_grad_()
    return torch.autograd.grad(chained(fn, x), x)


# Each is the program in JAX, and the same in plain torch.
TRANSFORMATIONS = {
    "eager": (in_order, in_order),
    "jit of each": (lambda f, xs: in_order(jax.jit(f), xs), in_order),
    "jit of all": (lambda f, xs: jax.jit(lambda xs: in_order(f, xs))(xs), in_order),
    "unused and equal": (
        lambda f, xs: jax.jit(lambda x: [f(x), f(x), f(x)][1:])(xs[1]),
        lambda f, xs: [f(xs[1]), f(xs[1]), f(xs[1])][1:],
    ),
    "scan": (lambda f, xs: list(jax.lax.map(f, xs)), in_order),
    "vmap": (lambda f, xs: list(jax.vmap(f)(xs)), in_order),
    "grad": (lambda f, xs: [jax.grad(lambda x: chained(f, x))(xs[1])], torch_gradient),
    "checkpoint": (
        lambda f, xs: [jax.jit(jax.grad(lambda x: chained(jax.checkpoint(f), x)))(xs[1])],
        torch_gradient,
    ),
}


def drawn(count):
    """Each axis is cycled through and shuffled by itself, so that no value is missed."""
    generator = random.Random(0)
    columns = []
    for axis in (HOMES, CHANGES, READS, TRANSFORMATIONS):
        columns.append((list(axis) * count)[:count])
        generator.shuffle(columns[-1])
    return list(zip(*columns, strict=True))


@pytest.mark.parametrize(("home", "change", "read", "transformation"), drawn(140))
def test_right_or_loud(home, change, read, transformation):
    ours, reference = TRANSFORMATIONS[transformation]
    expected = reference(build(home, change, read), torch.tensor(XS))
    fn = build(home, change, read)
    if home == "wrap_module":
        apply, params, state = wrap_module(fn)
        f = lambda x: apply(params, state, x)[0]
    else:
        f = torch2jax(fn)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            actual = jax.block_until_ready(ours(f, jax.numpy.asarray(XS)))
        except ContractError as error:
            assert change not in PURE and "memo" in str(error)
            return
    messages = [str(w.message) for w in caught if issubclass(w.category, StateWarning)]
    pairs = zip(actual, expected, strict=True)
    is_equal = all(np.allclose(a, e.detach(), rtol=1e-4, atol=1e-5) for a, e in pairs)
    if change in PURE:
        assert is_equal and not messages
    else:
        assert is_equal or any("memo" in message for message in messages), messages
