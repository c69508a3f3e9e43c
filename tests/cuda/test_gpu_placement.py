"""New tensors land on the call's device, whatever the trial run saw and wherever it ran."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from on_gpus import gpu, jax_device, on, put, run
from support import close, normal, tensor
from torch import nn

from torch2jax import torch2jax, wrap_module
from torch2jax._devices.placement import DefaultDevice

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("two_gpus")]

X, STEPS = np.array([1.0, 2.0, 4.0], np.float32), np.arange(3.0, dtype=np.float32)


class Caching(nn.Module):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(3.0, device=x.device)
        return x + self.table


def caching_in_a_library():
    table = functools.cache(lambda: torch.arange(3.0))
    return torch2jax(lambda x: x + table())


def caching_module():
    apply, params, state = wrap_module(Caching())
    return lambda x: apply(params, state, x)[0]


@pytest.mark.parametrize(
    "make", [lambda: torch2jax(Caching()), caching_in_a_library, caching_module]
)
@pytest.mark.parametrize("places", [(1, 0, "cpu"), ("cpu", 1), (0, "cpu", 1)], ids=str)
def test_a_cached_table_serves_every_device(make, places):
    f = make()
    with on(0):
        for index in places:
            for _ in range(3):
                close(jax.jit(f)(put(X, index)), X + STEPS)
        both = jax.pmap(f, devices=[jax_device(0), jax_device(1)])(np.stack([X, X]))
    close(both, np.stack([X + STEPS] * 2))


@pytest.mark.parametrize("how", ["device", "name", "mesh"])
def test_the_trial_runs_where_jax_would_run_the_call(how):
    weight = torch.eye(3)

    def fn(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x[None] @ weight

    cpu = jax_device("cpu")
    contexts = {
        "device": lambda: jax.default_device(cpu),
        "name": lambda: jax.default_device("cpu"),
        "mesh": lambda: jax.set_mesh(jax.sharding.Mesh([cpu], "i")),
    }
    with on(0), contexts[how]():
        result = jax.jit(torch2jax(fn))(X)
    assert result.dtype == jnp.bfloat16
    close(result, X[None])


class Hidden:
    """A flag that no scan of the closure can see."""

    def __init__(self):
        self.read = (flag := bytearray(1)).hex
        self.set = functools.partial(flag.__setitem__, 0, 1)


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.vmap, lambda f: jax.grad(lambda x: f(x).sum())]
)
@pytest.mark.parametrize("extra", [lambda: torch.ones(3), lambda: torch.ones(3, device="cuda:0")])
def test_a_path_that_no_earlier_call_took(transform, extra):
    flag = Hidden()
    fn = lambda x: x * (2 * extra()).sum() * extra() if flag.read() == "01" else x * x
    f, x = jax.jit(transform(torch2jax(fn))), put(np.stack([X, X]), 1)
    for reference in (lambda x: x * x, lambda x: 6 * x):
        for _ in range(3):
            close(f(x), transform(reference)(put(x, "cpu")))
        flag.set()


def test_a_function_with_a_side_effect_is_never_repeated():
    flag, calls = Hidden(), []

    def fn(x):
        calls.append(1)
        return x + torch.ones(3) if flag.read() == "01" else x

    f = jax.jit(torch2jax(fn, has_side_effect=True))
    for _ in range(3):
        close(run(1, f, X), X)
    flag.set(), calls.clear()
    close(run(1, f, X), X + 1)
    assert calls == [1]


def test_a_named_gpu_means_the_calls_own():
    f = torch2jax(lambda x: x + torch.zeros(3, device="cuda:0").device.index)
    with on(0):
        close([jax.jit(f)(put(X, index)) for index in (1, 0, 1)], [X + 1, X, X + 1])


def test_the_mode_is_dropped_once_a_call_has_had_no_use_for_it(monkeypatch):
    net = nn.Linear(3, 3).to(gpu(1))
    f = torch2jax(lambda x: net(x) + torch.arange(3.0, device=x.device))
    expected = run(1, f, X)
    monkeypatch.setattr(DefaultDevice, "__enter__", lambda _: pytest.fail("the mode was entered"))
    close(run(1, f, X), expected)


@pytest.mark.parametrize("how", ["grad", "backward"])
def test_a_backward_pass_that_the_function_runs_itself(how):
    weight = torch.arange(3.0)

    class Noisy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * weight)
        backward = staticmethod(lambda ctx, g: g * weight + torch.ones(3) + torch.rand_like(g) / 8)

    def fn(x):
        x = x.detach().requires_grad_()
        total = Noisy.apply(x).sum()
        if how == "grad":
            return torch.autograd.grad(total, x)[0]
        total.backward()
        return x.grad

    f = torch2jax(fn)
    with on(1):
        first, again, other = (np.asarray(f(X, rng=jax.random.key(k))) for k in (0, 0, 1))
    close(first, again, tol=0)
    assert not np.array_equal(first, other) and np.all(np.abs(first - STEPS - 17 / 16) <= 1 / 16)


@pytest.mark.parametrize("index", [0, 1])
def test_compiled_code_that_makes_a_tensor_is_one_graph(index):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    fn = lambda x: ((x.sin() + torch.arange(3)).relu() * torch.tensor(2.0)).cos()
    f = torch2jax(torch.compile(fn, backend=backend, fullgraph=True))
    for _ in range(3):
        close(run(index, f, X), fn(tensor(X)))
    assert len(graphs) == 1


@pytest.mark.parametrize("how", ["key", "two_gpus"])
def test_cuda_graphs_are_refused_where_they_cannot_work(how):
    f = torch2jax(torch.compile(lambda x: x + 1, mode="reduce-overhead"))
    with on(0), pytest.raises(Exception, match=r"CUDA graphs.*mode='default'"):
        if how == "key":
            f(X, rng=jax.random.key(0))
        jax.pmap(f, devices=[jax_device(0), jax_device(1)])(np.stack([X, X])).block_until_ready()


def test_a_call_on_another_kind_of_device_than_the_trials_is_observed_again():
    def fn(x):
        return x * 2 if x.is_cuda else x.mul_(2) * 1

    x = put(X.copy(), "cpu")
    with on(0):
        for _ in range(3):
            close((jax.jit(torch2jax(fn))(x), x), (2 * X, X))


def test_a_trial_with_data_runs_on_one_shards_rows():
    def fn(x):
        if len(x) > 4:
            raise torch.OutOfMemoryError(f"{len(x)} rows do not fit")
        return x * (x.sum().item() > 0)

    mesh = jax.sharding.Mesh([jax_device(0), jax_device(1)], "i")
    x = jax.device_put(np.ones((8, 3), np.float32), jax.NamedSharding(mesh, jax.P("i")))
    with on(0):
        close(jax.jit(torch2jax(fn, batch_axes=0))(x), x)


def test_a_trial_that_runs_out_of_memory_is_not_tried_again():
    attempts = functools.cache(list)  # The trial's copy of the closure shares this.

    def fn(x):
        attempts().append(x.sum().item())
        raise torch.OutOfMemoryError("too large")

    with pytest.raises(torch.OutOfMemoryError, match="too large"):
        run(0, torch2jax(fn), X)
    assert len(attempts()) == 1


RNNS = {
    "lstm": lambda: nn.LSTM(4, 3, 2, bidirectional=True, batch_first=True),
    "gru": lambda: nn.GRU(4, 3, 2, dropout=0.5),
    "relu": lambda: nn.RNN(4, 3, nonlinearity="relu", bias=False),
    "packed": lambda: nn.GRU(4, 3, bidirectional=True),
}


@pytest.mark.parametrize("name", RNNS)
def test_derivatives_of_an_rnn_in_eval_mode(name):
    rnn, x, v = RNNS[name]().eval(), normal(3, 2, 4), normal(3, 2, 4, seed=1)

    def fn(x):
        if name != "packed":
            output, state = rnn(x)
            return output.sin().sum() + state[-1].square().sum()
        output, state = rnn(nn.utils.rnn.pack_padded_sequence(x, [3, 2]))
        return (output.data.sin().sum(1) * torch.arange(5)).sum() + state.square().sum()

    value, gradient = torch.autograd.functional.vjp(fn, tensor(x))
    curvature = torch.autograd.functional.hvp(fn, tensor(x), tensor(v))[1]
    rnn.to(gpu(0))
    f = torch2jax(fn)
    with on(0):
        for _ in range(2):
            close(jax.value_and_grad(f)(x), (value, gradient))
        close(jax.jvp(f, (x,), (v,)), (value, (gradient * tensor(v)).sum()))
        close(jax.jvp(jax.grad(f), (x,), (v,))[1], curvature, tol=1e-4)
