"""Checks hand-written backward passes before anything relies on their derivatives.

autograd takes whatever it cannot see for a constant, which would be a silent zero.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat import autograd_api, torch_api
from ...errors import MissingDerivative
from ..checks import dataflow

Gradients = Sequence[Tensor | None]
TRACED_LINEARITY = "A backward pass must be linear."  # The message that marks the traced check.
_NONLINEAR_HOOK = (
    "A hook changes a gradient in a way that is not linear or that autograd cannot follow, as "
    "clipping does, so the backward pass defines no forward mode. Clip the gradient in JAX instead."
)


class NotLinear(MissingDerivative):
    """A backward pass is not linear in its cotangents, so it is the transpose of nothing."""


def nodes_between(starts: Iterable[Any], stops: Iterable[Any]) -> set[Any]:
    """The autograd nodes that lead to `starts`, as far back as `stops`."""
    ends, pending = set(stops), list(starts)
    found = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found.add(node)
            pending += [] if node in ends else [before for before, _ in node.next_functions]
    return found


def is_opaque(node: Any) -> bool:
    """Whether its backward is hand-written or sparse, and so may leave the graph with no error."""
    name = node.name()
    if name.startswith("GeneratedBackwardFor_torch2jax_"):  # Fusion's own recurrent layer.
        return False
    return torch_api.is_python_node(node) or "CppNode" in name or "Sparse" in name


def irregular(likes: Sequence[Tensor]) -> list[Tensor]:
    """Cotangents that nothing cancels, as subtracting a mean would cancel constant ones."""
    generator = torch.Generator().manual_seed(0)
    draws = (
        torch.empty(t.shape, device="cpu").uniform_(0.5, 1.5, generator=generator) for t in likes
    )
    return [values.to(t) for values, t in zip(draws, likes, strict=True)]


@contextlib.contextmanager
def checked(
    nodes: Iterable[Any], transposing: bool, on_constant: Callable[[str], None] | None, traced: bool
) -> Iterator[None]:
    """Checks the backward pass that runs inside, which must create a graph.

    With `transposing` each backward must be linear. `on_constant` gets the name of a backward that
    does not depend on its forward's inputs. `traced` says that the tensors have no data.
    """

    def hook_for(node: Any) -> Callable[[Gradients, Gradients], None]:
        def hook(produced: Gradients, received: Gradients) -> None:
            given = [t for t in received if t is not None and t.requires_grad]
            made = [t for t in produced if t is not None]
            if not given:
                return
            _require_graph(node, made)
            made = [t for t in made if t.requires_grad]
            if made and torch_api.is_python_node(node):
                if transposing and not _is_linear(made, given, traced):
                    raise NotLinear(
                        f"{node.name()} is not linear in the gradient that it receives, so it "
                        "defines no forward mode. Give the Function a jvp method."
                    )
                if on_constant and not _depends_on_inputs(node, made, given):
                    on_constant(node.name())

        return hook

    with contextlib.ExitStack() as hooks:
        for node in nodes:
            hooks.enter_context(autograd_api.uncounted(node.register_hook(hook_for(node))))
        yield


def _require_graph(node: Any, made: Sequence[Tensor]) -> None:
    for t in made:
        lost = not t.requires_grad and (t.layout != torch.strided or t.any())
        if lost or torch_api.is_refusal(t.grad_fn):
            remedy = (
                "Write that backward with torch operators, without once_differentiable or detach."
                if torch_api.is_python_node(node)
                else "Use dense tensors and torch's own operators there."
            )
            raise MissingDerivative(f"{node.name()} is not itself differentiable. {remedy}")


def require_linear_hooks(
    backward: Callable[[Sequence[Tensor]], list[Tensor]],
    probes: Sequence[Tensor],
    pulled: Sequence[Tensor],
    traced: bool,
) -> None:
    """Checks a whole backward pass B, which has made `pulled` of `probes`.

    A hook has no node to check. But a linear B has B(-2u) = -2B(u), and without rounding errors,
    which shows a hook that clips even one element.
    """
    if not _is_linear(pulled, probes, traced):
        raise NotLinear(_NONLINEAR_HOOK)
    if traced:
        return
    doubled = backward([-2 * probe.detach() for probe in probes])
    for once, twice in zip(pulled, doubled, strict=True):
        if once.numel():
            error = (twice + 2 * once.detach()).abs().nan_to_num(0, 0).max()
            scale = twice.abs().nan_to_num(0, 0).max()
            # A GPU may add in another order each time.
            if error > min(256 * torch.finfo(once.dtype).eps, 0.02) * scale:
                raise NotLinear(_NONLINEAR_HOOK)


def _is_linear(made: Sequence[Tensor], given: Sequence[Tensor], traced: bool) -> bool:
    """A linear map B has <B(g), r> = <g, B'(r)>. One that clips or normalises does not."""
    if any(t.layout != torch.strided or t.is_complex() for t in (*made, *given)):
        return True
    roots = [t for t in made if t.requires_grad]

    def transposed(seeds: Sequence[Tensor]) -> Gradients:
        if not roots:
            return [None] * len(given)
        return torch.autograd.grad(roots, given, seeds, retain_graph=True, allow_unused=True)

    if traced and not (len(roots) == len(made) and _ignores(given, roots, transposed)):
        raise RuntimeError("Only data can show whether this backward pass is linear.")
    pulled = transposed([t.detach().sign() for t in roots])
    terms = [g.detach().double() * p for g, p in zip(given, pulled, strict=True) if p is not None]
    terms += [-t.detach().double().abs() for t in made]
    error, scale = (sum(f(t).sum() for t in terms) for f in (torch.positive, torch.abs))
    noise = sum(torch.finfo(g.dtype).eps * g.detach().double().abs().sum() for g in given)
    limit: Any = 0.03 * scale + 4 * noise  # bfloat16 must pass, and so must NaN.
    failed: Any = abs(error) > limit
    if traced:  # `g.sign()` has passed so far. So the test with data becomes a part of the graph.
        torch_api.aten._assert_async.msg(~failed, TRACED_LINEARITY)
        return True
    return not failed


def _ignores(
    given: Sequence[Tensor], made: Sequence[Tensor], transposed: Callable[..., Gradients]
) -> bool:
    """The test without data: the transpose of a linear B reads nothing that depends on g.

    Of the values that B has computed, those that depend on g are the ones whose history says so.
    """
    starts = {t.grad_fn or torch.autograd.graph.get_gradient_edge(t).node for t in given}

    def depends(tensor: Tensor) -> bool:
        is_given = any(tensor is t for t in given)
        return is_given or bool(starts & nodes_between([tensor.grad_fn], starts))

    seeds = [torch.ones_like(t) for t in made]
    with dataflow.Reads(depends) as reads:
        transposed(seeds)
    return not reads.found


def _depends_on_inputs(node: Any, made: Sequence[Tensor], given: Sequence[Tensor]) -> bool:
    forward = {node, *(before for before, _ in node.next_functions)}
    stops = forward | {t.grad_fn for t in given}
    return bool(forward & nodes_between((t.grad_fn for t in made), stops))
