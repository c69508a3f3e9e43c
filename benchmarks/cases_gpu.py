"""What a call on a GPU costs the host. These run on mock CUDA, with its kernels skipped.

tests/mock_cuda/run build/mock-gpu/env/bin/python benchmarks/run.py gpu_add gpu_mlp gpu_replay
"""

import contextlib
import dataclasses
import importlib
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from harness import OURS, TORCH, Case, Contenders, Step
from torch import nn

from torch2jax import torch2jax

CALLS = 100


def host_only(step: Step) -> Step:
    """The first run computes its values, so that the contenders can be compared."""
    context: Callable[[], Any] = contextlib.nullcontext

    def run() -> Any:
        nonlocal context
        with context():
            result = jax.block_until_ready(step())
        context = importlib.import_module("mock_cuda").without_values
        return result

    return run


def chain(fn: Callable[..., Any], x: Any, *others: Any) -> Any:
    for _ in range(CALLS):
        x = fn(x, *others)
    return x


def warmed(step: Step) -> Step:
    """A CUDA graph must have been captured and checked, with real values, before it is timed."""
    for _ in range(4):
        jax.block_until_ready(step())
    return step


def contenders(
    ours: Callable[..., Any], plain: Callable[..., Any], count: int, **options: Any
) -> Contenders:
    values = [np.full((4, 16), 0.5, np.float32)] * count

    def jitted() -> Step:
        f, arrays = torch2jax(ours, **options), jax.device_put(values)
        step = jax.jit(lambda *arrays: chain(f, *arrays))
        return host_only(warmed(lambda: step(*arrays)))

    def in_torch() -> Step:
        tensors = [torch.tensor(value, device="cuda:0") for value in values]
        return host_only(torch.no_grad()(lambda: chain(plain, *tensors)))

    return {OURS: jitted, TORCH: in_torch}


def mlp(device: str) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(16, 16), nn.ReLU()))).to(device)


def add(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a + b


def gradient_of_scan() -> Contenders:
    net, start = mlp("cuda:0").requires_grad_(False), np.full((4, 16), 0.5, np.float32)

    def jitted() -> Step:
        f, x = torch2jax(net, cuda_graph=True), jax.device_put(start)

        def loop(x: jax.Array) -> jax.Array:
            return jax.lax.scan(lambda x, _: (f(x), None), x, length=CALLS)[0].sum()

        step = jax.jit(jax.grad(loop))
        return host_only(warmed(lambda: step(x)))

    def in_torch() -> Step:
        x = torch.tensor(start, device="cuda:0", requires_grad=True)
        return host_only(lambda: torch.autograd.grad(chain(net, x).sum(), x)[0])

    return {OURS: jitted, TORCH: in_torch}


def host_syncs(step: Step) -> str:
    """XLA waits for its work through events and callbacks, so these are all the bridge's."""
    calls = importlib.import_module("mock_cuda").calls
    before = calls()
    step()
    made = calls() - before
    names = ("cudaStreamSynchronize", "cudaDeviceSynchronize", "cuStreamSynchronize")
    return f"{sum(made[name] for name in names)} syncs"


def case(title: str, make: Callable[[], Contenders]) -> Case:
    return Case(f"host's cost on a GPU: {title}", make, (TORCH,), calls=CALLS, threads=1)


def weights_on(device: str) -> Callable[[], Contenders]:
    return lambda: contenders(mlp(device), mlp("cuda:0"), 1)


CASES = {}
if "MOCK_CUDA_BUILD" in os.environ:
    CASES = {
        "gpu_add": case("a + b", lambda: contenders(add, add, 2)),
        "gpu_mlp": case("8-layer MLP", weights_on("cuda:0")),
        "gpu_far": case("the MLP, with its weights on another GPU", weights_on("cuda:1")),
        "gpu_host": case("the MLP, with its weights on the host", weights_on("cpu")),
        "gpu_replay": case(
            "the MLP, with cuda_graph=True",
            lambda: contenders(mlp("cuda:0"), mlp("cuda:0"), 1, cuda_graph=True),
        ),
        "gpu_replay_gradient": dataclasses.replace(
            case("a step of the MLP under grad(scan), with cuda_graph=True", gradient_of_scan),
            remark=host_syncs,
        ),
    }
