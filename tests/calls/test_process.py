"""The life of a process: exit, Ctrl-C, fork, and what one process leaves for the next."""

import functools
import importlib
import json
import pickle
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time

import jax
import jax.numpy as jnp
import pytest
import torch
from support import close, normal, read_until, run_python, started_python

from torch2jax import torch2jax

pytestmark = pytest.mark.host

PRELUDE = """
import os, sys, threading, time
import jax, jax.numpy as jnp, torch
from torch2jax import torch2jax
jax.config.update("jax_platforms", "cpu")
"""


def script(body):
    return PRELUDE + textwrap.dedent(body)


def output_of(body, *args):
    done = run_python(script(body), *map(str, args))
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_interpreter_exits_during_calls():
    """One call is in flight on XLA's thread, with more queued, and one on a daemon thread."""
    output = output_of("""
        started = threading.Semaphore(0)

        def slow(x):
            started.release()
            time.sleep(0.3)
            return x + 1

        f = torch2jax(slow, output_shapes=lambda x: x, lock=False)
        def for_ever():
            while True:
                f(jnp.ones(3)).block_until_ready()

        threading.Thread(target=for_ever, daemon=True).start()
        started.acquire()
        jax.jit(lambda x: jax.lax.fori_loop(0, 5, lambda _, x: f(x @ x), x))(jnp.eye(500))
        started.acquire()
        print("leaving")
    """)
    assert output == "leaving\n"


@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_ctrl_c_is_a_keyboard_interrupt(run):
    armed = functools.cache(list)  # Hidden from the scan, or arming it would start a new trial run.

    def fn(x):
        if armed():
            signal.raise_signal(armed().pop())
        return x + 1

    f, x = run(torch2jax(fn, on_error="nan")), normal(3)
    f(x).block_until_ready()
    with pytest.raises(KeyboardInterrupt):
        armed().append(signal.SIGINT)
        f(x).block_until_ready()
    close(f(x), x + 1)


@pytest.mark.slow
def test_a_forked_child_is_told_to_use_spawn():
    output = output_of("""
        f, x = torch2jax(torch.sin), jnp.ones(3)
        jitted = jax.jit(f)
        jitted(x).block_until_ready()
        if os.fork() == 0:
            __import__("signal").alarm(30)
            for call in (f, jitted):
                try:
                    call(x).block_until_ready()
                except (RuntimeError, ValueError) as error:
                    print(error, flush=True)
            os._exit(0)
        print("child:", os.wait()[1], "parent:", f"{jitted(x)[0]:.3f}")
    """)
    assert output.count("'spawn'") == 2
    assert "child: 0 parent: 0.841" in output


def on_each_device(f, devices):
    """`f` under `shard_map`. XLA runs all shards but one on threads of its own."""
    mesh = jax.sharding.Mesh(devices, "i")
    return jax.jit(jax.shard_map(f, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")))


def test_set_num_threads_reaches_xlas_threads(devices, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    step = on_each_device(torch2jax(lambda x: x + torch.get_num_threads()), devices(4))
    for count in (1, 3, 2):
        torch.set_num_threads(count)
        for _ in range(3):  # The later calls take the fast path.
            close(step(jnp.zeros(4)), jnp.full(4, count))


def test_dynamos_settings_reach_xlas_threads(devices):
    config = importlib.import_module("torch._dynamo.config")
    for limit in (64, config.cache_size_limit):
        with config.patch(cache_size_limit=limit):
            f = torch2jax(lambda x: x + config.cache_size_limit)
            close(on_each_device(f, devices(4))(jnp.zeros(4)), jnp.full(4, limit))


def test_no_device_goes_on_to_a_collective_while_others_wait_for_their_first_call(devices):
    """It would wait there for all their compiling, and XLA gives up after 40 seconds."""
    log = []

    def compiling(x):
        time.sleep(0.2)
        log.append("first")
        return x + 1

    first = torch2jax(compiling, output_shapes=lambda x: x, lock=threading.Lock())
    second = torch2jax(
        lambda x: log.append("second") or x + 1, output_shapes=lambda x: x, lock=False
    )
    close(on_each_device(lambda x: second(first(x)), devices(3))(jnp.zeros(3)), jnp.full(3, 2))
    assert log == ["first"] * 3 + ["second"] * 3


@torch2jax
def decorated(x):
    return x.cos()


def test_pickling():
    net, x = torch.nn.Linear(3, 2), normal(4, 3)
    wrapped = [decorated, torch2jax(net, batch_axes=0), torch2jax(torch.sin, nondiff_argnums=0)]
    for f in wrapped:
        use = lambda g: jax.value_and_grad(lambda x: g(x).sum())(x)
        close(use(pickle.loads(pickle.dumps(f))), use(f))
    with pytest.raises((AttributeError, pickle.PicklingError), match="lambda"):
        pickle.dumps(torch2jax(lambda x: x))


@pytest.mark.slow
def test_a_spawned_worker(tmp_path):
    (path := tmp_path / "main.py").write_text(
        script("""
        import multiprocessing

        @torch2jax
        def cube(x):
            return x**3

        def slope(f):
            return float(jax.grad(f)(2.0))

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(slope, [cube, torch2jax(torch.square)]))
        """)
    )
    done = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=200)
    assert done.stdout == "[12.0, 4.0]\n", done.stderr


@pytest.mark.slow
def test_caches_and_saved_executables_across_runs(tmp_path):
    """The second run wraps the same functions in the other order."""
    body = """
        import hashlib, json, pathlib, pickle
        from jax.experimental import serialize_executable as saved

        folder, first = pathlib.Path(sys.argv[1]), sys.argv[2] == "first"
        jax.config.update("jax_compilation_cache_dir", str(folder / "cache"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
        x, events, report = jnp.ones(3), [], {}
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

        def load(scale):
            return saved.deserialize_and_load(*pickle.loads((folder / str(scale)).read_bytes()))

        if not first:
            try:
                load(2)(x)[0].block_until_ready()
            except (RuntimeError, ValueError) as error:
                report["early"] = str(error)
        for scale in (2, 3) if first else (3, 2):
            f = torch2jax((lambda s: lambda x: (s * x).sum())(scale))
            lowered = jax.jit(jax.value_and_grad(f)).lower(x)
            events.clear()
            compiled = lowered.compile()
            hit = any("cache_hits" in event for event in events)
            if first:
                (folder / str(scale)).write_bytes(pickle.dumps(saved.serialize(compiled)))
            values = [float(run(x)[1][0]) for run in (compiled, load(scale))]
            report[scale] = lowered.as_text(), hit, values
        print(json.dumps(report))
    """
    first, second = (json.loads(output_of(body, tmp_path, run)) for run in ("first", "second"))
    assert "wrap the same function" in second["early"]
    for scale in "23":
        assert first[scale][1:] == [False, [int(scale)] * 2]
        assert second[scale] == [first[scale][0], True, [int(scale)] * 2]


STALL = """
    jax.config.update("jax_num_cpu_devices", 4)

    def check(x):
        if x.sum() == 2:
            raise ArithmeticError("shard two is bad")
        return x

    if sys.argv[1] == "torch2jax":
        f = torch2jax(check, output_shapes=lambda x: x)
    else:
        f = lambda x: jax.pure_callback(check, x, x)
    mesh = jax.sharding.Mesh(jax.devices(), "i")
    total = jax.shard_map(
        lambda x: jax.lax.psum(f(x), "i"), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P(),
        check_vma=False,
    )
    try:
        jax.jit(total)(jnp.arange(4.0)).block_until_ready()
    finally:
        print("XLA returned")
"""


@pytest.mark.slow
def test_a_shard_that_raises_before_a_collective_is_printed_at_once():
    with started_python(script(STALL), "torch2jax") as process:
        output = read_until(process, "shard two is bad")
    assert re.search(r"(?s)rank 0, device cpu:2.*in check", output)
    assert "XLA returned" not in output


@pytest.mark.slow
def test_the_stall_that_follows_is_xlas_own():
    """The control: with JAX's own callback too, the other shards wait for the one that failed."""
    with started_python(script(STALL), "pure_callback") as process:
        read_until(process, "shard two is bad")
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(timeout=4)


@pytest.mark.slow
def test_five_thousand_leaves():
    f = torch2jax(lambda xs: {name: 2 * x for name, x in xs.items()})
    leaves = {f"leaf{i:04}": jnp.float32(i) for i in range(5000)}
    assert [float(y) for y in f(leaves).values()] == list(range(0, 10_000, 2))


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    size = 2**31 + 8
    x = jax.jit(lambda: jnp.pad(jnp.full(4, 7, jnp.uint8), (size - 4, 0)))()
    y, tail = torch2jax(lambda x: (x + 1, x[-5:]))(x)
    assert tail.tolist() == [0, 7, 7, 7, 7] and y.shape == (size,)
    assert torch.from_dlpack(y)[[0, -5, -1]].tolist() == [1, 1, 8]
