import jax
import pytest
import torch


@pytest.fixture
def gpus():
    """`gpus(n)` gives n real GPUs as pairs of a JAX device and a torch device, or skips."""

    def take(count):
        found = [d for d in jax.local_devices() if d.platform == "gpu"]
        usable = found if torch.cuda.is_available() else []
        if len(usable) < count:
            pytest.skip(f"needs {count} GPU(s) that both JAX and torch can use")
        return [(d, torch.device("cuda", d.local_hardware_id)) for d in usable[:count]]

    return take


@pytest.fixture
def two_gpus(gpus):
    return gpus(2)


@pytest.fixture
def gpu(gpus):
    """torch's name for one GPU, which is JAX's default device during the test."""
    ((device, name),) = gpus(1)
    with jax.default_device(device), torch.cuda.device(name):
        yield name
