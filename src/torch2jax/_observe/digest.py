"""Tells functions apart by their code, constants and weights, alike in every process.

The digest names a call in the HLO. Every rank of a job must get the same one, and so must the next
run, for JAX's compilation cache and for saved executables.
"""

import hashlib
import re
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.trees import SCALARS, Attribute
from .._compat import torch_api
from . import holders
from .closure import ClosureScan, Node, code_objects

_DEVICE_NAME = re.compile(r"cuda:\d+")
_SAMPLE_SIZE = 1024


def digest(closure: ClosureScan) -> str:
    result = hashlib.sha256(repr([_constant(root) for root in closure.roots.values()]).encode())
    with torch_api.without_function_modes():
        for node in closure.named:
            # A scan is reused only while its objects are unchanged, but it does not hold arrays'
            # data.
            if node.token is None or issubclass(type(node.value), Tensor | np.ndarray):
                node.token = _token(node, closure.names)
            result.update(node.token)
    return result.hexdigest()


def _token(node: Node, names: set[str]) -> bytes:
    value, cls = node.value, type(node.value)
    if issubclass(cls, Tensor):
        return repr((value.is_nested or tuple(value.shape), value.dtype)).encode() + sample(value)
    if cls is np.ndarray and not value.dtype.hasobject:
        return value.flat[:: value.size // _SAMPLE_SIZE + 1].tobytes()
    parts: list[Any] = [cls.__qualname__]
    if cls is types.FunctionType:
        parts.append(value.__qualname__)
        parts += [(c.co_code, c.co_names, _constant(c.co_consts)) for c in code_objects(value)]
    elif issubclass(cls, type | types.BuiltinFunctionType):
        parts.append(value.__name__)
    elif issubclass(cls, np.generic | torch.dtype | range | slice | set | frozenset):
        return _constant(value).encode()
    if not issubclass(cls, holders.HOST_GENERATORS):
        every = issubclass(cls, torch.nn.Module | holders.Global)
        for key, item in zip(*node.contents, strict=True):
            if type(key) is not Attribute or every or key in names:
                parts.append(f"{_constant(key)}={_constant(item)}")
    return repr(parts).encode()


def _constant(value: Any) -> str:
    """The value as text, as far as that is the same in every process."""
    cls = type(value)
    if cls is str and _DEVICE_NAME.fullmatch(value):
        return "device"  # It differs between ranks that run the same function.
    if cls in SCALARS or issubclass(cls, Attribute | np.generic | torch.dtype | range | slice):
        return hex(value) if cls is int else repr(value)
    if cls is tuple:
        return f"({','.join(_constant(v) if type(v) is not tuple else _flat(v) for v in value)})"
    if cls is set or cls is frozenset:  # Their order depends on the process's hash seed.
        return f"{{{','.join(sorted(map(_constant, value)))}}}"
    return ""


def _flat(nested: tuple) -> str:
    """Like `_constant`, without recursion, since tuples can be nested to any depth."""
    parts: list[str] = []
    pending: list[Any] = [nested]
    while pending and len(parts) < _SAMPLE_SIZE:
        value = pending.pop()
        parts.append(str(len(value)) if type(value) is tuple else _constant(value))
        if type(value) is tuple:
            pending += value
    return ",".join(parts)


def sample(tensor: Tensor) -> bytes:
    """About a thousand evenly spaced elements. Only those are copied."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or torch_api.storage_of(tensor) is None:
        return b""
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.numel() == 0:
        return b""
    picked = tensor.detach()
    if picked.is_contiguous():
        picked = picked.view(-1)[:: picked.numel() // _SAMPLE_SIZE + 1]
    while picked.numel() > 2 * _SAMPLE_SIZE:
        longest = picked.shape.index(max(picked.shape))
        picked = picked[(slice(None),) * longest + (slice(None, None, 2),)]
    dense = torch.empty(picked.shape, dtype=picked.dtype, device="cpu").copy_(picked)
    return dense.view(-1).view(torch.uint8).numpy().tobytes()
