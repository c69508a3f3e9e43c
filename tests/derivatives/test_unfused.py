"""Operators whose own kernels give wrong derivatives after the first backward pass."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import XLA_ERRORS, close, normal, tensor
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch2jax import torch2jax, wrap_module

ROWS = [[0, 2, 2], [1, 0, 2]]
OPERATORS = {
    "layer_norm": lambda x, w: F.layer_norm(x, (4,), w, w.flip(0)),
    "rms_norm": lambda x, w: F.rms_norm(x, (4,), w),
    "group_norm": lambda x, w: F.group_norm(x.mT, 2, w, w.flip(0)),
    "batch_norm": lambda x, w: F.batch_norm(x.mT, None, None, w, w.flip(0), training=True),
    "batch_norm in eval": lambda x, w: F.batch_norm(x.mT, w.new_ones(4), w.new_ones(4) * 2, w),
    "instance_norm": lambda x, w: F.instance_norm(x.mT, weight=w),
    "weight_norm": lambda x, w: torch._weight_norm(x[0].T, w[:, None], 0),
    "cdist": lambda x, w: torch.cdist(x[0], x[1] * w),
    "logcumsumexp": lambda x, w: (x * w).logcumsumexp(1),
    "select_scatter": lambda x, w: torch.select_scatter(x[0], w, 0, 1),
    "checkpointed": lambda x, w: checkpoint(F.layer_norm, x, (4,), w, use_reentrant=False),
}


def differences(f, z, step=1e-5):
    return np.stack([(f(z + step * e) - f(z - step * e)) / (2 * step) for e in np.eye(len(z))], -1)


@pytest.mark.parametrize("name", OPERATORS)
def test_derivatives_to_third_order_equal_finite_differences(name, x64):
    x, w = (tensor(normal(3, *shape)).double() for shape in ((2, 3, 4), (4,)))

    def fn(z):
        out = OPERATORS[name](x[0] + z[0] * x[1] + z[1] * x[2], w[0] + z[1] * w[1]).sin()
        return torch.stack([out.sum(), out.square().sum()])

    f, z = torch2jax(fn), np.array([0.1, -0.2])
    jacobian, hessian = jax.jit(jax.jacrev(f)), jax.jit(jax.hessian(f))
    close(jacobian(z), differences(lambda z: fn(torch.tensor(z)).numpy(), z))
    close(hessian(z), differences(jacobian, z))
    close(jax.jit(jax.jacrev(jax.jacfwd(f)))(z), hessian(z))
    close(jax.jit(jax.jacrev(jax.hessian(f)))(z), differences(hessian, z), 1e-4)
    close(jax.jit(jax.vmap(jax.grad(lambda z: f(z)[0])))(z[None])[0], jacobian(z)[0])


@pytest.mark.parametrize(
    "lookup",
    [
        lambda w, sparse: F.embedding(torch.tensor(ROWS), w, sparse=sparse),
        lambda w, sparse: torch.gather(w, 0, torch.tensor(ROWS), sparse_grad=sparse),
    ],
)
def test_sparse_gradients_equal_dense_ones(lookup):
    f, w = torch2jax(lambda w, sparse: lookup(w, sparse).sin().sum()), normal(3, 3)
    each = lambda g: lambda w: jax.vmap(jax.grad(g))(w[None])
    for transform in (jax.grad, jax.jacfwd, jax.hessian, each):
        close(*(transform(lambda w, s=sparse: f(w, s))(w) for sparse in (True, False)))


def test_spelt_out_norms_keep_their_dtype_and_update_statistics_once():
    net = nn.Sequential(nn.BatchNorm1d(4), nn.LayerNorm(4)).bfloat16()
    apply, params, state = wrap_module(net)
    x = normal(8, 4).astype("bfloat16")
    _, tangent, updated = jax.jvp(lambda x: apply(params, state, x), (x,), (x,), has_aux=True)
    assert tangent.dtype == x.dtype
    close(updated, apply(params, state, x)[1], 0)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_forward_mode_through_a_sparse_tensor_is_no_silent_zero():
    def fn(values):
        matrix = torch.sparse_coo_tensor(torch.tensor([[0, 1], [1, 0]]), values, (2, 2))
        return torch.sparse.mm(matrix, torch.ones(2, 1)).sum() + values.sum()

    f, values = torch2jax(fn), normal(2)
    close(jax.grad(f)(values), np.full(2, 2.0))
    close(jax.jvp(f, (values,), (values,))[1], 2 * values.sum())
    with pytest.raises((NotImplementedError, *XLA_ERRORS), match=r"Sparse.* not itself"):
        jax.block_until_ready(jax.hessian(lambda v: f(v) ** 2)(values))
