"""The order of torch's work and XLA's. Mock CUDA counts the calls, and reports any race."""

import contextlib
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from on_gpus import gpu, jax_device, on, put, run
from support import close, normal, tensor

from torch2jax import j2t, t2j, torch2jax
from torch2jax._compat import cuda_api
from torch2jax._devices import replicas, streams

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("two_gpus")]

X = np.arange(12, dtype=np.float32).reshape(3, 4) / 12
SYNCS = ("cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaEventSynchronize", "cudaMemcpy")


def counted(mock_cuda, f, *args, **kwargs):
    """The CUDA functions that torch calls for a call on GPU 1, once that is warm."""
    args = put(args, 1)
    with on(1):
        for _ in range(2):
            jax.block_until_ready(f(*args, **kwargs))
        before = mock_cuda.calls()
        result = f(*args, **kwargs)
        calls = mock_cuda.calls() - before
    jax.block_until_ready(result)
    return calls


def syncs(calls):
    return sum(calls[name] for name in SYNCS)


def plain_calls():
    net, on_host = torch.nn.Linear(4, 4).to(gpu(0)), torch.ones(4)
    return {
        "sine": torch2jax(torch.sin),
        "routed": torch2jax(lambda x: net(x) * on_host + torch.zeros(4)),
        "constants": torch2jax(lambda x: x * torch.tensor(2.0) + torch.as_tensor([1, 2, 3, 4])),
        "narrowed": torch2jax(lambda x: x.argmax(1)),
        "vmapped": jax.vmap(torch2jax(torch.sin)),
        "key_unused": jax.jit(lambda x: torch2jax(torch.sin)(x, rng=jax.random.key(0))),
    }


def test_a_plain_call_creates_no_event_and_never_syncs(mock_cuda):
    for name, f in plain_calls().items():
        calls = counted(mock_cuda, f, X)
        created = calls["cudaEventCreateWithFlags"] + calls["cudaEventCreate"]
        assert (created, syncs(calls), calls["cudaStreamWaitEvent"]) == (0, 0, 2), name


def test_a_gradient_syncs_once_to_read_its_ticket(mock_cuda):
    assert syncs(counted(mock_cuda, jax.jit(jax.grad(torch2jax(lambda x: x.sin().sum()))), X)) == 1


def test_a_torch_without_gpus_is_explained(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(streams._thread, "scopes", {})
    with pytest.raises(RuntimeError, match=r"cannot use one.*JAX_PLATFORMS=cpu"):
        run(0, torch2jax(torch.sin, output_shapes=lambda x: x), X).block_until_ready()


def test_a_bare_cuda_is_the_calls_device_in_tracing_too():
    f = torch2jax(lambda x: x.repeat(1 + torch.cuda.current_device(), 1))
    assert run(1, f, X).shape == (6, 4)


@pytest.mark.parametrize("on_error", ["raise", "nan"])
def test_an_error_restores_the_thread_and_still_orders_the_streams(on_error):
    side = torch.cuda.Stream(gpu(1))
    with torch.cuda.stream(side):
        weight = torch.ones(4, device=gpu(1))

    def fn(x):
        x * weight
        raise ArithmeticError("no good")

    f = torch2jax(fn, output_shapes=lambda x: x, on_error=on_error)
    with torch.cuda.stream(side):
        if on_error == "raise":
            with pytest.raises(ArithmeticError, match="no good"):
                run(1, f, X)
        else:
            with pytest.warns(RuntimeWarning, match="no good"):
                assert np.isnan(run(1, f, X)).all()
        assert torch.cuda.current_stream(1) == side
        weight.mul_(2)


def update_between_calls(index):
    weight = torch.ones(4, device=gpu(1))
    f, results = torch2jax(lambda x: x * weight), []
    for _ in range(4):
        results.append(run(index, f, X))
        weight.mul_(2)
    close(results, [scale * X for scale in (1, 2, 4, 8)])


@pytest.mark.parametrize("index", [1, 0], ids=["in_place", "replica"])
def test_weight_updates_between_calls_do_not_race(index):
    update_between_calls(index)


def test_an_extension_that_launches_on_the_default_stream_does_not_race():
    def extension(x):
        with torch.cuda.stream(torch.cuda.default_stream()):
            return x * 2

    f = torch2jax(lambda x: extension(x.sin()) + 1, output_shapes=lambda x: x)
    for _ in range(3):
        close(run(1, jax.jit(f), X), 2 * np.sin(X) + 1)
    close(run(1, jax.grad(lambda x: f(x).sum()), X), 2 * np.cos(X))


def test_a_function_that_selects_another_gpu_has_its_result_stored_in_order():
    def fn(x):
        y = x * 2
        torch.cuda.set_device(0)
        return y

    f = torch2jax(fn, output_shapes=lambda x: x)
    for _ in range(3):
        close(run(1, f, X), 2 * X)


def test_threads_with_streams_of_their_own_share_one_gpu():
    def work(results):
        with torch.cuda.stream(torch.cuda.Stream(gpu(1))):
            weight = torch.ones(4, device=gpu(1))
            f = torch2jax(lambda x: (x * weight + 1) - 1)
            for _ in range(4):
                results.append(run(1, f, X))
                weight.mul_(2)

    results = [], []
    threads = [threading.Thread(target=work, args=(own,)) for own in results]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    close(results, ([scale * X for scale in (1, 2, 4, 8)],) * 2)


def test_without_the_waits_they_would(mock_cuda, monkeypatch):
    class NoEvent:
        record = wait = staticmethod(lambda stream: None)

    monkeypatch.setattr(cuda_api, "new_event", NoEvent)
    monkeypatch.setattr(streams._thread, "scopes", {})
    update_between_calls(1)
    torch.cuda.synchronize(1)  # Or the next test would race with this one.
    assert any("race" in report for report in mock_cuda.take_reports())


def test_a_replica_made_on_another_stream_is_handed_over():
    weight = torch.arange(4.0)
    f = torch2jax(lambda x: x * weight)
    with on(1):
        with torch.cuda.stream(torch.cuda.Stream(gpu(1))):
            jax.eval_shape(f, X)
        close((f(X), f(X)), [tensor(X) * weight] * 2)


def test_a_graph_is_not_used_on_another_gpu():
    """Autograd would run each node on the stream of its forward pass."""
    _, pullback = jax.vjp(torch2jax(lambda x: x.sin().sum()), put(X, 1))
    close(put(pullback, 0)(put(np.float32(1), 0)), np.cos(X))


# Programs on several GPUs. The mock does each piece of work as it is queued, so it cannot deadlock.
# These test the rules that prevent it, and `test_gpu_hardware.py` tries to provoke it.


def call_collective_call(f):
    mesh = jax.sharding.Mesh([jax_device(0), jax_device(1)], "i")
    step = lambda x: f(jax.lax.psum(f(x), "i") + 0 * x)
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")))


@pytest.fixture
def steps(monkeypatch):
    """What each GPU's thread does, in order. A "drain" is the host waiting for its stream."""
    log, synchronize = {0: [], 1: []}, torch.cuda.ExternalStream.synchronize

    def spy(stream):
        log[stream.device.index].append("drain")
        synchronize(stream)

    monkeypatch.setattr(torch.cuda.ExternalStream, "synchronize", spy)
    return log


def test_no_collective_is_pending_on_a_gpu_whose_call_holds_a_lock(steps):
    class Lock(contextlib.AbstractContextManager):
        inner = threading.Lock()

        def __enter__(self):
            self.inner.acquire()
            steps[torch.cuda.current_device()].append("lock")

        def __exit__(self, *_):
            self.inner.release()

    step = call_collective_call(torch2jax(lambda x: x * x.max().item(), lock=Lock()))
    step(np.ones(2, np.float32)).block_until_ready()
    for log in steps.values():
        log.clear()
    close(step(np.ones(2, np.float32)), np.full(2, 4))
    assert steps == {index: ["drain", "lock"] * 2 for index in (0, 1)}


def test_a_replica_is_refreshed_without_waiting_for_the_other_gpus_streams(steps, monkeypatch):
    weight, copy_to = torch.ones(1, device=gpu(0)), replicas.copy_to

    def spy(source, device):
        result = copy_to(source, device)
        is_default = torch.cuda.current_stream(0) == torch.cuda.default_stream(0)
        steps[1].append("on the default stream" if is_default else "on the visitors' stream")
        return result

    step, x = call_collective_call(torch2jax(lambda x: x * weight)), np.ones(2, np.float32)
    close(step(x), 2 * x)
    monkeypatch.setattr(replicas, "copy_to", spy)
    for scale in (2, 4):
        weight.mul_(2)
        steps[1].clear()
        close(step(x), 2 * scale**2 * x)
        assert steps == {0: [], 1: ["drain", "on the visitors' stream"]}
    steps[1].clear()
    step(x).block_until_ready()
    assert steps == {0: [], 1: []}


def test_two_gpus_share_state_across_a_collective():
    total = torch.zeros(1, device=gpu(1))
    step = call_collective_call(torch2jax(lambda x: x + 0 * total.add_(x), has_side_effect=True))
    for count in (1, 2, 3):
        step(np.ones(2, np.float32)).block_until_ready()
        close(total, np.full(1, 6 * count))


# t2j and j2t


def test_t2j_of_memory_that_xla_cannot_use():
    for source in (torch.ones(2, 3, device=gpu(1))[1], torch.ones(3).pin_memory()):
        close(t2j(source) + 1, np.full(3, 2))


def test_torch_may_reuse_a_tensor_as_soon_as_t2j_returns(mock_cuda):
    step, results = jax.jit(lambda x: 2 * x), []
    batches = [torch.full((64,), float(i), device=gpu(0)) for i in range(4)]
    step(t2j(batches[0])).block_until_ready()
    before = mock_cuda.calls()
    for batch in batches:
        results.append(step(t2j(batch + 1)))
    assert syncs(mock_cuda.calls() - before) == 0
    close(results, [np.full(64, 2 * i + 2) for i in range(4)])


def test_xla_may_reuse_an_array_as_soon_as_j2t_returns(mock_cuda):
    step, x = jax.jit(lambda x, i: x + i), put(jnp.zeros(64), 0)
    j2t(step(x, 0))
    before = mock_cuda.calls()
    results = [j2t(step(x, i)) + 1 for i in range(4)]
    assert syncs(mock_cuda.calls() - before) == 0
    close(results, [np.full(64, i + 1) for i in range(4)])


def test_j2t_inside_a_wrapped_function():
    table = put(normal(4), 0).block_until_ready()
    close(run(0, torch2jax(lambda x: x + j2t(table)), X), X + np.asarray(table))
