"""A scratch attribute, or a setting that is filled in once, stops neither fusion nor `vmap`."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import close, normal, tensor
from torch import nn

from torch2jax import torch2jax, wrap_module
from torch2jax.errors import ContractError, DerivativeWarning, StateWarning

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.host]
X = np.array([1.0, 3.0], np.float32)


class Policy(nn.Linear):
    """Like a policy of stable-baselines3, which keeps its distribution in a helper."""

    def __init__(self):
        super().__init__(2, 1)
        self.head = types.SimpleNamespace()

    def forward(self, x):
        self.head.dist = torch.distributions.Normal(super().forward(x), 1.0, validate_args=False)
        return self.head.dist.mean


class Classifier(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.config = types.SimpleNamespace(kind=None)

    def forward(self, x):
        if self.config.kind is None:
            self.config.kind = "single label"
        return super().forward(x) * len(self.config.kind)


class Grid(nn.Module):
    table = size = None

    def forward(self, x):
        if self.table is None or self.size != x.shape:
            self.table, self.size = torch.linspace(0, 1, len(x)), x.shape
        return x + self.table


class Decorated(nn.Module):
    @torch.autocast("cpu", enabled=False)  # It keeps the old settings in its attributes.
    def forward(self, x):
        return x.sin()


def called_as(net, how, **options):
    if how == "torch2jax":
        return torch2jax(net, **options)
    apply, params, state = wrap_module(net, **options)
    return lambda x: apply(params, state, x)[0]


@pytest.mark.parametrize("fuse", [False, "strict"])
@pytest.mark.parametrize("how", ["torch2jax", "wrap_module"])
@pytest.mark.parametrize("make", [Policy, Classifier, Grid, Decorated])
def test_it_is_fused_and_vectorised(make, how, fuse):
    net = make()
    f = called_as(net, how, fuse=fuse)
    gradient = jax.jit(jax.vmap(jax.value_and_grad(lambda x: f(x).sum())))
    for xs in (normal(3, 2), 2 * normal(3, 2)):
        ours = gradient(xs)
        close(f(xs[0]).sum(), ours[0][0])  # It meets whatever the vectorised call has left.
        rows = tensor(xs).requires_grad_()
        values = torch.stack([net(row).sum() for row in rows])
        close(ours, (values, torch.autograd.grad(values.sum(), rows)[0]))


def test_a_fused_call_leaves_the_attribute_and_follows_a_later_setting():
    net = Classifier()
    f = torch2jax(net, fuse="strict")
    f(X)
    assert net.config.kind is None
    net.config.kind = "other"
    close(f(X), net(tensor(X)))


def test_a_wrapped_reader_of_an_attribute_that_fusion_leaves_is_warned():
    box = types.SimpleNamespace(penalty=torch.zeros(()))
    torch2jax(lambda x: setattr(box, "penalty", x.sum()) or x + 0, fuse="strict")(X)
    with pytest.warns(StateWarning, match=r"sets box\.penalty, and lambda reads it"):
        torch2jax(lambda y: y + box.penalty)(X)


def previous_input(box, x):
    y, box.value = x * box.value, x
    return y


def first_input(box, x):
    box.other = x if box.other is None else box.other
    return box.other + x


def first_draw(box, x):
    box.other = torch.rand(2) if box.other is None else box.other
    return box.other + x


def longest_input(box, x):
    box.longest = max(box.longest, len(x))
    return x * box.longest


def collected(box, x):
    box.outputs["layer"] = x + 1
    return x


@pytest.mark.parametrize("fn", [previous_input, first_input, first_draw, longest_input, collected])
def test_what_matters_later_is_not_fused(fn):
    box = types.SimpleNamespace(value=torch.ones(2), other=None, longest=1, outputs={})
    with pytest.raises(ContractError, match=r"changes box\..*assume_pure=True"):
        torch2jax(lambda x: fn(box, x), fuse="strict")(X, rng=jax.random.key(0))


@pytest.mark.parametrize(
    ("keep", "category"),
    [(lambda x: x.detach()[:].clone(), StateWarning), (torch.clone, DerivativeWarning)],
)
def test_only_a_kept_tensor_with_a_derivative_can_cut_one(keep, category):
    class Verlet:
        reference = None

        def __call__(self, x):
            if self.reference is None or (x - self.reference).abs().max() > 0.25:
                self.reference = keep(x)
                self.pairs = ((self.reference[:, None] - self.reference) < 2.5).triu(1).nonzero().T
            return (x[self.pairs[0]] - x[self.pairs[1]]).square().sum()

    with pytest.warns((StateWarning, DerivativeWarning)) as caught:
        jax.jit(jax.grad(torch2jax(Verlet())))(jnp.arange(4.0)).block_until_ready()
    assert {warning.category for warning in caught} == {StateWarning, category}
