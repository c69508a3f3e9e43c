"""Evaluates a program on tensors. A derivative evaluates the program inside it, under autograd."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._base.side_table import SideTable
from .._base.warn import warn_once
from .._compat import torch_api
from .._modes import locks
from .._program.program import Derivative, Level, Program, axes_of
from ..errors import MissingDerivative, PerformanceWarning
from . import loops, recording, vmap
from .autograd import by_rows
from .autograd.checks import NotLinear
from .autograd.graph import Graph
from .context import RunContext
from .invoke import invoke, like_forward
from .statistics import rows_key, vectors_key

_MANY_PASSES = 16
# The forward derivatives for which only backward passes have worked.
_reverse_only: SideTable[set[Any]] = SideTable("reverse only", lambda _: set())


def evaluate(
    program: Program, operands: Sequence[Tensor], context: RunContext, graph: Graph | None = None
) -> list[Tensor]:
    """`graph` is that of a derivative's primal, if the forward call has left one."""
    if isinstance(program, Derivative):
        return _derivative(program, operands, context, graph)
    if program.levels:
        return vmap.run_batched(program.signature, program.levels, operands, context)
    return invoke(program.signature, operands, context)


def lacks_derivative(error: Exception) -> bool:
    return isinstance(error, MissingDerivative) or torch_api.lacks_derivative(error)


def _derivative(
    program: Derivative, operands: Sequence[Tensor], context: RunContext, graph: Graph | None
) -> list[Tensor]:
    # The axes over vectors alone go first, since they are mapped over outside the one graph. The
    # axes over primals follow, since `program.primal` maps over those itself.
    every, n = list(range(len(program.levels))), program.primal_count
    layout = program.vector_levels + [k for k in every if k not in program.vector_levels]
    sizes = vmap.local_sizes(program.levels, operands)
    tensors = list(operands)
    if program.levels:
        for i, tensor in enumerate(operands):
            want = [k for k in layout if program.broadcast_levels[k].mask[i]]
            tensors[i] = vmap.arrange(tensor, axes_of(program.levels, i), want, sizes)
    method = _by_any_graph if program.reverse or program.order > 1 else _by_any_forward_mode
    results = method(program, tensors[:n], tensors[n:], context, graph)
    return [vmap.arrange(t, layout, every, sizes) for t in results]


def _stack_of_vectors(program: Derivative) -> list[Level]:
    """The levels over vectors alone, for a function that takes only the vectors."""
    every_vector = (True,) * len(program.sources)
    return [Level(program.levels[k].size, every_vector) for k in program.vector_levels]


def _choice_for_vectors(program: Derivative, vectors: list[Tensor]) -> loops.Choice:
    rows = vectors[0].shape[: len(program.vector_levels)].numel()
    return loops.Choice(program.signature, vectors_key(program), rows, of_derivative=True)


def _by_any_graph(
    program: Derivative,
    primals: list[Tensor],
    vectors: list[Tensor],
    context: RunContext,
    graph: Graph | None,
) -> list[Tensor]:
    """Some graphs that `torch.vmap` builds cannot run backward, such as a checkpoint's.

    The derivative is then taken again, from a graph that a loop has built.
    """
    signature, primal = program.signature, program.primal
    has_choice = not context.looped and signature.function.options.vmap_method is None
    if not (has_choice and (primal.levels or primal.inner_levels)):
        return _by_graph(program, primals, vectors, context, graph)
    while isinstance(primal, Derivative):
        primal = primal.primal
    choice = loops.Choice(
        signature,
        rows_key(primal.levels, differentiated=True),
        rows=math.prod(level.size for level in primal.levels),
        remedy=functools.partial(vmap.remedy_for_rows, signature, primal.levels),
    )
    return choice.run(
        lambda: _by_graph(program, primals, vectors, context, graph),
        lambda: _by_graph(program, primals, vectors, context._replace(looped=True), None),
        derivative=program.structure(),
    )


def _by_graph(
    program: Derivative,
    primals: list[Tensor],
    vectors: list[Tensor],
    context: RunContext,
    graph: Graph | None,
) -> list[Tensor]:
    graph = recording.graph_for(evaluate, program, primals, context, graph)
    stack = _stack_of_vectors(program)
    higher = program.order > 1 or context.passes + program.passes > 1
    with graph.attached(primals), like_forward(program.signature, context, higher):
        linear_map = graph.pull if program.reverse else graph.push
        apply = linear_map(program.sources, program.targets, context.passes > 0, reuse=bool(stack))
        if not stack:
            return apply(vectors)
        return _choice_for_vectors(program, vectors).run(
            lambda: vmap.vectorised(apply, stack, vectors),
            lambda: vmap.looped(apply, stack, vectors),
        )


def _by_any_forward_mode(
    program: Derivative,
    primals: list[Tensor],
    vectors: list[Tensor],
    context: RunContext,
    graph: Graph | None,
) -> list[Tensor]:
    """A first derivative in forward mode, by the cheapest method that its operators allow."""
    may_use_rows = not context.passes  # They come with no graph of their own.
    if may_use_rows and program.structure() in _reverse_only[program.signature]:
        return _by_rows(program, primals, vectors, context)
    try:
        return _by_any_graph(program, primals, vectors, context, graph)
    except (RuntimeError, MissingDerivative) as error:
        if not lacks_derivative(error):
            raise
        cause, may_use_rows = str(error), may_use_rows and not isinstance(error, NotLinear)
    try:
        return _by_dual_numbers(program, primals, vectors, context)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        if not may_use_rows:
            message = f"{cause} torch's own forward mode failed too: {error}"
            raise MissingDerivative(message) from None
    results = _by_rows(program, primals, vectors, context)
    _reverse_only[program.signature].add(program.structure())
    return results


def _by_dual_numbers(
    program: Derivative, primals: list[Tensor], vectors: list[Tensor], context: RunContext
) -> list[Tensor]:
    """torch's own forward mode, for operators that have it but have no double backward."""

    def apply(tangents: Sequence[Tensor]) -> list[Tensor]:
        duals = list(primals)
        with locks.PROCESS_LOCK, forward_ad.dual_level():  # torch has one level per process.
            for i, tangent in zip(program.sources, tangents, strict=True):
                # Unless it requires grad, a custom operator drops the tangent with no error.
                primal = primals[i].clone().requires_grad_().clone()
                duals[i] = forward_ad.make_dual(primal, tangent.clone())
            outputs = evaluate(program.primal, duals, context.with_passes(2))
            pairs = [forward_ad.unpack_dual(outputs[j]) for j in program.targets]
        return [torch.zeros_like(value) if t is None else t for value, t in pairs]

    stack = _stack_of_vectors(program)
    if not stack:
        return apply(vectors)
    return _choice_for_vectors(program, vectors).loop(
        lambda: vmap.looped(apply, stack, vectors), "it needs torch's own forward mode"
    )


def _by_rows(
    program: Derivative, primals: list[Tensor], vectors: list[Tensor], context: RunContext
) -> list[Tensor]:
    """One backward pass for each element of the results, for a Function that has nothing else.

    The rows of a `vmap` share those passes. As in reverse mode, each row then needs its own copy of
    every input that is differentiated, or it would get the sum of all the rows' gradients.
    """
    if context.traced:
        raise RuntimeError("Forward mode of a Function that has only reverse mode needs data.")
    primal, stack = program.primal, list(range(-len(program.vector_levels), 0))
    every, sizes = list(range(len(primal.levels))), vmap.local_sizes(primal.levels, primals)
    primals, vectors = list(primals), list(vectors)
    for k, i in enumerate(program.sources):
        have = axes_of(primal.levels, i)
        primals[i] = vmap.arrange(primals[i], have, every, sizes)
        vectors[k] = vmap.arrange(vectors[k], stack + have, stack + every, sizes)
    levels = tuple(
        Level(size, tuple(mapped or i in program.sources for i, mapped in enumerate(mask)))
        for size, mask in primal.levels
    )
    separate = dataclasses.replace(primal, levels=levels)
    reverse = Derivative(separate, program.targets, program.sources, reverse=True)
    # A graph that goes backward many times needs the plain kernels of one that goes back twice.
    recorder = recording.Recorder(evaluate, separate, reverse.wrt, context.with_passes(2))
    graph = recording.graph_for(evaluate, reverse, primals, context, recorder.record(primals)[0])
    with graph.attached(primals), like_forward(program.signature, context, higher=True):
        results = by_rows.push(
            graph, program.sources, program.targets, vectors, len(stack), len(every)
        )
    if (passes := by_rows.pass_count(graph, program.targets, len(every))) > _MANY_PASSES:
        function = program.signature.function
        names = ", ".join(sorted({node.name() for node in graph.opaque_nodes})) or "an operator"
        message = (
            f"Forward mode of {function.name} takes {passes} backward passes, one for each element "
            f"of its results, because {names} has only reverse mode. Use jax.grad or jax.vjp, "
            "return fewer elements, or give the Function a jvp method."
        )
        warn_once(function, message, PerformanceWarning, topic="reverse only")
    return results
