"""Counts how a signature's calls have run, for reports. No result depends on these.

XLA's threads update them without a lock, so a count may fall short when calls overlap.
"""

import collections
import dataclasses
import enum
from typing import Any, NamedTuple

from .._base.side_table import SideTable
from .._program.program import Derivative, Level
from .._program.task import Task


class Method(enum.Enum):
    """How a `vmap` ran."""

    VECTORISED = "vectorised by torch.vmap"
    FOLDED = "folded into the rows that batch_axes names"
    LEADING_AXES = "passed to the function as leading axes"
    LOOPED = "looped"


class Mapping(NamedTuple):
    method: Method
    reason: str = ""  # Why it looped, as a clause: "it draws random numbers".
    remedy: str = ""  # A sentence, if anything would help.


class Recomputation(enum.Enum):
    """Why a derivative ran the forward pass again."""

    EVICTED = "its graph did not fit in the budget for waiting graphs"
    OUT_OF_MEMORY = "its graph was dropped when torch ran out of memory"
    SWITCHED_OFF = "TORCH2JAX_TAPE_BYTES is 0"
    GONE = "its graph had been used already, as when a pullback is called twice"
    REARRANGED = "the rows were rearranged after the forward pass"
    NOT_KEPT = "the function uses torch.func, whose graphs cannot be kept"
    OTHER_BATCH = "each row needs a graph of its own, as for per-example gradients"
    HIGHER_ORDER = "forward mode, Jacobians and higher orders need a graph of another kind"


@dataclasses.dataclass
class TaskStatistics:
    graphs_kept: int = 0
    bytes_kept: int = 0  # By the latest of those graphs, for its backward pass.
    recomputations: collections.Counter[Recomputation] = dataclasses.field(
        default_factory=collections.Counter
    )


class Statistics:
    def __init__(self) -> None:
        self.tasks: dict[Task, TaskStatistics] = {}
        self.mappings: dict[Any, Mapping] = {}  # The latest, under the two kinds of key below.


statistics: SideTable[Statistics] = SideTable("statistics", lambda _: Statistics())
# A task is slow to hash, so each remembers its entry. Equal tasks share one.
of_task: SideTable[TaskStatistics] = SideTable(
    "statistics", lambda task: statistics[task.signature].tasks.setdefault(task, TaskStatistics())
)


def rows_key(levels: tuple[Level, ...], differentiated: bool) -> Any:
    """Names a `vmap` of the function itself."""
    return levels, differentiated


def vectors_key(program: Derivative) -> Any:
    """Names a `vmap` of a derivative over its vectors alone, as in `jacrev`."""
    return program.structure()


def mappings_of(task: Task) -> dict[str, Mapping]:
    """How the task's `vmap`s last ran: over "rows" of the function, and over "vectors"."""
    recorded, program = statistics[task.signature].mappings, task.program
    keys = []
    while isinstance(program, Derivative):
        keys.append(("vectors", vectors_key(program)))
        program = program.primal
    keys.append(("rows", rows_key(program.levels, bool(task.record or task.program.order))))
    found: dict[str, Mapping] = {}
    for what, key in keys:
        if key in recorded and (what not in found or recorded[key].method is Method.LOOPED):
            found[what] = recorded[key]
    return found
