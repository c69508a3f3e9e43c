"""A program compiled for its device, as a function of tensors."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from ..._base.dtypes import dtype_j2t, narrowed
from ..._compat import jax2torch_api as compat
from ..._compat import jax_api
from ..._primitive import startup, unclaimed
from ..._program.program import TICKET_WORDS
from ...errors import ContractError
from . import transfer
from .program import Arrays, Program


def check_jax_can_run(name: str) -> None:
    if jax_api.computations_are_refused():
        raise ContractError(
            f"{name} is a jax2torch function, and was called inside a function that torch2jax "
            "wraps. XLA is waiting for that one, so running JAX there could deadlock. Split the "
            "torch code in two, and call the JAX function itself between the parts."
        )
    if startup.forked:
        raise RuntimeError(
            f"{name} is a jax2torch function, but this process was forked from one that had "
            "started JAX, whose threads do not survive a fork. Start workers with 'spawn', as in "
            "DataLoader(..., multiprocessing_context='spawn')."
        )


def _is_float8(dtype: torch.dtype) -> bool:
    """These cross as bytes, since DLPack lacks them in some of the supported releases."""
    return dtype.is_floating_point and dtype.itemsize == 1


def _carrier(like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """The type in which an input crosses to XLA.

    An axis of length 1 may have any stride, which XLA would take for another layout. So an input
    that has one crosses as a vector.
    """
    shape = (like.size,) if 1 in like.shape else like.shape
    return jax.ShapeDtypeStruct(
        shape, np.uint8 if _is_float8(dtype_j2t(like.dtype)) else like.dtype
    )


def _inputs_read(program: Program) -> list[int]:
    """A derivative takes all of the original's inputs, but most read only a few."""
    jaxpr = program.jaxpr.jaxpr
    read = {id(var) for eqn in jaxpr.eqns for var in eqn.invars} | set(map(id, jaxpr.outvars))
    return [i for i, var in enumerate(jaxpr.invars) if id(var) in read and var.aval.size]


def _all_true(flags: Tensor) -> bool:
    return all(flags.tolist()) if flags.ndim == 1 else bool(flags.all())  # The first is quicker.


class Executable:
    """It is compiled even under `jax.disable_jit`, where an output could be an input itself."""

    def __init__(self, program: Program) -> None:
        self._origin, self._guarded = program.origin, program.guarded
        self._result_count, self._output_count = program.result_count, len(program.outputs)
        self._carriers = {i: _carrier(program.inputs[i]) for i in _inputs_read(program)}
        # For each input that is read: its position, its dtype, and its carrier if that differs.
        self._read = [
            (i, dtype_j2t(program.inputs[i].dtype), None if like == program.inputs[i] else like)
            for i, like in self._carriers.items()
        ]
        dtypes = [dtype_j2t(output.dtype) for output in program.outputs]
        self._float8_outputs = {i: dtype for i, dtype in enumerate(dtypes) if _is_float8(dtype)}
        # A function that torch2jax wraps leaves a graph behind, and a residual is its ticket.
        self._tickets = [
            i
            for i, like in enumerate(program.outputs[self._result_count :], self._result_count)
            if like.dtype == np.int32 and like.shape[-1:] == (TICKET_WORDS,)
        ]
        self._jax_device = transfer.jax_device(program.origin.device)
        self._on_cpu = program.origin.device.type == "cpu"
        self._compiled = self._compile(program)

    def _compile(self, program: Program) -> Any:
        def function(*arrays: Any) -> Arrays:
            given = dict(zip(self._carriers, arrays, strict=True))
            inputs = []
            for i, like in enumerate(program.inputs):
                if i in given:
                    inputs.append(given[i].view(like.dtype).reshape(like.shape))
                else:
                    inputs.append(jnp.zeros(like.shape, like.dtype))
            outputs = list(program.evaluate(*inputs))
            for i in self._float8_outputs:
                outputs[i] = outputs[i].view(np.uint8)
            return outputs or [jnp.zeros(())]  # Taking an output is what waits for the computation.

        function.__name__ = program.origin.name  # Profiles show it.
        sharding = jax_api.single_device_sharding(self._jax_device)
        types = [like.update(sharding=sharding) for like in self._carriers.values()]
        with compat.x64_mode(program.origin.x64):
            return jax.jit(function, out_shardings=sharding).lower(*types).compile()

    def run(self, tensors: Sequence[Tensor], own_residuals: bool = False) -> list[Tensor]:
        """With `own_residuals`, torch code may use the residuals as freely as the results."""
        origin = self._origin
        if origin.x64 != jax_api.x64_enabled() or compat.jit_is_disabled():
            with compat.x64_mode(origin.x64), jax.disable_jit(False):
                return self.run(tensors, own_residuals)
        check_jax_can_run(origin.name)

        if self._tickets:
            unclaimed.free_if_grown()
        lent = [self._lendable(tensors, *read) for read in self._read]
        if self._on_cpu:
            arrays = self._compiled(*[compat.array_over(x, self._jax_device, None) for x in lent])
            outputs = [compat.tensor_over(array, None) for array in arrays]
        else:
            copied = self._output_count if own_residuals else self._result_count
            arrays, outputs = transfer.run_on_gpu(self._compiled, lent, origin.device, copied)

        # A graph is kept only while its ticket is in a live JAX array. So the ticket's storage
        # holds the array. The tensor must not, since a saved-tensor hook may pickle that.
        for i in self._tickets:
            vars(outputs[i].untyped_storage())["ticket"] = arrays[i]
        for i, dtype in self._float8_outputs.items():
            outputs[i] = outputs[i].view(dtype)
        if self._guarded and not _all_true(outputs[-1]):
            raise self._changed_input(outputs[-1])
        return outputs[: self._output_count]

    def _lendable(self, tensors: Sequence[Tensor], position: int, dtype: Any, view: Any) -> Tensor:
        tensor = tensors[position]
        if tensor.dtype != dtype:
            tensor = narrowed(tensor.detach(), dtype, self._place(position))
        tensor = transfer.lendable(tensor)
        return tensor if view is None else tensor.view(view.shape).view(dtype_j2t(view.dtype))

    def _place(self, position: int) -> str:
        places = self._origin.places
        return f"{self._origin.name}: {places[position] if position < len(places) else 'a tangent'}"

    def _changed_input(self, unchanged: Tensor) -> RuntimeError:
        by_input = unchanged.reshape(-1, len(self._guarded)).all(0).tolist()  # vmap adds axes.
        return RuntimeError(
            f"{self._place(self._guarded[by_input.index(False)])} is needed for the gradient, but "
            "it has been modified by an inplace operation since the call, through .data or NumPy "
            "perhaps. Write to it after the backward pass, or pass a clone."
        )
