"""Evaluates a task: its program, and the keeping or claiming of a graph around it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._devices.placement import CPU
from .._observe.learned import learned
from .._program.operand import ROWS, factor_sizes
from .._program.program import Derivative
from .._program.task import Task
from ..errors import ContractError, MissingDerivative
from .autograd import tapes
from .autograd.graph import Graph
from .context import RunContext
from .evaluate import evaluate, lacks_derivative


class Queue(NamedTuple):
    """Where XLA runs a call. A graph cannot leave it: autograd stays on the forward's stream."""

    platform: str
    ordinal: int
    stream: int

    @property
    def device(self) -> torch.device:
        return CPU if self.platform == "cpu" else torch.device(self.platform, self.ordinal)


def fast_function(task: Task, owner: str, queue: Queue) -> Callable[..., list[Tensor]] | None:
    """`run_task` as a function of the input tensors, for a task that needs none of the modes."""
    return None


def run_task(
    task: Task, operands: list[Tensor], context: RunContext, queue: Queue, owner: str
) -> list[Tensor]:
    """A tensor for each of `task.outputs`. `owner` labels a new tape, for `tapes.drop_all`."""
    program = task.program
    try:
        if task.record:
            return _record(task, operands, context, queue, owner)
        if task.replay and isinstance(program, Derivative):
            outputs = evaluate(program, operands[:-1], context, _claim(program, operands, queue))
        else:
            outputs = evaluate(program, operands, context)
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
    sizes = factor_sizes(program.inputs, operands)
    shape = program.ticket.local_shape(sizes)
    keep, deeper = known.policy.keep_graph, context.with_passes(1)
    graph = Graph(task.record, compiled=known.policy.compiled)
    outputs = graph.record(lambda xs: evaluate(program, xs, deeper), operands, portable=keep)
    serial = -1
    if keep:
        nbytes = graph.nbytes(except_in=known.policy.closed_over)
        serial = tapes.keep(queue, tapes.Tape(graph, program, shape, owner, nbytes))
    ticket = tapes.make_ticket(serial, shape, sizes.get(ROWS, 0))
    return [*(outputs[j].detach() for j in task.kept), ticket.to(context.device, non_blocking=True)]


def _claim(program: Derivative, operands: Sequence[Tensor], queue: Queue) -> Graph | None:
    """The forward call's graph, if it is still there and will do for this derivative."""
    tape, forward_rows = tapes.claim(queue, operands[-1])
    if forward_rows:
        _require_same_shards(program, forward_rows, factor_sizes(program.inputs, operands))
    policy = learned[program.signature].policy
    if tape is None or policy.observe or tape.program != program.primal:
        return None
    if program.passes > 1 and not policy.graph_serves_any_order:
        return None
    return tape.graph if set(program.wrt) <= set(tape.graph.wrt) else None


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
