"""The trial run, which finds a function's result types and its `Observations` at trace time."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._base import trees
from .._compat import fake_tensors
from .._compat.fake_tensors import FakeRunner
from .._execute import failures
from .._observe.sandbox import Sandbox
from .._program.signature import Inputs
from ..errors import ContractError
from . import guard, shard_rows, values
from .attempt import Findings, attempt
from .examples import Example
from .old_caches import old_cache

# A run on made-up values may hold this many bytes, or this many times the size of its arguments.
_SMALLEST_ALLOWANCE = 256 << 20
_HEADROOM = 4
_LARGEST_GROWTH = 16  # Of that allowance, for a function that needs more whatever the values are.


def run_trial(
    sandbox: Sandbox,
    device: torch.device,
    known_values: Callable[[], list[values.Known]],
    examples: Mapping[Any, Example] = types.MappingProxyType({}),
) -> Findings:
    """Tries fake tensors, then each set of `known_values`, then made-up values."""
    inputs = sandbox.inputs
    without_data = functools.partial(_without_data, sandbox, device, FakeRunner())
    with contextlib.suppress(Exception):  # A real fault fails again below, with real tensors.
        return _with_old_cache(sandbox, without_data(), without_data)

    nothing: values.Known = [None] * len(inputs.arguments)
    attempts = [(known, values.MID_RANGE, True) for known in known_values()]
    attempts += [(nothing, style, True) for style in values.STYLES]
    # Code that looks its objects up by identity, in a table that the scan cannot see, does not find
    # their copies.
    attempts.append((attempts[0][0], values.MID_RANGE, False))
    errors = []
    for known, style, on_copy in attempts:
        with_data = _WithData(sandbox, device, known, on_copy)
        try:
            found = with_data.run_with_room(style)
        except torch.OutOfMemoryError as error:  # Other values would take just as much.
            raise failures.explained(error) from None
        except Exception as error:
            errors.append(error)
            continue
        assert found.observations is not None
        if found.observations.reads_sizes and not values.is_complete(inputs, known):
            other = found
            with contextlib.suppress(Exception):  # It need not accept these values.
                other = with_data.run(values.VARIED)
            _require_same_shapes(inputs, examples, found, other)
        return _with_old_cache(sandbox, found, functools.partial(with_data.run, style))
    raise _with_advice(errors[0], inputs, examples, attempts[0][0])


def _without_data(
    sandbox: Sandbox,
    device: torch.device,
    fakes: FakeRunner,
    prepare: Callable[[], None] | None = None,
) -> Findings:
    inputs = sandbox.inputs

    def make() -> tuple[list[Tensor], set[int]]:
        tensors = [fakes.empty(o.type.shape, o.torch_dtype, device) for o in inputs.arguments]
        for i in inputs.parameters:  # It is quicker here than in `mark_parameters`.
            tensors[i].requires_grad_()
        return tensors, set()

    with fake_tensors.errors_unlogged():
        return attempt(sandbox, device, make, fakes, True, prepare)


class _WithData:
    """Runs on the `known` values, and on made-up ones for the other arguments."""

    def __init__(
        self, sandbox: Sandbox, device: torch.device, known: values.Known, on_copy: bool
    ) -> None:
        self._sandbox, self._device, self._known, self._on_copy = sandbox, device, known, on_copy
        given = sum(operand.type.nbytes for operand in sandbox.inputs.arguments)
        self._allowance = max(_SMALLEST_ALLOWANCE, _HEADROOM * given)

    def run_with_room(self, style: int) -> Findings:
        """A size that is the same for very different values is one that real data needs too."""
        ceiling = _LARGEST_GROWTH * self._allowance
        while True:
            try:
                return self.run(style)
            except guard.TooLarge as refusal:
                refusal.__traceback__ = None  # Its frames hold the tensors of the run.
                if refusal.needed > ceiling or refusal.needed != self._refused_size(values.VARIED):
                    raise
                self._allowance = min(_HEADROOM * refusal.needed, ceiling)

    def _refused_size(self, style: int) -> int | None:
        with contextlib.suppress(Exception):  # It need not accept these values.
            try:
                self.run(style)
            except guard.TooLarge as refusal:
                return refusal.needed
        return None

    def run(self, style: int, prepare: Callable[[], None] | None = None) -> Findings:
        sandbox, inputs, device = self._sandbox, self._sandbox.inputs, self._device
        protect: Callable[[], Any] = contextlib.nullcontext
        if values.any_made_up(inputs, self._known):
            protect = functools.partial(guard.guarded, self._allowance)

        def on_rows(rows: int | None) -> Findings:
            make = functools.partial(values.arguments, inputs, self._known, style, device, rows)
            return attempt(sandbox, device, make, None, self._on_copy, prepare, protect)

        if (rows := shard_rows.choose(inputs, device)) is not None:
            try:
                found = on_rows(rows)
                if results := shard_rows.widened(inputs, found.structure, found.results, rows):
                    return dataclasses.replace(found, results=results)
            except (torch.OutOfMemoryError, guard.TooLarge):
                raise
            except Exception:  # It may only take the whole batch. A real fault fails again below.
                pass
        return on_rows(None)


def _with_old_cache(sandbox: Sandbox, found: Findings, rerun: Callable[..., Findings]) -> Findings:
    seen = found.observations
    assert seen is not None
    label = seen.computed_earlier or old_cache(sandbox, seen, rerun)
    seen = dataclasses.replace(seen, computed_earlier=label)
    return dataclasses.replace(found, observations=seen)


def _with_advice(
    error: Exception, inputs: Inputs, examples: Mapping[Any, Example], known: values.Known
) -> Exception:
    """`error` is from the first run with data, which had the `known` values."""
    function = inputs.function
    for path, part in trees.walk(inputs.structure):
        cls = part.node.cls if isinstance(part, trees.Branch) else object
        if cls.__module__.startswith("jax.experimental.sparse"):
            error.add_note(
                f"{function.argument_label(path)} is a {cls.__name__}, which torch does not know. "
                "Pass its todense(), or pass its parts and build a sparse tensor inside."
            )
    if not isinstance(error, TypeError) and not values.is_complete(inputs, known):
        error.add_note(
            f"torch2jax ran {function.name} on made-up values, to find the shapes of its results. "
            "If it only fails on such values, pass example arguments that it accepts, or pass "
            f"output_shapes= so that it need not run.{_unused_example(inputs, examples)}"
        )
    return failures.explained(error)


def _require_same_shapes(
    inputs: Inputs, examples: Mapping[Any, Example], one: Findings, other: Findings
) -> None:
    function, paths = inputs.function, trees.paths(one.structure)
    for path, (a, _), (b, _) in zip(paths, one.results, other.results, strict=False):
        if a != b:
            unused = _unused_example(inputs, examples)
            how = "output_shapes=." if unused else "example tensors or output_shapes=."
            raise ContractError(
                f"{function.name}: the shape of {function.result_label(path)} depends on the data. "
                f"It is {a} on some made-up values and {b} on others, but under jit or vmap JAX "
                "needs one shape. Pad the result to a fixed capacity, and return the true count "
                "beside it, so that an overflow can be seen. If an integer argument sets the size, "
                "list that in jit's static_argnums. If your own data always gives one shape, pass "
                f"{how}{unused}"
            )


def _unused_example(inputs: Inputs, examples: Mapping[Any, Example]) -> str:
    """A sentence on the first example whose values did not fit this call, if there is one."""
    for path, operand in zip(trees.paths(inputs.structure), inputs.arguments, strict=True):
        example = examples.get(path)
        if example and example.value is not None and example.shape != operand.type.shape:
            return (
                f" The example for {operand.label} went unused, because it has shape "
                f"{example.shape} and this call has {operand.type.shape}. For arguments of any "
                "size, output_shapes can be a function of their shapes."
            )
    return ""
