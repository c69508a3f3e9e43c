"""CPU versions of the operators that torch has only for CUDA, or that draw without a generator."""

import ctypes
import os
import warnings

import torch
import torch.nn.functional as F

from . import BUILD

aten = torch.ops.aten
_library = torch.library.Library("mock_cuda", "DEF")
_shim = ctypes.PyDLL(os.path.join(BUILD, "libmocktorch.so"))
_shim.mock_draw_seed.restype = ctypes.c_uint64


def install():
    _shim.mock_install_kernels()


def _kernel(function):
    """Serves the aten operator of the same name. Every argument is passed, in order."""
    schema = getattr(aten, function.__name__).default._schema
    defaults = {a.name: a.default_value for a in schema.arguments}

    def call(*args, **kwargs):
        return function(*(defaults | dict(zip(defaults, args, strict=False)) | kwargs).values())

    _library.define(str(schema).removeprefix("aten::"))
    _library.impl(function.__name__, call, "CompositeExplicitAutograd")
    return function


def _keep(shape, rate, generator):
    return torch.rand(shape, generator=generator) >= rate


def _seeded(seed):
    return torch.Generator().manual_seed(int(seed))


def _gradients(function, inputs, cotangents):
    with torch.enable_grad():
        inputs = [t.detach().requires_grad_() for t in inputs]
        # Side results, such as attention's row sums, come last and have no cotangent.
        pairs = zip(function(*inputs), cotangents, strict=False)
        outputs, cotangents = zip(*((y, c) for y, c in pairs if c is not None), strict=True)
        return torch.autograd.grad(outputs, inputs, cotangents, materialize_grads=True)


@_kernel
def native_dropout(x, rate, train):
    rate = 0 if train is False else rate
    mask = _keep(x.shape, rate, _seeded(_shim.mock_draw_seed()))
    return x * mask * (0 if rate == 1 else 1 / (1 - rate)), mask


# Convolution and norms


@_kernel
def cudnn_convolution(x, weight, padding, stride, dilation, groups, *_):
    return aten.convolution(x, weight, None, stride, padding, dilation, False, [0], groups)


@_kernel
def cudnn_convolution_transpose(x, weight, padding, extra, stride, dilation, groups, *_):
    return aten.convolution(x, weight, None, stride, padding, dilation, True, extra, groups)


@_kernel
def _conv_depthwise2d(x, weight, _, bias, stride, padding, dilation):
    return F.conv2d(x, weight, bias, stride, padding, dilation, x.shape[1])


@_kernel
def cudnn_batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    results = aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
    return *results, torch.empty(0, dtype=torch.uint8)


@_kernel
def cudnn_batch_norm_backward(x, grad, weight, mean, variance, saved_mean, saved_scale, eps, _):
    saved = mean, variance, saved_mean, saved_scale
    return aten.native_batch_norm_backward(grad, x, weight, *saved, True, eps, [True] * 3)


@_kernel
def _fused_rms_norm_backward(grad, x, shape, scale, weight, wanted):
    dims = tuple(range(-len(shape), 0))
    scale = scale.reshape(*x.shape[: -len(shape)], *[1] * len(shape))
    unit, scaled = x * scale, grad if weight is None else grad * weight
    dx = scale * (scaled - unit * (scaled * unit).mean(dims, keepdim=True))
    return dx, (grad * unit).reshape(-1, *shape).sum(0) if wanted[1] else None


# Attention


def _attend(query, key, value, bias, rate, causal, scale, seed):
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    scores = query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5)
    if bias is not None:
        scores = scores + bias
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -torch.inf)
    weights = aten._safe_softmax(scores, -1)
    if rate:
        weights = weights * _keep(weights.shape, rate, _seeded(seed)) / (1 - rate)
    output = (weights @ value.float()).to(query.dtype)
    return output.transpose(1, 2).contiguous().transpose(1, 2), scores.logsumexp(-1)


@_kernel
def _scaled_dot_product_efficient_attention(query, key, value, bias, _, rate, causal, scale):
    seed = torch.tensor(_shim.mock_draw_seed())
    return *_attend(query, key, value, bias, rate, causal, scale, seed), seed, seed.clone()


@_kernel
def _scaled_dot_product_efficient_attention_backward(
    grad, query, key, value, bias, _out, _sums, seed, _offset, rate, wanted, causal, scale
):
    def attend(query, key, value, bias=bias):
        return _attend(query, key, value, bias, rate, causal, scale, seed)

    grads = _gradients(attend, [query, key, value, *[bias] * wanted[3]], [grad])
    return grads if wanted[3] else (*grads, None)


@_kernel
def _scaled_dot_product_flash_attention(query, key, value, rate, causal, _, scale):
    seed = torch.tensor(_shim.mock_draw_seed())
    output, sums = _attend(query, key, value, None, rate, causal, scale, seed)
    results = torch.empty_like(query).copy_(output), sums
    return *results, None, None, query.shape[2], key.shape[2], seed, seed.clone(), torch.empty(0)


@_kernel
def _scaled_dot_product_flash_attention_backward(grad, query, key, value, *rest):
    rate, causal, seed, _, scale = rest[-5:]
    return _gradients(
        lambda *qkv: _attend(*qkv, None, rate, causal, scale, seed), [query, key, value], [grad]
    )


# Recurrent layers


@_kernel
def _cudnn_init_dropout_state(rate, train, seed, *_):
    return torch.tensor([seed]).view(torch.uint8)


def _recur(x, h, c, weights, mode, layers, batch_first, rate, both_ways, sizes, seed):
    cell = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)[mode]
    count, ways, generator, states = len(weights) // layers, 1 + both_ways, _seeded(seed), []
    for layer in range(layers):
        if layer and rate:
            x = x * _keep(x.shape, rate, generator) / (1 - rate)
        start = [t[layer * ways :][:ways] for t in (h, c) if t is not None]
        own = weights[layer * count :][:count]
        rest = start if mode == 2 else start[0], own, count >= 4 * ways, 1, 0.0, True, both_ways
        x, *state = cell(x, torch.tensor(sizes), *rest) if sizes else cell(x, *rest, batch_first)
        states.append(state)
    return x, *map(torch.cat, zip(*states, strict=True))


@_kernel
def _cudnn_rnn(x, weights, _, packed, h, c, mode, _size, _projection, layers, *rest):
    batch_first, rate, train, both_ways, sizes, dropout_state = rest
    if packed is None:
        warnings.warn("RNN weights are not in one block, so each call copies them.", stacklevel=2)
        packed = torch.cat([w.flatten() for w in weights])
    rate, seed = rate * train, torch.zeros(1, dtype=torch.int64)
    if rate:
        seed = dropout_state.view(torch.int64).add_(1).clone()
    results = _recur(x, h, c, weights, mode, layers, batch_first, rate, both_ways, sizes, seed)
    return *results, *[h.new_empty(0)] * (mode != 2), seed.view(torch.uint8), packed


@_kernel
def _cudnn_rnn_backward(x, weights, _, _packed, h, c, _y, dy, dh, dc, mode, *rest):
    _, _, layers, batch_first, rate, train, both_ways, sizes, _, reserve, _ = rest
    if not train:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    settings = mode, layers, batch_first, rate, both_ways, sizes, reserve.view(torch.int64)

    def recur(x, h, cell, *weights):
        return _recur(x, h, None if c is None else cell, weights, *settings)

    dx, dh, dc, *dw = _gradients(recur, [x, h, h if c is None else c, *weights], [dy, dh, dc])
    return dx, dh, None if c is None else dc, dw


def _summed_gates(from_input, from_state, input_bias, state_bias):
    return [
        g if b is None else g + b for g, b in ((from_input, input_bias), (from_state, state_bias))
    ]


@_kernel
def _thnn_fused_lstm_cell(from_input, from_state, c, *biases):
    i, f, g, o = sum(_summed_gates(from_input, from_state, *biases)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = f * c + i * g
    return o * c.tanh(), c, torch.cat([i, f, g, o], 1)


@_kernel
def _thnn_fused_lstm_cell_backward_impl(dh, dc, before, after, gates, has_bias):
    (i, f, g, o), squashed = gates.chunk(4, 1), after.tanh()
    dh, dc = (0 if d is None else d for d in (dh, dc))
    dc = dc + dh * o * (1 - squashed**2)
    parts = dc * g * i * (1 - i), dc * before * f * (1 - f), dc * i * (1 - g**2)
    grad = torch.cat([*parts, dh * squashed * o * (1 - o)], 1)
    return grad, dc * f, grad.sum(0) if has_bias else None


@_kernel
def _thnn_fused_gru_cell(from_input, from_state, h, *biases):
    a, b = (g.chunk(3, 1) for g in _summed_gates(from_input, from_state, *biases))
    reset, update = (a[0] + b[0]).sigmoid(), (a[1] + b[1]).sigmoid()
    new = (a[2] + reset * b[2]).tanh()
    return new + update * (h - new), torch.cat([reset, update, new, h, b[2]], 1)


@_kernel
def _thnn_fused_gru_cell_backward(dh, saved, has_bias):
    reset, update, new, h, from_state = saved.chunk(5, 1)
    d_new = dh * (1 - update) * (1 - new**2)
    shared = d_new * from_state * reset * (1 - reset), dh * (h - new) * update * (1 - update)
    grads = torch.cat([*shared, d_new], 1), torch.cat([*shared, d_new * reset], 1)
    return *grads, dh * update, *(g.sum(0) if has_bias else None for g in grads)
