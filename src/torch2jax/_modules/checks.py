"""Checks the `params` and `state` that a user passes against the module's own weights."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from .._base.dtypes import is_inexact, shared_dtype

Arrays = dict[str, jax.Array]


def in_order(
    params: Any, state: Any, expected: Mapping[str, Any], shards: int = 1
) -> tuple[Arrays, Arrays]:
    """Both dicts in the module's own order, once keys, shapes and kinds of dtype are checked.

    Each key of `expected` may be in either dict. A weight may be one of up to `shards` equal
    pieces.
    """
    require_dict("params", params)
    require_dict("state", state)
    if len(params) + len(state) != len(expected) or params.keys() | state.keys() != expected.keys():
        raise _wrong_keys(params, state, expected)
    groups: dict[str, Arrays] = {"params": {}, "state": {}}
    for key, like in expected.items():
        group, given = ("params", params) if key in params else ("state", state)
        _check_array(f"{group}[{key!r}]", given[key], like, shards)
        if group == "params" and not is_inexact(like.dtype):
            raise TypeError(
                f"params[{key!r}] is {like.dtype}, which has no gradient. Keep it in state. The "
                "order is apply(params, state, *args) and write_back(module, params, state)."
            )
        groups[group][key] = given[key]
    return groups["params"], groups["state"]


def require_dict(label: str, given: Any) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(
            f"{label} must be a dict of arrays, not {type(given).__name__}. The order is "
            "apply(params, state, *args) and write_back(module, params, state)."
        )


def _wrong_keys(params: Any, state: Any, expected: Mapping[str, Any]) -> ValueError:
    if twice := [key for key in params if key in state]:
        return ValueError(
            f"The keys {twice} are in both params and state. Keep a weight in params to train it, "
            "or in state to freeze it."
        )
    missing = [key for key in expected if key not in params and key not in state]
    unexpected = [key for key in (*params, *state) if key not in expected]
    return ValueError(
        f"params and state do not fit the module: missing keys {missing}, unexpected keys "
        f"{unexpected}. Each key that wrap_module returns must be in one of the two."
    )


def _check_array(label: str, value: Any, like: Any, shards: int) -> None:
    if isinstance(value, jax.ShapeDtypeStruct):
        raise TypeError(
            f"{label} must be a JAX array, not ShapeDtypeStruct. That weight was on the meta "
            "device and has no values: load them first."
        )
    if not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(f"{label} must be a JAX array, not {type(value).__name__}.")
    if value.shape != like.shape and not _is_piece(value.shape, like.shape, shards):
        piece = f", or one of up to {shards} equal shards of that" if shards > 1 else ""
        raise ValueError(
            f"{label} has shape {value.shape}, but it must be {tuple(like.shape)}{piece}."
        )
    dtype = shared_dtype(value.dtype, label)
    if (is_inexact(dtype), dtype.is_complex) != (is_inexact(like.dtype), like.dtype.is_complex):
        raise TypeError(f"{label} is {value.dtype}, but the module has {like.dtype}.")


def _is_piece(piece: tuple[int, ...], whole: tuple[int, ...], shards: int) -> bool:
    if len(piece) != len(whole) or 0 in piece or 0 in whole:
        return False
    if any(n % k for n, k in zip(whole, piece, strict=True)):
        return False
    return shards % (math.prod(whole) // math.prod(piece)) == 0
