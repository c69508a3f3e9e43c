"""Losses, masks and statistics over shards, and weights that are sharded themselves."""

import copy
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import P
from jax.sharding import NamedSharding
from support import close, normal, tensor
from test_sharding import USES, W, X, kinds, put
from torch import nn

from torch2jax import torch2jax, wrap_module, write_back
from torch2jax._modules import loading
from torch2jax.errors import ContractError, PerformanceWarning

MASK = np.float32([1, 0.5])


def scalar_loss(how):
    """A loss with a mask that the rows share, in torch and in JAX."""

    def fn(w, x, *, mask):
        rows = (x @ w).tanh() * mask
        return getattr(rows.square(), how)(), rows

    f = torch2jax(fn, batch_axes=(None, 0), kwarg_axes={"mask": None}, shard_scalars=how)
    ours = lambda w, x: jnp.multiply(*f(w, x, mask=MASK))
    rows = lambda w, x: jnp.tanh(x @ w) * MASK
    return ours, lambda w, x: getattr(rows(w, x) ** 2, how)() * rows(w, x)


@pytest.mark.parametrize(
    ("kind", "how"),
    [("Explicit", "sum"), ("Auto", "mean"), ("Auto", "sum"), ("one device", "mean")],
)
def test_scalars_are_combined_over_shards(how, kind, mesh_of):
    ours, reference = scalar_loss(how)
    uses = [USES[name] for name in ("gradient", "jvp", "second order", "vmap of gradient")]
    every_use = lambda f: lambda w, x: [use(f)(w, x) for use in uses]
    if kind == "one device":
        close([ours(W, X), ours(W, X)], [reference(W, X)] * 2)
        actual = jax.jit(every_use(ours))(W, X)
    else:
        mesh = mesh_of(kind, data=2)
        with jax.set_mesh(mesh):
            arguments = put(mesh, W), put(mesh, X, "data")
            compiled = jax.jit(every_use(ours)).lower(*arguments).compile()
            actual = compiled(*arguments)
        assert "all-gather" not in compiled.as_text()
    close(actual, jax.jit(every_use(reference))(W, X), tol=1e-3)


@pytest.mark.parametrize("method", [None, "sequential", "broadcast_all"])
@pytest.mark.parametrize("how", ["mean", "sum"])
def test_vmap_keeps_scalars_apart(how, method):
    fn = lambda x: getattr(x, how)((-2, -1))
    f = torch2jax(fn, batch_axes=0, shard_scalars=how, vmap_method=method)
    xs = normal(3, 4, 2)
    close(jax.vmap(f)(xs), getattr(xs, how)((1, 2)))
    close([f(xs[0]) for _ in range(3)], [getattr(xs[0], how)()] * 3)


@kinds
def test_counts_and_declared_scalars(kind, mesh_of):
    mesh, shape = mesh_of(kind, data=2), jax.ShapeDtypeStruct((), jnp.int32)
    f = torch2jax(lambda x: (x > 0).sum(), batch_axes=0, shard_scalars="sum", output_shapes=shape)
    count = f(put(mesh, X, "data"))
    assert (count.shape, count.dtype, count) == ((), jnp.int32, (X > 0).sum())


def test_kwarg_axes_of_other_forms():
    fn = lambda x, *, extra=None: x if extra is None else x + extra["columns"].T + extra["shared"]
    f = torch2jax(fn, batch_axes=0, kwarg_axes={"extra": {"columns": 1, "shared": None}})
    close(f(X, extra={"columns": X.T, "shared": X[0]}), 2 * X + X[0])
    close([f(X), f(X, extra=None)], [X, X])


def test_bad_scalars_and_keywords():
    for fn, options, kwargs, message in [
        (torch.mean, {}, {}, "shard_scalars='mean'"),
        (torch.argmax, {"shard_scalars": "mean"}, {}, "int64, which cannot hold the mean"),
        (lambda x: x.sum(0), {"shard_scalars": "sum"}, {}, "8 rows on axis 0"),
        (lambda x, mask: x * mask, {}, {"mask": X[0]}, "kwarg_axes"),
        (lambda x, mask: x, {"kwarg_axes": {"maks": None}}, {"mask": X}, r"names \['maks'\]"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            torch2jax(fn, batch_axes=0, **options)(X, **kwargs)


@pytest.mark.parametrize("form", ["Explicit", "shard_map", "pmap", "closed over", "untracked"])
def test_sync_batch_norm_on_shards_is_an_error(form, mesh_of, devices):
    mesh = mesh_of("Explicit", data=2)
    net = nn.SyncBatchNorm(3, track_running_stats=form != "untracked")
    options = {} if form in ("shard_map", "pmap") else {"batch_axes": 0, "shard_state": "mean"}
    apply, params, state = wrap_module(net, **options)
    f, x = lambda x, train=None: apply(params, state, x, train=train)[0], put(mesh, X, "data")
    if form == "Explicit":
        close(f(x, train=False), X, tol=1e-4)
    elif form == "shard_map":
        f = jax.shard_map(f, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    elif form == "pmap":
        f, x = jax.pmap(f, devices=devices(2)), X.reshape(2, 4, 3)
    elif form == "closed over":
        f = torch2jax(net, batch_axes=0)
    with pytest.raises(ContractError, match=r"SyncBatchNorm.*fuse=True"):
        f(x)


def test_sync_batch_norm_on_auto_axes_sees_every_row(mesh_of):
    mesh, net = mesh_of("Auto", data=2), nn.SyncBatchNorm(3)
    apply, params, state = wrap_module(net, batch_axes=0)

    def loss(x):
        out, updated = apply(params, state, x)
        return jnp.sin(out).sum(), updated

    with pytest.warns(PerformanceWarning, match="whole batch.*fuse=True"):
        grad, updated = jax.jit(jax.grad(loss, has_aux=True))(put(mesh, X, "data"))
    net(x := tensor(X, grad=True)).sin().sum().backward()
    close([grad, updated], [x.grad, dict(net.named_buffers())])


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2, bias=False))


def gradients(net):
    loss = net(tensor(X)).square().sum()
    grads = torch.autograd.grad(loss, list(net.parameters()))
    return dict(zip(dict(net.named_parameters()), grads, strict=True))


@kinds
def test_weights_go_straight_to_their_shards(kind, mesh_of):
    mesh, net, asked = mesh_of(kind, data=2, model=2), mlp().append(nn.BatchNorm1d(2).eval()), {}

    def shardings(name, shape):
        asked[name] = shape
        return None if name == "0.bias" else NamedSharding(mesh, P(*["data"][: shape.ndim]))

    with jax.set_mesh(mesh):
        apply, params, state = wrap_module(net, batch_axes=0, shardings=shardings)
    assert asked["3.num_batches_tracked"] == jax.ShapeDtypeStruct((), jnp.int32)
    assert params["0.weight"].sharding == NamedSharding(mesh, P("data"))
    assert [s.data.shape for s in params["0.weight"].addressable_shards] == [(2, 3)] * 4
    expected, original = gradients(net), copy.deepcopy(net)
    for weight in net.parameters():
        weight.data.zero_()  # The arrays are copies.
    with jax.set_mesh(mesh):
        step = jax.jit(jax.grad(lambda p, s, x: (apply(p, s, x)[0] ** 2).sum()))
        close(step(params, state, put(mesh, X, "data")), expected, tol=1e-4)
        write_back(net, params, state)
    close(dict(net.state_dict()), dict(original.state_dict()), tol=0)


def test_no_weight_is_whole_on_its_way(mesh_of, monkeypatch):
    sizes, convert = [], loading.to_array
    monkeypatch.setattr(loading, "to_array", lambda t, _: sizes.append(t.numel()) or convert(t, ""))
    net = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    rows = NamedSharding(mesh_of("Auto", data=2), P(None, "data"))
    for scan in (None, ""):
        wrap_module(net, shardings=lambda *_: rows, scan=scan)
    assert sizes == [8] * 6 + [24] * 2


def test_bad_shardings(mesh_of):
    mesh = mesh_of("Auto", data=2)
    for shardings, message in [
        (NamedSharding(mesh, P()), "must be a function"),
        (lambda *_: P("data"), r"params\['0.weight'\]. Return a jax.sharding.Sharding"),
        (lambda *_: NamedSharding(mesh, P(None, "data")), r"'0.weight'.*cannot split"),
        (lambda *_: NamedSharding(mesh, P("data", None)), r"'0.bias'.*cannot split"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            wrap_module(mlp(), shardings=shardings)


SPLIT = {"0.weight": P("model"), "0.bias": P("model"), "2.weight": P(None, "model")}


@kinds
@pytest.mark.parametrize("declared", [False, True])
def test_tensor_parallelism_inside_shard_map(kind, declared, mesh_of):
    mesh, net = mesh_of(kind, data=2, model=2), mlp()
    apply, params, _ = wrap_module(
        net,
        shardings=lambda name, _: NamedSharding(mesh, SPLIT[name]),
        output_shapes=torch.Size([4, 2]) if declared else None,
    )

    @jax.shard_map(mesh=mesh, in_specs=(SPLIT, P("data")), out_specs=P("data"))
    def forward(params, x):
        with pytest.raises(ValueError, match=r"\(4,\), or one of up to 4 equal shards"):
            apply(params | {"0.bias": jnp.ones(3)}, {}, x)
        return jax.lax.psum(apply(params, {}, x)[0], "model")

    with jax.set_mesh(mesh):
        step = jax.jit(jax.grad(lambda p, x: (forward(p, x) ** 2).sum()))
        close(step(params, put(mesh, X, "data")), gradients(net), tol=1e-4)


@kinds
def test_a_model_without_data_is_loaded_from_slices_of_a_file(kind, mesh_of, tmp_path):
    safetensors = pytest.importorskip("safetensors")
    from safetensors.torch import save_file

    mesh, net, read = mesh_of(kind, data=2), mlp(), []
    save_file(net.state_dict(), tmp_path / "weights")
    with torch.device("meta"):
        empty = mlp()
    rows = NamedSharding(mesh, P("data"))
    apply, shapes, _ = wrap_module(empty, batch_axes=0, shardings=lambda *_: rows)
    with safetensors.safe_open(tmp_path / "weights", "numpy") as file:

        def load(name, like):
            piece = lambda index: read.append(part := file.get_slice(name)[index]) or part
            return jax.make_array_from_callback(like.shape, like.sharding, piece)

        params = {name: load(name, like) for name, like in shapes.items()}
    assert {part.shape for part in read} == {(2, 3), (2,), (1, 4)}
    close(apply(params, {}, put(mesh, X, "data"))[0], net(tensor(X)))


@kinds
def test_fused_sharded_weights_need_no_declaration(kind, mesh_of):
    mesh, net = mesh_of(kind, data=2, model=2), mlp()
    shardings = lambda name, _: NamedSharding(mesh, SPLIT[name])
    apply, params, _ = wrap_module(net, fuse="strict", shardings=shardings)
    with jax.set_mesh(mesh):
        arguments = params, put(mesh, X, "data")
        step = jax.jit(jax.grad(lambda p, x: (apply(p, {}, x)[0] ** 2).sum()))
        compiled = step.lower(*arguments).compile()
        close(compiled(*arguments), gradients(net), tol=1e-4)
    assert not re.search(r"f32\[(4,3|3,4|2,4|4,2)\]\S* all-gather", compiled.as_text())


@kinds
def test_fused_sync_batch_norm_is_global(kind, mesh_of):
    mesh, net = mesh_of(kind, data=2), nn.SyncBatchNorm(3)
    apply, params, state = wrap_module(net, fuse="strict")
    with jax.set_mesh(mesh):
        out, updated = jax.jit(apply)(params, state, put(mesh, X, "data"))
    close([out, updated], [net(tensor(X)), dict(net.named_buffers())])


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval()) for _ in range(2))
        )
        for layer in self.layers:
            layer[0].bias.requires_grad_(False)

    def forward(self, x, *, mask):
        return (self.layers(x) * mask).square().mean()


@pytest.mark.parametrize("library", ["flax.nnx", "equinox"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_options_work_in_the_adapters(library, device, mesh_of):
    lib, mesh, net = pytest.importorskip(library), mesh_of("Auto", data=2), Stacked()
    columns = NamedSharding(mesh, P(None, "data"))
    options = {
        "scan": "layers",
        "shardings": lambda _, like: columns if like.ndim > 1 else NamedSharding(mesh, P()),
        "batch_axes": 0,
        "kwarg_axes": {"mask": None},
        "shard_scalars": "mean",
    }
    given, x, mask = copy.deepcopy(net).to(device), normal(6, 4), normal(4, seed=1)
    _, params, state = wrap_module(net, **options)
    rows, key, other = put(mesh, x, "data"), "layers.*.0.weight", Stacked()
    if library == "equinox":
        from torch2jax.equinox import TorchModule

        def make():
            model = TorchModule(given, **options)
            assert model.params[key].sharding == columns
            if device == "cpu":
                return model
            return lib.tree_at(lambda m: (m.params, m.index.init), model, (params, state))

        model, held = lib.nn.make_with_state(make)()
        loss = lib.filter_value_and_grad(lambda m, held: m(rows, held, mask=mask)[0])
        value, grads = lib.filter_jit(loss)(model, held)
        grad = grads.params[key]
        model.write_back(other, held)
    else:
        from torch2jax.nnx import TorchModule

        model = TorchModule(given, **options)
        assert list(model.frozen) == ["layers.*.0.bias"]
        if device == "meta":
            groups = {name: getattr(model, name) for name in ("params", "frozen", "buffers")}
            loaded = params | state
            lib.update(model, {name: {k: loaded[k] for k in keys} for name, keys in groups.items()})
        assert model.params[key][...].sharding == columns
        value, grads = lib.jit(lib.value_and_grad(lambda m: m(rows, mask=mask)))(model)
        grad = grads["params"][key][...]
        model.write_back(other)
    (expected := net(tensor(x), mask=tensor(mask))).backward()
    close([value, grad], [expected, torch.stack([layer[0].weight.grad for layer in net.layers])])
    close(dict(other.state_dict()), dict(net.state_dict()), tol=0)
