"""The fused attention that torch picks on the CPU, where tracing happens.

With dropout, or with a mask that needs a gradient, torch spells attention out instead.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .arrays import cast, positions, settled, widened
from .matmul import product
from .table import Op, rule


def _for_each_head(x: Array, query: Array) -> Array:
    """In grouped-query attention, several heads share a key and a value."""
    group = query.shape[1] // x.shape[1]
    return x if group == 1 else jnp.repeat(x, group, axis=1)


def _summed_over_group(grad: Array, x: Array) -> Array:
    if grad.shape == x.shape:
        return grad
    return grad.reshape(*x.shape[:2], -1, *x.shape[2:]).sum(2)


def _scale(query: Array, given: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if given is None else given


def _scores(query: Array, key: Array, causal: bool, mask: Array | None, scale: Any) -> Array:
    scores = settled(product(query, _for_each_head(key, query).mT) * _scale(query, scale))
    if mask is not None:
        scores += cast(mask, scores.dtype)
    if causal:
        earlier = positions(scores.shape[-2:], 1) <= positions(scores.shape[-2:], 0)
        scores = jnp.where(earlier, scores, -np.inf)
    return scores


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    op: Op, query: Array, key: Array, value: Array, dropout: float, *options: Any
) -> tuple[Array, Array]:
    """A row that is wholly masked gives zeros."""
    scores = _scores(query, key, *options)
    peak = jnp.max(scores, -1, keepdims=True)
    peak = jnp.where(peak == -np.inf, 0, peak)
    weights = lax.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    result = product(cast(weights, value.dtype), _for_each_head(value, query)) / total
    return result, (peak + lax.log(total))[..., 0]


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    op: Op,
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    result: Array,
    log_total: Array,
    dropout: float,
    *options: Any,
) -> tuple[Array, Array, Array]:
    weights = lax.exp(_scores(query, key, *options) - log_total[..., None])
    by_weight = product(grad, _for_each_head(value, query).mT)
    expected = jnp.sum(widened(grad) * widened(result), -1, keepdims=True)
    by_score = cast(weights * (by_weight - expected) * _scale(query, options[-1]), query.dtype)
    return (
        product(by_score, _for_each_head(key, query)),
        _summed_over_group(product(by_score.mT, query), key),
        _summed_over_group(product(cast(weights, grad.dtype).mT, grad), value),
    )
