"""The trial run that finds a function's result shapes and its `Observations` at trace time."""

import contextlib
import dataclasses
import math
import random
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base import trees
from .._base.dtypes import held_as, is_inexact
from .._compat import jax_api, torch_api
from .._devices import streams
from .._devices.placement import CPU, DefaultDevice
from .._execute import failures
from .._execute.arguments import mark_parameters
from .._modes import locks, randomness
from .._observe.closure import ClosureScan
from .._observe.observer import Observer
from .._program.function import Function
from .._program.observations import Observations
from .._program.policy import Policy
from .._program.signature import Inputs
from ..errors import ContractError

_VARIED = 3  # A style of made-up values: as unlike the others, and each other, as is likely safe.


@dataclasses.dataclass(frozen=True)
class Findings:
    """What a function returns. `observations` is None if that was declared, and nothing ran."""

    structure: trees.Structure
    results: list[tuple[tuple[int, ...], torch.dtype]]
    echoes: dict[int, int]  # Maps each result that is an argument, unchanged, to that argument.
    observations: Observations | None


def run_trial(
    inputs: Inputs,
    closure: ClosureScan,
    device: torch.device,
    known_values: Callable[[], Sequence[Sequence[Tensor | None]]],
) -> Findings:
    """Tries fake tensors, then each set of `known_values`, then made-up values."""
    dtypes = [operand.torch_dtype for operand in inputs.arguments]
    shapes = [operand.type.shape for operand in inputs.arguments]
    faker = torch_api.Faker()

    def fakes() -> list[Tensor]:
        return [faker.empty(s, d, device) for s, d in zip(shapes, dtypes, strict=True)]

    def reals(given: Sequence[Tensor | None], style: int) -> list[Tensor]:
        return [
            (_benign(s, d, style) if t is None else t.detach())
            .to(device, d, copy=True)
            .contiguous()
            for t, s, d in zip(given, shapes, dtypes, strict=True)
        ]

    def on_reals(given: Sequence[Tensor | None], style: int) -> Findings:
        return _trial(inputs, closure, device, lambda: reals(given, style), None)

    # A real fault fails again below, with real tensors.
    with contextlib.suppress(Exception), torch_api.fake_errors_unlogged():
        return _trial(inputs, closure, device, fakes, faker)
    known = [values for values in known_values() if any(t is not None for t in values)]
    attempts = [(values, 0) for values in known] + [([None] * len(shapes), s) for s in range(3)]
    errors = []
    for values, style in attempts:
        try:
            found = on_reals(values, style)
        except Exception as error:
            errors.append(error)
            continue
        assert found.observations is not None
        if found.observations.reads_sizes and any(t is None for t in values):
            other = found
            with contextlib.suppress(Exception):  # It need not accept these values.
                other = on_reals(values, _VARIED)
            _require_same_shapes(inputs.function, found, other)
        return found
    first = failures.explained(errors[0])
    if not isinstance(first, TypeError) and any(t is None for t in attempts[0][0]):
        first.add_note(
            f"torch2jax ran {inputs.function.name} on made-up values, to find the shapes of its "
            "results. If it only fails on such values, pass example arguments that it accepts, or "
            "pass output_shapes= so that it need not run."
        )
    raise first


def _require_same_shapes(function: Function, one: Findings, other: Findings) -> None:
    paths = trees.paths(one.structure)
    for path, (a, _), (b, _) in zip(paths, one.results, other.results, strict=False):
        if a != b:
            raise ContractError(
                f"{function.name}: the shape of {function.result_label(path)} depends on the data. "
                f"It is {a} on some made-up values and {b} on others, but JAX needs one shape. If "
                "an integer argument sets it, list that in jit's static_argnums. If your own data "
                "always gives one shape, pass example tensors or output_shapes=. Otherwise pad the "
                "result to a fixed size."
            )


def _benign(shape: tuple[int, ...], dtype: torch.dtype, style: int) -> Tensor:
    """Style 0 is mid-range values and zero indices, 1 is identity matrices and ones, 2 is zeros."""
    if style == _VARIED:
        counts = torch.arange(1, math.prod(shape) + 1, device=CPU).reshape(shape)
        return 100 * counts.sin() if is_inexact(dtype) else counts % 2
    if style == 0 and is_inexact(dtype):
        values = torch.empty(shape, device=CPU)
        return values.uniform_(0.25, 0.75, generator=torch.Generator().manual_seed(0))
    if style == 1 and is_inexact(dtype) and len(shape) >= 2:
        return torch.eye(*shape[-2:], device=CPU).expand(shape)
    return torch.full(shape, int(style == 1 or (style == 0 and dtype == torch.bool)), device=CPU)


def _trial(
    inputs: Inputs,
    closure: ClosureScan,
    device: torch.device,
    make_arguments: Callable[[], list[Tensor]],
    faker: torch_api.Faker | None,
) -> Findings:
    function = inputs.function
    with (
        torch_api.pristine_thread(),
        streams.selected(device),
        locks.lock_for(function, True) or locks.NO_LOCK,
        _host_rngs_restored(),
    ):
        arguments = make_arguments()
        mark_parameters(inputs, arguments)
        memory = [weakref.ref(t.untyped_storage()) for t in arguments]
        seed = torch.zeros(1, dtype=torch.int32)
        generators = randomness.CallGenerators(inputs, Policy(), seed, differentiating=False)
        observer = Observer(inputs, closure, trial=True, faker=faker)
        produced: list[tuple[int, int]] = []
        kept: frozenset[int] = frozenset()
        try:
            with jax_api.computations_refused(), generators.for_trial(), DefaultDevice(device):
                result = observer.run(arguments, device)
            leaves, structure = trees.flatten(result, (Tensor, np.ndarray), every_object=True)
            _require_tensors(function, leaves, structure, real=faker is None)
            positions = {id(t): i for i, t in enumerate(arguments)}
            echoes = {j: positions[id(t)] for j, t in enumerate(leaves) if id(t) in positions}
            results = [(tuple(t.shape), t.dtype) for t in leaves]
            produced = [(torch_api.storage_id(t), _direct_bytes(t, inputs.x64)) for t in leaves]
            del result, leaves, arguments
            kept = frozenset(i for i, storage in enumerate(memory) if storage() is not None)
        finally:
            seen = observer.finish(produced, kept)
    echoes = {j: i for j, i in echoes.items() if i not in seen.written_inputs}
    return Findings(structure, results, echoes, seen)


def _direct_bytes(tensor: Tensor, x64: bool) -> int:
    """The size of a result that is all of its storage, as XLA would hold it; otherwise 0."""
    storage = torch_api.storage_of(tensor)
    whole = storage is not None and tensor.is_contiguous() and storage.nbytes() == tensor.nbytes
    return tensor.nbytes if whole and held_as(tensor.dtype, x64) == tensor.dtype else 0


def _require_tensors(
    function: Function, leaves: list[Any], structure: trees.Structure, real: bool
) -> None:
    for leaf, path in zip(leaves, trees.paths(structure), strict=True):
        if not isinstance(leaf, Tensor):
            raise TypeError(
                f"{function.name}: {function.result_label(path)} is a NumPy array. Return a "
                "tensor, for example with torch.from_numpy(...)."
            )
    # JAX would take the number for a constant, and might never run the call to find out.
    path = next(trees.number_paths(structure), None)  # type: ignore[arg-type]
    if real and path is not None:
        raise TypeError(
            f"{function.name}: {function.result_label(path)} is a Python number, which may depend "
            "on the data. Return it as a tensor."
        )


@contextlib.contextmanager
def _host_rngs_restored() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    seeds = [(generator, generator.initial_seed(), generator.get_state()) for generator in gpus]
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, seed, state in seeds:
            if generator.initial_seed() != seed:
                generator.set_state(state)
