"""Cases in which the bridge itself is most of the cost."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from harness import (
    BUFFER_CALLBACK,
    OURS,
    PEER,
    PURE_CALLBACK,
    TORCH,
    Case,
    Contenders,
    Step,
    peer,
    torch_device,
)
from jax.experimental.buffer_callback import buffer_callback

from torch2jax import torch2jax

BRIDGES = (PEER, BUFFER_CALLBACK, PURE_CALLBACK)
Fn = Callable[..., Any]


def bridges(fn: Fn, tensors: list[torch.Tensor]) -> dict[str, Callable[[], Fn]]:
    """`fn`, whose result is like its first argument, through each bridge."""
    like = jax.ShapeDtypeStruct(tensors[0].shape, jnp.float32)

    def on_buffers(context: Any, out: Any, *args: Any) -> None:
        torch.from_dlpack(out).copy_(fn(*map(torch.from_dlpack, args)))

    def on_host(*args: Any) -> np.ndarray:
        return fn(*(torch.from_dlpack(x).to(tensors[0].device) for x in args)).cpu().numpy()

    return {
        OURS: lambda: torch2jax(fn),
        PEER: lambda: peer()(fn, *tensors),
        BUFFER_CALLBACK: lambda: buffer_callback(on_buffers, like),
        PURE_CALLBACK: lambda: functools.partial(jax.pure_callback, on_host, like),
    }


def operands(count: int, size: int) -> tuple[list[torch.Tensor], list[jax.Array]]:
    values = np.random.default_rng(0).random((count, size), np.float32)
    return [torch.tensor(v, device=torch_device()) for v in values], list(map(jnp.array, values))


def add_ends(*leaves: torch.Tensor) -> torch.Tensor:
    return leaves[0] + leaves[-1]


def in_a_loop(fn: Fn, leaves: int, calls: int) -> Contenders:
    tensors, arrays = operands(leaves, 16)

    def jitted(bridge: Callable[[], Fn]) -> Step:
        f = bridge()
        loop = jax.jit(lambda a, *rest: jax.lax.fori_loop(0, calls, lambda _, a: f(a, *rest), a))
        return lambda: loop(*arrays)

    def plain() -> torch.Tensor:
        a, *rest = tensors
        for _ in range(calls):
            a = fn(a, *rest)
        return a

    made = {name: functools.partial(jitted, b) for name, b in bridges(fn, tensors).items()}
    return made | {TORCH: lambda: plain}


def eagerly(calls: int) -> Contenders:
    tensors, arrays = operands(2, 16)

    def repeated(f: Fn, a: Any, b: Any) -> Step:
        return lambda: [f(a, b) for _ in range(calls)][-1]

    made = bridges(torch.add, tensors)
    return {
        OURS: lambda: repeated(made[OURS](), *arrays),
        PEER: lambda: repeated(made[PEER](), *arrays),
        TORCH: lambda: repeated(torch.add, *tensors),
    }


def on_64_megabytes(fn: Fn) -> Contenders:
    tensors, arrays = operands(1, 16 * 2**20)

    def jitted(bridge: Callable[[], Fn]) -> Step:
        return functools.partial(jax.jit(bridge()), *arrays)

    made = {name: functools.partial(jitted, b) for name, b in bridges(fn, tensors).items()}
    return made | {TORCH: lambda: functools.partial(fn, *tensors)}


CASES = {
    "call": Case(
        "a + b in a jitted loop",
        lambda: in_a_loop(lambda a, b: a + b, 2, 2000),
        BRIDGES,
        calls=2000,
    ),
    "leaves": Case("the same, 200 leaves", lambda: in_a_loop(add_ends, 200, 50), BRIDGES, calls=50),
    "eager": Case("a + b, eagerly", lambda: eagerly(200), (PEER,), calls=200),
    "elementwise": Case("x * 2 on 64 MB", lambda: on_64_megabytes(lambda x: x * 2), (TORCH,)),
}
