"""A strictly fused function on a batch whose size is a symbol, as `jax.export` allows.

torch must be traced for known sizes. But `batch_axes` promises that rows are independent. So the
function is traced for a batch of one row, and `jax.vmap` maps that over the real batch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._base.trees import Branch
from .._program.function import Function
from .._trial.operands import rows_axes
from ..errors import ContractError
from .specialisation import Specialisation


def applies(function: Function, structure: Branch, avals: Sequence[Any]) -> bool:
    if function.options.fuse != "strict":
        return False
    pairs = zip(avals, rows_axes(function, structure, avals), strict=True)
    return any(axis is not None and type(aval.shape[axis]) is not int for aval, axis in pairs)


def call_by_rows(
    function: Function,
    structure: Branch,
    arrays: Sequence[Any],
    key: Any,
    specialise: Callable[[Sequence[Any], Any], Specialisation],
) -> Any:
    """The user's result. `specialise` takes the arrays and the key of a batch of one row."""
    axes = rows_axes(function, structure, list(map(jax.typeof, arrays)))
    made: list[Specialisation] = []

    def one_row(row: list[Any], row_key: Any) -> list[Any]:
        batch = [x if a is None else jnp.expand_dims(x, a) for x, a in zip(row, axes, strict=True)]
        made.append(specialise(batch, row_key))
        return made[0].staged.run(*batch, *([] if row_key is None else [row_key]))

    rows = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    keys = None if key is None else jax.random.split(key, rows)
    outputs = jax.vmap(one_row, (axes, 0))(list(arrays), keys)
    if made[0].signature.mixes_rows:
        raise ContractError(
            f"{function.name} takes statistics or a 0-d result over its batch, so the size of the "
            "batch cannot be symbolic. Pass train=False, return one value for each row, or export "
            "the program once for each size."
        )
    return made[0].staged.result([y[:, 0] for y in outputs], arrays)
