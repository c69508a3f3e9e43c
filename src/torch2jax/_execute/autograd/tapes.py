"""Graphs that wait for their backward pass, and the tickets that claim them.

A tape only ever saves time: the backward call has the inputs too, and recomputes without it.
"""

import collections
import itertools
import os
import secrets
import threading
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .graph import Graph

BUDGET_VARIABLE = "TORCH2JAX_TAPE_BYTES"
DEFAULT_BUDGET = 2 << 30

_NONCE = secrets.randbits(30) + 1  # A ticket from another process, or one of zeros, claims nothing.
_serials = itertools.count()
_mutex = threading.RLock()  # Reentrant, since the garbage collector can call `drop_all`.


class Tape(NamedTuple):
    graph: Graph
    program: Any
    shape: tuple[int, ...]  # Of its ticket.
    owner: str
    nbytes: int


class _Shelf:
    """One device's tapes, oldest first."""

    def __init__(self) -> None:
        self.tapes: collections.OrderedDict[int, Tape] = collections.OrderedDict()
        self.nbytes = 0

    def take(self, serial: int) -> Tape | None:
        with _mutex:
            tape = self.tapes.pop(serial, None)
            self.nbytes -= tape.nbytes if tape else 0
        return tape


_shelves: dict[Any, _Shelf] = collections.defaultdict(_Shelf)


def _budget(newest: int) -> int:
    setting = os.environ.get(BUDGET_VARIABLE)
    if setting is None:
        return max(DEFAULT_BUDGET, newest)
    if not setting.isdecimal():
        raise ValueError(f"{BUDGET_VARIABLE} must be a whole number of bytes, not {setting!r}.")
    return int(setting)


def keep(queue: Any, tape: Tape) -> int:
    """Shelves `tape`, evicting the oldest ones that no longer fit. Returns its serial number."""
    serial, budget = next(_serials) % 2**31, _budget(tape.nbytes)
    if tape.nbytes <= budget:
        with _mutex:
            shelf = _shelves[queue]
            shelf.tapes[serial] = tape
            shelf.nbytes += tape.nbytes
            while shelf.nbytes > budget:
                shelf.take(next(iter(shelf.tapes)))
    return serial


def make_ticket(serial: int, shape: tuple[int, ...], rows: int) -> Tensor:
    """Each row is (nonce, serial, its own position, the shard's row count).

    A ticket that was sliced, permuted or resharded along with its inputs no longer matches.
    """
    ticket = np.empty(shape, np.int32)
    ticket[...] = (_NONCE, serial, 0, rows)
    ticket.reshape(-1, shape[-1])[:, 2] = np.arange(ticket.size // shape[-1])
    return torch.from_numpy(ticket)


def claim(queue: Any, ticket: Tensor) -> tuple[Tape | None, int]:
    """The ticket's tape if it is still here, and the row count that its forward call had."""
    if ticket.numel() == 0:
        return None, 0
    nonce, serial, _, rows = ticket.reshape(-1, ticket.shape[-1])[0].tolist()
    tape = _shelves[queue].take(serial) if nonce == _NONCE else None
    if tape is None or tape.shape != ticket.shape:
        return None, rows
    intact = ticket.dim() == 1 or torch.equal(ticket, make_ticket(serial, tape.shape, rows))
    return tape if intact else None, rows


def drop_all(owner: str) -> None:
    with _mutex:
        for shelf in list(_shelves.values()):
            for serial, tape in list(shelf.tapes.items()):
                if tape.owner == owner:
                    shelf.take(serial)


def held_bytes() -> int:
    return sum(shelf.nbytes for shelf in list(_shelves.values()))
