"""Plain calls: control flow, arguments, results and dtypes."""

import collections
import dataclasses
import functools
import random
import sys
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import XLA_ERRORS, close, normal, tensor

from torch2jax import dtype_j2t, torch2jax
from torch2jax._compat import thread_state

X = np.array([-1.0, 2.0, -3.0], np.float32)
both = pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])


@both
def test_any_shapes_without_examples_or_warnings(run):
    f = run(torch2jax(lambda a, b: a.sin() @ b))
    with warnings.catch_warnings(action="error"):
        for n in (1, 3, 0, 7):
            a, b = normal(n, 4), normal(4, 2, seed=1)
            close(f(a, b), jnp.sin(a) @ b)


def test_control_flow():
    def program(step, x):
        y, ys = jax.lax.scan(lambda c, v: (step(c + v), step(c)), x, normal(4, 3))
        z = jax.lax.while_loop(lambda v: v.sum() < 20, lambda v: step(v) + v + 2, x)
        return y, ys, z, [jax.lax.cond(p, step, jnp.negative, x) for p in (True, False)]

    close(jax.jit(lambda x: program(torch2jax(torch.tanh), x))(X), program(jnp.tanh, X))


def test_decorator_forms():
    @torch2jax
    def double(x):
        """Twice x."""
        return 2 * x

    @torch2jax(output_shapes=lambda x: x)
    def triple(x):
        return 3 * x

    class Scaler:
        factor = 4

        @torch2jax
        def scale(self, x):
            return self.factor * x

    close((double(X), triple(X), Scaler().scale(X)), (2 * X, 3 * X, 4 * X))
    assert (double.__name__, double.__doc__) == ("double", "Twice x.")


def test_keyword_and_static_arguments():
    def fn(x, *, scale, how, dim, mask=None, dtype=None):
        return getattr(x * scale if mask is None else x * mask, how)(dim, dtype=dtype)

    f, x = torch2jax(fn), normal(2, 3)
    close(f(x, scale=3.0, how="mean", dim=0), (x * 3).mean(0))
    close(f(x, scale=2.0, how="sum", dim=1), (x * 2).sum(1))
    close(f(x, scale=None, how="sum", dim=1, mask=x > 0), (x * (x > 0)).sum(1))
    assert f(x, scale=1, how="sum", dim=0, dtype=torch.float16).dtype == jnp.float16
    close(jax.grad(lambda x: f(x, scale=3.0, how="mean", dim=0).sum())(x), jnp.full((2, 3), 1.5))


def test_static_values_that_compare_equal_are_told_apart():
    f = torch2jax(lambda x, v: torch.full_like(x, len(repr(v))))
    values = [1, 1.0, True, 0.0, -0.0, {1, 2}, slice(3), b"ab"]
    assert [f(X, v)[0] for v in values] == [len(repr(v)) for v in values]


def test_dict_order_is_kept_both_ways():
    f = torch2jax(lambda d: {"z": torch.cat(list(d.values())), "a": d["a"]})
    result = f({"b": jnp.zeros(1), "a": jnp.ones(1)})
    assert list(result) == ["z", "a"]
    close(result["z"], np.array([0.0, 1.0]))
    close(f({"a": jnp.ones(1), "b": jnp.zeros(1)})["z"], np.array([1.0, 0.0]))
    inside = jax.jit(lambda a, b: f({"b": b, "a": a})["z"])
    close(inside(jnp.ones(1), jnp.zeros(1)), np.array([0.0, 1.0]))


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Summary:
    total: object
    label: str
    parts: list


class Cache:
    def __init__(self, keys):
        self.keys, self.ready = keys, True


@both
def test_result_containers_keep_their_type(run):
    def fn(x):
        ordered = collections.OrderedDict(b=x + 1, a=None)
        return Summary(x.sum(), "sum", [x * 2]), x.max(0), Pair(x, -x), ordered, Cache(x * 3)

    summary, top, pair, ordered, cache = run(torch2jax(fn))(X)
    assert (type(summary), summary.label, type(pair)) == (Summary, "sum", Pair)
    assert type(top) is torch.return_types.max and list(ordered) == ["b", "a"]
    assert type(cache) is Cache and cache.ready is True
    close([summary.total, summary.parts, top.values, top.indices], [X.sum(), 2 * X, 2.0, 1])
    close([pair.right, ordered["b"], cache.keys], [-X, X + 1, 3 * X])


@both
def test_model_output(run):
    outputs = pytest.importorskip("transformers.modeling_outputs")
    result = run(torch2jax(lambda x: outputs.SequenceClassifierOutput(logits=x * 2)))(X)
    assert type(result) is outputs.SequenceClassifierOutput and result.loss is None
    close([result.logits, result["logits"], result[0]], [2 * X] * 3)


def test_argument_containers_keep_their_type():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Registered:
        value: object

    def fn(pair, summary, registered, space, counts):
        assert (type(pair), type(summary), summary.label) == (Pair, Summary, "s")
        assert counts["absent"] == 0 and type(registered) is Registered
        return pair.left + summary.parts[0] + registered.value + space.x + counts["k"]

    x = jnp.asarray(X)
    arguments = Pair(x, 1), Summary(0, "s", [x]), Registered(x), types.SimpleNamespace(x=x)
    close(torch2jax(fn)(*arguments, collections.defaultdict(int, k=x)), 5 * X)


@both
def test_no_arguments_and_no_arrays(run):
    close(run(torch2jax(lambda: torch.arange(3.0)))(), np.arange(3.0))
    assert run(torch2jax(lambda x: None))(X) is None


def test_numpy_arrays_and_tensors_are_arguments_too():
    close(torch2jax(torch.add)(X, torch.ones(3)), X + 1)


DTYPES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64
complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"""


@pytest.mark.parametrize("name", [n for n in DTYPES.split() if hasattr(torch, n)])
def test_every_shared_dtype(name, x64):
    def fn(*tensors):
        assert all(t.dtype == getattr(torch, name) for t in tensors)
        return [t.clone() for t in tensors], tensors[0].t(), tensors[0].to(torch.complex128)

    matrix = jnp.array([[1, 2, 4], [8, 1, 2]]).astype(name)
    arrays = [matrix, matrix[0, 0], matrix[:0]]
    copies, transposed, values = jax.jit(torch2jax(fn))(*arrays)
    for actual, expected in zip([*copies, transposed], [*arrays, matrix.T], strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert np.asarray(actual).tobytes() == np.asarray(expected).tobytes()
    close(values, np.asarray(matrix).astype(complex))
    assert dtype_j2t(matrix.dtype) == getattr(torch, name)


def test_a_dtype_that_one_side_lacks():
    with pytest.raises(TypeError, match=r"args\[0\]\['w'\].*torch has no dtype for int4"):
        jax.eval_shape(torch2jax(lambda d: d["w"]), {"w": jnp.zeros(2, jnp.int4)})
    with pytest.raises(TypeError, match=r"key.*no dtype for key<"):
        torch2jax(lambda key: key)(key=jax.random.key(0))
    with (
        pytest.raises(TypeError, match=r"result\[1\].*JAX has no dtype for torch.complex32"),
        warnings.catch_warnings(action="ignore"),
    ):
        jax.eval_shape(torch2jax(lambda x: (x, x.to(torch.complex32))), X)


LAYOUTS = {
    "transposed": lambda x: x.t(),
    "strided": lambda x: x[:, ::2],
    "offset": lambda x: x[1:],
    "expanded": lambda x: x[0].expand(5, 4),
    "conjugate": lambda x: torch.complex(x, x).conj(),
    "negated": lambda x: torch.complex(x, x)[0, :1].conj().imag,
    "sparse": lambda x: x.to_sparse(),
    "parameter": lambda x: torch.nn.Parameter(x * 2),
    "seven axes": lambda x: x.reshape(1, 3, 1, 2, 1, 2, 1),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_result_layout(name):
    f, x = torch2jax(LAYOUTS[name]), normal(3, 4)
    for _ in range(2):  # The second call takes the short path.
        close(f(x), LAYOUTS[name](tensor(x)).to_dense(), tol=0)


@pytest.mark.slow
def test_large_results_written_in_place():
    kept = []

    def fn(x):
        y = x.sin()
        z = y * 2
        if keep:
            kept.append(z)
        return y.add_(1), z, z

    keep, f, x = False, torch2jax(fn), normal(4_000_000)
    close(f(x), (jnp.sin(x) + 1, 2 * jnp.sin(x), 2 * jnp.sin(x)))
    close(jax.jit(lambda x: f(x)[2])(x), 2 * jnp.sin(x))
    keep = True
    for array in jax.block_until_ready(f(x)):
        array.delete()
    jax.block_until_ready(f(-x))
    close(kept[0], 2 * jnp.sin(x))


def test_results_are_bit_exact_with_denormals(platform):
    if platform != "cpu":
        pytest.skip("compares with torch on the CPU")
    fn = lambda x: (x * 1e-42, F.gelu(x).softmax(0))
    x = normal(300, 300)
    close(jax.jit(lambda x: torch2jax(fn)(-x))(x), fn(-tensor(x)), tol=0)


@both
def test_labels_arrive_as_int64(run):
    logits, labels = normal(4, 3), jnp.array([0, 2, 1, 1])
    expected = F.cross_entropy(tensor(logits), tensor(labels).long())
    close(run(torch2jax(F.cross_entropy))(logits, labels), expected)


def test_examples_fix_the_dtypes_that_torch_sees():
    sizes = lambda *tensors: torch.tensor([t.itemsize for t in tensors])
    examples = torch.zeros(1, dtype=torch.int32), torch.zeros(1, dtype=torch.float64)
    assert torch2jax(sizes, *examples)(jnp.arange(5), X).tolist() == [4, 8]
    assert torch2jax(sizes)(jnp.arange(5), X).tolist() == [8, 4]


def test_an_integer_that_does_not_fit_is_an_error(platform):
    if platform != "cpu":
        pytest.skip("the check would need a sync on a GPU")
    f = torch2jax(lambda k: {"big": k * 2**33 + 5})
    assert f(jnp.array(0))["big"] == 5
    with pytest.raises(XLA_ERRORS, match=r"result\['big'\].*x64"):
        jax.block_until_ready(jax.jit(f)(jnp.array(1)))
    with pytest.raises(XLA_ERRORS, match="x64"):
        jax.block_until_ready(jax.vmap(f)(jnp.arange(2)))


def test_tracing_leaves_modules_and_generators_alone():
    norm, own = torch.nn.BatchNorm1d(3), torch.Generator().manual_seed(0)

    def fn(x, with_data):
        noise = torch.rand(1) + torch.rand(1, generator=own) + random.random() + np.random.rand()
        norm.calls = getattr(norm, "calls", 0) + 1
        y = norm(x) + noise.to(x)
        return y * x.sum().item() if with_data else y

    states = lambda: [torch.get_rng_state().tolist(), own.get_state().tolist(), random.getstate()]
    before, numpy_before = states(), np.random.get_state()[1:3]
    for with_data in (False, True):
        f = functools.partial(torch2jax(fn), with_data=with_data, rng=jax.random.key(0))
        assert jax.eval_shape(f, normal(4, 3)).shape == (4, 3)
    assert states()[:2] == before[:2]
    assert norm.num_batches_tracked == 0 and not hasattr(norm, "calls")
    close([norm.running_mean, norm.running_var], [np.zeros(3), np.ones(3)], tol=0)
    is_restored = states() == before and np.random.get_state()[2] == numpy_before[1]
    if not is_restored and sys.version_info >= (3, 12) and thread_state.other_threads():
        pytest.xfail("Beside another thread, a trial may leave Python's and NumPy's draws.")
    assert is_restored


def test_a_closed_over_module_is_updated_by_real_calls():
    norm, twin, x = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3), normal(4, 3)
    close(jax.jit(torch2jax(norm))(x), twin(tensor(x)))
    close(dict(norm.state_dict()), dict(twin.state_dict()))


def test_a_table_cached_on_first_use_is_valid():
    table = functools.cache(lambda n: torch.arange(n) * 2.0)
    close(jax.jit(torch2jax(lambda x: x + table(3).to(x)))(X), X + np.arange(3) * 2)
    close(table(3), np.arange(3) * 2.0)


def test_cholesky_of_an_input_plus_a_closed_over_tensor():
    shift, a = torch.eye(3) * -1, normal(3, 3)
    a = a @ a.T + 2 * jnp.eye(3)
    f = torch2jax(lambda a: torch.linalg.cholesky(a + shift))
    close(jax.jit(f)(a), jnp.linalg.cholesky(a - jnp.eye(3)))


@both
def test_data_dependent_python(run):
    f = run(torch2jax(lambda x: x.exp() if x.sum() > 0 else torch.from_numpy(x.cpu().numpy() * 2)))
    close([f(X), f(-X)], [2 * X, np.exp(-X)])


def test_results_assembled_in_a_fresh_tensor():
    def fn(x):
        out = torch.zeros(2, 3)
        out[0] = x
        out[1] += x * 2
        return out, torch.add(x, x, out=torch.empty(0))

    close(jax.jit(torch2jax(fn))(X), fn(tensor(X)))


def test_examples_give_values_when_made_up_ones_fail():
    def fn(x):
        assert x[0].item() < 0, "needs a negative start"
        return x + 1

    close(torch2jax(fn)(X), X + 1)
    close(jax.jit(torch2jax(fn, tensor(X)))(X), X + 1)
    with pytest.raises(AssertionError, match="negative start") as caught:
        jax.jit(torch2jax(fn))(X)
    assert "output_shapes" in "".join(caught.value.__notes__)


@pytest.mark.parametrize(
    "shapes", [torch.Size([3]), jax.ShapeDtypeStruct((3,), "float32"), lambda x: x]
)
def test_with_output_shapes_nothing_runs_at_trace_time(shapes):
    calls = []
    f = torch2jax(lambda x: calls.append(1) or x.relu_(), output_shapes=shapes)
    compiled, x = jax.jit(f).lower(X).compile(), jnp.asarray(X)
    assert not calls
    close([compiled(x), compiled(x), x], [X.clip(0), X.clip(0), X])
    assert len(calls) == 2


def test_a_function_may_use_autograd_itself():
    def force(x):
        x = x.requires_grad_()
        return -torch.autograd.grad((x**3).sum(), x, create_graph=True)[0]

    for fn in (force, lambda x: -torch.func.grad(lambda v: (v**3).sum())(x)):
        f = torch2jax(fn)
        close([f(X), jax.grad(lambda x, f=f: f(x).sum())(X)], [-3 * X**2, -6 * X])


def test_the_callers_torch_state_does_not_leak_in():
    weight = torch.eye(3)
    f = jax.jit(torch2jax(lambda x: (x @ weight + torch.zeros(3), torch.tensor(weight.is_meta))))
    x = normal(2, 3)
    contexts = [
        torch.autocast("cpu", torch.bfloat16),
        torch.inference_mode(),
        torch.no_grad(),
        torch.device("meta"),
    ]
    for context in contexts:
        jax.clear_caches()
        with context:
            results = jax.block_until_ready(
                [f(x)[0], f(x)[0], jax.grad(lambda x: f(x)[0].sum())(x)]
            )
        close(results, [x, x, jnp.ones_like(x)], tol=0)
    with torch.autocast("cpu"), torch.no_grad():
        jax.block_until_ready(f(x))
        assert torch.is_autocast_enabled("cpu") and not torch.is_grad_enabled()


def test_calls_show_under_the_functions_name(tmp_path):
    def my_layer(x):
        return x * 2

    f = jax.jit(jax.grad(lambda x: (torch2jax(my_layer)(x) ** 2).sum()))
    assert "vjp my_layer" in str(jax.make_jaxpr(f)(X))
    jax.block_until_ready(f(X))
    with jax.profiler.trace(tmp_path):
        jax.block_until_ready(f(X))
    profile = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    names = {e.name for plane in profile.planes for line in plane.lines for e in line.events}
    assert any("vjp_my_layer" in name for name in names)


def test_disable_jit():
    with jax.disable_jit():
        close(jax.grad(lambda x: torch2jax(torch.sin)(x).sum())(X), np.cos(X))
