"""Makes code that was written for one device run on XLA's: new tensors land there, and operands
that torch refuses to mix are copied.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._compat import torch_api

CPU = torch.device("cpu")
_FACTORIES = frozenset(torch_api.factory_functions())
_CONVERTERS = (torch.as_tensor, torch.asarray, torch.tensor)
TO_NUMPY = (Tensor.numpy, Tensor.__array__)
_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_IN_PLACE_OPERATORS = frozenset(
    f"__{name}__"
    for name in (
        *("setitem", "iadd", "isub", "imul", "idiv", "ifloordiv", "imod", "ipow"),
        *("iand", "ior", "ixor", "ilshift", "irshift"),
    )
)


def needs_device(func: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether this call makes a tensor on torch's default device."""
    if func is torch.normal:  # With numbers for both the mean and the deviation, it is a factory.
        return kwargs.get("device") is None and not torch_api.tensors_in((args, kwargs))
    if func not in _FACTORIES or kwargs.get("device") is not None:
        return False
    return not (func in _CONVERTERS and args and isinstance(args[0], Tensor))


def _is_about_devices(error: Exception) -> bool:
    named = any(word in str(error).lower() for word in ("device", "cpu", "cuda"))
    return named and not isinstance(error, torch.OutOfMemoryError)


def _destination(func: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor that an in-place or `out=` call writes to."""
    name = getattr(func, "__name__", "")
    in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    written = torch_api.tensors_in(args[:1] if in_place else kwargs.get("out"))
    return written[0] if written else None


def hides_writes(func: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this call can change an operand and leave its version as it was."""
    if getattr(func, "__name__", "").endswith(("batch_norm", "instance_norm")):
        return kwargs.get("training", kwargs.get("use_input_stats", True))
    return func == _GET_DATA


def call_across_devices(
    func: Any, args: tuple, kwargs: dict[str, Any], device: torch.device
) -> Any:
    try:
        return func(*args, **kwargs)
    except (RuntimeError, TypeError) as error:
        if not _is_about_devices(error):
            raise
        return _with_operands_moved(func, args, kwargs, device, error)


def _with_operands_moved(
    func: Any, args: tuple, kwargs: dict[str, Any], device: torch.device, error: Exception
) -> Any:
    """Repeats a call that torch refused, with its operands copied to where it wants them.

    Code that was written for the CPU meets such refusals only because its tensors were placed
    for it. Raises `error` again if copying is no cure, or would lose a write.
    """
    if func in TO_NUMPY and args[0].device != CPU:
        return func(args[0].to(CPU), *args[1:], **kwargs)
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
            tensor = tensor.to(device)
            copies.append((tensor, torch_api.version(tensor)))
        return tensor

    args, kwargs = torch_api.map_tensors(copied, (args, kwargs))
    result = func(*args, **kwargs)
    if any(torch_api.version(tensor) != version for tensor, version in copies):
        raise error
    return result


class DefaultDevice(TorchFunctionMode):
    """Puts new tensors on `device`. Unlike `with torch.device(...)`, it sets no global."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if needs_device(func, args, kwargs):
            return self._create(func, args, kwargs)
        return call_across_devices(func, args, kwargs, self.device)

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, run under this mode."""

        def placed(*args: Any) -> Any:
            torch_api.push_function_mode(self)
            try:
                return function(*args)
            finally:
                torch_api.pop_function_mode()

        return placed

    def _create(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        if kwargs.get("out") is not None or kwargs.get("pin_memory"):
            return func(*args, **kwargs)
        generator = kwargs.get("generator")
        if generator is None or generator.device in (self.device, torch.device(self.device.type)):
            return func(*args, **{**kwargs, "device": self.device})
        drawn = func(*args, **{**kwargs, "device": generator.device})  # It draws nowhere else.
        landed = drawn.detach().to(self.device)
        landed.requires_grad = drawn.requires_grad
        return landed
