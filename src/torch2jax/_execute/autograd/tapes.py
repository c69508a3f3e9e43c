"""Graphs that wait for their backward pass, and the tickets that claim them.

A tape only ever saves time: the backward call has the inputs too, and recomputes without it.
"""

import collections
import dataclasses
import itertools
import os
import secrets
import struct
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._devices.placement import CPU
from ..._program.program import TICKET_WORDS
from ..log import Recomputation
from . import memory

BUDGET_VARIABLE = "TORCH2JAX_TAPE_BYTES"
NO_TAPE = -1  # The serial number in a ticket for which no graph was kept.
REPLAYED = -2  # This number and those below are for a forward pass that was a CUDA graph.
_SHARE_OF_MEMORY = 4  # By default, graphs may fill one part in this many.
_REMEMBERED_LOSSES = 4096

_NONCE = secrets.randbits(30) + 1  # A ticket from another process, or one of zeros, claims nothing.
_pack_row = struct.Struct(f"{TICKET_WORDS}i").pack
_serials = itertools.count()
_mutex = threading.RLock()  # Reentrant, since the garbage collector can call `drop_all`.


class Queue(NamedTuple):
    """Where XLA runs a call. A graph cannot leave it: autograd stays on the forward's stream."""

    platform: str
    ordinal: int
    stream: int

    @property
    def device(self) -> torch.device:
        """All of XLA's CPU devices are torch's one "cpu"."""
        return CPU if self.platform == "cpu" else torch.device(self.platform, self.ordinal)


@dataclasses.dataclass(slots=True, eq=False)
class Tape:
    graph: Any
    program: Any
    shape: tuple[int, ...]  # The shape of the tape's ticket.
    owner: str  # A label for `drop_all`.
    queue: Queue
    nbytes: int
    thread: int = dataclasses.field(default_factory=threading.get_ident)
    displaced: int = 0  # The bytes of newer tapes that were evicted to spare this one.


class _Shelf:
    """One device's tapes, oldest first. Its methods are called under the mutex."""

    def __init__(self, device: torch.device) -> None:
        self.on_host = device.type == "cpu"
        self.default_budget = memory.capacity(device) // _SHARE_OF_MEMORY
        self.tapes: collections.OrderedDict[int, Tape] = collections.OrderedDict()
        self.nbytes = 0
        self.largest: Tape | None = None  # None from when that tape leaves until one comes.
        # Why each of the most recently dropped tapes was dropped, by its serial number.
        self.losses: collections.OrderedDict[int, Recomputation] = collections.OrderedDict()

    def add(self, serial: int, tape: Tape) -> None:
        self.tapes[serial] = tape
        self.nbytes += tape.nbytes
        if self.largest is None or tape.nbytes >= self.largest.nbytes:
            self.largest = tape

    def take(self, serial: int) -> Tape | None:
        tape = self.tapes.pop(serial, None)
        if tape is not None:
            self.nbytes -= tape.nbytes
            if tape is self.largest:
                self.largest = None
        return tape

    def drop(self, serial: int, cause: Recomputation) -> None:
        self.take(serial)
        self.losses[serial] = cause
        if len(self.losses) > _REMEMBERED_LOSSES:
            self.losses.popitem(last=False)

    def excess(self, strict_budget: int | None) -> int:
        """The default budget leaves out the largest tape, which torch itself would keep too."""
        if strict_budget is not None:
            return self.nbytes - strict_budget
        counted = self.nbytes - (self.largest.nbytes if self.largest else 0)
        if self.on_host and len(_shelves) > 1:  # XLA's CPU devices share the one memory.
            counted *= sum(1 for shelf in _shelves.values() if shelf.on_host and shelf.tapes)
        return counted - self.default_budget

    def evict_one(self, newest: Tape) -> None:
        """Drops the oldest tape that is no larger than `newest` and all that it has displaced.

        A tape's size stands for the cost of recomputing it. So a small tape does not evict a large
        one, whose backward pass is probably about to come, and may have to go itself. Yet a large
        one that nothing will claim cannot block the shelf for long.
        """
        spared: list[Tape] = []
        for serial, tape in self.tapes.items():
            if tape.nbytes <= newest.nbytes + tape.displaced:
                for older in spared:
                    older.displaced += tape.nbytes
                self.drop(serial, Recomputation.EVICTED)
                if self.largest is None and tape is not newest:
                    self.largest = newest
                return
            spared.append(tape)


_shelves: dict[tuple[str, int], _Shelf] = {}


def _strict_budget() -> int | None:
    setting = os.environ.get(BUDGET_VARIABLE)
    if setting is None:
        return None
    if not setting.isdecimal():
        raise ValueError(f"{BUDGET_VARIABLE} must be a whole number of bytes, not {setting!r}.")
    return int(setting)


def keep(tape: Tape) -> int:
    """Shelves `tape`, and evicts what no longer fits. Returns its serial number."""
    serial, budget, place = next(_serials) % 2**31, _strict_budget(), tape.queue[:2]
    with _mutex:
        shelf = _shelves.get(place) or _shelves.setdefault(place, _Shelf(tape.queue.device))
        if budget is not None and tape.nbytes > budget:
            shelf.drop(serial, Recomputation.EVICTED if budget else Recomputation.SWITCHED_OFF)
            return serial
        shelf.add(serial, tape)
        while serial in shelf.tapes and shelf.excess(budget) > 0:
            shelf.evict_one(tape)
    return serial


def make_ticket(serial: int, shape: tuple[int, ...], rows: int) -> Tensor:
    """Each row is (nonce, serial, its own position, the shard's row count).

    A ticket that was sliced, permuted or resharded along with its inputs no longer matches.
    """
    if len(shape) == 1:
        return torch.frombuffer(bytearray(_pack_row(_NONCE, serial, 0, rows)), dtype=torch.int32)
    ticket = np.empty(shape, np.int32)
    ticket[...] = (_NONCE, serial, 0, rows)
    ticket.reshape(-1, shape[-1])[:, 2] = np.arange(ticket.size // shape[-1])
    return torch.from_numpy(ticket)


def claim(queue: Queue, ticket: Tensor) -> tuple[Tape | Recomputation, int]:
    """The ticket's tape or why there is none, and the row count that its forward call had."""
    is_one_row = ticket.dim() == 1
    if not is_one_row and ticket.numel() == 0:
        return Recomputation.GONE, 0
    first = ticket if is_one_row else ticket.reshape(-1, TICKET_WORDS)[0]
    nonce, serial, _, rows = first.tolist()
    if serial == NO_TAPE:
        return Recomputation.NOT_KEPT, rows
    if serial <= REPLAYED:
        return Recomputation.REPLAYED, rows
    shelf = _shelves.get(queue[:2])
    if nonce != _NONCE or shelf is None:
        return Recomputation.REARRANGED, rows
    with _mutex:
        tape = shelf.take(serial)
        if tape is None:
            return shelf.losses.pop(serial, Recomputation.GONE), rows
    if is_one_row:
        intact = len(tape.shape) == 1
    else:
        intact = torch.equal(ticket, make_ticket(serial, tape.shape, rows))
    return tape if intact and tape.queue == queue else Recomputation.REARRANGED, rows


def serials_in(words: np.ndarray) -> set[int]:
    """The tapes that an int32 array could claim, if it holds tickets along its last axis."""
    rows = words.reshape(-1, TICKET_WORDS)
    return set(rows[rows[:, 0] == _NONCE, 1].tolist())


def next_serial() -> int:
    """A number above that of every tape so far."""
    return next(_serials) % 2**31


def drop_if(condition: Callable[[int, Tape], bool]) -> None:
    """`condition` takes a tape's serial number and the tape."""
    with _mutex:
        for shelf in list(_shelves.values()):
            for serial, tape in list(shelf.tapes.items()):
                if condition(serial, tape):
                    shelf.take(serial)


def drop_all(owner: str) -> None:
    drop_if(lambda _, tape: tape.owner == owner)


def drop_for_memory(queue: Queue) -> int:
    """Drops every tape that lies in the memory that `queue` uses. Returns how many bytes."""
    freed = 0
    with _mutex:
        for place, shelf in list(_shelves.items()):
            if place == queue[:2] or (shelf.on_host and queue.platform == "cpu"):
                freed += shelf.nbytes
                for serial in list(shelf.tapes):
                    shelf.drop(serial, Recomputation.OUT_OF_MEMORY)
    return freed


def held_bytes() -> int:
    return sum(shelf.nbytes for shelf in list(_shelves.values()))
