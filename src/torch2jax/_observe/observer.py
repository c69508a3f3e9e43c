"""Watches one run of a function, operator by operator, to make its `Observations`."""

import collections
import contextlib
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._base.subclasses import wrapped_tensors
from .._compat import cuda_graphs, signals, stack_frames, torch_api
from .._compat.fake_tensors import FakeRunner
from .._devices.placement import needs_device
from .._devices.replicas import replicas_of
from .._devices.routing import Router
from .._modes import direct_outputs, higher_order, locks, randomness
from .._program.observations import Observations
from . import handovers, recurrences
from .arguments import ArgumentRecord
from .closure import ClosureScan
from .digest import sample
from .draws import Draws
from .history import History, label_of
from .isolation import Subject
from .state_changes import describe_changes, likely_state
from .tensor_writes import (
    SET_DATA,
    copies_exactly,
    is_alias,
    is_whole,
    put_back,
    restore_later,
    same_bytes,
)
from .watch import Place

_F = torch.nn.functional
_SHARE_MEMORY = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
_EXPOSE_MEMORY = {*_SHARE_MEMORY, Tensor.tolist, Tensor.data_ptr, Tensor.untyped_storage}
_USE_AUTOGRAD = {
    *(torch.autograd.grad, torch.autograd.backward, Tensor.backward, Tensor.requires_grad_),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
}
_ATTENTION = {_F.scaled_dot_product_attention, _F.multi_head_attention_forward}
_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
_ADD_HOOK = {Tensor.register_hook, Tensor.register_post_accumulate_grad_hook}
_LARGEST_COMPARED = 64 << 20  # Bytes, of a closed-over tensor that NumPy may write to.


class NeedsData(RuntimeError):
    """The function cannot run on fake tensors."""


class Observer:
    """With `fakes`, only what depends on the arguments is fake. The rest is computed for real, so
    that a table which the function builds and keeps where nothing can undo it is a valid one.

    With `undo` this is a trial run, and whatever restores a tensor or a generator is pushed there.
    Otherwise it is a real call, and its effects stand.
    """

    def __init__(
        self,
        subject: Subject,
        history: History,
        undo: contextlib.ExitStack | None = None,
        fakes: FakeRunner | None = None,
    ) -> None:
        self._subject, self._history, self._undo, self._fakes = subject, history, undo, fakes
        closure = subject.closure
        self._modules = closure.of_type(torch.nn.Module)
        replicas_of[subject.inputs.function].watch(self._modules)
        # The fields of the `Observations` that `finish` returns, as they stand so far.
        self._seen = types.SimpleNamespace(**vars(Observations(covers_every_path=bool(fakes))))
        self._paused = False
        self._needs_data = False
        self._operators = 0
        self._features: set[str] = set()
        # These are keyed by storage, so that views count with their base.
        self._made: set[int] = set()
        self._derived: set[int] = set()  # Whose real contents, if any, came from this run.
        self._written: set[int] = set()
        self._captured: dict[int, Tensor] = {}
        self._exposed: dict[int, tuple[Tensor, Tensor]] = {}
        self._accumulated: list[Tensor] = []  # Closed-over tensors that it updates from themselves.
        self._producers: dict[int, Any] = {}
        self._calls: collections.Counter[Any] = collections.Counter()
        self.borrowed: set[int] = set()  # Arguments that lie in the user's own memory.
        self.own_places: set[Place] = set()  # What the run changed, once it has finished.

    def run(self, tensors: list[Tensor], device: torch.device) -> Any:
        """Runs the function on `tensors`, and returns its result."""
        subject, inputs = self._subject, self._subject.inputs
        ids = self._argument_ids = [torch_api.storage_id(t) for t in tensors]
        versions = [torch_api.version(torch_api.unwrapped(t)) for t in tensors]
        self._made.update(ids)
        self._derived.update(ids)
        self._history.start(tensors, inputs)
        self._seen.device_type = device.type
        self._router = Router(device, replicas_of[inputs.function], self._quiet)
        self._draws = Draws(subject.closure.of_type(torch.Generator), self._undo)
        self._frame = stack_frames.current_frame_id()
        with (
            locks.uncompiled(),
            self._draws.watching(has_key=inputs.is_seeded),
            _Operators(self),
            _Functions(self),
            self._router,
        ):
            self._record: ArgumentRecord | None = ArgumentRecord(subject, tensors)
            result = subject.run(tensors, self._record.args, self._record.kwargs)
        if self._needs_data:  # The function caught the error and went another way.
            raise NeedsData
        self._note_exposed_writes()
        self._seen.written_inputs = subject.replaced_weights() | {
            i
            for i, tensor in enumerate(tensors)
            if ids[i] in self._written
            or ids[i] != torch_api.storage_id(tensor)
            or versions[i] != torch_api.version(torch_api.unwrapped(tensor))
        }
        if not self._undo:
            self._router.write_back(self._written_closed_over())
        return result

    def finish(self, result: Any, sizes: Sequence[tuple[int, int]] = ()) -> Observations:
        """Call once after `run`. `sizes` has the storage id and the byte count of each result."""
        subject, seen = self._subject, self._seen
        seen.written_closed_over = self._written_closed_over()
        seen.closed_over = tuple(map(self._router.original, self._captured.values()))
        seen.generators, seen.draws = self._draws.closed_over, self._draws.needs_key
        seen.uses_global_generator = self._draws.need_torchs_generators
        seen.compiled = "compile" in self._features

        changes = subject.changes(is_trial=self._undo is not None)
        returned = ClosureScan({"result": result}, code=False)
        results = returned.of_type(Tensor)
        values = None
        if self._undo and self._fakes is None and changes:
            values = [t.detach().to_dense().clone() for t in results]
        written = seen.written_closed_over
        for storage in self._written & self._captured.keys():
            original = self._router.original(self._captured[storage])
            self._history.write_home(storage, torch_api.storage_id(original))
        seen.shared_cache = self._history.shared_cache_among(seen.closed_over)
        self._history.end(subject, results, changes, written, values)
        if not self._undo and self._accumulated:  # That needs no second call to show it.
            label = label_of(subject, self._router.original(self._accumulated[0]))
            self._history.carried = self._history.carried or label
        read = set(map(torch_api.storage_id, seen.closed_over))
        if module := subject.inputs.function.module:
            for key, weight in module.originals.items():
                if seen.original_weight is None and torch_api.storage_id(weight) in read:
                    seen.original_weight = key, label_of(subject, weight)
            stale = (t for t in seen.closed_over if t.grad_fn is not None)
            seen.computed_earlier = next((label_of(subject, t) for t in stale), None)
        if not self._undo and self._history.carried is None:
            # A module's copy is reset between real calls, so no second call can show a difference.
            lent = (c for c in changes if subject.is_lent(c.node))
            stored = (c.label for c in lent if self._history.stores_data(subject, c))
            self._history.carried = next(stored, None)
        found, self.own_places = describe_changes(subject, self._history, changes, self.is_derived)
        if not self._undo and self._history.runs == 1 and found["carried_state"] is None:
            found["carried_state"] = likely_state(subject, changes, read)
        vars(seen).update(found)
        vars(seen).update(
            handovers.describe(subject, self._history, changes, seen.closed_over, written)
        )
        assert self._record is not None
        seen.lost_argument_change, seen.updated_arguments = self._record.review(
            returned, seen.written_inputs, changes
        )
        self._record = None  # It holds the arguments, and the caller checks whether anything does.

        seen.rebinds_state |= "functional_call" in self._features
        changes_modules = seen.rebinds_state or bool(seen.written_closed_over)
        locks.note_modules(subject.inputs.function, self._modules, changes_modules)
        large: dict[Any, int] = {}
        for index, (storage, size) in enumerate(sizes):
            if storage in self._producers and direct_outputs.pays_off(size, self._operators):
                large.setdefault(self._producers[storage], index)
        seen.large_results = tuple(large.items())
        return Observations(**vars(seen))

    def is_derived(self, tensor: Tensor) -> bool:
        """Whether the tensor's values, or its lack of any, come from this run."""
        return torch_api.is_fake(tensor) or torch_api.storage_id(tensor) in self._derived

    def _note_exposed_writes(self) -> None:
        for storage, (tensor, before) in self._exposed.items():
            if not same_bytes(tensor, before):
                self._written.add(storage)
                if storage not in self._made:
                    # Nothing shows how the values came about, so they may follow from any input.
                    self._history.note(sample(tensor), self._argument_ids, [storage])
        self._exposed.clear()

    def _written_closed_over(self) -> tuple[Tensor, ...]:
        written = (t for storage, t in self._captured.items() if storage in self._written)
        return tuple(map(self._router.original, written))

    @contextlib.contextmanager
    def _quiet(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def on_function(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        seen = self._seen
        seen.creates_tensors |= needs_device(func, args, kwargs)
        seen.has_attention |= func in _ATTENTION
        seen.differentiates |= func in _USE_AUTOGRAD or kwargs.get("requires_grad") is True
        if func == _REQUIRES_GRAD and not seen.reads_requires_grad:
            seen.reads_requires_grad = stack_frames.called_by_user()
        if func in _EXPOSE_MEMORY or func == SET_DATA:
            with self._quiet(), torch_api.without_function_modes():
                self._on_raw_access(func, args)

    def _on_raw_access(self, func: Any, args: tuple) -> None:
        """The function reaches a tensor's memory in a way that no operator will show."""
        seen, tensor, storage = self._seen, args[0], torch_api.storage_id(args[0])
        if func == SET_DATA and is_alias(*args):
            return
        derived = any(map(self.is_derived, torch_api.tensors_in(args)))
        if self._fakes is not None and derived:
            self._needs_data = True
            raise NeedsData
        if func != SET_DATA:
            seen.covers_every_path &= storage in self._made
            seen.leaves_torch |= derived and tensor.is_floating_point()
            seen.reads_sizes |= derived
            self._history.note_read(self._subject, storage)
            is_shared = func in _SHARE_MEMORY and storage not in self._made
            is_shared = is_shared and tensor.nbytes <= _LARGEST_COMPARED
            if is_shared:
                self._captured.setdefault(storage, tensor)
            if (is_shared or storage in self._argument_ids) and storage not in self._exposed:
                plain = torch_api.unwrapped(tensor).detach()
                self._exposed[storage] = (plain, plain.clone())
                if self._undo and (is_shared or storage in self.borrowed):
                    self._undo.callback(put_back, *self._exposed[storage])
        elif storage not in self._made:
            self._captured.setdefault(storage, tensor)
            self._written.add(storage)
            self._history.note("data", [torch_api.storage_id(args[1])], [storage])
            if self._undo:
                self._undo.callback(SET_DATA, tensor, tensor.data)

    def on_operator(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        traits = torch_api.traits_of(op)
        tensors, recipe = torch_api.split_operands(op, args, kwargs)
        if any(map(self._wraps_own_tensor, tensors)):
            return NotImplemented  # The subclass then runs, and its operators come back here.
        storages = [torch_api.storage_id(t) for t in tensors]
        if traits.introduces_tensor:
            self._note_made(storages[0])
            self._history.note(sample(tensors[0]), [], storages)
        for storage, tensor in zip(storages, tensors, strict=True):
            if storage not in self._made:
                self._captured.setdefault(storage, tensor)
        self._note_context(op, traits, args, kwargs)
        written = torch_api.tensors_written(op, args, kwargs) if traits.may_write else []
        if torch_api.changes_layout(op) and id(args[0]) in self._subject.closure.nodes:
            written = [args[0]]  # To do that to a temporary view of it would change nothing.
        targets = [torch_api.storage_id(t) for t in written]
        foreign = [t for t, s in zip(written, targets, strict=True) if s not in self._made]
        if foreign and not traits.overwrites and self._written.isdisjoint(targets):
            self._accumulated += foreign
        if self._undo:
            # A write from a tensor that requires a gradient gives its target that history.
            for base in map(torch_api.base_of, foreign):
                if not base.requires_grad:
                    self._undo.callback(base.detach_)

        # A view of a real tensor stays real, so that writes through it are traced to its base.
        is_symbolic = any(map(torch_api.is_fake, tensors)) or (
            not op.is_view and not self._derived.isdisjoint(storages)
        )
        if self._fakes is not None and (foreign or is_symbolic):
            # If this raises and the function catches that, its result must not be trusted.
            self._needs_data, before = True, self._needs_data
            result = self._fakes.run(op, args, kwargs, tensors, recipe)
            self._needs_data = before
            self._derived.update(targets)
        else:
            if self._undo:
                for tensor, storage in zip(written, targets, strict=True):
                    if storage not in self._made or storage in self.borrowed:
                        restore_later(self._undo, tensor)
            if traits.reads_value:
                is_number = (
                    op is not torch_api.aten.equal.default and tensors[0].dtype != torch.bool
                )
                if is_number:
                    self._history.note_read(self._subject, storages[0])
                if self._draws.needs_key or self._captured:
                    self._seen.covers_every_path = False
            result = op(*args, **kwargs)

        self._written.update(targets)
        for tensor in [result] if isinstance(result, Tensor) else torch_api.tensors_in(result):
            if (storage := torch_api.storage_id(tensor)) not in storages:
                self._note_made(storage)
                targets.append(storage)
        if targets:
            if copies_exactly(op, tensors):
                self._history.note_copy(storages[-1], targets[0])
            else:
                for tensor in filter(is_whole, written if traits.overwrites else ()):
                    storages.remove(torch_api.storage_id(tensor))  # Its old values are gone.
                self._history.note(recipe, storages, targets)
        if targets and (key := direct_outputs.call_key(op, args, kwargs)) is not None:
            self._calls[key] += 1
            if result.is_contiguous():
                self._producers[targets[-1]] = (key, self._calls[key])
        return result

    def on_own_operator(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """One of the bridge's, such as the making of a replica. It may reuse a storage's id."""
        result = op(*args, **kwargs)
        with torch_api.without_function_modes():
            sources = list(map(torch_api.storage_id, torch_api.tensors_in((args, kwargs))))
            fresh = set(map(torch_api.storage_id, torch_api.tensors_in(result))) - set(sources)
        for ids in (self._made, self._derived, self._written):
            ids -= fresh
        self._history.alias(sources, fresh)
        return result

    def _wraps_own_tensor(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a subclass around an argument, or around something made since."""
        if type(tensor) is Tensor or torch_api.is_fake(tensor):
            return False
        return any(torch_api.storage_id(part) in self._made for part in wrapped_tensors(tensor))

    def _note_made(self, storage: int) -> None:
        self._made.add(storage)
        # The id may have belonged to a storage that has since been freed.
        self._producers.pop(storage, None)
        if self._fakes is None:
            self._derived.add(storage)
        else:
            self._derived.discard(storage)

    def _note_context(self, op: Any, traits: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        seen, features = self._seen, stack_frames.enclosing_features(self._frame)
        self._features |= features
        self._operators += 1
        seen.uses_func_transforms |= torch_api.saved_tensor_hooks_refused()
        seen.reads_sizes |= traits.reads_value and torch_api.may_read_size(op, args)
        if "compile" in features and not seen.uses_cuda_graphs and torch.cuda.is_initialized():
            seen.uses_cuda_graphs = cuda_graphs.are_requested()
        seen.has_custom_operator |= op.namespace not in ("aten", "prim", "profiler")
        seen.has_wrong_vmap_gradient |= op is torch_api.aten.select_scatter.default
        seen.has_first_order_kernel |= higher_order.would_replace(op, args, kwargs)
        # A hand-made swap of a module's weights is over by the end, so look now and then.
        if self._operators.bit_count() == 1 and self._subject.modules_changed():
            self._features.add("functional_call")
        if traits.may_draw and torch_api.draws_random_numbers(op, args, kwargs):
            passed = torch_api.operator_arguments(op, args, kwargs).get("generator")
            self._draws.note(passed, in_checkpoint="checkpoint" in features)


class _Operators(randomness.TransparentMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def dispatch(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if op is torch_api.DEVICE_QUERY and torch_api.is_fake(args[0]):  # Most operators are these.
            return args[0].fake_device
        if self._observer._paused:
            return self._observer.on_own_operator(op, args, kwargs)
        with torch_api.without_function_modes():
            return self._observer.on_operator(op, args, kwargs)


class _Functions(TorchFunctionMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def __torch_function__(
        self, func: Any, classes: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not self._observer._paused:
            signals.deliver()
            self._observer.on_function(func, args, kwargs or {})
            if func in _ADD_HOOK and (undo := self._observer._undo):
                handle = func(*args, **(kwargs or {}))
                if not self._observer.is_derived(args[0]):
                    undo.callback(handle.remove)
                return handle
            if (steps := recurrences.steps_in(func, args)) > 1:
                before = self._observer._operators
                result = recurrences.run_one_step(func, args)
                self._observer._operators += (self._observer._operators - before) * steps
                return result
        return func(*args, **(kwargs or {}))
