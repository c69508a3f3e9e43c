"""Several devices in one process: each form equals the one-device result."""

import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import P
from jax.sharding import NamedSharding
from support import XLA_ERRORS, close, normal, tensor
from torch import nn

from torch2jax import torch2jax, wrap_module

KEY = jax.random.key(0)
kinds = pytest.mark.parametrize("kind", ["Explicit", "Auto"])
reference = lambda w, x: jnp.tanh(x @ w)


def put(mesh, tree, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


def layer(**options):
    """`reference` in torch, and the shapes of `x` in its real calls."""
    seen = []
    shapes = lambda w, x: jax.ShapeDtypeStruct((*x.shape[:-1], w.shape[1]), x.dtype)
    fn = lambda w, x: seen.append(tuple(x.shape)) or (x @ w).tanh()
    return torch2jax(fn, output_shapes=shapes, **options), seen


def total(f):
    return lambda w, x: (f(w, x) ** 2).sum()


USES = {
    "value": lambda f: f,
    "gradient": lambda f: jax.value_and_grad(total(f), (0, 1)),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (w, x)),
    "second order": lambda f: jax.grad(total(jax.grad(total(f)))),
    "vmap": lambda f: lambda w, x: jax.vmap(f, (0, None))(jnp.stack([w, -w]), x),
    "vmap of gradient": lambda f: (
        lambda w, x: jax.vmap(jax.grad(total(f)), (None, 0))(w, jnp.stack([x, 2 * x]))
    ),
    "checkpoint": lambda f: jax.grad(total(jax.checkpoint(f))),
}
W, X = np.asarray(normal(3, 2)), np.asarray(normal(8, 3, seed=1))
uses = pytest.mark.parametrize("use", USES.values(), ids=USES)


def test_each_device_in_turn(devices):
    f = jax.jit(torch2jax(lambda x: x + torch.zeros(3)))
    for device in devices(2):
        result = f(jax.device_put(X, device))
        assert result.devices() == {device}
        close(result, X)


@uses
def test_pmap(use, devices):
    (f, _), xs = layer(), X.reshape(2, 4, 3)
    mapped = jax.pmap(use(f), in_axes=(None, 0), devices=devices(2))
    close(mapped(W, xs), jax.vmap(use(reference), (None, 0))(W, xs), tol=1e-4)


@uses
@kinds
def test_shard_map(use, kind, mesh_of):
    mesh, (f, seen) = mesh_of(kind, data=2), layer()
    sharded = jax.shard_map(f, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    with jax.set_mesh(mesh):
        actual = jax.jit(use(sharded))(put(mesh, W), put(mesh, X, "data"))
    close(actual, use(reference)(W, X), tol=1e-4)
    assert set(seen) == {(4, 3)}


@uses
@kinds
@pytest.mark.parametrize("sizes", [{"data": 2}, {"model": 2, "data": 4}], ids=["1-D", "2-D"])
def test_batch_axes(use, kind, sizes, mesh_of):
    mesh, (f, seen) = mesh_of(kind, **sizes), layer(batch_axes=(None, 0))
    arguments = put(mesh, W), put(mesh, X, "data")
    with jax.set_mesh(mesh):
        compiled = jax.jit(use(f)).lower(*arguments).compile()
        actual = compiled(*arguments)
    close(actual, use(reference)(W, X), tol=1e-4)
    rows = 8 // sizes["data"]
    assert set(seen) <= {(rows, 3), (2 * rows, 3) if use is USES["vmap of gradient"] else ()}
    assert "all-gather" not in compiled.as_text()


@kinds
def test_batch_axes_eagerly_with_one_forward_per_shard(kind, mesh_of):
    mesh, (f, seen) = mesh_of(kind, data=2), layer(batch_axes=(None, 0))
    w, x = put(mesh, W), put(mesh, X, "data")
    assert f(w, x).block_until_ready().sharding.is_equivalent_to(x.sharding, 2)
    for run in (lambda g: g, jax.jit):
        seen.clear()
        with jax.set_mesh(mesh):
            actual = jax.block_until_ready(run(jax.grad(total(f)))(w, x))
        close(actual, jax.grad(total(reference))(W, X))
        assert seen == [(4, 3)] * 2


def test_batch_axes_with_shardings_given_to_jit(mesh_of):
    mesh, (f, seen) = mesh_of("Auto", data=2), layer(batch_axes=(None, 0))
    shardings = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
    close(jax.jit(f, in_shardings=shardings)(W, X), reference(W, X))
    assert set(seen) == {(4, 3)}


@kinds
def test_vmap_over_a_sharded_axis(kind, mesh_of):
    mesh, (f, _) = mesh_of(kind, data=2), layer()
    use = lambda h: jax.value_and_grad(total(jax.vmap(h, (None, 0))), (0, 1))
    arguments = put(mesh, W), put(mesh, X, "data")
    with jax.set_mesh(mesh):
        compiled = jax.jit(use(f)).lower(*arguments).compile()
        actual = compiled(*arguments)
    close(actual, use(reference)(W, X))
    assert "all-gather" not in compiled.as_text()


@uses
@kinds
def test_in_specs_and_out_specs(use, kind, mesh_of):
    mesh, specs = mesh_of(kind, data=2, model=2), (P(None, "model"), P("data"))
    f, seen = layer(in_specs=specs if kind == "Auto" else None, out_specs=P("data", "model"))
    with jax.set_mesh(mesh):
        actual = jax.jit(use(f))(put(mesh, W, *specs[0]), put(mesh, X, *specs[1]))
    close(actual, use(reference)(W, X), tol=1e-4)
    assert set(seen) == {(4, 3)}


def test_nothing_declared(mesh_of):
    f = torch2jax(lambda x: x - x.mean(0))
    with pytest.raises(ValueError, match=r"args\[0\] is sharded.*batch_axes.*out_specs.*reshard"):
        f(put(mesh_of("Explicit", data=2), X, "data"))
    close(f(put(mesh_of("Explicit", data=2), X)), X - X.mean(0))
    x = put(mesh_of("Auto", data=2), X, "data")
    close(
        jax.jit(jax.value_and_grad(lambda x: (f(x) ** 2).sum()))(x),
        (8 * X.var(0).sum(), 2 * (X - X.mean(0))),
    )


def test_bad_specs(mesh_of):
    explicit, auto = (put(mesh_of(kind, data=2), X, "data") for kind in ("Explicit", "Auto"))
    for x, options, message in [
        (explicit, {"out_specs": P()}, "must name exactly"),
        (auto, {"out_specs": P("data")}, "Auto mesh axes"),
        (auto, {"in_specs": P("rows"), "out_specs": P("rows")}, "in_specs names"),
        (auto, {"in_specs": P(None, "data"), "out_specs": P("data")}, "cannot split evenly"),
    ]:
        with pytest.raises(ValueError, match=message):
            torch2jax(torch.sin, **options)(x)


@pytest.mark.parametrize("form", ["Explicit", "Auto", "shard_map"])
def test_shards_draw_differently_and_gradients_agree(form, mesh_of):
    mesh = mesh_of("Auto" if form == "shard_map" else form, data=2)
    dropout = torch2jax(nn.Dropout(), batch_axes=None if form == "shard_map" else 0)
    f = lambda x: dropout(x, rng=KEY)
    if form == "shard_map":
        f = jax.shard_map(f, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    x = put(mesh, np.ones((4, 100), np.float32), "data")
    with jax.set_mesh(mesh):
        mask = np.asarray(jax.jit(f)(x))
        results = [jax.jit(jax.grad(lambda x, g=g: g(x).sum()))(x) for g in (f, jax.checkpoint(f))]
    assert not np.array_equal(mask[:2], mask[2:])
    close(results, [mask, mask], tol=0)


def test_pmap_with_a_key_for_each_device(devices):
    f, keys = torch2jax(nn.Dropout()), jax.random.split(KEY)
    use = jax.grad(lambda x, key: f(x, rng=key).sum())
    x = np.ones((2, 100), np.float32)
    close(jax.pmap(use, devices=devices(2))(x, keys), jax.vmap(use)(x, keys), tol=0)


@kinds
@pytest.mark.parametrize("weights", [(), ("data",)], ids=["replicated", "FSDP"])
def test_a_module(kind, weights, mesh_of):
    mesh, net = mesh_of(kind, data=2), nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    apply, params, state = wrap_module(net, batch_axes=0)
    params, x = put(mesh, params, *weights), put(mesh, X, "data")
    with jax.set_mesh(mesh):
        step = jax.jit(jax.grad(lambda p, x: (apply(p, state, x)[0] ** 2).sum()))
        grads, text = step(params, x), step.lower(params, x).compile().as_text()
    (net(tensor(X)) ** 2).sum().backward()
    close(grads, {k: p.grad for k, p in net.named_parameters()})
    assert not re.search(r"f32\[8,\d\]\S* all-gather", text)


@kinds
def test_batch_norm_across_shards(kind, mesh_of):
    mesh, net = mesh_of(kind, data=2), nn.BatchNorm1d(3)
    x = put(mesh, X, "data")
    apply, params, state = wrap_module(net, batch_axes=0)
    close(apply(params, state, x, train=False)[0], X, tol=1e-4)
    with pytest.raises(ValueError, match="shard_state='mean'"):
        apply(params, state, x)
    apply, params, state = wrap_module(net, batch_axes=0, shard_state="mean")

    def loss(params, x):
        out, new = apply(params, state, x)
        return jnp.sin(out).sum(), (out, new)

    with jax.set_mesh(mesh):
        grads, (out, new) = jax.jit(jax.grad(loss, has_aux=True))(params, x)
    twins = [nn.BatchNorm1d(3), nn.BatchNorm1d(3)]
    expected = torch.cat([n(half) for n, half in zip(twins, tensor(X).chunk(2), strict=True)])
    expected.sin().sum().backward()
    close([out, grads["weight"]], [expected, sum(n.weight.grad for n in twins)])
    close(new, {key: sum(getattr(n, key) for n in twins) / 2 for key in new})


@kinds
def test_side_effects_on_shards(kind, mesh_of):
    mesh, (f, seen) = mesh_of(kind, data=2), layer(batch_axes=(None, 0), has_side_effect=True)
    jax.block_until_ready(jax.jit(lambda w, x: (f(w, x), x)[1])(put(mesh, W), put(mesh, X, "data")))
    jax.effects_barrier()
    assert seen == [(4, 3)] * 2


@pytest.mark.parametrize("form, calls", [("undivided", [(8, 3)] * 2), ("shard_map", [(4, 3)] * 2)])
def test_side_effects_happen_on_each_device(form, calls, mesh_of):
    mesh, (f, seen) = mesh_of("Auto", data=2), layer(has_side_effect=True)
    if form == "shard_map":
        f = jax.shard_map(f, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    close(jax.jit(f)(put(mesh, W), put(mesh, X, "data")), reference(W, X))
    jax.effects_barrier()
    assert seen == calls


@pytest.mark.slow  # The call after a change to the closure has 5 seconds to itself.
def test_devices_run_concurrently(devices, platform):
    barrier, armed = threading.Barrier(2), []

    def fn(x):
        if armed:
            barrier.wait(timeout=20)
        return x + 1

    mapped = jax.pmap(torch2jax(fn), devices=devices(2))
    mapped(X[:2]).block_until_ready()
    armed.append(True)
    close(mapped(X[:2]), X[:2] + 1)


@pytest.mark.parametrize("declared", [False, True])
def test_functional_call_on_one_module(declared, devices):
    net = nn.Sequential(*(nn.Linear(3, 3) for _ in range(8)))
    originals, expected = list(net.parameters()), net(tensor(X))
    fn = lambda params, x: torch.func.functional_call(net, params, x).sum()
    f, reader = torch2jax(fn, output_shapes=torch.Size([]) if declared else None), torch2jax(net)
    use = lambda params: (jax.grad(f)(params, X), reader(X))
    params = jax.tree.map(lambda p: jnp.stack([p, 2 * p]), wrap_module(net)[1])
    one_by_one = jax.block_until_ready(jax.lax.map(use, params))
    mapped = jax.pmap(use, devices=devices(2))
    for _ in range(25):
        close(mapped(params), one_by_one)
    close(one_by_one[1][1], expected)
    assert all(a is b for a, b in zip(net.parameters(), originals, strict=True))


def test_a_lock_of_ones_own(devices):
    lock, held = threading.Lock(), []
    f = torch2jax(lambda x: held.append(lock.locked()) or x, lock=lock)
    jax.pmap(f, devices=devices(2))(X[:2]).block_until_ready()
    assert held and all(held)


def test_the_first_call_of_a_compiled_function(devices):
    f = torch2jax(torch.compile(lambda x: x.sin() * 2, backend="aot_eager"))
    close(jax.pmap(jax.grad(lambda x: f(x).sum()), devices=devices(2))(X[:2]), 2 * np.cos(X[:2]))


def test_a_failing_shard_is_printed(devices, capfd):
    def fn(x):
        assert x.sum() < 50, "too large"
        return x

    with pytest.raises(XLA_ERRORS, match="too large"):
        jax.pmap(torch2jax(fn), devices=devices(2))(np.float32([[1], [99]])).block_until_ready()
    assert re.search(r"(?s)rank 0, device \w+:1.*too large", capfd.readouterr().err)
