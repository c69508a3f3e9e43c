"""RNNs on a GPU, where torch would hand the whole network to cuDNN.

cuDNN draws its dropout from a state of its own, has no backward pass in eval mode, and has no
double backward. So the network is run one layer at a time, with torch's dropout in between. For
higher derivatives each layer is spelt out too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat import cuda_api, torch_api

Named = dict[str, Any]
State = tuple[Tensor, ...]  # The hidden state, and for an LSTM the cell state.
# Of the operator, its arguments for a network of one layer, and torch's own kernel.
Layer = Callable[[Any, Named, Callable[..., Any]], tuple[Tensor, ...]]

OPERATORS = tuple(
    getattr(getattr(torch_api.aten, name), overload)
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for overload in ("input", "data")  # The second takes a packed sequence.
)


def with_own_dropout(op: Any, proceed: Callable[..., Any], args: tuple, kwargs: Named) -> Any:
    if not _goes_to_cudnn(args[0]):
        return proceed(*args, **kwargs)
    named = torch_api.operator_arguments(op, args, kwargs)
    if named["train"] and named["dropout"] > 0 and named["num_layers"] > 1:
        return _by_layer(op, named, proceed, _cudnn_layer)
    # Without dropout, training mode differs only in keeping what a backward pass needs.
    tensors = torch_api.tensors_in(args)
    needs_gradient = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    return proceed(**named | {"train": named["train"] or needs_gradient, "dropout": 0.0})


def for_any_order(op: Any, proceed: Callable[..., Any], args: tuple, kwargs: Named) -> Any:
    if not _goes_to_cudnn(args[0]):
        return proceed(*args, **kwargs)
    return _by_layer(op, torch_api.operator_arguments(op, args, kwargs), proceed, _spelt_out_layer)


def _goes_to_cudnn(x: Tensor) -> bool:
    return x.is_cuda and x.numel() > 0 and torch.backends.cudnn.enabled


def _kind(op: Any) -> str:
    return op.overloadpacket.__name__


def _by_layer(op: Any, named: Named, proceed: Callable[..., Any], layer: Layer) -> Any:
    source = "data" if "data" in named else "input"
    x, weights, count = named[source], named["params"], named["num_layers"]
    is_lstm, ways = _kind(op) == "lstm", 1 + named["bidirectional"]
    per_layer, finals = len(weights) // count, []
    for i in range(count):
        if i > 0:
            x = F.dropout(x.contiguous(), named["dropout"], named["train"])
        start = [t[i * ways : (i + 1) * ways] for t in (named["hx"] if is_lstm else [named["hx"]])]
        own = {source: x, "hx": start if is_lstm else start[0], "num_layers": 1, "dropout": 0.0}
        own["params"] = weights[i * per_layer : (i + 1) * per_layer]
        x, *final = layer(op, named | own, proceed)
        finals.append(final)
    return x, *map(torch.cat, zip(*finals, strict=True))


def _cudnn_layer(op: Any, named: Named, proceed: Callable[..., Any]) -> tuple[Tensor, ...]:
    """cuDNN wants the layer's weights in a block of their own, and warns if they are not."""
    weights = [weight.clone() for weight in named["params"]]
    if not torch_api.is_fake(weights[0]) and torch.backends.cudnn.is_acceptable(weights[0]):
        cuda_api.pack_rnn_layer(_kind(op), weights, named["has_biases"], named["bidirectional"])
    return proceed(**named | {"params": weights})


def _spelt_out_layer(op: Any, named: Named, _: Callable[..., Any]) -> tuple[Tensor, ...]:
    is_packed, kind = "data" in named, _kind(op)
    time = 0 if is_packed else int(named["batch_first"])
    if is_packed:
        steps = named["data"].split(named["batch_sizes"].tolist())
    else:
        steps = named["input"].unbind(time)
    starts = named["hx"] if kind == "lstm" else [named["hx"]]
    ways, outputs, finals = 1 + named["bidirectional"], [], []
    per_way = len(named["params"]) // ways
    for way in range(ways):
        weights = list(named["params"][way * per_way : (way + 1) * per_way])
        if not named["has_biases"]:
            weights[2:2] = [None, None]
        order = -1 if way else 1
        hidden, final = _scan(kind, steps[::order], tuple(t[way] for t in starts), weights)
        outputs.append(
            torch.cat(hidden[::order]) if is_packed else torch.stack(hidden[::order], time)
        )
        finals.append(final)
    return torch.cat(outputs, -1), *map(torch.stack, zip(*finals, strict=True))


def _scan(
    kind: str, steps: Sequence[Tensor], state: State, weights: list[Any]
) -> tuple[list[Tensor], State]:
    """In a packed sequence, a step has only the leading rows. The others keep their state."""
    hidden = []
    for x in steps:
        new = _cell(kind, x, tuple(t[: len(x)] for t in state), weights)
        hidden.append(new[0])
        if len(x) < len(state[0]):
            new = tuple(torch.cat([a, b[len(x) :]]) for a, b in zip(new, state, strict=True))
        state = new
    return hidden, state


def _cell(kind: str, x: Tensor, state: State, weights: list[Any]) -> State:
    input_weight, state_weight, input_bias, state_bias, *projection = weights
    from_input = F.linear(x, input_weight, input_bias)
    from_state = F.linear(state[0], state_weight, state_bias)
    if kind == "gru":
        a, b = from_input.chunk(3, -1), from_state.chunk(3, -1)
        reset, update = (a[0] + b[0]).sigmoid(), (a[1] + b[1]).sigmoid()
        candidate = (a[2] + reset * b[2]).tanh()
        return (candidate + update * (state[0] - candidate),)
    gates = from_input + from_state
    if kind != "lstm":
        return (gates.tanh() if kind == "rnn_tanh" else gates.relu(),)
    admit, forget, candidate, emit = gates.chunk(4, -1)
    cell = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    hidden = emit.sigmoid() * cell.tanh()
    return F.linear(hidden, projection[0]) if projection else hidden, cell
