"""Programs in the style of wrap-torch2jax 0.6 to 0.9, with only the import changed."""

import copy
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding
from support import close, normal, tensor

import torch2jax as library
from torch2jax import Size, dtype_t2j, j2t, t2j, torch2jax, tree_j2t, tree_t2j

EXAMPLE = torch.ones(4, 3)
STRUCT = jax.ShapeDtypeStruct((4, 3), dtype_t2j(EXAMPLE.dtype))
fn = lambda a, b: a.sin() * b
reference = lambda a, b: jnp.sin(a) * b
both_gradients = lambda f: jax.jit(jax.grad(lambda a, b: f(a, b).sum(), (0, 1)))


@pytest.fixture
def ab():
    return normal(4, 3), normal(4, 3, seed=1)


@pytest.mark.parametrize("name", ["torch2jax", "torch2jax_with_vjp", "torch2jax_without_vjp"])
@pytest.mark.parametrize(
    "example, shapes",
    [
        (EXAMPLE, None),
        (EXAMPLE, Size([4, 3])),
        (STRUCT, STRUCT),
        (STRUCT, None),
        (EXAMPLE, EXAMPLE),
    ],
)
def test_each_way_to_describe_a_call(name, example, shapes, ab):
    f = getattr(library, name)(fn, example, example, output_shapes=shapes)
    close([f(*ab), jax.jit(f)(*ab)], [reference(*ab)] * 2)
    close(both_gradients(f)(*ab), both_gradients(reference)(*ab))
    close(f(ab[0][:2], ab[1][:2]), reference(*ab)[:2])


def test_the_other_entry_points(ab):
    for f in (
        library.torch2jax_auto(fn),
        library.torch2jax_auto(fn, Size([4, 3])),
        library.wrap_torch_fn(fn, EXAMPLE, EXAMPLE),
        torch2jax(torch_fn=fn),
    ):
        close(f(*ab), reference(*ab))
    assert "cpu" in library.compile_and_import_module(force_recompile=True).handlers


@pytest.mark.parametrize(
    "options",
    [{"depth": 0}, {"depth": 1}, {"use_zeros": False}, {"use_torch_vjp": False}, {"lock": True}],
)
def test_options_that_set_no_limit(options):
    f = torch2jax(torch.sin, torch.ones(()), **options)
    close(jax.grad(jax.grad(jax.grad(f)))(0.5), -np.cos(0.5))


@pytest.mark.parametrize(
    "options", [{"nondiff_argnums": (1,)}, {"nondiff_argnums": 1}, {"nondiff_mask": (False, True)}]
)
def test_arguments_without_a_gradient(options, ab):
    grads = both_gradients(torch2jax(fn, EXAMPLE, EXAMPLE, **options))(*ab)
    close(grads, (both_gradients(reference)(*ab)[0], jnp.zeros((4, 3))))


def test_a_mask_over_a_tree(ab):
    f = torch2jax(lambda d: fn(d["a"], d["b"]), nondiff_mask=({"b": False, "a": True},))
    grads = jax.grad(lambda d: f(d).sum())(dict(zip("ab", ab, strict=True)))
    close(grads, {"a": jnp.zeros((4, 3)), "b": jnp.sin(ab[0])})


def test_keyword_examples_several_results_and_labels(ab):
    def loss(logits, *, labels):
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "top": logits.argmax(1)}

    labels = torch.tensor([0, 2, 1, 1])
    f = library.torch2jax_without_vjp(loss, EXAMPLE, example_kw={"labels": labels})
    close(jax.jit(f)(ab[0], labels=jnp.array([0, 2, 1, 1])), loss(tensor(ab[0]), labels=labels))


def test_wrapping_inside_jit(ab):
    @jax.jit
    def compute(a, b):
        return torch2jax(fn, a, b)(a, b) - torch2jax(fn, STRUCT, STRUCT, output_shapes=STRUCT)(b, a)

    close(compute(*ab), reference(*ab) - reference(*ab[::-1]))


def test_a_number_where_the_example_is_a_tensor(ab):
    close(torch2jax(lambda a, k: a * k.exp(), EXAMPLE, torch.ones(()))(ab[0], 2.0), ab[0] * np.e**2)


@pytest.mark.parametrize("option", ["out_specs", "output_sharding_spec"])
def test_sharded_calls_with_global_examples(option, devices, ab):
    mesh = Mesh(devices(2), ("x",), axis_types=(AxisType.Explicit,))
    sharded = jax.device_put(ab, NamedSharding(mesh, P("x")))
    f = torch2jax(fn, *sharded, output_shapes=STRUCT, lock=threading.Lock(), **{option: P("x")})
    with jax.set_mesh(mesh):
        actual = jax.jit(f)(*sharded), both_gradients(f)(*sharded)
    close(actual, (reference(*ab), both_gradients(reference)(*ab)))


def test_output_sharding_spec_on_auto_axes(devices, ab):
    """Before 0.9 this was how a call ran per shard."""
    sharded = jax.device_put(ab, NamedSharding(Mesh(devices(2), ("x",)), P("x")))
    f = library.torch2jax_without_vjp(fn, *sharded, output_sharding_spec=P("x"))
    close(jax.jit(f)(*sharded), reference(*ab))


def test_a_stripped_module_inside_shard_map(devices, ab):
    net = torch.nn.Linear(3, 2)
    params, expected = tree_t2j(dict(net.named_parameters())), net(tensor(ab[0]))
    net.weight = net.bias = None
    call = lambda x, params: torch.func.functional_call(copy.deepcopy(net), params, x)

    @jax.shard_map(mesh=Mesh(devices(2), ("x",)), in_specs=(P("x"), P()), out_specs=P("x"))
    def forward(x, params):
        return torch2jax(call, x, params, output_shapes=x[:, :2])(x, params)

    with jax.checking_leaks():
        close(jax.jit(forward)(*jax.device_get((ab[0], params))), expected)


@pytest.mark.parametrize("via", ["dlpack", "cpu", "host"])
def test_conversions(via, ab):
    close(t2j(j2t(ab[0], via=via), via=via), ab[0])
    close(tree_t2j(tree_j2t({"pair": ab})), ab)


def test_mistakes():
    with pytest.raises(ValueError, match="not both"):
        torch2jax(fn, nondiff_argnums=0, nondiff_mask=(True, False))
    with pytest.raises(ValueError, match="there are 2 arguments"):
        torch2jax(fn, nondiff_argnums=2)(jnp.ones(2), jnp.ones(2))
