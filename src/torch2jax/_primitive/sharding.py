"""Runs a call once for each shard, with `jax.shard_map`.

That is for `batch_axes` on Explicit axes, and for `out_specs`. On Auto axes the sharding is not
known while JAX traces, so `partitioning.py` deals with those.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from .._base import trees
from .._base.trees import Branch
from .._program.function import Function
from .._program.mesh_layout import MeshLayout, axis_names, is_entry, per_argument
from .._program.operand import Role
from .._program.signature import Signature


def merge_state(value: Any, axes: tuple[Any, ...]) -> Any:
    """`shard_state="mean"`. Counters and flags, which have no mean, take the largest value."""
    if jnp.issubdtype(value.dtype, jnp.inexact):
        return jax.lax.pmean(value, axes)
    wide = value.astype(jnp.int32) if value.dtype == bool else value
    return jax.lax.pmax(wide, axes).astype(value.dtype)


def combine_scalars(signature: Signature, results: list[Any]) -> list[Any]:
    """`shard_scalars`. Reducing over the rows also reduces over the shards that hold them."""
    reduce = jnp.mean if signature.function.options.shard_scalars == "mean" else jnp.sum
    return [
        reduce(value).astype(value.dtype) if index in signature.scalars else value
        for index, value in enumerate(results)
    ]


def run_per_shard(
    layout: MeshLayout, signature: Signature, body: Callable[..., list[Any]], *operands: Any
) -> list[Any]:
    """`body(*operands)` on each shard. The operands are the arguments, and then a key if any."""
    if not layout.axes:  # Only the weights were sharded.
        return body(*(_resharded(layout, x, PartitionSpec()) for x in operands))
    if signature.synchronised_by and any(layout.mesh.shape[axis] > 1 for axis in layout.axes):
        raise layout.function.unsynchronised(signature.synchronised_by)
    out_specs = layout.result_specs(layout.function.own_result(signature.result_structure))
    in_specs = layout.in_specs + (PartitionSpec(),) * (len(operands) - len(layout.in_specs))

    def per_shard(*local: Any) -> list[Any]:
        results, n = body(*local), len(out_specs)
        return results[:n] + [merge_state(value, layout.axes) for value in results[n:]]

    return jax.shard_map(
        per_shard,
        mesh=layout.mesh,
        in_specs=in_specs,
        out_specs=out_specs + [PartitionSpec()] * signature.state_count,
        axis_names=set(layout.axes),
    )(*(_resharded(layout, x, spec) for x, spec in zip(operands, in_specs, strict=True)))


def _resharded(layout: MeshLayout, operand: Any, spec: PartitionSpec) -> Any:
    """On Explicit axes JAX never moves data by itself. This gathers sharded weights, for one."""
    explicit = set(layout.mesh.explicit_axes)
    if not explicit:
        return operand
    entries = [tuple(n for n in axis_names([e]) if n in explicit) or None for e in spec]
    return jax.sharding.reshard(operand, NamedSharding(layout.mesh, PartitionSpec(*entries)))


def find_layout(
    function: Function, structure: Branch, avals: Sequence[Any], rows: Sequence[int | None]
) -> MeshLayout | None:
    """None if the call needs no `shard_map`."""
    options = function.options
    current = [aval.sharding.spec for aval in avals]
    meshes = [aval.sharding.mesh for aval in avals] + [jax.sharding.get_abstract_mesh()]
    mesh = next((m for m in meshes if not m.empty), None)
    sharded = [i for i, spec in enumerate(current) if axis_names(spec)]
    if mesh is None:
        return None
    paths = list(trees.paths(structure))

    if options.batch_axes is not None:
        entries = {current[i][rows[i]] for i in sharded if rows[i] is not None} - {None}
        if len(entries) > 1:
            raise ValueError(
                f"The batch axes of {function.name}'s arguments are sharded in different ways: "
                f"{sorted(entries, key=str)}. Reshard them to one."
            )
        entry = next(iter(entries), None)
        specs = [PartitionSpec() if a is None else PartitionSpec(*[None] * a, entry) for a in rows]
    elif options.in_specs is not None:
        given = per_argument(function, structure, "in_specs", named=...)
        specs = [
            c if g is ... else g or PartitionSpec() for g, c in zip(given, current, strict=True)
        ]
    elif options.out_specs is not None:
        named = axis_names(e for s in jax.tree.leaves(options.out_specs, is_entry) for e in s or ())
        if auto := set(named) & set(mesh.auto_axes):
            raise ValueError(
                f"out_specs names the Auto mesh axes {sorted(auto)}, along which JAX cannot tell "
                "how the arguments are sharded. Pass in_specs too, or use batch_axes."
            )
        # Each shard needs the whole of a module's weights.
        specs = [
            spec if function.role_of(path)[0] is Role.ARGUMENT else PartitionSpec()
            for path, spec in zip(paths, current, strict=True)
        ]
    elif sharded:
        label, spec = function.argument_label(paths[sharded[0]]), current[sharded[0]]
        raise ValueError(
            f"{function.name}: {label} is sharded as {spec}, and JAX "
            "cannot see how torch code may be split. Pass batch_axes= if its rows are independent, "
            "or in_specs= and out_specs= for another layout, or call it inside jax.shard_map, or "
            "gather it first with jax.sharding.reshard(x, P())."
        )
    else:
        return None
    layout = MeshLayout(function, mesh, tuple(specs))
    free = set(mesh.axis_names) - set(mesh.manual_axes)
    if unknown := [name for name in layout.axes if name not in free]:
        raise ValueError(f"in_specs names {unknown}, but the mesh's free axes are {sorted(free)}.")
    return layout if layout.axes or sharded else None
