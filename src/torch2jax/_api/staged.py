"""A signature as a jitted function of flat arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .. import _core
from .._base import trees
from .._compat import jax_api
from .._devices.trial_device import trial_device
from .._observe import handovers
from .._observe.learned import learned
from .._primitive.call import call
from .._primitive.fused_sharding import run_on_auto_axes
from .._primitive.retention import Retained
from .._primitive.rules import wait_for
from .._primitive.sharding import combine_scalars, run_per_shard
from .._program.mesh_layout import MeshLayout
from .._program.program import Call
from .._program.signature import Signature


class Staged:
    """A `Specialisation` reuses this after a change to the closure that leaves the types alone."""

    def __init__(
        self, signature: Signature, layout: MeshLayout | None, mesh: Any, arrays: Sequence[Any]
    ) -> None:
        """`mesh` is set for a fused call on Explicit axes that declares no layout."""
        function = signature.function
        self.signature, self._retained = signature, Retained(signature)
        self._build = trees.builder(signature.result_structure)
        self.plan, program = None, Call(signature)
        if function.options.fuse:
            from .._fusion.plan import Plan  # Its table of operators is slow to import.

            self.plan = Plan(signature, trial_device(arrays, ()))
            program = self.plan.program
        self.is_fused = self.plan is not None and self.plan.obstacle is None

        def staged(*operands: Any) -> list[Any]:
            if mesh is not None:
                return run_on_auto_axes(mesh, functools.partial(call, program), *operands)
            if layout is None:
                return combine_scalars(signature, call(program, *operands))
            body = functools.partial(call, program)
            return combine_scalars(signature, run_per_shard(layout, signature, body, *operands))

        staged.__name__ = staged.__qualname__ = function.name
        # Outside `jit`, the primitive itself waits for each call, a backward one included. JAX
        # would not wait for one that lies inside our `jit`. But `shard_map` is slow without one.
        self._run_eagerly = staged if layout is None and not self.plan else None
        # `jit` gives an eager call JAX's fast dispatch, and caches the tracing of any other.
        self._run: Callable[..., list[Any]] = jax.jit(staged, inline=jax_api.INLINE)
        if function.options.has_side_effect and layout is None:
            # `jit` also caches how differentiation splits its body. A split that was made outside
            # a `scan` would then be reused inside one, and move the effect out of the loop.
            self._run = staged

    def run(self, *operands: Any) -> list[Any]:
        known, before = learned[self.signature], _core.call_counts()
        trace = jax_api.outermost_trace()
        # A transformation would keep the closure's tensors, so it gets copies.
        borrows = self.plan is not None and self.plan.can_borrow and trace is None
        if self.plan is not None:
            operands = (*operands, *self.plan.operands(borrows))
        if trace is None:
            known.bindings.forget()
            if borrows:
                return jax.block_until_ready(self._run(*operands))
            return self._awaited(self._run(*operands), before)
        known.note_transformation("trace")
        if known.observations is not None:
            handovers.note_call(trace, self.signature.function, known.observations)
        run = self._run_eagerly if jax_api.is_eager() else None
        # An eager call reads values at once, and so does a fused one.
        reads_later = not jax_api.is_eager() and not self.is_fused
        with known.bindings.watching(trace, reads_later):
            return self._awaited((run or self._run)(*operands), before)

    def _awaited(self, outputs: list[Any], before: tuple[int, int]) -> list[Any]:
        """An eager call must have run before its caller can change what the function reads."""
        if not self.is_fused:
            wait_for(outputs, self.signature, before)
        return outputs

    def result(self, outputs: list[Any], arrays: Sequence[Any]) -> Any:
        """The user's result, from what `run` returned for these `arrays`."""
        for position, argument in self.signature.forwarded:
            outputs.insert(position, arrays[argument])
        return self._build(outputs)
