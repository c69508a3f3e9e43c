"""Cures a call that torch refused because its operands are on different devices."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._compat import torch_api
from . import streams

CPU = torch.device("cpu")
TO_NUMPY = (Tensor.numpy, Tensor.__array__)
_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_IN_PLACE_OPERATORS = frozenset(
    f"__{name}__"
    for name in (
        *("setitem", "iadd", "isub", "imul", "idiv", "ifloordiv", "imod", "ipow"),
        *("iand", "ior", "ixor", "ilshift", "irshift"),
    )
)


def is_about_devices(error: BaseException) -> bool:
    """torch has no class for such errors. One that this misses reaches the user as it is."""
    named = any(word in str(error).lower() for word in ("device", "cpu", "cuda"))
    return named and not isinstance(error, torch.OutOfMemoryError)


def copy_to(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, on the right streams, and without a sync where none is needed."""
    streams.visit(tensor.device)
    streams.visit(device)
    return tensor.to(device, non_blocking=streams.is_read_at_once(tensor, device))


def _destination(func: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor that an in-place or `out=` call writes to."""
    name = getattr(func, "__name__", "")
    in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    written = torch_api.tensors_in(args[:1] if in_place else kwargs.get("out"))
    return written[0] if written else None


@functools.lru_cache(maxsize=4096)
def may_hide_writes(func: Any) -> bool:
    """Whether some calls of `func` change an operand, and leave its version as it was."""
    return func == _GET_DATA or getattr(func, "__name__", "").endswith(
        ("batch_norm", "instance_norm")
    )


def hides_writes(func: Any, kwargs: dict[str, Any]) -> bool:
    return may_hide_writes(func) and kwargs.get("training", kwargs.get("use_input_stats", True))


def with_operands_moved(
    func: Any, args: tuple, kwargs: dict[str, Any], device: torch.device, error: Exception
) -> Any:
    """Repeats a call that torch refused, with its operands copied to where it wants them.

    Code that was written for the CPU meets such refusals only because its tensors were placed
    for it. Raises `error` again if copying is no cure, or would lose a write.
    """
    if func in TO_NUMPY and args[0].device != CPU:
        return func(copy_to(args[0], CPU), *args[1:], **kwargs)
    devices = {t.device for t in torch_api.tensors_in((args, kwargs))}
    if devices == {device} != {CPU} and "cpu" in str(error).lower():
        # Some sizes must be on the host, such as the lengths of a packed sequence.
        sizes = [t for t in torch_api.tensors_in((args[1:], kwargs)) if t.dtype == torch.int64]
        if sizes and _destination(func, args, kwargs) is None:
            rest, kwargs = torch_api.map_tensors(
                lambda t: t.to(CPU) if t.dtype == torch.int64 else t, (args[1:], kwargs)
            )
            try:
                return func(args[0], *rest, **kwargs)
            except RuntimeError:
                raise error from None
    if len(devices) < 2 or hides_writes(func, kwargs):
        raise error
    if (destination := _destination(func, args, kwargs)) is not None:
        device = destination.device
    copies: list[tuple[Tensor, int]] = []

    def copied(tensor: Tensor) -> Tensor:
        if tensor.device != device:
            tensor = copy_to(tensor, device)
            copies.append((tensor, torch_api.version(tensor)))
        return tensor

    args, kwargs = torch_api.map_tensors(copied, (args, kwargs))
    result = func(*args, **kwargs)
    if any(torch_api.version(tensor) != version for tensor, version in copies):
        raise error
    return result
