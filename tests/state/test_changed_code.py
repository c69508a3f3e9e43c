"""A fused function and a CUDA graph have their closure built in, so any change to it must show."""

import collections

import jax
import pytest
import torch
from support import close, normal, tensor
from torch import nn

from torch2jax import torch2jax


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
