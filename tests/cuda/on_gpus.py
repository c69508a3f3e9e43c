"""Helpers for the tests that choose a GPU by its number."""

import jax
import torch

HOST = torch.device("cpu")


def gpu(index):
    return torch.device("cuda", index)


def jax_device(index):
    """`index` is a GPU's number, or "cpu"."""
    return jax.devices("cpu")[0] if index == "cpu" else jax.devices("gpu")[index]


def on(index):
    return jax.default_device(jax_device(index))


def run(index, f, *args):
    with on(index):
        return f(*args)


def put(x, index):
    """`x`, committed to the device. Under `jit`, the trial run cannot see that."""
    return jax.device_put(x, jax_device(index))
