"""`cuda_graph=True`. These run on real GPUs and on mock CUDA, apart from those that count calls."""

import contextlib
import gc
import queue
import signal
import sys
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import close, normal, tensor
from torch import nn

from torch2jax import explain, torch2jax, wrap_module
from torch2jax._execute.gpu import addresses, graphs
from torch2jax.errors import PerformanceWarning

pytestmark = [
    pytest.mark.host,
    pytest.mark.usefixtures("gpu"),
    pytest.mark.filterwarnings("error::torch2jax.errors.PerformanceWarning"),
]

WARM = 12  # Calls, after which a gradient replays even if its buffers have moved on the way.
SYNCS = (
    *("cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaEventSynchronize", "cudaMemcpy"),
    *("cuStreamSynchronize", "cuMemcpyDtoHAsync"),
)


@pytest.fixture
def nothing_staged(monkeypatch):
    """Every operand counts as a large one."""
    monkeypatch.setattr(addresses, "STAGED_BYTES", 0)
    monkeypatch.setattr(addresses, "TINY_BYTES", 0)


def mlp(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).to(device)


@contextlib.contextmanager
def python_calls():
    """The names of the Python functions of torch and torch2jax that run on this thread."""
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("torch"):
            names.append(frame.f_code.co_qualname)

    sys.setprofile(note)
    try:
        yield names
    finally:
        sys.setprofile(None)


def replays(step, *args):
    """Whether every call that `step` makes is a replay."""
    report = explain(step, *args)
    texts = [f.text for call in report.calls for f in call.findings if f.topic == "graph"]
    return bool(texts) and all(" 0 captures and 0 ordinary calls" in text for text in texts)


def check(transform, fn, arguments=lambda i: (normal(3, 4, seed=i),), python=False, **options):
    """Graphs give what ordinary calls give, for new arguments each time, and end as replays."""
    graphed = jax.jit(transform(torch2jax(fn, cuda_graph=True, **options)))
    ordinary = jax.jit(transform(torch2jax(fn, **options)))
    for i in range(WARM):
        args = arguments(i)
        close(graphed(*args), ordinary(*args))
    with python_calls() as names:
        jax.block_until_ready(graphed(*args))
    assert python or names == []
    assert replays(graphed, *args)
    return graphed


def summed(f):
    return lambda *args: jnp.sin(f(*args)).sum()


def looped(f):
    return lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=3)[0]


TRANSFORMS = {
    "value": lambda f: f,
    "gradient": lambda f: jax.value_and_grad(summed(f)),
    "twice": lambda f: jax.grad(summed(lambda x: f(f(x)))),
    "vmap": jax.vmap,
    "per_example": lambda f: jax.vmap(jax.grad(summed(f))),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "hessian": lambda f: lambda x: jax.hessian(summed(f))(x[0]),
    "scan": looped,
    "gradient_of_scan": lambda f: jax.grad(summed(looped(f))),
    "scan_of_gradient": lambda f: looped(jax.grad(summed(f))),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_transformation_replays_without_python(gpu, name):
    check(TRANSFORMS[name], mlp(gpu))


def test_results_that_are_not_in_the_form_of_their_buffers(gpu):
    table = torch.arange(4.0, device=gpu)
    check(lambda f: f, lambda x: (x, x.T, x.argmax(1), table, x[:0], (x * 1j).conj(), x > 0))


def test_large_arguments_that_take_turns_each_get_a_pair_of_graphs(gpu, nothing_staged):
    arrays = normal(3, 4), normal(3, 4, seed=1)
    step = jax.jit(TRANSFORMS["gradient"](torch2jax(net := mlp(gpu), cuda_graph=True)))
    expected = [TRANSFORMS["gradient"](torch2jax(net))(x) for x in arrays]
    for _ in range(WARM):
        close([step(x) for x in arrays], expected)
    assert replays(lambda: [step(x) for x in arrays])


def test_small_constants_from_the_host():
    check(lambda f: f, lambda x: x * torch.tensor(2.5) + torch.tensor([1, 2, 3, 4]))


def test_it_has_no_effect_on_a_cpu():
    x = jax.device_put(normal(3), jax.devices("cpu")[0])
    f = torch2jax(torch.sin, cuda_graph=True)
    for _ in range(4):
        close(f(x), np.sin(x))


def attention(x):
    heads = x.repeat(1, 2).view(1, 1, 3, 8)
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)[0, 0, :, :4]


@pytest.mark.parametrize("fn", [F.dropout, attention, lambda x: x * torch.randn_like(x)])
@pytest.mark.parametrize("name", ["value", "gradient", "gradient_of_scan"])
def test_a_key_gives_the_numbers_of_an_ordinary_call(gpu, fn, name):
    state = torch.cuda.get_rng_state(gpu)
    transform = lambda f: lambda x, key: TRANSFORMS[name](lambda x: f(x, rng=key))(x)
    check(transform, fn, lambda i: (normal(3, 4), jax.random.key(i)), python=True)
    assert torch.equal(torch.cuda.get_rng_state(gpu), state)


def test_each_row_of_a_vmap_has_its_own_key():
    keys = lambda i: jax.random.split(jax.random.key(i), 3)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*vmap", PerformanceWarning)
        transform = lambda f: jax.vmap(lambda x, key: f(x, rng=key))
        check(transform, F.dropout, lambda i: (normal(3, 4), keys(i)), python=True)


def test_a_module_with_state_trains_as_it_does_without_graphs():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 2))

    def train(**options):
        apply, *carried = wrap_module(net, **options)

        @jax.jit
        def step(params, state, x, key):
            def loss(params):
                y, new_state = apply(params, state, x, rng=key)
                return jnp.square(y).mean(), new_state

            grads, state = jax.grad(loss, has_aux=True)(params)
            return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), state

        for i in range(2 * WARM):
            carried = step(*carried, normal(5, 4, seed=i), jax.random.key(i))
        return carried, replays(step, *carried, normal(5, 4), jax.random.key(0))

    (got, has_replayed), (expected, _) = train(cuda_graph=True), train()
    close(got, expected, tol=1e-4)
    assert has_replayed


def test_a_function_that_swaps_a_modules_weights_replays_without_its_lock(gpu):
    net = mlp(gpu)
    fn = lambda w, x: torch.func.functional_call(net, {"0.weight": w}, x)
    check(TRANSFORMS["gradient"], fn, lambda i: (normal(8, 4, seed=i), normal(3, 4)))


@pytest.mark.parametrize("is_staged", [False, True])
def test_a_cache_is_updated_in_place(monkeypatch, is_staged):
    monkeypatch.setattr(addresses, "TINY_BYTES", 1000 if is_staged else 4)

    def append(cache, position):
        cache.index_add_(0, position.long()[None], cache.sum(0, keepdim=True) + 1)
        return cache, position + 1

    def transform(f):
        return lambda cache: jax.lax.fori_loop(0, 6, lambda _, c: f(*c), (cache, jnp.int32(0)))

    check(transform, append, lambda i: (normal(6, 4, seed=i),))


def test_a_pullback_of_an_earlier_forward_pass_does_not_get_the_latest_activations(gpu):
    net = mlp(gpu)
    f, ordinary = torch2jax(net, cuda_graph=True), torch2jax(net)
    forward, pull = jax.jit(lambda x: jax.vjp(f, x)), jax.jit(lambda pullback, v: pullback(v))
    v, pullbacks = normal(3, 4), []
    for i in range(2 * WARM):
        pullbacks.append(forward(normal(3, 4, seed=i))[1])
        which = i if i < WARM or i % 2 else i - 3
        close(pull(pullbacks[which], v), jax.vjp(ordinary, normal(3, 4, seed=which))[1](v))


def test_without_tapes_a_derivative_holds_both_passes(gpu, monkeypatch):
    monkeypatch.setenv("TORCH2JAX_TAPE_BYTES", "0")
    check(TRANSFORMS["gradient"], mlp(gpu))


@pytest.mark.parametrize("name", ["value", "gradient"])
def test_shards_replay_on_their_own_gpus(gpus, name):
    pairs = gpus(2)
    mesh = jax.sharding.Mesh([device for device, _ in pairs], "i")

    def transform(f):
        step = lambda x: f(jax.lax.psum(f(x), "i") + x)
        return TRANSFORMS[name](
            jax.shard_map(step, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
        )

    check(transform, mlp(pairs[0][1]), lambda i: (np.asarray(normal(4, 4, seed=i)),), python=True)


@pytest.mark.parametrize("name", ["gradient", "gradient_of_scan"])
def test_dropout_with_batch_axes(gpus, name):
    rows = jax.NamedSharding(jax.sharding.Mesh([device for device, _ in gpus(2)], "i"), jax.P("i"))
    transform = lambda f: lambda x, key: TRANSFORMS[name](lambda x: f(x, rng=key))(x)
    arguments = lambda i: (jax.device_put(normal(4, 4), rows), jax.random.key(i))
    check(transform, F.dropout, arguments, python=True, batch_axes=0)


def test_threads_share_the_graphs(gpu):
    net, results = mlp(gpu), {}
    step = check(TRANSFORMS["gradient"], net)

    def work(first):
        results.update({i: step(normal(3, 4, seed=i)) for i in range(first, first + 10)})

    threads = [threading.Thread(target=work, args=(first,)) for first in (0, 10)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    ordinary = jax.jit(TRANSFORMS["gradient"](torch2jax(net)))
    close(results, {i: ordinary(normal(3, 4, seed=i)) for i in range(20)})


def test_another_thread_may_use_the_gpu_during_a_capture(gpu):
    sums = queue.SimpleQueue()

    def work():
        sums.put(torch.ones(1 << 19, device=gpu).sum().item())

    class Interleaved(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if torch.cuda.is_current_stream_capturing():
                (thread := threading.Thread(target=work)).start()
                thread.join()
            return x + 1

    check(lambda f: f, Interleaved.apply)
    assert sums.get_nowait() == 1 << 19


def test_a_torch_that_hides_its_graphs_replays_them_itself(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "raw_cuda_graph_exec", lambda _: 0, raising=False)
    check(TRANSFORMS["gradient"], mlp(gpu), python=True)


def test_ctrl_c_during_a_capture_leaves_cuda_usable():
    def fn(x):
        if torch.cuda.is_current_stream_capturing():
            signal.raise_signal(signal.SIGINT)
        return x + 1

    f, x = torch2jax(fn, cuda_graph=True), normal(4)
    with pytest.raises(KeyboardInterrupt):
        for _ in range(4):
            close(f(x), x + 1)
    assert not torch.cuda.is_current_stream_capturing()
    check(TRANSFORMS["gradient"], torch.sin)


# The closure


class Scaled(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weight, self.on_host = torch.ones(4, device=device), torch.ones(4)
        self.number, self.array, self.scalar = 1.0, np.ones(2), torch.tensor(1.0)

    def forward(self, x):
        scale = self.number * float(self.array[1]) * self.scalar.item() * (1 + self.training)
        return x * self.weight * self.on_host.to(x.device) * scale


CHANGES = {
    "in_place": lambda m: m.weight.mul_(2),
    "new_memory": lambda m: setattr(m.weight, "data", m.weight * 2),
    "new_tensor": lambda m: setattr(m, "weight", m.weight * 2),
    "on_host": lambda m: m.on_host.mul_(2),
    "host_scalar_through_numpy": lambda m: m.scalar.numpy().fill(2),
    "number": lambda m: setattr(m, "number", 2.0),
    "array": lambda m: m.array.fill(2),
    "flag": lambda m: m.train(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_closure_shows_at_once(gpu, name):
    module, x = Scaled(gpu).eval(), normal(4)
    step = jax.jit(torch2jax(module, cuda_graph=True))
    for scale in (1, 2):
        for _ in range(6):
            close(step(x), scale * x)
        assert replays(step, x)
        step(x)
        CHANGES[name](module)


def test_a_hook_on_every_module_shows_at_once(gpu):
    step, x = check(lambda f: f, nn.Tanh()), normal(3, 4)
    step(x)
    with nn.modules.module.register_module_forward_hook(lambda _module, _args, y: y + 1):
        close(step(x), np.tanh(x) + 1)


def test_a_gradient_follows_weights_that_torch_updates_between_steps(gpu):
    net = mlp(gpu)

    def arguments(i):
        net[0].weight.detach().mul_(0.9)
        return (normal(3, 4, seed=i),)

    check(TRANSFORMS["gradient"], net, arguments)


def test_a_caller_on_another_stream_is_ordered_with_the_replay(gpu):
    weight, x = torch.ones(4, device=gpu), normal(4)
    step = check(lambda f: f, lambda x: x * weight, lambda i: (x,))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        results = [(step(x), weight.mul_(2))[0] for _ in range(3)]
    close(results, [x, 2 * x, 4 * x])


# The ways to go wrong


def falls_back(fn, cause, calls=6, expected=None, transform=lambda f: f, **options):
    """Every call is right, one warning names the cause, and CUDA can still be used."""
    step = jax.jit(transform(torch2jax(fn, cuda_graph=True, **options)))
    with pytest.warns(PerformanceWarning, match=cause) as caught:
        for i in range(calls):
            x = normal(4, seed=i)
            close(step(x), expected(x) if expected else fn(tensor(x).cuda()))
    assert sum(warning.category is PerformanceWarning for warning in caught) == 1
    assert torch.rand(2, device="cuda").sum() < 2
    torch.cuda.empty_cache()
    check(lambda f: f, lambda x: x + 1)


def on_default_stream(x):
    with torch.cuda.stream(torch.cuda.default_stream()):
        return x * 2


def swallowing(x):
    with contextlib.suppress(BaseException):
        return x * x.max().item()
    return x


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: x * x.max().item(), "_local_scalar_dense.*waits for values"),
        (lambda x: x + x[x > 0].sum(), "index.*waits for values"),
        (swallowing, "waits for values"),
        (lambda x: x + torch.from_numpy(np.sin(x.cpu().numpy())).to(x.device), "copies between"),
        (lambda x: x + torch.ones(99, device="cpu").to(x.device).sum(), "copies between"),
        (on_default_stream, "on another stream"),
        (lambda x: torch.cuda.synchronize() or x + 1, "capture failed"),
        (lambda x: x + torch.tensor([1.0, 2, 3, 4], device=x.device), "capture failed"),
    ],
    ids=["item", "mask", "swallowed", "numpy", "constant", "stream", "sync", "hidden_copy"],
)
def test_what_a_graph_cannot_hold(fn, cause):
    falls_back(fn, cause)


@pytest.mark.parametrize("cause", ["waits for values", "writes to a tensor"])
def test_a_backward_pass_that_cannot_be_replayed_ends_the_graphs_of_both_passes(gpu, cause):
    total = torch.zeros((), device=gpu)

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            total.add_(1) if cause == "writes to a tensor" else total.item()
            return 2 * ctx.saved_tensors[0] * grad

    transform = lambda f: jax.grad(lambda x: f(x).sum())
    falls_back(Square.apply, cause, WARM, lambda x: 2 * x, transform)
    assert total == (WARM if cause == "writes to a tensor" else 0)


@torch.library.custom_op("test_gpu_graphs::double", mutates_args=())
def extension(x: torch.Tensor) -> torch.Tensor:
    """As `kernel<<<blocks, threads>>>(...)` does, it ignores torch's current stream."""
    result = torch.empty_like(x)
    with torch.cuda.stream(torch.cuda.default_stream()):
        return torch.mul(x, 2, out=result)


def test_a_kernel_that_the_capture_left_out_is_missed_even_with_the_same_argument():
    f, x = torch2jax(extension, cuda_graph=True, output_shapes=lambda x: x), normal(4)
    with pytest.warns(PerformanceWarning, match="other results.*default stream"):
        for _ in range(6):
            close(f(x), 2 * x)
    close(f(x + 1), 2 * x + 2)


def test_a_side_effect_is_made_once_for_each_call(gpu):
    total = torch.zeros((), device=gpu)
    fn = lambda x: x + 0 * total.add_(1)
    falls_back(fn, "side effect", expected=lambda x: x, has_side_effect=True)
    assert total == 6


@pytest.mark.filterwarnings("ignore::torch2jax.errors.RandomnessWarning")
def test_draws_without_a_key_stay_fresh():
    f = torch2jax(torch.rand_like, cuda_graph=True)
    with pytest.warns(PerformanceWarning, match="no rng="):
        assert len({float(f(jnp.zeros(()))) for _ in range(6)}) == 6


def test_a_number_that_keeps_changing_is_not_frozen(gpu):
    module, x = Scaled(gpu).eval(), normal(4)
    step = jax.jit(torch2jax(module, cuda_graph=True))
    with pytest.warns(PerformanceWarning, match="number keeps changing"):
        for i in range(30):
            module.number = float(i // 5)
            close(step(x), module.number * x)


def test_addresses_that_never_come_again(nothing_staged):
    step = jax.jit(torch2jax(torch.sin, cuda_graph=True))
    arrays = [normal(4, seed=i) for i in range(graphs.MOST_MISSES + 3)]
    with pytest.warns(PerformanceWarning, match="addresses"):
        close([step(x) for x in arrays], [np.sin(x) for x in arrays])


# Memory, and the host's work


def graph_bytes():
    gc.collect()  # This frees the runners of dropped wrappers, and the next one frees their graphs.
    gc.collect()
    torch.cuda.empty_cache()
    segments = torch.cuda.memory_snapshot()
    return sum(s["total_size"] for s in segments if any(s["segment_pool_id"]))


def test_memory_is_bounded_and_is_freed_with_the_wrapper(nothing_staged):
    before, sizes = graph_bytes(), []
    step = jax.jit(torch2jax(lambda x: (x @ x.T).repeat(100, 100).sin().sum(), cuda_graph=True))
    arrays = [normal(8, 4, seed=i) for i in range(2 * graphs.MOST_GRAPHS)]
    for part in (arrays[:1], arrays[1:]):
        for x in part:
            close([step(x) for _ in range(4)], [step(x)] * 4)
        sizes.append(graph_bytes())
    assert before < sizes[0] == sizes[1]
    del step
    gc.collect()
    assert graph_bytes() == before


def counted(mock_cuda, step):
    x = normal(3, 4)
    step(x).block_until_ready()
    before = mock_cuda.calls()
    result = step(x)
    calls = mock_cuda.calls() - before
    result.block_until_ready()
    return calls


def test_a_replayed_gradient_of_a_scan_never_syncs(gpu, mock_cuda):
    calls = counted(mock_cuda, check(TRANSFORMS["gradient_of_scan"], mlp(gpu)))
    assert (calls["cuGraphLaunch"], calls["cudaLaunchKernel"]) == (6, 0)
    assert sum(calls[name] for name in SYNCS) == 0


def test_a_gradient_reads_the_activations_of_its_forward_replay(gpu, mock_cuda):
    step = check(lambda f: jax.grad(summed(f)), mlp(gpu))
    calls = counted(mock_cuda, step)
    assert (calls["cuGraphLaunch"], calls["cuStreamSynchronize"]) == (2, 1)
    assert "ran again" not in repr(explain(step, normal(3, 4)))


def test_explain_says_whether_a_graph_would_help(gpu, mock_cuda):
    """The mock's kernels take no time, so every call is bound by the host."""

    def report(fn, **options):
        step = jax.jit(torch2jax(fn, **options))
        for _ in range(4):
            step(normal(4)).block_until_ready()
        return " ".join(repr(explain(step, normal(4))).split())

    assert "bound by the host" in report(torch.sin)
    assert "cuda_graph=True launches" in report(torch.sin)
    assert "cannot help, because it has a side effect" in report(torch.sin, has_side_effect=True)
    assert "Staging copies: 1 of arguments" in report(torch.sin, cuda_graph=True)
    with pytest.warns(PerformanceWarning):
        refused = report(lambda x: x * x.max().item(), cuda_graph=True)
    assert "ordinary call, because it calls" in refused
