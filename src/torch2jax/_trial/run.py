"""The trial run, which finds a function's result types and its `Observations` at trace time."""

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
from .._compat import fake_tensors, jax_api, torch_api
from .._compat.fake_tensors import FakeRunner
from .._devices import streams
from .._devices.placement import DefaultDevice
from .._execute import failures
from .._execute.arguments import mark_parameters
from .._modes import randomness
from .._observe.history import History
from .._observe.isolation import Subject
from .._observe.observer import Observer
from .._observe.tensor_writes import is_whole
from .._observe.watch import Place
from .._program.function import Function
from .._program.observations import Observations
from .._program.policy import Policy
from ..errors import ContractError
from . import shard_rows, values
from .old_caches import old_cache

# Makes the tensors for one run, and says which storages among them are the user's own memory.
MakeArguments = Callable[[], tuple[list[Tensor], set[int]]]


@dataclasses.dataclass(frozen=True)
class Findings:
    """What a function returns. `observations` is None if that was declared, and nothing ran."""

    structure: trees.Structure
    results: list[tuple[tuple[int, ...], torch.dtype]]
    echoes: dict[int, int]  # Maps each result that is an argument, unchanged, to that argument.
    observations: Observations | None
    own_places: set[Place] = dataclasses.field(default_factory=set)  # What it changes.
    # Like `echoes`, for arguments that it has written to.
    updates: dict[int, int] = dataclasses.field(default_factory=dict)


def run_trial(
    subject: Subject, device: torch.device, known_values: Callable[[], list[values.Known]]
) -> Findings:
    """Tries fake tensors, then each set of `known_values`, then made-up values."""
    inputs, fakes = subject.inputs, FakeRunner()

    def without_data(prepare: Callable[[], None] | None = None) -> Findings:
        shapes = [(operand.type.shape, operand.torch_dtype) for operand in inputs.arguments]

        def make() -> tuple[list[Tensor], set[int]]:
            tensors = [fakes.empty(*shape, device) for shape in shapes]
            for i in inputs.parameters:  # It is quicker here than in `mark_parameters`.
                tensors[i].requires_grad_()
            return tensors, set()

        with fake_tensors.errors_unlogged():
            return _trial(subject, device, make, fakes, True, prepare)

    def with_data(
        known: values.Known, style: int, on_copy: bool, prepare: Callable[[], None] | None = None
    ) -> Findings:
        make = functools.partial(values.arguments, inputs, known, style, device)
        if (rows := shard_rows.choose(inputs, device)) is not None:
            try:
                make_rows = functools.partial(make, rows)
                found = _trial(subject, device, make_rows, None, on_copy, prepare)
                if results := shard_rows.widened(inputs, found.structure, found.results, rows):
                    return dataclasses.replace(found, results=results)
            except torch.OutOfMemoryError:
                raise
            except Exception:  # It may only take the whole batch. A real fault fails again below.
                pass
        return _trial(subject, device, make, None, on_copy, prepare)

    with contextlib.suppress(Exception):  # A real fault fails again below, with real tensors.
        return _with_old_cache(subject, without_data(), without_data)
    nothing: values.Known = [None] * len(inputs.arguments)
    attempts = [(known, values.MID_RANGE, True) for known in known_values()]
    attempts += [(nothing, style, True) for style in values.STYLES]
    # Code that looks its objects up by identity, in a table that the scan cannot see, does not find
    # their copies.
    attempts.append((attempts[0][0], values.MID_RANGE, False))
    errors = []
    for known, style, on_copy in attempts:
        try:
            found = with_data(known, style, on_copy)
        except torch.OutOfMemoryError as error:  # Other values would take just as much.
            raise failures.explained(error) from None
        except Exception as error:
            errors.append(error)
            continue
        assert found.observations is not None
        if found.observations.reads_sizes and not values.is_complete(inputs, known):
            other = found
            with contextlib.suppress(Exception):  # It need not accept these values.
                other = with_data(known, values.VARIED, on_copy)
            _require_same_shapes(inputs.function, found, other)
        return _with_old_cache(subject, found, functools.partial(with_data, known, style, on_copy))
    first = failures.explained(errors[0])
    for path, cls in trees.containers(inputs.structure):
        if cls.__module__.startswith("jax.experimental.sparse"):
            first.add_note(
                f"{inputs.function.argument_label(path)} is a {cls.__name__}, which torch does not "
                "know. Pass its todense(), or pass its parts and build a sparse tensor inside."
            )
    if not isinstance(first, TypeError) and not values.is_complete(inputs, attempts[0][0]):
        first.add_note(
            f"torch2jax ran {inputs.function.name} on made-up values, to find the shapes of its "
            "results. If it only fails on such values, pass example arguments that it accepts, or "
            "pass output_shapes= so that it need not run."
        )
    raise first


def _with_old_cache(subject: Subject, found: Findings, rerun: Callable[..., Findings]) -> Findings:
    seen = found.observations
    assert seen is not None
    label = seen.computed_earlier or old_cache(subject, seen, rerun)
    seen = dataclasses.replace(seen, computed_earlier=label)
    return dataclasses.replace(found, observations=seen)


def _trial(
    subject: Subject,
    device: torch.device,
    make_arguments: MakeArguments,
    fakes: FakeRunner | None,
    on_copy: bool,
    prepare: Callable[[], None] | None,
) -> Findings:
    """Runs the function once, or twice if it changes its closure, and then undoes all of that.

    `prepare` may change the copy of the closure first.
    """
    history, observers = History(), list[Observer]()
    memory: list[tuple[int, weakref.ref]] = []  # Each argument's, to see whether it is kept.

    starts = [(g, g.get_state()) for g in subject.closure.of_type(torch.Generator)]

    def run_once() -> Findings:
        if observers:  # The second run must draw what the first did.
            for generator, state in starts:
                generator.set_state(state)
        observers.append(observer := Observer(subject, history, undo, fakes))
        tensors, observer.borrowed = make_arguments()
        mark_parameters(subject.inputs, tensors)
        memory.extend(enumerate(weakref.ref(t.untyped_storage()) for t in tensors))
        seed = torch.zeros(1, dtype=torch.int32)
        generators = randomness.CallGenerators(subject.inputs, Policy(), seed, False)
        with jax_api.computations_refused(), generators.for_trial(), DefaultDevice(device):
            result = observer.run(tensors, device)
        return _findings(subject, observer, tensors, result, has_data=fakes is None)

    with torch_api.pristine_thread(), streams.selected(device), contextlib.ExitStack() as undo:
        subject.begin(on_copy)
        try:
            if prepare is not None:
                prepare()
            found = run_once()
            seen = found.observations
            assert seen is not None
            if subject.advanced_iterator():  # A second run would only take more of its items.
                seen = dataclasses.replace(seen, carried_state=subject.advanced_iterator())
            elif seen.changed or subject.may_have_drawn():
                seen = _with_second_run(seen, run_once, history)
            subject.release()
            undo.close()  # It holds the tensors that it restores.
            kept = frozenset(index for index, storage in memory if storage() is not None)
        finally:
            left = subject.undo(lambda tensor: any(o.is_derived(tensor) for o in observers))
    seen = dataclasses.replace(seen, kept_inputs=kept, not_undone=left)
    return dataclasses.replace(found, observations=seen)


def _with_second_run(
    first: Observations, run_again: Callable[[], Findings], history: History
) -> Observations:
    """Adds what only a second call can show: whether the first one affects it."""
    try:
        second = run_again().observations
    except Exception:  # What the first run left has made it fail. A real call may fail so too.
        return dataclasses.replace(first, carried_state=history.first_change())
    assert second is not None
    fields = "carried_state", "state_is_reset", "stores_arguments", "host_generator", "shared_cache"
    return dataclasses.replace(first, **{name: getattr(second, name) for name in fields})


def _findings(
    subject: Subject, observer: Observer, arguments: list[Tensor], result: Any, has_data: bool
) -> Findings:
    function = subject.inputs.function
    leaves, structure = trees.flatten(result, (Tensor, np.ndarray), every_object=True)
    _require_tensors(function, leaves, structure, has_data)
    for path, value in trees.static_leaves(structure):
        if any(map(observer.is_derived, subject.new_tensors(value, code=True))):
            raise TypeError(
                f"{function.name}: {function.result_label(path)} is a {type(value).__name__} that "
                "holds tensors, and JAX cannot take it apart. Return tensors instead: for a "
                "distribution, call its sample or log_prob inside the function."
            )
    structure = trees.map_static(subject.original, structure)
    sizes = [(torch_api.storage_id(t), _direct_bytes(t, subject.inputs.x64)) for t in leaves]
    seen = observer.finish(result, sizes)
    unchanged = {id(t): i for i, t in enumerate(arguments) if i not in seen.written_inputs}
    echoes = {j: unchanged[id(t)] for j, t in enumerate(leaves) if id(t) in unchanged}
    results = [(tuple(t.shape), t.dtype) for t in leaves]
    updates = {
        j: i
        for i in seen.written_inputs
        for j, leaf in enumerate(leaves)
        if torch_api.is_same_view(leaf, arguments[i])
    }
    return Findings(structure, results, echoes, seen, observer.own_places, updates)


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
