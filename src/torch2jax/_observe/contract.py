"""Says so when a function breaks the contract on state, which is in docs/state.md.

A call should be a function of its arguments, its key, and the current values of what it closes
over. Each message names what else the function depends on or changes, and the remedy.
"""

from .._base.warn import warn_once
from .._program.function import Function
from .._program.observations import Observations
from .._program.operand import Role
from .._program.signature import Inputs
from ..errors import ContractError, DerivativeWarning, RandomnessWarning, StateWarning
from . import handovers

_IF_HARMLESS = "If it is a library's memo or counter, and affects no result, pass assume_pure=True."


def check(inputs: Inputs, seen: Observations) -> None:
    """Reports what can differ from plain torch even in an eager call."""
    function = inputs.function
    name = function.name
    if function.module is not None:
        _check_module(inputs, seen)
    handovers.check_lost_writes(function, seen)
    if seen.host_generator:
        message = (
            f"{name} draws random numbers from {seen.host_generator}, which rng= does not seed. "
            "JAX may merge or repeat calls, so a value and its gradient can come from different "
            "draws. Draw with torch and pass rng=, or draw outside and pass the result in."
        )
        warn_once(function, message, RandomnessWarning, topic="host")
    if seen.lost_argument_change:
        message = (
            f"{name} changes its argument {seen.lost_argument_change}, but it works on a copy, so "
            "the caller never sees the change. Return the new value, or change a clone."
        )
        warn_once(function, message, StateWarning, topic="argument")
    if seen.not_undone:
        message = (
            f"{seen.not_undone} changed during the trial run that found {name}'s result shapes, "
            "and could not be put back: it is an iterator, or other threads can change it "
            f"too. If {name} changes it, it is now ahead of where it should be. Pass "
            "output_shapes= to avoid the trial, and has_side_effect=True so that each call runs. "
            "If the change is harmless, pass assume_pure=True."
        )
        warn_once(function, message, StateWarning, topic="trial")


def _check_module(inputs: Inputs, seen: Observations) -> None:
    """`wrap_module` promises a pure function of its weights and its key."""
    function = inputs.function
    assert function.module is not None
    if seen.draws and not inputs.is_seeded:
        raise function.missing_key(needed_by="JAX")
    if blank := [tuple(t.shape) for t in seen.closed_over if t.is_meta]:
        raise ContractError(
            f"{function.name} uses a tensor of shape {blank[0]} that is on the meta device, and is "
            "neither a parameter nor a buffer, so it has no values. Make it on the CPU, or "
            "register it as a buffer."
        )
    if seen.original_weight:
        key, label = seen.original_weight
        raise ContractError(
            f"{function.name} reaches the original module's {key!r} through a global, a helper "
            f"object or a stored view ({label}), so it would ignore the value that it is given. If "
            "that lies in a cache, clear it before you wrap the module. Otherwise reach the weight "
            "through the module in each call: `self`, or a hook's first argument."
        )
    for index in sorted(seen.written_inputs):
        if inputs.operands[index].role is Role.PARAMETER:
            message = (
                f"{function.name} writes to {inputs.operands[index].label}, but apply returns only "
                "the state, so the write is lost. If that initialises it from data, call the "
                "module once in torch before wrapping it. Otherwise move it to the state."
            )
            warn_once(function, message, StateWarning, topic="parameter")
    if seen.computed_earlier and not seen.shared_cache:
        message = (
            f"{function.name} reads {seen.computed_earlier}, which was computed from trainable "
            "tensors before the module was wrapped. It does not follow params, and passes no "
            "gradient to them. Clear that cache before you wrap the module."
        )
        warn_once(function, message, StateWarning, topic="stale")
    if seen.shared_cache:
        message = (
            f"{function.name} keeps {seen.shared_cache}, which it computes from params, in an "
            "object that all calls share. Later calls then ignore their own params, and pass no "
            "gradient to them. Turn that cache off, or keep it in an attribute of a module."
        )
        warn_once(function, message, StateWarning, topic="shared cache")
    if seen.carried_state and seen.state_is_reset:
        message = (
            f"{function.name} changes {seen.carried_state}, which is neither a parameter nor a "
            "buffer, so it is reset after each call, and later calls can differ from torch's. "
            "Make it a buffer, with a tensor as its first value. If it is a cache of what the "
            f"weights give, the results are right. {_IF_HARMLESS}"
        )
        warn_once(function, message, StateWarning, topic="attribute")


def warn_of_state(function: Function, seen: Observations, transformations: set[str]) -> None:
    """A function with state is right while each call runs once and in order, as eager ones do."""
    name, state = function.name, seen.carried_state
    if state is None or seen.state_is_reset:
        return
    remedy = "Pass that state in as an argument and return the new value"
    if function.module is not None:
        remedy = "Make that state a buffer"
    cuts_path = "derivative" in transformations and seen.stores_derivative
    if cuts_path:
        message = (
            f"{name} changes {state}, and keeps tensors from one call to the next. If a later call "
            f"uses them, JAX cannot see that path, and derivatives leave it out. {remedy}, or wrap "
            f"the whole loop as one function. {_IF_HARMLESS}"
        )
        warn_once(function, message, DerivativeWarning, topic="carried")
    if "recomputation" in transformations:
        message = (
            f"{name} changes {state}, and its derivative had to run it again, from the changed "
            f"state. {remedy}. {_IF_HARMLESS}"
        )
        warn_once(function, message, StateWarning, topic="recomputed")
    elif "trace" in transformations and not (cuts_path or function.options.has_side_effect):
        message = (
            f"{name} changes {state} from call to call, but under a transformation JAX may drop, "
            f"merge, reorder or repeat calls. {remedy}, or wrap the whole loop as one function. "
            "wrap_module carries a module's buffers. If each call only has to run once, pass "
            f"has_side_effect=True. {_IF_HARMLESS}"
        )
        warn_once(function, message, StateWarning, topic="carried")


def warn_of_changed_closure(function: Function, label: str) -> None:
    message = (
        f"{label} has changed since {function.name} was called, and its derivative had to run it "
        "again, with the new value. Wait for the derivative before you change that."
    )
    warn_once(function, message, StateWarning, topic="recomputed")
