"""Traces a torch function to a graph of ATen operators."""

import dataclasses
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import torch_fx as compat
from .checks import Checks, Site
from .emit import has_rule
from .graph import Graph, Node, Value, flatten, needed_for, replace
from .guard import Guard
from .recorder import Recorder
from .untraceable import Untraceable


@dataclasses.dataclass(eq=False)
class Captured(Graph):
    """`constants` has the tensors that the function closes over and needs, each once."""

    constants: dict[Value, Tensor]
    # Closed-over tensors whose values it has built in, as when it takes a shape from a mask.
    inspected: tuple[Tensor, ...] = ()
    checks: tuple[Site, ...] = ()


def capture(function: Callable[..., Sequence[Tensor]], example_types: Sequence[Any]) -> Captured:
    """The graph of `function(*tensors)`, with no dead code.

    Each example type has a `shape` and a torch `dtype`. The function gets CPU tensors without data,
    which it may write to. It raises `Untraceable` if the graph would depend on their values, or if
    the function has an effect that a graph would lose.
    """
    captured = _trace(function, [Value.like(example) for example in example_types])
    _decompose(captured, {})
    return captured


def _trace(
    function: Callable[..., Any], inputs: list[Value], failing: Site | None = None
) -> Captured:
    checks = Checks(failing)
    with compat.distributions_unvalidated(lambda: checks.reach(ValueError)), compat.fake_tensors():
        recorder = Recorder(checks)
        tensors = [recorder.new_tensor(value) for value in inputs]
        try:
            with recorder, Guard(recorder):
                results = flatten(function(*tensors))
            outputs = replace(results, Tensor, recorder.read)
        except Exception as error:
            stack = traceback.extract_tb(error.__traceback__)
            reason = f"raises {type(error).__name__} on tensors without data ({error})"
            reason = error.reason if isinstance(error, Untraceable) else reason
            raise recorder.refusal or Untraceable.at(reason, stack) from error
        finally:
            recorder.restore_gradients()
    if recorder.refusal is not None:
        raise recorder.refusal
    nodes, values = needed_for(recorder.nodes, outputs, checks=True)
    literals = {value: t for value, t in recorder.literals.items() if value in values}
    constants = {value: t for value, t in recorder.constants.items() if value in values}
    inspected = tuple(recorder.constants[value] for value in recorder.inspected)
    return Captured(inputs, nodes, outputs, literals, constants, inspected, tuple(checks.sites))


def require_uncaught(function: Callable[..., Any], types: Sequence[Any], check: Site) -> None:
    """Raises `Untraceable` if the function carries on after this check has failed."""
    try:
        _trace(function, [Value.like(example) for example in types], check)
    except Untraceable as error:
        if not isinstance(error.__cause__, Untraceable | None):  # The function has raised.
            return
    stack = [traceback.FrameSummary(filename, line, "") for filename, line in check]
    raise Untraceable.at("catches the error that bad values would cause", stack)


def _decompose(graph: Graph, known: dict[str, Graph | None], open_ops: tuple = ()) -> None:
    """Gives `parts` to each node that has no rule, if all of the parts then have one.

    Otherwise the node stays whole, and torch's own kernel can run it. Decomposing after the trace
    means that only live nodes are, and that a decomposition's strides and aliases reach no one.
    """
    for node in graph.nodes:
        if has_rule(node) or node.op in open_ops or compat.written_parameters(node.op):
            continue
        key = repr((node.op, node.args, node.kwargs))
        if key not in known:
            parts = _trace_decomposition(node)
            if parts is not None:
                _decompose(parts, known, (*open_ops, node.op))
            known[key] = parts if parts and all(map(has_rule, parts.nodes)) else None
        node.parts = known[key]


def _trace_decomposition(node: Node) -> Graph | None:
    definition = compat.decomposition(node.op)
    if definition is None:
        return None

    def function(*tensors: Tensor) -> Any:
        remaining = iter(tensors)
        args, kwargs = replace((node.args, node.kwargs), Value, lambda _: next(remaining))
        with torch.autocast("cpu", enabled=False):  # The node's operands are already cast.
            return definition(*args, **kwargs)

    try:
        parts = _trace(function, [Value.like(operand) for operand in node.operands])
    except Untraceable:
        return None
    if parts.constants or len(parts.outputs) != len(node.outputs):
        return None
    for wanted, given in zip(node.outputs, parts.outputs, strict=True):
        if wanted is not None and not (isinstance(given, Value) and given.shape == wanted.shape):
            return None
    return parts
