"""Runs a function over the axes that `jax.vmap` added, inside one call from XLA."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._base.dtypes import is_inexact
from .._base.options import LEADING_AXIS_METHODS
from .._compat import autograd_api
from .._observe.learned import learned
from .._program.program import Level, axes_of
from .._program.signature import Signature
from ..errors import ContractError
from . import failures, loops
from .context import RunContext
from .invoke import invoke
from .repeats import OUT_OF_MEMORY
from .statistics import Mapping, Method, rows_key, statistics

Mapped = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def local_sizes(levels: Sequence[Level], operands: Sequence[Tensor]) -> list[int]:
    """The levels' sizes on this shard."""
    firsts = [level.mask.index(True) for level in levels]
    return [operands[i].shape[axes_of(levels, i).index(k)] for k, i in enumerate(firsts)]


def arrange(tensor: Tensor, have: list[int], want: list[int], sizes: Sequence[int]) -> Tensor:
    """A view whose leading axes are the levels `want`, broadcast where it does not `have` them."""
    if have == want:
        return tensor
    missing = [k for k in want if k not in have]
    if missing:
        tensor = tensor.expand(*(sizes[k] for k in missing), *tensor.shape)
    order = missing + have
    return tensor.movedim([order.index(k) for k in want], list(range(len(want))))


def vectorised(function: Mapped, levels: Sequence[Level], operands: Sequence[Tensor]) -> list:
    for level in reversed(levels):
        function = functools.partial(autograd_api.vmapped, function, level.mask)
    return list(function(operands))


def looped(function: Mapped, levels: Sequence[Level], operands: Sequence[Tensor]) -> list:
    if not levels:
        return list(function(operands))
    mask = levels[0].mask
    size = operands[mask.index(True)].shape[0]
    columns = [t.unbind(0) if m else [t] * size for t, m in zip(operands, mask, strict=True)]
    rows = [looped(function, levels[1:], row) for row in zip(*columns, strict=True)]
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def run_batched(
    signature: Signature, levels: tuple[Level, ...], operands: Sequence[Tensor], context: RunContext
) -> list[Tensor]:
    """The user's function, mapped over `levels`."""
    key = rows_key(levels, context.passes > 0)
    if signature.function.options.vmap_method in LEADING_AXIS_METHODS:
        statistics[signature].mappings[key] = Mapping(Method.LEADING_AXES)
        return _with_leading_axes(signature, levels, operands, context)

    def loop() -> list[Tensor]:
        return looped(lambda row: _one_row(signature, row, context), levels, operands)

    def together() -> list[Tensor]:
        if folds:
            return _folded(signature, levels, operands, context)
        inside = context._replace(vectorised=True)
        return vectorised(lambda row: _all_rows(signature, row, inside), levels, operands)

    folds, policy = _can_fold(signature, levels), learned[signature].policy
    if context.looped and not folds:
        return loop()  # The derivative that asked for this says why.
    if policy.observe and learned[signature].may_have_new_effects:
        # The closure has changed. If `torch.vmap` failed halfway, the loop would repeat any effect.
        return loop()
    choice = loops.Choice(
        signature,
        key,
        rows=math.prod(local_sizes(levels, operands)),
        remedy=functools.partial(remedy_for_rows, signature, levels),
        method=Method.FOLDED if folds else Method.VECTORISED,
    )
    reason = policy.loop_always or (None if folds else _reason_to_loop(signature, context))
    return choice.loop(loop, reason) if reason else choice.run(together, loop)


def remedy_for_rows(signature: Signature, levels: tuple[Level, ...]) -> str:
    """What would spare the function a call for each row, if anything would."""
    inputs, policy = signature.inputs, learned[signature].policy
    if policy.loop_always or signature.mixes_rows or (inputs.is_seeded and policy.may_draw):
        return "If the function can take a whole batch, call it on one in place of vmap."
    if any(level.mask[i] for level in levels for i in inputs.parameters):
        return ""  # Each row has weights of its own, so the rows cannot be one batch.
    if inputs.rows_from is not None:
        return "batch_axes only helps if every mapped argument has an axis in it."
    return (
        "If the function takes a batch and treats its rows independently, pass batch_axes=0, and "
        "the mapped axis will join that batch."
    )


class Failures(TorchFunctionMode):
    """Notices an operator's error even if the function catches it.

    Such a function would take its `except` branch for every row, when one row was at fault.

    Like any mode, this also keeps the transformer layers off their inference path. They take that
    when no input requires a gradient, and inside `torch.vmap` none appears to.
    """

    seen: type[Exception] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except Exception as error:
            self.seen = type(error)
            raise


def _all_rows(
    signature: Signature, operands: Sequence[Tensor], context: RunContext
) -> list[Tensor]:
    """The run inside `torch.vmap`. It raises where rows would not get what they get alone."""
    with Failures() as failed:
        results = invoke(signature, operands, context)
    if failed.seen and issubclass(failed.seen, OUT_OF_MEMORY):
        raise failed.seen("The function caught this error.")
    # If that was the first call, it was observed, and the policy has only now been decided.
    if reason := _reason_to_loop(signature, context):
        raise loops.NeedsLoop(reason)
    if failed.seen:
        raise loops.NeedsLoop(f"it catches a {failed.seen.__name__}, which may be only one row's")
    return results


def _reason_to_loop(signature: Signature, context: RunContext) -> str | None:
    policy = learned[signature].policy
    if context.passes:
        return policy.loop_for_derivatives
    return policy.loop_with_parameters if signature.inputs.parameters else None


def _one_row(signature: Signature, operands: Sequence[Tensor], context: RunContext) -> list[Tensor]:
    try:
        return invoke(signature, operands, context)
    except Exception as error:
        if signature.function.options.on_error != "nan" or isinstance(error, ContractError):
            raise
        failures.warn_filled(signature, error)
    # Only this row fails. Its NaN depends on the operands, so that its derivatives are NaN too.
    nan = torch.nan * sum(t.real.sum() for t in operands if t.requires_grad)
    rows = signature.inputs.local_rows(operands)
    blanks = [
        torch.zeros(result.local_shape(rows), dtype=result.dtype, device=context.device)
        for result in signature.results
    ]
    return [(t + nan).to(t.dtype) if is_inexact(t.dtype) else t for t in blanks]


def _can_fold(signature: Signature, levels: tuple[Level, ...]) -> bool:
    """Whether the mapped axes can join the rows that `batch_axes` says are independent."""
    inputs = signature.inputs
    if inputs.rows_from is None or signature.mixes_rows:
        return False
    if inputs.is_seeded and learned[signature].policy.may_draw:
        return False  # Each mapped row must draw what it would draw alone.
    whole = [i for i, operand in enumerate(inputs.arguments) if operand.type.rows_axis is None]
    return not any(level.mask[i] for level in levels for i in whole)


def _folded(
    signature: Signature, levels: tuple[Level, ...], operands: Sequence[Tensor], context: RunContext
) -> list[Tensor]:
    """One plain call, in which the mapped axes have become more rows."""
    sizes, every = local_sizes(levels, operands), list(range(len(levels)))
    merged, rows = list(operands), 0
    for i, operand in enumerate(signature.inputs.operands):
        if (axis := operand.type.rows_axis) is not None:
            tensor = arrange(operands[i], axes_of(levels, i), every, sizes)
            rows = tensor.shape[len(every) + axis]
            tensor = tensor.movedim(every, [axis + k for k in every])
            merged[i] = tensor.flatten(axis, axis + len(every)).contiguous()
    return [t.unflatten(0, (*sizes, rows)) for t in invoke(signature, merged, context)]


def _with_leading_axes(
    signature: Signature, levels: tuple[Level, ...], operands: Sequence[Tensor], context: RunContext
) -> list[Tensor]:
    """JAX's methods for functions that handle leading axes themselves."""
    method = signature.function.options.vmap_method
    sizes, every = local_sizes(levels, operands), list(range(len(levels)))
    if method != "legacy_vectorized":
        added = sizes if method == "broadcast_all" else [1] * len(sizes)
        operands = [arrange(t, axes_of(levels, i), every, added) for i, t in enumerate(operands)]
    return invoke(signature, operands, context, leading=tuple(sizes))
