"""What every case shares: its description, the contenders' names, and interleaved timing."""

import dataclasses
import importlib.util
import inspect
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch

OURS, TORCH, PEER = "torch2jax", "plain torch", "wrap-torch2jax"
JAX = "plain JAX"
CALL, TORCHAX = "torch2jax, not fused", "torchax"
BUFFER_CALLBACK, PURE_CALLBACK = "buffer_callback", "pure_callback"

Step = Callable[[], Any]
# Each contender is built on demand, so that a memory measurement holds only one.
Contenders = dict[str, Callable[[], Step]]


@dataclasses.dataclass(frozen=True)
class Case:
    title: str
    contenders: Callable[[], Contenders]
    against: tuple[str, ...]  # The ratio is to the fastest of these.
    calls: int = 1  # In one step.
    devices: int = 1
    threads: int | None = None  # torch's. None leaves its default.
    tolerance: float = 1e-3  # Between the contenders' first results.
    download: bool = False
    remark: Callable[[Step], str] | None = None  # Something else to say of each contender.


def torch_device() -> torch.device:
    return torch.device("cuda" if jax.default_backend() == "gpu" else "cpu")


def machine() -> str:
    device = jax.devices()[0]
    where = f"{os.cpu_count()} CPU cores" if device.platform == "cpu" else device.device_kind
    versions = f"JAX {jax.__version__}, torch {torch.__version__}"
    return f"{where}, Python {platform.python_version()}, {versions}"


def environment_for_workers() -> dict[str, str]:
    """The peer needs ninja, which lies beside the interpreter."""
    return os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def cache_name() -> str:
    """What a transformers model calls its cache, as an argument and in its result."""
    from transformers import LlamaForCausalLM

    parameters = inspect.signature(LlamaForCausalLM.forward).parameters
    return "cache" if "cache" in parameters else "past_key_values"  # Before 5.27.


def peer() -> Any:
    import wrap_torch2jax  # Its first call ever compiles for a minute.

    return wrap_torch2jax.torch2jax


def installed(contenders: Contenders) -> Contenders:
    has_peer = importlib.util.find_spec("wrap_torch2jax") is not None
    return {name: make for name, make in contenders.items() if has_peer or name != PEER}


def finished(result: Any) -> Any:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return jax.block_until_ready(result)


def check_agreement(results: dict[str, Any], tolerance: float) -> None:
    def arrays(tree: Any) -> list[np.ndarray]:
        leaves = jax.tree.leaves(tree)
        return [np.asarray(x.detach().cpu() if torch.is_tensor(x) else x) for x in leaves]

    for name, result in results.items():
        for ours, theirs in zip(arrays(results[OURS]), arrays(result), strict=True):
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=name)


def _seconds(step: Step, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        finished(step())
    return (time.perf_counter() - start) / repeats


def interleaved(steps: dict[str, Step], budget: float) -> dict[str, list[float]]:
    """Seconds per step in each round. The contenders take turns, in an order that rotates."""
    repeats = {name: max(1, int(0.06 / _seconds(step, 1))) for name, step in steps.items()}
    rounds: dict[str, list[float]] = {name: [] for name in steps}
    order, end = list(steps), time.perf_counter() + budget
    while time.perf_counter() < end or len(rounds[order[0]]) < 3:
        for name in order:
            time.sleep(0.02)  # Lets the last contender's worker threads stop spinning.
            rounds[name].append(_seconds(steps[name], repeats[name]))
        order = order[1:] + order[:1]
        if len(rounds.get(PURE_CALLBACK, ())) == 3 and PURE_CALLBACK in order:
            order.remove(PURE_CALLBACK)  # It is far behind, and would use up the budget.
    return rounds


def measure(case: Case, budget: float) -> dict[str, Any]:
    steps = {name: make() for name, make in installed(case.contenders()).items()}
    check_agreement({name: finished(step()) for name, step in steps.items()}, case.tolerance)
    rounds = interleaved(steps, budget)
    seconds = {name: statistics.median(times) / case.calls for name, times in rounds.items()}
    row: dict[str, Any] = {"title": case.title, "seconds": seconds}
    if case.remark:
        row["remarks"] = {name: case.remark(step) for name, step in steps.items()}
    if rivals := [name for name in case.against if name in seconds]:
        rival = min(rivals, key=seconds.__getitem__)
        ratios = [a / b for a, b in zip(rounds[OURS], rounds[rival], strict=True)]
        low, _, high = statistics.quantiles(ratios, method="inclusive")
        # The ratio is of the two times beside it. The rounds' own ratios show its spread.
        row |= {"rival": rival, "ratio": [low, seconds[OURS] / seconds[rival], high]}
    return row
