"""Decides, while JAX traces a call, whether the function can be fused at all."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._base.warn import warn_once
from .._compat import torch_fx as compat
from .._observe.learned import learned
from .._program.function import Function
from .._program.operand import ArrayType
from .._program.program import Call, Derivative, Program
from .._program.signature import Signature
from .._program.task import Task
from ..errors import ContractError, PerformanceWarning
from .capture import Captured
from .constants import Constant, constant_for
from .tracing import trace
from .untraceable import Untraceable


class Plan:
    """What all the tasks of one signature share."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.constants: list[Constant] = []  # These follow the signature's own operands.
        self.obstacle: str | None = None  # Why every task is an ordinary call.
        # What a fused call computes in another way than an ordinary call does. If there is such a
        # thing, a derivative cannot be an ordinary call, since it would be that of another
        # function.
        self.commitment: str | None = None
        self.lowered: dict[Any, Any] = {}  # For the lowering's own use.
        self._graphs: dict[Any, Captured] = {}
        self._settings = _settings()
        # Tensors that only a backward pass reads are found too late to become operands.
        self._baked: dict[Constant, np.ndarray] = {}
        try:
            self._examine()
        except Untraceable as error:
            self.constants, self.obstacle = [], str(error)
            give_up(signature.function, self.obstacle)

    @property
    def program(self) -> "FusedCall":
        return FusedCall(self.signature, plan=self)

    def graph(self, task: Task, shapes: Sequence[tuple[int, ...]]) -> Captured:
        key = task, tuple(shapes)
        if key not in self._graphs:
            self._graphs[key] = trace(task, shapes)
        return self._graphs[key]

    def operands(self) -> list[np.ndarray]:
        return [constant.array() for constant in self.constants]

    def baked(self, constant: Constant) -> np.ndarray:
        return self._baked.setdefault(constant, constant.array())

    def is_stale(self) -> bool:
        """Whether something has changed that the traces took as fixed."""
        return self.obstacle is None and (
            self._settings != _settings()
            or not all(constant.has_same_type for constant in (*self.constants, *self._baked))
            or any(constant.array() is not array for constant, array in self._baked.items())
        )

    def _examine(self) -> None:
        signature = self.signature
        _require_pure(signature)
        call = Call(signature)
        forward = trace(Task.of(call), [t.shape for t in call.inputs])
        self.constants = [constant_for(tensor) for tensor in forward.constants.values()]
        draws = learned[signature].policy.needs_key
        if draws and not signature.inputs.is_seeded:
            raise Untraceable("draws random numbers, but the call has no rng=")
        module = signature.function.module
        if draws:
            self.commitment = "random numbers"
        elif module and module.shard_state and signature.inputs.rows_from:
            self.commitment = "batch statistics"


@dataclasses.dataclass(frozen=True)
class FusedCall(Call):
    """A call under `fuse=`. Its last operands are the tensors that the function closes over."""

    plan: Plan = dataclasses.field(kw_only=True)

    @functools.cached_property
    def inputs(self) -> tuple[ArrayType, ...]:
        own = [operand.type for operand in self.signature.inputs.operands]
        return self._operand_types(own + [constant.type for constant in self.plan.constants])


def plan_of(program: Program) -> Plan:
    while isinstance(program, Derivative):
        program = program.program
    assert isinstance(program, FusedCall)
    return program.plan


def give_up(function: Function, obstacle: str) -> None:
    """Says that an ordinary call will run in place of XLA's operators, or refuses that."""
    if function.options.fuse == "strict":
        raise ContractError(
            f"{function.name} cannot be fused. {obstacle}. Change that, or pass fuse=True to let "
            "it run as an ordinary torch call."
        )
    message = (
        f"{function.name} cannot be fused, so it runs as an ordinary torch call. {obstacle}. "
        "Change that, or leave out fuse=."
    )
    warn_once(function, message, PerformanceWarning, topic="fuse")


def _require_pure(signature: Signature) -> None:
    """A fused call runs no Python, so it would lose any effect that the function has."""
    seen = learned[signature].observations
    if signature.function.options.has_side_effect:
        raise Untraceable("has a side effect, as has_side_effect=True says")
    if seen is None:
        raise Untraceable("must not run while JAX traces, as output_shapes= says")
    carries_state = learned[signature].policy.carries_state
    if carries_state or seen.stores_tensors or seen.written_closed_over or seen.kept_inputs:
        raise Untraceable("changes what it closes over")
    if seen.host_generator:  # A number that it drew would be the same in every call.
        raise Untraceable("draws from a generator of Python or NumPy")
    if seen.uses_global_generator:
        raise Untraceable("seeds or rewinds torch's generator, as a checkpoint with dropout does")


def _settings() -> tuple[Any, ...]:
    return compat.matmul_precision(), compat.convolution_precision(), torch.get_default_dtype()
