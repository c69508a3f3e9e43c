"""Times real-sized work on one GPU, beside eager torch, torch's own CUDA graph and wrap-torch2jax.

Each workload has a process of its own. They trace and compile side by side, which takes most of the
time, and each contender is timed while the others wait. Side by side they need about 60 GB of the
GPU's memory, so on a smaller one, name one workload at a time.
"""

import argparse
import contextlib
import fcntl
import gc
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import harness
import report
import torch
from gpu_workloads import EVERY, FUSED, GRAPH, TORCH_GRAPH, WORKLOADS
from harness import OURS, TORCH, finished

from torch2jax.errors import PerformanceWarning

WARM_STEPS = 10  # A pair of graphs is replayed from the sixth step on, or later if buffers move.
RIVALS = {OURS: TORCH, GRAPH: TORCH_GRAPH, FUSED: TORCH}


def contenders(workload: str) -> list[str]:
    names = harness.installed(dict.fromkeys(WORKLOADS[workload].contenders))  # type: ignore[arg-type]
    has_graphs = harness.torch_device().type == "cuda"
    return [name for name in names if has_graphs or name not in (GRAPH, TORCH_GRAPH)]


@contextlib.contextmanager
def holding(lock: Path, kind: int) -> Iterator[None]:
    with lock.open("a") as file:
        fcntl.flock(file, kind)
        yield


def seconds_per_step(step: harness.Step, count: int) -> float:
    """As in a real loop, the host waits only for the last step."""
    start = time.perf_counter()
    for _ in range(count):
        result = step()
    finished(result)
    return (time.perf_counter() - start) / count


def measure(workload: str, name: str, toy: bool, lock: Path) -> dict[str, Any]:
    on_gpu = harness.torch_device().type == "cuda"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PerformanceWarning)
        with holding(lock, fcntl.LOCK_SH):
            torch.manual_seed(0)
            gc.collect()  # The contender before this one.
            work = WORKLOADS[workload].make(name, toy)
            if on_gpu:
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            value = float(finished(work.step()))
            once = seconds_per_step(work.step, WARM_STEPS if name == GRAPH else 2)
        with holding(lock, fcntl.LOCK_EX):
            count = 1 if toy else max(2, min(200, int(0.2 / once)))
            rounds = [seconds_per_step(work.step, count) for _ in range(3)]
    # A graph's pool counts as reserved, and not as allocated.
    torch_bytes = torch.cuda.max_memory_reserved() if on_gpu else 0
    return {
        "seconds": statistics.median(rounds) / work.calls,
        "bytes": torch_bytes + work.xla_bytes,
        "value": value,
        "notes": [str(w.message) for w in caught if w.category is PerformanceWarning],
    }


def work_on(workload: str, toy: bool, folder: Path) -> None:
    """Writes the results after each contender, so that a crash or the deadline loses only one."""
    results: dict[str, Any] = {}
    for name in contenders(workload):
        try:
            results[name] = measure(workload, name, toy, folder / "lock")
        except Exception as error:
            traceback.print_exc()
            results[name] = {"failure": report.first_line(f"{type(error).__name__}: {error}")}
        (folder / "partial" / workload).write_text(json.dumps(results))
        (folder / "partial" / workload).replace(folder / workload)


def problems(workload: str, results: dict[str, Any]) -> Iterator[str]:
    expected = results.get(TORCH, {}).get("value")
    for name in contenders(workload):
        result = results.get(name, {"failure": "it crashed, or ran out of time"})
        if "failure" in result:
            yield f"{workload}, {name}: failed: {result['failure']}"
        elif expected is not None and not math.isclose(result["value"], expected, rel_tol=0.03):
            yield f"{workload}, {name}: gave {result['value']:.4g}, and torch {expected:.4g}"


def table(results: dict[str, dict[str, Any]]) -> str:
    def cell(row: dict[str, Any], name: str) -> str:
        if "seconds" not in row.get(name, {}):
            return "failed" if name in row else ""
        seconds, rival = row[name]["seconds"], row.get(RIVALS.get(name, ""), {}).get("seconds")
        ratio = f" (**{seconds / rival:.2f}**)" if rival else ""
        return f"{report.duration(seconds)}{ratio}, {row[name]['bytes'] / 1e9:.2f} GB"

    names = [name for name in (*EVERY, FUSED) if any(name in row for row in results.values())]
    rows = [[WORKLOADS[w].title, *(cell(row, n) for n in names)] for w, row in results.items()]
    return (
        f"{report.table(['Work', *names], rows)}\n\nEach cell has the time and the peak memory. "
        f"The ratio of `{GRAPH}` is to {TORCH_GRAPH}, and the others are to {TORCH}."
    )


def run_side_by_side(workloads: list[str], toy: bool, seconds: float) -> dict[str, dict[str, Any]]:
    end = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "partial").mkdir()
        command = [sys.executable, __file__, "--worker", name, *["--toy"] * toy]
        environment = harness.environment_for_workers()
        workers = [subprocess.Popen([*command, w], env=environment, stdout=2) for w in workloads]
        for worker in workers:
            try:
                worker.wait(max(0, end - time.monotonic()))
            except subprocess.TimeoutExpired:
                worker.kill()
                worker.wait()
        files = {workload: folder / workload for workload in workloads}
        return {w: json.loads(f.read_text()) if f.exists() else {} for w, f in files.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of: {' '.join(WORKLOADS)}")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the code anywhere")
    parser.add_argument("--seconds", type=float, default=1800, help="when to print what it has")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {min(unknown)!r}")
    if args.worker:
        work_on(args.workloads[0], args.toy, args.worker)
        return
    if not args.toy and harness.torch_device().type != "cuda":
        parser.error("JAX has no GPU here. --toy runs on a CPU.")
    results = run_side_by_side(args.workloads or list(WORKLOADS), args.toy, args.seconds)
    print(f"{harness.machine()}\n\n{table(results)}\n")
    failures = [problem for w, row in results.items() for problem in problems(w, row)]
    notes = [
        f"{workload}, {name}: {note}"
        for workload, row in results.items()
        for name, result in row.items()
        for note in result.get("notes", ())
    ]
    for line in (*failures, *notes):
        print(f"- {line}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
