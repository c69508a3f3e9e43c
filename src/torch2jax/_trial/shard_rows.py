"""A trial run with data takes one shard's rows: the whole batch may not fit on one GPU."""

from collections.abc import Sequence

import jax
import torch

from .._base import trees
from .._program.operand import ROWS
from .._program.signature import Inputs

Results = list[tuple[tuple[int, ...], torch.dtype]]


def _total(inputs: Inputs) -> int:
    return inputs.local_rows([operand.type for operand in inputs.operands]).get(ROWS, 0)


def choose(inputs: Inputs, device: torch.device) -> int | None:
    """The number of rows to run on, or None for all.

    Under `jit` nobody knows yet how the batch will be split, so this takes it to be over all GPUs.
    """
    if device.type != "cuda":
        return None
    total = _total(inputs)
    rows = max(2, total // jax.device_count("gpu"))  # BatchNorm needs two.
    return rows if rows < total else None


def widened(
    inputs: Inputs, structure: trees.Structure, results: Sequence, rows: int
) -> Results | None:
    """The results for the whole batch, or None if one of them does not have the `rows`."""
    whole = []
    for path, (shape, dtype) in zip(trees.paths(structure), results, strict=True):
        if shape and inputs.function.state_key(path) is None:
            if shape[0] != rows:
                return None
            shape = (_total(inputs), *shape[1:])
        whole.append((shape, dtype))
    return whole
