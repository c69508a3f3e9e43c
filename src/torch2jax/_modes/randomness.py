"""Sends a call's random draws to generators of its own.

Seeding torch's global generator would be simpler, but any other thread that draws meanwhile, such
as a data loader, would shift the stream: the backward pass could then see another dropout mask.
"""

import collections
import contextlib
import hashlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._base.warn import warn_once
from .._compat import interception, stack_frames, torch_api
from .._program.function import Function
from .._program.policy import Policy
from .._program.signature import Inputs
from ..errors import ContractError, RandomnessWarning

_CPU = torch.device("cpu")
_thread = threading.local()
_swap_locks: dict[torch.device, Any] = collections.defaultdict(threading.RLock)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def just_seeded(state: Tensor) -> bool:
    """Whether `state` is the one in which its last seed left the global generator."""
    fresh = torch.Generator().manual_seed(torch.default_generator.initial_seed())
    return torch.equal(state, fresh.get_state())


def advanced(state: Tensor) -> Tensor:
    generator = torch.Generator().set_state(state)
    torch.rand(1, generator=generator, device=_CPU)
    return generator.get_state()


def warn_unseeded(function: Function) -> None:
    warn_once(
        function,
        f"{function.name} draws random numbers but was called without rng=. It uses torch's global "
        "generator, and JAX may merge or repeat calls. Pass rng=jax.random.key(...).",
        RandomnessWarning,
    )


class CallGenerators:
    """The random numbers of one run of the function, and of its backward pass."""

    def __init__(
        self, inputs: Inputs, policy: Policy, seed: Tensor | None, differentiating: bool
    ) -> None:
        self._inputs, self._policy = inputs, policy
        self._seed, self._differentiating = seed, differentiating
        self._generators: dict[torch.device, torch.Generator] = {}
        self._use_global = policy.seed_global_generator
        self._shared_ids = policy.shared_generators

    def _seed_generator(self, generator: torch.Generator) -> None:
        assert self._seed is not None
        with torch_api.without_dispatch_modes(), torch_api.without_function_modes():
            seed = self._seed  # With `batch_axes` it has a row for each row: the first one counts.
            seed = seed[..., :1, :] if self._inputs.rows_from and seed.dim() > 1 else seed
            words = repr(seed.flatten().tolist()).encode()
            torch_api.seed_generator(generator, hashlib.shake_128(words).digest)

    def generator(self, device: torch.device, passed: Any = None) -> torch.Generator | None:
        """The generator for a draw on `device`, or None to leave the draw as it is."""
        if (
            self._use_global
            or device.type not in ("cpu", "cuda")
            or torch_api.compiler_is_working()
        ):
            return None
        if passed is not None:
            ident = torch_api.generator_id(passed)
            if ident not in self._shared_ids | {torch_api.generator_id(default_generator(device))}:
                return None  # The function made this one itself.
        function, policy = self._inputs.function, self._policy
        if self._seed is None:
            if policy.observe:
                return None  # Still being observed: it may turn out to seed itself.
            if self._differentiating:
                raise function.missing_key(needed_by="its derivative")
            warn_unseeded(function)
            return None
        unexpected = not (policy.observe or policy.needs_key)
        if unexpected and "checkpoint" in stack_frames.enclosing_features():
            raise ContractError(
                f"{function.name} drew random numbers inside torch.utils.checkpoint on a path that "
                "its first run did not take, so they cannot be repeated. Use jax.checkpoint."
            )
        if device not in self._generators:
            self._generators[device] = torch.Generator(device)
            self._seed_generator(self._generators[device])
        return self._generators[device]

    @contextlib.contextmanager
    def active(self, device: torch.device) -> Iterator[None]:
        """Applies to the forward pass. `resumed` continues it for the backward."""
        with contextlib.ExitStack() as stack:
            if self._use_global and self._seed is not None:
                for generator in map(default_generator, {_CPU, device}):
                    stack.callback(generator.set_state, generator.get_state())
                    self._seed_generator(generator)
            stack.enter_context(resumed(self))
            yield
        self._differentiating = False  # A draw in a backward pass is made once.
        _thread.latest = self

    @contextlib.contextmanager
    def for_trial(self) -> Iterator[None]:
        """Like `active`, under a `TransparentMode`. No kernel is installed unless it is needed."""
        with _drawing_from(self):
            yield


def take_latest() -> CallGenerators | None:
    """The draws of the forward pass that last ended on this thread."""
    return _thread.__dict__.pop("latest", None)


def forget_thread() -> None:
    """Ends this thread's use of a call's generators, after an interrupt."""
    _thread.__dict__.clear()


@contextlib.contextmanager
def resumed(draws: CallGenerators | None) -> Iterator[None]:
    with _drawing_from(draws), interceptor.active():
        yield


@contextlib.contextmanager
def _drawing_from(draws: CallGenerators | None) -> Iterator[None]:
    outer, _thread.draws = getattr(_thread, "draws", None), draws
    try:
        yield
    finally:
        _thread.draws = outer


def is_private(generator: torch.Generator) -> bool:
    draws = getattr(_thread, "draws", None)
    ours = draws._generators.values() if draws else ()
    return torch_api.generator_id(generator) in map(torch_api.generator_id, ours)


def _device_of(args: tuple, kwargs: dict[str, Any]) -> torch.device:
    tensors = torch_api.tensors_in((args, kwargs))
    device = kwargs.get("device") or (tensors[0].device if tensors else _CPU)
    unnumbered = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if unnumbered else device


def _pass_generator(op: Any, proceed: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    draws = getattr(_thread, "draws", None)
    if draws and torch_api.draws_random_numbers(op, args, kwargs):
        named = torch_api.operator_arguments(op, args, kwargs)
        generator = draws.generator(_device_of(args, kwargs), named["generator"])
        if generator is not None:
            position = list(named).index("generator")
            return proceed(*args[:position], **kwargs | {"generator": generator})
    return proceed(*args, **kwargs)


def _swap_generator(op: Any, proceed: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """For an operator that takes no generator. Most go on to call one that does.

    Fused GPU kernels do not, and another library's dispatch mode would hide that call. Then ours
    stands in for the device's generator for the length of the launch.
    """
    draws, device = getattr(_thread, "draws", None), _device_of(args, kwargs)
    fused = device.type == "cuda" and torch_api.has_cuda_kernel(op)
    hidden = any(not isinstance(mode, TransparentMode) for mode in torch_api.dispatch_mode_stack())
    needed = draws and (fused or hidden) and torch_api.draws_random_numbers(op, args, kwargs)
    ours = draws.generator(device) if draws and needed else None
    if ours is None:
        return proceed(*args, **kwargs)
    theirs = default_generator(device)
    with _swap_locks[device], resumed(None):
        saved = theirs.get_state()
        theirs.set_state(ours.get_state())
        try:
            return proceed(*args, **kwargs)
        finally:
            ours.set_state(theirs.get_state())
            theirs.set_state(saved)


interceptor = interception.Interceptor(
    interception.RANDOM_KEY,
    lambda: {
        op: _pass_generator if takes_generator else _swap_generator
        for op, takes_generator in torch_api.random_kernels()
    },
    lambda: torch.empty(0, device=_CPU).uniform_(),
)


class TransparentMode(torch_api.TorchDispatchMode):
    """A dispatch mode under which draws still reach the call's own generator."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch_api.is_plain_operator(op):
            with interceptor.active():
                return op(*args, **(kwargs or {}))
        if op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in op.tags:
            return self.dispatch(op, args, kwargs or {})
        # It draws, or it is a custom operator, which may draw where no mode can see.
        with interceptor.active(), interceptor.visible():
            return self.dispatch(op, args, kwargs or {})

    def dispatch(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError
