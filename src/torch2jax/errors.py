"""Every error and warning class of torch2jax, for `except` clauses and warning filters.

An error that is raised inside a jitted computation crosses XLA as text, so it arrives as JAX's own
exception type, with the name of the class in its message.
"""

__all__ = [
    "ContractError",
    "DerivativeWarning",
    "MissingDerivative",
    "MissingKey",
    "NeedsValues",
    "PerformanceWarning",
    "RandomnessWarning",
    "StateWarning",
    "UntestedVersionWarning",
]


class ContractError(ValueError):
    """The function broke a rule of the bridge. `on_error="nan"` never hides one."""


class MissingKey(ContractError):
    """The function draws random numbers that must be repeatable, but the call has no `rng=`."""


class MissingDerivative(ContractError, NotImplementedError):
    """torch cannot differentiate an operator as often as JAX asked."""


class NeedsValues(TypeError, RuntimeError):
    """`j2t` was given a tracer. It is a `RuntimeError` too, as in wrap-torch2jax."""


class StateWarning(UserWarning):
    """The function has state that JAX cannot see, so its results may differ from plain torch's."""


class RandomnessWarning(StateWarning):
    """The function drew random numbers that no `rng=` key seeds."""


class DerivativeWarning(StateWarning):
    """A derivative may lack a term, because torch cannot see how a value was computed."""


class PerformanceWarning(UserWarning):
    """The result is right, but it took a path that is much slower than the usual one."""


class UntestedVersionWarning(RuntimeWarning):
    """This release of JAX or torch is untested, or it changed something that torch2jax uses."""
