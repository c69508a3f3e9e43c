"""Runs a JAX function, and collects the torch calls that it makes."""

from collections.abc import Callable
from typing import Any

import jax

from ..._compat import jax_api, jax_spy
from ..._execute.log import LoggedCall, logging
from ..._primitive.rules import torch_call
from ..._program.signature import Signature
from .findings import report_on
from .report import Report


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Runs `fn(*args, **kwargs)` once, and reports on each torch call in it. Print the report.

    `fn` is any JAX function, jitted or not. The report says how each call ran, what that cost, and
    what to change. Its `result` is what `fn` returned. Calls that other threads make meanwhile are
    in it too. On a GPU, each call is waited for, to tell whether the host or the GPU limits it.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}. Use explain(fn, *args).")
    if jax_api.outermost_trace() is not None:
        raise TypeError(
            "explain runs fn, so it cannot be inside jit, grad or vmap. Put those inside it: "
            "explain(jax.jit(fn), *args)."
        )
    programs: dict[Signature, set[Any]] = {}

    def note(params: dict[str, Any]) -> None:
        programs.setdefault(params["task"].signature, set()).add(params["task"].program)

    # A fused call runs no Python, so it shows only in the jaxpr.
    with logging() as log, jax_spy.on_each_use(torch_call, note):
        result = jax.block_until_ready(fn(*args, **kwargs))
        jax.effects_barrier()
    calls: dict[Signature, list[LoggedCall]] = {signature: [] for signature in programs}
    for call in log:
        calls.setdefault(call.task.signature, []).append(call)
    reports = (report_on(s, programs.get(s, set()), made) for s, made in calls.items())
    return Report(tuple(report for report in reports if report is not None), result)
