"""torch's global GPU generators, for the code that cannot be given a generator of our own."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

_ATTEMPTS = 8
_STEP = 4  # A generator's offset is always a multiple of this.
_locks: dict[torch.device, Any] = collections.defaultdict(threading.RLock)
_advances: dict[Any, int] = {}  # For each kind of launch, how far it moves a generator's offset.


class SavedGenerators:
    """Every GPU's generator as it is now. `torch.manual_seed` reseeds all of them."""

    def __init__(self) -> None:
        generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        self._saved = [(g, g.initial_seed(), g.get_offset(), g.get_state()) for g in generators]

    def make_reseeding_visible(self) -> None:
        """Seeding a generator that has not drawn, with the seed it has, would change nothing."""
        for i, (generator, seed, offset, state) in enumerate(self._saved):
            if offset == 0:
                generator.set_offset(_STEP)
                self._saved[i] = generator, seed, _STEP, state

    def were_reseeded(self) -> bool:
        """Draws by other threads also change a generator, but only ever move it forward."""
        return any(g.initial_seed() != s or g.get_offset() < o for g, s, o, _ in self._saved)

    def restore(self, keep_draws: bool) -> None:
        """With `keep_draws`, a generator that has only moved forward stays where it is."""
        for generator, seed, offset, state in self._saved:
            has_drawn = generator.initial_seed() == seed and generator.get_offset() > offset
            if not (keep_draws and has_drawn):
                generator.set_state(state)


@contextlib.contextmanager
def standing_in(ours: torch.Generator, device: torch.device) -> Iterator[None]:
    """Inside, the GPU's global generator continues the stream of `ours`."""
    theirs = torch.cuda.default_generators[device.index]
    with _locks[device]:
        saved = theirs.get_state()
        try:
            theirs.set_state(ours.get_state())
            yield
        finally:
            ours.set_state(theirs.get_state())
            theirs.set_state(saved)


def launch(
    kernel: Callable[[], Any], kind: Any, ours: torch.Generator, device: torch.device
) -> tuple[Any, bool]:
    """Runs a kernel that only reads the global generator. Also returns whether it had it alone.

    Another thread may draw in the moment for which `ours` stands in, and shift the stream. Launches
    of one `kind` all use as much of it, so that shows, and the kernel is launched again.
    """
    start: Tensor = ours.get_state()
    for _ in range(_ATTEMPTS):
        ours.set_state(start)
        before = ours.get_offset()
        with standing_in(ours, device):
            result = kernel()
        advance = ours.get_offset() - before
        if advance <= _advances.get(kind, advance):
            _advances[kind] = advance
            return result, True
    return result, False
