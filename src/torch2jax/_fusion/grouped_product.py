"""`torch._grouped_mm`, behind mixtures of experts, as one batched product of fixed shapes.

`ends` cuts an axis into groups whose sizes are data, and each group has a matrix of its own. Each
group is padded to a whole number of tiles. With a tile as long as the average group there are at
most twice as many tiles as groups, so the padding at most doubles the work.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._compat import torch_fx as compat


def grouped_product(op: Any, a: Tensor, b: Tensor, ends: Any, bias: Any, dtype: Any) -> Any:
    """A rewrite. torch leaves what lies after the last group unset, and here that is zero."""
    if bias is not None or dtype not in (None, a.dtype):
        return None
    if ends is None:
        return a.bmm(b)
    if a.dim() == 3:  # The groups are columns of `b`.
        return grouped_product(op, b.mT, a.mT, ends, None, None).mT.contiguous()
    length = len(a) if b.dim() == 3 else len(b)
    groups, places = _tiles(ends.long(), length)

    def tiled(x: Tensor) -> Tensor:
        return torch.cat([x, x.new_zeros(1, x.shape[1])])[places]

    if b.dim() == 3:  # The groups are rows of `a`.
        rows = tiled(a).bmm(b[groups]).flatten(0, 1)
        return rows.new_zeros(length + 1, b.shape[2]).index_copy(0, places.flatten(), rows)[:-1]
    terms = tiled(a.mT).mT.bmm(tiled(b))  # The groups are parts of the sum.
    return terms.new_zeros(len(ends), *terms.shape[1:]).index_add(0, groups, terms)


def _tiles(ends: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Each tile's group, and its places on the axis. Padding has the place `length`."""
    size = max(math.ceil(length / len(ends)), 1)
    starts = torch.cat([ends.new_zeros(1), ends[:-1]])
    compat.assert_on_device((starts <= ends) & (ends <= length))
    counts = (ends - starts + size - 1) // size
    tile_ends = counts.cumsum(0)
    tiles = torch.arange(min(length, length // size + len(ends)), device=ends.device)
    groups = torch.searchsorted(tile_ends, tiles, right=True).clamp(max=len(ends) - 1)
    firsts = starts[groups] + (tiles - (tile_ends - counts)[groups]) * size
    places = firsts[:, None] + torch.arange(size, device=ends.device)
    return groups, places.where(places < ends[groups, None], length)
