"""For each operator, its form on padded tensors. See selections.py."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import torch_fx as compat
from .._compat.symbolic_sizes import Expression
from .graph import Node, Value, find
from .selections import Padding, require

Rule = Callable[[Padding, Node, dict[str, Any]], Any]
_RULES: dict[str, Rule] = {}
_MEAN, _SUM = 1, 2  # The values of a loss's `reduction`.


def find_rule(node: Node) -> Rule | None:
    return _RULES.get(node.name, _each_row if torch.Tag.pointwise in node.op.tags else None)


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _is_dynamic(sizes: Any) -> bool:
    return bool(find(sizes, Expression))


def _sizes_along(node: Node, named: dict[str, Any]) -> list[Any]:
    """The sizes of the axes that the operator's `dim` names. With none, it works on all."""
    shape = max((value.shape for value in find([named, node.outputs], Value)), key=len)
    dims = named.get("dim", named.get("dims"))
    return [shape[dims]] if isinstance(dims, int) else [shape[k] for k in dims or ()] or list(shape)


def _output(node: Node) -> Value:
    return find(node.outputs, Value)[0]


# Where dynamic sizes come from


@_rule("nonzero")
def _nonzero(padding: Padding, node: Node, named: dict[str, Any]) -> Tensor:
    mask, result = named["self"], _output(node)
    valid = padding.tensor(mask, 0).flatten() != 0
    padding.define(result.shape[0], "mask", valid)
    if len(mask.shape) == 1:
        padding.positions[result] = mask.shape[0]
    if mask.is_dynamic:  # A row's true position leaves out the rows that are not valid.
        require(len(mask.shape) == 1)
        return padding.valid[mask.shape[0]].cumsum(0)[:, None] - 1
    grids = torch.meshgrid(*map(torch.arange, mask.shape), indexing="ij")
    return torch.stack(grids, -1).flatten(0, -2)


@_rule("_assert_scalar")
def _assert(padding: Padding, node: Node, named: dict[str, Any]) -> None:
    compat.assert_on_device(padding.number(named["self"]))


@_rule("cat")
def _cat(padding: Padding, node: Node, named: dict[str, Any]) -> Tensor:
    total = _output(node).shape[named["dim"]]
    if _is_dynamic(total):
        sizes = [value.shape[named["dim"]] for value in named["tensors"]]
        parts = [padding.valid[n] if _is_dynamic(n) else torch.ones(n).bool() for n in sizes]
        if total not in sizes:
            padding.define(total, sizes, torch.cat(parts))
    return padding.run(node)


@_rule("view _unsafe_view")
def _view(padding: Padding, node: Node, named: dict[str, Any]) -> Tensor:
    """The dynamic axis stays by itself, or is merged with the axes after it, or is split again."""
    shapes = named["self"].shape, _output(node).shape
    require(all(len(find(shape, Expression)) == 1 for shape in shapes))
    old, new = (find(shape, Expression)[0] for shape in shapes)
    require(len({math.prod(s[: s.index(n)]) for s, n in zip(shapes, (old, new), strict=True)}) == 1)
    if (new / old).is_Integer and new != old:
        padding.define(new, ("rows of", old), padding.valid[old].repeat_interleave(int(new / old)))
    elif new != old:
        require(padding.recipes[old] == ("rows of", new))
    _keep_positions(padding, node)
    return padding.tensor(named["self"]).reshape([padding.capacity(n) for n in shapes[1]])


# Operators that treat each row by itself


def _keep_positions(padding: Padding, node: Node) -> None:
    if node.args and isinstance(node.args[0], Value) and node.args[0] in padding.positions:
        padding.positions[_output(node)] = padding.positions[node.args[0]]


@_rule("_to_copy full zeros ones empty.memory_format expand stack copy")
@_rule("bernoulli.p native_dropout native_dropout_backward rand_like randn_like rand randn")
@_rule("gelu gelu_backward silu_backward elu elu_backward celu softplus softplus_backward mish")
@_rule("leaky_relu leaky_relu_backward hardtanh hardtanh_backward masked_fill.Tensor floor_divide")
def _each_row(padding: Padding, node: Node, named: dict[str, Any]) -> Any:
    operands = list(named.values())
    if node.name.startswith(("div.", "mul.")) and _is_dynamic(operands[1]):  # By a count.
        require(len(operands) == 2)
        apply = torch.div if node.name.startswith("div") else torch.mul
        return apply(padding.tensor(operands[0]), padding.number(operands[1]))
    divides = node.name.startswith(("div", "floor_divide", "remainder", "fmod"))
    return padding.run(node, 1 if divides else None)  # An integer divisor of 0 marks the results.


@_rule("alias detach clone t transpose.int permute unsqueeze squeeze.dim squeeze.dims")
def _rearrange(padding: Padding, node: Node, named: dict[str, Any]) -> Tensor:
    _keep_positions(padding, node)
    return padding.run(node)


@_rule("select.int unbind.int split.Tensor split_with_sizes select_backward select_scatter flip")
@_rule("_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data linalg_cross")
@_rule("cumsum cumprod sort topk max.dim min.dim argmax argmin")
def _along_other_axes(padding: Padding, node: Node, named: dict[str, Any]) -> Any:
    require(not _is_dynamic(_sizes_along(node, named)))
    if node.name in ("select.int", "unbind.int"):
        _keep_positions(padding, node)
    return padding.run(node)


@_rule("slice.Tensor slice_backward slice_scatter")
def _slice(padding: Padding, node: Node, named: dict[str, Any]) -> Tensor:
    """Along a dynamic axis, it takes everything, or one of the parts that `cat` has joined."""
    whole, part = node.args[0], node.args[1] if node.name == "slice_scatter" else _output(node)
    if node.name == "slice_backward":
        whole, part = part, whole
    total, size = whole.shape[named["dim"]], part.shape[named["dim"]]
    if not _is_dynamic(total):
        return padding.run(node)
    recipe, start = padding.recipes[total], named["start"] or 0
    parts = recipe if isinstance(recipe, list) and size != total else [total]
    places = [k for k in range(len(parts)) if (sum(parts[:k]), parts[k]) == (start, size)]
    require(places and named["step"] == 1)
    first = sum(map(padding.capacity, parts[: places[0]]))
    return padding.run(node, start=first, end=first + padding.capacity(size))


# Operators that combine rows


@_rule("sum sum.dim_IntList nansum any any.dim any.dims count_nonzero.dim_IntList")
@_rule("mm addmm bmm mv dot native_layer_norm native_layer_norm_backward")
def _with_zeros(padding: Padding, node: Node, named: dict[str, Any]) -> Any:
    return padding.run(node, 0)


@_rule("all all.dim all.dims prod prod.dim_int")
def _with_ones(padding: Padding, node: Node, named: dict[str, Any]) -> Tensor:
    return padding.run(node, 1)


@_rule("linalg_vector_norm")
def _norm(padding: Padding, node: Node, named: dict[str, Any]) -> Tensor:
    require(0 <= named["ord"] < math.inf or not _is_dynamic(_sizes_along(node, named)))
    return padding.run(node, 0)


@_rule("max min amax amin")
def _extreme(padding: Padding, node: Node, named: dict[str, Any]) -> Tensor:
    dtype, sizes = named["self"].dtype, _sizes_along(node, named)
    require(dtype != torch.bool)
    if _is_dynamic(sizes):
        compat.assert_on_device(padding.count(sizes) > 0)
    if dtype.is_floating_point:
        return padding.run(node, -math.inf if "max" in node.name else math.inf)
    return padding.run(node, getattr(torch.iinfo(dtype), "min" if "max" in node.name else "max"))


@_rule("mean mean.dim")
def _mean(padding: Padding, node: Node, named: dict[str, Any]) -> Tensor:
    x, dtype = padding.tensor(named["self"], 0), _output(node).dtype
    wide = torch.promote_types(dtype, torch.float32)
    total = x.sum(named.get("dim"), named.get("keepdim", False), dtype=wide)
    return (total / padding.count(_sizes_along(node, named))).to(dtype)


@_rule("mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits")
def _loss(padding: Padding, node: Node, named: dict[str, Any]) -> Tensor:
    shape, losses = named["self"].shape, padding.run(node, 0, reduction=0)
    require(named["target"].shape == shape)
    if not named["reduction"]:
        return losses
    losses = padding.filled(losses, shape, 0)
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    return (total / padding.count(shape) if named["reduction"] == _MEAN else total).to(losses.dtype)


@_rule("mse_loss_backward smooth_l1_loss_backward huber_loss_backward")
@_rule("binary_cross_entropy_backward")
def _loss_backward(padding: Padding, node: Node, named: dict[str, Any]) -> Tensor:
    if named["reduction"] != _MEAN:
        return padding.run(node, 0)
    return padding.run(node, 0, reduction=_SUM) / padding.count(named["self"].shape)


@_rule("nll_loss_forward nll_loss_backward")
def _likelihood(padding: Padding, node: Node, named: dict[str, Any]) -> Any:
    require(named["target"].shape == named["self"].shape[:-1])
    return padding.run(node, 0, target=padding.tensor(named["target"], named["ignore_index"]))


# Gathers and scatters


def _indexed(node: Node, named: dict[str, Any]) -> tuple[Value, int, list[Value]]:
    """The tensor, the first of the adjacent axes that are indexed, and the indices for those."""
    x = node.args[0]
    if "index" in named or node.name == "embedding":
        return x, named.get("dim", 0) % max(len(x.shape), 1), [named.get("index") or node.args[1]]
    indices = find(named["indices"], Value)
    axis = named["indices"].index(indices[0])
    require(None not in named["indices"][axis : axis + len(indices)])
    require(len({index.shape for index in indices}) == 1)
    return x, axis, indices


def _selects_in_place(padding: Padding, x: Value, axis: int, indices: Sequence[Value]) -> bool:
    is_flat = len(indices) == 1 and len(indices[0].shape) == 1
    return is_flat and padding.positions.get(indices[0]) == x.shape[axis]


def _require_fixed_axes(node: Node, x: Value, axis: int, indices: Sequence[Value]) -> None:
    sizes = x.shape[axis : axis + len(indices)]
    require(sizes and all(isinstance(size, int) and size > 0 for size in sizes))
    if node.name.startswith(("gather", "scatter")):  # Their index has every axis of `x`.
        pairs = enumerate(zip(x.shape, indices[0].shape, strict=True))
        require(all(k == axis or m == n or not _is_dynamic([m, n]) for k, (m, n) in pairs))


@_rule("index.Tensor index_select embedding gather")
def _gather(padding: Padding, node: Node, named: dict[str, Any]) -> Tensor:
    x, axis, indices = _indexed(node, named)
    if _selects_in_place(padding, x, axis, indices):
        return padding.tensor(x)
    _require_fixed_axes(node, x, axis, indices)
    return padding.run(node, 0)


@_rule("index_put index_add scatter.src scatter.value scatter_add scatter_reduce.two")
def _scatter(padding: Padding, node: Node, named: dict[str, Any]) -> Tensor:
    x, axis, indices = _indexed(node, named)
    index, target = indices[0], padding.tensor(x)
    source = named.get("values") or named.get("source") or named.get("src")
    shape = index.shape
    if node.name.startswith("index"):
        shape = x.shape[:axis] + index.shape + x.shape[axis + len(indices) :]
    if source is not None:
        pairs = zip(reversed(source.shape), reversed(shape), strict=False)
        require(all(m in (1, n) or not _is_dynamic([m, n]) for m, n in pairs))
    if node.name == "index_put" and _selects_in_place(padding, x, axis, indices):
        new = padding.tensor(named["values"])
        valid = padding.valid[index.shape[0]].view(-1, *[1] * (len(shape) - axis - 1))
        return torch.where(valid, target + new if named["accumulate"] else new, target)
    _require_fixed_axes(node, x, axis, indices)
    # Rows that are not valid go to a spare row at the end. An index that is out of range stays so.
    size, rows = x.shape[axis], padding.tensor(index)
    rows = padding.filled(rows + (rows >= size).to(rows) - (rows < 0).to(rows), index.shape, size)
    changed: dict[str, Any] = {"index": rows}
    if node.name == "index_put":
        changed = {"indices": [None] * axis + [rows] + [padding.tensor(i, 0) for i in indices[1:]]}
    changed["self"] = torch.cat([target, target.narrow(axis, 0, 1)], axis)
    return padding.run(node, **changed).narrow(axis, 0, size)
