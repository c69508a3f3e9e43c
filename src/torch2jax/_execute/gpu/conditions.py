"""What a CUDA graph takes for granted. A replay runs kernels, and nothing else of the function."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _core
from ..._compat import cuda_api, torch_api
from ..._devices import replicas
from ..._observe.closure import LARGE_ARRAY
from ..._observe.learned import learned
from ..._program.task import Task
from .. import retry

Check = tuple[Callable[[Any], Any], Any, Any]  # Passes if `function(argument) == value`.


def obstacle(task: Task) -> str | None:
    """Why a replay could not stand in for a call, as far as the observed call has shown."""
    signature, known = task.signature, learned[task.signature]
    policy, seen = known.policy, known.observations
    if torch.version.hip or torch.cuda.get_allocator_backend() != "native":
        return "only CUDA with torch's default allocator is supported"
    if not retry.may_repeat(signature):
        return "it has a side effect, which a replay would leave out"
    if replicas.replicas_of[signature.function].has_scripts:
        return "a change to a TorchScript module could not be noticed"
    if known.unwatched is not None:
        return f"{known.unwatched} keeps changing, and a graph would freeze its value"
    for array in known.watch.closure.host_arrays() if known.watch else ():
        if array.value.nbytes > LARGE_ARRAY:
            return f"the NumPy array {array.label()} is too large to check before each replay"
    if seen is not None and seen.host_generator:
        return f"it draws from {seen.host_generator}, on the host"
    if (
        policy.seed_global_generator
        or policy.shared_generators
        or (policy.compiled and policy.needs_key)
    ):
        return "it needs torch's own generators, as compiled or checkpointed dropout does"
    if policy.uses_cuda_graphs:
        return "torch.compile already makes CUDA graphs of it"
    return None


def closed_over(task: Task) -> list[Tensor]:
    """The closure's tensors that operators read, and all on a GPU, which Triton reads unseen."""
    known = learned[task.signature]
    holders = known.watch.closure.holders_of(Tensor) if known.watch else ()
    named = [holder.value for holder in holders if holder.named and holder.value.is_cuda]
    return list({id(tensor): tensor for tensor in (*known.policy.closed_over, *named)}.values())


def layouts(task: Task) -> list[tuple[Tensor, list[int]]]:
    """Where the closure's tensors are. Before torch 2.10 this is empty, and `checks` has that."""
    return [(t, layout) for t in closed_over(task) if (layout := _core.layout_of(t)) is not None]


def checks(
    task: Task, device: torch.device, on_host: Iterable[torch.UntypedStorage]
) -> tuple[Check, ...]:
    """What must stay as it is now, beside the Python objects that the closure's `Watch` covers.

    A graph reads a GPU's tensors by address, so their values may change. It has the values of the
    host's tensors built in. `on_host` is the host's memory that operators read during the capture.
    """
    known = learned[task.signature]
    # The handler orders a replay only with XLA's stream, and leaves other callers to the runner.
    probes = cuda_api.setting_probes(device.index)
    for tensor in closed_over(task):
        if _core.layout_of(tensor) is None and torch_api.storage_of(tensor) is not None:
            probes += [(Tensor.data_ptr, tensor), (Tensor.size, tensor), (Tensor.stride, tensor)]
    elsewhere = [tensor for tensor in known.policy.closed_over if tensor.device != device]
    probes += replicas.replicas_of[task.signature.function].probes(elsewhere)
    for storage in on_host:
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        probes += [(Tensor.data_ptr, whole), *replicas.value_probes(whole)]
    arrays = known.watch.closure.host_arrays() if known.watch else ()
    probes += [(np.ndarray.tobytes, array.value) for array in arrays]
    return tuple((function, argument, function(argument)) for function, argument in probes)


def agree(replayed: list[Tensor], expected: list[Tensor], dtypes: set[torch.dtype]) -> bool:
    """Whether results are the same. `dtypes` are those that their kernels computed in.

    Kernels that add with atomics round differently in each run. So a result may be off by a few
    digits of its largest element, and one that is all rounding error by an ulp of any result.
    """
    inexact = [d for d in dtypes if d.is_floating_point and d.itemsize > 1]
    eps = max(torch.finfo(dtype).eps for dtype in (torch.float64, *inexact))
    pairs = []
    for got, want in zip(replayed, expected, strict=True):
        want = want.detach().to_dense().to(got.device, got.dtype)
        if got.is_complex():
            got, want = torch.view_as_real(got), torch.view_as_real(want.resolve_conj())
        if got.is_floating_point() and got.numel():
            wide = torch.float64 if got.dtype == torch.float64 else torch.float32
            pairs.append((got.to(wide), want.to(wide)))
        elif not torch.equal(got, want):
            return False
    sizes = [want.nan_to_num(0, 0, 0).abs().max().item() for _, want in pairs]
    floor = eps * max(sizes, default=0)
    return all(
        torch.allclose(got, want, rtol=0, atol=eps ** (2 / 3) * size + floor, equal_nan=True)
        for (got, want), size in zip(pairs, sizes, strict=True)
    )
