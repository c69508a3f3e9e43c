"""The resident memory of this process. It needs Linux."""

import ctypes
import gc
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import torch
from harness import OURS, PEER, Case, finished, peer, torch_device

from torch2jax import torch2jax

# With a fixed threshold malloc returns each freed tensor at once, so only live memory counts.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


def resident() -> float:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _megabytes("VmRSS")


def peak(case: Case, contender: str) -> tuple[float, float]:
    """Megabytes at the peak of a step: above the libraries, and above the pause between steps.

    Much of torch and XLA loads on first use, so each process first differentiates a sine.
    """
    x = torch.ones(2, device=torch_device(), requires_grad=True)
    torch.autograd.grad(x.sin().sum(), x)
    if contender in (OURS, PEER):
        f = (torch2jax if contender == OURS else peer())(torch.sin, x.detach())
        finished(jax.jit(jax.grad(lambda x: f(x).sum()))(jnp.ones(2)))
    make = case.contenders()[contender]
    if case.download:
        from transformers import GPT2LMHeadModel  # noqa: F401

        if "LoRA" in case.title:
            import peft  # noqa: F401
    libraries = resident()
    step = make()
    finished(step())
    pause = resident()
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    for _ in range(2):
        finished(step())
    highest = _megabytes("VmHWM")
    return highest - libraries, highest - pause
