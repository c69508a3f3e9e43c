"""The options of `wrap-torch2jax` 0.6 to 0.9 that have no place in this package's own interface."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from .._base import trees
from .._base.options import Options


@dataclasses.dataclass(frozen=True)
class PeerOptions:
    nondiff_argnums: Any = None
    nondiff_mask: Any = None
    output_sharding_spec: Any = None
    # These three chose between limits and mechanisms that do not exist here.
    depth: int | None = None
    use_zeros: bool = True
    use_torch_vjp: bool = True

    @classmethod
    def parse(cls, given: dict[str, Any]) -> "PeerOptions":
        ours = {field.name for field in dataclasses.fields(cls)}
        Options.parse({name: value for name, value in given.items() if name not in ours})
        if given.get("nondiff_argnums") is not None and given.get("nondiff_mask") is not None:
            raise ValueError("Pass nondiff_argnums or nondiff_mask, not both.")
        return cls(**given)

    def out_specs(self, out_specs: Any) -> Any:
        if out_specs is not None and self.output_sharding_spec is not None:
            raise ValueError("output_sharding_spec is another name for out_specs. Pass only one.")
        return self.output_sharding_spec if out_specs is None else out_specs

    def wrap(self, make: Callable[[Options], Any], options: Options) -> Callable[..., Any]:
        wrapped = make(options)
        if self.output_sharding_spec is not None and options.in_specs is None:
            whole = make(dataclasses.replace(options, out_specs=None))
            wrapped = functools.partial(_call_whole_on_auto_axes, wrapped, whole)
        if self.nondiff_argnums is None and self.nondiff_mask is None:
            return wrapped
        return functools.partial(_call_with_constants, wrapped, self)


def _call_whole_on_auto_axes(per_shard: Any, whole: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Before 0.9 the spec could name Auto axes. There it does not say how to split the work."""
    arrays = trees.flatten((args, kwargs), (jax.Array,))[0]
    meshes = [jax.typeof(x).sharding.mesh for x in arrays] + [jax.sharding.get_abstract_mesh()]
    is_auto = any(mesh.auto_axes and not mesh.explicit_axes for mesh in meshes)
    return (whole if is_auto else per_shard)(*args, **kwargs)


def _call_with_constants(wrapped: Any, options: PeerOptions, /, *args: Any, **kwargs: Any) -> Any:
    mask, name = options.nondiff_mask, "nondiff_mask"
    if mask is None:
        numbers = options.nondiff_argnums
        numbers = [numbers] if isinstance(numbers, int) else list(numbers)
        if not all(-len(args) <= n < len(args) for n in numbers):
            raise ValueError(f"nondiff_argnums is {numbers}, but there are {len(args)} arguments.")
        mask = tuple(i in numbers or i - len(args) in numbers for i in range(len(args)))
    leaves, structure = trees.flatten(args, (jax.Array,))
    constant = trees.broadcast_prefix(mask, structure, lambda m: isinstance(m, bool), name)
    leaves = [jax.lax.stop_gradient(x) if c else x for x, c in zip(leaves, constant, strict=True)]
    return wrapped(*trees.builder(structure)(leaves), **kwargs)
