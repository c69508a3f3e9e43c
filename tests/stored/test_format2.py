"""What users pickled with commit ae4238f still loads. `write_format2.py` wrote it."""

import pickle

import jax
import pytest
import torch
from stored.write_format2 import PICKLE, Tower, X
from support import close, tensor

from torch2jax import wrap_module

pytestmark = pytest.mark.host


@pytest.fixture
def stored():
    return pickle.loads(PICKLE.read_bytes())


def in_torch(autocast):
    """The value, and the gradient of its sum."""
    x = tensor(X, grad=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        y = Tower()(x)
    return y, torch.autograd.grad(y.sum(), x)[0]


@pytest.mark.parametrize("name", ["fuse", "autocast", "fused module", "autocast module", "scan"])
def test_a_pickled_function_keeps_its_options(stored, name):
    f = stored[name]
    if isinstance(f, tuple):
        apply, params, state = f
        f = lambda x: apply(params, state, x)[0]
    close([f(X), jax.grad(lambda x: f(x).sum())(X)], in_torch("autocast" in name))
    assert ("custom_call" in jax.jit(f).lower(X).as_text()) == ("fuse" not in name)


def test_the_stacked_keys_of_scan(stored):
    _, params, state = wrap_module(Tower(), scan="layers")
    assert params.keys() == stored["scan"][1].keys() == {"layers.*.weight", "layers.*.bias"}
    close([params, state], stored["scan"][1:])


def test_a_pickled_jax_function(stored):
    x = tensor(X, grad=True)
    y = stored["jax2torch"](x)
    close([y, *torch.autograd.grad(y.sum(), x)], [x.sin(), x.cos()])
