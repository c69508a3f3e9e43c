"""`jax2torch` on GPUs. On the mock, a test also fails if two streams race during it."""

import jax
import jax.numpy as jnp
import pytest
import torch
from support import close

from torch2jax import jax2torch

pytestmark = pytest.mark.host  # They choose their devices themselves.


@jax2torch
def layer(w, x):
    return jnp.sin(jnp.tanh(x * w))


def train(f, device, steps=4):
    """Writes to inputs and results, and frees them, with no host sync until the end."""
    w = torch.linspace(0, 1, 64).to(device).requires_grad_()
    x, total = torch.ones(64, device=device), 0
    for _ in range(steps):
        torch.cuda._sleep(10_000_000) if w.is_cuda else None
        y = f(w, x + 1).mul_(2)
        y.square().sum().backward()
        with torch.no_grad():
            total = total + f(w, x)
            x.add_(0.1)
            w.sub_(0.1 * w.grad)
        w.grad = None
    return w.detach().cpu(), total.cpu()


def expected_training():
    return train(lambda w, x: torch.sin(torch.tanh(x * w)), "cpu")


def test_training_on_the_default_stream(gpus):
    ((_, device),) = gpus(1)
    close(train(layer, device), expected_training())


def test_training_on_a_side_stream(gpus):
    ((_, device),) = gpus(1)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        close(train(layer, device), expected_training())


def test_training_on_a_gpu_that_is_not_the_current_one(gpus):
    _, (_, device) = gpus(2)
    close(train(layer, device), expected_training())
    assert layer(*torch.ones(2, 3, device=device)).device == device


def test_other_jax_work_does_not_reuse_memory_that_torch_still_reads(gpus):
    ((gpu, device),) = gpus(1)
    w = torch.ones(64, device=device, requires_grad=True)
    other = jax.device_put(jnp.ones(64), gpu)
    scribble = jax.jit(lambda a: [a + i for i in range(8)])
    for _ in range(3):
        with torch.no_grad():
            layer(w, w)
        scribble(other)
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
            y = layer(w, w) + 0
        scribble(other)
    close(torch.autograd.grad(y.sum(), w), torch.autograd.grad((w * w).tanh().sin().sum(), w))


def test_a_step_does_not_make_the_host_wait(gpus, mock_cuda):
    ((_, device),) = gpus(1)
    w = torch.ones(64, device=device, requires_grad=True)

    def syncs_after_a_step():
        layer(w, 2 * w).sum().backward()
        return {name: n for name, n in mock_cuda.calls().items() if "Synchronize" in name}

    assert syncs_after_a_step() == syncs_after_a_step()


def test_a_write_that_torch_does_not_count_gives_nan(gpus):
    ((_, device),) = gpus(1)
    w, x = torch.ones(4, device=device, requires_grad=True), torch.ones(4, device=device)
    y = layer(w, x)
    x.data.mul_(2)
    assert torch.autograd.grad(y.sum(), w)[0].isnan().all()


def test_cpu_tensors_stay_on_the_cpu_and_do_not_mix(gpus):
    ((_, device),) = gpus(1)
    x = torch.ones(3)
    assert layer(x, x).is_cpu
    with pytest.raises(ValueError, match=r"args\[0\] is on cpu and args\[1\] is on cuda"):
        layer(x, x.to(device))
