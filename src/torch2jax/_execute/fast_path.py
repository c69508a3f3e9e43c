"""A plain call on the CPU, cut down to what the C++ handler can make without the runner.

The runner's Python costs as much as several small operators. So once a call has gone through it,
and has needed none of its precautions, the handler is given a function to call directly.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .. import _core
from .._compat import torch_api
from .._devices import routing
from .._devices.placement import CPU
from .._modes import locks
from .._observe.learned import learned
from .._program.signature import Signature
from .arguments import needs_preparing, prepare
from .results import flatten_result


class FastPath(NamedTuple):
    function: Callable[..., Any]  # Of the input tensors.
    bare: bool  # It is the user's own, and returns one tensor. Otherwise it returns a list.
    views: _core.ViewCache


def applies(signature: Signature) -> bool:
    inputs, policy = signature.inputs, learned[signature].policy
    return (
        not policy.observe
        and len(inputs.operands) == len(inputs.arguments)
        and not policy.direct_outputs
        and not routing.is_needed(inputs.function, policy, CPU)
        and locks.lock_for(inputs.function, policy.take_turns) is None
    )


def make(signature: Signature, kept: tuple[int, ...]) -> FastPath:
    call, no_grad = signature.inputs.call, learned[signature].policy.no_grad
    prepares = needs_preparing(signature)
    if signature.result_structure is None and kept and not (prepares or no_grad):
        return FastPath(call, True, _core.ViewCache())

    def function(*operands: Tensor) -> list[Tensor]:
        arguments = prepare(signature, operands) if prepares else operands
        torch_api.set_grad_enabled(not no_grad)
        try:
            result = call(*arguments)
        finally:
            torch_api.set_grad_enabled(True)
        outputs = flatten_result(signature, result, arguments)
        return [outputs[j] for j in kept]

    return FastPath(function, False, _core.ViewCache())
