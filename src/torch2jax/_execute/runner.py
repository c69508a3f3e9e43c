"""Serves one task's calls from XLA, on whichever thread and device they arrive."""

import contextlib
import weakref
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._base.dtypes import is_inexact, narrowed
from .._compat import jax_api, torch_api
from .._devices import routing, streams
from .._devices.placement import CPU, DefaultDevice
from .._modes import locks, randomness
from .._modes.direct_outputs import DirectOutputs
from .._observe.learned import learned
from .._program.task import Task
from ..errors import ContractError
from . import borrowed, failures, fast_path
from .autograd import tapes
from .context import RunContext
from .results import check_result, flatten_result, unseen_write
from .tasks import Queue, run_task


class Runner:
    """The Python callable that the C++ handler finds under a custom call's name."""

    def __init__(self, task: Task, name: str) -> None:
        self.task, self.name = task, name
        self._signature = task.signature
        self._function = task.signature.function
        self._learned = learned[task.signature]
        self._fast_path: fast_path.FastPath | None = None
        self._has_kept_input = False  # On a path where tracing did not see it keep one.
        self._warm: set[Queue] = set()  # Where it has run, and so has finished compiling.

    def __call__(self, frame: _core.Frame, outcome: list[Any] | None = None) -> str | None:
        """Returns None, or the text of an error. `outcome` is what the fast path left undone."""
        if outcome is not None or (frame.on_cpu and torch_api.thread_is_pristine()):
            return self._serve(frame, CPU, outcome)
        # XLA runs small programs on the caller's thread, whose torch settings must not leak in.
        with torch_api.pristine_thread():
            if frame.on_cpu:
                return self._serve(frame, CPU)
            with streams.on_xla_stream(frame.ordinal, frame.stream):
                return self._serve(frame, torch.device("cuda", frame.ordinal))

    def _serve(self, frame: _core.Frame, device: torch.device, outcome: Any = None) -> str | None:
        handles: borrowed.Handles = []
        failure = None
        # XLA is waiting for this call, so a JAX computation inside it could deadlock.
        before = jax_api.set_no_execution(True)
        try:
            if outcome is None:
                self._run(frame, device, handles)
            else:
                self._resume(frame, outcome)
        except BaseException as error:
            failure, text = error, failures.disarm(error)
        finally:
            jax_api.restore_no_execution(before)
        if frame.lent() and not self._reclaim(frame, handles):
            failure = ContractError(
                f"{self._function.name} kept a tensor that points into XLA's memory, and it could "
                "not be moved. Do not use it. Store x.clone() instead of x."
            )
            text = failures.disarm(failure)
        if failure is None:
            return None
        if self._function.options.on_error == "nan" and _may_hide(failure):
            failures.warn_filled(self._signature, failure)
            for i, result in enumerate(self.task.outputs):
                frame.output(i).fill_(torch.nan if is_inexact(result.dtype) else 0)
            return None
        return failures.report(self._function, failure, text, frame)

    def _reclaim(self, frame: _core.Frame, handles: borrowed.Handles) -> bool:
        """Gets back XLA's buffers from the tensors that still point at them."""
        if not self._has_kept_input:
            self._has_kept_input = True
            _core.clear_shortcuts()  # The fast path takes no handles, so it cannot find them.
        if borrowed.reclaim(frame, handles):
            return True
        tapes.drop_all(self.name)  # A graph may be the holder, and graphs are expendable.
        return not frame.lent()

    def _resume(self, frame: _core.Frame, outcome: list[Any]) -> None:
        """Finishes a call that took the fast path. `outcome` is emptied, since it holds loans."""
        if len(outcome) == 1:
            raise outcome.pop()
        if outcome:
            result, inputs = outcome.pop(), outcome.pop()
            self._check_unchanged(inputs)
            if self._fast_path and self._fast_path.bare:
                result = flatten_result(self._signature, result, inputs)
            self._store(frame, result, check=True)

    def _check_unchanged(self, inputs: tuple[Tensor, ...]) -> None:
        if (written := _core.first_written(inputs)) >= 0:
            raise unseen_write(self._signature, written)

    def _run(self, frame: _core.Frame, device: torch.device, handles: borrowed.Handles) -> None:
        inputs = frame.inputs()
        handles.extend(weakref.ref(t.untyped_storage()) for t in inputs)
        operands = list(inputs)
        if device is not CPU:
            self._fetch_host_operands(operands)
        queue = Queue(device.type, frame.ordinal, frame.stream)
        with contextlib.ExitStack() as stack:
            locked = self._lock(stack, queue)
            if device is not CPU:
                self._enter_gpu_modes(stack, device, locked)
            direct = self._direct_outputs(frame)
            if direct is not None:
                stack.enter_context(direct)
            stack.callback(randomness.take_latest)
            outputs: list[Any] = run_task(self.task, operands, RunContext(device), queue, self.name)
        self._warm.add(queue)
        self._check_unchanged(inputs)
        if direct is not None:
            direct.settle(outputs)
        if not frame.store(outputs):
            self._store(frame, outputs, check=False)
        if self.task.is_plain and device is CPU:
            self._offer_fast_path()

    def _fetch_host_operands(self, operands: list[Tensor]) -> None:
        """The seed and the ticket are read on the host, which waits for the GPU.

        That comes before any lock. The GPU may be in a collective that waits for another GPU's
        call, and that call could be waiting for the lock.
        """
        seed = self._signature.inputs.seed_index
        if seed is not None and self._learned.policy.may_draw:
            operands[seed] = operands[seed].cpu()
        if self.task.replay:
            operands[-1] = operands[-1].cpu()

    def _enter_gpu_modes(
        self, stack: contextlib.ExitStack, device: torch.device, locked: bool
    ) -> None:
        routing.gpus_used[self._function].add(device)
        if locked:
            stack.enter_context(streams.fence(device))
        # Only the forward pass was observed, so a hand-written backward may make tensors too.
        if self._learned.policy.place_new_tensors or self.task.program.order:
            stack.enter_context(DefaultDevice(device))

    def _lock(self, stack: contextlib.ExitStack, queue: Queue) -> bool:
        """Takes whichever lock this call needs. Returns whether there was one."""
        if self._learned.policy.observe:
            # Calls wait here while the first one finds out whether they need to take turns.
            with contextlib.ExitStack() as first:
                first.enter_context(locks.lock_for(self._function, True) or locks.NO_LOCK)
                if self._learned.policy.observe:
                    stack.enter_context(first.pop_all())
                    return True
        policy, program = self._learned.policy, self.task.program
        # Compiling, and running compiled code uncompiled, both change process-wide state.
        stays_compiled = program.order <= 1 and not program.levels
        compiling = policy.compiled and not (queue in self._warm and stays_compiled)
        lock = locks.lock_for(self._function, policy.take_turns or compiling)
        if lock is not None:
            stack.enter_context(lock)
        return lock is not None

    def _direct_outputs(self, frame: _core.Frame) -> DirectOutputs | None:
        policy, signature = self._learned.policy, self._signature
        if not (self.task.is_plain and policy.direct_outputs) or self._has_kept_input:
            return None
        if signature.forwarded or (signature.inputs.parameters and policy.parameters_require_grad):
            return None
        kept = self.task.kept
        producers = {call: kept.index(j) for call, j in policy.direct_outputs if j in kept}
        return DirectOutputs(producers, frame.output)

    def _offer_fast_path(self) -> None:
        if not self._has_kept_input and fast_path.applies(self._signature):
            made = fast_path.make(self._signature, self.task.kept)
            # The C++ registry only borrows it, and another thread may be using the first one.
            if self._fast_path is None:
                self._fast_path = made
            _core.set_shortcut(self.name, self, *self._fast_path)

    def _store(self, frame: _core.Frame, outputs: list[Any], check: bool) -> None:
        """Copies what `frame.store` could not, dropping each tensor as soon as it is done."""
        signature, kept = self._signature, self.task.kept
        for i, tensor in enumerate(outputs):
            if tensor is None:
                continue
            outputs[i], buffer = None, frame.output(i)
            if check or tensor.shape != buffer.shape:
                check_result(signature, kept[i], tensor, tuple(buffer.shape))
            tensor = tensor.detach()
            if tensor.layout != torch.strided:
                tensor = tensor.to_dense()
            if tensor.dtype != buffer.dtype and frame.on_cpu:  # A GPU would need a sync to check.
                tensor = narrowed(tensor, buffer.dtype, signature.result_label(kept[i]))
            buffer.copy_(tensor)


def _may_hide(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, ContractError)
