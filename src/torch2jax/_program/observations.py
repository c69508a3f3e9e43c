"""What one watched run of a function showed. `policy.py` says what follows from it."""

import dataclasses
from typing import Any

from torch import Generator, Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Observations:
    # The run had no data. So the function cannot have branched on data, and all calls are alike.
    covers_every_path: bool = False
    device_type: str = "cpu"  # Another kind of device may bring other paths and kernels.

    # The arguments, by index.
    written_inputs: frozenset[int] = frozenset()
    kept_inputs: frozenset[int] = frozenset()  # Something held their memory after the run.

    # The closure.
    closed_over: tuple[Tensor, ...] = ()
    written_closed_over: tuple[Tensor, ...] = ()
    generators: tuple[Generator, ...] = ()
    rebinds_state: bool = False  # The run replaced values that other calls see, if only briefly.
    stores_tensors: bool = False  # The run left tensors of its own in the closure.
    changed: tuple[str, ...] = ()  # The label of each change, even of one to a cache.
    own_places: frozenset[Any] = frozenset()  # The `Place` of each change that outlasts a call.

    # State that JAX cannot see. Each string is a label for a warning, such as "net.cache".
    effect: str | None = None  # A change for which each call, and each row, must really run.
    filled_once: str | None = None  # A blank that the first call fills, and later calls leave.
    carried_state: str | None = None  # A change by one call that can affect the next.
    state_is_reset: bool = False  # `carried_state` lies in a module that `wrap_module` resets.
    stores_derivative: bool = False  # The closure is left with values that have a derivative.
    lost_argument_change: str | None = None  # An argument that is changed, and not returned.
    # The paths, in `(args, kwargs)`, of the containers that are changed and returned.
    updated_arguments: frozenset[tuple[Any, ...]] = frozenset()
    weight_caches: tuple[str, ...] = ()  # Caches that a module fills from its parameters alone.
    shared_cache: str | None = None  # A weight cache that is not reset, and that later calls read.
    computed_earlier: str | None = None  # A weight cache from before the module was wrapped.
    # A weight of the original module that the run read: its key, and the label of the way there.
    original_weight: tuple[str, str] | None = None
    # Where a call leaves tensors of its own, and where it reads any. See `handovers.py`.
    leaves_at: tuple[tuple[Any, str], ...] = ()
    reads_at: frozenset[Any] = frozenset()
    # Tensor attributes whose new values last only until the call ends. Fusion never sets them.
    not_replaced: tuple[tuple[Tensor, str], ...] = ()
    not_undone: str | None = None  # A change that the trial run could not take back.
    host_generator: str | None = None  # A generator of Python's or NumPy's that the run drew from.

    # Random numbers.
    draws: bool = False
    uses_global_generator: bool = False  # The run seeded or rewound a generator that others share.

    # Autograd.
    differentiates: bool = False  # The function uses autograd itself.
    uses_func_transforms: bool = False  # `torch.func.grad` and its kind.
    reads_requires_grad: bool = False  # The user's code asks whether a tensor requires a gradient.

    # Operators.
    compiled: bool = False  # The function calls something that `torch.compile` made.
    creates_tensors: bool = False  # The function makes tensors without naming a device.
    uses_cuda_graphs: bool = False  # `torch.compile` was asked to replay its kernels.
    has_custom_operator: bool = False  # An operator that is not part of torch.
    has_attention: bool = False
    has_first_order_kernel: bool = False  # A kernel that `_modes/higher_order.py` replaces.
    has_wrong_vmap_gradient: bool = False  # An operator that `torch.vmap` differentiates wrongly.
    leaves_torch: bool = False  # A computed value goes to NumPy, or to other code outside torch.
    reads_sizes: bool = False  # Something is taken from the data that could become a shape.
    # Each pair is an operator call that makes a large result, and the index of that result.
    large_results: tuple[tuple[Any, int], ...] = ()
