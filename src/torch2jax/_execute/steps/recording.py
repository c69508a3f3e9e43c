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
from .call import like_forward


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
        self._cleared: Outline | None = None  # The last outline that `_warn_of_cuts` has seen.
        # The Functions that have been checked, by which of the primals required a gradient.
        self._functions: dict[tuple[bool, ...], set[str]] = {}

    def record(
        self, operands: Sequence[Tensor], portable: bool = False, like: Outline | None = None
    ) -> tuple[Graph, list[Tensor]]:
        """The graph and the outputs. The arguments are those of `Graph.record`."""
        if self._watches_next_run:
            return self._watching_for_cuts(operands, portable)
        graph = Graph(self._wrt, self._known.policy.compiled, self._context.traced)
        outputs = graph.record(self._step, operands, portable, like)
        if graph.outline is not like:
            graph.outline.findings = self._findings.get(graph.outline.cut_pattern)
        return graph, outputs

    def graph_for(
        self,
        program: Derivative,
        primals: Sequence[Tensor],
        context: RunContext,
        graph: Graph | None,
    ) -> Graph:
        """The checked graph for a derivative that runs in `context`.

        `graph` is the forward call's, or None to record one.
        """
        if graph is None and context.passes:
            graph = self._with_checked_functions(program, primals, context)
        elif graph is None:
            graph, _ = self.record(primals)
        if graph.outline is not self._cleared and program.order == 1:
            self._warn_of_cuts(program, primals, graph)
            self._cleared = graph.outline
        if graph.opaque_nodes or graph.may_have_hooks:  # The backward pass runs the user's code.
            inputs, policy = self._signature.inputs, self._known.policy
            if policy.check_constant_backward:
                graph.on_constant = self._warn_of_constant_backward
            if graph.draws is None and not (inputs.is_seeded or context.traced):
                # Generators without a seed warn if the backward pass draws.
                graph.draws = randomness.CallGenerators(inputs, policy, None, False)
        return graph

    def _under(
        self, mode: Any, operands: Sequence[Tensor], portable: bool = False
    ) -> tuple[Graph, list[Tensor]]:
        def run(tracked: Sequence[Tensor]) -> list[Tensor]:
            with mode:
                return self._step(tracked)

        graph = Graph(self._wrt, self._known.policy.compiled, self._context.traced)
        return graph, graph.record(run, operands, portable)

    def _watching_for_cuts(
        self, operands: Sequence[Tensor], portable: bool = False
    ) -> tuple[Graph, list[Tensor]]:
        flow = cuts.ValueFlow(operands, self._wrt, self._known.policy.closed_over)
        graph, outputs = self._under(flow, operands, portable)
        outline = graph.outline
        outline.findings = self._findings[outline.cut_pattern] = flow.findings(graph, outputs)
        self._watches_next_run = False
        return graph, outputs

    def _warn_of_cuts(self, program: Derivative, primals: Sequence[Tensor], graph: Graph) -> None:
        signature, outline = self._signature, graph.outline
        outputs = program.sources if program.reverse else program.targets
        findings = outline.findings or self._findings.get(outline.cut_pattern)
        if findings is None:  # No watched run has taken this path.
            if outline.reaches_an_input and all(outline.has_path[j] for j in outputs):
                return
            if may_repeat(signature):
                with locks.uncompiled() if self._known.policy.compiled else locks.NO_LOCK:
                    self._watching_for_cuts(primals)
            cautious = cuts.Findings.without_watching(graph)
            findings = self._findings.setdefault(outline.cut_pattern, cautious)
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

    def _with_checked_functions(
        self, program: Derivative, primals: Sequence[Tensor], context: RunContext
    ) -> Graph:
        """Records the graph for a derivative that will be differentiated in its turn.

        The search is a dispatch mode, under which torch picks other kernels. So the search gets a
        run of its own, if the graph has a Function at all, unless that would repeat a side effect.
        """
        signature, known = self._signature, self._functions
        key = tuple(t.requires_grad for t in primals)
        search = intermediates.HiddenValues(primals, self._known.policy.check_constant_backward)
        if may_repeat(signature) or key in known:
            graph, _ = self.record(primals)
            if {node.name() for node in graph.functions} <= known.get(key, set()):
                return graph
            if not may_repeat(signature):
                known.pop(key, None)  # The next call is searched.
                return graph
            searched, _ = self._under(search, primals)
        else:
            graph = searched = self._under(search, primals)[0]
        outputs = program.sources if program.reverse else program.targets
        backward = functools.partial(searched.adjoint, outputs, program.wrt, False, higher=False)
        faulty = None
        if searched.functions:
            with searched.attached(primals), like_forward(signature, context, higher=True):
                faulty = search.faulty_backward(searched, backward)
        if faulty:
            message = (
                f"{signature.function.name} uses a value that has no history in {faulty}. Higher "
                "derivatives take that value for a constant, as they do in torch, but it depends "
                "on the inputs, so they lack a term. Save only the Function's inputs and outputs, "
                "and compute the rest from them in its backward, with torch operators."
            )
            warn_once(signature.function, message, DerivativeWarning, topic=faulty)
        known.setdefault(key, set()).update(node.name() for node in searched.functions)
        return graph

    def _warn_of_constant_backward(self, node_name: str) -> None:
        function = self._signature.function
        message = (
            f"{function.name} computes outside torch, and torch sees no path from its inputs "
            f"to the result of {node_name}. Higher derivatives take that Function to be linear. If "
            "it is not, write its backward with torch operators."
        )
        warn_once(function, message, DerivativeWarning, topic=node_name)
