"""The other direction: a JAX function in torch's autograd, beside the same under `jax.jit`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from harness import JAX, OURS, Case, Contenders, Step, finished, torch_device

from torch2jax import jax2torch

WIDTH, HEADS, HIDDEN, LAYERS = 256, 4, 1024, 4
Weights = dict[str, Any]


def dense(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def transformer(weights: Weights, x: jax.Array) -> jax.Array:
    """The size of the torch transformer in `cases_models`."""
    for layer in range(LAYERS):
        heads = dense(weights, f"{layer}.qkv", x).reshape(*x.shape[:2], 3 * HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2))
        x = jax.nn.standardize(x + dense(weights, f"{layer}.out", attended.reshape(x.shape)))
        hidden = jax.nn.relu(dense(weights, f"{layer}.up", x))
        x = jax.nn.standardize(x + dense(weights, f"{layer}.down", hidden))
    return dense(weights, "head", x)


def transformer_inputs() -> tuple[Weights, np.ndarray]:
    sizes = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH)}
    sizes |= {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    shapes = {f"{layer}.{name}": size for layer in range(LAYERS) for name, size in sizes.items()}
    random, weights = np.random.default_rng(0), {}
    for name, (rows, columns) in (shapes | {"head": (WIDTH, 10)}).items():
        weights[f"{name}.weight"] = random.standard_normal((rows, columns), np.float32) / rows**0.5
        weights[f"{name}.bias"] = np.zeros(columns, np.float32)
    return weights, random.standard_normal((8, 64, WIDTH), np.float32)


def small_layer(weights: Weights, x: jax.Array) -> jax.Array:
    return jnp.tanh(x @ weights["weight"])


def small_inputs() -> tuple[Weights, np.ndarray]:
    return {"weight": np.eye(16, dtype=np.float32)}, np.ones((4, 16), np.float32)


def to_torch(array: np.ndarray) -> torch.Tensor:
    return torch.tensor(array, device=torch_device())


def gradient(model: Callable[..., jax.Array], inputs: Callable[[], Any]) -> Contenders:
    def ours() -> Step:
        f = jax2torch(model)
        weights, x = jax.tree.map(to_torch, inputs())
        leaves = [weight.requires_grad_() for weight in weights.values()]

        def step() -> Any:
            loss = f(weights, x).square().mean()
            return loss, dict(zip(weights, torch.autograd.grad(loss, leaves), strict=True))

        return step

    def plain() -> Step:
        step = jax.jit(jax.value_and_grad(lambda weights, x: jnp.mean(model(weights, x) ** 2)))
        return functools.partial(step, *jax.tree.map(jnp.array, inputs()))

    return {OURS: ours, JAX: plain}


def small_call() -> Contenders:
    def repeated(wrap: Callable[..., Any], convert: Callable[..., Any]) -> Step:
        f, arguments = wrap(small_layer), jax.tree.map(convert, small_inputs())
        # On the CPU a torch function has run when it returns, so JAX's calls are waited for too.
        return lambda: [finished(f(*arguments)) for _ in range(200)][-1]

    return {OURS: lambda: repeated(jax2torch, to_torch), JAX: lambda: repeated(jax.jit, jnp.array)}


CASES = {
    "jax2torch": Case(
        "jax2torch: a transformer's gradient",
        lambda: gradient(transformer, transformer_inputs),
        (JAX,),
    ),
    "jax2torch-call": Case("jax2torch: a small call", small_call, (JAX,), calls=200),
    "jax2torch-gradient": Case(
        "jax2torch: a small gradient", lambda: gradient(small_layer, small_inputs), (JAX,)
    ),
}
