"""Run PyTorch code inside JAX."""

# Each name is imported on first use. `python -m torch2jax doctor` imports this file first, and must
# start even if JAX or torch cannot.

import importlib as _importlib
import typing as _typing

from . import _format1
from . import errors as errors

if _typing.TYPE_CHECKING:
    from ._api.explain.run import explain
    from ._api.jax2torch import jax2torch
    from ._api.peer_names import (
        Size,
        compile_and_import_module,
        torch2jax_auto,
        torch2jax_with_vjp,
        torch2jax_without_vjp,
        wrap_torch_fn,
    )
    from ._api.wrap import torch2jax
    from ._base.convert import j2t, t2j, tree_j2t, tree_t2j
    from ._base.dtypes import dtype_j2t, dtype_t2j
    from ._modules.weights import write_back
    from ._modules.wrap import wrap_module

__version__ = "0.1.0"

_HOMES = {
    "torch2jax": "_api.wrap",
    "jax2torch": "_api.jax2torch",
    "explain": "_api.explain.run",
    "wrap_module": "_modules.wrap",
    "write_back": "_modules.weights",
    "j2t": "_base.convert",
    "t2j": "_base.convert",
    "tree_j2t": "_base.convert",
    "tree_t2j": "_base.convert",
    "dtype_j2t": "_base.dtypes",
    "dtype_t2j": "_base.dtypes",
    "Size": "_api.peer_names",
    "compile_and_import_module": "_api.peer_names",
    "torch2jax_auto": "_api.peer_names",
    "torch2jax_with_vjp": "_api.peer_names",
    "torch2jax_without_vjp": "_api.peer_names",
    "wrap_torch_fn": "_api.peer_names",
}
__all__ = [
    "Size",
    "__version__",
    "compile_and_import_module",
    "dtype_j2t",
    "dtype_t2j",
    "explain",
    "j2t",
    "jax2torch",
    "t2j",
    "torch2jax",
    "torch2jax_auto",
    "torch2jax_with_vjp",
    "torch2jax_without_vjp",
    "tree_j2t",
    "tree_t2j",
    "wrap_module",
    "wrap_torch_fn",
    "write_back",
]


def __getattr__(name: str) -> _typing.Any:
    if name == "_core":
        return _importlib.import_module("._core", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(_importlib.import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})


_format1.register_old_modules()
