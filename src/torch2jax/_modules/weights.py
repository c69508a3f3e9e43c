"""A module's weights as dicts of JAX arrays, and back."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from .._base.convert import to_array, to_tensor
from .._base.dtypes import held_as, is_inexact, shared_dtype
from .._compat import jax_api

Arrays = dict[str, jax.Array]
Weights = dict[str, Tensor]


def split_weights(module: Module) -> tuple[Weights, Weights]:
    """Trainable parameters; then frozen ones and buffers. A tied tensor has its first name."""
    if not isinstance(module, Module):
        found = "a class" if isinstance(module, type) else type(module).__name__
        raise TypeError(f"module must be an instance of torch.nn.Module, not {found}.")
    parameters: Weights = dict(module.named_parameters())
    for name, tensor in [*parameters.items(), *module.named_buffers()]:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name!r} is lazy and has no values. Call the module once in torch.")
    params = {name: p for name, p in parameters.items() if p.requires_grad}
    frozen = {name: p for name, p in parameters.items() if not p.requires_grad}
    taken = set(map(id, parameters.values()))
    return params, frozen | {name: b for name, b in module.named_buffers() if id(b) not in taken}


def in_order(label: str, given: Any, expected: Mapping[str, Any]) -> dict[str, Any]:
    """`given` in the module's own order, once its keys, shapes and kinds of dtype are checked."""
    if not isinstance(given, Mapping):
        raise TypeError(
            f"{label} must be a dict of arrays, not {type(given).__name__}. The order is "
            "apply(params, state, *args) and write_back(module, params, state)."
        )
    if given.keys() != expected.keys():
        missing = [key for key in expected if key not in given]
        unexpected = [key for key in given if key not in expected]
        raise ValueError(
            f"{label} does not fit the module: missing keys {missing}, unexpected keys "
            f"{unexpected}. Use the keys that wrap_module returns."
        )
    for key, like in expected.items():
        value = given[key]
        if not isinstance(value, jax.Array | np.ndarray):
            raise TypeError(f"{label}[{key!r}] must be a JAX array, not {type(value).__name__}.")
        if value.shape != like.shape:
            raise ValueError(
                f"{label}[{key!r}] has shape {value.shape}, but it must be {tuple(like.shape)}."
            )
        dtype = shared_dtype(value.dtype, f"{label}[{key!r}]")
        if (is_inexact(dtype), dtype.is_complex) != (is_inexact(like.dtype), like.dtype.is_complex):
            raise TypeError(f"{label}[{key!r}] is {value.dtype}, but the module has {like.dtype}.")
    return {key: given[key] for key in expected}


def as_arrays(label: str, weights: Weights) -> Arrays:
    return {key: to_array(tensor, f"{label}[{key!r}]") for key, tensor in weights.items()}


def warn_if_narrowed(weights: Weights) -> None:
    x64 = jax_api.x64_enabled()
    wide = [
        k for k, t in weights.items() if is_inexact(t.dtype) and held_as(t.dtype, x64) != t.dtype
    ]
    if wide:
        warnings.warn(
            f"{wide[0]!r} is in double precision, which JAX rounds to single while x64 is off. "
            "Turn it on with jax.config.update('jax_enable_x64', True), or call module.float().",
            stacklevel=3,
        )


def write_back(module: Module, params: Arrays, state: Arrays | None = None) -> None:
    """Copies `params` and `state` into the module's own tensors, in place.

    Everything is checked and fetched first, so an error leaves the module as it was. Without
    `state`, buffers and frozen parameters stay as they are.
    """
    own_params, own_state = split_weights(module)
    groups = [("params", params, own_params)] + [("state", state, own_state)] * (state is not None)
    pairs = []
    for label, given, own in groups:
        for key, value in in_order(label, given, own).items():
            pairs.append((own[key], _fetched(value, own[key], f"{label}[{key!r}]")))
    with torch.no_grad():
        for tensor, value in pairs:
            strides = (
                zip(tensor.shape, tensor.stride(), strict=True)
                if value.layout == torch.strided
                else ()
            )
            if tensor.is_inference() or any(size > 1 and step == 0 for size, step in strides):
                tensor.data = value.to(tensor)  # Its memory cannot be written to.
            else:
                tensor.copy_(value)


def _fetched(value: Any, target: Tensor, label: str) -> Tensor:
    if isinstance(value, jax_api.Tracer):
        raise TypeError(f"{label} is being traced. Call write_back outside jit, grad and vmap.")
    if isinstance(value, jax.Array):
        if value.is_deleted():
            raise ValueError(
                f"{label} was donated or deleted. Pass the arrays that the step returned."
            )
        if not (value.is_fully_addressable or value.is_fully_replicated):
            raise ValueError(
                f"{label} is sharded across hosts. Gather it first, with "
                "jax.experimental.multihost_utils.process_allgather(x, tiled=True)."
            )
    if target.is_meta:
        raise ValueError(f"The module has no memory for {label}. Call module.to_empty(...) first.")
    tensor = to_tensor(value)
    return tensor if target.layout == torch.strided else tensor.to_sparse(layout=target.layout)
