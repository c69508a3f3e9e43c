"""How one task runs on one device, for as long as the function's policy stays the same."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._devices import mixing, routing
from .._devices.placement import CPU, DefaultDevice
from .._observe.learned import learned
from .._program.task import Task
from . import retry
from .autograd.tapes import Queue
from .steps.programs import lacks_derivative, missing_derivative
from .steps.task import bare_function, task_step


class CallPlan:
    """Builds a task's steps once, and owns all that is learnt by running them."""

    def __init__(self, task: Task, queue: Queue) -> None:
        self.task, self.queue = task, queue
        self.policy = policy = learned[task.signature].policy
        self._device = device = queue.device
        # The function kept an input on a path that tracing did not see. Finding that tensor takes
        # handles on the inputs, which only the runner makes.
        self.has_kept_input = False
        self._build_steps()

        # The operands that the steps read on the host. On a GPU, fetching one is a sync.
        seed = task.signature.inputs.seed_index if policy.may_draw else None
        wanted = (seed, len(task.inputs) - 1 if task.replay else None)
        self._host_operands = [i for i in wanted if i is not None and device != CPU]

        # `DefaultDevice` doubles the host's cost of a small operator. So a function that may be
        # repeated runs without that mode, once a first call on the GPU has had no use for it. If a
        # later call does mix devices, torch refuses, and `cure` turns the mode back on. Compiled
        # code skips the first call's test, since it would be compiled both with and without.
        is_cautious = policy.take_turns or not self._may_repeat()
        self._keeps_mode = is_cautious or (device != CPU and policy.place_new_tensors)
        is_tested = device != CPU and not policy.compiled
        self._uses_mode = torch.backends.cuda.is_built() and (self._keeps_mode or is_tested)

    def is_current(self) -> bool:
        """False once the policy has changed, or a closed-over tensor has moved between devices."""
        return self.policy is learned[self.task.signature].policy and (
            self._is_routed == self._needs_routing()
        )

    def run(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """The whole call, with every precaution but the lock.

        Returns a tensor for each of the task's outputs, or None for one that is in its buffer.
        """
        tensors = self.with_host_operands(operands)
        while True:
            uses_mode = self._uses_mode
            try:
                return self._run_under_mode(tensors) if uses_mode else self._steps(tensors)
            except Exception as error:
                # The next attempt starts outside this block, where the error's frames have let go
                # of the tensors that this attempt made.
                if not self.cure(error, uses_mode):
                    raise

    def shortest(self) -> tuple[Callable[..., Any], bool]:
        """`run`, without the outer layers that have nothing to do, for the C++ handler to call.

        The flag says that no layer is left, so that the function is the user's own.
        """
        if self._host_operands or self._uses_mode:
            return self.run, False
        bare = bare_function(self.task, self.queue)
        return (self._steps, False) if bare is None else (bare, True)

    def cure(self, error: BaseException, used_mode: bool = False) -> bool:
        """Removes the cause of `error` if that is possible. Returns whether to run again."""
        if isinstance(error, retry.OUT_OF_MEMORY):
            return retry.make_room(self.task, self._device, error)
        if lacks_derivative(error):
            raise missing_derivative(self.task, error) from None
        may_mix = isinstance(error, RuntimeError | TypeError) and torch.cuda.is_initialized()
        if used_mode or not (may_mix and mixing.is_about_devices(error)):
            return False
        self._uses_mode = self._keeps_mode = True
        self._build_steps()  # The function's weights may have moved, and now need replicas.
        return self._may_repeat()

    def with_host_operands(self, operands: Sequence[Tensor]) -> list[Tensor]:
        tensors = list(operands)
        for i in self._host_operands:
            tensors[i] = tensors[i].cpu()
        return tensors

    def direct_outputs(self) -> dict[object, int]:
        """The operator calls that may write straight to XLA's buffers, each with its output."""
        task, signature, policy = self.task, self.task.signature, self.policy
        # With aliases, an operator could overwrite an argument that is still needed.
        if not task.is_plain or task.aliases or signature.forwarded or self.has_kept_input:
            return {}
        if signature.inputs.parameters and policy.parameters_require_grad:
            return {}
        return {call: task.kept.index(j) for call, j in policy.direct_outputs if j in task.kept}

    def _build_steps(self) -> None:
        self._is_routed = self._needs_routing()
        self._steps = task_step(self.task, self.queue)

    def _needs_routing(self) -> bool:
        return routing.is_needed(self.task.signature.function, self.policy, self._device)

    def _may_repeat(self) -> bool:
        return retry.may_repeat(self.task.signature, bool(self.task.aliases))

    def _run_under_mode(self, operands: Sequence[Tensor]) -> list[Tensor]:
        if not torch.cuda.is_initialized():  # Then every tensor is on the CPU.
            return self._steps(operands)
        with DefaultDevice(self._device) as mode:
            outputs = self._steps(operands)
        self._keeps_mode |= mode.has_helped
        self._uses_mode = self._keeps_mode
        return outputs
