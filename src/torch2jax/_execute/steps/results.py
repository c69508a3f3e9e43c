"""Checks what the user's function returned against the signature that JAX has compiled for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base import trees
from ..._base.dtypes import held_as
from ..._base.options import LEADING_AXIS_METHODS
from ..._compat import torch_api
from ..._program.operand import ROWS
from ..._program.signature import Signature
from ...errors import ContractError

_PAD = (
    "Under jit, vmap and other transformations, a shape must not depend on the data. Pad the "
    "result to a fixed capacity, and return the true count beside it, so that an overflow can be "
    "seen. If your data always gives one shape, pass examples like it."
)


def flatten_result(signature: Signature, result: Any, arguments: Sequence[Tensor]) -> list[Tensor]:
    """The tensors of `result` that XLA has buffers for."""
    function, structure = signature.function, signature.result_structure
    leaves: list[Tensor] = []
    try:
        trees.collect(structure, result, leaves)
    except trees.Mismatch as bad:
        if signature.declared and trees.count(structure) == 1:  # `[shape]` for `shape` will do.
            leaves = trees.flatten(result, (Tensor,))[0]
            if len(leaves) == 1:
                return _with_scalars_in_rows(signature, leaves, arguments)
        raise ContractError(
            f"{function.name}: {function.result_label(bad.path)} is {bad.found}, but "
            f"{_source(signature)} {bad.expected}. The structure of a result must not depend on "
            "the data, and a number that does must be returned as a tensor."
        ) from None
    for position, argument in reversed(signature.forwarded):
        if leaves.pop(position) is not arguments[argument]:
            raise unseen_write(signature, argument)
    return _with_scalars_in_rows(signature, leaves, arguments) if signature.scalars else leaves


def _with_scalars_in_rows(
    signature: Signature, results: list[Tensor], arguments: Sequence[Tensor]
) -> list[Tensor]:
    """Gives each of `signature.scalars` an axis of rows, whose mean or sum is its value."""
    inputs, options = signature.inputs, signature.function.options
    for index in signature.scalars:
        value = results[index]
        if value.ndim and options.vmap_method not in LEADING_AXIS_METHODS:
            check_result(signature, index, value, ())
        rows = inputs.local_rows(arguments, leading_axes=value.ndim)[ROWS]
        spread = value.unsqueeze(-1).expand(*value.shape, rows)
        if options.shard_scalars == "sum":
            spread = spread.where(torch.arange(rows, device=value.device) == 0, 0)
        results[index] = spread
    return results


def check_result(
    signature: Signature,
    index: int,
    tensor: Tensor,
    shape: tuple[int, ...],
    every_result: Sequence[Tensor] | None = None,
) -> None:
    """Raises unless `tensor` has the `shape`, and the dtype of the result at `index`.

    An error about the shape carries copies of `every_result`, as its attribute `results`. An eager
    call can return those, without running the function again.
    """
    dtype = signature.results[index].dtype
    if tensor.shape != shape:
        remedy = "Correct output_shapes." if signature.declared else _PAD
        error: Any = ContractError(
            f"{signature.result_label(index)} has shape {tuple(tensor.shape)}, but "
            f"{_source(signature)} shape {shape}. {remedy}"
        )
        if every_result is not None and all(torch_api.unwrapped(t) is t for t in every_result):
            error.results = [t.detach().to_dense().to("cpu", copy=True) for t in every_result]
        raise error
    if held_as(tensor.dtype, signature.inputs.x64) != dtype:
        remedy = ", or give output_shapes a jax.ShapeDtypeStruct" if signature.declared else ""
        raise ContractError(
            f"{signature.result_label(index)} has dtype {tensor.dtype}, but {_source(signature)} "
            f"dtype {dtype}. Cast the result to one dtype{remedy}."
        )


def unseen_write(signature: Signature, index: int) -> ContractError:
    """The error for a write to the operand at `index`, which lies in XLA's memory."""
    arguments = signature.inputs.arguments
    label = arguments[index].label if index < len(arguments) else "an operand of its derivative"
    return ContractError(
        f"{signature.function.name} changed {label} in place, on a path that its "
        "first run did not take, so it had no private copy and the JAX array may have "
        "changed. Call .clone() on that argument before writing to it."
    )


def _source(signature: Signature) -> str:
    return "output_shapes says" if signature.declared else "tracing found"
