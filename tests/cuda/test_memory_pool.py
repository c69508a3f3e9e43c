"""JAX and torch allocating from one pool, CUDA's own. The settings are read at start-up."""

import pytest
from support import run_python

pytestmark = [pytest.mark.host, pytest.mark.slow]

ONE_POOL = {
    "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async",
    "PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


def passes(code):
    done = run_python(code, env=ONE_POOL)
    assert done.returncode == 0 and "mock CUDA:" not in done.stderr, done.stderr


def test_both_allocate_from_one_pool_and_a_training_loop_is_right(gpus):
    gpus(1)
    passes("""
        import jax, numpy as np, torch
        from torch2jax import torch2jax

        torch.zeros(1, device="cuda:0")
        before = torch.cuda.memory_allocated(0)
        array = jax.device_put(np.zeros(1 << 24, np.uint8)).block_until_ready()
        assert torch.cuda.memory_allocated(0) - before >= array.nbytes

        loss = lambda w: (w.sin() * w).sum()
        step = jax.jit(lambda w: w - 0.1 * jax.grad(torch2jax(loss))(w), donate_argnums=0)
        w, expected = jax.numpy.linspace(-1, 1, 1000), torch.linspace(-1, 1, 1000)
        for _ in range(20):
            w, expected = step(w), expected - 0.1 * torch.func.grad(loss)(expected)
        np.testing.assert_allclose(w, expected, atol=1e-5)
    """)


@pytest.mark.hardware("it fills most of a GPU, and depends on how the driver reuses memory")
def test_each_can_use_the_memory_that_the_other_has_freed(gpus):
    gpus(1)
    passes("""
        import jax.numpy as jnp, torch

        # Two of these do not fit at once.
        count = int(0.6 * torch.cuda.mem_get_info(0)[0]) // 4
        for _ in range(3):
            array = jnp.ones(count, jnp.float32)
            assert array.min() == 1
            array.delete()
            tensor = torch.full([count], 2.0, device="cuda:0")
            assert tensor.min() == 2
            del tensor
            torch.cuda.synchronize(0)
    """)
