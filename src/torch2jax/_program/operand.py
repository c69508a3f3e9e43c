"""The types of a call's operands and results, and the role that each operand plays."""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

ROWS = "rows"


class ArrayType(NamedTuple):
    """The shape and dtype of one operand or result, as XLA holds it.

    `factors` has an entry for each axis. It is a label where the work is independent along that
    axis: ROWS for the axis that `batch_axes` names, and one label for each `vmap`. XLA may shard a
    labelled axis, so at run time it can be shorter than `shape` says. Other axes have None.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    factors: tuple[str | None, ...]

    @classmethod
    def of(cls, shape: Sequence[int], dtype: torch.dtype, rows: int | None = None) -> "ArrayType":
        """`rows` is the axis of independent rows, if there is one."""
        factors = tuple(ROWS if axis == rows else None for axis in range(len(shape)))
        return cls(tuple(shape), dtype, factors)

    @property
    def rows_axis(self) -> int | None:
        return self.factors.index(ROWS) if ROWS in self.factors else None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def batched(self, size: int, factor: str) -> "ArrayType":
        return ArrayType((size, *self.shape), self.dtype, (factor, *self.factors))

    def local_shape(self, sizes: dict[str, int]) -> tuple[int, ...]:
        """The shape on a shard whose labelled axes have these `sizes`."""
        return tuple(sizes.get(f or "", n) for n, f in zip(self.shape, self.factors, strict=True))


def factor_sizes(types: Sequence[ArrayType], values: Sequence[Any]) -> dict[str, int]:
    """The size that each labelled axis has in `values`, which may be one shard's."""
    return {
        factor: size
        for array_type, value in zip(types, values, strict=False)
        for factor, size in zip(array_type.factors, value.shape, strict=True)
        if factor is not None
    }


class Role(enum.Enum):
    PARAMETER = "params"  # An entry of a module's `params`.
    STATE = "state"  # An entry of a module's `state`.
    ARGUMENT = "args"  # One of the user's own arrays.
    SEED = "rng"  # The words of the `rng=` key. The function does not see it.
    # An unused scalar, for a side effect that has no other operand. JAX moves a call without
    # operands out of any loop. The function does not see it.
    ANCHOR = "anchor"


class Operand(NamedTuple):
    """One array that a call takes."""

    type: ArrayType
    role: Role
    label: str  # As the user would write it, such as "args[0]['mask']". For messages.
    torch_dtype: torch.dtype  # The dtype that torch sees: int64 for JAX's int32, for example.
    key: str | None = None  # torch's name for a parameter, or for an entry of the state.
