"""Makes code that was written for one device run on XLA's: new tensors land there, and operands
that torch refuses to mix are copied.
"""

from typing import Any

import torch
from torch import Tensor

from .._compat import torch_api
from . import mixing
from .device_mode import DeviceMode

CPU = mixing.CPU
_FACTORIES = frozenset({*torch_api.factory_functions(), torch.normal})
_DENSE_FACTORIES = frozenset(f for f in _FACTORIES if not f.__name__.startswith("sparse"))
_CONVERTERS = (torch.as_tensor, torch.asarray, torch.tensor)


def _makes_tensor(func: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether this call of a factory has no other tensor to take its device from."""
    if func is torch.normal:  # With numbers for both the mean and the deviation, it is a factory.
        return not any(isinstance(value, Tensor) for value in (*args, *kwargs.values()))
    return not (func in _CONVERTERS and args and isinstance(args[0], Tensor))


def needs_device(func: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether this call makes a tensor on torch's default device."""
    return func in _FACTORIES and kwargs.get("device") is None and _makes_tensor(func, args, kwargs)


class DefaultDevice(DeviceMode):
    """Puts new tensors on `device`. Unlike `with torch.device(...)`, it sets no global."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # This branch becomes part of the compiled graph.
            is_factory = func in _DENSE_FACTORIES  # Dynamo cannot look through the sparse ones.
            if is_factory and self._lands(func, args, kwargs) and kwargs.get("generator") is None:
                kwargs = {**kwargs, "device": self.device}
            return func(*args, **kwargs)
        if self._pauses:
            return func(*args, **kwargs)
        if func in _FACTORIES and self._lands(func, args, kwargs):
            self.has_helped = True
            return self._create(func, args, kwargs)
        return self._call(func, args, kwargs)

    def _lands(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
        """Code that names "cuda:0" means the GPU, so on another GPU it gets that one."""
        if not _makes_tensor(func, args, kwargs):
            return False
        if kwargs.get("out") is not None or kwargs.get("pin_memory"):
            return False
        if kwargs.get("device") is None:
            return True
        named = torch.device(kwargs["device"])
        is_gpu = named.type == self.device.type == "cuda"
        return is_gpu and named.index is not None and named.index != self.device.index

    def _create(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        generator, source = kwargs.get("generator"), self.device
        if generator is not None and generator.device != torch.device(self.device.type):
            source = generator.device  # It draws nowhere else.
        elif func in _CONVERTERS and not torch_api.tensors_in((args, kwargs)):
            source = CPU  # torch's own copy from the host would sync.
        made = func(*args, **{**kwargs, "device": source})
        if source == self.device:
            return made
        landed = mixing.copy_to(made.detach(), self.device)
        if made.requires_grad:
            landed.requires_grad_()
        return landed
