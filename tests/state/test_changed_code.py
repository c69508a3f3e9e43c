"""A fused function and a CUDA graph have their closure built in, so any change to it must show."""

import collections
import warnings

import jax
import pytest
import torch
from support import close, normal, tensor
from torch import nn

from torch2jax import torch2jax
from torch2jax.errors import StateWarning


def network():
    def scale(x):
        return x * scale.factor

    class Signed(nn.Module):
        zero = 0.0

        def forward(self, x):
            return scale(x).copysign(torch.full_like(x, self.zero))

    scale.factor = 2.0
    return nn.Sequential(collections.OrderedDict(a=nn.Tanh(), b=Signed())), scale


def reorder(net, _):
    first = net.a
    del net.a
    net.a = first


CHANGES = {
    "a method": lambda net, _: setattr(type(net.b), "forward", lambda self, x: 5 * x),
    "a class": lambda net, _: setattr(net.a, "__class__", nn.Sigmoid),
    "an attribute of a function": lambda _, scale: setattr(scale, "factor", 3.0),
    "the order of layers": reorder,
    "the sign of zero": lambda net, _: setattr(type(net.b), "zero", -0.0),
}


@pytest.mark.parametrize("option", ["fuse", "cuda_graph"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_shows_in_the_next_eager_call(name, option):
    (net, scale), x = network(), normal(3)
    f = torch2jax(net, **{option: True})
    for _ in range(6):
        before = jax.block_until_ready(f(x))
    CHANGES[name](net, scale)
    expected = net(tensor(x))
    assert not torch.allclose(expected, tensor(before))
    close(f(x), expected)


@pytest.mark.parametrize("kind", [list, dict])
def test_an_item_of_a_long_container(kind):
    values = [1.0] * 5000 if kind is list else dict.fromkeys(range(5000), 1.0)
    f, x = torch2jax(lambda x: x * values[7], fuse="strict"), normal(3)
    close(f(x), x)
    values[7] = 5.0
    close(f(x), 5 * x)


class Anchored:
    def __init__(self, rate):
        self.rate, self.first_rate = rate, None

    def __call__(self, x):
        if self.first_rate is None:
            self.first_rate = self.rate * 1
        return x * self.rate / self.first_rate


@pytest.mark.parametrize("make", [float, torch.tensor])
def test_a_value_that_torch_would_have_remembered_is_named(make):
    model, x = Anchored(make(2.0)), normal(3)
    f = torch2jax(model, fuse="strict")
    with warnings.catch_warnings(action="error"):
        close([f(x), f(x)], [x, x])
    model.rate /= 2
    with pytest.warns(StateWarning, match=r"fills in .*first_rate on first use.*once in torch"):
        f(x)
    model(torch.ones(3))
    with warnings.catch_warnings(action="error"):
        f = torch2jax(model, fuse="strict")
        close(f(x), x)
        model.rate /= 2
        close(f(x), x / 2)
