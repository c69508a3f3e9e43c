"""What one watched run of a function showed. `policy.py` says what follows from it."""

import dataclasses
from typing import Any

from torch import Generator, Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Observations:
    # It ran on tensors without data. It cannot have branched on the data, so every call does this.
    covers_every_path: bool = False
    device_type: str = "cpu"  # On another kind of device, it may take other paths and kernels.

    # Its arguments, by their index.
    written_inputs: frozenset[int] = frozenset()
    kept_inputs: frozenset[int] = (
        frozenset()
    )  # It still referred to their memory after it returned.

    # What it closes over.
    closed_over: tuple[Tensor, ...] = ()
    written_closed_over: tuple[Tensor, ...] = ()
    generators: tuple[Generator, ...] = ()
    rebinds_state: bool = False  # It replaces values that others see, if only while it runs.
    stores_tensors: bool = False  # It leaves tensors of its own there.
    changed: tuple[str, ...] = ()  # The labels of all that it changes, a cache included.
    own_places: frozenset[Any] = frozenset()  # The `Place` of each change that outlasts a call.

    # State that JAX cannot see. Each string is a label for a warning, such as "net.cache".
    effect: str | None = None  # A change for which each call, and each row, must really run.
    filled_once: str | None = None  # The first call fills in this, and later calls leave it.
    carried_state: str | None = None  # One call changes this, and that can affect the next.
    state_is_reset: bool = False  # That state is a module's, which `wrap_module` resets.
    stores_derivative: bool = False  # It leaves values there that have a derivative.
    lost_argument_change: str | None = None  # It changes this argument and does not return it.
    # The paths, in `(args, kwargs)`, of the containers that it changes and does return.
    updated_arguments: frozenset[tuple[Any, ...]] = frozenset()
    weight_caches: tuple[str, ...] = ()  # A module fills these from its parameters alone.
    shared_cache: str | None = None  # It reads one from an earlier call, which is not reset.
    computed_earlier: str | None = None  # A module reads such a cache, from before it was wrapped.
    # The key of a weight of the original module that it reads, and the label of the way there.
    original_weight: tuple[str, str] | None = None
    # Where it leaves tensors that depend on the call, and where it reads any. See `handovers.py`.
    leaves_at: tuple[tuple[Any, str], ...] = ()
    reads_at: frozenset[Any] = frozenset()
    # Tensor attributes that it replaces only until the call ends, or not at all if it is fused.
    not_replaced: tuple[tuple[Tensor, str], ...] = ()
    not_undone: str | None = None  # This changed during the trial run, and was left so.
    host_generator: str | None = None  # It draws from this generator of Python's or NumPy's.

    # Random numbers.
    draws: bool = False
    uses_global_generator: bool = False  # It seeds or rewinds that, or one that it closes over.

    # Autograd.
    differentiates: bool = False  # It uses autograd itself.
    uses_func_transforms: bool = False  # `torch.func.grad` and its kind.
    reads_requires_grad: bool = False  # Its own code asks whether a tensor requires a gradient.

    # Its operators.
    compiled: bool = False  # It calls something that `torch.compile` made.
    creates_tensors: bool = False  # It makes tensors without naming a device.
    uses_cuda_graphs: bool = False  # Its compiled code was asked to replay its kernels.
    has_custom_operator: bool = False  # One that is not part of torch.
    has_attention: bool = False
    has_first_order_kernel: bool = False  # One of those in `_modes/higher_order.py`.
    has_wrong_vmap_gradient: bool = False  # One that `torch.vmap` differentiates wrongly.
    leaves_torch: bool = False  # It hands a value that it computed to NumPy or other code.
    reads_sizes: bool = False  # It takes something from the data that could become a shape.
    # Each pair is an operator call that makes a large result, and the index of that result.
    large_results: tuple[tuple[Any, int], ...] = ()
