"""`python -m mock_cuda SCRIPT ARGS...` runs a script, and fails unless it used the GPUs well.

A program that fell back to the CPU, or that has a race, can still print the right numbers.
"""

import runpy
import sys

from . import calls, take_reports

del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
xla, torch = calls()["cuLaunchKernel"], calls()["cudaLaunchKernel"]
print(f"mock CUDA: XLA launched {xla} kernels and torch {torch}.")
if not (xla and torch):
    sys.exit("mock CUDA: both frameworks should have run on a GPU.")
if reports := take_reports():
    sys.exit("\n".join(["mock CUDA reported:", *reports]))
