"""Every test runs on the CPU, and again on the GPU where both frameworks have one."""

import gc
import os
import signal
import threading

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # The workers already use the cores.
# Compiling is most of the suite's time. This leaves the HLO passes on, and only LLVM's off.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import jax
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, Mesh
from torch.distributions import Distribution

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore Ctrl-C.
jax.config.update("jax_num_cpu_devices", 8)
# The tests compare with float32 results, so no GPU may round to TF32.
jax.config.update("jax_default_matmul_precision", "highest")
torch.backends.cudnn.allow_tf32 = False

PLATFORMS = ["cpu", "gpu"] if jax.default_backend() == "gpu" else ["cpu"]


def pytest_addoption(parser):
    parser.addoption(
        "--immovable-storages",
        action="store_true",
        help="hides UntypedStorage._swap_data_ptr_, which torch lacks before 2.12",
    )


def pytest_configure(config):
    def missing(_):
        raise AttributeError("_swap_data_ptr_")

    if config.getoption("--immovable-storages"):
        torch.UntypedStorage._swap_data_ptr_ = property(missing)


def pytest_collection_finish():
    """What has been imported stays for good. A collection that walked it would take a second."""
    gc.collect()
    gc.freeze()


def pytest_generate_tests(metafunc):
    once = metafunc.definition.get_closest_marker("host")
    metafunc.parametrize("platform", ["cpu"] if once else PLATFORMS, indirect=True)


@pytest.fixture(autouse=True)
def platform(request):
    torch.manual_seed(1234)
    Distribution.set_default_validate_args(True)  # torch.compile turns it off for the process.
    before = jax.config.jax_default_device
    jax.config.update("jax_default_device", jax.devices(request.param)[0])
    yield request.param
    jax.config.update("jax_default_device", before)


@pytest.fixture
def devices(platform):
    """`devices(n)` gives n devices of the platform under test, or skips."""

    def take(count):
        found = jax.devices(platform)
        if len(found) < count:
            pytest.skip(f"needs {count} {platform} devices, found {len(found)}")
        return found[:count]

    return take


@pytest.fixture
def mesh_of(devices):
    def make(kind, **sizes):
        grid = np.reshape(devices(np.prod(list(sizes.values()))), list(sizes.values()))
        return Mesh(grid, tuple(sizes), axis_types=(getattr(AxisType, kind),) * len(sizes))

    return make


@pytest.fixture
def mock_cuda():
    """The `mock_cuda` module, with its counts and switches. Off the mock, the test is skipped."""
    if "MOCK_CUDA_BUILD" not in os.environ:
        pytest.skip("needs the pretend GPUs of scripts/mock-gpu")
    import mock_cuda

    return mock_cuda


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def busy_thread():
    """`busy_thread(work)` repeats `work` on another thread until the test ends."""
    done, threads = threading.Event(), []

    def start(work):
        def repeat():
            while not done.wait(0.0005):
                work()

        threads.append(threading.Thread(target=repeat))
        threads[-1].start()

    yield start
    done.set()
    for thread in threads:
        thread.join()
