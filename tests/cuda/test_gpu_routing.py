"""Each call runs on XLA's device, and what the function closes over follows it there."""

import copy
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from on_gpus import HOST, gpu, on, run
from support import close, normal, tensor
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch2jax import torch2jax, wrap_module
from torch2jax._devices import replicas

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("two_gpus")]

HOMES = pytest.mark.parametrize("home", [HOST, gpu(1)], ids=["host", "gpu1"])


@pytest.fixture
def x():
    return normal(6, 4)


@pytest.fixture
def made(monkeypatch):
    """Each replica that is made, as its device, its shape and a weak reference to it."""
    made, make = [], replicas.Replicas.make

    def spy(*args):
        replica = make(*args)
        made.append((replica.device, tuple(replica.shape), weakref.ref(replica)))
        return replica

    monkeypatch.setattr(replicas.Replicas, "make", spy)
    return made


def moved(module, device):
    """A copy on `device`."""
    return copy.deepcopy(module).to(device)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 10))


def value_and_grad(fn, x):
    """In plain torch, on the host."""
    t = tensor(x, grad=True)
    y = fn(t)
    return y, torch.autograd.grad(y, t)[0]


def agrees_everywhere(fn, reference, x, order=(1, 0, 1)):
    f, expected = torch2jax(fn), value_and_grad(reference, x)
    for index in order:
        close(run(index, f, x), expected[0])
        close(run(index, jax.value_and_grad(f), x), expected)


def loss_over(net):
    return lambda x: (net(x) - torch.zeros(10)).square().mean()


@pytest.mark.parametrize("first", [1, 0])
@pytest.mark.parametrize("declared", [False, True], ids=["traced", "output_shapes"])
def test_a_loss_over_a_network_on_one_gpu_runs_on_every_gpu(x, first, declared):
    net = network()
    loss = loss_over(there := moved(net, gpu(1)))
    with pytest.raises(RuntimeError, match="same device"):
        loss(tensor(x).to(gpu(1)))
    f = torch2jax(loss, output_shapes=torch.Size([]) if declared else None)
    expected = value_and_grad(loss_over(net), x)
    for index in (first, 0, 1):
        close(run(index, f, x), expected[0])
        close(run(index, jax.value_and_grad(f), x), expected)
    assert all(p.device == gpu(1) and p.grad is None for p in there.parameters())


@HOMES
def test_transformations_of_a_routed_function(x, home):
    net = network()
    f, plain = torch2jax(loss_over(moved(net, home))), loss_over(net)
    row, tangent = x[0], x[1]
    with on(0):
        close(jax.vmap(f)(x), torch.stack([plain(t) for t in tensor(x)]))
        close(jax.jvp(f, (row,), (tangent,))[1], value_and_grad(plain, row)[1] @ tensor(tangent))
        close(jax.hessian(f)(row), torch.autograd.functional.hessian(plain, tensor(row)))


def test_a_wrapped_module_needs_no_replicas(x, made):
    net = network()
    apply, params, state = wrap_module(moved(net, gpu(1)))
    grads = run(0, jax.grad(lambda p: apply(p, state, x)[0].sum()), params)
    net(tensor(x)).sum().backward()
    close(dict(grads), {name: p.grad for name, p in net.named_parameters()})
    assert made == []


FACTORIES = {
    "arange": lambda: torch.arange(4),
    "tensor": lambda: torch.tensor([1.0, 2.0, 3.0, 4.0]),
    "as_tensor": lambda: torch.as_tensor(np.arange(4, dtype=np.float32)),
    "from_numpy": lambda: torch.from_numpy(np.arange(4, dtype=np.float32)),
    "legacy": lambda: torch.Tensor([1, 2, 3, 4]),
    "own_generator": lambda: torch.randn(4, generator=torch.Generator().manual_seed(0)),
    "normal": lambda: torch.normal(2.0, 0.0, (4,), generator=torch.Generator()),
    "module": lambda: nn.LayerNorm(4).weight,
}


@pytest.mark.parametrize("make", FACTORIES.values(), ids=FACTORIES)
def test_tensors_made_inside_meet_the_arguments(x, make):
    fn = lambda x: (x * make()).sin().sum()
    agrees_everywhere(fn, fn, x, order=(1, 0))


def test_new_tensors_land_on_the_calls_device_whatever_the_default(x):
    seen = []

    def fn(x):
        seen[:] = torch.zeros(1).device, torch.zeros(1, device="cpu").device
        return x + 1

    f = torch2jax(fn)
    with torch.device(gpu(0)):
        close(run(1, f, x), x + 1)
        assert torch.zeros(1).device == gpu(0)
    assert seen == [gpu(1), HOST]


def test_a_table_cached_on_one_gpu_serves_another(x):
    cache = {}

    def fn(x):
        if "table" not in cache:
            cache["table"] = torch.arange(4.0) + 0 * x.detach()[0]
        return (x * cache["table"]).sum()

    agrees_everywhere(fn, lambda x: (x * torch.arange(4.0)).sum(), x)


def test_state_left_on_one_gpu_serves_another(x):
    state = {"total": torch.zeros(6, 4, device=gpu(1))}

    def fn(x):
        state["total"] = state["total"] + x
        return state["total"]

    f = torch2jax(fn, has_side_effect=True)
    for count, index in enumerate((1, 0, 1), 1):
        close(run(index, f, x), count * x)


# Replicas


@HOMES
def test_replicas_are_made_once_for_each_device(x, home, made):
    net = moved(network(), home)
    f = torch2jax(loss_over(net))
    for index in (0, 1, 0, 1):
        run(index, f, x)
        run(index, f, x[:2])
    wanted = [(d, tuple(p.shape)) for d in (gpu(0), gpu(1)) if d != home for p in net.parameters()]
    assert [replica[:2] for replica in made] == wanted


def in_place(p):
    with torch.no_grad():
        p.mul_(2)


def new_data(p):
    p.data = p.data * 2


def another_view(p):
    p.data = p.data.t()


def step(**options):
    def update(p):
        p.grad = torch.ones_like(p)
        torch.optim.SGD([p], lr=0.5, **options).step()

    return update


class ThroughData(torch.optim.Optimizer):
    def step(self):
        self.param_groups[0]["params"][0].data.add_(1)


UPDATES = {
    "in_place": in_place,
    "new_data": new_data,
    "another_view": another_view,
    "optimizer": step(foreach=False),
    "fused_optimizer": step(fused=True),
    "optimizer_through_data": lambda p: ThroughData([p], {}).step(),
}


@HOMES
@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_replicas_follow_their_original(x, home, update, made):
    reference = nn.Parameter(torch.randn(4, 4))
    w = nn.Parameter(reference.detach().to(home, copy=True))
    bias = torch.ones(4, device=home)
    f = torch2jax(lambda x: x @ w + bias)
    for _ in range(3):
        for index in (0, 1):
            close(run(index, f, x), tensor(x) @ reference + 1)
        made.clear()
        update(w)
        update(reference)
    run(0, f, x)
    assert [replica[:2] for replica in made] == [(gpu(0), (4, 4))]


@pytest.mark.parametrize("size", [4, 100_000])
def test_uncounted_writes_to_a_host_tensor_are_noticed(x, size):
    w = torch.randn(size)
    f = torch2jax(lambda x: x * w[:4])
    for write in (lambda: w.data.add_(1), lambda: np.negative(w.numpy(), out=w.numpy()), list):
        close(run(0, f, x), tensor(x) * w[:4])
        write()


def test_increment_version_announces_an_uncounted_write_on_a_gpu(x):
    w = torch.ones(4, device=gpu(1))
    f = torch2jax(lambda x: x * w)
    close(run(0, f, x), x)
    w.data.add_(1)
    torch.autograd.graph.increment_version(w)
    close(run(0, f, x), 2 * x)


@HOMES
def test_replicas_follow_batch_norm_that_is_trained_in_torch(x, home):
    reference = nn.BatchNorm1d(4).eval()
    norm = moved(reference, home)
    f = torch2jax(lambda x: norm(x))
    for _ in range(2):
        close(run(0, f, x), reference(tensor(x)))
        for module, device in ((reference, HOST), (norm, home)):
            module.train()(tensor(x).to(device) + 3)
            module.eval()


def test_a_call_that_breaks_the_habit_of_those_before_it(x):
    w, other = torch.ones(4), torch.full((4,), 3.0)
    hidden = functools.cache(bytearray(1).copy)  # No scan of the closure sees what this holds.

    def fn(x):
        y = x.clone().mul_(w)
        if hidden()[0] == 1:
            w.mul_(2)
        return y.mul_(other) if hidden()[0] == 2 else y

    f = torch2jax(fn)
    for path, scale in [(0, 1)] * 3 + [(1, 1)] + [(0, 2)] * 3 + [(2, 6)]:
        hidden()[0] = path
        close(run(0, f, x), scale * x)
    close(w, np.full(4, 2))


def test_the_network_can_move_after_tracing(x):
    net = network()
    f = torch2jax(loss_over(there := moved(net, gpu(0))))
    for device in (gpu(1), HOST, gpu(0)):
        close(run(0, f, x), loss_over(net)(tensor(x)))
        there.to(device)


def alive(made):
    gc.collect()
    return sum(replica() is not None for *_, replica in made)


def test_replicas_are_freed_with_the_wrapper(x, made):
    net = network()
    f = torch2jax(loss_over(net))
    for index in (0, 1):
        run(index, f, x)
    assert alive(made) == 8
    del f
    gc.collect()
    assert alive(made) == 0


def test_a_replica_is_freed_with_its_original(x, made):
    held = [torch.ones(4)]
    f = torch2jax(lambda x: x * held[0])
    for scale in map(float, range(2, 12)):
        run(0, f, x)
        held[0] = torch.full((4,), scale)
        close(run(0, f, x), scale * x)
    # The latest few observations of the function hold the tensors that they saw.
    assert len(made) > 10 and alive(made) <= 6


# Writes to what the function closes over


@HOMES
@pytest.mark.parametrize("declared", [False, True], ids=["traced", "output_shapes"])
def test_batch_norm_statistics_are_written_back_once_a_call(x, home, declared):
    reference = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(4, 4), nn.BatchNorm1d(4))))
    net = moved(reference, home)
    loss = lambda net: lambda x: net(x).sin().sum()
    f = torch2jax(loss(net), output_shapes=torch.Size([]) if declared else None)
    with on(0):
        jax.eval_shape(f, x)
    close(list(net.buffers()), list(reference.buffers()))
    for index in (0, 1, 0):
        close(run(index, f, x + index), loss(reference)(tensor(x + index)))
        close(list(net.buffers()), list(reference.buffers()))
    close(run(0, jax.value_and_grad(f), x), value_and_grad(loss(reference), x))
    close(list(net.buffers()), list(reference.buffers()))
    assert all(buffer.device == home for buffer in net.buffers())


def test_one_gpus_write_back_leaves_anothers_graph_usable(x):
    reference = nn.BatchNorm1d(4)
    norm = moved(reference, gpu(1))
    f = torch2jax(lambda x: norm(x).sin().sum())
    pullbacks = [run(index, jax.vjp, f, x)[1] for index in (1, 0)]
    expected = value_and_grad(lambda x: reference(x).sin().sum(), x)[1]
    for index, pullback in zip((1, 0), pullbacks, strict=True):
        close(run(index, pullback, jnp.float32(1)), expected)


def test_tracing_on_real_values_leaves_no_trace_in_a_replica(x):
    total = torch.zeros(4, device=gpu(1))

    def fn(x):
        total.add_(x[0])
        return x * total if x.abs().sum() > 0 else x

    f = torch2jax(fn)
    close(run(0, f, x), x * x[0])
    close(total, x[0])


WRITES = {
    "method": lambda t, x: t.add_(x),
    "view": lambda t, x: t[:].add_(x),
    "data": lambda t, x: t.data.add_(x),
    "set_data": lambda t, x: setattr(t, "data", t + x),
    "set_item": lambda t, x: t.__setitem__(slice(None), t + x),
    "out": lambda t, x: torch.add(t, x, out=t),
}


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_reach_the_original(x, write, first):
    total = torch.zeros(4, device=gpu(1))

    def fn(x):
        write(total, x)
        return total * 1

    f = torch2jax(fn)
    for count, index in enumerate((first, 0, 1, 0), 1):
        close(run(index, f, x[0]), count * x[0])
        close(total, count * x[0])
        assert total.device == gpu(1)


def test_a_write_before_an_error_stands(x):
    reference = nn.BatchNorm1d(4)
    norm = moved(reference, gpu(1))

    def fn(x):
        y = norm(x)
        if x.sum() > 100:
            raise ValueError("too large")
        return y

    f = torch2jax(fn)
    run(0, f, x)
    with pytest.raises(ValueError, match="too large"):
        run(0, f, x + 100)
    run(0, f, x)
    for batch in (x, x + 100, x):
        reference(tensor(batch))
    close(list(norm.buffers()), list(reference.buffers()))


def test_a_write_is_seen_on_the_host_within_the_call(x):
    total = torch.zeros(4)

    def fn(x):
        total.add_(x)
        total.numpy()[0] += 1
        return x + total

    expected = np.array(x[0]) + np.eye(4, dtype=np.float32)[0]
    close(run(0, torch2jax(fn, output_shapes=torch.Size([4])), x[0]), x[0] + expected)
    close(total, expected)


def test_gradients_pass_through_a_write_to_a_host_tensor(x):
    def fn(x):
        scratch = torch.from_numpy(np.zeros((), np.float32))
        scratch[...] = x.sin().sum()
        return scratch

    agrees_everywhere(fn, fn, x)


def test_writing_to_one_of_two_captured_views_is_refused(x):
    whole = torch.zeros(4)
    part = whole[:2]

    def fn(x):
        whole.add_(x)
        return part * 1

    with pytest.raises(Exception, match="separate copies"):
        run(0, torch2jax(fn), x[0])


@HOMES
def test_the_function_can_differentiate_captured_weights(x, home):
    def sharpness(net):
        def fn(x):
            with torch.enable_grad():
                grads = torch.autograd.grad(net(x).sum(), net.parameters(), create_graph=True)
            return sum(g.square().sum() for g in grads)

        return fn

    net = network()
    agrees_everywhere(sharpness(moved(net, home)), sharpness(net), x, order=(0, 1))


def test_backward_inside_accumulates_on_the_original(x):
    w = nn.Parameter(torch.ones(4))

    def fn(x):
        (w * x).sum().backward()
        return x

    f = torch2jax(fn, has_side_effect=True)
    for count, index in enumerate((0, 1, 0), 1):
        run(index, f, x[0])
        close(w.grad, count * x[0])


@HOMES
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.LBFGS])
def test_an_optimizer_inside_steps_where_its_weights_live(x, home, kind):
    def training(net):
        optimizer = kind(net.parameters(), lr=0.01)

        def fn(x):
            def closure():
                optimizer.zero_grad()
                loss = net(x).square().mean()
                loss.backward()
                return loss

            optimizer.step(closure) if kind is torch.optim.LBFGS else (closure(), optimizer.step())
            return net(x).detach()

        return fn

    net = nn.Linear(4, 2)
    there = moved(net, home)
    shape = torch.Size([6, 2]) if kind is torch.optim.LBFGS else None
    f = torch2jax(training(there), has_side_effect=True, output_shapes=shape)
    plain = training(net)
    for index in (0, 1, 0):
        close(run(index, f, x), plain(tensor(x)), tol=1e-3)
    close(list(there.parameters()), list(net.parameters()), tol=1e-3)


@HOMES
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
def test_a_torchscript_module(x, home):
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 10))
    script = torch.jit.script(moved(net, home))
    agrees_everywhere(loss_over(script), loss_over(net), x, order=(0, 1))
    assert script.state_dict()["1.running_mean"].abs().sum() > 0


# Backward passes that run the user's Python


@HOMES
def test_a_custom_backward_is_routed_too(x, home):
    def scaled_by(w):
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * w

            @staticmethod
            def backward(ctx, grad):
                return grad * w + torch.zeros(4)

        return lambda x: Scale.apply(x).sin().sum()

    w = torch.randn(4)
    agrees_everywhere(scaled_by(w.to(home)), scaled_by(w), x)


@HOMES
def test_torch_checkpoint_recomputes_with_the_replicas(x, home):
    net = network()
    there = moved(net, home)
    fn = lambda x: checkpoint(there, x, use_reentrant=False, preserve_rng_state=False).sum()
    agrees_everywhere(fn, lambda x: net(x).sum(), x)


# Deliberate moves


class HostScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(w)
        return torch.from_numpy(x.detach().numpy() * w.numpy())

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.numpy() * ctx.saved_tensors[0].numpy()), None


MOVES = {
    "to_the_host": lambda x, w: x.cpu() @ w,
    "and_back": lambda x, w: (x.cpu() @ w).to(x.device) + x,
    "and_not_back": lambda x, w: x.cpu() @ w + x,
    "beside_a_new_tensor": lambda x, w: x.cpu() + torch.ones(4),
    "to_the_weights_device": lambda x, w: x.to(w.device) @ w,
    "to_the_weight": lambda x, w: x.to(w) @ w,
    "the_weight_to_x": lambda x, w: x @ w.to(x),
    "the_weight_to_the_host": lambda x, w: x.cpu() @ w.cpu(),
    "in_place_on_the_host": lambda x, w: x.cpu().clone().mul_(torch.arange(4)),
    "through_numpy": lambda x, w: x * torch.from_numpy(w.numpy().sum(0)),
    "new_tensor_to_numpy": lambda x, w: x * float(torch.arange(4).numpy().sum()),
    "indexed_by_x": lambda x, w: w[x.argmax(1)] * x,
    "inside_torch_vmap": lambda x, w: torch.vmap(lambda row: row * x[0])(w),
    "custom_function": lambda x, w: HostScale.apply(x.cpu(), w[0].cpu()),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_deliberate_moves_still_work(x, move):
    w = torch.randn(4, 4)
    fn = lambda x: move(x, w).sin().sum()
    agrees_everywhere(fn, fn, x, order=(1, 0))


def test_work_sent_to_the_host_is_done_there(x, made):
    w, seen = torch.randn(4, 4), []

    def fn(x):
        y = x.cpu() @ w
        seen[:] = [y.device]
        return y

    close(run(1, torch2jax(fn), x), tensor(x) @ w)
    assert seen == [HOST]
    assert made == []


def test_a_model_split_over_two_gpus(x):
    net = network()
    first, last = moved(net[0], gpu(0)), moved(net[2], gpu(1))
    fn = lambda x: last(first(x.to(gpu(0))).tanh().to(gpu(1))).sum()
    agrees_everywhere(fn, lambda x: net(x).sum(), x, order=(0, 1))


def test_an_operand_that_must_be_on_the_host_stays_there(x):
    lengths = torch.tensor([6, 4, 2, 1])
    fn = lambda x: nn.utils.rnn.pack_padded_sequence(x, lengths).data.sin().sum()
    close(run(1, torch2jax(fn), x), fn(tensor(x)))


@pytest.mark.parametrize("elsewhere", [HOST, gpu(0)], ids=["host", "gpu0"])
def test_results_left_on_another_device_are_fetched(x, elsewhere):
    w = torch.arange(3.0).to(elsewhere)
    f = torch2jax(lambda x: (x.sin().to(elsewhere), w, x.argmax().to(elsewhere)))
    close(run(1, f, x), (jnp.sin(x), jnp.arange(3.0), x.argmax()))
    close(run(1, jax.grad(lambda x: f(x)[0].sum()), x), jnp.cos(x))


def test_other_errors_pass_through_routing(x):
    w = torch.ones(5, 5)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        run(0, torch2jax(lambda x: x @ w), x)
