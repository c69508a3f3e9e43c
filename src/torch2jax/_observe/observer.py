"""Watches one run of a function, through torch's modes, to make its `Observations`."""

import collections
import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _core
from .._compat import signals, stack_frames, torch_api
from .._compat.fake_tensors import FakeRunner
from .._devices.placement import needs_device
from .._devices.replicas import replicas_of
from .._devices.routing import Router
from .._modes import direct_outputs, higher_order, locks, randomness
from .._program.observations import Observations
from . import handovers, holders, recurrences
from .arguments import ArgumentRecord
from .draws import Draws
from .judge import Judge, Run
from .sandbox import Sandbox
from .tensor_writes import SET_DATA, is_alias
from .tracker import TensorTracker

_F = torch.nn.functional
_Tensor: Any = Tensor
_SHARE_MEMORY = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
_EXPOSE_MEMORY = {*_SHARE_MEMORY, Tensor.tolist, Tensor.data_ptr, Tensor.untyped_storage}
_SET_REQUIRES_GRAD = {Tensor.requires_grad_, _Tensor.requires_grad.__set__}
_USE_AUTOGRAD = {torch.autograd.grad, torch.autograd.backward, Tensor.backward, *_SET_REQUIRES_GRAD}
_REQUIRES_GRAD = _Tensor.requires_grad.__get__
_ATTENTION = {_F.scaled_dot_product_attention, _F.multi_head_attention_forward}
_ADD_HOOK = {Tensor.register_hook, Tensor.register_post_accumulate_grad_hook}
_LARGE = 1 << 16  # Elements. To write a smaller result straight to XLA's buffer never pays off.


class NeedsData(RuntimeError):
    """The function cannot run on fake tensors."""


class Observer(TorchFunctionMode):
    """With `undo` the run is a trial, and whatever restores a tensor or a generator is pushed
    there. Otherwise it is a real call, and its effects stand."""

    def __init__(
        self,
        sandbox: Sandbox,
        judge: Judge,
        undo: contextlib.ExitStack | None = None,
        fakes: FakeRunner | None = None,
    ) -> None:
        super().__init__()
        self._sandbox, self._judge, self._undo = sandbox, judge, undo
        self._has_data = fakes is None
        self.tensors = TensorTracker(judge.origins, undo, fakes, sandbox.closure.holders)
        if not undo:
            sandbox.is_own_tensor = self.tensors.is_derived
        # The fields of the `Observations` that `finish` returns, as they stand so far.
        self._seen = types.SimpleNamespace(**vars(Observations(covers_every_path=bool(fakes))))
        self._paused = False  # True while torch2jax runs operators of its own.
        self._operator_count = 0
        self._features: set[str] = set()  # See `stack_frames.enclosing_features`.
        self._producers: dict[int, Any] = {}  # The operator call that made each storage.
        self._calls: collections.Counter[Any] = collections.Counter()

    def run(self, arguments: list[Tensor], device: torch.device) -> Any:
        """Runs the function on `arguments`, and returns its result."""
        sandbox, inputs, tracker = self._sandbox, self._sandbox.inputs, self.tensors
        tracker.start(arguments)
        self._judge.origins.start(tracker.arguments, inputs)
        self._seen.device_type = device.type
        replicas_of[inputs.function].watch(sandbox.closure.of_type(torch.nn.Module))
        self._router = Router(device, replicas_of[inputs.function], self._pause)
        self._draws = Draws(sandbox, self._undo)
        self._frame = stack_frames.current_frame_id()
        self._modules_unchanged = _watch_modules(sandbox)
        with (
            locks.uncompiled(),
            self._draws.watching(),
            _Operators(self),
            self,
            self._router,
        ):
            self._record = ArgumentRecord(sandbox, arguments)
            result = sandbox.run(arguments, self._record.args, self._record.kwargs)
        if tracker.needs_data:  # The function caught the error and went another way.
            raise NeedsData
        tracker.find_exposed_writes()
        self._seen.written_inputs = sandbox.replaced_weights() | tracker.written_among(arguments)
        written = []
        for storage, tensor in tracker.closed_over.items():
            if storage in tracker.written:  # A write to a replica counts as one to its original.
                written.append(self._router.original(tensor))
                self._judge.origins.note_copy(storage, torch_api.storage_id(written[-1]))
        self._seen.written_closed_over = tuple(written)
        if not self._undo:
            self._router.write_back(tuple(written))
        return result

    def finish(self, result: Any, sizes: Sequence[tuple[int, int]] = ()) -> Observations:
        """Call once after `run`. `sizes` has the storage id and the byte count of each result."""
        sandbox, seen, function = self._sandbox, self._seen, self._sandbox.inputs.function
        seen.closed_over = tuple(map(self._router.original, self.tensors.closed_over.values()))
        seen.generators, seen.draws = self._draws.closed_over, self._draws.needs_key
        seen.uses_global_generator = self._draws.need_torchs_generators
        seen.compiled = "compile" in self._features
        # A trial's arguments require no gradient, unlike those of a call that is differentiated.
        seen.covers_every_path &= not seen.reads_requires_grad
        self._note_state(result)
        if function.module:
            read = set(map(torch_api.storage_id, seen.closed_over))
            for key, weight in function.module.originals.items():
                if seen.original_weight is None and torch_api.storage_id(weight) in read:
                    seen.original_weight = key, sandbox.closure.label_of(weight)
            stale = (t for t in seen.closed_over if t.grad_fn is not None)
            seen.computed_earlier = next(map(sandbox.closure.label_of, stale), None)
        changes_modules = seen.rebinds_state or bool(seen.written_closed_over)
        locks.note_modules(function, sandbox.closure.of_type(torch.nn.Module), changes_modules)
        large: dict[Any, int] = {}
        for index, (storage, size) in enumerate(sizes):
            if self._producers.get(storage) and direct_outputs.pays_off(size, self._operator_count):
                large.setdefault(self._producers[storage], index)
        seen.large_results = tuple(large.items())
        return Observations(**vars(seen))

    def _note_state(self, result: Any) -> None:
        sandbox, seen = self._sandbox, self._seen
        stored, returned = self._judge.stored(sandbox), holders.walk(result)
        results, values = holders.tensors_among(returned), None
        if self._undo and self._has_data and stored:
            values = [tensor.detach().to_dense().clone() for tensor in results]
        accumulated = list(map(self._router.original, self.tensors.accumulated))
        run = Run(results, stored, seen.closed_over, seen.written_closed_over, accumulated, values)
        vars(seen).update(self._judge.verdict(sandbox, run))
        vars(seen).update(handovers.describe(sandbox, self._judge.origins, run))
        seen.lost_argument_change, seen.updated_arguments = self._record.review(
            returned, seen.written_inputs, [s.change for s in stored]
        )
        del self._record  # The caller checks that nothing holds the arguments, as the record does.

        lasting = [s for s in stored if not (s.is_reset or s.change.holder.is_generator)]
        with_tensors = [s for s in lasting if any(self.tensors.is_derived(t) for t, _ in s.tensors)]
        seen.own_places = frozenset(s.change.place for s in lasting)
        seen.stores_tensors = bool(with_tensors)
        # A new entry disturbs no concurrent call. A replaced entry, or a changed module, may.
        seen.rebinds_state = (
            any(s.change.old is not holders.ABSENT for s in with_tensors)
            or any(s.change.holder.is_in_module() for s in lasting)
            or "functional_call" in self._features
        )

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Runs one of torch's Python-level functions."""
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        signals.deliver()
        seen = self._seen
        seen.creates_tensors |= needs_device(func, args, kwargs)
        seen.has_attention |= func in _ATTENTION
        seen.differentiates |= func in _USE_AUTOGRAD or kwargs.get("requires_grad") is True
        if func == _REQUIRES_GRAD and not seen.reads_requires_grad:
            seen.reads_requires_grad = stack_frames.called_by_user()
        if func in _EXPOSE_MEMORY or func == SET_DATA:
            with self._pause(), torch_api.without_function_modes():
                self._on_raw_access(func, args)
        if func in recurrences.LAYERS:
            before = self._operator_count
            result, skipped = recurrences.run(func, args, kwargs)
            self._operator_count += (self._operator_count - before) * skipped
            return result
        result = func(*args, **kwargs)
        if func in _ADD_HOOK and self._undo and not self.tensors.is_derived(args[0]):
            self._undo.callback(result.remove)
        return result

    def _on_raw_access(self, func: Any, args: tuple) -> None:
        """The function reaches a tensor's memory in a way that no operator will show."""
        seen, tracker, tensor = self._seen, self.tensors, args[0]
        if func == SET_DATA and is_alias(*args):
            return
        derived = any(map(tracker.is_derived, torch_api.tensors_in(args)))
        if derived and not self._has_data:
            tracker.needs_data = True
            raise NeedsData
        if func == SET_DATA:
            tracker.note_data_assigned(*args)
            return
        seen.covers_every_path &= torch_api.storage_id(tensor) in tracker.made
        seen.leaves_torch |= derived and tensor.is_floating_point()
        seen.reads_sizes |= derived
        self._judge.note_read(self._sandbox, tensor)
        tracker.note_exposed(tensor, shares_memory=func in _SHARE_MEMORY)

    def on_operator(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Runs one of the dispatcher's operators."""
        seen, traits = self._seen, torch_api.traits_of(op)
        tensors, recipe = torch_api.split_operands(op, args, kwargs)
        if any(map(self.tensors.wraps_own_tensor, tensors)):
            return NotImplemented  # The subclass then runs, and its operators come back here.
        features = stack_frames.enclosing_features(self._frame)
        self._features |= features
        self._operator_count += 1
        seen.uses_func_transforms |= torch_api.saved_tensor_hooks_refused()
        seen.reads_sizes |= traits.reads_value and torch_api.may_read_size(op, args)
        if "compile" in features and not seen.uses_cuda_graphs and torch.cuda.is_initialized():
            seen.uses_cuda_graphs = stack_frames.cuda_graphs_are_requested()
        seen.has_custom_operator |= op.namespace not in ("aten", "prim", "profiler")
        seen.has_wrong_vmap_gradient |= op is torch_api.aten.select_scatter.default
        seen.has_first_order_kernel |= higher_order.would_replace(op, args, kwargs)
        # A hand-made swap of a module's weights is over by the end, so look now and then.
        if self._operator_count.bit_count() == 1 and not self._modules_unchanged():
            self._features.add("functional_call")
        if draws := traits.may_draw and torch_api.draws_random_numbers(op, args, kwargs):
            passed = torch_api.operator_arguments(op, args, kwargs).get("generator")
            self._draws.note(passed, in_checkpoint="checkpoint" in features)

        result, made = self.tensors.run(op, args, kwargs, tensors, recipe, draws)
        if traits.reads_value and not any(map(torch_api.is_fake, tensors)):
            if op is not torch_api.aten.equal.default and tensors[0].dtype != torch.bool:
                self._judge.note_read(self._sandbox, tensors[0])
            # The values may differ in later calls, and so may a branch on them.
            seen.covers_every_path &= not (self._draws.needs_key or self.tensors.closed_over)
        self._producers |= dict.fromkeys(made)  # An id may be that of a freed storage.
        is_large = made and isinstance(result, Tensor) and result.numel() >= _LARGE
        if is_large and (key := direct_outputs.call_key(op, args, kwargs)) is not None:
            self._calls[key] += 1
            if result.is_contiguous():
                self._producers[made[-1]] = key, self._calls[key]
        return result


class _Operators(randomness.TransparentMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def dispatch(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self._observer._paused:
            return self._observer.tensors.run_own(op, args, kwargs)
        with torch_api.without_function_modes():
            return self._observer.on_operator(op, args, kwargs)


def _watch_modules(sandbox: Sandbox) -> Callable[[], bool]:
    """Tells whether the closure's modules still have their present attributes and weights."""
    modules = (h for h in sandbox.closure.holders_of(torch.nn.Module) if not sandbox.is_reset(h))
    tables = [vars(sandbox.copy_of(holder.value)) for holder in modules if holder.named]
    tables += [t for table in tables for t in list(table.values()) if issubclass(type(t), dict)]
    readings = _core.read_watched(probes := tuple(tables))
    return lambda: _core.watched_unchanged(probes, readings)
