"""A wrapped function, prepared for one kind of arguments as a jitted function of flat arrays."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import jax

from .. import _core
from .._base import trees
from .._base.trees import Branch
from .._compat import jax_api, torch_fx
from .._devices.trial_device import trial_device
from .._observe.learned import learned
from .._primitive.call import call, seed_length
from .._primitive.fused_sharding import run_on_auto_axes, undeclared_mesh
from .._primitive.retention import Retained
from .._primitive.rules import wait_for
from .._primitive.sharding import combine_scalars, find_layout, run_per_shard
from .._program.function import Function
from .._program.program import Call
from .._program.signature import Signature
from .._trial.examples import Example
from .._trial.inference import infer
from .._trial.operands import describe_inputs, rows_axes

# Once this many trials in a row have found the same types, they are taken to be settled.
_TRIALS_OF_STATE = 3


class Specialisation:
    def __init__(
        self,
        function: Function,
        examples: dict[Any, Example],
        structure: Branch,
        arrays: Sequence[Any],
        key: Any,
        earlier: "Specialisation | None" = None,
    ) -> None:
        """`earlier` was made for the same kind of arguments, and has become stale."""
        avals = [jax.typeof(array) for array in arrays]
        rows = rows_axes(function, structure, avals)
        mesh = undeclared_mesh(function, avals)
        layout = find_layout(function, structure, avals, rows) if mesh is None else None
        words = None if key is None else seed_length(key)
        inputs = describe_inputs(function, examples, structure, avals, rows, layout, words)
        # Fusion builds the closure's values into the program, so nothing of that can be reused.
        reusable = earlier.signature if earlier and not function.options.fuse else None
        # A fused call does not validate a distribution's arguments, so its trial needs no data.
        with torch_fx.distributions_unvalidated() if function.options.fuse else nullcontext():
            signature = infer(inputs, examples, arrays, layout, reusable)
        self.signature: Signature = signature
        self._learned = learned[signature]
        self._trials: int = 1
        self._note_updated_arguments()
        if earlier is not None and signature is reusable:
            vars(self).update(vars(earlier) | vars(self), _trials=earlier._trials + 1)
            return
        self._retained = Retained(signature)
        self._build = trees.builder(signature.result_structure)
        self._plan, program = None, Call(signature)
        if function.options.fuse:
            from .._fusion.plan import Plan  # Its table of operators is slow to import.

            self._plan = Plan(signature, trial_device(arrays, ()))
            program = self._plan.program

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
        self._run_eagerly = staged if layout is None and not self._plan else None
        # `jit` gives an eager call JAX's fast dispatch, and caches the tracing of any other.
        self._run: Callable[..., list[Any]] = jax.jit(staged, inline=jax_api.INLINE)
        if function.options.has_side_effect and layout is None:
            # `jit` also caches how differentiation splits its body. A split that was made outside
            # a `scan` would then be reused inside one, and move the effect out of the loop.
            self._run = staged

    def _note_updated_arguments(self) -> None:
        seen = self._learned.observations
        updated = seen.updated_arguments if seen else frozenset()
        firsts: dict[trees.Path, int] = {}
        for index, path in enumerate(
            trees.paths(self.signature.inputs.structure) if updated else ()
        ):
            firsts.setdefault(path[:2], index)
        # See `updated_arguments.py`. Those that hold arrays, each with the index of its first.
        self.updated_containers = [(path, firsts[path]) for path in updated if path in firsts]
        self.updated_statics = [path for path in updated if path not in firsts]

    def is_stale(self) -> bool:
        """Whether the closure has changed, so that the types of the results may have too."""
        known = self._learned
        if self._plan is not None and self._plan.obstacle is None:
            return self._plan.is_stale() or not known.is_current()
        if self.signature.declared:
            return False  # The call itself will notice, and is then observed.
        if known.closure_changed() and known.policy.observe:
            return True
        if known.observations is not None and known.observations.not_undone:
            return False  # Each further trial would leave a trace too.
        # A function that carries state may change its own shapes, as one that grows a cache does.
        return known.policy.carries_state and self._trials < _TRIALS_OF_STATE and jax_api.is_eager()

    def run(self, *operands: Any) -> list[Any]:
        if self._plan is not None:
            operands = (*operands, *self._plan.operands())
        known, before = self._learned, _core.call_counts()
        trace = jax_api.outermost_trace()
        if trace is None:
            known.bindings.forget()
            return self._awaited(self._run(*operands), before)
        known.note_transformation("trace")
        run = self._run_eagerly if jax_api.is_eager() else None
        with known.bindings.watching(trace):
            return self._awaited((run or self._run)(*operands), before)

    def _awaited(self, outputs: list[Any], before: tuple[int, int]) -> list[Any]:
        """An eager call must have run before its caller can change what the function reads."""
        if self._plan is None or self._plan.obstacle:
            wait_for(outputs, self.signature, before)
        return outputs

    def result(self, outputs: list[Any], arrays: Sequence[Any]) -> Any:
        """The user's result, from what `run` returned for these `arrays`."""
        for position, argument in self.signature.forwarded:
            outputs.insert(position, arrays[argument])
        return self._build(outputs)
