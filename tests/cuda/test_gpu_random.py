"""`rng=`, where a GPU's kernels have ways of their own to draw."""

import contextlib
import threading
import warnings

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import close, normal, tensor
from torch import nn

from torch2jax import torch2jax
from torch2jax._modes import gpu_generators
from torch2jax.errors import RandomnessWarning

pytestmark = pytest.mark.host

ONES = np.ones(64, np.float32)


def key(seed):
    return jax.random.key(seed)


def states():
    return [state.tolist() for state in torch.cuda.get_rng_state_all()]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_an_rnns_dropout_is_one_function_of_the_key(gpu, kind):
    rnn, x, v = kind(4, 4, 3, dropout=0.5).to(gpu), normal(5, 2, 4), normal(5, 2, 4, seed=1)
    wrapped = torch2jax(lambda x: rnn(x)[0].sum())
    f = lambda x: wrapped(x, rng=key(0))
    with warnings.catch_warnings(action="error"):
        value, gradient = jax.value_and_grad(f)(x)
    rnn(tensor(x).to(gpu))
    close(f(x), value)
    close(jax.jvp(f, (x,), (v,)), (value, (gradient * v).sum()))
    assert wrapped(x, rng=key(1)) != value
    rnn.dropout = 1e-9  # Layer by layer, it is still the same network.
    close(torch2jax(lambda x: rnn(x)[0])(x, rng=key(0)), rnn(tensor(x).to(gpu))[0])


@contextlib.contextmanager
def drawing_elsewhere(gpu, drawn):
    done = threading.Event()

    def draw():
        while not done.is_set():
            drawn.append(torch.rand((), device=gpu).item())

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_dropout_and_another_thread_do_not_disturb_each_other(gpu):
    f, theirs = torch2jax(lambda x: F.dropout(F.dropout(x, 0.25), 0.25)), []
    expected, first = np.asarray(f(ONES, rng=key(0))), key(0)
    torch.cuda.manual_seed(3)
    with drawing_elsewhere(gpu, theirs):
        results = [np.asarray(f(ONES, rng=first)) for _ in range(100)]
    close(results, [expected] * 100, tol=0)
    torch.cuda.manual_seed(3)
    assert theirs[:500] == [torch.rand((), device=gpu).item() for _ in theirs[:500]]


@pytest.mark.parametrize("intrusions", [2, 100])
def test_a_kernel_that_takes_no_generator_is_launched_again_if_disturbed(
    gpu, intrusions, monkeypatch
):
    def attention(x):
        heads = x.view(1, 2, 4, 8)
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)

    f, x, standing_in = torch2jax(attention), normal(64), gpu_generators.standing_in
    expected, left = f(x, rng=key(0)), iter(range(intrusions))

    @contextlib.contextmanager
    def disturbed(*args):
        with standing_in(*args):
            if next(left, None) is not None:
                torch.rand(1, device=gpu)
            yield

    monkeypatch.setattr(gpu_generators, "standing_in", disturbed)
    if intrusions == 2:
        close(f(x, rng=key(0)), expected, tol=0)
    else:
        with pytest.warns(RandomnessWarning, match="another thread"):
            f(x, rng=key(0)).block_until_ready()


@pytest.mark.parametrize("seed", [torch.manual_seed, torch.cuda.manual_seed], ids=["all", "cuda"])
@pytest.mark.parametrize("declared", [False, True], ids=["traced", "output_shapes"])
@pytest.mark.parametrize("keyed", [False, True], ids=["no_key", "key"])
def test_seeding_inside_leaves_every_gpus_generator_as_it_was(gpu, seed, declared, keyed):
    def fn(x):
        seed(5)
        return x * torch.rand_like(x)

    expected = fn(tensor(ONES).to(gpu))
    torch.cuda.manual_seed_all(7 if declared else 5)
    f, before = torch2jax(fn, output_shapes=(lambda x: x) if declared else None), states()
    for _ in range(3):
        close(f(ONES, rng=key(0) if keyed else None), expected)
        assert states() == before


@torch.library.custom_op("torch2jax_tests::extension_mask", mutates_args=())
def extension_mask(x: torch.Tensor) -> torch.Tensor:
    """Reads the global generator as flash-attn does, without any of torch's random operators."""
    generator = torch.cuda.default_generators[x.device.index]
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + 4)
    return torch.from_numpy(np.random.default_rng([seed, offset]).random(x.shape) > 0.5).to(x)


extension_mask.register_fake(torch.empty_like)


@pytest.mark.parametrize("declared", [False, True], ids=["traced", "output_shapes"])
def test_an_extension_that_reads_the_global_generator_follows_the_key(gpu, declared):
    fn = lambda x: x * extension_mask(x.detach())
    f, before = torch2jax(fn, output_shapes=(lambda x: x) if declared else None), states()
    mask, pullback = jax.vjp(lambda x: f(x, rng=key(0)), ONES)
    close([f(ONES, rng=key(0)), *pullback(ONES), *pullback(ONES)], [mask] * 3, tol=0)
    assert not np.array_equal(f(ONES, rng=key(1)), mask) and states() == before
    with pytest.warns(RandomnessWarning, match="rng="):
        jax.grad(lambda x: torch2jax(fn)(x).sum())(ONES).block_until_ready()
