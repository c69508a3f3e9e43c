"""Matrix products."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._compat import torch_fx as compat
from .arrays import PRECISIONS, cast, compute_dtype, conj
from .table import Op, rule


def precision(dtype: Any) -> Any:
    """torch's setting is about float32 alone."""
    return PRECISIONS[
        compat.matmul_precision() if dtype in (np.float32, np.complex64) else "highest"
    ]


def product(a: Array, b: Array) -> Array:
    """Half-precision operands stay so, for the tensor cores, and the sum is in float32."""
    total = compute_dtype(a.dtype)
    return jnp.matmul(a, b, precision=precision(a.dtype), preferred_element_type=total)


def contraction(subscripts: str, a: Array, b: Array) -> Array:
    total = compute_dtype(a.dtype)
    return jnp.einsum(subscripts, a, b, precision=precision(a.dtype), preferred_element_type=total)


def _added(op: Op, bias: Array, term: Array, beta: Any, alpha: Any) -> Array:
    term = term if alpha == 1 else term * op.promote(alpha)
    if beta == 0:  # A NaN in the bias is then ignored.
        return term
    return term + (op.promote(bias) if beta == 1 else op.promote(bias) * op.promote(beta))


rule("mm bmm mv dot", complex_too=True)(lambda op, a, b: product(a, b))
rule("vdot", complex_too=True)(lambda op, a, b: product(conj(a), b))
rule("_int_mm")(lambda op, a, b: product(cast(a, np.int32), cast(b, np.int32)))


@rule("addmm addmv baddbmm", complex_too=True)
def _addmm(op: Op, bias: Array, a: Array, b: Array, beta: Any, alpha: Any) -> Array:
    return _added(op, bias, product(a, b), beta, alpha)


@rule("addbmm", complex_too=True)
def _addbmm(op: Op, bias: Array, a: Array, b: Array, beta: Any, alpha: Any) -> Array:
    return _added(op, bias, contraction("bij,bjk->ik", a, b), beta, alpha)


@rule("_trilinear", complex_too=True)
def _trilinear(op: Op, a: Array, b: Array, c: Array, *dims: Any) -> Array:
    """Behind `bilinear`. The lists give the axes that each operand lacks, and those to sum over."""
    rank = a.ndim + len(dims[0])
    labels = [[k for k in range(rank) if k not in [d % rank for d in named]] for named in dims[:4]]
    return jnp.einsum(
        *(a, labels[0], b, labels[1], c, labels[2], labels[3]),
        precision=precision(a.dtype),
        preferred_element_type=op.compute_dtype,
    )
