"""`wrap_module`: a module as a pure function of its weights."""

import weakref
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from .._api.wrapped import Wrapped
from .._base.options import Options, check_choice
from .._program.function import Function, ModuleInfo
from .._program.operand import Role
from .._trial.examples import Example, read_examples
from .method import ModuleMethod
from .skeleton import Placeholder, Skeleton
from .weights import Arrays, as_arrays, in_order, split_weights, warn_if_narrowed

Blanks = dict[str, Placeholder]


class Apply:
    """`apply(params, state, *args, train=None, rng=None, **kwargs) -> (out, state)`."""

    def __init__(
        self, wrapped: Wrapped, method: ModuleMethod, params: Blanks, state: Blanks
    ) -> None:
        self._wrapped, self._method, self._params, self._state = wrapped, method, params, state
        self.__name__ = wrapped.__name__

    def __call__(
        self, params: Arrays, state: Arrays, /, *args: Any, train: bool | None = None, **kwargs: Any
    ) -> tuple[Any, Arrays]:
        if train is not None and not isinstance(train, bool | np.bool_):
            raise TypeError(
                f"train must be True, False or None, not {type(train).__name__}. It is fixed when "
                "the call is traced: under jit, list it in static_argnames."
            )
        train = None if train is None else bool(train)
        self._method.prepare(train)
        params = in_order("params", params, self._params)
        state = in_order("state", state, self._state)
        return self._wrapped(params, state, train, *args, **kwargs)


def wrap_module(
    module: Module,
    *example_args: Any,
    method: str = "forward",
    shard_state: str | None = None,
    example_kw: dict[str, Any] | None = None,
    **options: Any,
) -> tuple[Apply, Arrays, Arrays]:
    """Makes a pure JAX function of a module, and copies its weights into JAX arrays.

    Returns `(apply, params, state)`, for `out, state = apply(params, state, x, train=, rng=)`.
    `params` has the trainable parameters and `state` the frozen ones and the buffers, under torch's
    names. `train=None` keeps the modes that the module has now. The module itself is not changed.

    Args:
        module: Any `torch.nn.Module`.
        *example_args: As in `torch2jax`, for the method's own arguments.
        method: The name of the method to wrap.
        shard_state: "mean" averages the buffer updates of the shards of a `batch_axes` or
            `out_specs` call. Without it, such a call may not update buffers.
        example_kw: As in `torch2jax`.
        **options: Those of `torch2jax`, for the method's own arguments and result.
    """
    check_choice("shard_state", shard_state, (None, "mean"))
    params, state = split_weights(module)
    if not isinstance(method, str) or not callable(getattr(module, method, None)):
        raise ValueError(f"method must name a method of {type(module).__name__}, not {method!r}.")
    if any(isinstance(m, torch.jit.ScriptModule) for m in module.modules()):
        raise TypeError(
            "module holds TorchScript, whose weights cannot be swapped. Wrap the module that it "
            "was scripted from, or use torch2jax(module) and leave the weights in torch."
        )
    weights = params | state
    template = Skeleton(module, {id(t): name for name, t in weights.items()})
    fn = ModuleMethod(template, method)
    name = type(module).__name__ + ("" if method == "forward" else f".{method}")
    info = ModuleInfo(
        frozen=frozenset(key for key, t in state.items() if isinstance(t, torch.nn.Parameter)),
        shard_state=shard_state,
        originals=weakref.WeakValueDictionary(weights),
    )
    function = Function(fn, name, Options.parse(options), info)
    blank = [{key: template.placeholders[key] for key in group} for group in (params, state)]
    examples = read_examples(function, function.with_blank_prefix(example_args), example_kw)
    for role, group in zip((Role.PARAMETER, Role.STATE), blank, strict=True):
        for key, weight in group.items():  # torch sees each weight in its original dtype.
            examples[function.weight_path(role, key)] = Example(weight.shape, weight.dtype)
    warn_if_narrowed(weights)
    apply = Apply(Wrapped(function, examples), fn, *blank)
    return apply, as_arrays("params", params), as_arrays("state", state)
