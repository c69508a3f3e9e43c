"""A wrapped function, prepared for one kind of arguments and one state of its closure."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import jax

from .._base import trees
from .._base.trees import Branch
from .._base.warn import warn_once
from .._compat import jax_api, torch_fx
from .._observe.learned import learned
from .._primitive.call import seed_length
from .._primitive.fused_sharding import undeclared_mesh
from .._primitive.sharding import find_layout
from .._program.function import Function
from .._program.signature import Signature
from .._trial.examples import Example
from .._trial.inference import infer
from .._trial.operands import describe_inputs, rows_axes
from ..errors import PerformanceWarning
from .staged import Staged
from .varying_shapes import needs_trial_each_time

# Once this many trials in a row have found the same types, they are taken to be settled.
_TRIALS_OF_STATE = 3
_MANY_COMPILATIONS = 8


class Specialisation:
    def __init__(
        self,
        function: Function,
        examples: dict[Any, Example],
        structure: Branch,
        arrays: Sequence[Any],
        key: Any,
        earlier: "Specialisation | None" = None,
        shapes: Sequence[tuple[int, ...]] | None = None,
    ) -> None:
        """`earlier` was made for the same kind of arguments, and has become stale.

        `shapes` are those of the results, if a call with these arrays has shown them.
        """
        avals = [jax.typeof(array) for array in arrays]
        rows = rows_axes(function, structure, avals)
        mesh = undeclared_mesh(function, avals)
        layout = find_layout(function, structure, avals, rows) if mesh is None else None
        words = None if key is None else seed_length(key)
        inputs = describe_inputs(function, examples, structure, avals, rows, layout, words)
        # Fusion builds the closure's values into the program, so nothing of that can be reused.
        may_fuse = function.options.fuse and not function.options.has_side_effect
        reusable = earlier.signature if earlier and not may_fuse else None
        # A fused call does not validate a distribution's arguments, so its trial needs no data.
        with torch_fx.distributions_unvalidated() if function.options.fuse else nullcontext():
            signature = infer(inputs, examples, arrays, layout, reusable, shapes)
        self.signature: Signature = signature
        self._learned = learned[signature]
        if earlier is not None and signature is reusable:
            self.staged: Staged = earlier.staged
            self._trials: int = earlier._trials + 1
        else:
            self.staged, self._trials = Staged(signature, layout, mesh, arrays), 1
        self._note_updated_arguments()
        was_fused = earlier is not None and earlier.staged.is_fused
        if was_fused and self.staged.plan is not None:
            self.staged.plan.warn_of_refilling()
        self._compilations: int = earlier._compilations + 1 if earlier and was_fused else 1
        if self._compilations > _MANY_COMPILATIONS:
            message = (
                f"{function.name} has been fused {self._compilations} times for the same argument "
                "types, because what it closes over keeps changing. Pass that as an argument, or "
                "leave out fuse=."
            )
            warn_once(function, message, PerformanceWarning, topic="fused again")

    def _note_updated_arguments(self) -> None:
        seen = self._learned.observations
        updated = seen.updated_arguments if seen else frozenset()
        firsts: dict[trees.Path, int] = {}
        if updated:
            for index, path in enumerate(trees.paths(self.signature.inputs.structure)):
                firsts.setdefault(path[:2], index)
        # See `updated_arguments.py`. Those that hold arrays, each with the index of its first.
        self.updated_containers = [(path, firsts[path]) for path in updated if path in firsts]
        self.updated_statics = [path for path in updated if path not in firsts]

    def is_stale(self) -> bool:
        """Whether the closure has changed, so that the types of the results may have too."""
        known, plan = self._learned, self.staged.plan
        if plan is not None and plan.obstacle is None:
            return plan.is_stale() or not plan.has_same_closure()
        if self.signature.declared:
            return False  # The call itself will notice, and is then observed.
        if known.closure_changed() and known.policy.observe:
            return True
        if (seen := known.observations) is not None:
            if seen.not_undone:
                return False  # Each further trial would leave a trace too.
            if seen.reads_sizes and needs_trial_each_time(self.signature):
                return True
        # A function that carries state may change its own shapes, as one that grows a cache does.
        return known.policy.carries_state and self._trials < _TRIALS_OF_STATE and jax_api.is_eager()
