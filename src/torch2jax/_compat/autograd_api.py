"""torch's private API for running autograd and `vmap` with little Python, and for watching them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch import vmap as _vmap
from torch.utils.hooks import RemovableHandle

_C: Any = torch._C
_run_backward = torch.autograd.Variable._execution_engine.run_backward

# Goes up by one for each autograd node that this thread makes.
nodes_made: Callable[[], int] = _C._autograd._get_sequence_nr


_our_hooks = 0


def hooks_made() -> int:
    """Changes whenever any thread registers a hook on a tensor, a node or a module."""
    return RemovableHandle.next_id - _our_hooks


def uncounted(handle: RemovableHandle) -> RemovableHandle:
    """Leaves a hook that only watches out of `hooks_made`."""
    global _our_hooks
    _our_hooks += 1
    return handle


def gradients(
    roots: tuple[Tensor, ...], seeds: tuple[Tensor, ...], leaves: tuple[Tensor, ...], on_host: bool
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad` with `allow_unused`, less the Python that checks its arguments."""
    if on_host:
        return _run_backward(roots, seeds, False, False, leaves, True, False)
    with torch.autograd.set_multithreading_enabled(False):  # Stay on this thread and its stream.
        return _run_backward(roots, seeds, False, False, leaves, True, False)


def saved_by(nodes: Iterable[Any]) -> list[Any] | None:
    """A handle on each tensor that the `nodes` have saved, or None if some may be out of reach.

    A handle has the tensor as `data`, an `unpack_hook`, and `register_hooks(pack, unpack)`.
    """
    if not hasattr(_C._autograd.SavedTensor, "unpack_hook"):  # torch is too old.
        return None
    handles: list[Any] = []
    for node in nodes:
        node_type: Any = type(node)
        names = _saved_attributes(node_type)
        if names is None:
            return None
        for name in names:
            try:
                saved = getattr(node, name)
            except RuntimeError:  # It is part of an older graph, which has been used up.
                return None
            handles += saved if type(saved) is tuple else (saved,)
    return handles


@functools.cache
def _saved_attributes(node_type: type) -> tuple[str, ...] | None:
    """None for a node that wraps another, or that Python has no class for."""
    if node_type.__name__ in ("CopySlices", "CppFunction"):
        return None
    return tuple(name for name in dir(node_type) if name.startswith("_raw_saved_"))


def in_function_forward() -> bool:
    """Whether this thread is in the `forward` of an `autograd.Function`.

    That switches off both modes of differentiation, whereas `no_grad` leaves forward mode on.
    """
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_fresh_leaf(tensor: Tensor) -> bool:
    """Whether a graph starts at `tensor`. A view made under `no_grad` only looks as if one did."""
    return tensor.requires_grad and not tensor._is_view() and tensor.is_leaf


def vmapped(
    function: Callable[[Sequence[Tensor]], Sequence[Tensor]],
    mask: Sequence[bool],
    operands: Sequence[Tensor],
) -> list[Tensor]:
    """`torch.vmap` over axis 0 of the operands in `mask`, less the Python that handles trees."""
    _vmap.lazy_load_decompositions()
    functorch, size = _C._functorch, operands[mask.index(True)].shape[0]
    level = functorch._vmap_increment_nesting(size, "error")
    try:
        rows = [
            functorch._add_batch_dim(tensor, 0, level) if is_mapped else tensor
            for tensor, is_mapped in zip(operands, mask, strict=True)
        ]
        return [functorch._remove_batch_dim(t, level, size, 0) for t in function(rows)]
    finally:
        functorch._vmap_decrement_nesting()
