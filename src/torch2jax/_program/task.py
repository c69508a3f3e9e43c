"""One custom call: a program, the results wanted from it, and whether it keeps or claims a graph.

XLA runs a forward pass and its backward pass as two separate calls, and only arrays can travel
between them. So the forward call leaves torch's autograd graph in a table, as a *tape*, and returns
a *ticket*: a small integer array with which the backward call claims it.
"""

import dataclasses
import functools
import hashlib

from .operand import ArrayType
from .program import Call, Derivative, Program
from .signature import Signature


@dataclasses.dataclass(frozen=True)
class Task:
    """The primitive's one parameter."""

    program: Program
    kept: tuple[int, ...]  # The outputs of `program` that something uses.
    record: tuple[int, ...] = ()  # Keep the graph for these inputs, and return its ticket last.
    replay: bool = False  # The last operand is a ticket for the graph that this derivative needs.

    @classmethod
    def of(cls, program: Program, replay: bool = False) -> "Task":
        """The task that returns every output of `program`."""
        return cls(program, tuple(range(len(program.outputs))), replay=replay)

    @property
    def signature(self) -> Signature:
        return self.program.signature

    @functools.cached_property
    def inputs(self) -> tuple[ArrayType, ...]:
        if self.replay and isinstance(self.program, Derivative):
            return (*self.program.inputs, self.program.primal_ticket)
        return self.program.inputs

    @functools.cached_property
    def outputs(self) -> tuple[ArrayType, ...]:
        types = tuple(self.program.outputs[j] for j in self.kept)
        return (*types, self.program.ticket) if self.record else types

    @property
    def is_plain(self) -> bool:
        """Whether this is the user's function as it is: not mapped, and not differentiated."""
        program = self.program
        has_constants = len(program.inputs) > len(self.signature.inputs.operands)  # Under `fuse=`.
        return isinstance(program, Call) and not (program.levels or self.record or has_constants)

    @functools.cached_property
    def aliases(self) -> tuple[tuple[int, int], ...]:
        """Pairs of an operand and an output that share one buffer. See `_execute/steps/task.py`.

        Only a plain call has any: a graph needs its inputs as they were, and `vmap` broadcasts.
        """
        pairs = self.signature.updated_in_place if self.is_plain else ()
        return tuple((i, self.kept.index(j)) for i, j in pairs if j in self.kept)

    @property
    def has_side_effect(self) -> bool:
        """Whether JAX and XLA must run this call even if nothing uses its results.

        XLA drops a call whose results are empty. If only the real data can confirm that they are,
        the check of their shape would be dropped with it, so such a call counts as an effect too.
        """
        signature = self.signature
        wanted = signature.function.options.has_side_effect
        return isinstance(self.program, Call) and (wanted or signature.has_unconfirmed_empty_result)

    def name(self) -> str:
        """The same in every process that traces the same function in the same way."""
        structure = self.program.structure(), self.kept, self.record, self.replay
        digest = hashlib.sha256(repr(structure).encode()).hexdigest()[:20]
        return f"{self.program.describe()}:{digest}"

    def __repr__(self) -> str:
        return self.program.describe() + (" (recording)" if self.record else "")

    def __call__(self) -> None:
        """JAX's caches hold a primitive's parameters strongly, but a callable one only weakly.

        Being callable is what lets a dropped wrapper free its model.
        """
        raise TypeError("A task is data. `torch2jax._execute` evaluates it.")
