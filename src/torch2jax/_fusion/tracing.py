"""Captures what a task does in torch, its autograd included."""

from collections.abc import Sequence

from torch import Tensor

from .._compat import jax_api, torch_api
from .._devices.placement import CPU
from .._execute.autograd.graph import Graph
from .._execute.context import RunContext
from .._execute.evaluate import evaluate
from .._observe.isolation import isolated
from .._program.task import Task
from ..errors import ContractError
from .capture import Captured, capture
from .graph import Value
from .untraceable import Untraceable


def trace(task: Task, shapes: Sequence[tuple[int, ...]]) -> Captured:
    """The graph from the inputs of a program without `vmap` to the outputs that `task` keeps."""
    program = task.program

    def run(*tensors: Tensor) -> list[Tensor]:
        context = RunContext(CPU, traced=True, call=call)
        if task.record:
            # torch picks some operators by whether a gradient is needed. These must be the ones
            # that the backward pass repeats, or XLA could not merge the two.
            deeper = context.with_passes(1)
            graph = Graph(task.record)
            outputs = graph.record(lambda xs: evaluate(program, xs, deeper), tensors, False)
        else:
            outputs = evaluate(program, tensors, context)
        return [outputs[j] for j in task.kept]

    types = [Value(shape, t.dtype) for shape, t in zip(shapes, program.inputs, strict=True)]
    try:
        with (
            torch_api.pristine_thread(),
            jax_api.computations_refused(),
            isolated(task.signature.inputs) as call,
        ):
            return capture(run, types)
    except Untraceable as error:
        # These are the bridge's own complaints, which an ordinary call would make too.
        if isinstance(error.__cause__, ContractError | Warning):
            raise error.__cause__ from None
        raise
