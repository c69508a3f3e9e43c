"""Reads the option `output_shapes`, which takes the place of a trial run."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import torch

from .._base import trees
from .._base.dtypes import dtype_j2t
from .._program.mesh_layout import MeshLayout
from .._program.operand import Role
from .._program.signature import Inputs
from .attempt import Findings
from .examples import DESCRIPTIONS, Example


def declared_results(
    inputs: Inputs, examples: dict[Any, Example], avals: Sequence[Any], layout: MeshLayout | None
) -> Findings | None:
    """What `output_shapes` says for these arguments, or None if it says nothing about them."""
    function = inputs.function
    declared = _for_arguments(inputs, examples, avals)
    if declared is None:
        return None
    leaves, structure = trees.flatten(declared, DESCRIPTIONS, every_object=True)
    if any(True for _ in trees.number_paths(structure)):
        raise TypeError(
            f"output_shapes is {declared!r}. Wrap each shape in torch.Size or "
            "jax.ShapeDtypeStruct, to tell it from a tuple of results."
        )
    floats = [o.type.dtype for o in inputs.arguments if o.type.dtype.is_floating_point]
    default = functools.reduce(torch.promote_types, floats) if floats else torch.get_default_dtype()
    results = [
        (tuple(v), default) if isinstance(v, torch.Size) else (tuple(v.shape), dtype_j2t(v.dtype))
        for v in leaves
    ]
    if layout is not None and function.options.out_specs is not None:
        results = [
            (layout.local_shape(shape, spec, "output_shapes"), dtype)
            for (shape, dtype), spec in zip(results, layout.result_specs(structure), strict=True)
        ]
    # A module also returns its state, which has the types that it came in with.
    passed_through = {}
    for i in inputs.indices(Role.STATE):
        passed_through[len(results)] = i
        results.append((inputs.operands[i].type.shape, inputs.operands[i].type.dtype))
    return Findings(function.with_state(structure, inputs.structure), results, passed_through, None)


def _for_arguments(inputs: Inputs, examples: dict[Any, Example], avals: Sequence[Any]) -> Any:
    declared = inputs.function.options.output_shapes
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    if callable(declared):
        args, kwargs = trees.builder(inputs.structure)(shapes)
        return declared(*inputs.function.own_arguments(args), **kwargs)
    # Fixed shapes that came with examples describe the examples only.
    for path, shape in zip(trees.paths(inputs.structure), shapes, strict=True):
        is_own = inputs.function.role_of(path)[0] is Role.ARGUMENT  # A weight may be a shard.
        if is_own and path in examples and examples[path].shape != shape.shape:
            return None
    return declared
