"""The dtypes that JAX and torch share, and how 64-bit ones narrow while x64 is off."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from ..errors import ContractError

_NAMES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
_T2J = {getattr(torch, n): np.dtype(getattr(jnp, n)) for n in _NAMES if hasattr(torch, n)}
_J2T = {j: t for t, j in _T2J.items()}
_NARROW = {
    torch.int64: torch.int32,
    torch.uint64: torch.uint32,
    torch.float64: torch.float32,
    torch.complex128: torch.complex64,
}


def dtype_t2j(dtype: Any) -> np.dtype:
    """The JAX dtype for a torch dtype. A JAX dtype is returned as it is."""
    if not isinstance(dtype, torch.dtype):
        return np.dtype(dtype)
    if dtype not in _T2J:
        raise TypeError(f"JAX has no dtype for {dtype}. Cast the tensor with .to(...) first.")
    return _T2J[dtype]


def dtype_j2t(dtype: Any) -> torch.dtype:
    """The torch dtype for a JAX dtype. A torch dtype is returned as it is."""
    if isinstance(dtype, torch.dtype):
        return dtype
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(f"torch has no dtype for {dtype}. Pass a key to the call as rng=.")
    if not jax.dtypes.issubdtype(dtype, jax.dtypes.extended) and np.dtype(dtype) in _J2T:
        return _J2T[np.dtype(dtype)]
    raise TypeError(f"torch has no dtype for {dtype}. Cast the array with .astype(...) first.")


def shared_dtype(dtype: Any, label: str) -> torch.dtype:
    """`dtype` as torch names it, or an error about `label` if one framework lacks it."""
    try:
        return dtype_j2t(dtype_t2j(dtype) if isinstance(dtype, torch.dtype) else dtype)
    except TypeError as error:
        raise TypeError(f"{label}: {error}") from None


def held_as(dtype: torch.dtype, x64: bool) -> torch.dtype:
    """The dtype in which JAX holds a torch value."""
    return dtype if x64 else _NARROW.get(dtype, dtype)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def narrowed(tensor: torch.Tensor, dtype: torch.dtype, label: str) -> torch.Tensor:
    """`tensor` in JAX's narrower `dtype`. Integers must survive the trip."""
    small = tensor.to(dtype)
    if not is_inexact(dtype) and not torch.equal(small.to(tensor.dtype), tensor):
        raise ContractError(
            f"{label} holds a {tensor.dtype} value that does not fit in {dtype}, and JAX's x64 "
            "mode is off. Turn it on with jax.config.update('jax_enable_x64', True)."
        )
    return small
