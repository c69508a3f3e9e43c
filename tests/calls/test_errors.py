"""What the user sees when the function, its result or an option is wrong."""

import collections
import queue
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import XLA_ERRORS, close

from torch2jax import torch2jax

GOOD, BAD = np.array([1.0, 2.0], np.float32), np.array([-1.0, 2.0], np.float32)


class Negative(Exception):
    pass


def inner_helper(x):
    if x.min() < 0:
        raise Negative("below zero")


def picky(x):
    inner_helper(x)
    return x.sqrt()


def test_an_exception_keeps_its_type_message_and_frames():
    f = jax.jit(torch2jax(picky))
    with pytest.raises(XLA_ERRORS) as caught:
        jax.block_until_ready(f(BAD))
    text = str(caught.value)
    assert "Negative: below zero" in text and "in picky" in text and "in inner_helper" in text
    assert "runner.py" not in text
    close(f(GOOD), np.sqrt(GOOD))


def test_an_eager_call_raises_the_exception_itself():
    f = torch2jax(picky)
    f(GOOD).block_until_ready()
    with pytest.raises(Negative, match="below zero") as caught:
        jax.block_until_ready(f(BAD))
    assert "inner_helper" in "".join(caught.value.__notes__)


def test_a_fault_found_while_tracing_is_torchs_own(capfd):
    with pytest.raises(RuntimeError, match="size of tensor a"):
        jax.jit(torch2jax(torch.add))(GOOD, jnp.ones(3))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: {"a": [x, x[:1]]}, r"result\['a'\]\[1\] has shape \(1,\)"),
        (lambda x: {"a": [x.int(), x]}, r"result\['a'\]\[0\] has dtype torch.int32"),
        (lambda x: {"a": [x]}, r"result\['a'\] is a list of 1, but .* a list of 2"),
        (lambda x: {"b": [x, x]}, r"result is a dict with keys \['b'\]"),
        (lambda x: {"a": [x, 3]}, r"result\['a'\]\[1\] is 3, but .* a tensor"),
    ],
)
@pytest.mark.parametrize("declared", [False, True])
def test_a_wrong_result_is_named(wrong, message, declared):
    shapes = {"a": [torch.Size([2])] * 2} if declared else None
    f = torch2jax(lambda x: wrong(x) if x[0] < 0 else {"a": [x, x]}, output_shapes=shapes)
    for _ in range(2):  # Before and after the short path opens.
        with pytest.raises(XLA_ERRORS, match=message):
            jax.block_until_ready(jax.jit(f)(BAD))
        close(jax.jit(f)(GOOD), [GOOD, GOOD])


def test_a_python_value_that_depends_on_the_data_is_not_frozen():
    with pytest.raises(TypeError, match=r"result\[1\] is a Python number.*as a tensor"):
        torch2jax(lambda x: (x, x.sum().item()))(GOOD)
    assert torch2jax(lambda x: (x, x.shape[0]))(GOOD)[1] == 2
    f = torch2jax(lambda x: (x, "up" if x[0] > 0 else "down"))
    assert f(GOOD)[1] == "up"
    with pytest.raises(XLA_ERRORS, match=r"result\[1\] is 'down'"):
        jax.block_until_ready(f(BAD))


def test_named_tuples_are_matched_by_name():
    first, swapped, other = (collections.namedtuple("Pair", f) for f in ("a b", "b a", "c d"))
    f = torch2jax(lambda x: (first if x[0] > 0 else swapped)(a=x, b=-x))
    close([f(GOOD).a, f(BAD).a], [GOOD, BAD])
    f = torch2jax(lambda x: (first if x[0] > 0 else other)(x, -x))
    f(GOOD)
    with pytest.raises(XLA_ERRORS, match="structure of a result"):
        f(BAD)


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (lambda x: [x], "result is a list"),
        (lambda x: bytes(8), "result is"),
        (lambda x: None, "result is None"),
        (lambda x: x[:1], r"has shape \(1,\)"),
        (lambda x: x.int(), "has dtype torch.int32"),
        (lambda x: x.add_(1), r"changed args\[0\] in place"),
    ],
)
def test_a_function_that_the_handler_calls_bare_is_checked_too(later, message):
    switch = queue.SimpleQueue()  # Nothing watches a queue, so the function seems to have one path.
    f = jax.jit(torch2jax(lambda x: x * 2 if switch.empty() else later(x)))
    close([f(GOOD) for _ in range(3)], [2 * GOOD] * 3)
    switch.put(None)
    with pytest.raises(XLA_ERRORS, match=message):
        jax.block_until_ready(f(jnp.array(GOOD)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vmap_method": "fast"}, "vmap_method must be one of"),
        ({"on_error": "ignore"}, "on_error must be one of"),
        ({"lock": "yes"}, "lock must be"),
        ({"batch_axis": 0}, "no option 'batch_axis'"),
        ({"in_specs": jax.P()}, "in_specs needs out_specs"),
        ({"batch_axes": (0, 0)}, "batch_axes is .* does not fit"),
        ({"batch_axes": 3}, r"axis 3 for args\[0\]"),
        ({"output_shapes": (2,)}, "torch.Size"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        torch2jax(torch.sin, **options)(GOOD)


def test_other_bad_input():
    with pytest.raises(TypeError, match="torch_fn must be"):
        torch2jax(3)
    with pytest.raises(TypeError, match="rng must be a JAX key"):
        torch2jax(torch.sin)(GOOD, rng=0)
    with pytest.raises(ValueError, match="lazy module"):
        torch2jax(torch.nn.LazyLinear(2))(GOOD)
    with pytest.raises(TypeError, match="result is a NumPy array"):
        torch2jax(lambda x: x.cpu().numpy())(GOOD)
    with pytest.raises(ValueError, match="rows on axis 0"):
        torch2jax(torch.sum, batch_axes=0)(GOOD)


def test_self_referential_and_deep_arguments():
    loop, deep = [GOOD], GOOD
    loop += [loop, loop]
    for _ in range(100_000):
        deep = [deep]
    for argument in (loop, deep):
        with pytest.raises(ValueError, match="contains itself, or is nested"):
            torch2jax(lambda x: x)(argument)


def test_a_jax_computation_inside_is_refused():
    inner = jax.jit(jnp.sin)
    inner(GOOD), inner(GOOD)
    fn = lambda x: torch.tensor(np.array(inner(x.cpu().numpy()))) if x[0] < 0 else x
    with pytest.raises(RuntimeError) as caught:
        torch2jax(fn)(BAD)
    assert "cannot run a JAX computation" in "".join(caught.value.__notes__)
    with pytest.raises(XLA_ERRORS, match="cannot run a JAX computation"):
        jax.block_until_ready(jax.jit(torch2jax(fn))(BAD))
    close(inner(GOOD), np.sin(GOOD))


def test_on_error_nan_fills_and_warns_once():
    f = torch2jax(lambda x: (picky(x), x.argmax()), on_error="nan")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = jax.block_until_ready([f(BAD), jax.jit(f)(BAD), f(GOOD)])
    assert ["below zero" in str(w.message) for w in caught] == [True]
    close(results, [(np.full(2, np.nan), 0)] * 2 + [(np.sqrt(GOOD), 1)])


@pytest.mark.filterwarnings("ignore:.*on_error")
def test_on_error_nan_spoils_only_the_failing_row():
    f = jax.value_and_grad(lambda x: torch2jax(picky, on_error="nan")(x).sum())
    good = (np.sqrt(GOOD).sum(), 0.5 / np.sqrt(GOOD))
    bad = (np.nan, np.full(2, np.nan))
    close(f(BAD), bad)
    close(jax.vmap(f)(np.stack([GOOD, BAD])), [np.stack(v) for v in zip(good, bad, strict=True)])


def test_on_error_nan_does_not_hide_a_wrong_shape():
    f = torch2jax(lambda x: x[x > 0], output_shapes=torch.Size([2]), on_error="nan")
    with pytest.raises(XLA_ERRORS, match="has shape"):
        jax.block_until_ready(f(BAD))


def test_side_effects_are_not_dropped_merged_or_hoisted():
    seen, mutex = [], threading.Lock()

    def log(x):
        with mutex:
            seen.append(1)
        return x * 2

    f = torch2jax(log, has_side_effect=True, output_shapes=lambda x: x)

    def program(x):
        f(x), f(x)
        return jax.lax.scan(lambda c, _: (c + f(x), None), x, length=3)[0].sum()

    for transformed, calls in [(program, 5), (jax.grad(program), 5), (jax.vmap(program), 10)]:
        seen.clear()
        jax.block_until_ready(jax.jit(transformed)(GOOD))
        jax.effects_barrier()
        assert len(seen) == calls


def test_a_side_effect_with_no_argument_stays_in_its_loop():
    counter = iter(range(1, 99))
    f = torch2jax(
        lambda: torch.tensor(float(next(counter))),
        has_side_effect=True,
        output_shapes=torch.Size([]),
    )
    product = lambda x: jax.lax.scan(lambda c, _: (c * f(), None), x, length=4)[0]
    assert jax.grad(product)(1.0) == 1 * 2 * 3 * 4


def test_a_side_effect_with_no_result():
    seen = []
    f = torch2jax(lambda x: seen.append(x.clone()), has_side_effect=True)
    jax.jit(lambda x: f(x + 1))(GOOD)
    jax.effects_barrier()
    close(seen, [GOOD + 1])


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda: torch2jax(torch.add)(jnp.ones(2), key=jax.random.key(0)), r"key: .* as rng="),
        (lambda: torch2jax(torch.sin, rng=0), "rng= to each call"),
        (lambda: torch2jax(torch.nn.ReLU), r"instance: ReLU\("),
        (lambda: torch2jax(torch.sin)(1.0), "For a tensor, pass a JAX array"),
        (lambda: torch2jax(lambda x, w=jnp.ones(2): x * w)(jnp.ones(2)), "as an argument"),  # noqa: B008
        (lambda: torch2jax(torch.neg)(np.array([2**40])), r"args\[0\] .*jax_enable_x64"),
    ],
)
def test_a_newcomers_mistake_names_its_remedy(mistake, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy):
        mistake()
