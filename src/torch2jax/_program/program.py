"""What the primitive computes: a call of the user's function, or a derivative of a program.

Either kind can carry any number of `vmap` levels, and each has a derivative. So every composition
of JAX's transformations is again one of these two. They are immutable and compare by value.
`_execute/steps/` runs them, and takes the sizes from the tensors, so that one program serves
the whole batch or any shard of it.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._base.dtypes import is_inexact
from .operand import ROWS, ArrayType
from .signature import Signature

TICKET_WORDS = 4


class Level(NamedTuple):
    """One `vmap`. The operands marked in `mask` have its axis. These axes lead, outermost first."""

    size: int
    mask: tuple[bool, ...]


def axes_of(levels: Sequence[Level], operand: int) -> list[int]:
    """The levels whose axis this operand has."""
    return [k for k, level in enumerate(levels) if level.mask[operand]]


class _Batchable:
    levels: tuple[Level, ...]
    inner_levels: int  # How many `vmap`s lie inside this program, below its own.

    def batched(self, *outer: Level) -> "Program":
        return dataclasses.replace(self, levels=outer + self.levels)  # type: ignore

    def _with_axes(self, base: ArrayType, axes: Sequence[int] | None = None) -> ArrayType:
        """`base` with a leading axis for each of the levels in `axes`, or for every level.

        Levels are labelled from the innermost, so that a label stays when more are added outside.
        """
        outermost = self.inner_levels + len(self.levels) - 1
        for k in reversed(range(len(self.levels)) if axes is None else axes):
            base = base.batched(self.levels[k].size, f"map{outermost - k}")
        return base

    def _operand_types(self, bases: Sequence[ArrayType]) -> tuple[ArrayType, ...]:
        return tuple(self._with_axes(t, axes_of(self.levels, i)) for i, t in enumerate(bases))


@dataclasses.dataclass(frozen=True)
class Call(_Batchable):
    """The user's function, mapped over `levels`."""

    signature: Signature
    levels: tuple[Level, ...] = ()

    order = 0
    inner_levels = 0

    @functools.cached_property
    def inputs(self) -> tuple[ArrayType, ...]:
        return self._operand_types([operand.type for operand in self.signature.inputs.operands])

    @functools.cached_property
    def outputs(self) -> tuple[ArrayType, ...]:
        return tuple(map(self._with_axes, self.signature.results))

    @functools.cached_property
    def ticket(self) -> ArrayType:
        """A ticket has a row for each independent piece of work, so it is sharded with them."""
        inputs = self.signature.inputs
        rows = tuple(inputs.local_rows([operand.type for operand in inputs.operands]).values())
        factors = (ROWS,) * len(rows) + (None,)
        return self._with_axes(ArrayType((*rows, TICKET_WORDS), torch.int32, factors))

    def is_state(self, output: int) -> bool:
        return output >= len(self.outputs) - self.signature.state_count

    def differentiable(self, output: int) -> bool:
        return is_inexact(self.outputs[output].dtype) and not self.is_state(output)

    def describe(self) -> str:
        return f"{'vmap ' * len(self.levels)}{self.signature.function.name}"

    def structure(self) -> tuple:
        """Everything that tells programs apart, in values that are the same in every process."""
        return self.signature.digest, self.levels


@dataclasses.dataclass(frozen=True)
class Derivative(_Batchable):
    """`(x, v) -> J(x) v`, or with `reverse`, `(x, v) -> J(x)' v`, mapped over `levels`.

    `x` is all the operands of `program`, called the primals. `J(x)` is the block of its Jacobian
    between some of its inputs and some of its outputs. `v` has a vector for each of `sources`, and
    the result has one for each of `targets`. Forward, the sources are inputs of `program` and the
    targets are outputs. In reverse it is the other way round, so transposing swaps the two.
    """

    program: "Program"
    sources: tuple[int, ...]
    targets: tuple[int, ...]
    reverse: bool
    levels: tuple[Level, ...] = ()

    @property
    def signature(self) -> Signature:
        return self.program.signature

    @property
    def order(self) -> int:
        return self.program.order + 1

    @property
    def inner_levels(self) -> int:  # type: ignore[override]
        return self.program.inner_levels + len(self.program.levels)

    @property
    def primal_count(self) -> int:
        return len(self.program.inputs)

    @property
    def wrt(self) -> tuple[int, ...]:
        """The inputs of `program` that are differentiated."""
        return self.targets if self.reverse else self.sources

    @functools.cached_property
    def inputs(self) -> tuple[ArrayType, ...]:
        side = self.program.outputs if self.reverse else self.program.inputs
        return self._operand_types([*self.program.inputs, *(side[i] for i in self.sources)])

    @functools.cached_property
    def outputs(self) -> tuple[ArrayType, ...]:
        side = self.program.inputs if self.reverse else self.program.outputs
        return tuple(self._with_axes(side[i]) for i in self.targets)

    @functools.cached_property
    def ticket(self) -> ArrayType:
        """The ticket that this program issues when it is differentiated in its turn."""
        return self._with_axes(self.program.ticket)

    @functools.cached_property
    def primal_ticket(self) -> ArrayType:
        """The ticket that this program takes. It has an axis for each batch of primals."""
        axes = [k for k, level in enumerate(self.levels) if self.moves_primal(level)]
        return self._with_axes(self.program.ticket, axes)

    def moves_primal(self, level: Level) -> bool:
        """Whether a `vmap` is over `x`, as in `vmap(grad(f))`, or only over `v`, as in `jacrev`."""
        return any(level.mask[: self.primal_count])

    def is_state(self, output: int) -> bool:
        return False

    def differentiable(self, output: int) -> bool:
        return True

    def describe(self) -> str:
        mode = "vjp" if self.reverse else "jvp"
        return f"{'vmap ' * len(self.levels)}{mode} {self.program.describe()}"

    def structure(self) -> tuple:
        return self.program.structure(), self.sources, self.targets, self.reverse, self.levels

    @functools.cached_property
    def broadcast_levels(self) -> tuple[Level, ...]:
        """`levels`, with every operand marked that must be broadcast before the derivative runs.

        Over a batch of primals, rows are independent, so the Jacobian of the batched program is
        block diagonal, and one pass over it gives every row's derivative. But an input that the
        rows share would get the sum of their cotangents, or one tangent for all. So each row gets
        its own copy of such an input, and its own vector.
        """
        levels, n = [], self.primal_count
        for level in self.levels:
            primal, vector = list(level.mask[:n]), [True] * len(self.sources)
            if self.moves_primal(level):
                for k, i in enumerate(self.wrt):
                    primal[i] |= self.reverse or level.mask[n + k]
                if not self.reverse:
                    vector = [primal[i] for i in self.wrt]
            levels.append(Level(level.size, (*primal, *vector)))
        return tuple(levels)

    @functools.cached_property
    def primal(self) -> "Program":
        """The program whose graph this needs: `program`, mapped over the batches of primals."""
        moving = [level for level in self.broadcast_levels if self.moves_primal(level)]
        return self.program.batched(*(Level(v.size, v.mask[: self.primal_count]) for v in moving))

    @functools.cached_property
    def vector_levels(self) -> list[int]:
        """The levels that are over vectors alone. All their rows share one graph."""
        return [k for k, level in enumerate(self.levels) if not self.moves_primal(level)]

    @functools.cached_property
    def passes(self) -> int:
        """How many backward passes the graph of `primal` must be good for.

        Forward mode goes backward twice. A stack of vectors goes backward under `torch.vmap`,
        which needs the same plain kernels as a second pass does.
        """
        return 1 if self.reverse and not self.vector_levels else 2


Program = Call | Derivative
