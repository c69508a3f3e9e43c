"""The private JAX API that lowering a primitive to other JAX operations needs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import config, core, mesh
from jax._src.interpreters import mlir
from jax.sharding import AbstractMesh

_SETTING = "abstract_mesh_context_manager"  # Newer releases keep it in `mesh`.
_ABSTRACT_MESH = getattr(mesh if hasattr(mesh, _SETTING) else config, _SETTING)


def plain_types(avals: Sequence[Any]) -> tuple[Any, ...]:
    """Shapes and dtypes, without shardings, manual axes or weakness."""
    with _no_mesh():
        return tuple(core.ShapedArray(aval.shape, aval.dtype) for aval in avals)


def lower_inline(ctx: Any, function: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
    """Lowers `function(*operands)` in place of a primitive. x64 must be on.

    It is traced as if there were no mesh. On Explicit axes JAX would otherwise ask for a sharding
    at each ambiguous operation. XLA chooses those, and only the results are constrained.
    """
    inner = ctx.replace(
        avals_in=plain_types(ctx.avals_in), avals_out=plain_types(ctx.avals_out), jaxpr_eqn_ctx=None
    )
    if ctx.dim_var_values:
        inner = _with_wide_dimensions(inner)
    with _no_mesh(), jax.disable_jit(False):
        results = mlir.lower_fun(function)(inner, *operands)
    if ctx.tokens_out is None:
        ctx.set_tokens_out(inner.tokens_out)
    pairs = zip(results, ctx.avals_out, strict=True)
    return [mlir.lower_with_sharding_in_types(ctx, result, aval) for result, aval in pairs]


def _with_wide_dimensions(ctx: Any) -> Any:
    """An export for several platforms passes the platform's number to every function in it.

    That has 64 bits in a function which is lowered with x64 on. So the number is widened, and such
    functions are cached apart from those of the program around them.
    """
    wide = mlir.ir.RankedTensorType.get((), mlir.ir.IntegerType.get_signless(64))
    caches = ctx.module_context.cached_primitive_lowerings.setdefault(
        __name__, {"lowering_cache": {}, "cached_primitive_lowerings": {}}
    )
    return ctx.replace(
        module_context=ctx.module_context.replace(**caches),
        dim_var_values=[mlir.hlo.convert(wide, value) for value in ctx.dim_var_values],
    )


@contextlib.contextmanager
def _no_mesh() -> Iterator[None]:
    """The public way to set a mesh refuses one of another size."""
    before = _ABSTRACT_MESH.swap_local(AbstractMesh((), ()))
    try:
        yield
    finally:
        _ABSTRACT_MESH.set_local(before)
