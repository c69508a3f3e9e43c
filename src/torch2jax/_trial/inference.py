"""Completes a `Signature`, by finding out what the function returns for its inputs."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from .._base import pytrees, trees
from .._base.convert import to_tensor
from .._compat import jax_api, self_test
from .._devices.trial_device import trial_device
from .._modes import randomness
from .._observe.bindings import Bindings
from .._observe.learned import learned, scan_closure
from .._program.mesh_layout import MeshLayout
from .._program.operand import Operand
from .._program.signature import Inputs, Signature
from .declared import declared_results
from .examples import Example
from .results import make_signature
from .run import run_trial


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

    signature = make_signature(inputs, found, closure, is_split=layout is not None)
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
