"""One run's autograd graph, which can outlive the buffers that the run borrowed."""

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..._compat import autograd_api, torch_api
from ..._modes import randomness
from . import checks
from .saved import SavedTensors

# Rough charges for what is not a tensor's data: C++ objects, and the Python objects of the hooks.
_GRAPH_BYTES = 2048
_NODE_BYTES = 640
_SAVED_TENSOR_BYTES = 640


class Saving(enum.Enum):
    """How a portable graph finds the tensors that it has saved of XLA's buffers."""

    HOOKED = enum.auto()  # Hooks see each tensor as it is saved.
    SURVEYED = enum.auto()  # As with HOOKED, and `Graph.is_searchable` is found out.
    SEARCHED = enum.auto()  # The saved tensors are looked up afterwards, which is faster.


class Graph:
    """Holds edges rather than tensors, so that neither inputs nor outputs stay in memory.

    `pull` and `push` follow JAX's conventions: its cotangents are the conjugates of torch's.
    """

    def __init__(self, wrt: Sequence[int], compiled: bool = False, traced: bool = False) -> None:
        """`compiled` says that `torch.compile` may be at work, and would trace the hooks.

        `traced` says that the tensors have no data, so that no check can read them.
        """
        self.wrt, self._compiled, self._traced = wrt, compiled, traced
        self._saved: SavedTensors | None = None
        self._draws: Any = None
        self.on_constant: Callable[[str], None] | None = None  # See `checks.checked`.
        self.may_have_hooks = False  # On its tensors or nodes. They can change a gradient.
        self.opaque_nodes: list[Any] = []
        self.node_count = 0
        self.is_searchable = False  # Graphs like this one can be `Saving.SEARCHED`.

    def record(
        self,
        run: Callable[[list[Tensor]], list[Tensor]],
        inputs: Sequence[Tensor],
        portable: bool,
        saving: Saving = Saving.HOOKED,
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
        self._note_inputs(tracked, _edge)
        saved = self._saved = SavedTensors(inputs) if portable else None
        hooked = None if saving is Saving.SEARCHED else saved
        hooks_before = autograd_api.hooks_made()
        try:
            with hooked.hooks(self._compiled) if hooked else contextlib.nullcontext():
                outputs = run(tracked)
        finally:
            self._draws = randomness.take_latest()
            if saved:
                saved.inputs = None
        self.may_have_hooks = autograd_api.hooks_made() != hooks_before
        nodes = self._note_outputs(outputs)
        if saved and saving is Saving.SEARCHED:
            self.is_searchable = saved.take_over(nodes) and not self.opaque_nodes
        elif saved and saving is Saving.SURVEYED:
            self.is_searchable = not self.opaque_nodes and saved.are_all_in(nodes)
        if saved:
            # The graph refers to its leaves, which must not go on pointing at XLA's buffers.
            for leaf in leaves:
                leaf.data = leaf.new_empty(0)
        return outputs

    @classmethod
    def between(
        cls, wrt: Sequence[int], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> "Graph":
        """The graph of a run that has been made already, on inputs that are torch's own."""
        graph = cls(wrt)
        graph._note_inputs(inputs, torch.autograd.graph.get_gradient_edge)
        graph._note_outputs(outputs)
        return graph

    def _note_inputs(self, inputs: Sequence[Tensor], edge: Callable[[Tensor], Any]) -> None:
        self.entries = {i: edge(inputs[i]) for i in self.wrt}
        self._input_types = {i: _type(inputs[i]) for i in self.wrt}

    def _note_outputs(self, outputs: Sequence[Tensor]) -> set[Any]:
        """Returns the graph's nodes."""
        self.output_types = [_type(t) for t in outputs]
        self.exits = [_edge(t.view_as(t)) if t.requires_grad else None for t in outputs]
        nodes = self._nodes()
        self.node_count = len(nodes)
        self.opaque_nodes = list(filter(checks.is_opaque, nodes))
        self.reaches_an_input = any(edge.node in nodes for edge in self.entries.values())
        return nodes

    def _nodes(self) -> set[Any]:
        exits = (edge.node for edge in self.exits if edge is not None)
        return checks.nodes_between(exits, (edge.node for edge in self.entries.values()))

    @property
    def functions(self) -> list[Any]:
        """The nodes of `autograd.Function`s. Each is also its Function's `ctx`."""
        return list(filter(torch_api.is_python_node, self.opaque_nodes))

    def nbytes(self, except_in: Sequence[Tensor]) -> int:
        """What the graph keeps alive. The tensors `except_in` would live without it."""
        assert self._saved is not None
        objects = self.node_count * _NODE_BYTES + self._saved.count * _SAVED_TENSOR_BYTES
        return _GRAPH_BYTES + objects + self._saved.nbytes(self.functions, except_in)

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
        if create_graph and self.opaque_nodes:
            self.adjoint(outputs, inputs, transposing=False, higher=True)  # For its checks.
        exits = [self.exits[j] for j in outputs]
        entries = [self.entries[i] for i in inputs]
        types = [self._input_types[i] for i in inputs]

        def apply(cotangents: Sequence[Tensor]) -> list[Tensor]:
            # A hand-written backward or a hook may well write to its cotangent, which is XLA's.
            if self.opaque_nodes or self.may_have_hooks:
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
        probes, pulled = self.adjoint(outputs, inputs, transposing=True, higher=create_graph)
        if self.may_have_hooks:
            checks.require_linear_hooks(
                lambda seeds: self._backward(outputs, inputs, seeds, create_graph=False),
                probes,
                pulled,
                self._traced,
            )
        roots = [t if t.requires_grad else None for t in pulled]
        types = [self.output_types[j] for j in outputs]
        return lambda tangents: _grad(roots, probes, tangents, types, create_graph, reuse)

    def adjoint(
        self, outputs: Sequence[int], inputs: Sequence[int], transposing: bool, higher: bool
    ) -> tuple[list, list]:
        """Tensors u and J'u, joined by a graph."""
        probes = self.probes(outputs)
        # Any node can lose the graph, once an opaque one has handed it a sparse gradient.
        suspects = self._nodes() if self.opaque_nodes else ()
        on_constant = self.on_constant if higher else None
        with checks.checked(suspects, transposing, on_constant, self._traced):
            return probes, self._backward(outputs, inputs, probes, create_graph=True)

    def probes(self, outputs: Sequence[int]) -> list[Tensor]:
        """Arbitrary cotangents of `outputs`, which require a gradient."""
        probes = [torch.ones(self.output_types[j][0], **self.output_types[j][1]) for j in outputs]
        if (self.opaque_nodes or self.may_have_hooks) and not self._traced:
            probes = checks.irregular(probes)
        return [t.requires_grad_() for t in probes]

    def _backward(
        self,
        outputs: Sequence[int],
        inputs: Sequence[int],
        seeds: Sequence[Tensor],
        create_graph: bool,
    ) -> list[Tensor]:
        return _grad(
            [self.exits[j] for j in outputs],
            [self.entries[i] for i in inputs],
            [seed.clone() for seed in seeds],
            [self._input_types[i] for i in inputs],
            create_graph,
            reuse=True,
        )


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
