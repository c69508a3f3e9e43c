"""Evaluates a task: its program, and the keeping or claiming of a graph around it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._base.side_table import SideTable
from .._modes import randomness
from .._observe.learned import learned
from .._program.operand import ROWS, factor_sizes
from .._program.policy import Policy
from .._program.program import Derivative
from .._program.task import Task
from ..errors import ContractError, MissingDerivative
from . import lean, repeats
from .autograd import tapes
from .autograd.graph import Graph, Saving
from .autograd.tapes import Queue
from .context import RunContext
from .evaluate import evaluate, lacks_derivative
from .recording import Recorder
from .statistics import Recomputation, of_task

Claim = tuple[tapes.Tape | Recomputation, int]  # What `tapes.claim` returns.
# For each recording task: the policy under which its graph was surveyed, and what followed.
_savings: SideTable[list[Any]] = SideTable("saving", lambda _: [None, None])


def run_task(
    task: Task,
    operands: list[Tensor],
    context: RunContext,
    queue: Queue,
    owner: str,
    claim: Claim | None = None,
) -> list[Tensor]:
    """A tensor for each of `task.outputs`. `owner` labels a new tape, for `tapes.drop_all`.

    `claim` is given if the task's ticket has been handed in already.
    """
    try:
        return _run_once(task, operands, context, queue, owner, claim)
    except repeats.OUT_OF_MEMORY as error:
        if not repeats.make_room(task, queue, error):
            raise
    # Only now is the error gone, and with its frames the tensors that the first attempt made.
    claim = (Recomputation.OUT_OF_MEMORY, 0) if task.replay else None
    return _run_once(task, operands, context, queue, owner, claim)


def fast_function(task: Task, owner: str, queue: Queue) -> Callable[..., list[Tensor]] | None:
    """`run_task` as a function of the input tensors, for a task that has run and needs no lock."""

    def general(operands: Sequence[Tensor], claim: Claim | None = None) -> list[Tensor]:
        try:
            return run_task(task, list(operands), RunContext(queue.device), queue, owner, claim)
        finally:
            randomness.take_latest()

    return lean.function_for(task, owner, queue, general)


def _run_once(
    task: Task,
    operands: list[Tensor],
    context: RunContext,
    queue: Queue,
    owner: str,
    claim: Claim | None,
) -> list[Tensor]:
    program, graph = task.program, None
    if isinstance(program, Derivative):
        if task.replay:
            claim, operands = claim or tapes.claim(queue, operands[-1]), operands[:-1]
        found = _graph_for(task, program, operands, claim)
        if isinstance(found, Graph):
            graph = found
        else:
            repeats.note_recomputation(task, found)
    try:
        if task.record:
            return _record(task, operands, context, queue, owner)
        outputs = evaluate(program, operands, context, graph)
    except (RuntimeError, MissingDerivative) as error:
        if not lacks_derivative(error):
            raise
        order = program.order + bool(task.record)
        raise MissingDerivative(
            f"torch cannot take the derivative of order {order} that JAX asked for "
            f"({program.describe()}): {error}"
        ) from None
    return [outputs[j] for j in task.kept]


def _record(
    task: Task, operands: list[Tensor], context: RunContext, queue: Queue, owner: str
) -> list[Tensor]:
    program, known = task.program, learned[task.signature]
    sizes = factor_sizes(program.inputs, operands) if any(program.ticket.factors) else {}
    shape = program.ticket.local_shape(sizes)
    keep = known.policy.keep_graph
    recorder = Recorder(evaluate, program, task.record, context.with_passes(1))
    saving = _saving(task, known.policy) if keep else None
    graph, outputs = recorder.record(operands, saving)
    if saving in (Saving.SURVEYED, Saving.SEARCHED):
        _savings[task][:] = known.policy, Saving.SEARCHED if graph.is_searchable else Saving.HOOKED
    serial = tapes.NO_TAPE
    if keep:
        nbytes = graph.nbytes(except_in=(*known.policy.closed_over, *operands))
        serial = tapes.keep(tapes.Tape(graph, program, shape, owner, queue, nbytes))
        counts = of_task[task]
        counts.graphs_kept, counts.bytes_kept = counts.graphs_kept + 1, nbytes
        lean.note_graph(task, graph, nbytes)
    ticket = tapes.make_ticket(serial, shape, sizes.get(ROWS, 0))
    return [*(outputs[j].detach() for j in task.kept), ticket.to(context.device, non_blocking=True)]


def _saving(task: Task, policy: Policy) -> Saving:
    if policy.observe or policy.compiled or not repeats.is_repeatable(task.signature):
        return Saving.HOOKED
    surveyed_under, saving = _savings[task]
    return saving if surveyed_under is policy else Saving.SURVEYED


def _graph_for(
    task: Task, program: Derivative, operands: Sequence[Tensor], claim: Claim | None
) -> Graph | Recomputation:
    """The forward call's graph, if it is still there and will do for this derivative."""
    if claim is None:
        is_mapped = program.order == 1 and program.levels and not task.record
        return Recomputation.OTHER_BATCH if is_mapped else Recomputation.HIGHER_ORDER
    tape, forward_rows = claim
    if forward_rows:
        _require_same_shards(program, forward_rows, factor_sizes(program.inputs, operands))
    policy = learned[program.signature].policy
    if policy.observe or (program.passes > 1 and not policy.graph_serves_any_order):
        return Recomputation.HIGHER_ORDER
    if isinstance(tape, Recomputation):
        return tape
    if tape.program != program.primal or not set(program.wrt) <= set(tape.graph.wrt):
        return Recomputation.OTHER_BATCH
    return tape.graph if isinstance(tape.graph, Graph) else Graph.between(*tape.graph)


def _require_same_shards(program: Derivative, forward_rows: int, sizes: dict[str, int]) -> None:
    """Draws and batch statistics depend on how rows are split, so both passes must split alike."""
    function, rows = program.signature.function, sizes.get(ROWS, 0)
    has_statistics = function.module and function.module.shard_state
    if forward_rows != rows and (learned[program.signature].policy.needs_key or has_statistics):
        raise ContractError(
            f"{function.name} took its random numbers or batch statistics from shards of "
            f"{forward_rows} rows, but its derivative runs on shards of {rows}. Give the "
            "arguments and the cotangents the same sharding."
        )
