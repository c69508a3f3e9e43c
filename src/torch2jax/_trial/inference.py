"""Completes a `Signature`, by finding out what the function returns for its inputs."""

import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from .._base import pytrees, trees
from .._base.convert import to_tensor
from .._base.dtypes import held_as, shared_dtype
from .._compat import jax_api, self_test
from .._devices.trial_device import trial_device
from .._modes import randomness
from .._observe.bindings import Bindings
from .._observe.closure import ClosureScan
from .._observe.learned import learned, scan_closure
from .._program.mesh_layout import MeshLayout
from .._program.operand import ROWS, ArrayType, Operand
from .._program.signature import Inputs, Signature
from .declared import declared_results
from .examples import Example
from .run import Findings, run_trial


def infer(
    inputs: Inputs, examples: dict[Any, Example], values: Sequence[Any], layout: MeshLayout | None
) -> Signature:
    """`values` are the call's own arrays, which may be tracers."""
    self_test.run_once()
    function, closure = inputs.function, scan_closure(inputs)
    tensors = closure.of_type(Tensor)
    if any(map(torch.nn.parameter.is_lazy, tensors)):
        raise ValueError(
            f"{function.name} uses a lazy module whose weights do not exist yet. Call it once in "
            "torch before wrapping it."
        )
    found = declared_results(inputs, examples, list(map(jax.typeof, values)), layout)
    if found is None:
        device = trial_device(values, tensors)
        found = run_trial(inputs, closure, device, lambda: _known_values(inputs, values, examples))

    signature = _signature(inputs, found, closure, is_split=layout is not None)
    if found.observations is not None:
        learned[signature].record(found.observations)
        if found.observations.draws and not inputs.is_seeded:
            randomness.warn_unseeded(function)
    learned[signature].bindings = Bindings(function.name, closure)
    pytrees.register_containers(signature.result_structure)
    return signature


def _known_values(
    inputs: Inputs, values: Sequence[Any], examples: dict[Any, Example]
) -> list[list[Tensor | None]]:
    """Sets of arguments to try: the call's own values where they exist yet, then the examples'."""
    given = [examples[p].value if p in examples else None for p in trees.paths(inputs.structure)]
    given = list(map(_as_tensor, given, inputs.arguments))
    own = list(map(_as_tensor, map(jax_api.concrete, values), inputs.arguments))
    if all(t is None for t in own):
        return [given]
    return [[g if t is None else t for t, g in zip(own, given, strict=True)], given]


def _as_tensor(value: Any, operand: Operand) -> Tensor | None:
    """None unless `value` has the operand's shape, and this process can read it."""
    if value is None or tuple(value.shape) != operand.type.shape:
        return None
    if isinstance(value, jax.Array):
        if value.is_deleted() or not (value.is_fully_addressable or value.is_fully_replicated):
            return None
        value = np.asarray(value)
    return value if isinstance(value, Tensor) else to_tensor(value)


def _signature(inputs: Inputs, found: Findings, closure: ClosureScan, is_split: bool) -> Signature:
    function, module = inputs.function, inputs.function.module
    covers_every_path = found.observations is not None and found.observations.covers_every_path
    rows = inputs.local_rows([operand.type for operand in inputs.operands]).get(ROWS)
    results, forwarded, state, updated = [], [], [], []
    for j, path in enumerate(trees.paths(found.structure)):
        shape, dtype = found.results[j]
        label, key = f"{function.name}: {function.result_label(path)}", function.state_key(path)
        if module is not None and key is not None:
            # A buffer that this run left alone may still be updated on another path.
            if j in found.echoes and (covers_every_path or key in module.frozen):
                forwarded.append((j, found.echoes[j]))
                continue
            state.append(key)
            if j not in found.echoes:
                updated.append(key)
        elif rows is not None and shape[:1] != (rows,):
            raise ValueError(
                f"{label} has shape {shape}, but batch_axes promises that every result has the "
                f"{rows} rows on axis 0. Return one value per row, and reduce in JAX."
            )
        rows_axis = 0 if rows is not None and key is None else None
        dtype = held_as(shared_dtype(dtype, label), inputs.x64)
        results.append(ArrayType.of(shape, dtype, rows_axis))
    if module and updated and module.shard_state is None and (rows is not None or is_split):
        raise ValueError(
            f"{function.name} updates state[{updated[0]!r}], and each shard would update it from "
            "its own rows. Pass shard_state='mean' to wrap_module to average the updates."
        )

    types = [(operand.type, operand.torch_dtype) for operand in inputs.operands]
    behaviour = function.options.behaviour()
    text = repr((function.name, closure.digest(), behaviour, types, results, forwarded, inputs.x64))
    return Signature(
        inputs,
        found.structure,
        tuple(results),
        tuple(forwarded),
        state_count=len(state),
        declared=found.observations is None,
        has_unconfirmed_empty_result=not covers_every_path and any(0 in r.shape for r in results),
        digest=hashlib.sha256(text.encode()).hexdigest(),
    )
