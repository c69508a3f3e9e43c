"""Sends a call's random draws to generators of its own.

Seeding torch's global generator would be simpler, but any other thread that draws meanwhile, such
as a data loader, would shift the stream: the backward pass could then see another dropout mask.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._base.side_table import SideTable
from .._base.warn import warn_once
from .._compat import interception, stack_frames, thread_state, torch_api
from .._program.function import Function
from .._program.policy import Policy
from .._program.signature import Inputs
from ..errors import ContractError, RandomnessWarning
from . import gpu_generators, recurrent

_CPU = torch.device("cpu")
_swap_lock = threading.RLock()
# Whether a function that may run code from outside torch has been seen to leave the GPU's global
# generator alone, by its policy.
_spares_global: SideTable[set[torch.device]] = SideTable("spares global", lambda _: set())


class _Thread(threading.local):
    draws: "CallGenerators | None" = None  # Where this thread's draws go.


_thread = _Thread()


class NeedsGlobalGenerator(ContractError):
    """A call has taken a path on which a private generator would give the wrong numbers."""


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def just_seeded(state: Tensor) -> bool:
    """Whether `state` is the one in which its last seed left the global generator."""
    fresh = torch.Generator().manual_seed(torch.default_generator.initial_seed())
    return torch.equal(state, fresh.get_state())


def warn_unseeded(function: Function) -> None:
    warn_once(
        function,
        f"{function.name} draws random numbers but was called without rng=. It uses torch's own "
        "generators, and JAX may merge or repeat calls. Pass rng=jax.random.key(...).",
        RandomnessWarning,
    )


class CallGenerators:
    """The random numbers of one run. Inside `with` this object, the thread's draws come from it."""

    _refusal: str | None = None  # Why this run's results must not be used.

    def __init__(
        self,
        inputs: Inputs,
        policy: Policy,
        seed: Tensor | None,
        differentiating: bool,
        caller: int | None = None,
    ) -> None:
        """`caller` is the id of the calling frame, if the run may take a path that is new."""
        self._caller = caller
        self._global_seed = None if caller is None else torch.default_generator.initial_seed()
        self._inputs, self._policy = inputs, policy
        self._seed: Tensor | list[int] | None = seed  # Its words become a list once they are read.
        self._differentiating = differentiating
        self._generators: dict[torch.device, torch.Generator] = {}

    def _words(self) -> list[int]:
        if isinstance(seed := self._seed, Tensor):
            with torch_api.without_modes():
                # With `batch_axes` the seed has a row for each row, and the first one counts.
                seed = seed[..., :1, :] if self._inputs.rows_from and seed.dim() > 1 else seed
                self._seed = (seed if seed.dim() == 1 else seed.flatten()).tolist()
        assert isinstance(self._seed, list)
        return self._seed

    def generator(self, device: torch.device, passed: Any = None) -> torch.Generator | None:
        """The generator for a draw on `device`, or None to leave the draw as it is."""
        function, policy = self._inputs.function, self._policy
        if policy.seed_global_generator or torch_api.compiler_is_working():
            return None
        if device != _CPU and device.type != "cuda":
            return None
        if passed is not None:
            shared = *policy.shared_generators, default_generator(device)
            if torch_api.generator_id(passed) not in map(torch_api.generator_id, shared):
                return None  # The function made this one itself.
        if self._seed is None:
            if policy.observe:
                return None  # Still being observed: it may turn out to seed itself.
            if self._differentiating:
                raise function.missing_key(needed_by="its derivative")
            warn_unseeded(function)
            return None
        if self._caller is not None:
            self._check_new_path()
        if (own := self._generators.get(device)) is None:
            own = self._generators[device] = gpu_generators.seeded(device, self._words(), b"")
        return own

    def _check_new_path(self) -> None:
        """A checkpoint rewinds the global generator to repeat a draw, and a seed sets it too."""
        is_reseeded = torch.default_generator.initial_seed() != self._global_seed
        # Beside another thread or call, the new seed may not be this function's.
        if is_reseeded and len(thread_state.users_threads()) == _core.active_calls() == 1:
            what = "after it had seeded torch"
        elif "checkpoint" in stack_frames.enclosing_features(self._caller):
            what = "inside torch.utils.checkpoint"
        else:
            return
        self._refusal = (
            f"{self._inputs.function.name} drew random numbers {what}, on a path that its first "
            "run did not take. It has side effects, so the call could not be made again with "
            "torch's own generator. Pass examples that take that path."
        )
        raise NeedsGlobalGenerator(self._refusal)

    def __enter__(self) -> None:
        self._outer, self._kernels = _thread.draws, interceptor.active()
        _thread.draws = self
        self._kernels.__enter__()

    def __exit__(self, kind: Any, *error: Any) -> None:
        self._kernels.__exit__(kind, *error)
        _thread.draws, self._caller = self._outer, None
        if self._refusal and (kind is None or issubclass(kind, Exception)):
            raise NeedsGlobalGenerator(self._refusal)  # The function may have caught the first.
        if self._differentiating and kind is None:
            self._differentiating = False  # A draw in a backward pass is made once.
            if isinstance(self._seed, Tensor):  # The graph must not hold XLA's buffer.
                with torch_api.without_modes():
                    self._seed = self._seed.clone()
            vars(_thread)["latest"] = self

    def active(self, device: torch.device) -> contextlib.AbstractContextManager:
        """The context for the forward pass, which may reach torch's global generators too."""
        policy = self._policy
        covers_extensions = policy.may_run_extensions and device.type == "cuda"
        is_enough = not (policy.seed_global_generator or policy.observe or covers_extensions)
        return self if is_enough else self._with_global_generators(device, covers_extensions)

    @contextlib.contextmanager
    def _with_global_generators(self, device: torch.device, covers_extensions: bool) -> Iterator:
        policy = self._policy
        with contextlib.ExitStack() as stack:
            if policy.seed_global_generator:
                self._lend_global_generators(stack, device)
            else:
                if policy.observe:  # The function may turn out to reseed them.
                    stack.callback(gpu_generators.SavedGenerators().restore, keep_draws=True)
                if covers_extensions and device not in _spares_global[policy]:
                    stack.enter_context(self._covering_extensions(device))
            with self:
                yield

    def _lend_global_generators(self, stack: contextlib.ExitStack, device: torch.device) -> None:
        """The function seeds or rewinds torch's global generators, so it must draw from them."""
        is_seeded = self._seed is not None
        # Without a key, draws that the function does not seed itself must differ between calls.
        if is_seeded or not self._policy.needs_key:
            stack.callback(gpu_generators.SavedGenerators().restore, keep_draws=False)
        if is_seeded:
            stack.callback(torch.default_generator.set_state, torch.default_generator.get_state())
            for generator in map(default_generator, {_CPU, device}):
                gpu_generators.seed(generator, self._words(), b"")
            for index, generator in enumerate(self._policy.shared_generators):
                stack.callback(generator.set_state, generator.get_state())
                gpu_generators.seed(generator, self._words(), b"closed over %d" % index)

    @contextlib.contextmanager
    def _covering_extensions(self, device: torch.device) -> Iterator[None]:
        """Extensions such as flash-attn read the GPU's global generator, and call no operator.

        So that generator follows the key too, until a call is seen to leave its offset as it was.
        """
        policy, theirs = self._policy, default_generator(device)
        if self._seed is None:
            before, needs_key = theirs.get_offset(), self._differentiating and not policy.observe
            yield
            has_drawn = theirs.get_offset() != before
            if has_drawn and needs_key:
                warn_unseeded(self._inputs.function)
        else:
            ours = gpu_generators.seeded(device, self._words(), b"extensions")
            with gpu_generators.standing_in(ours, device):
                yield
            has_drawn = gpu_generators.is_capturing() or ours.get_offset() != 0
        if not has_drawn:
            _spares_global[policy].add(device)

    def warn_disturbed(self, op: Any) -> None:
        function = self._inputs.function
        warn_once(
            function,
            f"{function.name} calls {op}, which can only draw from the GPU's global generator, "
            "while another thread keeps drawing from that. The same key may give other numbers. "
            "Give that thread a torch.Generator of its own.",
            RandomnessWarning,
        )

    def for_trial(self) -> contextlib.AbstractContextManager:
        """Like `active`, under a `TransparentMode`. No kernel is installed unless it is needed."""
        return _drawing_from(self)


def take_latest() -> CallGenerators | None:
    """The draws of the forward pass that last ended on this thread."""
    return vars(_thread).pop("latest", None)


def forget_thread() -> None:
    """Ends this thread's use of a call's generators, after an interrupt."""
    vars(_thread).clear()


@contextlib.contextmanager
def _drawing_from(draws: CallGenerators | None) -> Iterator[None]:
    outer, _thread.draws = _thread.draws, draws
    try:
        yield
    finally:
        _thread.draws = outer


def is_private(generator: torch.Generator) -> bool:
    ours = _thread.draws._generators.values() if _thread.draws else ()
    return torch_api.generator_id(generator) in map(torch_api.generator_id, ours)


def _device_of(args: tuple, kwargs: dict[str, Any]) -> torch.device:
    device = kwargs.get("device")
    if device is None:
        is_first = args and isinstance(args[0], Tensor)
        tensors = args if is_first else torch_api.tensors_in((args, kwargs))
        return tensors[0].device if tensors else _CPU
    unnumbered = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if unnumbered else device


def _pass_generator(
    position: int, op: Any, proceed: Callable[..., Any], args: tuple, kwargs: dict
) -> Any:
    """For an operator that takes a generator, as its argument at `position`."""
    draws = _thread.draws
    if draws and torch_api.draws_random_numbers(op, args, kwargs):
        passed = args[position] if position < len(args) else kwargs.get("generator")
        generator = draws.generator(_device_of(args, kwargs), passed)
        if generator is not None:
            return proceed(*args[:position], **kwargs | {"generator": generator})
    return proceed(*args, **kwargs)


def _swap_generator(op: Any, proceed: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """For an operator that takes no generator. Most go on to call one that does.

    Fused GPU kernels do not, and another library's dispatch mode would hide that call. Then ours
    stands in for the device's generator for the length of the launch.
    """
    draws, device = _thread.draws, _device_of(args, kwargs)
    fused = device.type == "cuda" and torch_api.has_cuda_kernel(op)
    hidden = any(not isinstance(mode, TransparentMode) for mode in thread_state.dispatch_modes())
    needed = draws and (fused or hidden) and torch_api.draws_random_numbers(op, args, kwargs)
    ours = draws.generator(device) if draws and needed else None
    if ours is None:
        return proceed(*args, **kwargs)
    with _drawing_from(None):
        if device.type == "cuda":
            return _launch_with(ours, draws, op, lambda: proceed(*args, **kwargs), args)
        with _swap_lock:
            saved = torch.default_generator.get_state()
            torch.default_generator.set_state(ours.get_state())
            try:
                return proceed(*args, **kwargs)
            finally:
                ours.set_state(torch.default_generator.get_state())
                torch.default_generator.set_state(saved)


def _launch_with(
    ours: torch.Generator, draws: Any, op: Any, kernel: Callable[[], Any], args: tuple
) -> Any:
    tensors = torch_api.tensors_in(args)
    if not tensors or any(map(torch_api.is_fake, tensors)) or not torch_api.has_cuda_kernel(op):
        with gpu_generators.standing_in(ours, ours.device):
            return kernel()
    kind = op, *((t.shape, t.stride(), t.dtype, t.device) for t in tensors)
    result, undisturbed = gpu_generators.launch(kernel, kind, ours, ours.device)
    if not undisturbed:
        draws.warn_disturbed(op)
    return result


def _dropout(op: Any, proceed: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """The GPU's fused dropout takes no generator, so the mask is drawn in a launch of its own."""
    draws, (x, rate) = _thread.draws, args[:2]
    is_fused = x.is_cuda and not x.is_nested and rate < 1
    if not (draws and is_fused and torch_api.draws_random_numbers(op, args, kwargs)):
        return _swap_generator(op, proceed, args, kwargs)
    generator = draws.generator(x.device)
    if generator is None:
        return proceed(*args, **kwargs)
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - rate, generator=generator)
    return torch_api.aten.native_dropout_backward(x, mask, 1 / (1 - rate)), mask  # x * mask * scale


def _kernels() -> dict[Any, Callable[..., Any]]:
    kernels: dict[Any, Callable[..., Any]] = {}
    for op, takes_generator in torch_api.random_kernels():
        kernels[op] = _swap_generator
        if takes_generator:
            position = list(torch_api.operator_arguments(op, (), {})).index("generator")
            kernels[op] = functools.partial(_pass_generator, position)
    kernels[torch_api.aten.native_dropout.default] = _dropout
    return kernels | dict.fromkeys(recurrent.OPERATORS, recurrent.with_own_dropout)


interceptor = interception.Interceptor(
    interception.RANDOM_KEY, _kernels, lambda: torch.empty(0, device=_CPU).uniform_()
)


class TransparentMode(torch_api.TorchDispatchMode):
    """A dispatch mode under which draws still reach the call's own generator."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch_api.DEVICE_QUERY and torch_api.is_fake(args[0]):
            return args[0].fake_device  # Most operators of a trial run are these.
        if not torch_api.is_plain_operator(op):
            with interceptor.active():
                return op(*args, **(kwargs or {}))
        if op.namespace in ("aten", "prim") and torch.Tag.nondeterministic_seeded not in op.tags:
            return self.dispatch(op, args, kwargs or {})
        # It draws, or it is a custom operator, which may draw where no mode can see.
        with interceptor.active(), interceptor.visible():
            return self.dispatch(op, args, kwargs or {})

    def dispatch(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError
