"""Arguments for a trial run of a function that cannot run without data."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from .._base import trees
from .._base.convert import to_tensor
from .._base.dtypes import is_inexact
from .._compat import torch_api
from .._compat.sample_value import sample_value
from .._devices.placement import CPU
from .._program.operand import Operand, Role
from .._program.signature import Inputs
from .examples import Example

Known = Sequence[Tensor | None]  # An entry for each argument. None where it must be made up.

# Styles of made-up values, in the order in which they are tried.
# LARGE is for work that grows as a value shrinks, as with a step size or a periodic cell.
MID_RANGE, IDENTITY, ZEROS, LARGE = STYLES = range(4)
VARIED = 4  # As unlike the others, and each other, as is likely to be safe.


def known_values(
    inputs: Inputs, values: Sequence[Any], examples: dict[Any, Example]
) -> list[Known]:
    """The sets of arguments to try: the call's own values if they exist yet, then the examples'."""
    given = [examples[p].value if p in examples else None for p in trees.paths(inputs.structure)]
    given = list(map(_as_tensor, given, inputs.arguments))
    own = []
    for value, operand in zip(values, inputs.arguments, strict=True):
        # To fetch a module's weights would copy the whole model, so its originals go first.
        wanted = _original(inputs, operand) is None or operand.role is Role.STATE
        own.append(_as_tensor(sample_value(value), operand) if wanted else None)
    sets = [[g if t is None else t for t, g in zip(own, given, strict=True)], given]
    return [s for s, new in zip(sets, (own, given), strict=True) if any(t is not None for t in new)]


def is_complete(inputs: Inputs, known: Known) -> bool:
    return all(known[i] is not None for i in inputs.indices(Role.ARGUMENT))


def any_made_up(inputs: Inputs, known: Known) -> bool:
    pairs = zip(inputs.arguments, known, strict=True)
    return any(value is None and _original(inputs, operand) is None for operand, value in pairs)


def arguments(
    inputs: Inputs, known: Known, style: int, device: torch.device, rows: int | None = None
) -> tuple[list[Tensor], set[int]]:
    """Tensors to run on, and the storages among them that are the original module's own memory.

    With `rows`, only that many rows of the batch.
    """
    tensors, borrowed = [], set()
    for operand, value in zip(inputs.arguments, known, strict=True):
        original = _original(inputs, operand) if value is None else None
        if original is not None and _can_borrow(original, operand, device):
            # DLPack gives it a storage of its own, so that it is not taken for the original.
            tensors.append(torch.from_dlpack(original.detach()))
            borrowed.add(torch_api.storage_id(tensors[-1]))
            continue
        if value is None:
            value = _made_up(operand, style) if original is None else original
        if rows is not None and operand.type.rows_axis is not None:
            value = value.narrow(operand.type.rows_axis, 0, rows)
        tensors.append(value.detach().to(device, operand.torch_dtype, copy=True).contiguous())
    return tensors, borrowed


def _original(inputs: Inputs, operand: Operand) -> Tensor | None:
    """The weight that the module had when it was wrapped, if that is still there."""
    module = inputs.function.module
    tensor = module.originals.get(operand.key) if module and operand.key else None
    if tensor is None or tensor.is_meta or type(tensor) not in (Tensor, torch.nn.Parameter):
        return None
    return tensor if tensor.shape == operand.type.shape and tensor.layout == torch.strided else None


def _can_borrow(tensor: Tensor, operand: Operand, device: torch.device) -> bool:
    alike = tensor.device == device == CPU and tensor.dtype == operand.torch_dtype
    return alike and tensor.is_contiguous() and tensor.is_floating_point() and tensor.itemsize > 1


def _as_tensor(value: Any, operand: Operand) -> Tensor | None:
    """None unless `value` has the operand's shape, and this process can read it."""
    if value is None or tuple(np.shape(value)) != operand.type.shape:
        return None
    if isinstance(value, jax.Array) and (
        value.is_deleted() or not (value.is_fully_addressable or value.is_fully_replicated)
    ):
        return None
    # `jax.grad` passes a Python number on as it is.
    return value if isinstance(value, Tensor) else to_tensor(np.asarray(value))


def _made_up(operand: Operand, style: int) -> Tensor:
    """All of these are mild, since wild values could stall an adaptive solver."""
    shape, inexact = operand.type.shape, is_inexact(operand.torch_dtype)
    if operand.role is not Role.ARGUMENT and style in (LARGE, VARIED):
        style = MID_RANGE
    if style == LARGE:
        return (10 if inexact else 1) * _made_up(operand, IDENTITY)
    if style == VARIED:
        counts = torch.arange(1, math.prod(shape) + 1, device=CPU).reshape(shape)
        return 5 * counts.sin() if inexact else counts % 2
    if style == MID_RANGE and inexact:
        generator = torch.Generator().manual_seed(0)
        values = torch.empty(shape, device=CPU).uniform_(0.25, 0.75, generator=generator)
        # A layer whose weights are all about a half would multiply its input by its width.
        is_layer = operand.role is not Role.ARGUMENT and len(shape) > 1
        return values / max(1, math.prod(shape[1:])) if is_layer else values
    if style == IDENTITY and inexact and len(shape) >= 2:
        return torch.eye(*shape[-2:], device=CPU).expand(shape)
    is_one = style == IDENTITY or (style == MID_RANGE and operand.torch_dtype == torch.bool)
    return torch.full(shape, int(is_one), device=CPU)
