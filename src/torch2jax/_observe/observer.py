"""Watches one run of a function, operator by operator, to learn its `Observations`."""

import collections
import contextlib
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._compat import stack_frames, torch_api
from .._devices.placement import needs_device
from .._devices.replicas import replicas_of
from .._devices.routing import Router
from .._modes import direct_outputs, gpu_generators, higher_order, locks, randomness
from .._program.observations import Observations
from .._program.signature import Inputs
from .closure import ClosureScan
from .snapshot import Snapshot

_F = torch.nn.functional
_EXPOSE_MEMORY = {
    *(Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__dlpack__),
    *(Tensor.data_ptr, Tensor.untyped_storage),
}
_USE_AUTOGRAD = {
    *(torch.autograd.grad, torch.autograd.backward, Tensor.backward, Tensor.requires_grad_),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
}
_ATTENTION = {_F.scaled_dot_product_attention, _F.multi_head_attention_forward}
_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class NeedsData(RuntimeError):
    """The function cannot run on fake tensors."""


class Observer:
    """With a `faker`, only what depends on the arguments is fake. The rest is computed for real,
    so that a table which the function builds and caches on first use is a valid one.

    A `trial` is undone afterwards; otherwise this is a real call and its effects stand.
    """

    def __init__(
        self,
        inputs: Inputs,
        closure: ClosureScan,
        trial: bool,
        faker: torch_api.Faker | None = None,
    ) -> None:
        self._inputs, self._trial, self._faker = inputs, trial, faker
        self._snapshot = Snapshot(closure)
        replicas_of[inputs.function].watch(self._snapshot.modules)
        self._generators = closure.of_type(torch.Generator)
        self._global_state = torch.default_generator.get_state()
        # The fields of the `Observations` that `finish` returns, as they stand so far.
        self._seen = types.SimpleNamespace(
            **vars(Observations(covers_every_path=faker is not None))
        )
        self._undo = contextlib.ExitStack()
        if trial and "manual_seed" in closure.names and randomness.just_seeded(self._global_state):
            # Or seeding it with the same number would go unnoticed.
            self._undo.callback(torch.default_generator.set_state, self._global_state)
            self._global_state = randomness.advanced(self._global_state)
            torch.default_generator.set_state(self._global_state)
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
        self._producers: dict[int, Any] = {}
        self._calls: collections.Counter[Any] = collections.Counter()

    def run(self, arguments: list[Tensor], device: torch.device) -> Any:
        ids = [torch_api.storage_id(t) for t in arguments]
        versions = [torch_api.version(torch_api.unwrapped(t)) for t in arguments]
        self._made.update(ids)
        self._derived.update(ids)
        self._argument_ids = ids
        router = self._router = Router(device, replicas_of[self._inputs.function], self._quiet)
        for generator in self._generators if self._trial else ():
            self._undo.callback(generator.set_state, generator.get_state())
        self._gpu_generators = gpu_generators.SavedGenerators()
        if self._trial:
            self._undo.callback(self._gpu_generators.restore, keep_draws=True)
            self._gpu_generators.make_reseeding_visible()
        with locks.uncompiled(), _Operators(self), _Functions(self), router:
            result = self._inputs.call(*arguments)
        if self._needs_data:  # The function caught the error and went another way.
            raise NeedsData
        self._note_reseeding()
        self._written.update(i for i, pair in self._exposed.items() if not _same_bytes(*pair))
        self._exposed.clear()
        self._seen.written_inputs = frozenset(
            i
            for i, tensor in enumerate(arguments)
            if ids[i] in self._written
            or ids[i] != torch_api.storage_id(tensor)
            or versions[i] != torch_api.version(torch_api.unwrapped(tensor))
        )
        if not self._trial:
            router.write_back(self._mutated())
        return result

    def finish(
        self, results: Sequence[tuple[int, int]] = (), kept: frozenset[int] = frozenset()
    ) -> Observations:
        """Call once after `run`, even if it raised.

        `results` has each result's storage id and byte count. `kept` has the indices of the
        arguments that outlived the run.
        """
        seen = self._seen
        replaced, stored = self._snapshot.review(self._is_derived, undo=self._trial)
        seen.written_closed_over = self._mutated()
        shared = replaced or bool(seen.written_closed_over)
        if self._trial and (stored or shared):  # A flag that says "initialised" must go too.
            self._snapshot.undo_the_rest(containers=shared)
        if self._trial and seen.uses_global_generator:
            torch.default_generator.set_state(self._global_state)
        self._undo.close()
        seen.kept_inputs, seen.stores_tensors = kept, stored
        seen.closed_over = tuple(map(self._router.original, self._captured.values()))
        seen.generators = frozenset(map(torch_api.generator_id, self._generators))
        seen.compiled = "compile" in self._features
        seen.rebinds_state = replaced or "functional_call" in self._features
        changes_modules = shared or seen.rebinds_state
        locks.note_modules(self._inputs.function, self._snapshot.modules, changes_modules)
        large: dict[Any, int] = {}
        for index, (storage, size) in enumerate(results):
            if storage in self._producers and direct_outputs.pays_off(size, self._operators):
                large.setdefault(self._producers[storage], index)
        seen.large_results = tuple(large.items())
        return Observations(**vars(seen))

    def _mutated(self) -> tuple[Tensor, ...]:
        return tuple(
            self._router.original(t) for i, t in self._captured.items() if i in self._written
        )

    def _is_derived(self, tensor: Tensor) -> bool:
        return torch_api.is_fake(tensor) or torch_api.storage_id(tensor) in self._derived

    @contextlib.contextmanager
    def _quiet(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def _give_up(self) -> NeedsData:
        self._needs_data = True
        return NeedsData()

    def on_function(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        seen = self._seen
        seen.creates_tensors |= needs_device(func, args, kwargs)
        seen.has_attention |= func in _ATTENTION
        seen.differentiates |= func in _USE_AUTOGRAD or kwargs.get("requires_grad") is True
        if func == _REQUIRES_GRAD and not seen.reads_requires_grad:
            seen.reads_requires_grad = stack_frames.called_by_user()
        if func not in _EXPOSE_MEMORY and func != _SET_DATA:
            return
        with self._quiet(), torch_api.without_function_modes():
            tensor, storage = args[0], torch_api.storage_id(args[0])
            derived = any(map(self._is_derived, torch_api.tensors_in(args)))
            if self._faker is not None and derived:
                raise self._give_up()
            if func != _SET_DATA:
                seen.covers_every_path &= storage in self._made
                seen.leaves_torch |= derived and tensor.is_floating_point()
                seen.reads_sizes |= derived
                if storage in self._argument_ids and storage not in self._exposed:
                    plain = torch_api.unwrapped(tensor).detach()
                    self._exposed[storage] = (plain, plain.clone())
            elif storage not in self._made:
                self._captured.setdefault(storage, tensor)
                self._written.add(storage)
                if self._trial:
                    self._undo.callback(_SET_DATA, tensor, tensor.data)

    def on_operator(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if torch_api.introduces_tensor(op):
            self._note_made(args[0])
        tensors = torch_api.tensors_in((args, kwargs))
        for tensor in tensors:
            if (storage := torch_api.storage_id(tensor)) not in self._made:
                self._captured.setdefault(storage, tensor)
        self._note_context(op, args, kwargs)
        written = torch_api.tensors_written(op, args, kwargs)
        on_captured = [t for t in written if torch_api.storage_id(t) not in self._made]
        if self._faker is not None and (on_captured or self._is_symbolic(op, tensors)):
            result = self._run_fake(self._faker, op, args, kwargs, written)
        else:
            for tensor in on_captured if self._trial else ():
                self._undo.callback(tensor.data.copy_, tensor.data.clone())
            if torch_api.reads_value(op) and (self._seen.draws or self._captured):
                self._seen.covers_every_path = False
            result = op(*args, **kwargs)
        self._written.update(map(torch_api.storage_id, written))
        inputs = set(map(torch_api.storage_id, tensors))
        for tensor in torch_api.tensors_in(result):
            if torch_api.storage_id(tensor) not in inputs:
                self._note_made(tensor)
        if (key := direct_outputs.call_key(op, args, kwargs)) is not None:
            self._calls[key] += 1
            if result.is_contiguous():
                self._producers[torch_api.storage_id(result)] = (key, self._calls[key])
        return result

    def on_own_operator(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """One of the bridge's, such as the making of a replica. It may reuse a storage's id."""
        result = op(*args, **kwargs)
        with torch_api.without_function_modes():
            fresh = set(map(torch_api.storage_id, torch_api.tensors_in(result)))
            fresh -= set(map(torch_api.storage_id, torch_api.tensors_in((args, kwargs))))
        for ids in (self._made, self._derived, self._written):
            ids -= fresh
        return result

    def _note_made(self, tensor: Tensor) -> None:
        storage = torch_api.storage_id(tensor)
        self._made.add(storage)
        # The id may have belonged to a storage that has since been freed.
        self._producers.pop(storage, None)
        (self._derived.add if self._faker is None else self._derived.discard)(storage)

    def _note_context(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        seen, features = self._seen, stack_frames.enclosing_features()
        self._features |= features
        self._operators += 1
        seen.uses_func_transforms |= torch_api.saved_tensor_hooks_refused()
        seen.reads_sizes |= torch_api.may_read_size(op, args)
        seen.has_custom_operator |= op.namespace not in ("aten", "prim", "profiler")
        seen.has_wrong_vmap_gradient |= op is torch_api.aten.select_scatter.default
        seen.has_first_order_kernel |= higher_order.would_replace(op, args, kwargs)
        # A hand-made swap of a module's weights is over by the end, so look now and then.
        if self._operators.bit_count() == 1 and self._snapshot.modules_changed():
            self._features.add("functional_call")
        if torch_api.draws_random_numbers(op, args, kwargs):
            passed = torch_api.operator_arguments(op, args, kwargs).get("generator")
            shared = map(torch_api.generator_id, [*self._generators, torch.default_generator])
            if (
                passed is None
                or randomness.is_private(passed)
                or torch_api.generator_id(passed) in shared
            ):
                seen.draws |= not self._note_reseeding()
                seen.uses_global_generator |= "checkpoint" in features

    def _note_reseeding(self) -> bool:
        """Draws by other threads also change the generator, but leave it in no fresh state."""
        with self._quiet(), torch_api.without_function_modes():
            state = torch.default_generator.get_state()
            reseeded = randomness.just_seeded(state) and not torch.equal(state, self._global_state)
            reseeded |= self._gpu_generators.were_reseeded()
        self._seen.uses_global_generator |= reseeded
        return reseeded

    def _is_symbolic(self, op: Any, tensors: list[Tensor]) -> bool:
        # A view of a real tensor stays real, so that writes through it are traced to its base.
        return any(map(torch_api.is_fake if op.is_view else self._is_derived, tensors))

    def _run_fake(
        self, faker: torch_api.Faker, op: Any, args: tuple, kwargs: dict, written: list[Tensor]
    ) -> Any:
        real: dict[int, tuple[Tensor, Tensor]] = {}

        def fake(tensor: Tensor) -> Tensor:
            stand_in = faker.like(tensor)
            real[id(stand_in)] = (tensor, stand_in)
            return stand_in

        self._needs_data, before = True, self._needs_data
        fake_args, fake_kwargs = torch_api.map_tensors(fake, (args, kwargs))
        result = op(*fake_args, **fake_kwargs)
        if any(tensor.shape != stand_in.shape for tensor, stand_in in real.values()):
            raise NeedsData  # It resized a real `out=` tensor.
        self._needs_data = before
        self._derived.update(map(torch_api.storage_id, written))
        return torch_api.map_tensors(lambda t: real.get(id(t), (t,))[0], result)


def _same_bytes(a: Tensor, b: Tensor) -> bool:
    return torch.equal(*(t.contiguous().reshape(-1).view(torch.uint8) for t in (a, b)))


class _Operators(randomness.TransparentMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def dispatch(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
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
            self._observer.on_function(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))
