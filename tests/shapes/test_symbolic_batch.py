"""A strictly fused function exports with a symbolic batch size."""

import jax
import jax.export
import jax.numpy as jnp
import pytest
import torch
from support import close, normal, tensor
from torch import nn

from torch2jax import torch2jax, wrap_module

pytestmark = pytest.mark.host
BATCH = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), jnp.float32)


def exported(f, *types):
    return jax.export.export(jax.jit(f))(*types)


@pytest.mark.parametrize("way", ["vmap", "batch_axes"])
def test_values_and_gradients(way):
    net = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 2))
    options = {"batch_axes": 0} if way == "batch_axes" else {}
    apply, params, state = wrap_module(net, fuse="strict", **options)
    f = lambda params, x: apply(params, state, x)[0]
    program = exported(f if options else jax.vmap(f, (None, 0)), params, BATCH)
    assert "custom_call @torch2jax" not in program.mlir_module()
    for x in (normal(1, 3), normal(5, 3)):
        close(program.call(params, x), net(tensor(x)))
    grads = jax.grad(lambda p: program.call(p, x).sum())(params)
    net(tensor(x)).sum().backward()
    close(grads, {name: p.grad for name, p in net.named_parameters()})


def test_rows_on_another_axis():
    fn = lambda x, scale: (x * scale).t()
    f = torch2jax(fn, fuse="strict", batch_axes=(1, None))
    program, x = exported(lambda x: f(x.T, jnp.float32(2)), BATCH), normal(4, 3)
    close(program.call(x), fn(tensor(x.T), 2))


def test_a_loss_over_the_batch_is_refused():
    """The mean of each row's own loss would be another number."""
    f = torch2jax(
        lambda x: x.square().mean().sqrt(), fuse="strict", batch_axes=0, shard_scalars="mean"
    )
    with pytest.raises(ValueError, match=r"0-d result.*one value for each row"):
        exported(f, BATCH)


def test_each_row_has_draws_of_its_own():
    f = torch2jax(torch.rand_like, fuse="strict", batch_axes=0)
    draws = exported(lambda x: f(x, rng=jax.random.key(0)), BATCH).call(normal(4, 3))
    assert len(jnp.unique(draws)) == 12


def test_what_cannot_be_symbolic():
    with pytest.raises(TypeError, match=r"symbolic shape.*batch_axes names"):
        exported(torch2jax(torch.sin, fuse="strict"), BATCH)
    norm = nn.Sequential(nn.Unflatten(1, (1, 3)), nn.BatchNorm1d(1))
    apply, params, state = wrap_module(norm, fuse="strict", batch_axes=0, shard_state="mean")
    with pytest.raises(ValueError, match="takes statistics"):
        exported(lambda x: apply(params, state, x), BATCH)
