"""The outermost steps of a task: they choose its outputs, and keep or claim an autograd graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..._modes import gpu_generators
from ..._modes.direct_outputs import beside_buffers
from ..._observe.learned import learned
from ..._program.operand import ROWS, factor_sizes
from ..._program.program import Derivative
from ..._program.task import Task
from ...errors import ContractError
from .. import log, retry
from ..autograd import tapes
from ..autograd.graph import Outline
from ..autograd.tapes import Queue
from ..context import Run, RunContext
from ..log import Recomputation
from .call import CallStep
from .programs import recorder_for, step_for


def task_step(task: Task, queue: Queue) -> Run:
    """The function from the task's operands to its outputs."""
    program, signature, context = task.program, task.signature, RunContext(queue.device)
    if task.record:
        return _record_step(task, queue)
    if _runner_can_check(task):
        return CallStep(signature, context, is_last=True).run
    if isinstance(program, Derivative):
        run = _claim_step(task, program, queue)
    elif task.aliases:
        return functools.partial(_update_in_place, task, CallStep(signature, context))
    else:
        run = step_for(program, context)
    return run if _keeps_all(task) else lambda operands: _select(run(operands), task.kept)


def bare_function(task: Task, queue: Queue) -> Callable[..., Any] | None:
    """The user's function, if the task's steps would do nothing but call it."""
    if not _runner_can_check(task):
        return None
    return CallStep(task.signature, RunContext(queue.device)).bare


def _runner_can_check(task: Task) -> bool:
    """Whether the function's results are the task's outputs, and should fit as they are."""
    policy = learned[task.signature].policy
    is_direct = task.is_plain and _keeps_all(task) and not task.aliases
    return is_direct and policy.has_one_path and not policy.take_turns


def _keeps_all(task: Task) -> bool:
    return task.kept == tuple(range(len(task.program.outputs)))


def _select(outputs: list[Tensor], kept: tuple[int, ...]) -> list[Tensor]:
    return list(map(outputs.__getitem__, kept))


def _update_in_place(task: Task, call: CallStep, operands: Sequence[Tensor]) -> list[Any]:
    """Lets the function update an argument in XLA's own memory, if it also returns that argument.

    For such a pair, the custom call tells XLA that the result shares the operand's buffer. XLA then
    copies the operand first only if something else needs the old value. So a cache in a decoding
    loop is never copied, and a JAX array that is still in use never changes.
    """
    # One array may be passed twice, and the other argument must then keep its value.
    addresses = [t.data_ptr() for t in operands]
    writable = frozenset(i for i, _ in task.aliases if addresses.count(addresses[i]) == 1)
    results = _select(call.run(operands, writable), task.kept)
    return beside_buffers(results, {k: operands[i] for i, k in task.aliases})


def _record_step(task: Task, queue: Queue) -> Run:
    """Runs a program under autograd, shelves its graph, and returns a ticket for the graph."""
    program, known = task.program, learned[task.signature]
    recorder = recorder_for(program, task.record, RunContext(queue.device, passes=1))
    is_shardable, on_cpu = any(program.ticket.factors), queue.platform == "cpu"
    # For each shape of a ticket, and so of a shard, what the next graph is expected to be like.
    expected: dict[tuple[int, ...], Outline | None] = {}

    def run(operands: Sequence[Tensor]) -> list[Tensor]:
        shape, rows = program.ticket.shape, 0
        if is_shardable:
            sizes = factor_sizes(program.inputs, operands)
            shape, rows = program.ticket.local_shape(sizes), sizes.get(ROWS, 0)
        if program.order:
            retry.note_recomputation(task, Recomputation.HIGHER_ORDER)
        policy, like, serial = known.policy, expected.get(shape), tapes.NO_TAPE
        graph, outputs = recorder.record(operands, policy.keep_graph, like)
        if graph.outline is not like:
            is_typical = graph.measure(except_in=(*known.policy.closed_over, *operands))
            repeats = is_typical and policy.has_one_path and retry.may_repeat(task.signature)
            expected[shape] = graph.outline if repeats else None
        elif on_cpu:
            graph.draws = None  # Only torch's own backward formulas will run, and none draws.
        if policy.keep_graph:
            nbytes = graph.outline.nbytes
            serial = tapes.keep(tapes.Tape(graph, task, recorder, queue, shape, nbytes))
            if log.open_logs:
                log.note(bytes_kept=nbytes)
        # On the CPU the handler takes plain bytes, which cost much less to make than a tensor.
        ticket: Any = (tapes.ticket_bytes if on_cpu else tapes.make_ticket)(serial, shape, rows)
        # Each replay of a CUDA graph writes a ticket of its own.
        if not (on_cpu or gpu_generators.is_capturing()):
            ticket = ticket.to(queue.device, non_blocking=True)
        return [*map(outputs.__getitem__, task.kept), ticket]

    return run


def _claim_step(task: Task, program: Derivative, queue: Queue) -> Run:
    """Runs a derivative on the graph that its ticket claims, or else on a graph of its own."""
    derivative, known = step_for(program, RunContext(queue.device)), learned[task.signature]
    is_mapped = program.order == 1 and program.levels
    no_ticket = Recomputation.OTHER_BATCH if is_mapped else Recomputation.HIGHER_ORDER
    fitting = None  # The last forward task whose graph fitted. Programs are slow to compare.

    def run(operands: Sequence[Tensor]) -> list[Tensor]:
        nonlocal fitting
        found: tapes.Tape | Recomputation = no_ticket
        if task.replay:
            (found, forward_rows), operands = tapes.claim(queue, operands[-1]), operands[:-1]
            if forward_rows and depends_on_shards(task):
                require_same_shards(task, forward_rows, operands)
            policy = known.policy
            if policy.observe or (program.passes > 1 and not policy.graph_serves_any_order):
                found = Recomputation.HIGHER_ORDER
        if isinstance(found, tapes.Tape):
            if found.task is fitting or _has_graph_for(found.task, program):
                fitting = found.task
                return derivative(operands, found)
            found = Recomputation.OTHER_BATCH
        retry.note_recomputation(task, found)
        return derivative(operands)

    return run


def _has_graph_for(forward: Task, program: Derivative) -> bool:
    return forward.program == program.primal and set(program.wrt) <= set(forward.record)


def depends_on_shards(task: Task) -> bool:
    """Draws and batch statistics depend on how the rows are split."""
    signature, module = task.signature, task.signature.function.module
    has_statistics = module is not None and module.shard_state is not None
    return bool(signature.inputs.rows_from) and (
        has_statistics or learned[signature].policy.needs_key
    )


def require_same_shards(task: Task, forward_rows: int, operands: Sequence[Tensor]) -> None:
    """`task` is a derivative, whose forward call ran on shards of `forward_rows` rows."""
    rows = factor_sizes(task.program.inputs, operands).get(ROWS, 0)
    if forward_rows and forward_rows != rows:
        raise ContractError(
            f"{task.signature.function.name} took its random numbers or batch statistics from "
            f"shards of {forward_rows} rows, but its derivative runs on shards of {rows}. Give the "
            "arguments and the cotangents the same sharding."
        )
