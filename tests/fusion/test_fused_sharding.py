"""Every form of sharding under `fuse=`, against the one-device result in plain torch."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from fused_support import custom_operator, optimised, strict
from jax import P
from jax.sharding import NamedSharding
from support import close, normal, tensor
from torch import nn

from torch2jax import torch2jax, wrap_module

KEY = jax.random.key(0)
kinds = pytest.mark.parametrize("kind", ["Explicit", "Auto"])
BIAS = torch.linspace(-1, 1, 4)
layer = lambda w, x: (x @ w + BIAS).tanh()
reference = lambda w, x: jnp.tanh(x @ w + BIAS.numpy())
hyperbolic = custom_operator("tanh", torch.tanh, lambda x, g: g / x.cosh() ** 2)


def put(mesh, tree, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


def step(f):
    return jax.value_and_grad(lambda w, x: jnp.sum(f(w, x) ** 2), (0, 1))


@kinds
def test_batch_norm_is_global_with_no_declaration(kind, mesh_of):
    mesh, x = mesh_of(kind, data=4), normal(16, 3)
    net = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh())
    apply, params, state = wrap_module(net, fuse="strict")

    def loss(params, x):
        out, new = apply(params, state, x)
        return jnp.sum(out**3), new

    with jax.set_mesh(mesh):
        arguments = put(mesh, params), put(mesh, x, "data")
        compiled = jax.jit(jax.value_and_grad(loss, has_aux=True)).lower(*arguments).compile()
        (value, new), grads = compiled(*arguments)
    assert re.search(r"f32\[4,5\]\S* dot", compiled.as_text())  # Each device has its own rows.
    expected = (net(tensor(x)) ** 3).sum()
    expected.backward()
    close([value, new], [expected, dict(net.named_buffers())], 1e-4)
    close(grads, {name: p.grad for name, p in net.named_parameters()}, 1e-4)


@kinds
@pytest.mark.parametrize("ambient", [True, False])
def test_sharded_weights_and_rows(kind, ambient, mesh_of):
    mesh, w, x = mesh_of(kind, data=2, model=2), normal(3, 4), normal(8, 3, seed=1)
    f, sharded = strict(layer), (put(mesh, w, None, "model"), put(mesh, x, "data"))
    expected = reference(w, x), step(reference)(w, x)
    with jax.set_mesh(mesh) if ambient else contextlib.nullcontext():
        found = f(*sharded), jax.jit(step(f))(*sharded)
    close(found, expected)
    assert found[1][1][0].sharding.is_equivalent_to(sharded[0].sharding, 2)


@kinds
@pytest.mark.parametrize(
    "options", [{"batch_axes": (None, 0)}, {"in_specs": (P(), P("data")), "out_specs": P("data")}]
)
def test_declared_layouts(kind, options, mesh_of):
    mesh, w, x = mesh_of(kind, data=4), normal(3, 4), normal(8, 3, seed=1)
    f, expected = strict(layer, **options), step(reference)(w, x)
    with jax.set_mesh(mesh):
        sharded = put(mesh, w), put(mesh, x, "data")
        assert f(*sharded).sharding.is_equivalent_to(sharded[1].sharding, 2)
        assert "all-gather" not in optimised(step(f), *sharded)
        close(jax.jit(step(f))(*sharded), expected)


@kinds
def test_vmap_over_a_sharded_axis(kind, mesh_of):
    mesh, w, x = mesh_of(kind, data=4), normal(3, 4), normal(8, 3, seed=1)
    f, expected = jax.vmap(strict(layer), (None, 0)), step(reference)(w, x)
    with jax.set_mesh(mesh):
        sharded = put(mesh, w), put(mesh, x, "data")
        assert "all-gather" not in optimised(step(f), *sharded)
        close(jax.jit(step(f))(*sharded), expected)


@kinds
@pytest.mark.parametrize("manual", [{"data"}, {"data", "model"}])
def test_shard_map(kind, manual, mesh_of):
    mesh, w, x = mesh_of(kind, data=2, model=2), normal(3, 4), normal(8, 3, seed=1)
    specs = {"in_specs": (P(), P("data")), "out_specs": P("data"), "axis_names": manual}
    f, expected = jax.shard_map(strict(layer), mesh=mesh, **specs), step(reference)(w, x)
    with jax.set_mesh(mesh):
        close(jax.jit(step(f))(put(mesh, w), put(mesh, x, "data")), expected)


def test_pmap(devices):
    w, x = normal(3, 4), normal(2, 5, 3, seed=1)
    found = jax.pmap(step(strict(layer)), in_axes=(None, 0), devices=devices(2))(w, x)
    close(found, jax.vmap(step(reference), (None, 0))(w, x))


@kinds
@pytest.mark.parametrize("options", [{}, {"batch_axes": 0}])
def test_shards_draw_apart_and_alike_in_both_passes(kind, options, mesh_of):
    mesh, f = mesh_of(kind, data=4), strict(lambda x: x * torch.rand_like(x), **options)
    with jax.set_mesh(mesh):
        ones = put(mesh, np.ones((8, 3), np.float32), "data")
        drawn = f(ones, rng=KEY)
        close(jax.jit(jax.grad(lambda x: f(x, rng=KEY).sum()))(ones), drawn)
    assert len(np.unique(drawn)) == 24


@kinds
@pytest.mark.parametrize("options", [{}, {"batch_axes": (None, 0)}])
def test_an_operator_that_runs_in_torch(kind, options, mesh_of):
    mesh, w, x = mesh_of(kind, data=4), normal(3, 4), normal(8, 3, seed=1)
    f = torch2jax(lambda w, x: hyperbolic(x @ w + BIAS), fuse=True, **options)
    expected = step(reference)(w, x)
    with jax.set_mesh(mesh):
        close(jax.jit(step(f))(put(mesh, w), put(mesh, x, "data")), expected)
        if not options:
            close(
                jax.jit(step(jax.vmap(f, (None, 0))))(put(mesh, w), put(mesh, x, "data")), expected
            )
