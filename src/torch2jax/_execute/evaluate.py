"""Evaluates a program on tensors. A derivative evaluates the program inside it, under autograd."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._base.warn import warn_once
from .._compat import torch_api
from .._modes import locks
from .._observe.learned import learned
from .._program.program import Derivative, Level, Program, axes_of
from ..errors import DerivativeWarning, MissingDerivative
from . import vmap
from .autograd.graph import Graph
from .context import RunContext
from .invoke import invoke, like_forward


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
    primals, vectors = tensors[:n], tensors[n:]
    try:
        results = _by_any_graph(program, primals, vectors, context, graph)
    except (RuntimeError, MissingDerivative) as error:
        if program.reverse or program.order > 1 or not lacks_derivative(error):
            raise
        results = _by_dual_numbers(program, primals, vectors, context, error)
    return [vmap.arrange(t, layout, every, sizes) for t in results]


def _stack_of_vectors(program: Derivative) -> list[Level]:
    """The levels over vectors alone, for a function that takes only the vectors."""
    every_vector = (True,) * len(program.sources)
    return [Level(program.levels[k].size, every_vector) for k in program.vector_levels]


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
    return vmap.vectorised_else_looped(
        signature,
        (program.structure(), "graph"),
        lambda: _by_graph(program, primals, vectors, context, graph),
        lambda: _by_graph(program, primals, vectors, context._replace(looped=True), None),
    )


def _by_graph(
    program: Derivative,
    primals: list[Tensor],
    vectors: list[Tensor],
    context: RunContext,
    graph: Graph | None,
) -> list[Tensor]:
    if graph is None:
        graph, deeper = Graph(program.wrt), context.with_passes(program.passes)
        graph.record(lambda xs: evaluate(program.primal, xs, deeper), primals, portable=False)
    stack = _stack_of_vectors(program)
    _warn_of_hidden_paths(program, graph)
    higher = program.order > 1 or context.passes + program.passes > 1
    with graph.attached(primals), like_forward(program.signature, context, higher):
        linear_map = graph.pull if program.reverse else graph.push
        apply = linear_map(program.sources, program.targets, context.passes > 0, reuse=bool(stack))
        if not stack:
            return apply(vectors)
        return vmap.vectorised_else_looped(
            program.signature,
            program.structure(),
            lambda: vmap.vectorised(apply, stack, vectors),
            lambda: vmap.looped(apply, stack, vectors),
        )


def _warn_of_hidden_paths(program: Derivative, graph: Graph) -> None:
    """autograd takes whatever it cannot see for a constant, which would be a silent zero."""
    function = program.signature.function
    if program.order == 1 and graph.is_empty:
        message = (
            f"torch sees no path from {function.name}'s arguments to its results, so its "
            "derivative is zero. detach, no_grad and NumPy all cut that path: write a "
            "torch.autograd.Function instead. If zero is right, use jax.lax.stop_gradient."
        )
        warn_once(function, message, DerivativeWarning)

    def on_constant(node_name: str) -> None:
        message = (
            f"{function.name} computes outside torch, and torch sees no path from its inputs "
            f"to the result of {node_name}. Higher derivatives take that Function to be linear. If "
            "it is not, write its backward with torch operators."
        )
        warn_once(function, message, DerivativeWarning)

    if learned[program.signature].policy.check_constant_backward:
        graph.on_constant = on_constant


def _by_dual_numbers(
    program: Derivative,
    primals: list[Tensor],
    vectors: list[Tensor],
    context: RunContext,
    cause: Exception,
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

    try:
        return vmap.looped(apply, _stack_of_vectors(program), vectors)
    except RuntimeError as error:
        raise MissingDerivative(f"{cause} torch's own forward mode failed too: {error}") from None
