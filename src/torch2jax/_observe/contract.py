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

_IF_HARMLESS = "If it is a library's memo or counter, and affects no result, pass assume_pure=True."
# By topic. `name` is the function's, and `label` says how the user would write the state.
_MESSAGES = {
    "host": "{name} draws random numbers from {label}, which rng= does not seed. JAX may merge or "
    "repeat calls, so a value and its gradient can come from different draws. Draw with torch and "
    "pass rng=, or draw outside and pass the result in.",
    "other numbers": "{name} has taken a path that needs {label}, as a checkpoint does. From now "
    "on a key may give other numbers than it gave before, even to a backward pass that is still to "
    "come. Pass examples that take that path.",
    "argument": "{name} changes its argument {label}, but it works on a copy, so the caller never "
    "sees the change. Return the new value, or change a clone.",
    "trial": "{label} changed during the trial run that found {name}'s result shapes, and could "
    "not be put back: it is an iterator, or other threads change it too. If {name} changes it, it "
    "is now ahead of where it should be. Pass output_shapes= to avoid the trial, and "
    "has_side_effect=True so that each call runs. If the change is harmless, pass "
    "assume_pure=True.",
    "parameter": "{name} writes to {label}, but apply returns only the state, so the write is "
    "lost. If that initialises it from data, call the module once in torch before wrapping it. "
    "Otherwise move it to the state.",
    "stale": "{name} reads {label}, which was computed from trainable tensors before the module "
    "was wrapped. It does not follow params, and passes no gradient to them. Clear that cache "
    "before you wrap the module.",
    "shared cache": "{name} keeps {label}, which it computes from params, in an object that all "
    "calls share. Later calls then ignore their own params, and pass no gradient to them. Turn "
    "that cache off, or keep it in an attribute of a module.",
    "attribute": "{name} changes {label}, which is neither a parameter nor a buffer, so it is "
    "reset after each call, and later calls can differ from torch's. Make it a buffer, with a "
    "tensor as its first value. If it is a cache of what the weights give, the results are right. "
    + _IF_HARMLESS,
    "kept tensors": "{name} changes {label}, and keeps tensors from one call to the next. If a "
    "later call uses them, JAX cannot see that path, and derivatives leave it out. {remedy}, or "
    "wrap the whole loop as one function. " + _IF_HARMLESS,
    "recomputed": "{name} changes {label}, and its derivative had to run it again, from the "
    "changed state. {remedy}. " + _IF_HARMLESS,
    "carried": "{name} changes {label} from call to call, but under a transformation JAX may drop, "
    "merge, reorder or repeat calls. {remedy}, or wrap the whole loop as one function. wrap_module "
    "carries a module's buffers. If each call only has to run once, pass has_side_effect=True. "
    + _IF_HARMLESS,
    "changed since": "{label} has changed since {name} was called, and its derivative had to run "
    "it again, with the new value. Wait for the derivative before you change that.",
    "changed while tracing": "{name} closes over {label}, which changed after the call was traced. "
    "The function runs later, so it will see the new value. If it reads that value, pass it as an "
    "argument instead, or use wrap_module for a module's weights.",
}
_CATEGORIES = {
    "host": RandomnessWarning,
    "other numbers": RandomnessWarning,
    "kept tensors": DerivativeWarning,
}


def warn(function: Function, topic: str, label: str | None) -> None:
    """Gives the warning on `topic`, once for each function, unless there is no `label`."""
    if label:
        remedy = "Pass that state in as an argument and return the new value"
        if function.module is not None:
            remedy = "Make that state a buffer"
        message = _MESSAGES[topic].format(name=function.name, label=label, remedy=remedy)
        warn_once(function, message, _CATEGORIES.get(topic, StateWarning), topic)


def check(inputs: Inputs, seen: Observations) -> None:
    """Reports what can differ from plain torch even in an eager call."""
    if inputs.function.module is not None:
        _check_module(inputs, seen)
    warn(inputs.function, "host", seen.host_generator)
    warn(inputs.function, "argument", seen.lost_argument_change)
    warn(inputs.function, "trial", seen.not_undone)


def _check_module(inputs: Inputs, seen: Observations) -> None:
    """`wrap_module` promises a pure function of its weights and its key."""
    function = inputs.function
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
            warn(function, "parameter", inputs.operands[index].label)
    warn(function, "stale", None if seen.shared_cache else seen.computed_earlier)
    warn(function, "shared cache", seen.shared_cache)
    warn(function, "attribute", seen.carried_state if seen.state_is_reset else None)


def warn_of_state(function: Function, seen: Observations, transformations: set[str]) -> None:
    """A function with state is right while each call runs once and in order, as eager ones do."""
    state = None if seen.state_is_reset else seen.carried_state
    if cuts_path := "derivative" in transformations and seen.stores_derivative:
        warn(function, "kept tensors", state)
    if "recomputation" in transformations:
        warn(function, "recomputed", state)
    elif "trace" in transformations and not (cuts_path or function.options.has_side_effect):
        warn(function, "carried", state)
