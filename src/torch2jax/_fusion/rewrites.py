"""Operators that cannot be nodes as they are, in terms of ones that can.

A node sees only values. These operators also depend on strides, or write without saying so. Each
rewrite runs under the recorder, and returns None to leave the operator as it is.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat import torch_fx as compat
from .untraceable import Untraceable


def _batch_norm(op: Any, *arguments: Any) -> Any:
    running_mean, training = arguments[3], arguments[5]
    if training and running_mean is not None:
        return compat.operator("_native_batch_norm_legit")(*arguments)
    return None


def _as_strided_copy(op: Any, x: Tensor, *layout: Any) -> Tensor:
    return x.as_strided(*layout).clone(memory_format=torch.contiguous_format)


def _as_strided_scatter(op: Any, x: Tensor, part: Tensor, *layout: Any) -> Tensor:
    if x.untyped_storage().nbytes() != x.numel() * x.itemsize:
        raise Untraceable("uses as_strided_scatter on a part of a tensor")
    result = x.clone()
    result.as_strided(*layout).copy_(part)
    return result


# To save a copy, some releases of torch factorise the transpose of a matrix that is contiguous and
# real. Their backward formulas then expect those factors.


def _factorises_transpose(op: Any, a: Tensor) -> bool:
    return a.is_contiguous() and not a.is_complex() and _ever_factorises_transpose(op)


@functools.cache
def _ever_factorises_transpose(op: Any) -> bool:
    with compat.real_tensors():
        upper = torch.tensor([[2.0, 1.0], [0.0, 2.0]], dtype=torch.float32, device="cpu")
        results = op(upper, upper) if "solve" in op.name() else op(upper)
        return not any(torch.equal(result, upper) for result in results)


def _determinant(op: Any, a: Tensor) -> Any:
    if _factorises_transpose(op, a) and not a.mT.is_contiguous():
        return op(a.mT)
    return None


def _solve(op: Any, a: Tensor, b: Tensor, left: bool, check: bool) -> Any:
    if not _factorises_transpose(op, a):
        return None
    lu, pivots, info = torch.linalg.lu_factor_ex(a.mT, check_errors=check)
    vectors = b.dim() == 1 or b.shape == a.shape[:-1]
    x = torch.linalg.lu_solve(lu, pivots, b[..., None] if vectors else b, left=left, adjoint=True)
    return x[..., 0] if vectors else x, lu, pivots, info


REWRITES: dict[str, Callable[..., Any]] = {
    "native_batch_norm": _batch_norm,
    "as_strided_copy": _as_strided_copy,
    "as_strided_scatter": _as_strided_scatter,
    "_linalg_det": _determinant,
    "_linalg_slogdet": _determinant,
    "_linalg_solve_ex": _solve,
}
