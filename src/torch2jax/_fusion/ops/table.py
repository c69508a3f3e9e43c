"""The table of rules, and what a rule is told about its operator."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._base.dtypes import dtype_t2j
from ..._compat import torch_fx as compat
from ..._compat.torch_settings import Settings
from ..graph import Node, Value, find, replace
from .arrays import cast, compute_dtype, divided, widened

Function = TypeVar("Function", bound=Callable[..., Any])

_PRECISIONS = {
    "highest": lax.Precision.HIGHEST,
    "high": lax.Precision.HIGH,  # TF32 on a GPU, and three bfloat16 passes on a TPU.
    "medium": lax.Precision.DEFAULT,
}


class Hardware(NamedTuple):
    """What is certain about how the program will run. The defaults suit every platform."""

    is_cpu: bool = False
    is_gpu: bool = False
    may_use_cudnn: bool = False
    is_mapped: bool = False  # Whether a `vmap` lies around the rules.


class Origin(NamedTuple):
    """The operator that made an array, with the arrays that it read and made."""

    name: str
    operands: list[Array]
    results: list[Array | None]


@dataclasses.dataclass
class Op:
    """A rule's first argument. The rest are all of the operator's, in the order of its schema."""

    node: Node
    hardware: Hardware
    _key: Array | None
    _requirements: list[Array]
    _origins: Mapping[int, Origin]  # By the `id` of the array.

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the first output, as are the dtypes."""
        return self._first.shape

    @property
    def dtype(self) -> np.dtype:
        return dtype_t2j(self._first.dtype)

    @property
    def compute_dtype(self) -> np.dtype:
        return compute_dtype(self.dtype)

    @property
    def shapes(self) -> list[Any]:
        """Of each output. None marks one that is not wanted."""
        return [None if value is None else value.shape for value in self.node.outputs]

    @property
    def settings(self) -> Settings:
        return self.node.settings

    @property
    def key(self) -> Array:
        assert self._key is not None, f"{self.node.name} is not known to be random."
        return self._key

    @property
    def _first(self) -> Value:
        return next(value for value in self.node.outputs if value is not None)

    def promote(self, operand: Any) -> Array:
        """An operand in the dtype in which torch computes the result."""
        if isinstance(operand, Array):
            operand = cast(operand, self.dtype)
        return cast(operand, self.compute_dtype)

    def origin(self, operand: Array, name: str) -> Origin | None:
        """If the operator `name` made this operand. A rule may then have a quicker way."""
        found = self._origins.get(id(operand))
        return found if found is not None and found.name == name else None

    def divide(self, a: Array, b: Any) -> Array:
        return divided(a, b, self.hardware.is_cpu)

    def require(self, condition: Any) -> None:
        """States what torch checks at run time. Where it fails, the call's results are NaN."""
        self._requirements.append(jnp.all(condition))


def precision(setting: str, dtype: Any) -> lax.Precision:
    """torch's settings are about single precision alone."""
    return _PRECISIONS[setting if dtype in (np.float32, np.complex64) else "highest"]


class Rule(NamedTuple):
    function: Callable[..., Any]
    complex_too: bool
    when: Callable[[dict[str, Any]], bool] | None


RULES: dict[str, Rule] = {}


def rule(
    names: str,
    *,
    complex_too: bool = False,
    widen: bool = False,
    when: Callable[[dict[str, Any]], bool] | None = None,
) -> Callable[[Function], Function]:
    """Registers a function for the operators in `names`, such as "sum sum.dim_IntList".

    It applies to complex tensors only with `complex_too`, and only `when(arguments by name)` holds.
    With `widen`, it gets float32 for half precision. Its results are cast to torch's dtypes.
    """

    def register(function: Function) -> Function:
        def in_float32(op: Op, *arguments: Any) -> Any:
            return function(op, *replace(arguments, Array, widened))

        for name in names.split():
            assert name not in RULES, f"{name} has two rules."
            RULES[name] = Rule(in_float32 if widen else function, complex_too, when)
        return function

    return register


def pointwise(names: str, formula: Callable[..., Any], *, complex_too: bool = False) -> None:
    """Registers a formula whose tensors and numbers all take the result's dtype first."""

    def promoted(op: Op, *arguments: Any) -> Any:
        return formula(
            *(a if a is None or isinstance(a, str) else op.promote(a) for a in arguments)
        )

    rule(names, complex_too=complex_too)(promoted)


def find_rule(node: Node) -> Callable[..., Any] | None:
    found = RULES.get(node.name)
    if found is None:
        return None
    values = node.operands + find(node.outputs, Value)
    if not found.complex_too and any(value.dtype.is_complex for value in values):
        return None
    if found.when and not found.when(compat.named_arguments(node.op, node.args, node.kwargs)):
        return None
    return found.function
