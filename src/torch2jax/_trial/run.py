"""The trial run, which finds a function's result types and its `Observations` at trace time."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .._base import trees
from .._compat import fake_tensors
from .._compat.fake_tensors import FakeRunner
from .._execute import failures
from .._observe.isolation import Subject
from .._program.function import Function
from ..errors import ContractError
from . import shard_rows, values
from .attempt import Findings, attempt
from .old_caches import old_cache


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
            return attempt(subject, device, make, fakes, True, prepare)

    def with_data(
        known: values.Known, style: int, on_copy: bool, prepare: Callable[[], None] | None = None
    ) -> Findings:
        make = functools.partial(values.arguments, inputs, known, style, device)
        if (rows := shard_rows.choose(inputs, device)) is not None:
            try:
                make_rows = functools.partial(make, rows)
                found = attempt(subject, device, make_rows, None, on_copy, prepare)
                if results := shard_rows.widened(inputs, found.structure, found.results, rows):
                    return dataclasses.replace(found, results=results)
            except torch.OutOfMemoryError:
                raise
            except Exception:  # It may only take the whole batch. A real fault fails again below.
                pass
        return attempt(subject, device, make, None, on_copy, prepare)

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
