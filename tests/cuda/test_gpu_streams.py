"""What the runner asks of `torch.cuda`, recorded by a stand-in. No GPU is involved."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stand_in
import torch
from ffi_frame import HandlerError
from stand_in import HOST, gpu
from support import close, normal, tensor

from torch2jax import torch2jax
from torch2jax._devices import streams
from torch2jax._modes import locks

pytestmark = pytest.mark.host

BEFORE, AFTER = ("wait", "xla1", "default1"), ("wait", "default1", "xla1")


@pytest.fixture
def x():
    return normal(3, 4)


def warmed(machine, f, *args, **kwargs):
    """The second call's result. The log holds only that call, without XLA's own launches."""
    with machine.on(1):
        f(*args, **kwargs)
        machine.reset()
        result = f(*args, **kwargs)
    machine.log[:] = [event for event in machine.log if event[-1] != "xla"]
    return result


def test_a_plain_call_is_two_waits_around_its_launches(machine, x):
    close(warmed(machine, torch2jax(torch.sin), x), jnp.sin(x))
    launches = [("launch", "xla1", op) for op in ("aten.sin.default", "aten.copy_.default")]
    assert machine.log == [BEFORE, *launches, AFTER]


def test_cuda_is_started_once_and_each_stream_is_wrapped_once(machine, x):
    f = torch2jax(torch.sin, output_shapes=torch.Size([3, 4]))
    for index in (1, 0, 1, 0):
        with machine.on(index):
            f(x)
    assert machine.log[0] == ("init",) and len(machine.events("init")) == 1
    assert machine.events("wrap") == [(stand_in.xla_stream(i), i) for i in (1, 0)]


def test_a_torch_without_gpus_is_explained(machine, x):
    machine.cuda.available = False
    with machine.on(0), pytest.raises(HandlerError, match=r"cannot use one.*JAX_PLATFORMS=cpu"):
        torch2jax(torch.sin, output_shapes=torch.Size([3, 4]))(x)


def test_a_bare_cuda_is_the_calls_device_in_tracing_too(machine, x):
    seen = []
    with machine.on(1):
        torch2jax(lambda x: seen.append(machine.cuda.current_device()) or x + 1)(x)
    assert seen == [1, 1] and machine.cuda.current_device() == 0


@pytest.mark.parametrize("on_error", ["raise", "nan"])
def test_an_error_restores_the_thread_and_still_orders_the_streams(machine, x, on_error):
    cuda, inside = machine.cuda, []

    def fn(x):
        inside.append((cuda.current_device(), cuda.current_stream(1).name))
        x.sin()
        raise ArithmeticError("no good")

    f = torch2jax(fn, output_shapes=torch.Size([3, 4]), on_error=on_error)
    side = cuda.named_stream("side", 1)
    with cuda.device(2), cuda.stream(side), machine.on(1):
        if on_error == "raise":
            with pytest.raises(ArithmeticError, match="no good"):
                f(x)
        else:
            with pytest.warns(RuntimeWarning, match="no good"):
                assert np.isnan(f(x)).all()
        assert (cuda.current_device(), cuda.current_stream(1)) == (2, side)
    assert inside == [(1, "xla1")]
    assert set(machine.log[-2:]) == {AFTER, ("wait", "side", "xla1")}
    assert ("wait", "xla1", "side") in machine.log


def test_plain_calls_never_sync(machine, x):
    net, on_host = torch.nn.Linear(4, 4).to(gpu(0)), torch.ones(4)
    calls = {
        "routed": (torch2jax(lambda x: net(x) * on_host + torch.zeros(4)), {}),
        "narrowed": (torch2jax(lambda x: x.argmax(1)), {}),
        "vmapped": (jax.vmap(torch2jax(torch.sin)), {}),
        "key_unused": (torch2jax(torch.sin), {"rng": jax.random.key(0)}),
    }
    syncs = {}
    for name, (f, kwargs) in calls.items():
        warmed(machine, f, x, **kwargs)
        syncs[name] = machine.events("sync")
        assert machine.events("launch")
    assert syncs == dict.fromkeys(calls, [])  # noqa: RUF024


def test_a_gradient_syncs_once_to_read_its_ticket_and_runs_one_forward(machine, x):
    f = torch2jax(lambda x: x.sin().sum())
    close(warmed(machine, jax.grad(f), x), jnp.cos(x))
    ops = [op for _, op in machine.events("launch")]
    assert machine.events("sync") == [("xla1",)] and (gpu(1), HOST, (4,)) in machine.copies
    assert ops.count("aten.sin.default") == ops.count("aten.cos.default") == 1


@pytest.mark.parametrize("elsewhere", [(0, None), (1, 0x1234)], ids=["gpu", "stream"])
def test_a_tape_is_not_replayed_elsewhere(machine, x, elsewhere):
    """Autograd would run each node on the stream of its forward pass."""
    with machine.on(1):
        _, pullback = jax.vjp(torch2jax(lambda x: x.sin().sum()), x)
    machine.reset()
    with machine.on(*elsewhere):
        close(pullback(jnp.float32(1)), jnp.cos(x))
    assert "aten.sin.default" in [op for _, op in machine.events("launch")]


def test_a_seed_is_read_once_and_before_the_lock(machine, x):
    class Lock:
        def __enter__(self):
            machine.log.append(("lock",))

        def __exit__(self, *_):
            pass

    f = torch2jax(lambda x: x + torch.rand(4), lock=Lock())
    first = warmed(machine, f, x, rng=jax.random.key(0))
    assert [event[0] for event in machine.log if event[0] in ("sync", "lock")] == ["sync", "lock"]
    close(warmed(machine, f, x, rng=jax.random.key(0)), first)
    assert not np.allclose(warmed(machine, f, x, rng=jax.random.key(1)), first)


def update_between_calls(machine, x, index):
    w = torch.ones(4, device=gpu(1))
    f = torch2jax(lambda x: x * w)
    for scale in (1, 2, 4):
        with machine.on(index):
            close(f(x), scale * x)
        w.mul_(2)


@pytest.mark.parametrize("index", [1, 0], ids=["in_place", "replica"])
def test_weight_updates_between_calls_do_not_race(machine, x, index):
    update_between_calls(machine, x, index)
    assert machine.races == []


def test_without_the_waits_they_would(machine, x, monkeypatch):
    monkeypatch.setattr(streams, "_between", lambda *_: contextlib.nullcontext())
    update_between_calls(machine, x, 1)
    assert any("on xla1 can overtake default1" in race for race in machine.races)
    assert any("on default1 can overtake xla1" in race for race in machine.races)
    machine.races.clear()


def test_a_replica_made_on_another_stream_is_handed_over(machine, x):
    w = torch.arange(4.0)
    f = torch2jax(lambda x: x * w)
    with machine.on(1):
        with machine.cuda.stream(machine.cuda.named_stream("side", 1)):
            jax.eval_shape(f, x)
        close((f(x), f(x)), [tensor(x) * w] * 2)
    assert machine.recorded == [((4,), "xla1")]


def test_shared_state_is_ordered_inside_the_lock(machine, x, monkeypatch):
    """GPU 0 has its turn just before GPU 1 gets the lock, and just after it lets go."""
    total = torch.zeros(3, 4, device=gpu(1))
    f, cuda = torch2jax(lambda x: total.add_(x) * 1), machine.cuda

    def other_turn():  # What its thread does to `total`.
        with cuda.stream(cuda.default_stream(1)):
            total.add_(1)

    @contextlib.contextmanager
    def contended(function, needed):
        assert needed
        other_turn()
        yield
        other_turn()

    with machine.on(1):
        f(x)
        monkeypatch.setattr(locks, "lock_for", contended)
        close(f(x), 2 * x + 1)
    close(total, 2 * x + 2)
