"""The outermost steps of a task: they choose its outputs, and keep or claim an autograd graph."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._compat import torch_api
from ..._modes import gpu_generators
from ..._observe.learned import learned
from ..._program.operand import ROWS, factor_sizes
from ..._program.program import Derivative
from ..._program.task import Task
from ...errors import ContractError
from .. import retry
from ..autograd import tapes
from ..autograd.graph import Graph, Outline
from ..autograd.tapes import Queue
from ..context import Run, RunContext
from ..log import Recomputation
from .call import CallStep
from .programs import DerivativeStep, step_for
from .recording import Recorder


def task_step(task: Task, context: RunContext, queue: Queue, owner: str) -> Run:
    """The function from the task's operands to its outputs."""
    program, signature, policy = task.program, task.signature, learned[task.signature].policy
    if task.record:
        return RecordStep(task, context, queue, owner).run
    keeps_all = task.kept == tuple(range(len(program.outputs)))
    run: Run
    if isinstance(program, Derivative):
        run = ClaimStep(task, program, context, queue).run
    elif task.aliases:
        return functools.partial(_update_in_place, task, CallStep(signature, context))
    elif task.is_plain and keeps_all and policy.has_one_path and not policy.take_turns:
        run = CallStep(signature, context, is_last=True).run
    else:
        run = step_for(program, context)
    return run if keeps_all else functools.partial(_select, task.kept, run)


def _select(kept: tuple[int, ...], run: Run, operands: Sequence[Tensor]) -> list[Tensor]:
    outputs = run(operands)
    return [outputs[j] for j in kept]


def _update_in_place(task: Task, call: CallStep, operands: Sequence[Tensor]) -> list[Any]:
    """Lets the function update an argument in XLA's own memory, if it also returns that argument.

    For such a pair, the custom call tells XLA that the result shares the operand's buffer. XLA then
    copies the operand first only if something else needs the old value. So a cache in a decoding
    loop is never copied, and a JAX array that is still in use never changes.
    """
    # One array may be passed twice, and the other argument must then keep its value.
    addresses = [t.data_ptr() for t in operands]
    writable = frozenset(i for i, _ in task.aliases if addresses.count(addresses[i]) == 1)
    results = call.run(operands, writable)
    outputs: list[Any] = [results[j] for j in task.kept]
    for i, k in task.aliases:
        if torch_api.is_same_view(outputs[k], operands[i]):
            outputs[k] = None  # The result is in its buffer already.
    if any(outputs[k] is not None for _, k in task.aliases):
        # Storing that result overwrites an operand, of which other results may be views.
        shared = {torch_api.storage_id(operands[i]) for i, _ in task.aliases}
        for k, tensor in enumerate(outputs):
            if tensor is not None and torch_api.storage_id(tensor) in shared:
                outputs[k] = tensor.clone()
    return outputs


class RecordStep:
    """Runs a program under autograd, shelves its graph, and returns a ticket for the graph."""

    def __init__(self, task: Task, context: RunContext, queue: Queue, owner: str) -> None:
        program, deeper = task.program, context.with_passes(1)
        self._task, self._context, self._queue, self._owner = task, context, queue, owner
        self._known = learned[task.signature]
        self._recorder = Recorder(program, step_for(program, deeper), task.record, deeper)
        self._is_shardable = any(program.ticket.factors)
        # For each shape of a ticket, and so of a shard, what the next graph is expected to be like.
        self._expected: dict[tuple[int, ...], Outline | None] = {}

    def run(self, operands: Sequence[Tensor]) -> list[Tensor]:
        task, program, totals = self._task, self._task.program, self._context.log
        shape, rows = program.ticket.shape, 0
        if self._is_shardable:
            sizes = factor_sizes(program.inputs, operands)
            shape, rows = program.ticket.local_shape(sizes), sizes.get(ROWS, 0)
        if isinstance(program, Derivative):
            retry.note_recomputation(task, totals, Recomputation.HIGHER_ORDER)
        policy, like = self._known.policy, self._expected.get(shape)
        graph, outputs = self._recorder.record(operands, policy.keep_graph, like)
        if graph.outline is like and self._queue.platform == "cpu":
            graph.draws = None  # Only torch's own backward formulas will run, and none draws.
        serial = tapes.NO_TAPE
        if policy.keep_graph:
            if graph.outline is not like:
                graph.measure(except_in=(*self._known.policy.closed_over, *operands))
                repeats = policy.has_one_path and retry.may_repeat(task.signature)
                self._expected[shape] = graph.outline if repeats and graph.is_typical else None
            nbytes = graph.outline.nbytes
            serial = tapes.keep(tapes.Tape(graph, program, shape, self._owner, self._queue, nbytes))
            totals.graphs_kept, totals.bytes_kept = totals.graphs_kept + 1, nbytes
        ticket = tapes.make_ticket(serial, shape, rows)
        # Each replay of a CUDA graph writes a ticket of its own.
        if self._queue.platform != "cpu" and not gpu_generators.is_capturing():
            ticket = ticket.to(self._context.device, non_blocking=True)
        return [*map(outputs.__getitem__, task.kept), ticket]


class ClaimStep:
    """Runs a derivative on the graph that its ticket claims, or else on a graph of its own."""

    def __init__(self, task: Task, program: Derivative, context: RunContext, queue: Queue) -> None:
        self._task, self._program, self._context, self._queue = task, program, context, queue
        self._known = learned[task.signature]
        self._derivative = DerivativeStep(program, context)
        # The program and the inputs of the last graph that fitted. Programs are slow to compare.
        self._fitted: tuple[Any, Any] = None, None

    def run(self, operands: Sequence[Tensor]) -> list[Tensor]:
        program = self._program
        if self._task.replay:
            ticket, operands = operands[-1], operands[:-1]
            found = self._claim(ticket, operands)
        elif program.order == 1 and program.levels:
            found = Recomputation.OTHER_BATCH
        else:
            found = Recomputation.HIGHER_ORDER
        if isinstance(found, Graph):
            return self._derivative.run(operands, found)
        retry.note_recomputation(self._task, self._context.log, found)
        return self._derivative.run(operands)

    def _claim(self, ticket: Tensor, operands: Sequence[Tensor]) -> Graph | Recomputation:
        """The forward call's graph, if it is still there and will do for this derivative."""
        program, policy = self._program, self._known.policy
        tape, forward_rows = tapes.claim(self._queue, ticket)
        if forward_rows:
            self._require_same_shards(forward_rows, factor_sizes(program.inputs, operands))
        if policy.observe or (program.passes > 1 and not policy.graph_serves_any_order):
            return Recomputation.HIGHER_ORDER
        if isinstance(tape, Recomputation):
            return tape
        if tape.program is not self._fitted[0] or tape.graph.wrt is not self._fitted[1]:
            if tape.program != program.primal or not set(program.wrt) <= set(tape.graph.wrt):
                return Recomputation.OTHER_BATCH
            self._fitted = tape.program, tape.graph.wrt
        return tape.graph

    def _require_same_shards(self, forward_rows: int, sizes: dict[str, int]) -> None:
        """Draws and batch statistics depend on how rows are split, so both passes must agree."""
        function, rows = self._program.signature.function, sizes.get(ROWS, 0)
        has_statistics = function.module and function.module.shard_state
        if forward_rows != rows and (self._known.policy.needs_key or has_statistics):
            raise ContractError(
                f"{function.name} took its random numbers or batch statistics from shards of "
                f"{forward_rows} rows, but its derivative runs on shards of {rows}. Give the "
                "arguments and the cotangents the same sharding."
            )
