"""Convolutions in any number of dimensions."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .arrays import along, per_axis, widened
from .table import Op, precision, rule


def _correlated(
    op: Op, x: Array, weight: Array, geometry: tuple, groups: int, may_vary: bool
) -> Array:
    """`lax.conv_general_dilated`. With `may_vary`, XLA would use a backward kernel of cuDNN."""
    stride, pads, spread, dilation = geometry
    exactness = precision(op.settings.convolution, x.dtype)
    if not (may_vary and op.settings.deterministic_convolution) or op.hardware.is_cpu:
        return lax.conv_general_dilated(
            x, weight, stride, pads, spread, dilation, None, groups, precision=exactness
        )
    # Some of those kernels sum in a varying order. A matrix product with the shifted copies of the
    # input sums in a fixed one, and so do its transposes.
    margins = [(*pad, distance - 1) for pad, distance in zip(pads, spread, strict=True)]
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *margins])
    reach = np.multiply(dilation, np.subtract(weight.shape[2:], 1))
    copies = []
    for start in map(np.multiply, np.ndindex(weight.shape[2:]), itertools.repeat(dilation)):
        end = x.shape[2:] - reach + start
        copies.append(lax.slice(x, (0, 0, *start), (*x.shape[:2], *end), (1, 1, *stride)))
    pixels = copies[0].shape[2:]
    windows = jnp.stack(copies, 2).reshape(len(x), groups, -1, *pixels)
    weight = weight.reshape(groups, len(weight) // groups, -1)
    result = jnp.einsum("ngk...,gok->ngo...", windows, weight, precision=exactness)
    return result.reshape(len(x), -1, *pixels)


def _convolved(
    op: Op,
    x: Array,
    weight: Array,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    extra: Sequence[int],
    groups: int,
) -> Array:
    rank = x.ndim - 2
    stride, padding, dilation, extra = (
        per_axis(v, rank) for v in (stride, padding, dilation, extra)
    )
    if not transposed:
        pads = [(p, p) for p in padding]
        geometry = stride, pads, (1,) * rank, dilation
        return _correlated(op, x, weight, geometry, groups, op.node.name == "convolution_backward")
    # This is an ordinary convolution of the spread-out input with the mirrored kernel, whose input
    # and output channels change places within each group.
    inputs, outputs, *kernel = weight.shape
    weight = weight.reshape(groups, inputs // groups, outputs, *kernel).swapaxes(1, 2)
    weight = jnp.flip(weight.reshape(groups * outputs, inputs // groups, *kernel), range(2, x.ndim))
    margins = [d * (k - 1) - p for d, k, p in zip(dilation, kernel, padding, strict=True)]
    pads = [(margin, margin + more) for margin, more in zip(margins, extra, strict=True)]
    return _correlated(op, x, weight, ((1,) * rank, pads, stride, dilation), groups, True)


def _is_float(named: dict[str, Any]) -> bool:
    return named["input"].dtype.is_floating_point


@rule("convolution", when=_is_float)
def _convolution(op: Op, x: Array, weight: Array, bias: Array | None, *geometry: Any) -> Array:
    result = _convolved(op, x, weight, *geometry) if x.size else jnp.zeros(op.shape, x.dtype)
    return result if bias is None else widened(result) + along(widened(bias), 1, x.ndim)


@rule("_convolution", when=_is_float)
def _convolution_with_flags(op: Op, x: Array, weight: Array, bias: Any, *rest: Any) -> Array:
    return _convolution(op, x, weight, bias, *rest[:6])


@rule("convolution_backward")
def _convolution_backward(
    op: Op, grad: Array, x: Array, weight: Array, bias_shape: Any, *rest: Any
) -> list:
    """A convolution is linear in each operand, and JAX knows both transposes."""
    *geometry, _ = rest
    gradients: list[Array | None] = [None, None, None]
    maps = (
        lambda x: _convolved(op, x, weight, *geometry),
        lambda w: _convolved(op, x, w, *geometry),
    )
    for k, operand in enumerate((x, weight)):
        if op.shapes[k] is not None and x.size:
            (gradients[k],) = jax.linear_transpose(maps[k], operand)(grad)
        elif op.shapes[k] is not None:
            gradients[k] = jnp.zeros_like(operand)
    if op.shapes[2] is not None:
        gradients[2] = widened(grad).sum([0, *range(2, grad.ndim)])
    return gradients
