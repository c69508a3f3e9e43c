"""Convolutions in any number of dimensions."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._compat import torch_fx as compat
from .arrays import PRECISIONS, along, per_axis, widened
from .table import Op, rule


def _convolved(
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
    setting = compat.convolution_precision() if x.dtype == np.float32 else "highest"
    options: dict[str, Any] = {"feature_group_count": groups, "precision": PRECISIONS[setting]}
    if not transposed:
        pads = [(p, p) for p in padding]
        return lax.conv_general_dilated(x, weight, stride, pads, None, dilation, **options)
    # This is an ordinary convolution of the spread-out input with the mirrored kernel, whose input
    # and output channels change places within each group.
    inputs, outputs, *kernel = weight.shape
    weight = weight.reshape(groups, inputs // groups, outputs, *kernel).swapaxes(1, 2)
    weight = jnp.flip(weight.reshape(groups * outputs, inputs // groups, *kernel), range(2, x.ndim))
    margins = [d * (k - 1) - p for d, k, p in zip(dilation, kernel, padding, strict=True)]
    pads = [(margin, margin + more) for margin, more in zip(margins, extra, strict=True)]
    return lax.conv_general_dilated(x, weight, (1,) * rank, pads, stride, dilation, **options)


def _is_float(named: dict[str, Any]) -> bool:
    return named["input"].dtype.is_floating_point


@rule("convolution", when=_is_float)
def _convolution(op: Op, x: Array, weight: Array, bias: Array | None, *geometry: Any) -> Array:
    result = _convolved(x, weight, *geometry) if x.size else jnp.zeros(op.shape, x.dtype)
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
    maps = (lambda x: _convolved(x, weight, *geometry), lambda w: _convolved(x, w, *geometry))
    for k, operand in enumerate((x, weight)):
        if op.shapes[k] is not None and x.size:
            (gradients[k],) = jax.linear_transpose(maps[k], operand)(grad)
        elif op.shapes[k] is not None:
            gradients[k] = jnp.zeros_like(operand)
    if op.shapes[2] is not None:
        gradients[2] = widened(grad).sum([0, *range(2, grad.ndim)])
    return gradients
