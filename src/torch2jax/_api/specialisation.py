"""A wrapped function, prepared for one kind of arguments as a jitted function of flat arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .._base import trees
from .._base.trees import Branch
from .._compat import jax_api
from .._observe.learned import learned
from .._primitive.call import call, seed_length
from .._primitive.fused_sharding import run_on_auto_axes, undeclared_mesh
from .._primitive.retention import Retained
from .._primitive.sharding import find_layout, run_per_shard
from .._program.function import Function
from .._program.program import Call
from .._trial.examples import Example
from .._trial.inference import infer
from .._trial.operands import describe_inputs, rows_axes


class Specialisation:
    def __init__(
        self,
        function: Function,
        examples: dict[Any, Example],
        structure: Branch,
        arrays: Sequence[Any],
        key: Any,
    ) -> None:
        avals = [jax.typeof(array) for array in arrays]
        rows = rows_axes(function, structure, avals)
        mesh = undeclared_mesh(function, avals)
        layout = find_layout(function, structure, avals, rows) if mesh is None else None
        words = None if key is None else seed_length(key)
        inputs = describe_inputs(function, examples, structure, avals, rows, layout, words)
        signature = self.signature = infer(inputs, examples, arrays, layout)
        self._retained = Retained(signature)
        self._bindings = learned[signature].bindings
        self._build = trees.builder(signature.result_structure)
        self._plan, program = None, Call(signature)
        if function.options.fuse:
            from .._fusion.plan import Plan  # Its table of operators is slow to import.

            self._plan = Plan(signature)
            program = self._plan.program

        def staged(*operands: Any) -> list[Any]:
            if mesh is not None:
                return run_on_auto_axes(mesh, functools.partial(call, program), *operands)
            if layout is None:
                return call(program, *operands)
            return run_per_shard(layout, signature, functools.partial(call, program), *operands)

        staged.__name__ = staged.__qualname__ = function.name
        # `jit` gives an eager call JAX's fast dispatch, and caches the tracing of any other.
        self._run: Callable[..., list[Any]] = jax.jit(staged, inline=jax_api.INLINE)
        if function.options.has_side_effect and layout is None:
            # `jit` also caches how differentiation splits its body. A split that was made outside
            # a `scan` would then be reused inside one, and move the effect out of the loop.
            self._run = staged

    def is_stale(self) -> bool:
        """Whether the function was fused, and has changed since."""
        return self._plan is not None and self._plan.is_stale()

    def run(self, *operands: Any) -> list[Any]:
        if self._plan is not None:
            operands = (*operands, *self._plan.operands())
        assert self._bindings is not None
        if (trace := jax_api.outermost_trace()) is not None:
            with self._bindings.watching(trace):
                return _awaited(self._run(*operands))
        self._bindings.forget()
        return _awaited(self._run(*operands))

    def result(self, outputs: list[Any], arrays: Sequence[Any]) -> Any:
        """The user's result, from what `run` returned for these `arrays`."""
        for position, argument in self.signature.forwarded:
            outputs.insert(position, arrays[argument])
        return self._build(outputs)


def _awaited(outputs: list[Any]) -> list[Any]:
    """An eager call must have run before its caller changes anything that the function reads.

    On a GPU that would be a sync, so it is left to the events that order the streams.
    """
    for output in outputs[:1]:
        array = jax_api.concrete(output) if isinstance(output, jax_api.Tracer) else output
        if isinstance(array, jax.Array) and jax_api.is_on_cpu(array):
            array.block_until_ready()
    return outputs
