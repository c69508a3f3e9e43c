"""Turns the primitive into a custom call, or under `fuse=` leaves it to `fused.py`."""

from typing import Any

import jax
import numpy as np

from .._compat import compiler_settings, jax_api
from .._modes import higher_order, randomness
from .._observe import fresh_arguments
from .._observe.learned import learned
from .._program.task import Task
from . import registry
from .partitioning import partitioned
from .rules import torch_call
from .startup import TARGET


def _lower(ctx: Any, *operands: Any, task: Task) -> Any:
    learned[task.signature].bindings.check()
    fresh_arguments.settle(task)
    if task.signature.synchronised_by and jax_api.is_in_old_pmap(ctx):  # Tracing cannot see it.
        raise task.signature.function.unsynchronised(task.signature.synchronised_by)
    if task.signature.function.options.fuse:
        from . import fused  # Its table of operators is slow to import.

        if (results := fused.lower(ctx, operands, task)) is not None:
            return results
    for platform in set(ctx.module_context.platforms) - {"cpu", "cuda", "rocm"}:
        raise NotImplementedError(
            f"torch2jax runs on CPUs and GPUs, not on {platform!r}. Only fuse= needs no torch."
        )
    _install_kernels(task)
    compiler_settings.note()
    registration = registry.register(task)
    jax_api.keep_alive(ctx, registration)
    name = registration.runner.name
    # XLA replicates any other call by itself, but refuses to guess for one with a side effect.
    needs_rule = any(task.program.ticket.factors) or task.has_side_effect
    if needs_rule and jax_api.partitioner_decides(ctx):
        function = partitioned(task)
        results = jax_api.lower_partitioned(ctx, function, operands, name, task.has_side_effect)
        return results[: len(task.outputs)]
    rule = jax.ffi.ffi_lowering(
        TARGET, has_side_effect=task.has_side_effect, operand_output_aliases=dict(task.aliases)
    )
    with jax_api.operation_named(task.program.describe()):
        return rule(ctx, *operands, name=name, num_devices=np.int64(jax_api.device_count(ctx)))


def _install_kernels(task: Task) -> None:
    """torch's dispatcher should not change while several of XLA's threads are calling into it."""
    program, policy = task.program, learned[task.signature].policy
    if program.order or task.record or policy.may_draw or task.signature.inputs.is_seeded:
        randomness.interceptor.install()
    if program.order or (program.levels and policy.has_attention):
        higher_order.interceptor.install()


jax_api.register_lowering(torch_call, _lower)
