"""Runs the user's function once, under the modes that its policy asks for."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.dtypes import is_inexact
from .._devices import routing
from .._modes import higher_order, locks, randomness
from .._observe.learned import learned
from .._program.policy import Policy
from .._program.signature import Signature
from ..errors import MissingDerivative
from .arguments import prepare
from .context import RunContext
from .late_writes import buffers
from .observed import REPEAT, run_observed
from .results import check_result, flatten_result


def invoke(
    signature: Signature,
    operands: Sequence[Tensor],
    context: RunContext,
    leading: tuple[int, ...] = (),
) -> list[Tensor]:
    """The results, dense and on the context's device. `leading` is the shape of extra axes."""
    inputs, policy = signature.inputs, learned[signature].policy
    seed = None if inputs.seed_index is None else operands[inputs.seed_index]
    arguments = prepare(signature, operands, context.writable)
    if policy.observe and not context.traced:
        result = run_observed(signature, arguments, seed, context)
        if result is REPEAT:
            return invoke(signature, operands, context, leading)
    else:
        with contextlib.ExitStack() as modes:
            if not context.traced and (seed is not None or context.passes or policy.may_draw):
                generators = randomness.CallGenerators(inputs, policy, seed, context.passes > 0)
                modes.enter_context(generators.active(context.device))
            result = _run_informed(signature, policy, arguments, context, modes)

    if context.passes:
        buffers[signature].after_forward(arguments)
    results = flatten_result(signature, result, arguments)
    rows = inputs.local_rows(operands, len(leading))
    for i, (tensor, wanted) in enumerate(zip(results, signature.results, strict=True)):
        shape = wanted.local_shape(rows) if rows else wanted.shape
        check_result(signature, i, tensor, leading + shape)
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        # Integers stay wide here. The runner narrows them, where their values can be checked.
        dtype = wanted.dtype if is_inexact(wanted.dtype) else tensor.dtype
        results[i] = tensor.to(context.device, dtype)
    return results


def _run_informed(
    signature: Signature,
    policy: Policy,
    arguments: list[Tensor],
    context: RunContext,
    modes: contextlib.ExitStack,
) -> Any:
    higher_order_pass = context.passes > 1
    routed = _is_routed(signature, policy, context)
    # torch cannot run compiled code for a second backward pass, under torch.vmap, or under a mode.
    if policy.compiled and (higher_order_pass or context.vectorised or routed or context.traced):
        if policy.needs_key and higher_order_pass and not context.traced:
            raise MissingDerivative(
                "torch.compile gives only a first reverse-mode derivative, and uncompiled code "
                "would draw other random numbers. Leave this function uncompiled."
            )
        modes.enter_context(locks.uncompiled())
    if higher_order_pass:
        modes.enter_context(higher_order.active())
    elif policy.has_attention and context.vectorised and context.device.type == "cpu":
        modes.enter_context(higher_order.active(only_attention=True))
    if policy.no_grad and not context.passes:
        modes.enter_context(torch.no_grad())
    if not routed:
        return (context.call or signature.inputs.call)(*arguments)
    with routing.forward(signature.function, policy, context.device):
        return signature.inputs.call(*arguments)


def _is_routed(signature: Signature, policy: Policy, context: RunContext) -> bool:
    return not context.traced and routing.is_needed(signature.function, policy, context.device)


@contextlib.contextmanager
def like_forward(signature: Signature, context: RunContext, higher: bool) -> Iterator[None]:
    """The modes for a backward pass.

    A hand-written backward, or a checkpoint's recomputation, runs the user's code, and must find
    the kernels and the devices that the forward pass had. `higher` says that the forward pass was
    made for more than one backward pass.
    """
    policy = learned[signature].policy
    with contextlib.ExitStack() as modes:
        if higher:
            modes.enter_context(higher_order.active())
        if higher and policy.compiled:
            modes.enter_context(locks.uncompiled())
        if _is_routed(signature, policy, context):
            modes.enter_context(routing.backward(signature.function, policy, context.device))
        yield
    buffers[signature].after_backward()
