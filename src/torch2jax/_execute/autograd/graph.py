"""One run's autograd graph, which can outlive the buffers that the run borrowed."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ..._compat import autograd_api, torch_api
from ..._modes import gpu_generators, randomness
from ..checks.dataflow import hooked, is_opaque, nodes_between
from ..context import Run
from . import linearity, masks
from .saved import SavedTensors

# Rough charges for autograd's own objects, and for those that stand for saved tensors.
_GRAPH_BYTES = 2048
_NODE_BYTES = 1024
# Up to these sizes, copying the inputs is cheaper than the hooks that keep them out of a graph.
_SMALL_BYTES = 32 * 1024
_FEW_TENSORS = 32

Port = GradientEdge | Tensor  # Where a backward pass starts or ends.
Filler = Callable[[int], Tensor]  # Makes a tensor of one shape, dtype and device, full of a number.


@dataclasses.dataclass
class Outline:
    """What a walk over a graph finds. A function with only one path gives the same every time."""

    like_inputs: dict[int, Filler]
    like_outputs: list[Filler]
    has_path: tuple[bool, ...]  # For each output, whether it has a history at all.
    reaches_an_input: bool
    nodes_made: int  # By the run, including nodes that no output uses.
    is_small: bool  # The inputs and outputs are real, and cheap to copy and to keep.
    nbytes: int  # What the graph keeps alive. See `Graph.measure`.

    @property
    def cut_pattern(self) -> Any:
        """Tells apart the graphs of paths through the function that are cut in different places."""
        return self.reaches_an_input, self.has_path


class Graph:
    """`pull` and `push` follow JAX's conventions: its cotangents are the conjugates of torch's."""

    outline: Outline
    draws: randomness.CallGenerators | None  # The forward pass's, for the backward to continue.
    opaque_nodes: Sequence[Any] = ()  # The nodes whose backward is hand-written or sparse.
    may_have_hooks = False  # On its tensors or nodes. A hook can change a gradient.
    on_constant: Callable[[str], None] | None = None  # See `linearity.check_node`.
    # The graph holds copies of its inputs, and has only torch's own nodes and real numbers.
    is_self_contained = False
    _saved: SavedTensors | None = None

    def __init__(
        self,
        wrt: Sequence[int],
        compiled: bool = False,
        traced: bool = False,
        seed_index: int | None = None,
    ) -> None:
        """`compiled` says that `torch.compile` may be at work, and would trace the hooks.

        `traced` says that the tensors have no data, so that no check can read them.
        """
        self.wrt, self._compiled, self._traced = wrt, compiled, traced
        self.entries: dict[int, Port] = {}
        self._seed_index = seed_index  # No operator gets the seed, so no graph can hold it.

    def record(
        self, run: Run, inputs: Sequence[Tensor], portable: bool, like: Outline | None = None
    ) -> list[Tensor]:
        """Runs `run(inputs)`. A `portable` graph can be used by a later call, after `attached`.

        A portable graph must not refer to XLA's buffers. Either it is built on copies of the
        inputs, or hooks replace what it saves of them. `like` is the outline that is expected,
        which spares the walk over the graph, and tells whether copies are the cheaper way.
        """
        leaves: Sequence[Tensor] = ()
        if on_copies := like is not None and like.is_small:
            tracked = list(inputs)
            for i, tensor in enumerate(inputs):
                if i in self.wrt:
                    tracked[i] = self.entries[i] = tensor.clone().requires_grad_()
                elif i != self._seed_index:
                    tracked[i] = tensor.clone()
        else:
            tracked, leaves = self._views(inputs)
        nodes_before, hooks_before = autograd_api.nodes_made(), autograd_api.hooks_made()
        try:
            if on_copies or not portable:
                outputs = run(tracked)
            else:
                self._saved = SavedTensors(inputs)
                with self._saved.hooks(self._compiled), self._saved.reading(inputs):
                    outputs = run(tracked)
        finally:
            self.draws = randomness.take_latest()
        nodes_made = autograd_api.nodes_made() - nodes_before
        self.may_have_hooks = autograd_api.hooks_made() != hooks_before
        # An edge stands for an output without keeping its memory. A small output is simply kept.
        self.exits: Sequence[Port | None] = outputs if on_copies else list(map(_edge, outputs))
        if like is not None and like.nodes_made == nodes_made and not self.may_have_hooks:
            self.outline, self.is_self_contained = like, on_copies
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
        self.entries = {i: GradientEdge(tracked[i].grad_fn, 0) for i in self.wrt}  # type: ignore
        return tracked, leaves

    def _survey(self, inputs: Sequence[Tensor], outputs: list[Tensor], nodes_made: int) -> Outline:
        nodes, tensors = self.nodes(), (*inputs, *outputs)
        self.opaque_nodes = list(filter(is_opaque, nodes))
        nbytes = sum(t.numel() * t.itemsize for t in tensors)
        is_small = len(tensors) <= _FEW_TENSORS and nbytes <= _SMALL_BYTES
        return Outline(
            like_inputs={i: _filler(inputs[i]) for i in self.wrt},
            like_outputs=list(map(_filler, outputs)),
            has_path=tuple(t.requires_grad for t in outputs),
            reaches_an_input=any(node in nodes for node in self.entry_nodes().values()),
            nodes_made=nodes_made,
            is_small=is_small and not any(t.is_complex() for t in tensors),
            # Later graphs hold copies of small inputs.
            nbytes=_GRAPH_BYTES + len(nodes) * _NODE_BYTES + (nbytes if is_small else 0),
        )

    def entry_nodes(self) -> dict[int, Any]:
        return {i: _node(port) for i, port in self.entries.items()}

    def exit_nodes(self) -> list[Any]:
        """None for an output that has no history."""
        return list(map(_node, self.exits))

    def nodes(self) -> dict[Any, list[Any]]:
        return nodes_between(self.exit_nodes(), self.entry_nodes().values())

    @property
    def runs_users_code(self) -> bool:
        """Whether the backward pass may run a hand-written backward, or a hook."""
        return bool(self.opaque_nodes) or self.may_have_hooks

    @property
    def functions(self) -> list[Any]:
        """The nodes of `autograd.Function`s. Each is also its Function's `ctx`."""
        return list(filter(torch_api.is_python_node, self.opaque_nodes))

    def measure(self, except_in: Sequence[Tensor]) -> bool:
        """Completes `outline.nbytes`. The tensors `except_in` would live without the graph.

        Returns whether the outline now says all that there is to know of this graph.
        """
        if self._saved is None:
            return False
        self.outline.nbytes += self._saved.nbytes(self.functions, except_in)
        return self.outline.reaches_an_input and not self.runs_users_code

    @contextlib.contextmanager
    def attached(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        """A context in which the graph can run backward. `inputs` equal those that it recorded."""
        with (
            # torch's own backward threads would have neither our stream nor our thread's state.
            torch.autograd.set_multithreading_enabled(False),
            self.draws or contextlib.nullcontext(),
            self._saved.reading(inputs) if self._saved else contextlib.nullcontext(),
        ):
            yield

    def pull(
        self, outputs: Sequence[int], inputs: Sequence[int], create_graph: bool, reuse: bool
    ) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        """The map from cotangents of `outputs` to cotangents of `inputs`."""
        if create_graph and self.opaque_nodes:
            self.adjoint(outputs, inputs, transposing=False, higher=True)  # For its checks.

        def apply(cotangents: Sequence[Tensor]) -> list[Tensor]:
            seeds = [t.conj() for t in cotangents]
            return [t.conj() for t in self.backward(outputs, inputs, seeds, create_graph, reuse)]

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
            backward = functools.partial(self.backward, outputs, inputs, create=False)
            linearity.require_linear_hooks(backward, probes, pulled, self._traced)
        live = [k for k, t in enumerate(pulled) if t.requires_grad]
        roots, keep = [pulled[k] for k in live], reuse or create_graph
        scalings = masks.masked_scalings(roots)

        def apply(tangents: Sequence[Tensor]) -> list[Tensor]:
            seeds = [tangents[k] for k in live]
            with hooked(scalings, masks.keep_zeros):
                found = autograd_api.gradients(roots, seeds, probes, keep, create_graph)
            return _dense(found, outputs, self.outline.like_outputs)

        return apply

    def adjoint(
        self, outputs: Sequence[int], inputs: Sequence[int], transposing: bool, higher: bool
    ) -> tuple[list, list]:
        """Tensors u and J'u, joined by a graph."""
        probes = self.probes(outputs)
        on_constant = self.on_constant if higher else None
        check = functools.partial(linearity.check_node, transposing, on_constant, self._traced)
        # Any node can lose the graph, once an opaque one has handed it a sparse gradient.
        with hooked(self.nodes() if self.opaque_nodes else (), check):
            return probes, self.backward(outputs, inputs, probes, create=True)

    def probes(self, outputs: Sequence[int]) -> list[Tensor]:
        """Arbitrary cotangents of `outputs`, which require a gradient."""
        probes = [self.outline.like_outputs[j](1) for j in outputs]
        if self.runs_users_code and not self._traced:
            if gpu_generators.is_capturing():
                raise RuntimeError("A hand-written backward or a hook must be checked on its data.")
            probes = linearity.irregular(probes)
        return [t.requires_grad_() for t in probes]

    def backward(
        self,
        outputs: Sequence[int],
        inputs: Sequence[int],
        seeds: Sequence[Tensor],
        create: bool,
        reuse: bool = True,
    ) -> list[Tensor]:
        """One backward pass, in torch's convention for complex numbers. It may `create` a graph."""
        # A hand-written backward or a hook may well write to its seed, which can be XLA's.
        clones, outline = self.opaque_nodes or self.may_have_hooks, self.outline
        roots, live_seeds = [], []
        for k, j in enumerate(outputs):
            if outline.has_path[j]:
                roots.append(self.exits[j])
                live_seeds.append(seeds[k].clone() if clones else seeds[k])
        targets = map(self.entries.__getitem__, inputs)
        found = autograd_api.gradients(roots, live_seeds, targets, reuse or create, create)
        return _dense(found, inputs, outline.like_inputs)


def _edge(output: Tensor) -> GradientEdge | None:
    node = output.view_as(output).grad_fn if output.requires_grad else None
    return None if node is None else GradientEdge(node, 0)


def _node(port: Port | None) -> Any:
    if isinstance(port, Tensor):
        return get_gradient_edge(port).node if port.requires_grad else None
    return port and port.node


def _filler(tensor: Tensor) -> Filler:
    return functools.partial(torch.full, tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _dense(gradients: Sequence[Any], indices: Sequence[int], fillers: Any) -> list[Tensor]:
    """autograd may give a sparse tensor, or None for zeros, which `fillers[indices[k]]` makes."""
    dense = list(gradients)
    for k, tensor in enumerate(gradients):
        if tensor is None or tensor.is_sparse:
            dense[k] = fillers[indices[k]](0) if tensor is None else tensor.to_dense()
    return dense
