"""What users stored with the first release still loads. `stored/write_format1.py` wrote it."""

import pickle

import jax
import pytest
import torch
from support import close, run_python, tensor

import torch2jax

eqx = pytest.importorskip("equinox")
nnx = pytest.importorskip("flax.nnx")
ocp = pytest.importorskip("orbax.checkpoint")
from stored.write_format1 import HERE, X, network  # noqa: E402

pytestmark = pytest.mark.host


@pytest.fixture
def stored():
    return pickle.loads((HERE / "format1.pickle").read_bytes())


def test_pickled_functions(stored):
    x = tensor(X, grad=True)
    expected = network(seed=1)(x).square().sum()
    value, gradient = jax.value_and_grad(lambda x: (stored["module"](x) ** 2).sum())(X)
    close([value, gradient], [expected, *torch.autograd.grad(expected, x)])
    close(jax.jit(stored["declared"])(X), x.sin())
    close(jax.grad(lambda x: stored["peer"](x, x).sum())(X), X)
    close(stored["decorator"](torch.cos)(X), x.cos())
    names = "torch2jax", "wrap_module", "write_back", "t2j", "dtype_t2j"
    assert stored["by_name"] == [getattr(torch2jax, name) for name in names]


@pytest.mark.parametrize("train", [False, True])
def test_a_pickled_apply_and_the_keys_of_its_weights(stored, train):
    apply, params, state = stored["apply"]
    net = network(seed=1).train(train)
    _, new_params, new_state = torch2jax.wrap_module(net)
    close([params, state], [new_params, new_state])
    assert (params.keys(), state.keys()) == (new_params.keys(), new_state.keys())
    for f in (apply, pickle.loads(pickle.dumps(apply))):
        reference = network(seed=1).train(train)
        out, updated = f(params, state, X, train=train)
        close([out, updated["1.running_mean"]], [reference(tensor(X)), reference[1].running_mean])


@pytest.mark.slow
def test_a_pickle_loads_before_anything_is_imported():
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))['module'])"
    done = run_python(code, str(HERE / "format1.pickle"))
    assert done.stdout == "<torch2jax function Sequential>\n", done.stderr


def test_an_equinox_checkpoint():
    like = eqx.nn.make_with_state(torch2jax.equinox.TorchModule)(network(seed=9))
    model, state = eqx.tree_deserialise_leaves(HERE / "format1.eqx", like)
    close(model(X, state)[0], network(seed=1)(tensor(X)))


def test_an_nnx_checkpoint():
    model = torch2jax.nnx.TorchModule(network(seed=9))
    with ocp.StandardCheckpointer() as checkpointer:
        nnx.update(model, checkpointer.restore(HERE / "format1_nnx", nnx.state(model)))
    close(model(X), network(seed=1)(tensor(X)))
