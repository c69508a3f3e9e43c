"""Lets a function update an argument in XLA's own memory, if it also returns that argument.

For such a pair, the custom call tells XLA that the result shares the operand's buffer. XLA then
makes sure that nothing else needs the old value, by copying it first only if something does. So a
cache in a decoding loop is never copied, and a JAX array that is still in use never changes.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._compat import torch_api
from .._program.task import Task


def writable(task: Task, operands: Sequence[Tensor]) -> frozenset[int]:
    """The operands that the function may write to."""
    addresses = [t.data_ptr() for t in operands]
    # One array may be passed twice, and the other argument must then keep its value.
    return frozenset(i for i, _ in task.aliases if addresses.count(addresses[i]) == 1)


def settle(task: Task, operands: Sequence[Tensor], outputs: list[Any]) -> None:
    """Puts None for each result that is in its buffer already."""
    displaced = False
    for i, k in task.aliases:
        if torch_api.is_same_view(outputs[k], operands[i]):
            outputs[k] = None
        else:
            displaced = True
    if displaced:
        # Storing that result overwrites the operand, of which other results may be views.
        shared = {torch_api.storage_id(operands[i]) for i, _ in task.aliases}
        for k, tensor in enumerate(outputs):
            if tensor is not None and torch_api.storage_id(tensor) in shared:
                outputs[k] = tensor.clone()
