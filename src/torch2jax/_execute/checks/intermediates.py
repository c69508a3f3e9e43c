"""Finds a hand-written backward whose own derivative lacks a term.

The `forward` of an `autograd.Function` runs without autograd, so what it computes has no history.
torch gives its outputs one afterwards, but not the intermediates that it saves or keeps on `ctx`. A
backward that uses one is right, yet the derivative of that backward takes it for a constant.

The graph does not show whether a tensor without history really is a constant. So one forward and
one backward pass are watched, to see where each value came from.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._compat import autograd_api, torch_api
from ..._modes.randomness import TransparentMode
from ..autograd.graph import Graph
from .dataflow import is_inexact, memory_of, takes_only_a_type

# These operators have a zero derivative wherever they have one, so their results are constants.
_STEPS = frozenset(
    {
        *("sign", "round", "floor", "ceil", "trunc", "floor_divide", "heaviside", "bernoulli"),
        *("eq", "ne", "gt", "ge", "lt", "le", "logical_not", "zero", "uniform", "random"),
    }
)


class HiddenValues(TransparentMode):
    """Enter this mode around the forward pass, and then call `faulty_backward`."""

    def __init__(self, operands: Sequence[Tensor], uses_numpy: bool) -> None:
        """The next derivative is taken in those of the `operands` that require a gradient."""
        super().__init__()
        self._uses_numpy = uses_numpy
        # Three sets of tensors, keyed by memory so that a view counts with its base.
        self._varying = WeakIdKeyDictionary()  # Computed from the differentiated operands.
        self._hidden = WeakIdKeyDictionary()  # Varying, but computed while autograd was off.
        self._spoilt = WeakIdKeyDictionary()  # Computed by a backward from hidden tensors.
        self._in_backward = False  # Whether a Function's backward is running.
        self._has_read_varying = False
        for tensor in operands:
            if tensor.requires_grad:
                self._varying[memory_of(tensor)] = True

    def faulty_backward(self, graph: Graph, run_backward: Callable[[], Any]) -> str | None:
        """The name of the first of the graph's Functions to return a spoilt gradient, if any."""
        faulty = []

        def before(received: Any) -> None:
            self._in_backward = True

        def after(name: str) -> Callable[[Any, Any], None]:
            def hook(produced: Any, received: Any) -> None:
                self._in_backward = False
                if any(memory_of(t) in self._spoilt for t in torch_api.tensors_in(produced)):
                    faulty.append(name)

            return hook

        with contextlib.ExitStack() as hooks, self:
            for node in graph.functions:
                hooks.enter_context(autograd_api.uncounted(node.register_prehook(before)))
                hooks.enter_context(autograd_api.uncounted(node.register_hook(after(node.name()))))
            run_backward()
        return next(iter(faulty), None)

    def dispatch(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        with torch_api.without_function_modes():
            sources = list(filter(is_inexact, torch_api.tensors_in((*args, *kwargs.values()))))
            written = torch_api.tensors_written(op, args, kwargs)
            targets = [
                memory_of(t) for t in (*torch_api.tensors_in(result), *written) if is_inexact(t)
            ]
            self._follow(op, sources, targets)
        return result

    def _follow(self, op: Any, sources: list[Tensor], targets: list[Any]) -> None:
        name = op.overloadpacket.__name__.removesuffix("_")
        is_step = name in _STEPS or (name == "sgn" and not sources[0].is_complex())
        if is_step or takes_only_a_type(name):
            for marks in (self._varying, self._hidden, self._spoilt):
                for target in targets:  # An in-place step overwrites what was marked.
                    marks.pop(target, None)
            return
        varying = [t for t in sources if memory_of(t) in self._varying]
        is_hidden = is_spoilt = False
        if autograd_api.in_function_forward():
            is_hidden = any(t.requires_grad or memory_of(t) in self._hidden for t in varying)
            self._has_read_varying |= is_hidden
            if (
                torch_api.traits_of(op).introduces_tensor
                and self._uses_numpy
                and self._has_read_varying
            ):
                varying, is_hidden = sources, True
        elif self._in_backward:
            self._has_read_varying = False
            is_tracking = torch.is_grad_enabled() and name != "detach"
            is_hidden = not is_tracking and any(t.requires_grad for t in varying)
            is_spoilt = not op.is_view and (is_hidden or any(map(self._lacks_history, varying)))
        else:
            self._has_read_varying = False
        is_spoilt |= any(memory_of(t) in self._spoilt for t in sources)
        for target in targets:
            if varying:
                self._varying[target] = True
            if is_hidden:
                self._hidden[target] = True
            if is_spoilt:
                self._spoilt[target] = True

    def _lacks_history(self, tensor: Tensor) -> bool:
        """A Function's own inputs and outputs may share hidden memory, but they have a history."""
        return memory_of(tensor) in self._hidden and tensor.grad_fn is None
