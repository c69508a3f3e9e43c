"""Outside `jit`, the shape of a result may depend on the data, as that of `jnp.nonzero` does.

An eager call is compiled for the shapes that its trial run found. If the function then returns
others, the call fails, and its error carries the results. A plain call simply returns those. Under
`grad` JAX must know the shapes in advance, so the call is made again for the new ones. A function
with state must not run twice, so it has a trial run before each such call instead.
"""

from collections.abc import Sequence
from typing import Any

import jax
from torch import Tensor

from .._base.convert import to_array
from .._compat import jax_api
from .._execute.retry import may_repeat
from .._observe.learned import learned
from .._program.program import Call
from .._program.signature import Signature
from .._program.task import Task


def take_results(
    error: BaseException, signature: Signature, operands: Sequence[Any]
) -> list[Tensor] | None:
    """What the function returned, if `error` only says that the shapes differ, and they may."""
    results, options = vars(error).pop("results", None), signature.function.options
    promises_shapes = options.batch_axes is not None or options.out_specs is not None
    if results is None or promises_shapes or signature.declared:
        return None
    values = list(map(jax_api.concrete, operands))  # A row of a `vmap` has none.
    if any(v is None or (isinstance(v, jax.Array) and len(v.devices()) > 1) for v in values):
        return None
    if Task.of(Call(signature)).has_side_effect:
        # JAX keeps the outcome of the last program with an effect on each device, and would raise
        # this error again in `effects_barrier` or at exit. A program that succeeds replaces it.
        _harmless_effect(jax.device_put(0, _committed_device(values)))
    if jax_api.outermost_trace() is not None and not _may_run_again(signature):
        error.add_note("To differentiate it, torch2jax would have to repeat its side effects.")
        return None
    return results


@jax.jit
def _harmless_effect(placed: jax.Array) -> None:
    jax.debug.callback(lambda _: None, placed)


def as_arrays(results: list[Tensor], signature: Signature, operands: Sequence[Any]) -> list[Any]:
    arrays = [to_array(tensor, signature.result_label(i)) for i, tensor in enumerate(results)]
    return jax.device_put(arrays, _committed_device(operands))


def _committed_device(values: Sequence[Any]) -> Any:
    """Where JAX runs a call with these operands. None is the default device."""
    committed = (x for x in values if isinstance(x, jax.Array) and x.committed)
    return next((device for x in committed for device in x.devices()), None)


def _may_run_again(signature: Signature) -> bool:
    seen = learned[signature].observations
    changes_something = seen is None or bool(seen.changed or seen.host_generator)
    return may_repeat(signature) and not changes_something


def needs_trial_each_time(signature: Signature) -> bool:
    """Whether a function whose shapes may vary must have them predicted for the coming call."""
    if signature.function.options.has_side_effect:  # A trial run could not undo that.
        return False
    is_transformed = jax_api.outermost_trace() is not None
    return is_transformed and jax_api.is_eager() and not _may_run_again(signature)
