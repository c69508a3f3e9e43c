"""Tells XLA's partitioner how a call may be split over Auto mesh axes.

The partitioner cannot look inside a custom call, so by default it gathers every operand. But the
work is independent along the labelled axes of the operands' types, so those may stay sharded.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from .._base.warn import warn_once
from .._program.mesh_layout import axis_names
from .._program.operand import ROWS, ArrayType
from .._program.signature import Signature
from .._program.task import Task
from ..errors import PerformanceWarning
from .rules import bind
from .sharding import merge_state


def partitioned(task: Task) -> Any:
    """The call, marked as divisible along its labelled axes and along no other."""
    results = task.outputs or (ArrayType.of((), torch.int32),)  # The partitioner needs one.

    stays_whole = (None, ROWS) if task.signature.synchronised_by else (None,)
    if ROWS in stays_whole and task.signature.inputs.rows_from is not None:
        _warn_of_gathering(task.signature)

    def call(*operands: Any) -> tuple[Any, ...]:
        return tuple(bind(task, *operands)) or (np.int32(0),)

    def layouts(mesh: Any, operands: Sequence[Any]) -> dict[str | None, Any]:
        """The mesh axes for each factor. No mesh axis can serve two."""
        chosen: dict[str | None, Any] = {}
        for array_type, operand in zip(task.inputs, operands, strict=True):
            spec = getattr(operand.sharding, "spec", ())
            for factor, entry, size in zip(
                array_type.factors, spec, array_type.shape, strict=False
            ):
                names = axis_names([entry])
                free = factor not in chosen and not set(names) & set(axis_names(chosen.values()))
                if (
                    factor not in stays_whole
                    and names
                    and free
                    and size % np.prod([mesh.shape[n] for n in names]) == 0
                ):
                    chosen[factor] = entry
        return chosen

    def shardings(mesh: Any, types: Sequence[ArrayType], chosen: dict[str | None, Any]) -> tuple:
        return tuple(NamedSharding(mesh, PartitionSpec(*map(chosen.get, s.factors))) for s in types)

    def infer(mesh: Any, operands: Sequence[Any], _: Any) -> Any:
        return shardings(mesh, results, layouts(mesh, operands))

    def partition(mesh: Any, operands: Sequence[Any], _: Any) -> Any:
        chosen, all_auto = layouts(mesh, operands), (AxisType.Auto,) * len(mesh.axis_names)

        def per_shard(*local: Any) -> tuple[Any, ...]:
            # On Explicit axes JAX would put sharding constraints in the sums, which XLA rejects.
            auto = AbstractMesh(mesh.axis_sizes, mesh.axis_names, axis_types=all_auto)
            with jax.sharding.use_abstract_mesh(auto):
                values = list(call(*local))
                for k, j in enumerate(task.kept):
                    # A result without an axis of the work is a sum over it, as a gradient is.
                    over = axis_names(e for f, e in chosen.items() if f not in results[k].factors)
                    if over:
                        merge = merge_state if task.program.is_state(j) else jax.lax.psum
                        values[k] = merge(values[k], over)
            return tuple(values)

        outputs, inputs = (shardings(mesh, s, chosen) for s in (results, task.inputs))
        return mesh, per_shard, outputs, inputs

    function = custom_partitioning(call)
    function.def_partition(partition, infer, **_sharding_rule(task.inputs, results))
    return function


def _warn_of_gathering(signature: Signature) -> None:
    message = (
        f"{signature.function.name} uses a {signature.synchronised_by}, which needs every row, so "
        "each device runs the whole batch in spite of batch_axes. Pass fuse=True, and XLA splits "
        "the work and exchanges only the statistics."
    )
    warn_once(signature.function, message, PerformanceWarning, topic="synchronised")


def _sharding_rule(inputs: Sequence[ArrayType], results: Sequence[ArrayType]) -> dict[str, Any]:
    """Shardy's einsum-like description. Each unlabelled axis gets a factor that must stay whole."""
    whole: list[str] = []

    def term(array_type: ArrayType) -> str:
        names = []
        for factor in array_type.factors:
            if factor is None:
                whole.append(f"whole{len(whole)}")
            names.append(factor or whole[-1])
        return " ".join(names)

    rule = " -> ".join(", ".join(map(term, types)) for types in (inputs, results))
    return {"sharding_rule": rule, "need_replication_factors": tuple(whole)}
