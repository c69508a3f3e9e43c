"""XLA's real GPU compiler accepts our programs. It needs a CUDA plugin, but no GPU: nothing runs.

`scripts/gpu-compile` installs each plugin and runs this file. It names the plugin's CUDA major in
TORCH2JAX_TEST_CUDA, which turns a missing plugin from a skip into a failure.
"""

import importlib.util
import os
import re
from pathlib import Path

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from torch2jax import _core, torch2jax, wrap_module
from torch2jax._fusion.ops import attention

pytestmark = pytest.mark.host

ROWS = PartitionSpec("rows")
WHOLE = PartitionSpec()


@pytest.fixture(scope="module")
def gpus():
    """Two devices that can be compiled for."""
    majors = [m for m in ("12", "13") if importlib.util.find_spec(f"jax_cuda{m}_plugin")]
    if expected := os.environ.get("TORCH2JAX_TEST_CUDA"):
        assert majors == [expected]
    elif not majors:
        pytest.skip("needs JAX's CUDA plugin: run scripts/gpu-compile")
    elif jax.default_backend() != "gpu":
        pytest.skip("without a GPU the plugin needs the settings of scripts/gpu-compile")
    config = Path(__file__).with_name("a100.txtpb").read_text()
    topology = topologies.get_topology_desc("a100", "cuda", target_config=config, topology="1x1x2")
    assert [device.platform for device in topology.devices] == ["gpu", "gpu"]
    return topology.devices


@pytest.fixture
def on_gpu(gpus):
    """Describes a tree of arrays as lying on the first GPU."""
    return lambda tree: described(tree, NamedSharding(Mesh(gpus[:1], ("gpu",)), WHOLE))


def described(tree, sharding):
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def compiled(function, *args):
    return jax.jit(function).lower(*args).compile().as_text()


def calls(hlo):
    """The result types of each of our custom calls, such as `["f32[8,4]"]`."""
    results = re.findall(r'= (.*?) custom-call\(.*custom_call_target="torch2jax"', hlo)
    return [re.findall(r"\w+\[[\d,]*\]", result) for result in results]


def layer(w, x):
    return torch.tanh(x @ w)


def test_an_unregistered_target_is_refused(on_gpu):
    """The control: the other tests would fail if our handler were not registered for CUDA."""
    unknown = jax.ffi.ffi_call("torch2jax_unregistered", floats(4))
    with pytest.raises(jax.errors.JaxRuntimeError, match="torch2jax_unregistered"):
        compiled(unknown, on_gpu(floats(4)))


def test_a_target_registered_only_for_the_cpu_is_refused(on_gpu):
    jax.ffi.register_ffi_target("torch2jax_cpu_only", _core.handlers["cpu"], platform="cpu")
    with pytest.raises(jax.errors.JaxRuntimeError, match="torch2jax_cpu_only"):
        compiled(jax.ffi.ffi_call("torch2jax_cpu_only", floats(4)), on_gpu(floats(4)))


def test_forward(on_gpu):
    hlo = compiled(torch2jax(layer), *on_gpu((floats(3, 5), floats(8, 3))))
    assert calls(hlo) == [["f32[8,5]"]]


def test_gradient(on_gpu):
    f = torch2jax(layer)
    step = jax.value_and_grad(lambda w, x: f(w, x).sum())
    forward, backward = calls(compiled(step, *on_gpu((floats(3, 5), floats(8, 3)))))
    assert "f32[8,5]" in forward
    assert backward == ["f32[3,5]"]


def test_gradient_of_a_module(on_gpu):
    net = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5))
    apply, params, state = wrap_module(net)

    def loss(params, state, x):
        out, state = apply(params, state, x, train=True)
        return out.sum(), state

    step = jax.value_and_grad(loss, has_aux=True)
    forward, backward = calls(compiled(step, *on_gpu((params, state, floats(8, 3)))))
    assert "f32[8,5]" in forward
    assert sorted(backward) == ["f32[5,3]", "f32[5]", "f32[5]", "f32[5]"]


def test_gradient_of_a_random_function(on_gpu):
    f = torch2jax(lambda x: torch.nn.functional.dropout(x, 0.5))
    step = jax.value_and_grad(lambda x, key: f(x, rng=key).sum())
    forward, backward = calls(compiled(step, *on_gpu((floats(8, 3), jax.random.key(0)))))
    assert "f32[8,3]" in forward
    assert backward == ["f32[8,3]"]


@pytest.fixture(params=["shard_map", "explicit", "auto"])
def split(request, gpus):
    """`layer` with its rows split over two GPUs, and its arguments."""
    kind = AxisType.Explicit if request.param == "explicit" else AxisType.Auto
    mesh = Mesh(np.array(gpus), ("rows",), axis_types=(kind,))
    if request.param == "shard_map":
        f = jax.shard_map(torch2jax(layer), mesh=mesh, in_specs=(WHOLE, ROWS), out_specs=ROWS)
    else:
        f = torch2jax(layer, batch_axes=(None, 0))
    w = described(floats(3, 5), NamedSharding(mesh, WHOLE))
    x = described(floats(8, 3), NamedSharding(mesh, ROWS))
    return f, w, x


def test_two_gpus_each_run_their_own_rows(split):
    hlo = compiled(*split)
    assert calls(hlo) == [["f32[4,5]"]]
    assert "all-gather" not in hlo


def test_two_gpus_sum_the_gradient_of_a_shared_weight(split):
    f, w, x = split
    hlo = compiled(jax.value_and_grad(lambda w, x: f(w, x).sum()), w, x)
    forward, backward = calls(hlo)
    assert "f32[4,5]" in forward
    assert backward == ["f32[3,5]"]
    assert "all-reduce" in hlo
    assert "all-gather" not in hlo


# Fused attention

# XLA would otherwise time its candidate kernels, which takes a GPU.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def attention_step(**options):
    attend = torch.nn.functional.scaled_dot_product_attention
    f = torch2jax(lambda *x: attend(*x, is_causal=True, **options).float().sum(), fuse="strict")
    return jax.jit(jax.value_and_grad(lambda *x: f(*x, rng=jax.random.key(0)), (0, 1, 2)))


def heads(length, dtype=jnp.bfloat16, features=64):
    return [jax.ShapeDtypeStruct((2, 16, length, features), dtype)] * 3


@pytest.mark.parametrize(("length", "dropout"), [(4096, 0.0), (16384, 0.1)])
def test_the_memory_of_attention_grows_with_the_length(on_gpu, length, dropout):
    program = attention_step(dropout_p=dropout).lower(*on_gpu(heads(length))).compile(UNTUNED)
    assert program.memory_analysis().temp_size_in_bytes < 300e6 * length / 4096


def test_attention_is_cudnns_where_that_applies(gpus, on_gpu, monkeypatch):
    """To build cuDNN's kernel takes a GPU. So this pretends that it can be, and only lowers."""
    monkeypatch.setattr(attention, "_compiles", lambda *_: True)
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    kernels = lambda text: set(re.findall(r"__cudnn\$(\w+)", text))
    used = lambda step, args: kernels(step.lower(*args).as_text())
    both = {"fmhaSoftmax", "fmhaSoftmaxBackward"}
    assert used(attention_step(), on_gpu(heads(128))) == both

    mesh = Mesh(np.array(gpus), ("rows",), axis_types=(AxisType.Auto,))
    split = described(heads(128), NamedSharding(mesh, ROWS))
    gradients = lambda *x: attention_step()(*x)[1]
    assert (
        used(jax.jit(jax.shard_map(gradients, mesh=mesh, in_specs=ROWS, out_specs=ROWS)), split)
        == both
    )

    assert not used(attention_step(), split)
    assert not used(attention_step(dropout_p=0.1), on_gpu(heads(1024)))
    assert not used(attention_step(), on_gpu(heads(128, jnp.float32)))
    assert not used(attention_step(), on_gpu(heads(128, features=20)))
    assert not kernels(
        jax.export.export(attention_step(), platforms=["cuda"])(*heads(128)).mlir_module()
    )
