"""Serves one task's calls from XLA, on whichever thread and device they arrive.

Before the C++ handler calls a `Runner`, it gives the thread the torch settings of a new thread, and
on a GPU it orders torch's stream after XLA's. The handler also puts all of that back.
"""

import contextlib
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._base.dtypes import is_inexact, narrowed
from .._devices import routing, streams
from .._modes import locks
from .._modes.direct_outputs import DirectOutputs, beside_buffers
from .._modes.randomness import NeedsGlobalGenerator
from .._observe.learned import learned
from .._program.task import Task
from ..errors import ContractError
from . import borrowed, failures, interrupts, log, retry
from .autograd import tapes
from .autograd.tapes import Queue
from .gpu.graphs import graphs_for
from .plan import CallPlan
from .steps.results import check_result, flatten_result, unseen_write


class Runner:
    """The object that the C++ handler finds under a custom call's name."""

    def __init__(self, task: Task, name: str) -> None:
        self.task, self.name = task, name
        self._function = task.signature.function
        self._learned = learned[task.signature]
        self._plans: dict[Queue, CallPlan] = {}
        # For each device's ordinal and stream, what the handler may call in place of `run`.
        self.fast_paths: dict[tuple[int, int], tuple[Any, ...]] = {}
        self._first_calls = locks.LeaveTogether()
        self._warm: set[Queue] = set()  # Where a call has ended, so that compiling is over.

    def run(self, frame: _core.Frame) -> None:
        """Serves a call that has no fast path, and then offers the handler one."""
        queue, inputs = _queue_of(frame), frame.inputs()
        frame.handles = [weakref.ref(t.untyped_storage()) for t in inputs]
        # A backward call uses its forward call's graph, whatever has changed since.
        if not self.task.replay:
            self._learned.closure_changed()
            self._learned.note_device(queue.platform)
        if not frame.on_cpu:
            self._check_compiled_graphs(frame)
            routing.gpus_used[self._function].add(queue.device)
        lock, is_observed = self._lock(queue), self._learned.policy.observe
        with log.entry(self.task, queue.device, lock is not None, is_observed):
            self.store(frame, inputs, self._run_in_turn(frame, queue, inputs, lock))
        self._warm.add(queue)
        self._offer_fast_path(queue)

    def settle(self, frame: _core.Frame, error: BaseException | None) -> str | None:
        """Ends a call that raised, or left a buffer on loan. Returns None, or a message for XLA."""
        text = ""
        if interrupts.interrupt_in(error, sys.exception()):
            frame.interrupted = True
        if error is not None:
            if self.task.program.levels and _may_hide(error):
                error.add_note(failures.UNDER_VMAP)
            text = failures.disarm(error)
        if frame.interrupted:
            interrupts.recover()
        if frame.on_loan() and not self._reclaim(frame):
            error = ContractError(
                f"{self._function.name} kept a tensor that points into XLA's memory, and it could "
                "not be moved. Do not use it. Store x.clone() instead of x."
            )
            text = failures.disarm(error)
        if error is None:
            return None
        if self._function.options.on_error == "nan" and _may_hide(error) and not frame.interrupted:
            failures.warn_filled(self.task.signature, error)
            for i, result in enumerate(self.task.outputs):
                frame.output(i).fill_(torch.nan if is_inexact(result.dtype) else 0)
            return None
        return failures.report(self._function, error, text, frame)

    def _plan(self, queue: Queue) -> CallPlan:
        plan = self._plans.get(queue)
        if plan is None or not plan.is_current():
            plan = self._plans[queue] = CallPlan(self.task, queue)
        return plan

    def _run_plan(self, frame: _core.Frame, queue: Queue, operands: Sequence[Tensor]) -> list[Any]:
        plan = self._plan(queue)
        if (graphs := graphs_for(plan)) is not None:
            return graphs.serve(frame, plan, operands)
        if not (producers := plan.direct_outputs()):
            return plan.run(operands)
        with DirectOutputs(producers, frame.output) as direct:
            outputs = plan.run(operands)
        return beside_buffers(outputs, direct.buffers)

    def _lock(self, queue: Queue) -> Any:
        """The lock that a call needs, or None."""
        policy, program = self._learned.policy, self.task.program
        # Compiling, and running compiled code uncompiled, both change process-wide state.
        stays_compiled = program.order <= 1 and not program.levels
        compiling = policy.compiled and not (queue in self._warm and stays_compiled)
        return locks.lock_for(self._function, policy.take_turns or compiling)

    def _run_in_turn(self, frame: _core.Frame, queue: Queue, inputs: tuple, lock: Any) -> list[Any]:
        if lock is None:
            return self._run_plan(frame, queue, inputs)
        # Whatever waits for the GPU comes before the lock, so that other calls need not wait too.
        operands, gpu = self._plan(queue).with_host_operands(inputs), streams.active_scope()
        if gpu is not None:
            gpu.drain()
        is_first = frame.num_devices > 1 and queue not in self._warm
        with self._first_calls if is_first else contextlib.nullcontext():
            with locks.taken(lock, self._function, lambda: self._learned.policy) as has_turn:
                # The call that held the lock may have found that there is no need to take turns.
                if has_turn and self._lock(queue) is not None:
                    try:
                        return self._run_plan(frame, queue, operands)
                    finally:
                        if gpu is not None:
                            gpu.before_unlocking()
            return self._run_plan(frame, queue, operands)

    def _offer_fast_path(self, queue: Queue) -> None:
        """Has the handler call the plan directly, or replay graphs, until the closure changes."""
        known, plan, epoch = self._learned, self._plans[queue], _core.fast_path_epoch()
        if log.open_logs or plan.policy.observe or known.observe_next_call or not plan.is_current():
            return
        function: Any = graphs_for(plan)
        if function is not None and not function.is_refused:
            # A replay runs no Python, so only a lock that the user asked for applies to it.
            needs_runner, is_bare, watch = bool(self._function.options.lock), False, known.watch
        else:
            needs_frame = plan.has_kept_input or plan.direct_outputs()
            needs_runner = bool(needs_frame) or self._lock(queue) is not None
            (function, is_bare), watch = plan.shortest(), None if self.task.replay else known.watch
        if not needs_runner:
            watched = ((), ()) if watch is None else (watch.probes, watch.readings)
            path = function, is_bare, _core.Views(), *watched, epoch
            self.fast_paths[queue.ordinal, queue.stream] = path

    def cure(self, frame: _core.Frame, function: Any, error: BaseException) -> bool:
        """Returns whether to serve a failed call again. `function` is its fast path's, or None."""
        if isinstance(error, NeedsGlobalGenerator):  # That takes another plan, and the lock.
            self._learned.use_global_generator(frame.on_cpu)
            return retry.may_repeat(self.task.signature, bool(self.task.aliases))
        plan = self._plans.get(_queue_of(frame))
        # `plan.run`, which the runner calls too, has tried its own cures.
        return plan is not None and function not in (None, plan.run) and plan.cure(error)

    def store_result(self, frame: _core.Frame, inputs: tuple[Tensor, ...], result: Any) -> None:
        """Like `store`, for what the user's function itself has returned."""
        self.store(frame, inputs, flatten_result(self.task.signature, result, inputs))

    def store(self, frame: _core.Frame, inputs: tuple[Tensor, ...], outputs: list[Any]) -> None:
        """Copies the outputs to XLA's buffers, dropping each tensor as soon as it is done."""
        signature, kept = self.task.signature, self.task.kept
        if (written := _core.first_written(inputs)) >= 0:
            raise unseen_write(signature, written)
        if frame.store(outputs):
            return
        # What is left differs from its buffer in shape, dtype, layout or device.
        for i, tensor in enumerate(outputs):
            if tensor is None:
                continue
            outputs[i], buffer = None, frame.output(i)
            if self.task.is_plain or tensor.shape != buffer.shape:
                check_result(signature, kept[i], tensor, tuple(buffer.shape))
            tensor = tensor.detach()
            if tensor.layout != torch.strided:
                tensor = tensor.to_dense()
            if tensor.dtype != buffer.dtype and frame.on_cpu:  # A GPU would need a sync to check.
                tensor = narrowed(tensor, buffer.dtype, signature.result_label(kept[i]))
            streams.visit(tensor.device)
            buffer.copy_(tensor, non_blocking=streams.is_read_at_once(tensor, buffer.device))

    def _reclaim(self, frame: _core.Frame) -> bool:
        """Gets back XLA's buffers from the tensors that still point at them."""
        plan = self._plans.get(_queue_of(frame))
        if plan is not None and not plan.has_kept_input:
            plan.has_kept_input = True
            _core.clear_fast_paths()
        if borrowed.reclaim(frame, frame.handles or []):
            return True
        # A graph may be the holder, and graphs are expendable.
        tapes.drop_if(lambda tape: tape.task is self.task)
        return not frame.on_loan()

    def _check_compiled_graphs(self, frame: _core.Frame) -> None:
        """torch.compile's CUDA graphs cannot use a call's generator, and belong to one thread."""
        is_seeded = self.task.signature.inputs.is_seeded
        if self._learned.policy.uses_cuda_graphs and (is_seeded or frame.num_devices > 1):
            where = "with rng=" if is_seeded else "on several GPUs"
            raise ContractError(
                f"{self._function.name} is compiled to use CUDA graphs, which cannot run {where}. "
                "Give torch.compile mode='default' or mode='max-autotune-no-cudagraphs'."
            )


def _queue_of(frame: _core.Frame) -> Queue:
    return Queue("cpu" if frame.on_cpu else "cuda", frame.ordinal, frame.stream)


def _may_hide(error: BaseException) -> bool:
    """Whether `on_error="nan"` applies to the error."""
    return isinstance(error, Exception) and not isinstance(error, ContractError)
