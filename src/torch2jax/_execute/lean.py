"""Recording, backward and mapped calls, cut down for functions that need no precautions.

The general code costs ten times as much as a small function's own operators. Each function here
covers one common case, and hands any call that turns out not to be that case back to it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.side_table import SideTable
from .._compat import autograd_api, torch_api
from .._observe.learned import learned
from .._program.operand import ROWS
from .._program.program import TICKET_WORDS, Call, Derivative
from .._program.signature import Signature
from .._program.task import Task
from . import repeats, vmap
from .arguments import needs_preparing, prepare
from .autograd import tapes
from .autograd.graph import Graph
from .results import check_result, flatten_result
from .statistics import Method, Recomputation, of_task, rows_key, statistics

Lean = Callable[..., list[Tensor]]  # Of the input tensors.
General = Callable[..., list[Tensor]]  # Of the operands, and what their ticket has claimed.
Run = Callable[[Sequence[Tensor]], list[Tensor]]

# Up to these sizes, copying the inputs is cheaper than the hooks that keep them out of a graph.
_SMALL_BYTES = 32 * 1024
_FEW_OPERANDS = 32
_REMEASURE_EVERY = 1024


class SmallGraph(NamedTuple):
    """A graph over copies of the inputs, which can outlive the call just as it is."""

    wrt: tuple[int, ...]
    inputs: list[Tensor]
    outputs: list[Tensor]


class _Measured:
    """What the general code has found of a recording task's latest graph."""

    is_plain = False  # It has paths, and only torch's own nodes, with no hooks.
    nbytes = 0


_measured: SideTable[_Measured] = SideTable("measured", lambda _: _Measured())


def note_graph(task: Task, graph: Graph, nbytes: int) -> None:
    measured = _measured[task]
    measured.nbytes = nbytes
    measured.is_plain = graph.reaches_an_input and not (graph.opaque_nodes or graph.may_have_hooks)


def function_for(task: Task, owner: str, queue: tapes.Queue, general: General) -> Lean | None:
    program, signature = task.program, task.signature
    inputs, policy = signature.inputs, learned[signature].policy
    if len(inputs.operands) != len(inputs.arguments) or not _needs_no_modes(signature):
        return None
    if isinstance(program, Call) and not task.record:
        return _mapped(task, program, general) if program.levels else None
    primal = program.primal if isinstance(program, Derivative) else program
    if not isinstance(primal, Call) or not _is_small(primal):
        return None
    # A graph of copies is not measured, so each must be like the last one that was. Only a
    # function that cannot branch on its data is known never to draw.
    if policy.may_draw or not repeats.is_repeatable(signature):
        return None
    if isinstance(program, Call):
        return _recording(task, program, owner, queue, general)
    is_aligned = all(all(level.mask[i] for i in program.wrt) for level in program.levels)
    is_plain_pull = task.replay and program.reverse and program.passes == 1 and is_aligned
    return _backward(task, program, queue, general) if is_plain_pull else None


def _needs_no_modes(signature: Signature) -> bool:
    policy, options = learned[signature].policy, signature.function.options
    return not (policy.observe or policy.compiled or options.autocast)


def _is_small(program: Call) -> bool:
    types = (*program.inputs, *program.outputs)
    if ROWS in program.ticket.factors or any(t.dtype.is_complex for t in types):
        return False
    return len(types) <= _FEW_OPERANDS and sum(t.nbytes for t in types) <= _SMALL_BYTES


def _one_call(signature: Signature) -> Run:
    """`invoke`, where it would enter no mode."""
    inputs, results, prepares = signature.inputs, signature.results, needs_preparing(signature)
    call, is_one_tensor = inputs.call, signature.result_structure is None

    def run(operands: Sequence[Tensor]) -> list[Tensor]:
        arguments = prepare(signature, operands) if prepares else operands
        result = call(*arguments)
        if is_one_tensor and type(result) is Tensor:
            outputs = [result]
        else:
            outputs = flatten_result(signature, result, arguments)
        for j, tensor in enumerate(outputs):
            wanted = results[j]
            if tensor.shape != wanted.shape or tensor.dtype is not wanted.dtype:
                check_result(signature, j, tensor, wanted.shape)
                if wanted.dtype.is_floating_point or wanted.dtype.is_complex:
                    outputs[j] = tensor.to(wanted.dtype)
            if tensor.layout is not torch.strided:
                outputs[j] = outputs[j].to_dense()
        return outputs

    return run


def _all_rows(program: Call, differentiated: bool) -> Run | None:
    """The program under `torch.vmap`, if that is how it last ran. It raises where it must loop."""
    signature, levels = program.signature, program.levels
    policy, run = learned[signature].policy, _one_call(signature)
    mapping = statistics[signature].mappings.get(rows_key(levels, differentiated))
    if mapping is None or mapping.method is not Method.VECTORISED:
        return None
    if policy.has_attention or policy.may_draw or signature.inputs.rows_from:
        return None

    def rows(operands: Sequence[Tensor]) -> list[Tensor]:
        with vmap.Failures() as failed:
            results = run(operands)
        if failed.seen:
            raise failed.seen
        return results

    return lambda operands: vmap.vectorised(rows, levels, operands)


def _mapped(task: Task, program: Call, general: General) -> Lean | None:
    known, kept = learned[task.signature], task.kept
    policy, run = known.policy, _all_rows(program, differentiated=False)
    if run is None:
        return None
    mappings, key = statistics[task.signature].mappings, rows_key(program.levels, False)
    works = True

    def function(*operands: Tensor) -> list[Tensor]:
        nonlocal works
        if works and known.policy is policy:
            torch_api.set_grad_enabled(not policy.no_grad)
            with repeats.Attempt() as attempt:  # The general code will loop, or report the error.
                outputs = run(operands)
            torch_api.set_grad_enabled(True)
            if attempt.kind is None:
                return [outputs[j] for j in kept]
        outputs = general(operands)
        works = mappings[key].method is Method.VECTORISED
        return outputs

    return function


def _recording(
    task: Task, program: Call, owner: str, queue: tapes.Queue, general: General
) -> Lean | None:
    signature, wrt, kept = task.signature, task.record, task.kept
    known, measured, counts = learned[signature], _measured[task], of_task[task]
    policy = known.policy
    run = _all_rows(program, differentiated=True) if program.levels else _one_call(signature)
    if run is None or not (measured.is_plain and policy.keep_graph):
        return None
    copied_bytes = sum(t.nbytes + 512 for t in (*program.inputs, *program.outputs))
    has_rows, ticket_axes = bool(program.levels), len(program.levels)
    node_count = None

    def function(*operands: Tensor) -> list[Tensor]:
        nonlocal node_count
        is_due = counts.graphs_kept % _REMEASURE_EVERY == 0
        if known.policy is not policy or not measured.is_plain or is_due:
            return general(operands)
        inputs = [tensor.clone() for tensor in operands]
        for i in wrt:
            inputs[i].requires_grad_()
        first_node = autograd_api.nodes_made()
        outputs = None
        if has_rows:
            with repeats.Attempt():  # The general code will loop, or report the error.
                outputs = run(inputs)
        else:
            try:  # noqa: SIM105  (This is free, and `contextlib.suppress` is not.)
                outputs = run(inputs)
            except repeats.OUT_OF_MEMORY:  # The general code will make room.
                pass
        if outputs is None:
            return general(operands)
        made = autograd_api.nodes_made() - first_node
        if node_count is not None and made != node_count:
            measured.is_plain = False  # A Python value has changed what the function does.
        node_count = made
        shape = (*outputs[0].shape[:ticket_axes], TICKET_WORDS)
        graph, nbytes = SmallGraph(wrt, inputs, outputs), measured.nbytes + copied_bytes
        serial = tapes.keep(tapes.Tape(graph, program, shape, owner, queue, nbytes))
        counts.graphs_kept += 1
        return [*[outputs[j] for j in kept], tapes.make_ticket(serial, shape, 0)]

    return function


def _backward(task: Task, program: Derivative, queue: tapes.Queue, general: General) -> Lean:
    sources, targets, first_vector = program.sources, program.targets, program.primal_count
    known, kept, on_host = learned[task.signature], task.kept, queue.platform == "cpu"
    policy, wanted = known.policy, set(targets)
    if not all(
        level.mask[first_vector + k] for level in program.levels for k in range(len(sources))
    ):
        return lambda *operands: general(operands)
    accepted: tuple[Any, Any] = None, None  # The last program and inputs of a tape that would do.

    def function(*operands: Tensor) -> list[Tensor]:
        nonlocal accepted
        claim = tapes.claim(queue, operands[-1] if on_host else operands[-1].cpu())
        tape = claim[0]
        if isinstance(tape, Recomputation) or type(tape.graph) is not SmallGraph:
            return general(operands, claim)
        wrt, inputs, outputs = tape.graph
        if tape.program is not accepted[0] or wrt is not accepted[1]:
            if tape.program != program.primal or not wanted <= set(wrt):
                return general(operands, claim)
            accepted = tape.program, wrt
        roots, seeds = [], []
        for k, j in enumerate(sources):
            if outputs[j].requires_grad:
                roots.append(outputs[j])
                seeds.append(operands[first_vector + k])
        if known.policy is not policy or not roots:
            return general(operands, claim)
        leaves = tuple([inputs[i] for i in targets])
        with repeats.Attempt():  # The general code will loop, make room, or report the error.
            found: Any = autograd_api.gradients(tuple(roots), tuple(seeds), leaves, on_host)
            return [torch.zeros_like(leaves[k]) if found[k] is None else found[k] for k in kept]
        return general(operands, (Recomputation.GONE, 0))

    return function
