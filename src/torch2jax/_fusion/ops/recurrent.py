"""One direction of one LSTM layer, which torch runs as one operator on the CPU.

torch spells other recurrent layers out step by step.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .matmul import product
from .table import Op, rule

State = tuple[Array, Array]


def _lstm(arrays: Any, reverse: bool, has_biases: bool) -> tuple[Array, Array, Array]:
    x, input_weight, hidden_weight, input_bias, hidden_bias, hidden, cell = arrays
    drive = product(x, input_weight.T)
    drive = drive + input_bias + hidden_bias if has_biases else drive

    def step(state: State, drive: Array) -> tuple[State, Array]:
        write, keep, candidate, show = jnp.split(drive + product(state[0], hidden_weight.T), 4, -1)
        cell = lax.logistic(keep) * state[1] + lax.logistic(write) * lax.tanh(candidate)
        hidden = lax.logistic(show) * lax.tanh(cell)
        return (hidden, cell), hidden

    (hidden, cell), outputs = lax.scan(step, (hidden, cell), drive, reverse=reverse)
    return outputs, hidden, cell


@rule("mkldnn_rnn_layer", widen=True)
def _layer(op: Op, *arguments: Any) -> list[Array]:
    results = _lstm(arguments[:7], reverse=arguments[7], has_biases=arguments[12])
    workspace = jnp.zeros(op.shapes[3] or (), jnp.uint8)
    return [*results, workspace]


@rule("mkldnn_rnn_layer_backward", widen=True)
def _layer_backward(op: Op, *arguments: Any) -> list[Array]:
    grads, reverse, has_biases = arguments[10:13], arguments[13], arguments[17]
    results, pull = jax.vjp(lambda *arrays: _lstm(arrays, reverse, has_biases), *arguments[:7])
    pairs = zip(grads, results, strict=True)
    gradients = list(pull(tuple(jnp.zeros_like(y) if g is None else g for g, y in pairs)))
    if not has_biases:
        gradients[3:5] = [jnp.zeros(shape or ()) for shape in op.shapes[3:5]]
    return gradients
