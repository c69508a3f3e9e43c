"""A call, cut down to what the C++ handler can make without the runner.

The runner's Python costs as much as several small operators. So once a call has gone through it,
and has needed none of its precautions, the handler is given a function to call directly. That
holds for one device and stream, until `_core.clear_fast_paths()`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _core
from .._compat import torch_api
from .._devices import routing
from .._devices.placement import Placement
from .._observe.learned import learned
from .._program.policy import Policy
from .._program.signature import Signature
from .._program.task import Task
from . import in_place
from .arguments import needs_preparing, prepare
from .results import flatten_result
from .tasks import Queue, fast_function


class FastPath(NamedTuple):
    function: Callable[..., Any]  # Of the input tensors.
    bare: bool  # It returns what the user's function does, which is one tensor. Otherwise, a list.
    views: _core.Views  # The input tensors, kept from one call to the next.
    watched: tuple[Any, Any]  # The state of the closure for which it was made.


def make(task: Task, owner: str, queue: Queue, placement: Placement) -> FastPath | None:
    """For a task that has been observed, and that needs no lock."""
    signature, device = task.signature, queue.device
    inputs, policy = signature.inputs, learned[signature].policy
    is_routed = routing.is_needed(inputs.function, policy, device)
    if is_routed and (policy.compiled or not task.is_plain):
        return None
    function: Callable[..., Any] | None
    if not task.is_plain:
        function, bare = fast_function(task, owner, queue), False
    elif len(inputs.operands) == len(inputs.arguments) and not policy.direct_outputs:
        function, bare = _plain_call(task)
    else:
        return None
    if function is None:
        return None
    if is_routed:
        function = functools.partial(_routed, signature, policy, device, function)
    if torch.backends.cuda.is_built():  # Otherwise there is only one device.
        function = functools.partial(placement.run, policy, function)
    watch = learned[signature].watch
    # A backward call must use its forward call's graph, whatever has changed since.
    watched = ((), ()) if watch is None or task.replay else (watch.probes, watch.readings)
    return FastPath(function, bare, _core.Views(), watched)


def _routed(
    signature: Signature, policy: Policy, device: torch.device, function: Any, *operands: Tensor
) -> Any:
    with routing.forward(signature.function, policy, device):
        return function(*operands)


def _plain_call(task: Task) -> tuple[Callable[..., Any], bool]:
    signature, kept, aliases = task.signature, task.kept, task.aliases
    call, no_grad = signature.inputs.call, learned[signature].policy.no_grad
    prepares = needs_preparing(signature) or bool(aliases)
    is_one_tensor = (
        signature.result_structure is None and kept and not (prepares or signature.scalars)
    )
    if is_one_tensor and not no_grad:
        return call, True

    def without_grad(*operands: Tensor) -> Any:
        torch_api.set_grad_enabled(False)
        try:
            return call(*operands)
        finally:
            torch_api.set_grad_enabled(True)

    def function(*operands: Tensor) -> list[Tensor]:
        writable = in_place.writable(task, operands) if aliases else frozenset()
        arguments = prepare(signature, operands, writable) if prepares else operands
        torch_api.set_grad_enabled(not no_grad)
        try:
            result = call(*arguments)
        finally:
            torch_api.set_grad_enabled(True)
        outputs = flatten_result(signature, result, arguments)
        outputs = [outputs[j] for j in kept]
        if aliases:
            in_place.settle(task, operands, outputs)
        return outputs

    return (without_grad, True) if is_one_tensor else (function, False)
