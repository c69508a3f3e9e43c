"""Layer, group and batch normalisation."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .arrays import along
from .table import Op, rule


def _moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    mean = jnp.mean(x, axes, keepdims=True)
    return mean, jnp.mean(jnp.square(x - mean), axes, keepdims=True)


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _through_statistics(grad: Array, standard: Array, scale: Array, axes: Sequence[int]) -> Array:
    """The gradient at x, given that at `standard = (x - mean(x)) * scale(x)`."""
    along_standard = standard * jnp.mean(grad * standard, axes, keepdims=True)
    return scale * (grad - jnp.mean(grad, axes, keepdims=True) - along_standard)


def _by_channel(vector: Array | None, x: Array) -> Any:
    return None if vector is None else along(vector, 1, x.ndim)


def _all_but_channels(x: Array) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


@rule("native_layer_norm", widen=True)
def _layer_norm(
    op: Op, x: Array, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> tuple[Array, ...]:
    mean, variance = _moments(x, tuple(range(x.ndim - len(shape), x.ndim)))
    scale = lax.rsqrt(variance + eps)
    return (
        _affine((x - mean) * scale, weight, bias),
        mean if x.size else jnp.zeros_like(mean),
        scale,
    )


@rule("native_layer_norm_backward", widen=True)
def _layer_norm_backward(
    op: Op,
    grad: Array,
    x: Array,
    shape: Sequence[int],
    mean: Array,
    scale: Array,
    weight: Any,
    *_: Any,
) -> tuple[Array, ...]:
    outer, inner = tuple(range(x.ndim - len(shape))), tuple(range(x.ndim - len(shape), x.ndim))
    standard = (x - mean) * scale
    by_input = _through_statistics(_affine(grad, weight, None), standard, scale, inner)
    return by_input, jnp.sum(grad * standard, outer), jnp.sum(grad, outer)


def _grouped(x: Array, groups: int) -> Array:
    return x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)


@rule("native_group_norm", widen=True)
def _group_norm(op: Op, x: Array, weight: Any, bias: Any, *rest: Any) -> tuple[Array, ...]:
    *_, groups, eps = rest
    mean, variance = _moments(_grouped(x, groups), (2,))
    scale = lax.rsqrt(variance + eps)
    standard = ((_grouped(x, groups) - mean) * scale).reshape(x.shape)
    result = _affine(standard, _by_channel(weight, x), _by_channel(bias, x))
    return result, mean[..., 0], scale[..., 0]


@rule("native_group_norm_backward", widen=True)
def _group_norm_backward(
    op: Op, grad: Array, x: Array, mean: Array, scale: Array, weight: Any, *rest: Any
) -> tuple[Array, ...]:
    groups, axes = rest[3], _all_but_channels(x)
    standard = (_grouped(x, groups) - mean[..., None]) * scale[..., None]
    weighted = _grouped(_affine(grad, _by_channel(weight, x), None), groups)
    by_input = _through_statistics(weighted, standard, scale[..., None], (2,)).reshape(x.shape)
    return by_input, jnp.sum(grad * standard.reshape(x.shape), axes), jnp.sum(grad, axes)


@rule("native_batch_norm _native_batch_norm_legit", widen=True)
def _batch_norm(
    op: Op,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Any,
    running_variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Array]:
    """The second operator writes the running statistics, so their new values follow its results."""
    if training:
        mean, variance = (a.reshape(-1) for a in _moments(x, _all_but_channels(x)))
    else:
        mean, variance = running_mean, running_variance
    scale = lax.rsqrt(variance + eps)
    factor = _by_channel(_affine(scale, weight, None), x)
    result = _affine(x - _by_channel(mean, x), factor, _by_channel(bias, x))
    if training and running_mean is not None:
        count = x.size // x.shape[1]
        running_mean = momentum * mean + (1 - momentum) * running_mean
        unbiased = variance * count / (count - 1)
        running_variance = momentum * unbiased + (1 - momentum) * running_variance
    saved = [statistic[: op.shapes[1][0]] for statistic in (mean, scale)]  # Empty in eval mode.
    return [result, *saved, running_mean, running_variance][: len(op.shapes)]


@rule("_native_batch_norm_legit.no_stats", widen=True)
def _batch_norm_without_statistics(
    op: Op, x: Array, weight: Any, bias: Any, *rest: Any
) -> list[Array]:
    return _batch_norm(op, x, weight, bias, None, None, *rest)


@rule("_batch_norm_with_update", widen=True)
def _batch_norm_with_update(op: Op, *arguments: Any) -> list[Array]:
    results = _batch_norm(op, *arguments[:5], True, *arguments[5:])  # type: ignore[call-arg]
    return [*results[:3], jnp.zeros(op.shapes[3]), *results[3:]]  # The fourth is cuDNN's scratch.


@rule("native_batch_norm_backward", widen=True)
def _batch_norm_backward(
    op: Op,
    grad: Array,
    x: Array,
    weight: Array | None,
    running_mean: Any,
    running_variance: Any,
    mean: Any,
    scale: Any,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> tuple[Array, ...]:
    if not training:
        mean, scale = running_mean, lax.rsqrt(running_variance + eps)
    axes, factor = _all_but_channels(x), _by_channel(_affine(scale, weight, None), x)
    standard = (x - _by_channel(mean, x)) * _by_channel(scale, x)
    by_input = _through_statistics(grad, standard, factor, axes) if training else grad * factor
    return by_input, jnp.sum(grad * standard, axes), jnp.sum(grad, axes)
