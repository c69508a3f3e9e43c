"""Each script in examples/, in a shrunk form. The scripts also check their own results."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.host]

EXAMPLES = Path(__file__).parents[2] / "examples"
DATA_PARALLEL = [EXAMPLES / "data_parallel.py", "--steps", 10, "--batch-size", 32]
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_", "SLURM_")


def needs(*modules):
    for module in modules:
        pytest.importorskip(module)


def run(folder, *commands, env=None):
    """Runs Python commands side by side, in `folder`. Returns what they printed."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(LAUNCHER_VARIABLES)}
    with contextlib.ExitStack() as stack:
        started = []
        for command in commands:
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            process = subprocess.Popen(
                [sys.executable, *map(str, command)],
                cwd=folder,
                env=inherited | {"MPLBACKEND": "agg"} | (env or {}),
                stdout=log,
                stderr=log,
            )
            stack.callback(stop, process)
            started.append((process, log))
        output = ""
        for process, log in started:
            code = process.wait(timeout=500)
            log.seek(0)
            output += log.read()
            assert code == 0, output
        assert not re.search(r"(State|Randomness|Derivative|Performance)Warning", output), output
        return output


def stop(process):
    process.terminate()  # torchrun passes this on to its workers.
    try:
        process.wait(timeout=40)
    except subprocess.TimeoutExpired:  # jax.distributed takes SIGTERM as a preemption notice.
        process.kill()
        process.wait()


def number(pattern, output):
    (found,) = re.findall(pattern, output)
    return float(found)


def is_png(path):
    return path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.download
def test_demo(tmp_path):
    needs("transformers")
    output = run(tmp_path, [EXAMPLES / "demo.py", "The film was dreadful.", "I loved it."])
    assert re.findall("NEGATIVE|POSITIVE", output) == ["NEGATIVE", "POSITIVE"]
    assert re.findall(r"(\S+) #{40}", output) == ["dreadful", "loved"]
    assert number(r"logits match.* (\S+)", output) < 1e-3
    assert number(r"gradients match.* (\S+)", output) < 1e-3


def test_sampling(tmp_path):
    needs("blackjax", "matplotlib")
    command = [EXAMPLES / "sampling.py", "--chains", 8, "--warmup", 30, "--draws", 60]
    moments = re.findall(r"= (\S+) \+- (\S+) \(exact: (\S+)\)", run(tmp_path, command))
    assert len(moments) == 4
    for estimate, error, exact in (map(float, row) for row in moments):
        assert abs(estimate - exact) < 5 * error < 2.5
    assert is_png(tmp_path / "sampling.png")


def test_neural_ode(tmp_path):
    needs("diffrax", "optax", "matplotlib")
    output = run(tmp_path, [EXAMPLES / "neural_ode.py", "--steps", 150])
    assert number(r"step +149: loss (\S+)", output) < 0.05 * number(r" 0: loss (\S+)", output)
    assert number(r"RMS error ([\d.]+)", output) < 0.3 * number(r"of RMS ([\d.]+)", output)
    assert is_png(tmp_path / "neural_ode.png")


@pytest.mark.download
def test_finetune(tmp_path):
    needs("transformers", "optax", "matplotlib", "tqdm")
    command = [EXAMPLES / "finetune.py", "--steps", 3, "--batch-size", 1, "--length", 24]
    output = run(tmp_path, command)
    assert number(r"After: loss ([\d.]+)", output) < number(r"Before: loss ([\d.]+)", output)
    assert is_png(tmp_path / "finetune.png")


def free_ports():
    """Two ports in a row: one for torchrun's store, and the next for JAX's coordinator."""
    while True:
        with socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", 0))
            port = first.getsockname()[1]
            with contextlib.suppress(OSError, OverflowError):  # The next one is taken.
                second.bind(("127.0.0.1", port + 1))
                return port, port + 1


def held_out_loss(output):
    return number(r"held out: loss ([\d.]+)", output)


@pytest.fixture(scope="module")
def one_device_loss(tmp_path_factory):
    needs("sklearn", "optax")
    output = run(tmp_path_factory.mktemp("one"), [*DATA_PARALLEL, "--cpu-devices", 1])
    assert "1 device(s) in 1 process(es)" in output
    assert held_out_loss(output) < 0.9 * number(r"step +0: loss ([\d.]+)", output)
    return held_out_loss(output)


@pytest.mark.parametrize("launcher", ["hand", "torchrun"])
def test_data_parallel_in_two_processes(launcher, one_device_loss, tmp_path):
    store, coordinator = free_ports()
    address, script = f"127.0.0.1:{coordinator}", [*DATA_PARALLEL, "--cpu-devices", 2]
    if launcher == "hand":
        flags = ["--coordinator", address, "--processes", 2]
        commands = [[*script, *flags, "--rank", rank] for rank in range(2)]
    else:
        flags = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", store]
        commands = [["-m", "torch.distributed.run", *flags, *script]]
    output = run(tmp_path, *commands, env={"JAX_COORDINATOR_BIND_ADDRESS": address})
    assert "4 device(s) in 2 process(es)" in output
    assert held_out_loss(output) == pytest.approx(one_device_loss, rel=1e-4)
