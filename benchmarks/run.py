"""Times torch2jax beside plain torch and the other bridges. Prints tables and draws a plot."""

import argparse
import importlib.util
import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import harness
import jax
import memory
import report
import torch
from worker import CASES

MEMORY_CASES = ("transformer", "convnet", "finetune", "lora")


def work(what: str, case: str, argument: Any) -> Any:
    env = os.environ | (memory.ENVIRONMENT if what == "memory" else {})
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"  # The peer needs ninja.
    if CASES[case].threads:
        env["OMP_NUM_THREADS"] = str(CASES[case].threads)
    print(f"{what}: {case} {argument}", file=sys.stderr, flush=True)
    command = [sys.executable, Path(__file__).with_name("worker.py"), what, case, str(argument)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}\nThe case {case!r} failed.")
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
    parser.add_argument("--no-memory", action="store_true", help="leave out the table of memory")
    parser.add_argument("--plot", type=Path, default=Path("benchmark.png"))
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)!r}")
    names = args.cases or [n for n, case in CASES.items() if not (args.quick and case.download)]

    seconds = {
        n: 1 if args.quick else args.seconds * (10 if CASES[n].download else 1) for n in names
    }
    rows = [row for name in names if (row := work("time", name, seconds[name]))]
    device = jax.devices()[0]
    where = f"{os.cpu_count()} CPU cores" if device.platform == "cpu" else device.device_kind
    machine = (
        f"{where}, Python {platform.python_version()}, JAX {jax.__version__}, "
        f"torch {torch.__version__}"
    )
    print(f"\n{machine}\n\n{report.times_table(rows)}\n", flush=True)

    if not (args.quick or args.no_memory) and device.platform == "cpu" and sys.platform == "linux":
        peaks = {
            CASES[name].title: {
                contender: work("memory", name, contender)
                for contender in harness.installed(CASES[name].contenders())
            }
            for name in names
            if name in MEMORY_CASES
        }
        if peaks:
            print(f"\n{report.memory_table(peaks)}\n")
    if rows and importlib.util.find_spec("matplotlib"):
        report.plot(rows, args.plot, machine)
        print(f"Wrote {args.plot}")


if __name__ == "__main__":
    main()
