"""The precautions that a function's calls take.

Each precaution costs time, so a call takes only those that the function was seen to need. This is
the one place that decides, and the code that runs a call reads only the `Policy`.
"""

import dataclasses
from typing import Any

from torch import Generator, Tensor

from .._base.options import Options
from .observations import Observations


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """The defaults are for a function that has not been seen to run."""

    observe: bool = True  # The call is watched, in place of a trial run.
    has_one_path: bool = False  # The function cannot branch on data, so all calls are alike.

    # Arguments lie in XLA's memory, so the function may neither write to them nor keep them.
    copied_inputs: frozenset[int] | None = None  # None for all of them.
    write_in_place: bool = False  # An input that XLA lets the function write to needs no copy.
    copy_state: bool = True  # A module may update its buffers on a path that was not seen.
    parameters_require_grad: bool = True  # Even when JAX asks for no derivative.

    # The closure.
    take_turns: bool = True  # Calls must not overlap.
    # Calls did overlap until the closure changed, so some may be waiting for each other.
    has_overlapped: bool = False
    closed_over: tuple[Tensor, ...] = ()  # Tensors that need replicas on other devices.
    written_closed_over: tuple[Tensor, ...] = ()  # Tensors whose replicas must be copied home.
    carries_state: bool = False  # One more run could change what later calls return.
    remembers: bool = False  # One call may read a tensor that an earlier one left.
    place_new_tensors: bool = True  # The function may make tensors without naming a device.

    # Random numbers.
    may_draw: bool = True
    may_run_extensions: bool = True  # Extensions may draw from a GPU's global generator unseen.
    needs_key: bool = False  # The function is known to draw, so a derivative needs `rng=`.
    seed_global_generator: bool = False  # The key seeds torch's generator, not a private one.
    shared_generators: tuple[Generator, ...] = ()  # Closed-over generators, which follow the key.

    # Autograd.
    no_grad: bool = False  # A plain call would otherwise build a graph that nothing uses.
    keep_graph: bool = True  # The graph of a forward call can be kept for the backward call.
    graph_serves_any_order: bool = False  # The kept graph can go backward more than once.
    check_constant_backward: bool = False  # A hand-written backward may compute outside torch.
    compiled: bool = False  # torch cannot compose compiled code with everything.
    uses_cuda_graphs: bool = False  # torch.compile's graphs allow neither a key nor several GPUs.
    has_attention: bool = False  # Attention's CPU kernel has no rule for `torch.vmap`.

    # Each of these is None, or the reason why `vmap` needs a call for each row.
    loop_always: str | None = None
    loop_for_derivatives: str | None = None
    loop_with_parameters: str | None = None  # For a module that has trainable parameters.

    # Operator calls that write straight to XLA's buffer, each with the index of its result.
    direct_outputs: tuple[tuple[Any, int], ...] = ()


def policy(seen: Observations | None, options: Options) -> Policy:
    """`seen` is None until the function has been observed."""
    effects = "it has a side effect" if options.has_side_effect else None
    if seen is None:
        return Policy(loop_always=effects)

    remembers = seen.stores_tensors or bool(seen.written_closed_over or seen.kept_inputs)
    # Compiled code draws from the global generator, so it too needs that generator to itself.
    needs_global_generator = seen.uses_global_generator or (seen.compiled and seen.draws)
    # Inside `torch.vmap`, no tensor appears to require a gradient.
    asks = "it asks whether a tensor requires a gradient" if seen.reads_requires_grad else None
    wrong_gradient = None
    if seen.has_wrong_vmap_gradient:
        wrong_gradient = "torch.vmap gives one of its operators a wrong gradient"
    # Only a loop gives each row the draws and the effects of a call of its own.
    draws = "it draws random numbers" if seen.draws or seen.host_generator else None
    # An argument that is kept, though no change shows where, has gone to an object that is opaque.
    has_effect = seen.effect is not None or not (seen.stores_tensors or options.assume_pure)
    stores = "it changes what it closes over" if remembers and has_effect else None
    # An `out=` buffer is XLA's, so it must not be kept, and autograd and dynamo refuse one.
    can_write_directly = not (seen.compiled or remembers or seen.differentiates)

    return Policy(
        observe=False,
        has_one_path=seen.covers_every_path,
        copied_inputs=seen.written_inputs | seen.kept_inputs,
        write_in_place=not seen.kept_inputs,
        copy_state=not seen.covers_every_path,
        parameters_require_grad=seen.reads_requires_grad or seen.differentiates,
        take_turns=seen.rebinds_state or bool(seen.written_closed_over) or needs_global_generator,
        closed_over=seen.closed_over,
        written_closed_over=seen.written_closed_over,
        carries_state=seen.carried_state is not None and not seen.state_is_reset,
        remembers=remembers,
        place_new_tensors=seen.creates_tensors or not seen.covers_every_path,
        may_draw=seen.draws or seen.uses_global_generator or not seen.covers_every_path,
        may_run_extensions=seen.has_custom_operator or not seen.covers_every_path,
        needs_key=seen.draws,
        seed_global_generator=seen.uses_global_generator,
        shared_generators=seen.generators,
        no_grad=not seen.differentiates and any(t.requires_grad for t in seen.closed_over),
        # `torch.func`'s transforms refuse to run under the hooks that let a graph outlive its call.
        keep_graph=not seen.uses_func_transforms,
        graph_serves_any_order=seen.covers_every_path
        and not (seen.has_attention or seen.has_first_order_kernel or seen.compiled),
        check_constant_backward=seen.leaves_torch,
        compiled=seen.compiled,
        uses_cuda_graphs=seen.uses_cuda_graphs,
        has_attention=seen.has_attention,
        loop_always=effects or draws or stores,
        loop_for_derivatives=asks or wrong_gradient,
        loop_with_parameters=asks,
        direct_outputs=seen.large_results if can_write_directly else (),
    )
