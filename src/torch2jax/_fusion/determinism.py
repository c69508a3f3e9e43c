"""Scatters whose result is the same in every run, for `torch.use_deterministic_algorithms`.

On a GPU, XLA applies the updates of a scatter in parallel. Where several have one target, their
order then varies, and so does their sum or the one that is written last. XLA's flag against that is
for a whole program, so each such scatter is replaced here.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from .graph import Node
from .ops import Hardware
from .ops.arrays import index_dtype

# How each scatter combines an earlier value with a later one.
_COMBINATIONS: dict[Any, Callable[[Array, Array], Array]] = {
    lax.scatter_p: lambda earlier, later: later,
    lax.scatter_add_p: jnp.add,
    lax.scatter_mul_p: jnp.multiply,
}


def in_fixed_order(function: Callable[[], Any], node: Node, hardware: Hardware) -> Any:
    """The result of `function()`, which computes `node`.

    Its scatters are found in its jaxpr, since many are ones that JAX derives from a gather.
    """
    if hardware.is_cpu or not node.settings.deterministic:
        return function()
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(traced, []))


def _evaluate(closed: Any, operands: Sequence[Array]) -> list[Array]:
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *operands], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        primitive, params, inputs = equation.primitive, equation.params, map(read, equation.invars)
        if primitive in _COMBINATIONS and not params["unique_indices"]:
            outputs = [_ordered_scatter(_COMBINATIONS[primitive], params, *inputs)]
        elif primitive.name in ("jit", "custom_jvp_call"):
            outputs = _evaluate(params.get("jaxpr") or params["call_jaxpr"], list(inputs))
        else:
            outputs = jax.tree.leaves(primitive.bind(*inputs, **params))
        known.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _ordered_scatter(
    combine: Callable[[Array, Array], Array], params: Any, x: Array, indices: Array, updates: Array
) -> Array:
    """Sorts the updates by target, combines each run of them in order, and writes each total."""
    if 0 in x.shape or 0 in updates.shape:
        return x
    targets = _targets(params, x.shape, indices, updates.shape).reshape(-1)
    targets, updates = lax.sort_key_val(targets, jnp.ravel(updates), is_stable=True)

    def within_run(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return b[0], jnp.where(a[0] == b[0], combine(a[1], b[1]), b[1])

    _, totals = lax.associative_scan(within_run, (targets, updates))
    ends_run = jnp.append(targets[1:] != targets[:-1], True)
    flat = jnp.ravel(x)
    totals = combine(flat.at[targets].get(mode="clip"), totals)
    return flat.at[jnp.where(ends_run, targets, x.size)].set(totals, mode="drop").reshape(x.shape)


def _targets(params: Any, shape: tuple, indices: Array, updates_shape: tuple) -> Array:
    """For each update, the flat position that it goes to. One that is dropped gets the size."""
    numbers, size = params["dimension_numbers"], math.prod(shape)
    widths = (updates_shape[axis] for axis in numbers.update_window_dims)
    narrow = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    return lax.gather(
        lax.iota(index_dtype(size), size).reshape(shape),
        indices,
        lax.GatherDimensionNumbers(*numbers),  # Its fields mirror those of a scatter.
        [1 if axis in narrow else next(widths) for axis in range(len(shape))],
        mode=params["mode"],
        fill_value=size,
    )
