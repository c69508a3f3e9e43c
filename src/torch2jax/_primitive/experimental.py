"""Rules for the transformations in `jax.experimental`, each of which keeps a table of its own."""

from typing import Any

from jax.experimental import jet

from .._compat import jax_api
from .._program.task import Task
from .rules import torch_call


def _refuse_jet(*_: Any, task: Task) -> Any:
    raise NotImplementedError(
        "jet needs a Taylor rule for each operator, and torch has none for "
        f"{task.program.describe()}. Nest jax.jvp instead."
    )


jet.jet_rules[torch_call] = _refuse_jet  # type: ignore[assignment]
jax_api.check_for_nans_under_checkify(torch_call)
