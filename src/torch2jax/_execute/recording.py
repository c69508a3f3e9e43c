"""Records a program's graph, and warns where the graph leaves out a part of the derivative.

autograd takes whatever it cannot see for a constant, which would be a silent zero. Finding that
takes a watched run, which is slow, so it is done once for each kind of graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._base.side_table import SideTable
from .._base.warn import warn_once
from .._modes import locks
from .._observe.learned import learned
from .._program.program import Derivative, Program
from .._program.signature import Signature
from ..errors import DerivativeWarning
from .autograd import cuts, intermediates
from .autograd.graph import Graph, Saving
from .context import RunContext
from .invoke import like_forward
from .repeats import is_repeatable

Evaluate = Callable[[Program, Sequence[Tensor], RunContext], list[Tensor]]


class _Checked:
    def __init__(self) -> None:
        self.watched_inputs: set[tuple[int, ...]] = set()
        self.findings: dict[Any, cuts.Findings] = {}  # By `_outline`.
        # For a derivative that is differentiated again, the Functions that have been checked.
        self.functions: dict[Any, set[str]] = {}


_by_policy: SideTable[_Checked] = SideTable("checked graphs", lambda _: _Checked())


def _checked(signature: Signature) -> _Checked:
    """A check holds only for as long as the function stays as it was observed."""
    return _by_policy[learned[signature].policy]


class Recorder:
    """Records graphs of `program` in the inputs `wrt`. `context` is the one that it runs in."""

    def __init__(
        self, evaluate: Evaluate, program: Program, wrt: tuple[int, ...], context: RunContext
    ) -> None:
        self._evaluate, self._program, self._wrt, self._context = evaluate, program, wrt, context
        self._signature = program.signature

    def record(
        self, operands: Sequence[Tensor], saving: Saving | None = None
    ) -> tuple[Graph, list[Tensor]]:
        """The graph, which is portable if `saving` is given, and the outputs.

        The first such run of the function is watched for cuts.
        """
        signature = self._signature
        policy, watched = learned[signature].policy, _checked(signature).watched_inputs
        # A function mode breaks up compiled code, and keeps a frozen transformer layer off its
        # inference path. A real run must not differ from the others, so those are watched apart.
        would_differ = policy.compiled or (policy.has_attention and is_repeatable(signature))
        if self._program.order or self._wrt in watched or would_differ:
            return self.under(locks.NO_LOCK, operands, saving)
        return self.watching_for_cuts(operands, saving)

    def watching_for_cuts(
        self, operands: Sequence[Tensor], saving: Saving | None = None
    ) -> tuple[Graph, list[Tensor]]:
        watch = cuts.Watch(operands, self._wrt, learned[self._signature].policy.closed_over)
        graph, outputs = self.under(watch, operands, saving)
        checked = _checked(self._signature)
        checked.findings[_outline(graph)] = watch.findings(graph, outputs)
        checked.watched_inputs.add(self._wrt)
        return graph, outputs

    def under(
        self, mode: Any, operands: Sequence[Tensor], saving: Saving | None = None
    ) -> tuple[Graph, list[Tensor]]:
        def run(tracked: list[Tensor]) -> list[Tensor]:
            with mode:
                return self._evaluate(self._program, tracked, self._context)

        graph = Graph(self._wrt, learned[self._signature].policy.compiled, self._context.traced)
        return graph, graph.record(run, operands, saving is not None, saving or Saving.HOOKED)


def _outline(graph: Graph) -> Any:
    """Tells apart the graphs of paths through the function that are cut in different places."""
    return graph.wrt, graph.reaches_an_input, tuple(edge is None for edge in graph.exits)


def graph_for(
    evaluate: Evaluate,
    program: Derivative,
    primals: Sequence[Tensor],
    context: RunContext,
    graph: Graph | None,
) -> Graph:
    """The checked graph of the derivative's primal. `graph` is the forward call's, or None."""
    signature, deeper = program.signature, context.with_passes(program.passes)
    wrt = program.wrt if graph is None else tuple(graph.wrt)
    recorder = Recorder(evaluate, program.primal, wrt, deeper)
    if context.passes and graph is None:
        graph = _with_checked_functions(recorder, program, primals, context)
    elif graph is None:
        graph, _ = recorder.record(primals)
    if program.order == 1:
        _warn_of_cuts(recorder, program, primals, graph)
    if learned[signature].policy.check_constant_backward:
        graph.on_constant = lambda name: _warn_of_constant_backward(signature, name)
    return graph


def _warn_of_cuts(
    recorder: Recorder, program: Derivative, primals: Sequence[Tensor], graph: Graph
) -> None:
    signature, known = program.signature, _checked(program.signature).findings
    outputs = program.sources if program.reverse else program.targets
    if _outline(graph) not in known:  # No watched run has taken this path.
        if graph.reaches_an_input and all(graph.exits[j] is not None for j in outputs):
            return
        if is_repeatable(signature):
            with locks.uncompiled() if learned[signature].policy.compiled else locks.NO_LOCK:
                recorder.watching_for_cuts(primals)
        known.setdefault(_outline(graph), cuts.Findings.without_watching(graph))
    findings = known[_outline(graph)]
    if (cut := findings.cut_among(program.wrt, outputs)) is None:
        return
    function = signature.function
    argument, result = (
        signature.inputs.operands[cut.input].label,
        signature.result_label(cut.output),
    )
    if any(findings.paths):
        fault = f"{result} depends on {argument}, but torch sees no path between them, so that"
    else:
        fault = f"torch sees no path from {function.name}'s arguments to its results, so its"
    message = (
        f"{fault} derivative is zero. {cut.way.value} If zero is right, use jax.lax.stop_gradient."
    )
    warn_once(function, message, DerivativeWarning)


def _with_checked_functions(
    recorder: Recorder, program: Derivative, primals: Sequence[Tensor], context: RunContext
) -> Graph:
    """Records the graph for a derivative that will be differentiated in its turn.

    The watch is a dispatch mode, under which torch picks other kernels. So it gets a run of its
    own, if the graph has a Function at all, unless that run would repeat a side effect.
    """
    signature, known = program.signature, _checked(program.signature).functions
    key = program.structure(), tuple(t.requires_grad for t in primals)
    watch = intermediates.Watch(primals, learned[signature].policy.check_constant_backward)
    if is_repeatable(signature) or key in known:
        graph, _ = recorder.record(primals)
        if {node.name() for node in graph.functions} <= known.get(key, set()):
            return graph
        if not is_repeatable(signature):
            del known[key]  # The next call is watched.
            return graph
        watched, _ = recorder.under(watch, primals)
    else:
        graph = watched = recorder.under(watch, primals)[0]
    outputs = program.sources if program.reverse else program.targets
    faulty = None
    if watched.functions:
        with watched.attached(primals), like_forward(signature, context, higher=True):
            faulty = watch.faulty_backward(
                watched, lambda: watched.adjoint(outputs, program.wrt, False, higher=False)
            )
    if faulty:
        message = (
            f"{signature.function.name} uses a value that has no history in {faulty}. Higher "
            "derivatives take that value for a constant, as they do in torch, but it depends on "
            "the inputs, so they lack a term. Save only the Function's inputs and outputs, and "
            "compute the rest from them in its backward, with torch operators."
        )
        warn_once(signature.function, message, DerivativeWarning, topic=faulty)
    known.setdefault(key, set()).update(node.name() for node in watched.functions)
    return graph


def _warn_of_constant_backward(signature: Signature, node_name: str) -> None:
    function = signature.function
    message = (
        f"{function.name} computes outside torch, and torch sees no path from its inputs "
        f"to the result of {node_name}. Higher derivatives take that Function to be linear. If "
        "it is not, write its backward with torch operators."
    )
    warn_once(function, message, DerivativeWarning, topic=node_name)
