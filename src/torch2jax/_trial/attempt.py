"""One attempt at a trial: it runs the function on one set of tensors, and undoes the run."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import jax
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
from .._observe import holders
from .._observe.changes import Holder
from .._observe.judge import Judge
from .._observe.observer import Observer
from .._observe.sandbox import Sandbox
from .._observe.tensor_writes import is_whole
from .._program.function import Function
from .._program.observations import Observations
from .._program.operand import ROWS, Role
from .._program.policy import Policy
from . import guard
from .results import Returned
from .values import Values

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
Findings = tuple[Returned, Observations]
Entries = dict[tuple[Holder, Any], Any]  # A value for each object and key.


@dataclasses.dataclass
class Attempt:
    sandbox: Sandbox
    device: torch.device
    values: Values | None = None  # None for fake tensors.
    allowance: int = 0  # The bytes that a run on made-up values may hold.
    on_copy: bool = True
    preset: Entries = dataclasses.field(default_factory=dict)  # Put in the closure's copy first.
    sizes_left: Entries = dataclasses.field(default_factory=dict)  # By the last run, in a module.

    def run(self) -> Findings:
        """On GPUs it first tries one shard's rows, since the whole batch may not fit on one."""
        inputs = self.sandbox.inputs
        total = inputs.local_rows([operand.type for operand in inputs.operands]).get(ROWS, 0)
        # Under `jit` nobody knows yet how the batch will be split, so this takes it to be over all
        # GPUs. BatchNorm needs two rows.
        rows = max(2, total // jax.device_count("gpu")) if self.device.type == "cuda" else total
        if self.values is not None and rows < total:
            try:
                returned, seen = self._on_rows(rows)
                return _widened(inputs.function, returned, rows, total), seen
            except (torch.OutOfMemoryError, guard.TooLarge):
                raise
            except Exception:  # It may only take the whole batch. A real fault fails again below.
                pass
        return self._on_rows(None)

    def _on_rows(self, rows: int | None) -> Findings:
        """Runs the function once, or twice if it changes its closure, and undoes all of that."""
        sandbox, inputs, device = self.sandbox, self.sandbox.inputs, self.device
        fakes, observers = FakeRunner() if self.values is None else None, list[Observer]()
        starts = [(g, g.get_state()) for g in sandbox.closure.of_type(torch.Generator)]

        def run_once(judge: Judge, undo: contextlib.ExitStack, memory: list[Any]) -> Findings:
            if judge.runs:  # The second run must draw what the first did.
                for generator, state in starts:
                    generator.set_state(state)
            observers.append(observer := Observer(sandbox, judge, undo, fakes))
            tensors, observer.tensors.borrowed = self._arguments(fakes, rows)
            mark_parameters(inputs, tensors)
            memory.extend(enumerate(weakref.ref(t.untyped_storage()) for t in tensors))
            seed = torch.zeros(1, dtype=torch.int32)
            generators = randomness.CallGenerators(inputs, Policy(), seed, False)
            with generators.for_trial(), DefaultDevice(device), self._guard():
                result = observer.run(tensors, device)
            return _findings(sandbox, observer, tensors, result, has_data=fakes is None)

        def run() -> Findings:
            memory: list[Any] = []  # Each argument's index and storage, to see whether it is kept.
            with contextlib.ExitStack() as undo:  # It holds the tensors that it restores.
                for (owner, key), value in self.preset.items():
                    if not sandbox.is_shared(owner):
                        holders.write(sandbox.copy_of(owner.value), [(sandbox.copy_of(key), value)])
                run_again = functools.partial(run_once, Judge(), undo, memory)
                returned, seen = run_again()
                if not inputs.function.options.assume_pure:
                    seen = seen if self.preset else _with_second_run(sandbox, seen, run_again)
                    may_store = seen.changed and inputs.function.module
                    self.sizes_left = _sizes_left(sandbox) if may_store else {}
                sandbox.reset_module()
            kept = frozenset(index for index, storage in memory if storage() is not None)
            return returned, dataclasses.replace(seen, kept_inputs=kept)

        def is_derived(tensor: Tensor) -> bool:
            return any(observer.tensors.is_derived(tensor) for observer in observers)

        with clean_thread(), streams.selected(device):
            had_doubt = sandbox.state_before_seed is not None
            returned, seen = sandbox.trial(run, is_derived, self.on_copy)
            if sandbox.state_before_seed is not None and not had_doubt:  # See `draws.py`.
                returned, seen = sandbox.trial(run, is_derived, self.on_copy)
        return returned, dataclasses.replace(seen, not_undone=sandbox.not_undone)

    def _arguments(self, fakes: Any, rows: int | None) -> tuple[list[Tensor], set[int]]:
        """Also the storages among them that are the user's own memory."""
        if self.values is not None:
            return self.values.tensors(self.device, rows)
        inputs = self.sandbox.inputs
        tensors = [fakes.empty(o.type.shape, o.torch_dtype, self.device) for o in inputs.arguments]
        for i in inputs.parameters:  # It is quicker here than in `mark_parameters`.
            tensors[i].requires_grad_()
        return tensors, set()

    def _guard(self) -> contextlib.AbstractContextManager:
        if self.values and self.values.makes_up(Role.ARGUMENT, Role.PARAMETER, Role.STATE):
            return guard.guarded(self.allowance)
        return contextlib.nullcontext()


def _with_second_run(
    sandbox: Sandbox, first: Observations, run_again: Callable[[], Findings]
) -> Observations:
    """Adds what only a second run can show: whether the first run affects it."""
    if iterator := sandbox.advanced_iterator():  # A second run would only take more of its items.
        return dataclasses.replace(first, carried_state=iterator, effect=iterator)
    if not (first.changed or sandbox.unexplained):
        return first
    try:
        second = run_again()[1]
    except Exception:  # What the first run left has made it fail. A real call may fail so too.
        state = next(iter(first.changed), None)
        return dataclasses.replace(first, carried_state=state, effect=state)
    return dataclasses.replace(first, **{name: getattr(second, name) for name in _VERDICTS})


def _sizes_left(sandbox: Sandbox) -> Entries:
    """The numbers and shapes that a module has stored. Beside a tensor they describe a cache."""
    changes = [change for change in sandbox.changes() if sandbox.is_reset(change.holder)]
    if any(sandbox.new_tensors(change.new) for change in changes):
        return {}
    return {(c.holder, c.key): c.new for c in changes if _is_size(c.new)}


def _is_size(value: Any) -> bool:
    return all(map(_is_size, value)) if isinstance(value, tuple) else type(value) in (int, float)


def _findings(
    sandbox: Sandbox, observer: Observer, arguments: list[Tensor], result: Any, has_data: bool
) -> Findings:
    function = sandbox.inputs.function
    leaves, structure = trees.flatten(result, (Tensor, np.ndarray), every_object=True)

    def refuse(path: trees.Path, problem: str) -> NoReturn:
        raise TypeError(f"{function.name}: {function.result_label(path)} is {problem}.")

    for leaf, path in zip(leaves, trees.paths(structure), strict=True):
        if not isinstance(leaf, Tensor):
            refuse(path, "a NumPy array. Return a tensor, for example with torch.from_numpy(...)")
    # JAX would take the number for a constant, and might never run the call to find out.
    for path in trees.number_paths(structure) if has_data else ():
        refuse(path, "a Python number, which may depend on the data. Return it as a tensor")
    for path, value in trees.static_leaves(structure):
        if any(map(observer.tensors.is_derived, sandbox.new_tensors(value))):
            refuse(
                path,
                f"a {type(value).__name__} that holds tensors, and JAX cannot take it apart. "
                "Return tensors instead: for a distribution, call its sample or log_prob inside "
                "the function",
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
    return Returned(structure, results, passed_through, updates), seen


def _widened(function: Function, returned: Returned, rows: int, total: int) -> Returned:
    """What a run on some `rows` has returned, for the `total` of the batch."""
    results = []
    for path, (shape, dtype) in zip(trees.paths(returned.structure), returned.results, strict=True):
        has_rows = shape and function.state_key(path) is None
        if has_rows and shape[0] != rows:
            raise ValueError("A result lacks the rows.")
        results.append(((total, *shape[1:]) if has_rows else shape, dtype))
    return returned._replace(results=results)


def _direct_bytes(tensor: Tensor, x64: bool) -> int:
    """The size of a result that is all of its storage, as XLA would hold it; otherwise 0."""
    return tensor.nbytes if is_whole(tensor) and held_as(tensor.dtype, x64) == tensor.dtype else 0
