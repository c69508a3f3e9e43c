"""What became of each task of a function that has `fuse=`. It is kept for `explain`."""

from typing import NamedTuple

from .._base.side_table import SideTable
from .._program.signature import Signature
from .._program.task import Task


class Outcome(NamedTuple):
    in_torch: tuple[str, ...] = ()  # The operators that have no XLA form, each named once.
    torch_calls: int = 0  # How many calls run those.
    # Why the whole task is an ordinary call, as a sentence with the user's line and no full stop.
    obstacle: str | None = None
    remedy: str = ""  # For the obstacle.

    @property
    def is_fused(self) -> bool:
        return self.obstacle is None


_outcomes: SideTable[dict[Task, Outcome]] = SideTable("fusion", lambda _: {})


def record(task: Task, outcome: Outcome) -> None:
    _outcomes[task.signature][task] = outcome


def outcomes_of(signature: Signature) -> dict[Task, Outcome]:
    """An entry for each task that has been lowered. There is none without `fuse=`."""
    return dict(_outcomes[signature])
