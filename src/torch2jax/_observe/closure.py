"""Finds the Python state that a function can reach: its closure, globals, modules and so on."""

import collections
import dis
import functools
import hashlib
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.trees import SCALARS
from .._compat import torch_api

_MAX_OBJECTS = 200_000
_MAX_ITEMS = 20_000  # Of one container. A longer one is data, not configuration.
_LIBRARIES = {"torch", "jax", "jaxlib", "numpy", "torch2jax", *sys.stdlib_module_names}
_DEVICE_NAME = re.compile(r"cuda:\d+")


def _in_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def assigned_names(functions: Iterable[types.FunctionType]) -> set[str]:
    """The globals, closure variables and attributes that the user's `functions` assign to."""
    own = (f for f in functions if not _in_library(f.__globals__.get("__name__")))
    steps = (i for f in own for code in _codes(f.__code__) for i in dis.get_instructions(code))
    return {i.argval for i in steps if i.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")}


def named_cells(functions: Iterable[types.FunctionType]) -> Iterator[tuple[str, types.CellType]]:
    for f in functions:
        yield from zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)


def _is_installed(module: types.ModuleType) -> bool:
    path = vars(module).get("__file__") or "-packages"
    return "-packages" in path or _in_library(module.__name__)


def cell_contents(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # Not assigned yet.
        return []


class ClosureScan:
    """Everything reachable from `roots`, in an order that is the same in every process.

    Only the globals and the attributes of plain objects that reachable code mentions are followed,
    so a function that reads `args.scale` does not depend on `args.rank`.
    """

    def __init__(self, *roots: Any, every_attribute: bool = False) -> None:
        self.objects: list[Any] = []
        self.namespaces: dict[int, tuple[dict[str, Any], set[str]]] = {}  # And the names used.
        self.names: set[str] = set()  # The globals and attributes that reachable code mentions.
        self.classes: dict[int, type] = {}  # By the id of their entry in `namespaces`.
        self._seen: set[int] = set()
        records: list[dict[str, Any]] = []
        pending = collections.deque(roots)
        while pending and len(self.objects) < _MAX_OBJECTS:
            value = pending.popleft()
            if type(value) in SCALARS:
                self.objects.append(value)
            elif id(value) not in self._seen:
                self._seen.add(id(value))
                self.objects.append(value)
                pending.extend(self._children(value, records))
            if not pending:  # Code found since may mention more attributes.
                for attributes in records:
                    names = set(attributes) if every_attribute else self.names
                    pending.extend(self._mentioned(attributes, names))

    def of_type(self, cls: Any) -> list[Any]:
        return [value for value in self.objects if issubclass(type(value), cls)]

    def _mentioned(self, namespace: dict[str, Any], names: set[str]) -> list[Any]:
        _, used = self.namespaces.setdefault(id(namespace), (namespace, set()))
        fresh = sorted((names & namespace.keys()) - used)
        used.update(fresh)
        return [namespace[name] for name in fresh]

    def _children(self, value: Any, records: list[dict[str, Any]]) -> Iterable[Any]:
        cls = type(value)
        if cls is types.FunctionType:
            children = [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
            if _in_library(value.__globals__.get("__name__")):
                return [c for cell in value.__closure__ or () for c in _callables_in(cell)]
            names = {name for code in _codes(value.__code__) for name in code.co_names}
            self.names |= names
            return children + self._mentioned(value.__globals__, names)
        if cls is types.CellType:
            return cell_contents(value)
        if cls is types.MethodType:
            return value.__self__, value.__func__
        if cls is types.BuiltinMethodType:
            return (value.__self__,)
        if cls in (staticmethod, classmethod):
            return (value.__func__,)
        if issubclass(cls, functools.partial):
            return value.func, value.args, value.keywords
        if issubclass(cls, dict):
            items = list(dict.items(value)) if len(value) <= _MAX_ITEMS else []
            return [part for k, v in items for part in ((k, v) if type(k) is str else (v,))]
        if issubclass(cls, list | tuple | collections.deque):
            return list(value) if len(value) <= _MAX_ITEMS else ()
        if issubclass(cls, type):
            bases = [base for base in value.__mro__ if not _in_library(base.__module__)]
            entries = {"__call__", "forward", "backward", "setup_context", "jvp", "vmap"}
            self.names |= entries
            for base in [base for base in bases if base not in self.classes.values()]:
                records.append(vars(base))  # type: ignore[arg-type]
                self.classes[id(records[-1])] = base
            return ()
        if issubclass(cls, torch.nn.Module):
            return cls, vars(value)
        if cls is types.ModuleType and not _is_installed(value):
            records.append(vars(value))
        if issubclass(cls, Tensor | types.ModuleType) or not hasattr(value, "__dict__"):
            return ()
        if cls.__module__.startswith(("torch.distributions", "torch.optim")):
            return (vars(value),)
        if not _in_library(cls.__module__) or cls.__name__.endswith("Namespace"):
            records.append(vars(value))
            return (cls,)
        return getattr(value, "reachable", ()) if cls.__module__.startswith("torch2jax") else ()

    def digest(self) -> str:
        """Tells functions apart by their code, constants and weights, alike in every process."""
        result = hashlib.sha256()
        for value in self.objects:
            result.update(_token(value))
        return result.hexdigest()


def _callables_in(cell: types.CellType) -> list[Any]:
    """A library's closure matters only for the user's code that it wraps."""
    return [value for value in cell_contents(cell) if callable(value)]


def _token(value: Any) -> bytes:
    cls = type(value)
    if cls is str and _DEVICE_NAME.fullmatch(value):
        return b"device;"  # It differs between ranks that run the same function.
    if cls in SCALARS or issubclass(cls, np.generic | torch.dtype | range | slice):
        return f"{value!r:.1000};".encode()
    if cls is types.FunctionType:
        parts: list[Any] = [value.__qualname__]
        for code in _codes(value.__code__):
            parts += [
                code.co_code,
                code.co_names,
                [c for c in code.co_consts if type(c) in SCALARS],
            ]
            parts += [[c for c in code.co_consts if type(c) is tuple]]
        return repr(parts).encode()
    if issubclass(cls, Tensor):
        return repr((tuple(value.shape), value.dtype)).encode() + _sample(value)
    if cls is np.ndarray and not value.dtype.hasobject:
        return value.flat[:: value.size // 1024 + 1].tobytes()
    name = getattr(value, "__name__", "") if callable(value) else ""
    return f"{cls.__qualname__} {name if type(name) is str else ''};".encode()


def _sample(tensor: Tensor) -> bytes:
    """Up to 1,024 evenly spaced elements."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or torch_api.storage_of(tensor) is None:
        return b""
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.numel() == 0:
        return b""
    picked = tensor.detach().reshape(-1)[:: tensor.numel() // 1024 + 1].resolve_conj().resolve_neg()
    dense = torch.empty(picked.shape, dtype=picked.dtype, device="cpu").copy_(picked)
    return dense.view(torch.uint8).numpy().tobytes()
