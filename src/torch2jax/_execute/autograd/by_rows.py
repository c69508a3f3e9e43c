"""Forward mode from reverse mode alone: each backward pass gives one row of the Jacobian."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from . import linearity
from .graph import Graph

Pull = Callable[[Sequence[Tensor]], list[Tensor]]
# An adaptive solver's backward pass is linear only to within the solver's own tolerance.
_TOLERANCE = 0.03


def pass_count(graph: Graph, outputs: Sequence[int], batch_axes: int) -> int:
    types = (graph.outline.output_types[j] for j in outputs if graph.outline.has_path[j])
    return sum(t.shape[batch_axes:].numel() * (1 + t.dtype.is_complex) for t in types)


def push(
    graph: Graph,
    inputs: Sequence[int],
    outputs: Sequence[int],
    tangents: Sequence[Tensor],
    stack_axes: int,
    batch_axes: int,
) -> list[Tensor]:
    """The tangents of `outputs`.

    Every input and output starts with `batch_axes` axes of independent rows, so one pass serves an
    element of each row. Before those, the tangents have `stack_axes` axes that all share the
    passes.
    """
    leading = tangents[0].shape[: stack_axes + batch_axes]
    probes = [probe.detach() for probe in graph.probes(outputs)]

    def along_tangents(gradients: Sequence[Tensor]) -> Tensor:
        """In JAX's convention, Re(u . Jt) = Re(pull(u) . t), with no conjugates."""
        products = ((g * t).real for g, t in zip(gradients, tangents, strict=True))
        return sum(p.unsqueeze(-1).flatten(len(leading)).sum(-1) for p in products)  # type: ignore[return-value]

    results = []
    for j, probe in zip(outputs, probes, strict=True):
        pull = graph.pull([j], inputs, create_graph=False, reuse=True)
        result = probe.new_zeros(*leading, probe.shape[batch_axes:].numel())
        if graph.outline.has_path[j]:
            for element, unit, gradients in _rows(pull, probe, batch_axes):
                result[..., element] += along_tangents(gradients) / unit
        results.append(result.reshape((*leading, *probe.shape[batch_axes:])))
    return results


def _rows(pull: Pull, probe: Tensor, batch_axes: int) -> Iterator[tuple[int, complex, list]]:
    """Each element of a result, 1 or i, and the gradients for that cotangent at that element.

    The rows are the Jacobian's only if the backward pass is linear. Then, weighted by any `probe`,
    they add up to its gradient. The probe is large and negative, which a pass that clips would
    show.
    """
    count = probe.shape[batch_axes:].numel()
    weights = -8 * probe.real.reshape(*probe.shape[:batch_axes], count)
    error = pull([weights.reshape(probe.shape).to(probe.dtype)])
    scale = [t.abs() for t in error]
    for element in range(count):
        for unit in (1, 1j) if probe.is_complex() else (1,):
            cotangent = probe.new_zeros(weights.shape)
            cotangent[..., element].fill_(unit)
            gradients = pull([cotangent.reshape(probe.shape)])
            yield element, unit, gradients
            for k, gradient in enumerate(gradients if unit == 1 else ()):
                weight = weights[..., element][(..., *[None] * (gradient.dim() - batch_axes))]
                error[k], scale[k] = (
                    error[k] - weight * gradient,
                    scale[k] + (weight * gradient).abs(),
                )
    for difference, size in zip(error, scale, strict=True):
        if difference.abs().sum(dtype=torch.float64) > _TOLERANCE * size.sum(dtype=torch.float64):
            raise linearity.NotLinear(
                "Its backward pass is not linear in the gradient that it receives, so it defines "
                "no forward mode. Give the Function a jvp method."
            )
