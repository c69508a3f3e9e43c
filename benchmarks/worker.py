"""Measures one case in a fresh process, and prints the result as JSON.

Usage: worker.py time CASE SECONDS | worker.py memory CASE CONTENDER
"""

import json
import sys

import cases_calls
import cases_devices
import cases_fusion
import cases_gpu
import cases_gradients
import cases_jax2torch
import cases_large
import cases_models
import cases_sizes
import harness
import jax
import memory
import torch

CASES = cases_calls.CASES | cases_models.CASES | cases_devices.CASES | cases_jax2torch.CASES
CASES |= cases_large.CASES | cases_sizes.CASES
CASES |= cases_fusion.CASES | cases_gradients.CASES | cases_gpu.CASES

if __name__ == "__main__":
    what, name, argument = sys.argv[1:]
    case = CASES[name]
    jax.config.update("jax_num_cpu_devices", case.devices)
    torch.backends.cudnn.allow_tf32 = False
    if case.threads:
        torch.set_num_threads(case.threads)
    if jax.device_count() < case.devices:
        print(json.dumps(None))
    elif what == "time":
        print(json.dumps(harness.measure(case, float(argument))))
    else:
        print(json.dumps(memory.peak(case, argument)))
