"""Decides what a function's changes to its closure mean, for warnings, fusion and `vmap` alike.

After one run, a table that is built on first use looks just like a step counter. So a function that
changes anything is run twice on the same arguments, and each change gets one of three verdicts.

- *State* makes the second run differ from the first, in its results or in what it leaves behind.
- A *record* is no state, but somebody is waiting for it, like an activation that a hook puts in a
  dict. It would be lost if the function were fused, and spoilt if it were vectorised.
- Anything else is harmless: an attribute that each call writes before it reads, or a setting or a
  table that is filled in once.

The rest of the package reads the verdicts from `Observations`. States and records are *effects*.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.trees import SCALARS, Attribute
from .._compat import torch_api
from . import holders
from .closure import Change
from .origins import DATA, DERIVATIVE, PARAMETERS, Origins
from .sandbox import Sandbox


class Run(NamedTuple):
    """What one run did. `read`, `written` and `accumulated` have closed-over tensors."""

    results: Sequence[Tensor]
    changes: Sequence[Change]
    read: Sequence[Tensor]
    written: Sequence[Tensor]
    accumulated: Sequence[Tensor]  # These are updated from their own old values.
    values: list[Tensor] | None  # Copies of the results, if both runs get the same real arguments.


class Judge:
    """It serves the runs of one trial, or the first two real calls that are observed."""

    def __init__(self) -> None:
        self.origins = Origins()
        self.runs = 0
        self._state: str | None = None  # The label of some state.
        self._first_outcome: tuple[int, list[Tensor] | None] = 0, None
        self._first_filled: dict[str, int] = {}  # The id of each value that it put in a blank.
        self._first_left: dict[str, int] = {}  # A hash of each value that the first run left.
        self._stored_sources = 0  # Those of all the floating-point tensors that runs have left.
        # The label and sources of each tensor that an earlier run has left, by its storage.
        self._left_tensors: dict[int, tuple[str, int]] = {}
        # What this run had changed when Python first saw values from its data. None until then.
        self._before_reading: dict[str, int] | None = None

    def note_read(self, sandbox: Sandbox, tensor: Tensor) -> None:
        """Python code is about to see the values of `tensor`."""
        if self._before_reading is None and self.origins.sources_of(tensor) & DATA:
            self._before_reading = {c.label: self._hash(sandbox, c.new) for c in sandbox.changes()}

    def verdict(self, sandbox: Sandbox, run: Run) -> dict[str, Any]:
        """The fields of `Observations` that are about state, in the light of all runs so far."""
        self.runs += 1
        sources_of, label_of = self.origins.sources_of, sandbox.closure.label_of
        stored = [(change, sandbox.new_tensors(change.new)) for change in run.changes]
        lasting = [(c, tensors) for c, tensors in stored if not sandbox.is_reset(c.holder)]
        left = {label_of(tensor): self.origins.of(tensor) for tensor in run.written}
        for change in run.changes:
            left[change.label] = hash((left.get(change.label), self._hash(sandbox, change.new)))
        for tensor in (*run.written, *(t for _, tensors in stored for t in tensors)):
            self._stored_sources |= sources_of(tensor) if tensor.is_floating_point() else 0

        outcome = hash(tuple(map(self.origins.of, run.results))), run.values
        filled = {
            c.label: id(c.new) for c, _ in lasting if c.old is None or c.old is holders.ABSENT
        }
        stayed = [label for label in filled if self._first_filled.get(label) == filled[label]]
        if self.runs == 1:
            self._first_outcome, self._first_left, self._first_filled = outcome, left, filled
        moved = [label for label, value in left.items() if self._first_left.get(label) != value]
        # A cache may give the same values by other operators. With data, the values can show that.
        may_be_cache = not self._stored_sources & DATA
        differs = outcome[0] != self._first_outcome[0]
        differs &= not (may_be_cache and _equal(run.values, self._first_outcome[1]))
        suspects = [*moved, *(self._first_left if differs else ())]
        self._state = self._state or self._number_from_data(sandbox, run) or _first(suspects)
        state = self._state or (None if sandbox.is_trial else self._likely_state(sandbox, run))

        generator = _first([c.holder.label() for c in run.changes if c.holder.is_generator])
        if differs and state is None and sandbox.may_have_drawn():
            # Another thread may have moved the generator, but nothing else explains the difference.
            generator = "Python's or NumPy's generator"
        if any(change.holder.is_generator and change.label == state for change in run.changes):
            state = None  # The warning about the generator says it better.

        earlier = [self._left_tensors.get(torch_api.storage_id(tensor)) for tensor in run.read]
        reused = [entry for entry in earlier if entry is not None and entry[1]]
        for change, tensors in lasting:
            for tensor in tensors:
                self._left_tensors[torch_api.storage_id(tensor)] = change.label, sources_of(tensor)
        is_reset = any(c.label == state and sandbox.is_reset(c.holder) for c in run.changes)
        effects = [
            *([] if state is None or is_reset else [state]),
            *(label for label, _ in reused),  # A cache of one call's key or parameters.
            *map(label_of, run.written),
            *(c.label for c, tensors in lasting if self._is_record(c, tensors)),
            # Until a second call has shown otherwise, any change may be state.
            *(c.label for c, _ in lasting if self.runs == 1 and not sandbox.is_trial),
        ]
        self._before_reading = None
        return {
            "changed": tuple(left),
            "effect": _first(effects),
            "filled_once": _first(stayed),
            "carried_state": state,
            "state_is_reset": is_reset,
            "host_generator": generator,
            "stores_derivative": bool(self._stored_sources & DERIVATIVE),
            "shared_cache": _first([label for label, of in reused if _is_of_weights(of)]),
            "weight_caches": tuple(
                c.label for c, ts in stored if any(_is_of_weights(sources_of(t)) for t in ts)
            ),
        }

    def _is_record(self, change: Change, tensors: list[Tensor]) -> bool:
        """Whether a change is an effect even if it is no state."""
        holder = type(change.holder.value)
        if issubclass(holder, (*holders.SEQUENCES, Tensor, np.ndarray)):
            return True
        # A number that replaces another, such as the longest length so far, may serve other shapes.
        if _replaces_number(change) or change.new is holders.ABSENT:
            return True
        depends_on_call = any(map(self.origins.sources_of, tensors))
        return depends_on_call and type(change.key) is not Attribute

    def _number_from_data(self, sandbox: Sandbox, run: Run) -> str | None:
        """A number has no origin. So one that is stored after data was read may come from there."""
        for change in run.changes if self._before_reading is not None else ():
            assert self._before_reading is not None
            is_later = self._before_reading.get(change.label) != self._hash(sandbox, change.new)
            if is_later and _has_numbers(sandbox, change):
                return change.label
        return None

    def _likely_state(self, sandbox: Sandbox, run: Run) -> str | None:
        """What looks like state after one real call, since there may be no second one to compare.

        JAX may have merged all calls into one. And a module's copy is reset between real calls.
        """
        found = list(map(sandbox.closure.label_of, run.accumulated))
        read = set(map(torch_api.storage_id, run.read))
        for change in run.changes:
            if sandbox.is_reset(change.holder):
                sources = map(self.origins.sources_of, sandbox.new_tensors(change.new))
                is_state = _has_numbers(sandbox, change) or any(of & DATA for of in sources)
            else:
                is_read = issubclass(type(change.old), Tensor)
                is_read = is_read and torch_api.storage_id(change.old) in read
                is_array = type(change.holder.value) is np.ndarray
                is_state = self.runs == 1 and (is_read or is_array or _replaces_number(change))
            if is_state:
                found.append(change.label)
        return _first(found) or (sandbox.advanced_iterator() if self.runs == 1 else None)

    def _hash(self, sandbox: Sandbox, value: Any) -> int:
        """A hash of what `value` holds, which does not depend on the identity of new objects."""
        objects = sandbox.new_objects(value)
        new_ids = {id(item) for item, _ in objects}

        def token(item: Any) -> Any:
            if issubclass(type(item), Tensor):
                return self.origins.of(item)
            if type(item) in SCALARS or issubclass(type(item), np.generic):
                return repr(item)
            is_new = id(item) in new_ids or holders.is_definition(item)
            return type(item).__qualname__ if is_new else id(item)

        inside = (held.values for item, held in objects if not issubclass(type(item), Tensor))
        return hash((token(value), *(token(item) for values in inside for item in values)))


def _first(labels: Sequence[str]) -> str | None:
    return labels[0] if labels else None


def _is_of_weights(sources: int) -> bool:
    return sources & (PARAMETERS | DATA) == PARAMETERS


def _replaces_number(change: Change) -> bool:
    return type(change.old) in (int, float) and type(change.new) in (int, float)


def _equal(a: list[Tensor] | None, b: list[Tensor] | None) -> bool:
    if a is None or b is None or [(t.shape, t.dtype) for t in a] != [(t.shape, t.dtype) for t in b]:
        return False
    return all(torch.allclose(x, y, equal_nan=True) for x, y in zip(a, b, strict=True))


def _has_numbers(sandbox: Sandbox, change: Change) -> bool:
    inside = (item for _, held in sandbox.new_objects(change.new) for item in held.values)
    kinds, cls = set(map(type, (change.holder.value, change.new, *inside))), type(change.new)
    # The integers of a new object of any other class are its sizes and settings.
    is_integer = cls is int or (cls in (list, tuple, dict) and int in kinds)
    return is_integer or any(issubclass(kind, float | np.number | np.ndarray) for kind in kinds)
