"""One attempt at a trial: it runs the function on given tensors, and undoes the run."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base import trees
from .._base.dtypes import held_as
from .._compat import torch_api
from .._compat.clean_thread import clean_thread
from .._compat.fake_tensors import FakeRunner
from .._devices import streams
from .._devices.placement import DefaultDevice
from .._execute.steps.call import mark_parameters
from .._modes import randomness
from .._observe.judge import Judge
from .._observe.observer import Observer
from .._observe.sandbox import Sandbox
from .._observe.tensor_writes import is_whole
from .._program.function import Function
from .._program.observations import Observations
from .._program.policy import Policy

# Makes the tensors for one run, and says which storages among them are the user's own memory.
MakeArguments = Callable[[], tuple[list[Tensor], set[int]]]
# The fields of `Observations` that a second run decides.
_VERDICTS = (
    "effect",
    "carried_state",
    "filled_once",
    "state_is_reset",
    "stores_derivative",
    "host_generator",
    "shared_cache",
)


@dataclasses.dataclass(frozen=True)
class Findings:
    """What a function returns. `observations` is None if that was declared, and nothing ran."""

    structure: trees.Structure
    results: list[tuple[tuple[int, ...], torch.dtype]]
    # Maps each result that is an argument, unchanged, to that argument.
    passed_through: dict[int, int]
    observations: Observations | None
    # Like `passed_through`, for arguments that it has written to.
    updates: dict[int, int] = dataclasses.field(default_factory=dict)


def attempt(
    sandbox: Sandbox,
    device: torch.device,
    make_arguments: MakeArguments,
    fakes: FakeRunner | None,
    on_copy: bool,
    prepare: Callable[[], None] | None,
    guard: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext,
) -> Findings:
    """Runs the function once, or twice if it changes its closure, and then undoes all of that.

    `prepare` may change the copy of the closure first.
    """
    observers: list[Observer] = []
    starts = [(g, g.get_state()) for g in sandbox.closure.of_type(torch.Generator)]

    def run_once(judge: Judge, undo: contextlib.ExitStack, memory: list[Any]) -> Findings:
        if judge.runs:  # The second run must draw what the first did.
            for generator, state in starts:
                generator.set_state(state)
        observers.append(observer := Observer(sandbox, judge, undo, fakes))
        tensors, observer.tensors.borrowed = make_arguments()
        mark_parameters(sandbox.inputs, tensors)
        memory.extend(enumerate(weakref.ref(t.untyped_storage()) for t in tensors))
        seed = torch.zeros(1, dtype=torch.int32)
        generators = randomness.CallGenerators(sandbox.inputs, Policy(), seed, False)
        with generators.for_trial(), DefaultDevice(device), guard():
            result = observer.run(tensors, device)
        return _findings(sandbox, observer, tensors, result, has_data=fakes is None)

    def run() -> Findings:
        memory: list[tuple[int, weakref.ref]] = []  # Each argument's, to see whether it is kept.
        with contextlib.ExitStack() as undo:  # It holds the tensors that it restores.
            if prepare is not None:
                prepare()
            run_again = functools.partial(run_once, Judge(), undo, memory)
            found = run_again()
            assert found.observations is not None
            seen = found.observations
            if prepare is None and not sandbox.inputs.function.options.assume_pure:
                seen = _with_second_run(sandbox, seen, run_again)
            sandbox.reset_module()
        kept = frozenset(index for index, storage in memory if storage() is not None)
        return dataclasses.replace(found, observations=dataclasses.replace(seen, kept_inputs=kept))

    def is_derived(tensor: Tensor) -> bool:
        return any(observer.tensors.is_derived(tensor) for observer in observers)

    with clean_thread(), streams.selected(device):
        found = sandbox.trial(run, is_derived, on_copy)
    assert found.observations is not None
    seen = dataclasses.replace(found.observations, not_undone=sandbox.not_undone)
    return dataclasses.replace(found, observations=seen)


def _with_second_run(
    sandbox: Sandbox, first: Observations, run_again: Callable[[], Findings]
) -> Observations:
    """Adds what only a second run can show: whether the first run affects it."""
    if iterator := sandbox.advanced_iterator():  # A second run would only take more of its items.
        return dataclasses.replace(first, carried_state=iterator, effect=iterator)
    if not (first.changed or sandbox.may_have_drawn()):
        return first
    try:
        second = run_again().observations
    except Exception:  # What the first run left has made it fail. A real call may fail so too.
        state = next(iter(first.changed), None)
        return dataclasses.replace(first, carried_state=state, effect=state)
    return dataclasses.replace(first, **{name: getattr(second, name) for name in _VERDICTS})


def _findings(
    sandbox: Sandbox, observer: Observer, arguments: list[Tensor], result: Any, has_data: bool
) -> Findings:
    function = sandbox.inputs.function
    leaves, structure = trees.flatten(result, (Tensor, np.ndarray), every_object=True)
    _require_tensors(function, leaves, structure, has_data)
    for path, value in trees.static_leaves(structure):
        if any(map(observer.tensors.is_derived, sandbox.new_tensors(value))):
            raise TypeError(
                f"{function.name}: {function.result_label(path)} is a {type(value).__name__} that "
                "holds tensors, and JAX cannot take it apart. Return tensors instead: for a "
                "distribution, call its sample or log_prob inside the function."
            )
    structure = trees.map_static(sandbox.original, structure)
    sizes = [(torch_api.storage_id(t), _direct_bytes(t, sandbox.inputs.x64)) for t in leaves]
    seen = observer.finish(result, sizes)
    unchanged = {id(t): i for i, t in enumerate(arguments) if i not in seen.written_inputs}
    passed_through = {j: unchanged[id(t)] for j, t in enumerate(leaves) if id(t) in unchanged}
    results = [(tuple(t.shape), t.dtype) for t in leaves]
    updates = {
        j: i
        for i in seen.written_inputs
        for j, leaf in enumerate(leaves)
        if torch_api.is_same_view(leaf, arguments[i])
    }
    return Findings(structure, results, passed_through, seen, updates)


def _direct_bytes(tensor: Tensor, x64: bool) -> int:
    """The size of a result that is all of its storage, as XLA would hold it; otherwise 0."""
    return tensor.nbytes if is_whole(tensor) and held_as(tensor.dtype, x64) == tensor.dtype else 0


def _require_tensors(
    function: Function, leaves: list[Any], structure: trees.Structure, has_data: bool
) -> None:
    for leaf, path in zip(leaves, trees.paths(structure), strict=True):
        if not isinstance(leaf, Tensor):
            raise TypeError(
                f"{function.name}: {function.result_label(path)} is a NumPy array. Return a "
                "tensor, for example with torch.from_numpy(...)."
            )
    # JAX would take the number for a constant, and might never run the call to find out.
    numbers = list(trees.number_paths(structure))
    if has_data and numbers:
        raise TypeError(
            f"{function.name}: {function.result_label(numbers[0])} is a Python number, which may "
            "depend on the data. Return it as a tensor."
        )
