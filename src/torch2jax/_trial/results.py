"""Makes a `Signature` of what a function was found to return."""

import dataclasses
import hashlib
from collections.abc import Sequence

import torch

from .._base import trees
from .._base.dtypes import held_as, is_inexact, shared_dtype
from .._observe.closure import ClosureScan
from .._observe.digest import digest
from .._program.operand import ROWS, ArrayType, Role
from .._program.signature import Inputs, Signature
from .attempt import Findings
from .synchronised import synchronising_layer


def make_signature(
    inputs: Inputs, found: Findings, closure: ClosureScan, is_split: bool
) -> Signature:
    function, module = inputs.function, inputs.function.module
    covers_every_path = found.observations is not None and found.observations.covers_every_path
    rows = inputs.local_rows([operand.type for operand in inputs.operands]).get(ROWS)
    results: list[ArrayType] = []
    forwarded, state, updated, scalars = [], [], [], []
    for j, path in enumerate(trees.paths(found.structure)):
        shape, dtype = found.results[j]
        label, key = f"{function.name}: {function.result_label(path)}", function.state_key(path)
        if module is not None and key is not None:
            # A buffer that this run left alone may still be updated on another path.
            if j in found.passed_through and (covers_every_path or key in module.frozen):
                forwarded.append((j, found.passed_through[j]))
                continue
            state.append(key)
            if j not in found.passed_through:
                updated.append(key)
        elif rows is not None and shape == () and function.options.shard_scalars:
            _check_scalar(label, shared_dtype(dtype, label), function.options.shard_scalars)
            scalars.append(len(results))
            shape = (rows,)
        elif rows is not None and shape[:1] != (rows,):
            other = "" if shape else ", or pass shard_scalars='mean' or 'sum'"
            raise ValueError(
                f"{label} has shape {shape}, but batch_axes promises that every result has the "
                f"{rows} rows on axis 0. Return one value per row, and reduce in JAX{other}."
            )
        rows_axis = 0 if rows is not None and key is None else None
        dtype = held_as(shared_dtype(dtype, label), inputs.x64)
        results.append(ArrayType.of(shape, dtype, rows_axis))
    synchronised_by = synchronising_layer(inputs, found, closure, updates_state=bool(updated))
    may_be_split = (rows is not None or is_split) and synchronised_by is None
    if module and updated and module.shard_state is None and may_be_split:
        raise ValueError(
            f"{function.name} updates state[{updated[0]!r}], and each shard would update it from "
            "its own rows. Pass shard_state='mean' to wrap_module to average the updates."
        )

    in_place = _updated_in_place(inputs, found, results, forwarded)
    types = [(operand.type, operand.torch_dtype) for operand in inputs.operands]
    behaviour = function.options.behaviour()
    own_places = found.observations.own_places if found.observations else ()
    code = function.name, digest(closure, own_places), trees.outline(inputs.structure)
    text = repr((code, behaviour, types, results, forwarded, in_place, inputs.x64))
    if scalars or synchronised_by:
        text += repr((scalars, synchronised_by))
    return Signature(
        inputs,
        found.structure,
        tuple(results),
        tuple(forwarded),
        state_count=len(state),
        updated_in_place=in_place,
        declared=found.observations is None,
        has_unconfirmed_empty_result=not covers_every_path and any(0 in r.shape for r in results),
        digest=hashlib.sha256(text.encode()).hexdigest(),
        scalars=tuple(scalars),
        synchronised_by=synchronised_by,
    )


def with_result_shapes(signature: Signature, shapes: Sequence[tuple[int, ...]]) -> Signature:
    pairs = zip(shapes, signature.results, strict=True)
    results = tuple(ArrayType.of(shape, old.dtype) for shape, old in pairs)
    digest = hashlib.sha256(repr((signature.digest, results)).encode()).hexdigest()
    return dataclasses.replace(signature, results=results, digest=digest)


def _check_scalar(label: str, dtype: torch.dtype, how: str) -> None:
    if dtype == torch.bool or (how == "mean" and not is_inexact(dtype)):
        raise TypeError(
            f"{label} is a {dtype}, which cannot hold the {how} over the shards that shard_scalars "
            "asks for. Cast it, or return one value per row."
        )


def _updated_in_place(
    inputs: Inputs, found: Findings, results: list[ArrayType], forwarded: list[tuple[int, int]]
) -> tuple[tuple[int, int], ...]:
    """For `Signature.updated_in_place`. A buffer counts even if only another path may update it."""
    skipped, pairs = dict(forwarded), dict[int, int]()
    positions = [j for j in range(len(found.results)) if j not in skipped]
    for index, position in enumerate(positions):
        i = found.updates.get(position, found.passed_through.get(position))
        if i is None or not (position in found.updates or inputs.operands[i].role is Role.STATE):
            continue
        if i not in inputs.casts and inputs.operands[i].type == results[index]:
            pairs.setdefault(i, index)
    return tuple(pairs.items())
