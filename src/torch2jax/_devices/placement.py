"""Makes code that was written for one device run on XLA's: new tensors land there, and operands
that torch refuses to mix are copied.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _core
from .._compat import torch_api
from .._program.policy import Policy
from .._program.task import Task
from . import mixing
from .device_mode import DeviceMode

Result = TypeVar("Result")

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


class Placement:
    """Decides which of a task's calls on one device run under `DefaultDevice`.

    The mode doubles the host's cost of a small operator, so it is left out once a real call on this
    device has had no use for it. Nothing rests on that guess. If a later call does mix devices,
    torch refuses it, and it is repeated under the mode, which then stays on. A function that could
    not be repeated unnoticed never runs without the mode.
    """

    def __init__(self, task: Task, device: torch.device) -> None:
        self._device = device
        # An update in place is an effect too, since a repeated call would make it twice.
        self._has_side_effect = task.signature.function.options.has_side_effect or bool(
            task.aliases
        )
        self._is_needed = False
        self._is_tried = device == CPU  # Tensors are made there anyway.
        self._spared: Policy | None = None  # Calls under this one need not ask again.

    def run(self, policy: Policy, function: Callable[..., Result], *operands: Any) -> Result:
        if not self._is_needed and (policy is self._spared or not self._starts_with_mode(policy)):
            try:
                return function(*operands)
            except (RuntimeError, TypeError) as error:
                if not (torch.cuda.is_initialized() and mixing.is_about_devices(error)):
                    raise
                self._is_needed = True
                _core.clear_fast_paths()  # Its weights may have moved, and now need replicas.
                if not self._can_repeat(policy):  # CUDA was started during this very call.
                    raise
        with DefaultDevice(self._device) as mode:
            result = function(*operands)
        self._is_needed |= mode.has_helped
        self._is_tried = True
        return result

    def _can_repeat(self, policy: Policy) -> bool:
        has_state = policy.take_turns or policy.remembers or policy.carries_state
        return not (self._has_side_effect or has_state)

    def _starts_with_mode(self, policy: Policy) -> bool:
        if not self._can_repeat(policy):
            return self._device != CPU or torch.cuda.is_initialized()
        # Compiled code would be compiled once with the mode and once without.
        is_tried = self._is_tried or policy.compiled
        if self._device != CPU and (policy.place_new_tensors or not is_tried):
            return True
        self._spared = policy
        return False
