"""Times torch2jax beside plain torch and the other bridges. Prints tables and draws a plot."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import harness
import jax
import memory
import report
from worker import CASES

MEMORY_CASES = ("transformer", "convnet", "finetune", "lora")


def work(what: str, case: str, argument: Any, limit: float | None) -> Any:
    """What the worker measured, or a row that says why it failed."""
    env = harness.environment_for_workers() | (memory.ENVIRONMENT if what == "memory" else {})
    if CASES[case].threads:
        env["OMP_NUM_THREADS"] = str(CASES[case].threads)
    print(f"{what}: {case} {argument}", file=sys.stderr, flush=True)
    command = [sys.executable, Path(__file__).with_name("worker.py"), what, case, str(argument)]
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=limit)
    except subprocess.TimeoutExpired:
        return {"title": CASES[case].title, "failure": "out of time"}
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        last = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        return {"title": CASES[case].title, "failure": report.first_line(last)}
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {' '.join(CASES)}")
    parser.add_argument("--quick", action="store_true", help="short, with no download or memory")
    parser.add_argument(
        "--seconds",
        type=float,
        default=15,
        help="for each case; 10 times that for a pretrained model",
    )
    parser.add_argument("--deadline", type=float, help="seconds after which to print what it has")
    parser.add_argument("--no-memory", action="store_true", help="leave out the table of memory")
    parser.add_argument("--plot", type=Path, default=Path("benchmark.png"))
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)!r}")
    names = args.cases or [n for n, case in CASES.items() if not (args.quick and case.download)]

    seconds = {
        n: 1 if args.quick else args.seconds * (10 if CASES[n].download else 1) for n in names
    }
    start = time.monotonic()

    def measured(what: str, name: str, argument: Any) -> Any:
        limit = args.deadline and max(0, start + args.deadline - time.monotonic())
        return work(what, name, argument, limit)

    rows = [row for name in names if (row := measured("time", name, seconds[name]))]
    failed = [row["title"] for row in rows if "failure" in row]
    machine = harness.machine()
    print(f"\n{machine}\n\n{report.times_table(rows)}\n", flush=True)

    on_cpu = jax.default_backend() == "cpu"
    if not (args.quick or args.no_memory) and on_cpu and sys.platform == "linux":
        peaks: dict[str, dict[str, list[float]]] = {}
        for name in (name for name in names if name in MEMORY_CASES):
            for contender in harness.installed(CASES[name].contenders()):
                if "failure" in (peak := measured("memory", name, contender)):
                    failed.append(f"the memory of {name}, {contender}")
                else:
                    peaks.setdefault(CASES[name].title, {})[contender] = peak
        if peaks:
            print(f"\n{report.memory_table(peaks)}\n")
    timed = [row for row in rows if "failure" not in row]
    if timed and importlib.util.find_spec("matplotlib"):
        report.plot(timed, args.plot, machine)
        print(f"Wrote {args.plot}", file=sys.stderr)
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
