"""Captures what a task does in torch, its autograd included."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.dtypes import is_inexact
from .._base.side_table import SideTable
from .._compat import torch_fx
from .._compat.clean_thread import clean_thread
from .._devices.placement import CPU
from .._execute.autograd.graph import Graph
from .._execute.autograd.linearity import TRACED_LINEARITY
from .._execute.context import RunContext
from .._execute.steps.programs import evaluate, lacks_derivative
from .._modes import locks
from .._observe.sandbox import opened
from .._program.operand import Role
from .._program.program import Call, Program
from .._program.signature import Signature
from .._program.task import Task
from ..errors import ContractError, MissingDerivative
from . import purity, whole_operators
from .autocast import AutocastRules
from .capture import Captured, capture
from .checks import Question
from .graph import Value, needed_for
from .untraceable import Raised, Untraceable

_Run = Callable[[RunContext, Sequence[Tensor]], list[Tensor]]


@dataclasses.dataclass
class _Path:
    """The way through the function that its first trace has found. Every later trace follows it."""

    answers: Mapping[Question, bool] | None = None  # None until then.
    is_compiling: bool = False  # What `torch.compiler.is_compiling()` says.


_paths: SideTable[_Path] = SideTable("path of the trace", lambda _: _Path())


def as_traced(signature: Signature) -> contextlib.AbstractContextManager[None]:
    """Inside, the function takes the same path as it does in its traces."""
    is_compiling = _paths[signature].is_compiling
    return torch_fx.seemingly_compiling() if is_compiling else contextlib.nullcontext()


def trace(task: Task, shapes: Sequence[tuple[int, ...]], rules: AutocastRules) -> Captured:
    """The graph from the inputs of a program without `vmap` to the outputs that `task` keeps."""
    program = task.program

    def run(context: RunContext, tensors: Sequence[Tensor]) -> list[Tensor]:
        if task.record:
            # torch picks some operators by whether a gradient is needed. These must be the ones
            # that the backward pass repeats, or XLA could not merge the two.
            graph, deeper = Graph(task.record, traced=True), context.with_passes(1)
            outputs = graph.record(
                lambda xs: evaluate(program, xs, deeper), tensors, portable=False
            )
        else:
            outputs = evaluate(program, tensors, context)
        return [outputs[j] for j in task.kept]

    try:
        graph = _capture(program, run, shapes, rules)
    except Untraceable as error:
        # These are the bridge's own complaints, which an ordinary call would make too.
        cause = error.__cause__
        if isinstance(cause, MissingDerivative):
            raise MissingDerivative(
                f"torch cannot take the derivative of order {program.order + bool(task.record)} "
                f"that JAX asked for ({program.describe()}): {cause}"
            ) from None
        if isinstance(cause, ContractError | Warning if program.signature.declared else Warning):
            raise cause from None
        raise
    _try_checks(graph)
    return graph


def require_traceable_gradient(call: Call, rules: AutocastRules) -> None:
    """Raises `Untraceable` if the function has a gradient that only an ordinary call can take."""
    # Running statistics are left out, since torch refuses to differentiate them.
    operands = enumerate(call.signature.inputs.operands)
    wrt = [i for i, x in operands if is_inexact(x.type.dtype) and x.role is not Role.STATE]
    results = [j for j in range(len(call.outputs)) if call.differentiable(j)]

    def run(context: RunContext, tensors: Sequence[Tensor]) -> list[Tensor]:
        graph, deeper = Graph(wrt, traced=True), context.with_passes(1)
        outputs = graph.record(lambda xs: evaluate(call, xs, deeper), tensors, portable=False)
        with graph.attached(tensors):
            pull = graph.pull(results, wrt, create_graph=False, reuse=False)
            # A trace would know the values of ones, and could follow a branch on them.
            return pull([outputs[j].detach().clone() for j in results])

    try:
        if wrt and results:
            _capture(call, run, [array_type.shape for array_type in call.inputs], rules)
    except Untraceable as error:
        if not (isinstance(error.__cause__, Exception) and lacks_derivative(error.__cause__)):
            raise


def _capture(
    program: Program, run: _Run, shapes: Sequence[tuple[int, ...]], rules: AutocastRules
) -> Captured:
    """Libraries leave out their shortcuts on data when torch says that it is compiling.

    They also leave out checks, and may use other code. So the function is only told that if it
    cannot be traced otherwise. Its results must still have the types that the trial run found.
    """
    path = _paths[program.signature]
    try:
        graph = _capture_whole(program, run, shapes, rules)
    except Untraceable as error:
        if path.answers is not None or path.is_compiling:
            raise
        path.is_compiling = True
        try:
            graph = _capture_whole(program, run, shapes, rules)
        except Raised:  # That code may need dynamo itself.
            raise error from error.__cause__
    if path.answers is None:
        path.answers = graph.answers
    return graph


def _capture_whole(
    program: Program, run: _Run, shapes: Sequence[tuple[int, ...]], rules: AutocastRules
) -> Captured:
    """Attention that is kept whole has no second derivative, which the function may take itself."""

    def with_whole_operators(context: RunContext, tensors: Sequence[Tensor]) -> list[Tensor]:
        with whole_operators.interceptor.active():
            return run(context, tensors)

    try:
        return _capture_on_copy(program, with_whole_operators, shapes, rules)
    except Untraceable as error:
        if not (isinstance(error.__cause__, Exception) and lacks_derivative(error.__cause__)):
            raise
    return _capture_on_copy(program, run, shapes, rules)


def _capture_on_copy(
    program: Program, run: _Run, shapes: Sequence[tuple[int, ...]], rules: AutocastRules
) -> Captured:
    """The function runs on a copy of its closure, which then shows what it changes."""
    types = [Value(shape, t.dtype) for shape, t in zip(shapes, program.inputs, strict=True)]
    signature = program.signature

    def call(*tensors: Tensor) -> Any:
        return rules.call(signature, lambda: sandbox.run(tensors, *sandbox.arguments(tensors)))

    def traced(*tensors: Tensor) -> list[Tensor]:
        with rules.kernels():
            outputs = run(RunContext(CPU, traced=True, call=call), tensors)
        purity.require_no_new_effect(signature, sandbox)
        return outputs

    with (
        locks.lock_for(signature.function, True) or locks.NO_LOCK,
        clean_thread(),
        locks.uncompiled(),  # Or dynamo would give up on that code for good.
        opened(signature.inputs) as sandbox,
        as_traced(signature),
    ):
        answers = _paths[signature].answers
        graph = sandbox.trial(lambda: capture(traced, types, sandbox.restart, answers))
    purity.require_undone(signature, sandbox)
    return graph


def _try_checks(graph: Captured) -> None:
    """Runs the checks on hand-written backward passes once, on made-up values.

    They stay in the graph, where a failure can only give NaN. Most fail on any values, and then an
    ordinary call is better: it raises a clear error, or it uses the Function's own `jvp`.
    """
    asserts = (node for node in graph.nodes if node.name == "_assert_async.msg")
    checks = [node for node in asserts if node.args[1] == TRACED_LINEARITY]
    nodes, values = needed_for(graph.nodes, [check.args[0] for check in checks], checks=False)
    if not checks or any(node.ordinal is not None for node in nodes):
        return
    generator = torch.Generator().manual_seed(0)
    tensors = {value: t.detach().cpu() for value, t in (graph.literals | graph.constants).items()}
    for value in graph.inputs:
        if value in values:
            drawn = torch.empty(value.shape, device=CPU).uniform_(0.25, 0.75, generator=generator)
            tensors[value] = drawn.to(value.dtype)
    try:
        with clean_thread():
            for node in nodes:
                tensors |= node.run_in_torch({v: tensors[v].contiguous() for v in node.operands})
    except (RuntimeError, IndexError, ValueError):  # The function need not accept these values.
        return
    if not all(tensors[check.args[0]] for check in checks):
        raise Untraceable("has a backward pass that is not linear in the gradient that it receives")
