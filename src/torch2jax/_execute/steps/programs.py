"""Builds the step for any program. A derivative runs the program inside it, under autograd."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..._base.warn import warn_once
from ..._compat import torch_api
from ..._modes import locks, randomness
from ..._observe.learned import learned
from ..._program.program import Derivative, Level, Program, axes_of
from ...errors import MissingDerivative, PerformanceWarning
from ..autograd import by_rows
from ..autograd.graph import Graph, Outline
from ..autograd.linearity import NotLinear
from ..checks import late_writes
from ..context import Run, RunContext
from . import vmap
from .call import CallStep, is_routed, like_forward
from .loops import Choice
from .recording import Recorder

_MANY_PASSES = 16


def step_for(program: Program, context: RunContext) -> Run:
    if isinstance(program, Derivative):
        return DerivativeStep(program, context).run
    if program.levels:
        return vmap.MappedStep(program, context).run
    return CallStep(program.signature, context).run


def evaluate(program: Program, operands: Sequence[Tensor], context: RunContext) -> list[Tensor]:
    """Runs a program with steps that are used only once."""
    return step_for(program, context)(operands)


def lacks_derivative(error: Exception) -> bool:
    is_torchs = isinstance(error, RuntimeError) and torch_api.lacks_derivative(error)
    return is_torchs or isinstance(error, MissingDerivative)


class DerivativeStep:
    """Takes a derivative by the cheapest method that the function's operators allow."""

    def __init__(self, program: Derivative, context: RunContext) -> None:
        self._program, self._context, self._primal_count = program, context, program.primal_count
        self._by_graph = _ByGraph(program, context)
        self._is_first_forward = not program.reverse and program.order == 1
        self._needs_rows = False  # Only `_by_rows` has worked for this forward derivative.

        # The axes over vectors alone go first, since they are mapped over outside the one graph.
        # The axes over primals follow, since `program.primal` maps over those itself.
        self._every = list(range(len(program.levels)))
        moving = [k for k in self._every if k not in program.vector_levels]
        self._layout = program.vector_levels + moving
        # For each operand in another layout: its index, the axes that it has, and those it needs.
        self._rearranged = []
        for i in range(len(program.inputs)):
            want = [k for k in self._layout if program.broadcast_levels[k].mask[i]]
            if (have := axes_of(program.levels, i)) != want:
                self._rearranged.append((i, have, want))

        self._choice = None
        call = program.primal
        has_rows = bool(call.levels or call.inner_levels)
        if (
            has_rows
            and not context.looped
            and program.signature.function.options.vmap_method is None
        ):
            while isinstance(call, Derivative):
                call = call.primal
            remedy = functools.partial(vmap.remedy_for_rows, program.signature, call.levels)
            self._choice = Choice(program.signature, context, remedy, around_backward=True)
            self._row_count = math.prod(level.size for level in call.levels)

    def run(self, operands: Sequence[Tensor], graph: Graph | None = None) -> list[Tensor]:
        """`graph` is that of the derivative's primal, if the forward call has left one."""
        program, count = self._program, self._primal_count
        if program.reverse and not program.levels and self._choice is None:  # A plain gradient.
            return self._by_graph.run(operands[:count], operands[count:], graph)
        tensors = list(operands)
        sizes = vmap.local_sizes(program.levels, operands) if self._rearranged else []
        for i, have, want in self._rearranged:
            tensors[i] = vmap.arrange(tensors[i], have, want, sizes)
        method = self._by_any_forward_mode if self._is_first_forward else self._by_any_graph
        results = method(tensors[:count], tensors[count:], graph)
        if self._layout == self._every:
            return results
        return [vmap.arrange(t, self._layout, self._every, sizes) for t in results]

    def _by_any_graph(
        self, primals: list[Tensor], vectors: list[Tensor], graph: Graph | None
    ) -> list[Tensor]:
        """Some graphs that `torch.vmap` builds cannot run backward, such as a checkpoint's.

        The derivative is then taken again, from a graph that a loop has built.
        """
        if self._choice is None:
            return self._by_graph.run(primals, vectors, graph)
        return self._choice.run(
            lambda: self._by_graph.run(primals, vectors, graph),
            lambda: self._by_looped_graph.run(primals, vectors, None),
            self._row_count,
        )

    @functools.cached_property
    def _by_looped_graph(self) -> "_ByGraph":
        return _ByGraph(self._program, self._context._replace(looped=True))

    def _by_any_forward_mode(
        self, primals: list[Tensor], vectors: list[Tensor], graph: Graph | None
    ) -> list[Tensor]:
        if self._needs_rows:
            return self._by_rows(primals, vectors)
        try:
            return self._by_any_graph(primals, vectors, graph)
        except (RuntimeError, MissingDerivative) as error:
            if not lacks_derivative(error):
                raise
            # The results of `_by_rows` have no graph, so they cannot be differentiated again.
            may_use_rows = not (self._context.passes or isinstance(error, NotLinear))
            cause = str(error)
        try:
            return self._by_dual_numbers(primals, vectors)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            if not may_use_rows:
                message = f"{cause} torch's own forward mode failed too: {error}"
                raise MissingDerivative(message) from None
        results = self._by_rows(primals, vectors)
        self._needs_rows = True
        return results

    def _by_dual_numbers(self, primals: list[Tensor], vectors: list[Tensor]) -> list[Tensor]:
        """torch's own forward mode, for operators that have it but have no double backward."""
        program, by_graph = self._program, self._by_graph
        primal_step = step_for(program.primal, self._context.with_passes(2))

        def apply(tangents: Sequence[Tensor]) -> list[Tensor]:
            duals = list(primals)
            with locks.PROCESS_LOCK, forward_ad.dual_level():  # torch has one level per process.
                for i, tangent in zip(program.sources, tangents, strict=True):
                    # A custom operator silently drops the tangent of a primal without this flag.
                    primal = primals[i].clone().requires_grad_().clone()
                    duals[i] = forward_ad.make_dual(primal, tangent.clone())
                outputs = primal_step(duals)
                randomness.take_latest()  # No backward pass will continue these draws.
                pairs = [forward_ad.unpack_dual(outputs[j]) for j in program.targets]
            return [torch.zeros_like(value) if t is None else t for value, t in pairs]

        if not by_graph.stack:
            return apply(vectors)
        results = vmap.looped(apply, by_graph.stack, vectors)
        by_graph.choice.report("it needs torch's own forward mode", by_graph.count(vectors))
        return results

    def _by_rows(self, primals: list[Tensor], vectors: list[Tensor]) -> list[Tensor]:
        """One backward pass for each element of the results, for a Function that has nothing else.

        The rows of a `vmap` share those passes. As in reverse mode, each row then needs its own
        copy of every input that is differentiated, or it would get the sum of all rows' gradients.
        """
        program, context = self._program, self._context
        if context.traced:
            raise RuntimeError("Forward mode of a Function that has only reverse mode needs data.")
        levels, stack = program.primal.levels, list(range(-len(program.vector_levels), 0))
        every, sizes = list(range(len(levels))), vmap.local_sizes(levels, primals)
        for k, i in enumerate(program.sources):
            have = axes_of(levels, i)
            primals[i] = vmap.arrange(primals[i], have, every, sizes)
            vectors[k] = vmap.arrange(vectors[k], stack + have, stack + every, sizes)
        reverse, recorder = self._reverse_for_rows
        graph = recorder.graph_for(reverse, primals, context, None)
        with graph.attached(primals), like_forward(program.signature, context, higher=True):
            results = by_rows.push(
                graph, program.sources, program.targets, vectors, len(stack), len(every)
            )
        if (passes := by_rows.pass_count(graph, program.targets, len(every))) > _MANY_PASSES:
            function = program.signature.function
            names = ", ".join(sorted({node.name() for node in graph.opaque_nodes})) or "an operator"
            message = (
                f"Forward mode of {function.name} takes {passes} backward passes, one for each "
                f"element of its results, because {names} has only reverse mode. Use jax.grad or "
                "jax.vjp, return fewer elements, or give the Function a jvp method."
            )
            warn_once(function, message, PerformanceWarning, topic="reverse only")
        return results

    @functools.cached_property
    def _reverse_for_rows(self) -> tuple[Derivative, Recorder]:
        program = self._program
        levels = tuple(
            Level(size, tuple(mapped or i in program.sources for i, mapped in enumerate(mask)))
            for size, mask in program.primal.levels
        )
        separate = dataclasses.replace(program.primal, levels=levels)
        reverse = Derivative(separate, program.targets, program.sources, reverse=True)
        # A graph that goes backward many times needs the plain kernels of one that goes back twice.
        deeper = self._context.with_passes(2)
        return reverse, Recorder(separate, step_for(separate, deeper), reverse.wrt, deeper)


class _ByGraph:
    """Takes a derivative from the autograd graph of its primal, for all its vectors."""

    def __init__(self, program: Derivative, context: RunContext) -> None:
        signature, every_vector = program.signature, (True,) * len(program.sources)
        self._program, self._context, self._known = program, context, learned[signature]
        self._is_higher = program.order > 1 or context.passes + program.passes > 1
        # A policy for which the backward pass needs no mode, which spares the cost of asking.
        needs_modes = self._is_higher or is_routed(signature, self._known.policy, context)
        self._plain_policy = None if needs_modes else self._known.policy
        self._checked: Outline | None = None  # The outline that last passed the checks for cuts.
        self._buffers = late_writes.buffers_of(signature)
        self._recorders: dict[tuple[int, ...], Recorder] = {}  # By the inputs that a graph has.
        # The levels over vectors alone, for a function that takes only the vectors.
        self.stack = [Level(program.levels[k].size, every_vector) for k in program.vector_levels]
        self.choice = Choice(signature, context, order=program.order)

    def count(self, vectors: Sequence[Tensor]) -> int:
        return vectors[0].shape[: len(self.stack)].numel()

    def run(
        self, primals: Sequence[Tensor], vectors: Sequence[Tensor], graph: Graph | None
    ) -> list[Tensor]:
        program, context = self._program, self._context
        if graph is not None and graph.outline is self._checked:
            # Most small gradients need no mode, no generator and no buffer of XLA's.
            is_plain = self._known.policy is self._plain_policy and graph.draws is None
            if is_plain and graph.is_self_contained:
                return graph.backward(program.sources, program.targets, vectors, False, False)
        wrt = program.wrt if graph is None else graph.wrt
        if wrt not in self._recorders:
            deeper = context.with_passes(program.passes)
            step = step_for(program.primal, deeper)
            self._recorders[wrt] = Recorder(program.primal, step, wrt, deeper)
        graph = self._recorders[wrt].graph_for(program, primals, context, graph)
        self._checked = graph.outline
        with graph.attached(primals):
            if self._known.policy is self._plain_policy:
                results = self._apply(graph, vectors)
            else:
                with like_forward(program.signature, context, self._is_higher):
                    results = self._apply(graph, vectors)
            if self._buffers is not None:
                self._buffers.after_backward()
        return results

    def _apply(self, graph: Graph, vectors: Sequence[Tensor]) -> list[Tensor]:
        program, stack = self._program, self.stack
        linear_map = graph.pull if program.reverse else graph.push
        apply = linear_map(program.sources, program.targets, self._context.passes > 0, bool(stack))
        if not stack:
            return apply(vectors)
        return self.choice.run(
            lambda: vmap.vectorised(apply, stack, vectors),
            lambda: vmap.looped(apply, stack, vectors),
            self.count(vectors),
        )
