"""A torch module as an Equinox module."""

from collections.abc import Callable
from typing import Any

import jax
import torch

from ._modules.weights import write_back
from ._modules.wrap import wrap_module
from .errors import MissingKey

try:
    import equinox as eqx
except ModuleNotFoundError as error:
    if error.name != "equinox":
        raise
    raise ModuleNotFoundError(
        "torch2jax.equinox needs Equinox. Install the extra: pip install 'torch2jax-aot[equinox]'",
        name="equinox",
    ) from error

__all__ = ["TorchModule"]


class TorchModule(eqx.nn.StatefulLayer):
    """Runs `module` as an Equinox layer, on a copy of its weights.

    Buffers and frozen parameters go in an `eqx.nn.State`, out of reach of weight decay. If
    `module` has any, build the model with `eqx.nn.make_with_state`.

    It starts in the mode that `module` is in, and follows `eqx.nn.inference_mode`. If only some
    submodules are in eval mode, those stay in it during training.

    Args:
        module: Any `torch.nn.Module`. It is not changed until `write_back`.
        *example_args: As in `wrap_module`.
        **options: Those of `wrap_module`, such as `method`, `batch_axes` and `shardings`.

    Attributes:
        params: The trainable parameters, under torch's names.
        index: `state.get(model.index)` is the dict of buffers and frozen parameters. None if
            there are none.
        inference: Whether calls run in torch's eval mode.
    """

    params: dict[str, jax.Array]
    index: eqx.nn.StateIndex | None
    inference: bool
    # A leaf, like an activation function, so that separately built models have one structure.
    _apply: Callable[..., Any] = eqx.field(repr=False)
    _wrapped_in_eval: bool = eqx.field(static=True, repr=False)

    def __init__(self, module: torch.nn.Module, *example_args: Any, **options: Any) -> None:
        self._apply, self.params, state = wrap_module(module, *example_args, **options)
        self.index = eqx.nn.StateIndex(state) if state else None
        self.inference = self._wrapped_in_eval = not any(m.training for m in module.modules())

    def __call__(
        self, *args: Any, key: jax.Array | None = None, inference: bool | None = None, **kwargs: Any
    ) -> Any:
        """`model(*args)` gives the module's result. `model(*args, state)` gives `(result, state)`.

        Args:
            *args: The module's arguments. An `eqx.nn.State` goes last, or in `state=`.
            key: Seeds the call's random draws.
            inference: Overrides `self.inference`.
            **kwargs: The module's keyword arguments.
        """
        state = None
        if isinstance(kwargs.get("state"), eqx.nn.State):
            state = kwargs.pop("state")
        elif args and isinstance(args[-1], eqx.nn.State):
            args, state = args[:-1], args[-1]
        if key is not None:
            kwargs["rng"] = key
        if "train" in kwargs:
            raise TypeError("TorchModule takes no train=. Pass inference=, or use inference_mode.")
        train = self._mode(self.inference if inference is None else inference)
        try:
            out, updated = self._apply(self.params, self._read(state), *args, train=train, **kwargs)
        except MissingKey as error:
            error.add_note("With torch2jax.equinox.TorchModule, pass the key as key=.")
            raise
        if state is None:
            return out
        return out, state if self.index is None else state.set(self.index, updated)

    def is_stateful(self) -> bool:
        """Whether calls need an `eqx.nn.State`."""
        return self.index is not None

    def write_back(self, module: torch.nn.Module, state: eqx.nn.State | None = None) -> None:
        """Copies the weights, and this layer's part of `state`, into `module`, in place."""
        write_back(module, self.params, self._read(state))

    def _read(self, state: eqx.nn.State | None) -> dict[str, jax.Array]:
        if self.index is None:
            return {}
        if not isinstance(state, eqx.nn.State):
            raise TypeError(
                "This module has buffers or frozen parameters, so it needs its eqx.nn.State. Use "
                "`model, state = eqx.nn.make_with_state(TorchModule)(module)`, then "
                "`out, state = model(x, state)` and `model.write_back(module, state)`."
            )
        return state.get(self.index)

    def _mode(self, inference: Any) -> bool | None:
        """The `train=` of `wrap_module`."""
        if not isinstance(inference, bool):
            raise TypeError(
                f"inference must be True or False, not {type(inference).__name__}. It is fixed "
                "when the call is traced: use eqx.filter_jit in place of jax.jit."
            )
        return None if inference == self._wrapped_in_eval else not inference
