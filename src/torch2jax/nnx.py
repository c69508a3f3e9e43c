"""A torch module as a Flax NNX module."""

from typing import Any

import jax
import torch

from ._modules.weights import buffer_keys, write_back
from ._modules.wrap import wrap_module
from .errors import MissingKey

try:
    from flax import nnx
except ModuleNotFoundError as error:
    if error.name != "flax":
        raise
    raise ModuleNotFoundError(
        "torch2jax.nnx needs Flax. Install the extra: pip install 'torch2jax-aot[nnx]'",
        name="flax",
    ) from error

__all__ = ["TorchModule"]


class TorchModule(nnx.Module):
    """Runs `module` as an NNX layer, on a copy of its weights. Call it as you call `module`.

    It starts in the mode that `module` is in, and follows `.train()`, `.eval()` and `nnx.view`.
    If only some submodules are in eval mode, those stay in it during training.

    Args:
        module: Any `torch.nn.Module`. It is not changed until `write_back`.
        *example_args: As in `wrap_module`.
        rngs: Seeds random draws in training mode. Its "dropout" stream is forked.
        **options: Those of `wrap_module`, such as `method`, `batch_axes` and `shardings`.

    Attributes:
        params: An `nnx.Param` for each trainable parameter, under torch's name.
        buffers: An `nnx.BatchStat` for each buffer.
        frozen: A plain `nnx.Variable` for each parameter that does not require a gradient.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        *example_args: Any,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(rngs, nnx.Rngs | nnx.RngStream | None):
            raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), not {rngs!r:.80}.")
        self._apply, params, state = wrap_module(module, *example_args, **options)
        frozen = state.keys() - buffer_keys(module, options.get("scan"))
        # Not nnx.Dict: its items are attributes, so a weight named "keys" would hide a method.
        self.params = nnx.data({k: nnx.Param(v) for k, v in params.items()})
        self.buffers = nnx.data({k: nnx.BatchStat(v) for k, v in state.items() if k not in frozen})
        self.frozen = nnx.data({k: nnx.Variable(v) for k, v in state.items() if k in frozen})
        self.rngs = nnx.data(None if rngs is None else _stream(rngs).fork())

        self._wrapped_in_eval = not any(m.training for m in module.modules())
        self._tracks_stats = any(getattr(m, "track_running_stats", False) for m in module.modules())
        # `.train()` and `.eval()` look for attributes with these names.
        self.deterministic = self.use_running_average = self._wrapped_in_eval

    def __call__(
        self, *args: Any, rngs: nnx.Rngs | nnx.RngStream | jax.Array | None = None, **kwargs: Any
    ) -> Any:
        """Calls the module and updates its buffers. `rngs` seeds this call, in either mode."""
        if "train" in kwargs:
            raise TypeError("TorchModule takes no train=. Call its .train() or .eval() instead.")
        train = self._mode()
        if rngs is None and not self.deterministic and "rng" not in kwargs:
            rngs = self.rngs
        if rngs is not None:
            kwargs["rng"] = _stream(rngs)() if isinstance(rngs, nnx.Rngs | nnx.RngStream) else rngs
        variables = self.buffers | self.frozen
        state = _values(variables)
        try:
            out, updated = self._apply(_values(self.params), state, *args, train=train, **kwargs)
        except MissingKey as error:
            error.add_note(
                "With torch2jax.nnx.TorchModule, pass rngs=nnx.Rngs(...) to the call, or to "
                "the constructor if it is only random in training mode."
            )
            raise
        for name, value in updated.items():
            # NNX forbids writing to a variable that a transformation has only closed over.
            if value is not state[name]:
                variables[name][...] = value
        return out

    def set_view(
        self, deterministic: bool | None = None, use_running_average: bool | None = None
    ) -> None:
        """The flags that `nnx.view` sets.

        Args:
          deterministic: True for torch's eval mode, False for its training mode.
          use_running_average: Must equal `deterministic` if the module has running statistics.
        """
        if deterministic is not None:
            self.deterministic = deterministic
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def write_back(self, module: torch.nn.Module) -> None:
        """Copies the current weights and buffers into `module`, in place."""
        write_back(module, _values(self.params), _values(self.buffers | self.frozen))

    def _mode(self) -> bool | None:
        """The `train=` of `wrap_module`."""
        if self._tracks_stats and self.deterministic != self.use_running_average:
            raise ValueError(
                f"deterministic={self.deterministic} and use_running_average="
                f"{self.use_running_average} disagree, but torch has one flag for both. Give them "
                "the same value. To fix only the statistics, call .eval() on those torch layers "
                "before wrapping the module."
            )
        return None if self.deterministic == self._wrapped_in_eval else not self.deterministic


def _stream(rngs: nnx.Rngs | nnx.RngStream) -> nnx.RngStream:
    return rngs["dropout"] if isinstance(rngs, nnx.Rngs) else rngs


def _values(variables: dict[str, Any]) -> dict[str, jax.Array]:
    return {name: variable[...] for name, variable in variables.items()}
