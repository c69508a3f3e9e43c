"""torch's symbols for sizes that depend on data, such as the length of `x[x > 0]`.

A tensor's shape holds such a size as a `SymInt`. Our graphs hold the SymPy expression inside it,
which can be compared and hashed without asking for its value.
"""

from collections.abc import Callable, Mapping
from typing import Any

import sympy  # type: ignore[import-untyped]  # torch requires it.
import torch
from torch.fx.experimental import symbolic_shapes

Expression = sympy.Basic
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def plain(number: Any) -> Any:
    """A Python number as it is, and a symbolic one as its expression."""
    return evaluated(number.node.expr, {}) if isinstance(number, SYMBOLIC) else number


def evaluated(expression: Any, sizes: Mapping[Any, int]) -> Any:
    """Puts in the values of symbols. If no symbol is left, the result is a Python number."""
    if expression in sizes:
        return sizes[expression]
    result = expression.xreplace({symbol: sympy.Integer(n) for symbol, n in sizes.items()})
    if result.free_symbols:
        return result
    if result in (sympy.true, sympy.false):
        return bool(result)
    return int(result) if result.is_Integer else float(result)


def allow_in(fake_mode: Any, on_branch: Callable[[], None]) -> None:
    """From now on, fake kernels make symbols. `on_branch` runs if code needs one's value."""

    class Symbols(symbolic_shapes.ShapeEnv):
        def _make_data_dependent_error(self, *args: Any, **kwargs: Any) -> Any:
            on_branch()
            return super()._make_data_dependent_error(*args, **kwargs)

    fake_mode.shape_env = Symbols(allow_scalar_outputs=False)


def assumptions(fake_mode: Any) -> list[Any]:
    """What fake kernels took for granted, such as that two summands have the same length."""
    groups = fake_mode.shape_env.deferred_runtime_asserts.values() if fake_mode.shape_env else ()
    return [assertion.expr for group in groups for assertion in group]
