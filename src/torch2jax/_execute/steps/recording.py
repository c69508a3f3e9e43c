"""Records a program's graphs, and warns where a graph leaves out a part of the derivative.

autograd takes whatever it cannot see for a constant, which would be a silent zero. Finding such a
place takes a watched run, which is slow, so that is done once for each kind of graph.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._base.warn import warn_once
from ..._modes import locks, randomness
from ..._observe.learned import learned
from ..._program.program import Derivative, Program
from ...errors import DerivativeWarning
from ..autograd.graph import Graph, Outline
from ..checks import cuts, intermediates
from ..context import Run, RunContext
from ..retry import may_repeat
from .call import modes_for, under


class Recorder:
    """Records graphs of `program` in the inputs `wrt`. `step` runs the program in `context`."""

    def __init__(
        self, program: Program, step: Run, wrt: tuple[int, ...], context: RunContext
    ) -> None:
        self._signature, self._known = program.signature, learned[program.signature]
        self._step, self._wrt, self._context = step, wrt, context
        # A function mode breaks up compiled code, and keeps a frozen transformer layer off its
        # inference path. A real run must not differ from the others, so such a function is watched
        # in a separate run, and only if its graph looks cut.
        policy = self._known.policy
        would_differ = policy.compiled or (policy.has_attention and may_repeat(self._signature))
        self._watches_next_run = not (program.order or would_differ)
        self._findings: dict[Any, cuts.Findings] = {}  # By `Outline.cut_pattern`.
        # The Functions that have been searched for hidden values. None if a search is due.
        self._searched: set[str] | None = None
        seed_index = self._signature.inputs.seed_index
        self._new_graph = functools.partial(Graph, wrt, policy.compiled, context.traced, seed_index)

    def record(
        self, operands: Sequence[Tensor], portable: bool = False, like: Outline | None = None
    ) -> tuple[Graph, list[Tensor]]:
        """The graph and the outputs. The arguments are those of `Graph.record`."""
        if self._watches_next_run:
            return self._watching_for_cuts(operands, portable)
        graph = self._new_graph()
        return graph, graph.record(self._step, operands, portable, like)

    def check(self, program: Derivative, primals: Sequence[Tensor], graph: Graph) -> None:
        """Readies one of this recorder's graphs for the derivative `program`."""
        if program.order == 1:
            self._warn_of_cuts(program, primals, graph)
        if graph.runs_users_code:
            inputs, policy = self._signature.inputs, self._known.policy
            if policy.check_constant_backward:
                graph.on_constant = self._warn_of_constant_backward
            if graph.draws is None and not (inputs.is_seeded or self._context.traced):
                # Generators without a seed warn if the backward pass draws.
                graph.draws = randomness.CallGenerators(inputs, policy, None, False)

    def _watching_for_cuts(
        self, operands: Sequence[Tensor], portable: bool = False
    ) -> tuple[Graph, list[Tensor]]:
        flow = cuts.ValueFlow(operands, self._wrt, self._known.policy.closed_over)
        graph = self._new_graph()
        outputs = graph.record(under([lambda: flow], self._step), operands, portable)
        self._findings[graph.outline.cut_pattern] = flow.findings(graph, outputs)
        self._watches_next_run = False
        return graph, outputs

    def _warn_of_cuts(self, program: Derivative, primals: Sequence[Tensor], graph: Graph) -> None:
        signature, outline = self._signature, graph.outline
        outputs = program.sources if program.reverse else program.targets
        if outline.cut_pattern not in self._findings:  # No watched run has taken this path.
            if outline.reaches_an_input and all(outline.has_path[j] for j in outputs):
                return
            if may_repeat(signature):
                with locks.uncompiled() if self._known.policy.compiled else locks.NO_LOCK:
                    self._watching_for_cuts(primals)
            # Without a watched run, any result may depend on any input.
            cautious = cuts.Findings(cuts.paths_in(graph), [{cuts.Way.ANY: -1}] * len(graph.exits))
            self._findings.setdefault(outline.cut_pattern, cautious)
        findings = self._findings[outline.cut_pattern]
        if (cut := findings.cut_among(program.wrt, outputs)) is None:
            return
        function = signature.function
        argument = signature.inputs.operands[cut.input].label
        result = signature.result_label(cut.output)
        if any(findings.paths):
            fault = f"{result} depends on {argument}, but torch sees no path between them, so that"
        else:
            fault = f"torch sees no path from {function.name}'s arguments to its results, so its"
        message = (
            f"{fault} derivative is zero. {cut.way.value} If zero is right, use "
            "jax.lax.stop_gradient."
        )
        warn_once(function, message, DerivativeWarning)

    def record_for_higher_order(self, program: Derivative, primals: Sequence[Tensor]) -> Graph:
        """Records the graph for a derivative that will be differentiated in its turn.

        The search is a dispatch mode, under which torch picks other kernels. So the search gets a
        run of its own, if the graph has a new Function, unless that would repeat a side effect.
        """
        signature, graph = self._signature, None
        if may_repeat(signature) or self._searched is not None:
            graph, _ = self.record(primals)
            if {node.name() for node in graph.functions} <= (self._searched or set()):
                return graph
            if not may_repeat(signature):
                self._searched = None
                return graph
        search = intermediates.HiddenValues(primals, self._known.policy.check_constant_backward)
        searched = self._new_graph()
        searched.record(under([lambda: search], self._step), primals, portable=False)
        outputs = program.sources if program.reverse else program.targets
        adjoint = functools.partial(searched.adjoint, outputs, program.wrt, False, higher=False)
        backward = under(modes_for(signature, self._context, is_backward=True), adjoint)
        with searched.attached(primals):
            faulty = searched.functions and search.faulty_backward(searched, backward)
        if faulty:
            message = (
                f"{signature.function.name} uses a value that has no history in {faulty}. Higher "
                "derivatives take that value for a constant, as they do in torch, but it depends "
                "on the inputs, so they lack a term. Save only the Function's inputs and outputs, "
                "and compute the rest from them in its backward, with torch operators."
            )
            warn_once(signature.function, message, DerivativeWarning, topic=faulty)
        self._searched = {node.name() for node in searched.functions}.union(self._searched or ())
        return graph or searched

    def _warn_of_constant_backward(self, node_name: str) -> None:
        function = self._signature.function
        message = (
            f"{function.name} computes outside torch, and torch sees no path from its inputs "
            f"to the result of {node_name}. Higher derivatives take that Function to be linear. If "
            "it is not, write its backward with torch operators."
        )
        warn_once(function, message, DerivativeWarning, topic=node_name)
