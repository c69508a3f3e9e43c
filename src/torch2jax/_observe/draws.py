"""What one observed run does with torch's random number generators.

With `rng=`, draws go to a private generator. A function that saves the global generator's state in
order to repeat a draw, as a reversible layer does, would then get other numbers the second time.
A generator's methods are no operators, so only a profile function sees such calls.

Without a key only seeding matters. The generator's state shows that at no cost, but does not show
which thread did it. So beside other threads, a trial that finds a new seed is repeated, profiled.
"""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch

from .._compat import torch_api
from .._modes import gpu_generators, randomness
from .profiling import profiled
from .sandbox import Sandbox

_WRITES = {"manual_seed", "seed", "set_state", "set_offset", "graphsafe_set_state"}
_READS = {"get_state", "clone_state", "graphsafe_get_state"}


class Draws:
    """Make one just before the run. In a trial, whatever restores a generator goes on `undo`."""

    def __init__(self, sandbox: Sandbox, undo: contextlib.ExitStack | None) -> None:
        self._sandbox = sandbox
        self.closed_over = closed_over = tuple(sandbox.closure.of_type(torch.Generator))
        self.needs_key = False  # The function draws from a generator that it has not seeded.
        self._has_drawn = self._draws_in_checkpoint = self._was_reseeded = False
        self._calls: dict[int, set[str]] = {}  # The methods that it calls, by a generator's id.
        self._start = torch.default_generator.get_state()
        self._gpus = gpu_generators.SavedGenerators()
        self._is_profiled = (
            bool(sandbox.inputs.is_seeded or closed_over)
            or randomness.just_seeded(self._start)  # The same seed again would change nothing.
            or sandbox.state_before_seed is not None
            or not (undo or sandbox.is_alone())  # A real call cannot be repeated.
        )
        gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        self._defaults = set(map(torch_api.generator_id, (torch.default_generator, *gpus)))
        self._shared = self._defaults | set(map(torch_api.generator_id, closed_over))
        self._global = torch_api.generator_id(torch.default_generator)
        if undo:
            undo.callback(self._gpus.restore, keep_draws=True)
            self._gpus.make_reseeding_visible()
            undo.callback(self._restore_global)
            for generator in closed_over:
                undo.callback(generator.set_state, generator.get_state())

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Goes around the run."""
        with profiled(self._on_event) if self._is_profiled else contextlib.nullcontext():
            yield
        self._note_reseeding()

    def note(self, passed: Any, in_checkpoint: bool) -> None:
        """An operator is about to draw. `passed` is its `generator` argument."""
        sources = self._defaults
        if passed is not None and not randomness.is_private(passed):
            sources = {torch_api.generator_id(passed)}
        if sources <= self._shared:  # Otherwise the function has made that generator itself.
            self._note_reseeding()
            self.needs_key |= not (self._was_reseeded or self._called({"manual_seed"}, sources))
            self._has_drawn = True
            self._draws_in_checkpoint |= in_checkpoint

    @property
    def need_torchs_generators(self) -> bool:
        """Whether the function seeds or rewinds them, which a private generator would ignore."""
        is_seeded = self._was_reseeded or self._called({"manual_seed"}, self._shared)
        is_rewound = self._has_drawn and self._called(_READS | _WRITES, self._shared)
        return is_seeded or is_rewound or self._draws_in_checkpoint

    def _on_event(self, frame: types.FrameType, event: str, method: Any) -> None:
        if event != "c_call" or type(getattr(method, "__self__", None)) is not torch.Generator:
            return
        if not frame.f_globals.get("__name__", "").startswith("torch2jax."):
            generator = torch_api.generator_id(method.__self__)
            self._calls.setdefault(generator, set()).add(method.__name__)

    def _called(self, methods: set[str], generators: set[int]) -> bool:
        return any(methods & self._calls.get(generator, set()) for generator in generators)

    def _note_reseeding(self) -> None:
        """Draws by other threads also change the generator, but leave it in no fresh state."""
        with torch_api.without_dispatch_modes(), torch_api.without_function_modes():
            state = torch.default_generator.get_state()
            is_fresh = randomness.just_seeded(state) and not torch.equal(state, self._start)
            is_reseeded = is_fresh or self._gpus.were_reseeded()
        if is_reseeded and self._sandbox.is_alone():
            self._was_reseeded = True
        elif is_reseeded and not self._is_profiled:
            self._sandbox.state_before_seed = self._start

    def _restore_global(self) -> None:
        """If the function has not seeded the generator, other threads' draws must stand."""
        self._note_reseeding()
        if self._was_reseeded or self._called(_WRITES, {self._global}):
            earlier = self._sandbox.state_before_seed
            torch.default_generator.set_state(self._start if earlier is None else earlier)
