"""One run's autograd graph, which can outlive the buffers that the run borrowed."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, saved_tensors_hooks

from ..._compat import torch_api
from ..._modes import randomness
from . import checks

_CHEAP_TO_COPY = 64 * 1024
_BOOKKEEPING_BYTES = 1024  # A rough charge for each saved tensor's node and Python objects.


class _InputView(NamedTuple):
    """A saved tensor that lies in an input, as a recipe to find it in the next call's input."""

    input: int
    dtype: torch.dtype
    geometry: tuple[Any, ...]
    conj: bool
    neg: bool


class _Saved:
    """The hooks that keep input buffers out of a graph. The graph refers to this, not back."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.inputs: Sequence[Tensor] | None = inputs
        self._indices = {torch_api.storage_id(t): i for i, t in enumerate(inputs)}
        self._sizes: dict[int, int] = {}
        self._count = 1

    def nbytes(self, except_in: Sequence[Tensor]) -> int:
        free = set(map(torch_api.storage_id, except_in))
        held = sum(size for storage, size in self._sizes.items() if storage not in free)
        return held + self._count * _BOOKKEEPING_BYTES

    def hooks(self, compiled: bool) -> saved_tensors_hooks:
        pack = torch.compiler.disable(self.pack) if compiled else self.pack
        return saved_tensors_hooks(pack, self.unpack)

    def pack(self, t: Tensor) -> Any:
        self._count += 1
        storage = torch_api.storage_id(t)
        index = self._indices.get(storage)
        if index is not None:
            geometry = t.shape, t.stride(), t.storage_offset()
            return _InputView(index, t.dtype, geometry, t.is_conj(), t.is_neg())
        if (memory := torch_api.storage_of(t)) is not None:
            self._sizes[storage] = memory.nbytes()
        return t.detach(), torch_api.version(t)

    def unpack(self, packed: Any) -> Tensor:
        if type(packed) is not _InputView:
            tensor, version = packed
            if torch_api.version(tensor) != version:  # Hooks turn off torch's own check.
                raise RuntimeError(
                    f"A tensor of shape {tuple(tensor.shape)} that the gradient needs was modified "
                    "by an in-place operation after it was saved. Use the out-of-place form."
                )
            return tensor
        if self.inputs is None:
            raise RuntimeError("This graph belongs to a torch2jax call that has ended.")
        base = self.inputs[packed.input]
        if base.dtype != packed.dtype:
            base = base.new_empty(0, dtype=packed.dtype).set_(base.untyped_storage())
        view = base.as_strided(*packed.geometry)
        view = view.conj() if packed.conj else view
        return torch_api.lazily_negated(view) if packed.neg else view


class Graph:
    """Holds edges rather than tensors, so that neither inputs nor outputs stay in memory.

    `pull` and `push` follow JAX's conventions: its cotangents are the conjugates of torch's.
    """

    def __init__(self, wrt: Sequence[int], compiled: bool = False) -> None:
        """`compiled` says that `torch.compile` may be at work, and would trace the hooks."""
        self.wrt, self._compiled = wrt, compiled
        self._saved: _Saved | None = None
        self.on_constant: Callable[[str], None] | None = None  # See `checks.checked`.

    def record(
        self, run: Callable[[list[Tensor]], list[Tensor]], inputs: Sequence[Tensor], portable: bool
    ) -> list[Tensor]:
        """Runs `run(inputs)`. A `portable` graph can be used by a later call, after `attached`."""
        tracked, leaves = list(inputs), []
        for i in self.wrt:
            tensor = inputs[i]
            if not tensor.requires_grad:
                tensor = tensor.detach().requires_grad_()
                leaves.append(tensor)
            # A node of its own makes this a partial derivative, even if inputs share a history.
            tracked[i] = tensor.view_as(tensor)
        self._entries = {i: _edge(tracked[i]) for i in self.wrt}
        self._input_types = {i: _type(inputs[i]) for i in self.wrt}
        saved = self._saved = _Saved(inputs) if portable else None
        try:
            with saved.hooks(self._compiled) if saved else contextlib.nullcontext():
                outputs = run(tracked)
        finally:
            self._draws = randomness.take_latest()
            if saved:
                saved.inputs = None
        self._output_types = [_type(t) for t in outputs]
        self._exits = [_edge(t.view_as(t)) if t.requires_grad else None for t in outputs]
        if portable:
            # The graph refers to its leaves, which must not go on pointing at XLA's buffers.
            for leaf in leaves:
                leaf.data = leaf.new_empty(0)
        return outputs

    @property
    def is_empty(self) -> bool:
        return not any(self._exits)

    def nbytes(self, except_in: Sequence[Tensor]) -> int:
        return self._saved.nbytes(except_in) if self._saved else 0

    @contextlib.contextmanager
    def attached(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        """Lets the graph run backward, with `inputs` equal in value to those it recorded."""
        if self._saved:
            self._saved.inputs = inputs
        try:
            # torch's own backward threads would have neither our stream nor our thread's state.
            with torch.autograd.set_multithreading_enabled(False), randomness.resumed(self._draws):
                yield
        finally:
            if self._saved:
                self._saved.inputs = None

    def pull(
        self, outputs: Sequence[int], inputs: Sequence[int], create_graph: bool, reuse: bool
    ) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        """The map from cotangents of `outputs` to cotangents of `inputs`."""
        if create_graph and self._suspects():
            self._adjoint(outputs, inputs, transposing=False, higher=True)  # For its checks.
        exits = [self._exits[j] for j in outputs]
        entries = [self._entries[i] for i in inputs]
        types = [self._input_types[i] for i in inputs]

        def apply(cotangents: Sequence[Tensor]) -> list[Tensor]:
            # A hand-written backward may well write to its cotangent, which is XLA's.
            if sum(t.nbytes for t in cotangents) <= _CHEAP_TO_COPY or self._suspects():
                cotangents = [t.clone() for t in cotangents]
            seeds = [t.conj() for t in cotangents]
            results = _grad(exits, entries, seeds, types, create_graph, reuse)
            return [t.conj() for t in results]

        return apply

    def push(
        self, inputs: Sequence[int], outputs: Sequence[int], create_graph: bool, reuse: bool
    ) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        """The map from tangents of `inputs` to tangents of `outputs`.

        The backward pass u -> J'u is linear in u, so its own backward pass is t -> Jt. Unlike
        torch's forward mode, this is safe on several threads and nests to any depth.
        """
        probes, pulled = self._adjoint(outputs, inputs, transposing=True, higher=create_graph)
        roots = [t if t.requires_grad else None for t in pulled]
        types = [self._output_types[j] for j in outputs]
        return lambda tangents: _grad(roots, probes, tangents, types, create_graph, reuse)

    def _adjoint(
        self, outputs: Sequence[int], inputs: Sequence[int], transposing: bool, higher: bool
    ) -> tuple[list, list]:
        """Tensors u and J'u, joined by a graph."""
        types = (self._output_types[j] for j in outputs)
        probes, suspects = [torch.ones(shape, **rest) for shape, rest in types], self._suspects()
        probes = [t.requires_grad_() for t in (checks.irregular(probes) if suspects else probes)]
        with checks.checked(suspects, transposing, self.on_constant if higher else None):
            pulled = _grad(
                [self._exits[j] for j in outputs],
                [self._entries[i] for i in inputs],
                [probe.clone() for probe in probes],
                [self._input_types[i] for i in inputs],
                create_graph=True,
                reuse=True,
            )
        return probes, pulled

    def _suspects(self) -> set[Any]:
        """Every node, if any of them is opaque."""
        exits = (edge.node for edge in self._exits if edge is not None)
        nodes = checks.nodes_between(exits, (edge.node for edge in self._entries.values()))
        return nodes if any(map(checks.is_opaque, nodes)) else set()


def _edge(view: Tensor) -> GradientEdge:
    assert view.grad_fn is not None
    return GradientEdge(view.grad_fn, 0)


def _type(tensor: Tensor) -> tuple[torch.Size, dict[str, Any]]:
    return tensor.shape, {"dtype": tensor.dtype, "device": tensor.device}


def _grad(
    roots: Sequence[Any],
    targets: Sequence[Any],
    seeds: Sequence[Tensor],
    types: Sequence[tuple[torch.Size, dict[str, Any]]],
    create_graph: bool,
    reuse: bool,
) -> list[Tensor]:
    """`torch.autograd.grad`, where a root may be None, giving dense results of the `types`."""
    pairs = [(root, seed) for root, seed in zip(roots, seeds, strict=True) if root is not None]
    results: Sequence[Tensor | None] = [None] * len(targets)
    if pairs:
        results = torch.autograd.grad(
            [root for root, _ in pairs],
            targets,
            [seed for _, seed in pairs],
            retain_graph=reuse or create_graph,
            create_graph=create_graph,
            allow_unused=True,
        )
    return [
        torch.zeros(shape, **rest) if t is None else t.to_dense() if t.is_sparse else t
        for t, (shape, rest) in zip(results, types, strict=True)
    ]
