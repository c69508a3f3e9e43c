"""Fourier transforms."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from .table import Op, rule


def _scaled(x: Array, size: int, normalisation: int) -> Array:
    """torch numbers the three modes: none, by the root of the size, and by the size."""
    return x * (1 / size ** (normalisation / 2)) if normalisation else x


def _transformed(x: Array, dims: Sequence[int], forward: bool) -> Array:
    """Not normalised in either direction. XLA takes three axes at a time."""
    for start in range(0, len(dims), 3):
        axes = dims[start : start + 3]
        x = jnp.fft.fftn(x, axes=axes) if forward else jnp.fft.ifftn(x, axes=axes, norm="forward")
    return x


@rule("_fft_c2c", complex_too=True)
def _complex_to_complex(
    op: Op, x: Array, dims: Sequence[int], normalisation: int, forward: bool
) -> Array:
    size = math.prod(x.shape[dim] for dim in dims)
    return _scaled(_transformed(x, dims, forward), size, normalisation)


@rule("_fft_r2c", complex_too=True, widen=True)
def _real_to_complex(
    op: Op, x: Array, dims: Sequence[int], normalisation: int, onesided: bool
) -> Array:
    if not onesided:
        return _complex_to_complex(op, x, dims, normalisation, forward=True)
    result = _transformed(jnp.fft.rfftn(x, axes=dims[-3:]), dims[:-3], forward=True)
    return _scaled(result, math.prod(x.shape[dim] for dim in dims), normalisation)


@rule("_fft_c2r", complex_too=True)
def _complex_to_real(
    op: Op, x: Array, dims: Sequence[int], normalisation: int, length: int
) -> Array:
    x = _transformed(x, dims[:-1], forward=False)
    result = jnp.fft.irfft(x, length, dims[-1], norm="forward")
    return _scaled(result, math.prod(op.shape[dim] for dim in dims), normalisation)
