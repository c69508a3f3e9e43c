"""What only real GPUs can show. Each test skips where there are too few."""

import copy
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import close, normal, run_python, tensor
from torch import nn

from torch2jax import explain, j2t, t2j, torch2jax

pytestmark = pytest.mark.host  # They choose their devices themselves.


def stall():
    """Keeps the current stream busy for about 50 ms, while the host goes on."""
    torch.cuda._sleep(100_000_000)


def slowly(x):
    """`x`, a number of large matrix products later."""
    identity = jnp.eye(len(x))
    for _ in range(16):
        x = jax.lax.optimization_barrier(identity) @ x
    return x


def test_torch_waits_for_a_slow_producer(gpu):
    double = torch2jax(lambda x: 2 * x)
    f = jax.jit(lambda x: double(slowly(x)))
    inputs = [jnp.full((2048, 2048), i + 1.0) for i in range(4)]
    close([f(x) for x in inputs], [2 * x for x in inputs])


def test_xla_neither_reads_nor_reuses_buffers_before_slow_torch_work_is_done(gpu):
    def late(x):
        stall()
        return x + 1

    step = torch2jax(late)
    f = jax.jit(lambda x: jax.lax.fori_loop(0, 4, lambda _, x: 2 * step(x), x), donate_argnums=0)
    results = [f(jnp.full(1 << 20, float(i))) for i in range(3)]
    close(results, [np.full(1 << 20, 16.0 * i + 30) for i in range(3)])


def test_a_call_sees_a_slow_weight_update_before_it(gpu):
    w, x = torch.zeros(1 << 20, device=gpu), jnp.ones(1 << 20)
    f = jax.jit(torch2jax(lambda x: x * w))
    for count in range(4):
        close(f(x), count * x)
        stall()
        w.add_(1)


def test_a_weight_update_does_not_overtake_a_slow_call(gpu):
    w, x, launched = torch.zeros(1 << 20, device=gpu), jnp.ones(1 << 20), []

    def late(x):
        stall()
        launched.append(True)
        return x * w

    f, results = jax.jit(torch2jax(late)), []
    for _ in range(4):
        launched.clear()
        results.append(f(x))
        if not launched:  # XLA launches from another thread here, so the user must wait.
            results[-1].block_until_ready()
        w.add_(1)
    close(results, [count * x for count in range(4)])


@pytest.mark.filterwarnings("error::torch2jax.errors.PerformanceWarning")
def test_a_replay_is_ordered_with_slow_work_before_and_after_it(gpu):
    w, x, results = torch.zeros(1 << 16, device=gpu), jnp.ones(1 << 16), []
    f = jax.jit(torch2jax(lambda x: x * w, cuda_graph=True))
    for _ in range(8):
        results.append(f(x) + 1)
        stall()
        w.add_(1)
    close(results, [(count + 1) * x for count in range(8)])


@pytest.mark.hardware("its kernels take no time")
def test_explain_tells_a_call_that_the_gpu_limits(gpu):
    f = jax.jit(torch2jax(lambda x: stall() or x + 1, output_shapes=lambda x: x))
    for _ in range(3):
        f(normal(4)).block_until_ready()
    assert "bound by the GPU" in " ".join(repr(explain(f, normal(4))).split())


def test_a_plain_call_does_not_sync(gpu):
    net, x = nn.Linear(4, 4), normal(3, 4)
    f = jax.jit(torch2jax(lambda x: (net(x) + torch.zeros(4)).argmax(1)))
    f(x).block_until_ready()
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = f(x).block_until_ready()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    close(result, net(tensor(x)).argmax(1))


def test_empty_buffers(gpu):
    x, f = normal(2, 3), torch2jax(lambda a, b: (torch.cat([a, b]), b * 2))
    close(f(x, normal(0, 3)), (x, normal(0, 3)))


def attention(x):
    heads = x.view(1, 2, 16, 32).half()
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5).float().view(x.shape)


@pytest.mark.parametrize("kind", ["dropout", "attention", "cudnn_rnn"])
def test_fused_random_kernels_follow_the_key(gpu, kind, monkeypatch):
    rnn = nn.LSTM(32, 32, num_layers=2, dropout=0.5).to(gpu)
    fn = {"dropout": F.dropout, "attention": attention, "cudnn_rnn": lambda x: rnn(x)[0]}[kind]
    f, x, key = torch2jax(fn), normal(32, 32), jax.random.key(0)
    state = torch.cuda.get_rng_state(gpu)
    first = np.asarray(f(x, rng=key))
    assert torch.equal(torch.cuda.get_rng_state(gpu), state)
    fn(tensor(x).to(gpu))  # torch's own draws in between change nothing.
    close(f(x, rng=key), first)
    assert not np.allclose(f(x, rng=jax.random.key(1)), first, atol=1e-3)

    gradient = jax.grad(lambda x: (f(x, rng=key) * normal(32, 32, seed=1)).sum())
    taped = np.asarray(gradient(x))
    monkeypatch.setenv("TORCH2JAX_TAPE_BYTES", "0")  # The backward pass must draw the mask again.
    close(gradient(x), taped, tol=1e-2)
    if kind == "dropout":
        close(taped, 2 * (first != 0) * normal(32, 32, seed=1))


def test_a_loss_over_a_network_on_one_gpu_runs_on_all(gpus):
    (first, _), (second, name) = gpus(2)
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 10))
    there, xs = copy.deepcopy(net).to(name), normal(2, 6, 4)
    f = jax.value_and_grad(torch2jax(lambda x: (there(x) - torch.zeros(10)).square().mean()))
    mapped = jax.pmap(f, devices=[first, second])
    for _ in range(2):
        t = tensor(xs, grad=True)
        losses = net(t).square().mean((1, 2))
        (grads,) = torch.autograd.grad(losses.sum(), t)
        alone = f(jax.device_put(xs[1], second))
        close(alone, (losses[1], grads[1]))
        assert alone[0].devices() == {second}
        close(mapped(np.asarray(xs)), (losses, grads))
        with torch.no_grad(), torch.cuda.device(name):
            stall()
            for p in (*net.parameters(), *there.parameters()):
                p.mul_(1.5)


def test_two_gpus_take_turns_with_shared_state(gpus):
    (first, _), (second, name) = gpus(2)
    total = torch.zeros(1 << 20, device=name)

    def add(x):
        stall()
        return total.add_(x).sum()

    f = jax.pmap(torch2jax(add, has_side_effect=True), devices=[first, second])
    for _ in range(4):
        f(np.ones((2, 1 << 20), np.float32)).block_until_ready()
    close(total, np.full(1 << 20, 8.0))


def sharded(step, pairs):
    mesh = jax.sharding.Mesh([device for device, _ in pairs], "i")
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")))


@pytest.mark.hardware("its work is never pending, so it cannot deadlock")
@pytest.mark.parametrize("hazard", ["replica", "sync_under_lock"])
def test_call_collective_call_with_one_gpu_far_behind(gpus, hazard):
    pairs = gpus(2)
    weight = torch.ones(1, device=pairs[0][1])

    def fn(x):
        time.sleep(0.2 * (x.device == pairs[1][1]))
        return x * weight if hazard == "replica" else x * (x.max().item() > 0)

    f = torch2jax(fn, lock=hazard == "sync_under_lock")
    step, x = sharded(lambda x: f(jax.lax.psum(f(x), "i") + 0 * x), pairs), np.ones(2, np.float32)
    for scale in (1, 2, 4):
        close(step(x), 2 * x * (scale**2 if hazard == "replica" else 1))
        weight.mul_(2)


@pytest.mark.slow
@pytest.mark.hardware("its collectives have no time limit")
def test_gpus_that_each_take_long_over_their_first_call(gpus):
    """XLA aborts if one waits 40 seconds for another at the first collective."""
    f = torch2jax(lambda x: time.sleep(45) or x + 1, output_shapes=lambda x: x, lock=True)
    step = sharded(lambda x: jax.lax.psum(f(x), "i") + x, gpus(2))
    close(step(np.zeros(2, np.float32)), np.full(2, 2))


@pytest.mark.hardware("it cannot run the Triton kernels that inductor makes")
def test_inductor_with_a_new_tensor_and_a_key_on_two_gpus(gpus):
    compiled = torch.compile(lambda x: F.dropout(x + torch.arange(64)), fullgraph=True)
    f, x = torch2jax(compiled), np.ones(128, np.float32)
    step = sharded(lambda x: f(x, rng=jax.random.key(0)), gpus(2))
    first = np.asarray(step(x))
    close(step(x), first, tol=0)
    close(first, (first != 0) * 2 * np.tile(np.arange(1, 65), 2))


@pytest.mark.hardware("its work is never pending, so nothing can overtake it")
def test_conversions_of_temporaries_while_both_sides_are_busy(gpu):
    step = jax.jit(slowly)
    arrays = [step(t2j(torch.full((2048, 2048), i + 1.0, device=gpu))) for i in range(4)]
    tensors = []
    for array in arrays:
        converted = j2t(array + 1)
        stall()
        tensors.append(converted + 1)
    close(tensors, [np.full((2048, 2048), i + 3.0) for i in range(4)])


@pytest.mark.slow
def test_the_ordinal_is_cudas_when_jax_sees_only_the_second_gpu(gpus):
    gpus(2)
    done = run_python("""
        import jax, torch
        jax.config.update("jax_cuda_visible_devices", "1")
        from torch2jax import torch2jax
        f = torch2jax(lambda x: x * 2 + x.device.index + torch.cuda.current_device())
        print(f(jax.numpy.ones(())))
    """)
    assert done.stdout.split() == ["4.0"], done.stderr
