"""Shortens torch's built-in recurrent layers in a trial run on fake tensors.

Such a layer dispatches dozens of operators for each time step, so a long sequence would take
many seconds. But without data every step is alike, so one step shows all that there is to see.
"""

from typing import Any

import torch

from .._compat import torch_api

_LAYERS = {getattr(torch, name) for name in ("gru", "lstm", "rnn_tanh", "rnn_relu")}


def steps_in(func: Any, args: tuple) -> int:
    """The number of steps if `func` is such a layer, on a fake sequence that is not packed."""
    is_padded = func in _LAYERS and len(args) == 9 and type(args[3]) is bool
    return args[0].shape[_time_axis(args)] if is_padded and torch_api.is_fake(args[0]) else 0


def run_one_step(func: Any, args: tuple) -> tuple[Any, ...]:
    """Results of the same types as `func(*args)` has."""
    axis = _time_axis(args)
    output, *states = func(args[0].narrow(axis, 0, 1), *args[1:])
    steps = args[0].shape[axis]
    return output.transpose(0, axis).repeat(steps, 1, 1).transpose(0, axis), *states


def _time_axis(args: tuple) -> int:
    return 1 if args[-1] else 0  # The last argument is `batch_first`.
