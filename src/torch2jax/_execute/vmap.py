"""Runs a function over the axes that `jax.vmap` added, inside one call from XLA."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._base.dtypes import is_inexact
from .._base.options import LEADING_AXIS_METHODS, LOOP_METHODS
from .._observe.learned import learned
from .._program.program import Level, axes_of
from .._program.signature import Signature
from ..errors import ContractError
from . import failures
from .context import RunContext
from .invoke import invoke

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
    def flat(*tensors: Tensor) -> Any:
        return tuple(function(tensors))

    for level in reversed(levels):
        flat = torch.vmap(flat, in_dims=tuple(0 if m else None for m in level.mask))
    return list(flat(*operands))


def looped(function: Mapped, levels: Sequence[Level], operands: Sequence[Tensor]) -> list:
    if not levels:
        return list(function(operands))
    mask = levels[0].mask
    size = operands[mask.index(True)].shape[0]
    columns = [t.unbind(0) if m else [t] * size for t, m in zip(operands, mask, strict=True)]
    rows = [looped(function, levels[1:], row) for row in zip(*columns, strict=True)]
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def vectorised_else_looped(
    signature: Signature, key: Any, fast: Callable[[], list], slow: Callable[[], list]
) -> list:
    """Tries `fast`, and remembers under `key` if only `slow` works."""
    known = learned[signature]
    if key in known.must_loop or signature.function.options.vmap_method in LOOP_METHODS:
        return slow()
    try:
        return fast()
    except Exception:  # torch.vmap has many ways to refuse. A real fault recurs in the loop.
        pass
    failed_before = known.failed_calls
    results = slow()
    if known.failed_calls == failed_before:  # Otherwise one row's data was to blame.
        known.must_loop.add(key)
    return results


def run_batched(
    signature: Signature, levels: tuple[Level, ...], operands: Sequence[Tensor], context: RunContext
) -> list[Tensor]:
    """The user's function, mapped over `levels`."""
    if signature.function.options.vmap_method in LEADING_AXIS_METHODS:
        return _with_leading_axes(signature, levels, operands, context)

    def loop() -> list[Tensor]:
        return looped(lambda row: _one_row(signature, row, context), levels, operands)

    def together() -> list[Tensor]:
        if _can_fold(signature, levels):
            return _folded(signature, levels, operands, context)
        if context.looped:
            return loop()
        inside = context._replace(vectorised=True)
        return vectorised(lambda row: _all_rows(signature, row, inside), levels, operands)

    if learned[signature].policy.loop_always:
        return loop()
    return vectorised_else_looped(signature, levels, together, loop)


class _Failures(TorchFunctionMode):
    """Notices an operator's error even if the function catches it.

    Such a function would take its `except` branch for every row, when one row was at fault.

    Like any mode, this also keeps the transformer layers off their inference path. They take that
    when no input requires a gradient, and inside `torch.vmap` none appears to.
    """

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except Exception:
            self.seen = True
            raise


def _all_rows(
    signature: Signature, operands: Sequence[Tensor], context: RunContext
) -> list[Tensor]:
    """The run inside `torch.vmap`. It raises where rows would not get what they get alone."""
    if not _reason_to_loop(signature, context):
        with _Failures() as failed:
            results = invoke(signature, operands, context)
        # If that was the first call, it was observed, and the policy has only now been decided.
        if not (failed.seen or _reason_to_loop(signature, context)):
            return results
    raise NotImplementedError("These rows need a call each.")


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
    if inputs.rows_from is None or signature.state_count:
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
