"""GPU generators: torch's global ones, for code that can be given no other, and a CUDA graph's."""

import collections
import contextlib
import hashlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._compat import torch_api

_ATTEMPTS = 8
_STEP = 4  # A generator's offset is always a multiple of this.
_locks: dict[torch.device, Any] = collections.defaultdict(threading.RLock)
_advances: dict[Any, int] = {}  # For each kind of launch, how far it moves a generator's offset.


class _Thread(threading.local):
    graph: "GraphGenerators | None" = None  # Set while this thread makes a CUDA graph.


_thread = _Thread()


def seed(generator: torch.Generator, words: list[int], purpose: bytes) -> torch.Generator:
    """`words` are a key's. Generators for different purposes get unrelated streams from one key."""
    torch_api.seed_generator(generator, hashlib.shake_128(repr(words).encode() + purpose).digest)
    return generator


def seeded(device: torch.device, words: list[int], purpose: bytes) -> torch.Generator:
    """A new generator. During a capture, it is one of the graph's."""
    if (graph := _thread.graph) is not None and device.type == "cuda":
        if graph.is_capturing:
            return graph.take(words, purpose)
        graph.count += 1
    return seed(torch.Generator(device), words, purpose)


def is_capturing() -> bool:
    """Whether this thread is capturing a graph, so that no generator's state can be read or set."""
    return _thread.graph is not None and _thread.graph.is_capturing


class GraphGenerators:
    """The generators that one CUDA graph draws from. Each replay seeds them as a call would.

    torch must know them before the capture begins, so an ordinary call first counts how many the
    function needs. A `vmap` needs one for each row's key.
    """

    def __init__(self) -> None:
        self.count, self.is_capturing = 0, False
        self._spare: list[torch.Generator] = []
        self.in_use: list[tuple[torch.Generator, list[int], bytes]] = []

    @contextlib.contextmanager
    def active(self, is_capturing: bool) -> Iterator[None]:
        self.is_capturing, _thread.graph = is_capturing, self
        try:
            yield
        finally:
            del _thread.graph

    def make(self, device: torch.device) -> list[torch.Generator]:
        self._spare = [torch.Generator(device) for _ in range(self.count)]
        return list(self._spare)

    @staticmethod
    def placeholder_for(key: Tensor) -> Tensor:
        """The key for a capture. Each word is its own position, which shows where each is used."""
        return torch.arange(key.numel(), dtype=key.dtype, device="cpu").view(key.shape)

    def take(self, positions: list[int], purpose: bytes) -> torch.Generator:
        self.in_use.append((self._spare.pop(), positions, purpose))
        return self.in_use[-1][0]

    def seed(self, key: Tensor) -> None:
        words = key.cpu().flatten().tolist()
        for generator, positions, purpose in self.in_use:
            seed(generator, [words[i] for i in positions], purpose)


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
        if is_capturing():  # The two generators then share one state, in place of copying it.
            original = theirs.graphsafe_get_state()
            try:
                theirs.graphsafe_set_state(ours)
                yield
            finally:
                theirs.graphsafe_set_state(original)
            return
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
    if is_capturing():
        with standing_in(ours, device):
            return kernel(), True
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
