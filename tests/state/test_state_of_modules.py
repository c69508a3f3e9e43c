"""The contract on state, where `wrap_module` promises a pure function of the weights."""

import time
import types
import warnings

import jax
import numpy as np
import pytest
import torch
from support import close, tensor
from torch import nn

from torch2jax import torch2jax, wrap_module
from torch2jax.errors import ContractError, DerivativeWarning, StateWarning

pytestmark = pytest.mark.filterwarnings("error::torch2jax.errors.StateWarning")
X = np.array([1.0, 3.0], np.float32)
KEY = jax.random.key(0)


class ActNorm(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.shift, self.write = nn.Parameter(torch.zeros(())), write

    def forward(self, x):
        with torch.no_grad():
            self.write(self, x.mean())
        return x - self.shift


@pytest.mark.parametrize(
    "write",
    [
        lambda m, v: m.shift.copy_(v),
        lambda m, v: setattr(m.shift, "data", v),
        lambda m, v: setattr(m, "shift", nn.Parameter(v)),
    ],
)
def test_a_lost_write_to_a_parameter(write):
    apply, params, state = wrap_module(ActNorm(write))
    with pytest.warns(StateWarning, match=r"writes to params\['shift'\]"):
        apply(params, state, X)


class Growing(nn.Module):
    """Like dynamic RoPE: a buffer follows the longest input, and an attribute remembers which."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))
        self.longest = 1

    def forward(self, x):
        if len(x) > self.longest:
            self.longest, self.scale = len(x), torch.tensor(1 / len(x))
        return x * self.scale


@pytest.mark.parametrize("shapes", [None, lambda x: x])
def test_an_attribute_that_is_reset(shapes):
    apply, params, state = wrap_module(nn.Sequential(Growing()), output_shapes=shapes)
    apply(params, state, X[:1])
    with pytest.warns(StateWarning, match=r"self\[0\]\.longest, which is neither"):
        apply(params, state, X)


def test_a_trial_that_needs_data_has_the_real_weights_and_leaves_them_alone():
    class Checking(nn.Linear):
        def forward(self, x):
            assert self.bias.tolist() == [7.0, 7.0] and x.abs().max() < 10
            self.bias.data.add_(1)
            return super().forward(x)[: int(x.numel() + 0 * x.int().sum())]

    net = Checking(2, 2)
    net.bias.data.fill_(7)
    apply, params, state = wrap_module(net)
    with warnings.catch_warnings(action="ignore"):
        result = jax.jit(apply)(params, state, X)[0]
    close(result, net(tensor(X)))


def test_a_cache_of_the_weights_from_before_the_wrapping():
    class Caching(nn.Linear):
        cache = None

        def forward(self, x):
            self.cache = self.bias.exp() if self.cache is None else self.cache
            return x * self.cache

    net = Caching(2, 2)
    apply, params, state = wrap_module(net)
    close(apply(params, state, X)[0], net(tensor(X)))
    apply, params, state = wrap_module(net)
    with pytest.warns(StateWarning, match=r"reads self\.cache, which was computed"):
        apply(params, state, X)


def in_an_attribute(net, make):
    if net.cache is None:
        net.cache = make()
    return net.cache


def in_a_new_attribute(net, make):
    if not hasattr(net, "pair"):
        net.pair = 0, make()
    return net.pair[1]


def in_a_dict(net, make):
    if "key" not in net.table:
        net.table["key"] = make()
    return net.table["key"]


def in_a_helper(net, make):
    return in_an_attribute(net.helper, make)


class Keeping(nn.Linear):
    def __init__(self, keep, compute, needs_data=False):
        super().__init__(2, 2)
        self.register_buffer("frequencies", torch.ones(2))
        self.cache, self.table, self.helper = None, {}, types.SimpleNamespace(cache=None)
        self.keep, self.compute, self.needs_data = keep, compute, needs_data
        self.constant = torch.tensor(2.0)

    def forward(self, x):
        assert not self.needs_data or x.isfinite().all()
        return self.constant * super().forward(x) * self.keep(self, lambda: self.compute(self, x))


@pytest.mark.host
@pytest.mark.parametrize("needs_data", [False, True])
@pytest.mark.parametrize(
    ("keep", "label"),
    [
        (in_an_attribute, r"\.cache"),
        (in_a_new_attribute, r"\.pair"),
        (in_a_dict, r"\.table\['key'\]"),
        (in_a_helper, r"\.helper\.cache"),
    ],
)
def test_a_cache_of_the_weights_that_was_filled_without_a_graph(keep, label, needs_data):
    net = nn.Sequential(Keeping(keep, lambda net, x: net.bias.exp(), needs_data))
    with torch.no_grad():
        expected = net(tensor(X))
    apply, params, state = wrap_module(net)
    with pytest.warns(StateWarning, match=rf"reads self\[0\]{label}, which was computed"):
        close(apply(params, state, X)[0], expected)
    close(keep(net[0], None), net[0].bias.exp())


@pytest.mark.host
@pytest.mark.parametrize(
    "compute",
    [
        lambda net, x: torch.arange(2.0),
        lambda net, x: net.frequencies.cos(),
        # An initialisation from data, which is meant to stay.
        lambda net, x: (x * net.bias).mean(),
    ],
)
def test_other_tensors_from_before_the_wrapping_are_constants(compute):
    net = Keeping(in_an_attribute, compute)
    with torch.no_grad():
        expected = net(tensor(X))
    apply, params, state = wrap_module(net)
    close(apply(params, state, X)[0], expected)


@pytest.mark.parametrize("shapes", [None, lambda x: x])
def test_random_features_that_are_drawn_on_first_use(shapes):
    net = Keeping(in_an_attribute, lambda net, x: torch.rand(2, device=x.device))
    apply, params, state = wrap_module(net, output_shapes=shapes)
    with pytest.warns(StateWarning, match=r"changes self\.cache, which is neither"):
        apply(params, state, X, rng=KEY)


def test_a_buffer_that_a_number_initialises_behind_a_flag():
    class Scaled(nn.Module):
        is_ready = False

        def forward(self, x):
            if not self.is_ready:
                self.scale.copy_(x.std().item())
                self.is_ready = True
            return x * self.scale

    net = Scaled()
    net.register_buffer("scale", torch.ones(()))
    apply, params, state = wrap_module(net)
    with pytest.warns(StateWarning, match=r"changes self\.is_ready, which is neither"):
        apply(params, state, X)


def test_a_modules_helper_object_is_left_alone_while_another_thread_runs(busy_thread):
    class Configured(nn.Linear):
        def forward(self, x):
            time.sleep(0.01)
            self.config.kind = self.config.kind or "regression"
            return super().forward(x)

    busy_thread(lambda: None)
    net = Configured(2, 2)
    net.config = types.SimpleNamespace(kind=None)
    apply, params, state = wrap_module(net)
    jax.eval_shape(apply, params, state, X)
    assert net.config.kind is None
    close(apply(params, state, X)[0], net(tensor(X)))


def test_the_way_to_an_original_weight_is_named():
    class Helped(nn.Linear):
        def forward(self, x):
            return x + self.helper.bias

    net = Helped(2, 2)
    net.helper = types.SimpleNamespace(bias=net.bias)
    apply, params, state = wrap_module(net)
    with pytest.raises(ContractError, match=r"original module's 'bias' .*self\.helper\.bias"):
        apply(params, state, X)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_gradient_hook_on_a_parameter(register):
    net = nn.Linear(2, 2)
    getattr(net.weight, register)(torch.zeros_like)
    with pytest.warns(DerivativeWarning, match="'weight' has a gradient hook"):
        wrap_module(net)


@pytest.mark.host
@pytest.mark.parametrize("shapes", [None, lambda x: x])
def test_a_cache_of_the_weights_that_no_reset_reaches(shapes):
    net = Keeping(in_a_helper, lambda net, x: net.bias.exp())
    apply, params, state = wrap_module(net, output_shapes=shapes)
    with pytest.warns(StateWarning, match=r"keeps self\.helper\.cache.*Turn that cache off"):
        for _ in range(2):
            apply(params, state, X)


def test_an_attribute_that_one_method_sets_and_another_reads():
    class Regularised(nn.Module):
        def __init__(self):
            super().__init__()
            self.penalty = torch.zeros(())

        def forward(self, x):
            self.penalty = x.square().sum()
            return x

        def loss(self, y):
            return y.sum() + self.penalty

    net = Regularised()
    (forward, params, state), loss = wrap_module(net), wrap_module(net, method="loss")[0]
    y, state = forward(params, state, X)
    with pytest.warns(StateWarning, match=r"sets self\.penalty, and Regularised\.loss reads it"):
        loss(params, state, y)


@pytest.mark.parametrize("run", [lambda f: f, jax.jit])
def test_a_buffer_that_the_backward_pass_writes(run):
    class Measuring(nn.Linear):
        def note(self, gradient):
            self.largest.copy_(gradient.max())

        def forward(self, x):
            y = super().forward(x)
            if y.requires_grad:
                y.register_hook(self.note)
            return y

    net = Measuring(2, 2)
    net.register_buffer("largest", torch.zeros(()))
    apply, params, state = wrap_module(net)
    gradient = run(jax.grad(lambda params: apply(params, state, X)[0].sum()))
    with pytest.warns(StateWarning, match=r"writes to state\['largest'\] in its backward pass"):
        jax.block_until_ready(gradient(params))


@pytest.mark.parametrize("fuse", [False, "strict"])
def test_a_set_is_iterated_in_torchs_order(fuse):
    class Pick(nn.Module):
        def __init__(self):
            super().__init__()
            self.active = set(range(34))
            self.active -= set(range(29))

        def forward(self, x):
            return x[list(self.active)]

    net, x = Pick(), np.arange(40, dtype=np.float32)
    assert list(set(list(net.active))) != list(net.active)
    apply, params, state = wrap_module(net, fuse=fuse)
    for f in (torch2jax(net, fuse=fuse), lambda x: apply(params, state, x)[0]):
        close([f(x), f(x)], [net(tensor(x))] * 2)


@pytest.mark.parametrize("fuse", [False, "strict"])
def test_a_buffer_that_is_written_only_for_a_gradient(fuse):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.ones(()))

        def forward(self, x):
            if x.requires_grad:
                self.count.add_(1)
            return (x * self.count.clone()).sum()

    net = Counting()
    apply, params, state = wrap_module(net, fuse=fuse)
    close(apply(params, state, X)[0], net(tensor(X)))
    for _ in range(3):
        (value, state), _ = jax.value_and_grad(apply, 2, has_aux=True)(params, state, X)
        close([value, state["count"]], [net(tensor(X, grad=True)), net.count])
