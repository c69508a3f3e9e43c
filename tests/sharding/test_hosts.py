"""Two real processes with two CPU devices each, joined over loopback.

`test_examples.py` trains across them too, by hand and under torchrun.
"""

import contextlib
import json
import re
import socket

import pytest
from support import close, read_until, started_python

pytestmark = [pytest.mark.slow, pytest.mark.host]

RANK = """
import json, sys, time
import jax, jax.numpy as jnp, numpy as np, torch
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from torch2jax import j2t, torch2jax, wrap_module, write_back

address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
rows, report = np.random.default_rng(0).standard_normal((8, 3), np.float32), {}

def make_net():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4))

def refusal(action):
    try:
        action()
    except ValueError as error:
        return str(error)

for kind in ("Explicit", "Auto"):
    mesh = jax.make_mesh((4,), ("data",), (getattr(AxisType, kind),))
    put = lambda x, *spec: jax.make_array_from_callback(
        x.shape, NamedSharding(mesh, P(*spec)), np.asarray(x).__getitem__
    )
    net, x = make_net(), put(rows, "data")
    apply, params, state = wrap_module(net, batch_axes=0)
    params = jax.tree.map(lambda p: put(p, "data"), params)

    def step(params, x):
        loss, grads = jax.value_and_grad(lambda p: (apply(p, state, x)[0] ** 2).mean())(params)
        return jax.tree.map(lambda p, g: p - 0.5 * g, params, grads), loss

    with jax.set_mesh(mesh):
        hlo, losses = jax.jit(step).lower(params, x).as_text(), []
        for _ in range(3):
            params, loss = jax.jit(step)(params, x)
            losses.append(float(loss))
        # Eager, and with a function that needs real values to be traced.
        doubled = torch2jax(lambda x: x * 2 if x.abs().sum() > 0 else x, batch_axes=0)(x)
        noise = torch2jax(torch.rand_like, batch_axes=0)(x, rng=jax.random.key(0))
        # Each process converts only its own devices' shards, and the loss is combined over all.
        by_rows = lambda name, like: NamedSharding(mesh, P("data"))
        scored = make_net()
        scored.register_forward_hook(lambda module, args, out: out.square().mean())
        score, placed, _ = wrap_module(
            scored, shardings=by_rows, batch_axes=0, shard_scalars="mean"
        )
        first_loss = float(jax.jit(score)(placed, {}, x)[0])
    for shard in doubled.addressable_shards:
        np.testing.assert_array_equal(shard.data, 2 * rows[shard.index])
    report[kind] = {
        "hlo": hlo,
        "losses": losses,
        "first loss": first_loss,
        "shards": [shard.data.shape for shard in placed["0.weight"].addressable_shards],
        "draws": [float(np.asarray(shard.data)[0, 0]) for shard in noise.addressable_shards],
        "j2t": refusal(lambda: j2t(x)),
        "write_back": refusal(lambda: write_back(net, params)),
    }

net, report["torch"] = make_net(), []
optimizer = torch.optim.SGD(net.parameters(), 0.5)
for _ in range(3):
    optimizer.zero_grad()
    (loss := net(torch.tensor(rows)).square().mean()).backward()
    optimizer.step()
    report["torch"].append(loss.item())
print("REPORT", json.dumps(report))

def check(x):
    if (x == float(rows[-1, -1])).any():
        raise ArithmeticError("the last row is bad")
    return x

jax.jit(lambda x: torch2jax(check, batch_axes=0)(x).sum())(x).block_until_ready()
time.sleep(60)
"""


@pytest.fixture(scope="module")
def ranks():
    """Each rank's report, and what the second rank prints after it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(started_python(RANK, address, rank)) for rank in (0, 1)]
        reports = [json.loads(read_until(p, "REPORT").rpartition("REPORT")[2]) for p in started]
        return reports, read_until(started[1], "the last row is bad")


def test_training_across_processes(ranks):
    """One test, so that one pair of processes serves all of it."""
    (first, second), failure = ranks
    for kind in ("Explicit", "Auto"):
        for report in (first, second):
            close(report[kind]["losses"], report["torch"])
            close(report[kind]["first loss"], report["torch"][0])
            assert report[kind]["shards"] == [[1, 3]] * 2
            assert "process_allgather" in report[kind]["j2t"]
            assert "sharded across hosts" in report[kind]["write_back"]
        assert first[kind]["hlo"] == second[kind]["hlo"]
        assert len({*first[kind]["draws"], *second[kind]["draws"]}) == 4
    assert re.search(r"(?s)rank 1, device cpu:1:.*in check", failure)
