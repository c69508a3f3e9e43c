"""A strictly fused program needs neither torch nor torch2jax."""

import jax
import numpy as np
import pytest
import torch
from support import close, normal, run_python, tensor
from torch import nn

from torch2jax import torch2jax

pytestmark = [pytest.mark.host, pytest.mark.slow]

LOAD = """
    import sys

    sys.modules["torch"] = sys.modules["torch2jax"] = None  # Importing either now fails.
    import jax
    import numpy as np

    folder = sys.argv[1]
    with open(f"{folder}/program", "rb") as file:
        program = jax.export.deserialize(bytearray(file.read()))
    assert program.platforms == ("cpu", "cuda", "tpu")
    x = np.load(f"{folder}/x.npy")
    np.savez(f"{folder}/results.npz", *jax.value_and_grad(program.call)(x))
"""


def test_a_process_without_torch_runs_an_export(tmp_path):
    pytest.importorskip("flatbuffers")
    net = nn.Sequential(nn.Conv1d(2, 3, 2), nn.GELU(), nn.LayerNorm(4), nn.Linear(4, 5))
    fn = lambda x: net(x).log_softmax(-1)[:, torch.arange(3), torch.tensor([4, 0, 2])].sum()
    x = normal(3, 2, 5)
    export = jax.export.export(
        jax.jit(torch2jax(fn, fuse="strict")), platforms=["cpu", "cuda", "tpu"]
    )
    exported = export(x)
    assert "custom_call" not in exported.mlir_module()
    (tmp_path / "program").write_bytes(exported.serialize(vjp_order=1))
    np.save(tmp_path / "x.npy", x)

    done = run_python(LOAD, str(tmp_path), env={"JAX_PLATFORMS": "cpu"})
    assert done.returncode == 0, done.stderr
    leaf = tensor(x, grad=True)
    expected = fn(leaf)
    close(
        list(np.load(tmp_path / "results.npz").values()),
        [expected, *torch.autograd.grad(expected, leaf)],
        1e-4,
    )
