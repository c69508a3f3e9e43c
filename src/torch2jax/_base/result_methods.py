"""Explains why a method of a result object fails.

A result such as a distribution keeps its class, but holds JAX arrays in place of tensors. Its
methods are torch code, so most of them then fail with an error that seems to come from nowhere.

The methods are wrapped where they are defined, and do what they did before. Nothing less would do:
a subclass would be another pytree to JAX, and a copy of the object would take wrappers that were
stored on the instance with it, still bound to the old one.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import jax

from . import trees

_explained: set[type] = set()


def explain_methods(cls: type) -> None:
    for base in cls.__mro__:
        if base not in _explained:
            _explained.add(base)
            for name, value in list(vars(base).items()):
                if type(value) is types.FunctionType and not name.startswith("_"):
                    setattr(base, name, _with_advice(value))


def _with_advice(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def explained(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except (AttributeError, TypeError, ValueError) as error:
            is_new = not any("torch2jax returned" in n for n in getattr(error, "__notes__", ()))
            if is_new and trees.holds(self, (jax.Array,)):
                error.add_note(
                    f"This {type(self).__name__} holds JAX arrays, as torch2jax returned it, but "
                    "its methods are torch code. Call the method inside the wrapped function and "
                    f"return tensors, or wrap it: torch2jax(lambda r: r.{method.__name__}(...))(r)."
                )
            raise

    return explained
