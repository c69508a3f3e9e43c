"""The step that runs the user's function. Every program has exactly one, at its centre."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.dtypes import is_inexact
from ..._compat import stack_frames, torch_api
from ..._devices import routing
from ..._modes import higher_order, locks, randomness
from ..._observe.learned import learned
from ..._program.signature import Inputs, Signature
from ...errors import MissingDerivative
from ..checks import late_writes
from ..context import RunContext
from ..observed import REPEAT, run_observed
from ..retry import may_repeat
from .results import check_result, flatten_result

Mode = Callable[[], contextlib.AbstractContextManager]


class CallStep:
    """Prepares the arguments, calls the function under its modes, and checks the results."""

    def __init__(self, signature: Signature, context: RunContext, is_last: bool = False) -> None:
        """`is_last` says that the results go straight to the runner, which checks them itself."""
        self._signature, self._context, self._is_last = signature, context, is_last
        self._inputs = inputs = signature.inputs
        self._known = known = learned[signature]
        self._policy = policy = known.policy
        self._copied, self._count = known.copied_inputs, len(inputs.arguments)
        self._marks = bool(inputs.parameters) and policy.parameters_require_grad
        self._prepares = bool(inputs.casts or self._copied or self._marks)
        self._observes = policy.observe and not context.traced
        # A custom operator may draw where the trial run could not see it. On a GPU, the kernels
        # that come with the generators also give an RNN in eval mode a backward pass.
        may_draw = policy.may_draw or inputs.is_seeded
        if context.passes:
            may_draw = may_draw or policy.may_run_extensions or context.device.type != "cpu"
        self._has_generators = may_draw and not context.traced
        # Even a function with one path may take another under autograd than in its trial run.
        self._may_take_new_path = True
        self._buffers = late_writes.buffers_of[signature]
        self._watches_buffers = bool(context.passes and self._buffers.indices)
        self._is_one_tensor = signature.result_structure is None and not signature.scalars
        self._may_move = torch.backends.cuda.is_built()  # Otherwise there is only one device.
        self._call = under(modes_for(signature, context), context.call or inputs.call)
        has_work = self._prepares or self._observes or self._has_generators
        is_flat = self._is_one_tensor and self._count == len(inputs.operands)
        # The function, if this step would only pass it the operands and put its result in a list.
        self.bare = self._call if is_flat and not has_work else None

    def run(
        self,
        operands: Sequence[Tensor],
        writable: frozenset[int] = frozenset(),
        leading: tuple[int, ...] = (),
    ) -> list[Tensor]:
        """The results, dense and on the context's device.

        XLA lets the function write to the operands in `writable`. `leading` is the shape of the
        axes that a `vmap_method` has put in front of every operand and result.
        """
        if self._known.policy is not self._policy:
            # An observed run has just decided the policy, as the first row of a loop can.
            return CallStep(self._signature, self._context).run(operands, writable, leading)
        arguments = operands[: self._count]
        if self._prepares:
            arguments = self._prepared(list(arguments), writable)
        seed = None if self._inputs.seed_index is None else operands[self._inputs.seed_index]
        if self._observes:
            result = run_observed(self._signature, list(arguments), seed, self._context)
            if result is REPEAT:
                return self.run(operands, writable, leading)
        elif self._has_generators:
            checks_path = self._may_take_new_path and self._is_worth_stopping(writable)
            caller = stack_frames.current_frame_id() if checks_path else None
            draws = randomness.CallGenerators(
                self._inputs, self._policy, seed, self._context.passes > 0, caller
            )
            with draws.active(self._context.device):
                result = self._call(*arguments)
            self._may_take_new_path = not self._policy.has_one_path
        else:
            result = self._call(*arguments)
        if self._watches_buffers:
            self._buffers.after_forward(arguments)

        if self._is_one_tensor and type(result) is Tensor:
            results = [result]
        else:
            results = flatten_result(self._signature, result, arguments)
        return results if self._is_last else self._checked(results, operands, leading)

    def _is_worth_stopping(self, writable: frozenset[int]) -> bool:
        """Without a backward pass a checkpoint repeats no draw, so it is no reason to fail."""
        has_backward = bool(self._context.passes) or self._policy.parameters_require_grad
        return has_backward or may_repeat(self._signature, bool(writable))

    def _prepared(self, tensors: list[Tensor], writable: frozenset[int]) -> list[Tensor]:
        """The arguments: cast, and copied where the function may not use XLA's own memory."""
        for i in self._inputs.casts:
            tensors[i] = tensors[i].to(self._inputs.arguments[i].torch_dtype)
        for i in self._copied:
            if i in writable and self._policy.write_in_place:
                # `.data` has the same memory, but a write to it does not count as a stray one.
                tensors[i] = tensors[i].data
            else:
                tensors[i] = tensors[i].clone()
        if self._marks:
            mark_parameters(self._inputs, tensors)
        return tensors

    def _checked(
        self, results: list[Tensor], operands: Sequence[Tensor], leading: tuple[int, ...]
    ) -> list[Tensor]:
        rows = self._inputs.rows_from and self._inputs.local_rows(operands, len(leading))
        context, device = self._context, self._context.device
        for i, wanted in enumerate(self._signature.results):
            tensor = results[i]
            shape = leading + (wanted.local_shape(rows) if rows else wanted.shape)
            if tensor.shape != shape or tensor.dtype is not wanted.dtype:
                check_result(self._signature, i, tensor, shape, None if context.traced else results)
                # Integers stay wide here. The runner narrows them, and checks that they fit.
                tensor = tensor.to(wanted.dtype) if is_inexact(wanted.dtype) else tensor
            if tensor.layout is not torch.strided:
                tensor = tensor.to_dense()
            results[i] = tensor.to(device) if self._may_move and tensor.device != device else tensor
        return results


def mark_parameters(inputs: Inputs, tensors: list[Tensor]) -> None:
    """Makes a module's `params` require a gradient, as they do in torch, for code that asks."""
    for i in inputs.parameters:
        is_mapped = torch_api.unwrapped(tensors[i]) is not tensors[i]
        if not (tensors[i].requires_grad or is_mapped):
            # Unlike `detach`, a view keeps a forward-mode tangent.
            tensors[i] = tensors[i].view_as(tensors[i]).requires_grad_()


def modes_for(signature: Signature, context: RunContext, is_backward: bool = False) -> list[Mode]:
    """What the function must run under, innermost first.

    A hand-written backward, or a checkpoint's recomputation, runs the user's code too, and must
    find the kernels and the devices that the forward pass had.
    """
    function, policy, modes = signature.function, learned[signature].policy, list[Mode]()
    is_higher_order = context.passes > 1
    if is_routed := not context.traced and routing.is_needed(function, policy, context.device):
        router = routing.backward if is_backward else routing.forward
        modes.append(functools.partial(router, function, policy, context.device))
    if policy.no_grad and not context.passes:
        modes.append(functools.partial(torch.set_grad_enabled, False))
    if is_higher_order:
        modes.append(higher_order.active)
    elif policy.has_attention and context.vectorised and context.device.type == "cpu":
        modes.append(functools.partial(higher_order.active, only_attention=True))
    # torch cannot run compiled code for a second backward pass, under torch.vmap, or under a mode.
    if policy.compiled and (is_higher_order or context.vectorised or is_routed or context.traced):
        if policy.needs_key and is_higher_order and not context.traced:
            raise MissingDerivative(
                "torch.compile gives only a first reverse-mode derivative, and uncompiled code "
                "would draw other random numbers. Leave this function uncompiled."
            )
        modes.append(locks.uncompiled)
    return modes


def under(modes: Sequence[Mode], function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, made to run under the `modes`."""
    if not modes:
        return function

    def call(*arguments: Any) -> Any:
        with modes[0]():
            return function(*arguments)

    return under(modes[1:], call)
