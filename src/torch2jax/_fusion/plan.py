"""Decides, while JAX traces a call, whether the function can be fused at all."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._base.warn import warn_once
from .._compat import torch_api, torch_settings
from .._observe.learned import learned
from .._observe.sandbox import opened
from .._program.function import Function
from .._program.operand import ArrayType
from .._program.program import Call, Derivative, Program
from .._program.signature import Signature
from .._program.task import Task
from ..errors import ContractError, PerformanceWarning, StateWarning
from . import purity
from .autocast import AutocastRules
from .constants import Constant, constant_for
from .graph import Graph, Value
from .outcomes import Obstacle
from .tracing import Tracer
from .untraceable import Untraceable


class Plan:
    """What all the tasks of one signature share."""

    def __init__(self, signature: Signature, device: torch.device) -> None:
        """`device` is where the call seems likely to run."""
        self.signature = signature
        self.constants: list[Constant] = []  # These follow the signature's own operands.
        self.obstacle: Obstacle | None = None  # Why every task is an ordinary call.
        # What a fused call computes in another way than an ordinary call does. If there is such a
        # thing, a derivative cannot be an ordinary call, since it would be that of another
        # function.
        self.commitment: str | None = None
        # Only then does a trace depend on the platform.
        self.uses_autocast = signature.function.options.autocast is not None
        self.lowered: dict[Any, Any] = {}  # For the lowering's own use.
        self._graphs: dict[Any, Graph] = {}
        self._tracer, self._settings = Tracer(signature), _settings()
        self._first_operands: list[np.ndarray] = []
        # Tensors that Python reads, or that only a backward pass reads, cannot be operands.
        self._baked: dict[Constant, np.ndarray] = {}
        self._arrays: list[tuple[np.ndarray, bytes]] = []  # NumPy's, in the closure.
        try:
            self._examine(device)
        except Untraceable as error:
            self.constants, self.obstacle = [], Obstacle(str(error), error.remedy)
            give_up(signature.function, self.obstacle)

    @property
    def program(self) -> "FusedCall":
        return FusedCall(self.signature, plan=self)

    def graph(self, task: Task, shapes: Sequence[tuple[int, ...]], on_cuda: bool) -> Graph:
        rules = AutocastRules(of_cuda=on_cuda and self.uses_autocast)
        key = task, tuple(shapes), rules.of_cuda
        if key not in self._graphs:
            if not self.has_same_closure(in_call=True) or self._values_changed():
                raise ContractError(
                    f"What {self.signature.function.name} closes over has changed since JAX traced "
                    f"the call, so {task.program.describe()} would be that of another function. "
                    "Pass the value as an argument, or call jax.clear_caches() so that JAX traces "
                    "it again."
                )
            self._graphs[key] = self._trace(task, shapes, rules)
        return self._graphs[key]

    def operands(self, borrow: bool = False) -> list[np.ndarray]:
        """With `borrow`, the call must have ended before the user can write to the tensors."""
        arrays = [constant.lent() if borrow else constant.array() for constant in self.constants]
        if self._filled_once is not None:
            self._first_operands = self._first_operands or arrays
            if any(map(operator.is_not, arrays, self._first_operands)):
                self.warn_of_refilling()
        return arrays

    def warn_of_refilling(self) -> None:
        """The closure has changed, so a value that torch would have remembered may be another."""
        if self._filled_once is not None:
            function = self.signature.function
            message = (
                f"{function.name} fills in {self._filled_once} on first use. A fused call never "
                "stores that value, but computes it from the closure, which has now changed. To "
                "keep the first value, call the function once in torch before you wrap it."
            )
            warn_once(function, message, StateWarning, topic="refilled")

    @property
    def _filled_once(self) -> str | None:
        seen = learned[self.signature].observations
        return seen.filled_once if seen is not None and self.obstacle is None else None

    @functools.cached_property
    def can_borrow(self) -> bool:
        return self._filled_once is None and any(c.can_be_lent for c in self.constants)

    def baked(self, constant: Constant) -> np.ndarray:
        return self._baked.setdefault(constant, constant.array())

    def is_stale(self) -> bool:
        """Whether something has changed that the traces took as fixed."""
        return self.obstacle is None and (
            self._settings != _settings()
            or self._values_changed()
            or not all(constant.has_same_type for constant in self.constants)
        )

    def has_same_closure(self, in_call: bool = False) -> bool:
        return learned[self.signature].is_current_for_fusion(self._traces_alike, in_call)

    def _traces_alike(self) -> bool:
        try:
            return all(
                purity.same_graph(graph, self._tracer.trace(task, shapes, AutocastRules(of_cuda)))
                for (task, shapes, of_cuda), graph in list(self._graphs.items())
            )
        except Untraceable:
            return False

    def _values_changed(self) -> bool:
        if any(array.tobytes() != before for array, before in self._arrays):
            now = [(array, array.tobytes()) for array, _ in self._arrays]
            if not self._traces_alike():  # No trace may have read the array, as for a meter.
                return True
            self._arrays = now
        return any(
            not constant.has_same_type or constant.array() is not array
            for constant, array in self._baked.items()
        )

    def _trace(self, task: Task, shapes: Sequence[tuple[int, ...]], rules: AutocastRules) -> Graph:
        graph = self._tracer.trace(task, shapes, rules)
        for tensor in graph.inspected:
            self.baked(constant_for(tensor))
        return graph

    def _first_trace(self, call: Call, on_cuda: bool) -> tuple[Graph, AutocastRules]:
        """It also shows whether the function uses autocast, and CUDA so needs its own trace."""
        rules = AutocastRules(of_cuda=on_cuda and self.uses_autocast)
        try:
            graph = self._trace(Task.of(call), [t.shape for t in call.inputs], rules)
        except Untraceable:  # Without CUDA's casts, the operands of a product may not even match.
            if rules.of_cuda or not (on_cuda and rules.were_used):
                raise
        self.uses_autocast |= rules.were_used
        if on_cuda and self.uses_autocast and not rules.of_cuda:
            return self._first_trace(call, on_cuda)
        return graph, rules

    def _examine(self, device: torch.device) -> None:
        signature = self.signature
        if signature.declared and not signature.function.options.has_side_effect:
            purity.observe_without_data(signature)
        purity.require_no_known_effect(signature)
        forward, rules = self._first_trace(Call(signature), on_cuda=device.type != "cpu")
        if learned[signature].observations is None:  # The trace may have found a better path.
            with self._tracer.as_traced():
                purity.observe_without_data(signature)
            purity.require_no_known_effect(signature)
        if learned[signature].observations is None:
            raise Untraceable("needs data to run, which output_shapes= rules out while JAX traces")
        self.constants = [constant_for(tensor) for tensor in forward.constants.values()]
        # A plain call will need this very graph. It reads its last operands as constants.
        forward.inputs += [Value(c.type.shape, c.type.dtype) for c in self.constants]
        shapes = tuple(value.shape for value in forward.inputs)
        self._graphs[Task.of(self.program), shapes, rules.of_cuda] = forward
        with opened(signature.inputs) as sandbox:
            arrays = [holder.value for holder in sandbox.closure.host_arrays()]
        self._arrays = [(array, array.tobytes()) for array in arrays]
        draws = any(node.ordinal is not None for node in forward.nodes)
        draws |= learned[signature].policy.needs_key
        if draws and not signature.inputs.is_seeded:
            raise Untraceable("draws random numbers, but the call has no rng=")
        if draws:
            self.commitment = "random numbers"
        elif signature.mixes_rows and signature.inputs.rows_from:
            self.commitment = "batch statistics"  # On Auto axes, a call's are those of its shard.
        if self.commitment and signature.function.options.fuse != "strict":
            self._tracer.require_traceable_gradient(rules)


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


def give_up(function: Function, obstacle: Obstacle) -> None:
    """Says that an ordinary call will run in place of XLA's operators, or refuses that."""
    why = f"{obstacle.cause}. {obstacle.remedy}"
    if function.options.fuse == "strict":
        raise ContractError(
            f"{function.name} cannot be fused. {why} Or pass fuse=True to let it run as an "
            "ordinary torch call."
        )
    message = f"{function.name} cannot be fused, so it runs as an ordinary torch call. {why}"
    warn_once(function, f"{message} Or leave out fuse=.", PerformanceWarning, topic="fuse")


def _settings() -> tuple[Any, ...]:
    hooks = [key for table in torch_api.GLOBAL_HOOKS for key in table]
    return torch_settings.current(), torch.get_default_dtype(), hooks
