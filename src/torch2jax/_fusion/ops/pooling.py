"""Pooling over the last two or three axes. torch does one-dimensional pooling as two."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .arrays import along, cast, index_dtype, lowest, per_axis
from .indexing import checked, gather, scatter_add, scatter_set
from .table import Op, rule


def spatial_rank(op: Op) -> int:
    """It is in the operator's name, as in "avg_pool2d"."""
    return next(rank for rank in (1, 2, 3) if f"{rank}d" in op.node.name)


def transposed(linear: Callable[[Array], Array], shape: Sequence[int], grad: Array) -> Array:
    """The backward operator of a linear map from arrays of `shape`."""
    return jax.vjp(linear, jnp.zeros(shape, grad.dtype))[1](grad)[0]


def _flat(x: Array, rank: int) -> Array:
    """torch's pooling indices count through the spatial axes."""
    return x.reshape(*x.shape[:-rank], math.prod(x.shape[-rank:]))


def _spatial_numbers(x: Array, rank: int) -> Array:
    size = math.prod(x.shape[-rank:])
    return jnp.broadcast_to(lax.iota(index_dtype(size), size).reshape(x.shape[-rank:]), x.shape)


def _window(
    shape: Sequence[int],
    result: Sequence[int],
    rank: int,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any = (1,),
) -> dict[str, Any]:
    """Arguments for `lax.reduce_window`. `ceil_mode` shows in the result's shape, and pads more."""
    lead = len(shape) - rank
    kernel, stride, dilation = (
        (1,) * lead + per_axis(v, rank) for v in (kernel, stride or kernel, dilation)
    )
    pads = []
    for axis, low in enumerate((0,) * lead + per_axis(padding, rank)):
        reach = (result[axis] - 1) * stride[axis] + (kernel[axis] - 1) * dilation[axis] + 1
        pads.append((low, max(reach - low - shape[axis], 0)))
    return {
        "window_dimensions": kernel,
        "window_strides": stride,
        "padding": pads,
        "window_dilation": dilation,
    }


@rule("max_pool2d_with_indices max_pool3d_with_indices", widen=True)
def _max_pool(
    op: Op, x: Array, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> tuple[Array, Array]:
    rank = spatial_rank(op)
    window = _window(x.shape, op.shape, rank, kernel, stride, padding, dilation)

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        """The first of equal values wins, and the last NaN. XLA visits them in any order."""
        wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        wins |= (a[0] != a[0]) & ((b[0] == b[0]) | (a[1] > b[1]))
        return lax.select(wins, a[0], b[0]), lax.select(wins, a[1], b[1])

    numbers = _spatial_numbers(x, rank)
    nowhere = np.array(np.iinfo(numbers.dtype).max, numbers.dtype)
    _, indices = lax.reduce_window((x, numbers), (lowest(x.dtype), nowhere), better, **window)
    # Inference needs no indices, and XLA then drops the slower reduction above.
    return lax.reduce_window(x, lowest(x.dtype), lax.max, **window), indices


@rule(
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward "
    "adaptive_max_pool2d_backward adaptive_max_pool3d_backward "
    "fractional_max_pool2d_backward fractional_max_pool3d_backward",
    widen=True,
)
def _max_pool_backward(op: Op, grad: Array, x: Array, *rest: Any) -> Array:
    rank = spatial_rank(op)
    zeros = _flat(jnp.zeros_like(x), rank)
    indices = cast(_flat(rest[-1], rank), index_dtype(zeros.shape[-1]))
    return scatter_add(zeros, zeros.ndim - 1, indices, _flat(grad, rank)).reshape(op.shape)


@rule("max_unpool2d max_unpool3d")
def _max_unpool(op: Op, x: Array, indices: Array, *_: Any) -> Array:
    rank = spatial_rank(op)
    zeros = _flat(jnp.zeros(op.shape, x.dtype), rank)
    indices = checked(op, _flat(indices, rank), zeros.shape[-1])
    return scatter_set(zeros, zeros.ndim - 1, indices, _flat(x, rank)).reshape(op.shape)


@rule("fractional_max_pool2d fractional_max_pool3d", widen=True)
def _fractional_max_pool(
    op: Op, x: Array, kernel: Any, size: Any, samples: Array
) -> tuple[Array, Array]:
    """`samples` has a random offset for each image, channel and axis."""
    rank = spatial_rank(op)
    numbers = _spatial_numbers(x, rank)
    samples = samples[: len(x)] if x.ndim == rank + 2 else samples[0]
    for k in reversed(range(rank)):
        axis, width = x.ndim - rank + k, per_axis(kernel, rank)[k]
        count, last = op.shape[axis], x.shape[axis] - width
        offset = samples[..., 1 - k if rank == 2 else k, None]  # In 2-d, the width comes first.
        step = cast(last / max(count - 1, 1), samples.dtype)
        starts = cast((jnp.arange(count) + offset) * step, np.int32) - cast(offset * step, np.int32)
        indices = starts.at[..., -1].set(last)[..., None] + jnp.arange(width)
        indices = indices.reshape(
            *x.shape[:-rank], *[count * width if j == k else 1 for j in range(rank)]
        )
        shape = (*x.shape[:axis], count, width, *x.shape[axis + 1 :])
        x, numbers = _best(
            [gather(a, axis, indices).reshape(shape) for a in (x, numbers)], axis + 1
        )
    return x, numbers


def _best(windows: Sequence[Array], axis: int) -> tuple[Array, Array]:
    """The largest of the values along `axis`, and its number."""
    best = jnp.argmax(windows[0], axis, keepdims=True)
    return gather(windows[0], axis, best).squeeze(axis), gather(windows[1], axis, best).squeeze(
        axis
    )


def _averaged(
    divide: Callable[[Array, Any], Array],
    x: Array,
    result: Sequence[int],
    rank: int,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil: bool,
    count_padding: bool,
    divisor: int | None,
) -> Array:
    if x.size == 0:
        return jnp.zeros(result, x.dtype)
    window = _window(x.shape, result, rank, kernel, stride, padding)
    total = lax.reduce_window(x, np.zeros((), x.dtype), lax.add, **window)
    if divisor:
        return divide(total, divisor)
    counts = np.ones(())
    for axis in range(x.ndim - rank, x.ndim):
        pad, size = window["padding"][axis][0], x.shape[axis]
        starts = np.arange(result[axis]) * window["window_strides"][axis] - pad
        margin = pad if count_padding else 0
        ends = np.minimum(starts + window["window_dimensions"][axis], size + margin)
        count = ends - np.maximum(starts, -margin)
        counts = counts * along(count[:1] if np.all(count == count[0]) else count, axis, x.ndim)
    return divide(total, cast(counts, x.dtype))


@rule("avg_pool2d avg_pool3d", widen=True, when=lambda named: named["self"].dtype.is_floating_point)
def _avg_pool(op: Op, x: Array, *geometry: Any) -> Array:
    return _averaged(op.divide, x, op.shape, spatial_rank(op), *geometry)


@rule("avg_pool2d_backward avg_pool3d_backward", widen=True)
def _avg_pool_backward(op: Op, grad: Array, x: Array, *geometry: Any) -> Array:
    return transposed(
        lambda x: _averaged(jnp.divide, x, grad.shape, spatial_rank(op), *geometry), x.shape, grad
    )


# Adaptive pooling, whose windows differ in size


def _adaptive_windows(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each window's indices, padded with its last, and which of those are not padding."""
    starts, ends = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
    indices = starts[:, None] + np.arange((ends - starts).max())
    return np.minimum(indices, ends[:, None] - 1).astype(np.int32), indices < ends[:, None]


def _adaptively_averaged(
    divide: Callable[[Array, Any], Array], x: Array, result: Sequence[int]
) -> Array:
    if math.prod(result) == 0:
        return jnp.zeros(result, x.dtype)
    for axis, (size, count) in enumerate(zip(x.shape, result, strict=True)):
        if size % count:
            indices, real = _adaptive_windows(size, count)
            real = real.reshape(real.shape + (1,) * (x.ndim - axis - 1))
            total = jnp.where(real, jnp.take(x, indices, axis, mode="clip"), 0).sum(axis + 1)
            x = divide(total, cast(real.sum(1), x.dtype))
        elif size != count:
            windows = x.reshape(*x.shape[:axis], count, size // count, *x.shape[axis + 1 :])
            x = divide(windows.sum(axis + 1), size // count)
    return x


@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d", widen=True)
def _adaptive_avg_pool(op: Op, x: Array, size: Any) -> Array:
    return _adaptively_averaged(op.divide, x, op.shape)


@rule("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward", widen=True)
def _adaptive_avg_pool_backward(op: Op, grad: Array, x: Array) -> Array:
    return transposed(lambda x: _adaptively_averaged(jnp.divide, x, grad.shape), x.shape, grad)


@rule("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(op: Op, x: Array, size: Any) -> tuple[Array, Array]:
    if math.prod(op.shape) == 0:
        return jnp.zeros(op.shape, x.dtype), jnp.zeros(op.shape, np.int32)
    rank = spatial_rank(op)
    numbers = _spatial_numbers(x, rank)
    for axis in reversed(range(x.ndim - rank, x.ndim)):  # In this order the first of equals wins.
        indices, _ = _adaptive_windows(x.shape[axis], op.shape[axis])
        windows = [jnp.take(a, indices, axis, mode="clip") for a in (x, numbers)]
        x, numbers = _best(windows, axis + 1)
    return x, numbers
