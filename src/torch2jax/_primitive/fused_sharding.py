"""Lets XLA partition a fused call whose arguments are sharded on Explicit axes.

JAX cannot work out a sharding for the results, since the call is one primitive until it is lowered.
So the axes are Auto for the length of the call, and the results are replicated.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from .._program.function import Function
from .._program.mesh_layout import axis_names


def undeclared_mesh(function: Function, avals: Sequence[Any]) -> Any:
    """The mesh of a fused call's sharded arguments, unless an option says how to split the call."""
    options = function.options
    if not options.fuse or options.batch_axes is not None or options.out_specs is not None:
        return None
    return next((aval.sharding.mesh for aval in avals if axis_names(aval.sharding.spec)), None)


def run_on_auto_axes(mesh: Any, body: Callable[..., list[Any]], *operands: Any) -> list[Any]:
    replicated = NamedSharding(mesh, PartitionSpec())
    return jax.sharding.auto_axes(body, axes=mesh.explicit_axes, out_sharding=replicated)(*operands)
