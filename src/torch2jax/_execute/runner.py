"""Serves one task's calls from XLA, on whichever thread and device they arrive.

By the time that the C++ handler calls a `Runner`, the thread has the torch settings of a new one,
and on a GPU it is on XLA's stream. The handler also puts all of that back.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._base.dtypes import is_inexact, narrowed
from .._devices import routing, streams
from .._devices.placement import Placement
from .._modes import locks, randomness
from .._modes.direct_outputs import DirectOutputs
from .._observe.learned import learned
from .._program.task import Task
from ..errors import ContractError
from . import borrowed, call_log, failures, fast_path, in_place, interrupts
from .autograd import tapes
from .context import RunContext
from .results import check_result, flatten_result, unseen_write
from .tasks import Queue, run_task


class Runner:
    """The object that the C++ handler finds under a custom call's name."""

    def __init__(self, task: Task, name: str) -> None:
        self.task, self.name = task, name
        self._signature = task.signature
        self._function = task.signature.function
        self._learned = learned[task.signature]
        self._fast_paths: dict[Queue, fast_path.FastPath] = {}  # The C++ registry borrows these.
        self._has_kept_input = False  # On a path where tracing did not see it keep one.
        self._placements: dict[torch.device, Placement] = {}
        self._first_calls = locks.Gathering()
        self._warm: set[Queue] = set()  # Where it has run, and so has finished compiling.

    def run(self, frame: _core.Frame) -> None:
        """Serves a call that has no fast path."""
        if not self.task.replay:  # That has its forward call's graph, whatever has changed since.
            self._learned.closure_changed()
            self._learned.note_device("cpu" if frame.on_cpu else "cuda")
        queue = Queue("cpu" if frame.on_cpu else "cuda", frame.ordinal, frame.stream)
        if call_log.open_logs:
            with call_log.entry(self.task, queue.device, took_lock=self._lock(queue) is not None):
                self._serve(frame, queue)
        else:
            self._serve(frame, queue)
            self._offer_fast_path(queue)

    def _serve(self, frame: _core.Frame, queue: Queue) -> None:
        inputs = frame.inputs()
        frame.handles = [weakref.ref(t.untyped_storage()) for t in inputs]
        operands = list(inputs)
        if not frame.on_cpu:
            self._check_cuda_graphs(frame)
            self._fetch_host_operands(operands)
            routing.gpus_used[self._function].add(queue.device)
        if frame.num_devices > 1 and queue not in self._warm and self._lock(queue) is not None:
            if (gpu := streams.active_scope()) is not None:
                gpu.drain()
            with self._first_calls:
                outputs = self._run_in_turn(frame, operands, queue)
        else:
            outputs = self._run_in_turn(frame, operands, queue)
        self._warm.add(queue)
        self._check_unchanged(inputs)
        if self.task.aliases:
            in_place.settle(self.task, inputs, outputs)
        if not frame.store(outputs):
            self._store(frame, outputs, check=False)

    def resume(self, frame: _core.Frame, unfinished: tuple[tuple[Tensor, ...], Any, bool]) -> None:
        """Finishes a call whose fast path has run, but could not store what it returned."""
        inputs, result, bare = unfinished
        self._check_unchanged(inputs)
        if bare:
            result = flatten_result(self._signature, result, inputs)
        self._store(frame, result, check=self.task.is_plain)

    def settle(self, frame: _core.Frame, error: BaseException | None) -> str | None:
        """Ends a call that raised, or left a buffer on loan. Returns None, or a message for XLA."""
        text = ""
        if interrupts.interrupt_in(error) is not None:
            frame.interrupted = True
        if error is not None:
            if self.task.program.levels and _may_hide(error):
                error.add_note(failures.UNDER_VMAP)
            text = failures.disarm(error)
        if frame.interrupted:
            interrupts.recover()
        if frame.lent() and not self._reclaim(frame):
            error = ContractError(
                f"{self._function.name} kept a tensor that points into XLA's memory, and it could "
                "not be moved. Do not use it. Store x.clone() instead of x."
            )
            text = failures.disarm(error)
        if error is None:
            return None
        if self._function.options.on_error == "nan" and _may_hide(error) and not frame.interrupted:
            failures.warn_filled(self._signature, error)
            for i, result in enumerate(self.task.outputs):
                frame.output(i).fill_(torch.nan if is_inexact(result.dtype) else 0)
            return None
        return failures.report(self._function, error, text, frame)

    def _reclaim(self, frame: _core.Frame) -> bool:
        """Gets back XLA's buffers from the tensors that still point at them."""
        if not self._has_kept_input:
            self._has_kept_input = True
            _core.clear_fast_paths()  # The fast path takes no handles, so it cannot find them.
        if borrowed.reclaim(frame, frame.handles or []):
            return True
        tapes.drop_all(self.name)  # A graph may be the holder, and graphs are expendable.
        return not frame.lent()

    def _check_unchanged(self, inputs: tuple[Tensor, ...]) -> None:
        if (written := _core.first_written(inputs)) >= 0:
            raise unseen_write(self._signature, written)

    def _check_cuda_graphs(self, frame: _core.Frame) -> None:
        """A CUDA graph cannot use a call's generator, and torch keeps its graphs by thread."""
        is_seeded = self._signature.inputs.is_seeded
        if self._learned.policy.uses_cuda_graphs and (is_seeded or frame.num_devices > 1):
            where = "with rng=" if is_seeded else "on several GPUs"
            raise ContractError(
                f"{self._function.name} is compiled to use CUDA graphs, which cannot run {where}. "
                "Give torch.compile mode='default' or mode='max-autotune-no-cudagraphs'."
            )

    def _fetch_host_operands(self, operands: list[Tensor]) -> None:
        """The seed and the ticket are read on the host, which waits for the GPU.

        That comes before any lock, so that other calls need not wait too.
        """
        seed = self._signature.inputs.seed_index
        if seed is not None and self._learned.policy.may_draw:
            operands[seed] = operands[seed].cpu()
        if self.task.replay:
            operands[-1] = operands[-1].cpu()

    def _lock(self, queue: Queue) -> Any:
        """The lock that a call needs, or None."""
        policy, program = self._learned.policy, self.task.program
        # Compiling, and running compiled code uncompiled, both change process-wide state.
        stays_compiled = program.order <= 1 and not program.levels
        compiling = policy.compiled and not (queue in self._warm and stays_compiled)
        return locks.lock_for(self._function, policy.take_turns or compiling)

    def _run_in_turn(self, frame: _core.Frame, operands: list[Tensor], queue: Queue) -> list[Any]:
        def run() -> list[Any]:
            policy = self._learned.policy
            return self._placement(queue).run(policy, self._evaluate, frame, operands, queue)

        lock, gpu = self._lock(queue), streams.active_scope()
        if lock is None:
            return run()
        if gpu is not None:
            gpu.drain()
        with locks.taken(lock, self._function, lambda: self._learned.policy) as has_turn:
            # The call that held the lock may have found that there is no need to take turns.
            if has_turn and self._lock(queue) is not None:
                if gpu is None:
                    return run()
                gpu.after_locking()
                try:
                    return run()
                finally:
                    gpu.before_unlocking()
        return run()

    def _placement(self, queue: Queue) -> Placement:
        device = queue.device
        if device not in self._placements:
            self._placements[device] = Placement(self.task, device)
        return self._placements[device]

    def _evaluate(self, frame: _core.Frame, operands: list[Tensor], queue: Queue) -> list[Any]:
        direct = self._direct_outputs(frame)
        writable = in_place.writable(self.task, operands) if self.task.aliases else frozenset()
        context = RunContext(queue.device, writable=writable)
        try:
            with direct or locks.NO_LOCK:
                outputs = run_task(self.task, operands, context, queue, self.name)
        finally:
            randomness.take_latest()
        if direct is not None:
            direct.settle(outputs)
        return outputs

    def _direct_outputs(self, frame: _core.Frame) -> DirectOutputs | None:
        policy, signature = self._learned.policy, self._signature
        if not (policy.direct_outputs and self.task.is_plain) or self._has_kept_input:
            return None
        if self.task.aliases:  # An operator could overwrite an argument that is still needed.
            return None
        if signature.forwarded or (signature.inputs.parameters and policy.parameters_require_grad):
            return None
        kept = self.task.kept
        producers = {call: kept.index(j) for call, j in policy.direct_outputs if j in kept}
        return DirectOutputs(producers, frame.output)

    def _offer_fast_path(self, queue: Queue) -> None:
        will_observe = self._learned.policy.observe or self._learned.observe_next_call
        if self._has_kept_input or will_observe or self._lock(queue) is not None:
            return
        path = fast_path.make(self.task, self.name, queue, self._placement(queue))
        if path is not None:
            self._fast_paths[queue], before = path, self._fast_paths.get(queue)
            _core.set_fast_path(self.name, self, queue.ordinal, queue.stream, *path)
            del before  # Only now has the registry let go of it.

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
            streams.visit(tensor.device)
            buffer.copy_(tensor, non_blocking=streams.is_read_at_once(tensor, buffer.device))


def _may_hide(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, ContractError)
