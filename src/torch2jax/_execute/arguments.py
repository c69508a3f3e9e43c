"""Turns a call's operands into the tensors that the user's function is given."""

from collections.abc import Sequence

from torch import Tensor

from .._compat import torch_api
from .._observe.learned import learned
from .._program.signature import Inputs, Signature


def prepare(
    signature: Signature, operands: Sequence[Tensor], writable: frozenset[int] = frozenset()
) -> list[Tensor]:
    """The arguments: cast, and copied where the function may not use XLA's own memory."""
    inputs, known = signature.inputs, learned[signature]
    tensors = list(operands[: len(inputs.arguments)])
    for i in inputs.casts:
        tensors[i] = tensors[i].to(inputs.arguments[i].torch_dtype)
    for i in known.copied_inputs:
        if i in writable and known.policy.write_in_place:
            # The same memory, but a write does not count as one to it.
            tensors[i] = tensors[i].data
        else:
            tensors[i] = tensors[i].clone()
    if known.policy.parameters_require_grad:
        mark_parameters(inputs, tensors)
    return tensors


def needs_preparing(signature: Signature) -> bool:
    """False if the operands can be passed to the function as they are."""
    inputs, known = signature.inputs, learned[signature]
    marks = inputs.parameters and known.policy.parameters_require_grad
    return bool(inputs.casts or known.copied_inputs or marks)


def mark_parameters(inputs: Inputs, tensors: list[Tensor]) -> None:
    """Makes a module's `params` require a gradient, as they do in torch, for code that asks."""
    for i in inputs.parameters:
        is_mapped = torch_api.unwrapped(tensors[i]) is not tensors[i]
        if not (tensors[i].requires_grad or is_mapped):
            # Unlike `detach`, a view keeps a forward-mode tangent.
            tensors[i] = tensors[i].view_as(tensors[i]).requires_grad_()
