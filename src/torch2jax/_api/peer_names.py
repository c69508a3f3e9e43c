"""The functions of `wrap-torch2jax` 0.6 to 0.9, under their names there."""

import types
from collections.abc import Callable
from typing import Any

import torch

from .. import _core
from .wrap import torch2jax

Size = torch.Size
torch2jax_with_vjp = wrap_torch_fn = torch2jax


def torch2jax_without_vjp(fn: Callable[..., Any], *args: Any, **options: Any) -> Callable[..., Any]:
    """`torch2jax`. Derivatives cost nothing until they are taken, so the result has them too."""
    return torch2jax(fn, *args, **options)


def torch2jax_auto(
    torch_fn: Callable[..., Any], output_shapes: Any = None, **options: Any
) -> Callable[..., Any]:
    """`torch2jax`, which never needs example arguments."""
    return torch2jax(torch_fn, output_shapes=output_shapes, **options)


def compile_and_import_module(force_recompile: bool = False) -> types.ModuleType:
    """Returns the prebuilt library. There is nothing to compile."""
    return _core
