"""One run's autograd graph, which can outlive the buffers that the run borrowed."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ..._compat import autograd_api, cuda_api, torch_api
from ..._modes import gpu_generators, randomness
from . import linearity, masks
from .saved import SavedTensors

# Rough charges for what is not a tensor's data: C++ objects, and the Python objects of the hooks.
_GRAPH_BYTES = 2048
_NODE_BYTES = 640
_SAVED_TENSOR_BYTES = 640
# Up to these sizes, copying the inputs is cheaper than the hooks that keep them out of a graph.
_SMALL_BYTES = 32 * 1024
_FEW_TENSORS = 32

Port = GradientEdge | Tensor  # Where a backward pass starts or ends.


class TensorType(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def filled(self, value: int) -> Tensor:
        return torch.full(self.shape, value, dtype=self.dtype, device=self.device)


@dataclasses.dataclass
class Outline:
    """What a walk over a graph finds. A function with only one path gives the same every time."""

    input_types: dict[int, TensorType]
    output_types: list[TensorType]
    has_path: tuple[bool, ...]  # For each output, whether it has a history at all.
    has_complex: bool
    reaches_an_input: bool
    node_count: int
    nodes_made: int  # By the run, including nodes that no output uses.
    is_small: bool  # The inputs and outputs are cheap to copy and to keep.
    nbytes: int  # What the graph keeps alive. See `Graph.measure`.
    findings: Any = None  # A `cuts.Findings`, if a run of this kind was watched.

    @property
    def cut_pattern(self) -> Any:
        """Tells apart the graphs of paths through the function that are cut in different places."""
        return self.reaches_an_input, self.has_path


class Graph:
    """`pull` and `push` follow JAX's conventions: its cotangents are the conjugates of torch's."""

    outline: Outline
    draws: randomness.CallGenerators | None  # The forward pass's, for the backward to continue.
    opaque_nodes: Sequence[Any] = ()  # Their backward is hand-written or sparse.
    may_have_hooks = False  # On its tensors or nodes. A hook can change a gradient.
    on_constant: Callable[[str], None] | None = None  # See `linearity.checked`.
    # The graph holds copies of its inputs, and has only torch's own nodes and real numbers.
    is_self_contained = False
    _saved: SavedTensors | None = None

    def __init__(self, wrt: Sequence[int], compiled: bool = False, traced: bool = False) -> None:
        """`compiled` says that `torch.compile` may be at work, and would trace the hooks.

        `traced` says that the tensors have no data, so that no check can read them.
        """
        self.wrt, self._compiled, self._traced = tuple(wrt), compiled, traced

    def record(
        self,
        run: Callable[[list[Tensor]], list[Tensor]],
        inputs: Sequence[Tensor],
        portable: bool,
        like: Outline | None = None,
    ) -> list[Tensor]:
        """Runs `run(inputs)`. A `portable` graph can be used by a later call, after `attached`.

        A portable graph must not refer to XLA's buffers. Either it is built on copies of the
        inputs, or hooks replace what it saves of them. `like` is the outline that is expected,
        which spares the walk over the graph, and tells whether copies are the cheaper way.
        """
        on_copies, saved = like is not None and like.is_small, None
        leaves: Sequence[Tensor] = ()
        if on_copies:
            tracked = list(map(Tensor.clone, inputs))
            self.entries: dict[int, Port] = {}
            for i in self.wrt:
                self.entries[i] = tracked[i].requires_grad_()
        else:
            tracked, leaves = self._views(inputs)
            saved = self._saved = SavedTensors(inputs) if portable else None
        nodes_before, hooks_before = autograd_api.nodes_made(), autograd_api.hooks_made()
        try:
            outputs = run(tracked) if saved is None else saved.run(run, tracked, self._compiled)
        finally:
            self.draws = randomness.take_latest()
        nodes_made = autograd_api.nodes_made() - nodes_before
        self.may_have_hooks = autograd_api.hooks_made() != hooks_before
        # An edge stands for an output without keeping its memory. A small output is simply kept.
        self.exits: Sequence[Port | None] = outputs if on_copies else list(map(_exit, outputs))
        if like is not None and like.nodes_made == nodes_made and not self.may_have_hooks:
            self.outline, self.is_self_contained = like, on_copies and not like.has_complex
        else:
            self.outline = self._survey(inputs, outputs, nodes_made)
        if portable:
            for leaf in leaves:  # The graph refers to its leaves, which point at XLA's buffers.
                leaf.data = leaf.new_empty(0)
        return outputs

    def _views(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors to run on, and the new leaves that point at the inputs' memory."""
        tracked, leaves = list(inputs), []
        for i in self.wrt:
            tensor = inputs[i]
            if not tensor.requires_grad:
                tensor = tensor.detach().requires_grad_()
                leaves.append(tensor)
            # With a node for each input, derivatives are partial even if inputs share a history.
            tracked[i] = tensor.view_as(tensor)
        self.entries = {i: _edge(tracked[i]) for i in self.wrt}
        return tracked, leaves

    def _survey(self, inputs: Sequence[Tensor], outputs: list[Tensor], nodes_made: int) -> Outline:
        has_path = tuple(t.requires_grad for t in outputs)
        nodes, tensors = self._nodes(), (*inputs, *outputs)
        self.opaque_nodes = list(filter(linearity.is_opaque, nodes))
        nbytes = sum(t.numel() * t.itemsize for t in tensors)
        is_small = len(tensors) <= _FEW_TENSORS and nbytes <= _SMALL_BYTES
        return Outline(
            input_types={i: _type(inputs[i]) for i in self.wrt},
            output_types=list(map(_type, outputs)),
            has_path=has_path,
            has_complex=any(t.is_complex() for t in tensors),
            reaches_an_input=not nodes.isdisjoint(self.entry_nodes().values()),
            node_count=len(nodes),
            nodes_made=nodes_made,
            is_small=is_small,
            nbytes=nbytes if is_small else 0,  # For the copies that later graphs will hold.
        )

    def entry_nodes(self) -> dict[int, Any]:
        return {i: _node(port) for i, port in self.entries.items()}

    def exit_nodes(self) -> list[Any]:
        """None for an output that has no history."""
        return list(map(_node, self.exits))

    def _nodes(self) -> set[Any]:
        return linearity.nodes_between(self.exit_nodes(), self.entry_nodes().values())

    @property
    def functions(self) -> list[Any]:
        """The nodes of `autograd.Function`s. Each is also its Function's `ctx`."""
        return list(filter(torch_api.is_python_node, self.opaque_nodes))

    @property
    def is_typical(self) -> bool:
        """Whether this graph was measured, and its outline says all that there is to know of it."""
        is_plain = not (self.opaque_nodes or self.may_have_hooks)
        return is_plain and self._saved is not None and self.outline.reaches_an_input

    def measure(self, except_in: Sequence[Tensor]) -> None:
        """Completes `outline.nbytes`. The tensors `except_in` would live without the graph."""
        outline, saved = self.outline, self._saved
        outline.nbytes += _GRAPH_BYTES + outline.node_count * _NODE_BYTES
        if saved is not None:
            outline.nbytes += saved.count * _SAVED_TENSOR_BYTES + saved.nbytes(
                self.functions, except_in
            )

    def attached(self, inputs: Sequence[Tensor]) -> "Graph":
        """A context in which the graph can run backward. `inputs` equal those that it recorded."""
        if self._saved is not None:
            self._saved.inputs = inputs
        return self

    def __enter__(self) -> None:
        # torch's own backward threads would have neither our stream nor our thread's state.
        self._was_multithreaded = cuda_api.is_multithreading_enabled()
        cuda_api.set_multithreading_enabled(False)
        if self.draws is not None:
            self._drawing = randomness.resumed(self.draws)
            self._drawing.__enter__()

    def __exit__(self, *error: Any) -> None:
        if self.draws is not None:
            self._drawing.__exit__(*error)
        cuda_api.set_multithreading_enabled(self._was_multithreaded)
        if self._saved is not None:
            self._saved.inputs = None

    def pull(
        self, outputs: Sequence[int], inputs: Sequence[int], create_graph: bool, reuse: bool
    ) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        """The map from cotangents of `outputs` to cotangents of `inputs`."""
        if create_graph and self.opaque_nodes:
            self.adjoint(outputs, inputs, transposing=False, higher=True)  # For its checks.
        backward = functools.partial(
            self.backward, outputs, inputs, create_graph=create_graph, reuse=reuse
        )
        if not self.outline.has_complex:
            return backward
        return lambda cotangents: [t.conj() for t in backward([t.conj() for t in cotangents])]

    def push(
        self, inputs: Sequence[int], outputs: Sequence[int], create_graph: bool, reuse: bool
    ) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        """The map from tangents of `inputs` to tangents of `outputs`.

        The backward pass u -> J'u is linear in u, so its own backward pass is t -> Jt. Unlike
        torch's forward mode, this is safe on several threads and nests to any depth.
        """
        probes, pulled = self.adjoint(outputs, inputs, transposing=True, higher=create_graph)
        if self.may_have_hooks:
            linearity.require_linear_hooks(
                lambda seeds: self.backward(outputs, inputs, seeds, create_graph=False),
                probes,
                pulled,
                self._traced,
            )
        live = [k for k, t in enumerate(pulled) if t.requires_grad]
        roots, types = [pulled[k] for k in live], self.outline.output_types
        scalings = masks.masked_scalings(roots)

        def apply(tangents: Sequence[Tensor]) -> list[Tensor]:
            seeds = [tangents[k] for k in live]
            with masks.zeros_kept(scalings):
                return _grad(roots, seeds, probes, outputs, types, create_graph, reuse)

        return apply

    def adjoint(
        self, outputs: Sequence[int], inputs: Sequence[int], transposing: bool, higher: bool
    ) -> tuple[list, list]:
        """Tensors u and J'u, joined by a graph."""
        probes = self.probes(outputs)
        # Any node can lose the graph, once an opaque one has handed it a sparse gradient.
        suspects = self._nodes() if self.opaque_nodes else ()
        on_constant = self.on_constant if higher else None
        with linearity.checked(suspects, transposing, on_constant, self._traced):
            return probes, self.backward(outputs, inputs, probes, create_graph=True)

    def probes(self, outputs: Sequence[int]) -> list[Tensor]:
        """Arbitrary cotangents of `outputs`, which require a gradient."""
        probes = [self.outline.output_types[j].filled(1) for j in outputs]
        if (self.opaque_nodes or self.may_have_hooks) and not self._traced:
            if gpu_generators.is_capturing():
                raise RuntimeError("A hand-written backward or a hook must be checked on its data.")
            probes = linearity.irregular(probes)
        return [t.requires_grad_() for t in probes]

    def backward(
        self,
        outputs: Sequence[int],
        inputs: Sequence[int],
        seeds: Sequence[Tensor],
        create_graph: bool,
        reuse: bool = True,
    ) -> list[Tensor]:
        """One backward pass, in torch's convention for complex numbers."""
        # A hand-written backward or a hook may well write to its seed, which can be XLA's.
        clones, outline = self.opaque_nodes or self.may_have_hooks, self.outline
        roots, live_seeds = [], []
        for k, j in enumerate(outputs):
            if outline.has_path[j]:
                roots.append(self.exits[j])
                live_seeds.append(seeds[k].clone() if clones else seeds[k])
        targets = map(self.entries.__getitem__, inputs)
        return _grad(roots, live_seeds, targets, inputs, outline.input_types, create_graph, reuse)


def _exit(output: Tensor) -> GradientEdge | None:
    return _edge(output.view_as(output)) if output.requires_grad else None


def _edge(view: Tensor) -> GradientEdge:
    assert view.grad_fn is not None
    return GradientEdge(view.grad_fn, 0)


def _node(port: Port | None) -> Any:
    if isinstance(port, Tensor):
        return get_gradient_edge(port).node if port.requires_grad else None
    return port and port.node


def _type(tensor: Tensor) -> TensorType:
    return TensorType(tensor.shape, tensor.dtype, tensor.device)


def _grad(
    roots: Sequence[Any],
    seeds: Sequence[Tensor],
    targets: Iterable[Any],
    indices: Sequence[int],
    types: Any,
    create_graph: bool,
    reuse: bool,
) -> list[Tensor]:
    """`torch.autograd.grad`, with dense results. `types[indices[k]]` is that of result k."""
    results: list[Any] = [None] * len(indices)
    if roots:
        results[:] = autograd_api.gradients(
            roots, seeds, targets, reuse or create_graph, create_graph
        )
    for k, result in enumerate(results):
        if result is None:
            results[k] = types[indices[k]].filled(0)
        elif result.is_sparse:
            results[k] = result.to_dense()
    return results
