"""What the checks that follow values from operator to operator have in common.

None of this reads a tensor's data, so it works on tensors that have none.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._compat import torch_api
from ..._modes.randomness import TransparentMode


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def memory_of(tensor: Tensor) -> Any:
    """An object that stands for a tensor and its views, and that lives as long as they do."""
    tensor = torch_api.unwrapped(tensor)
    storage = torch_api.storage_of(tensor)
    return tensor if storage is None else storage


def takes_only_a_type(name: str) -> bool:
    """Whether the operator uses its first tensor for a shape, a dtype and a device alone."""
    return name.endswith("_like") or name.startswith("new_")


class Reads(TransparentMode):
    """Notices whether any operator reads the values of a tensor that `is_wanted`."""

    def __init__(self, is_wanted: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._is_wanted, self.found = is_wanted, False

    def dispatch(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if not (op.is_view or takes_only_a_type(op.overloadpacket.__name__)):
            self.found |= any(map(self._is_wanted, torch_api.tensors_in((args, kwargs))))
        return op(*args, **kwargs)
