"""Ctrl-C at any point of a call that XLA runs on the main thread."""

import contextlib
import gc
import inspect
import itertools
import sys
import threading

import jax
import jax.numpy as jnp
import pytest
import torch
from support import close, normal

from torch2jax import torch2jax
from torch2jax._modes import locks


def thread_state():
    c = torch._C
    state = {
        "grad": torch.is_grad_enabled(),
        "keys": (
            str(c._dispatch_tls_local_include_set()),
            str(c._dispatch_tls_local_exclude_set()),
        ),
        "modes": (c._len_torch_function_stack(), c._len_torch_dispatch_stack()),
        "transforms": c._functorch.get_dynamic_layer_stack_depth(),
        "multithreading": c._is_multithreading_enabled(),
        "hooks refused": c._autograd._saved_tensors_hooks_get_disabled_error_message(),
        "no_execution": jax._src.config.no_execution.value,
        "locked": locks.PROCESS_LOCK._is_owned(),
    }
    if jax.default_backend() == "gpu":
        state["stream"] = torch.cuda.current_stream()
    return state


@contextlib.contextmanager
def interrupted_at(position):
    """Raises where Python looks for signals: as a function starts, and as a builtin returns."""
    count, fired = itertools.count(), []

    def profile(frame, event, _):
        in_call = jax._src.config.no_execution.value
        # A generator also has a "call" as it is closed, and Python does not look then.
        is_start = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if in_call and (is_start or event == "c_return") and next(count) == position:
            fired.append(f"{event} in {frame.f_code.co_qualname}")
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield fired
    finally:
        sys.setprofile(None)


def noisy(x):
    return (x + 0 * torch.rand(3)).tanh().sum()


def gradient(**options):
    f, key = torch2jax(noisy, **options), jax.random.key(0)
    return jax.grad(lambda x: f(x, rng=key))


def second_order():
    slope = jax.grad(torch2jax(lambda x: x.tanh().sum()))
    return lambda x: jax.jvp(slope, (x,), (x,))[1]


STEPS = {
    "gradient": (gradient, contextlib.nullcontext, 3),
    "locked": (lambda: gradient(lock=True, on_error="nan"), torch.no_grad, 5),
    "second_order": (second_order, contextlib.nullcontext, 7),
    "callers_mode": (lambda: torch2jax(torch.tanh), lambda: torch.device("meta"), 1),
}


@pytest.mark.parametrize("make, context, stride", STEPS.values(), ids=STEPS)
def test_an_interrupt_anywhere_leaves_the_thread_as_it_was(make, context, stride):
    assert threading.current_thread() is threading.main_thread()
    step, x = jax.jit(make()), normal(3).block_until_ready()
    expected = [step(x).block_until_ready() for _ in range(3)][-1]
    gc.collect()
    gc.freeze()  # Each interrupt is followed by a collection.
    with context():
        before = thread_state()
        for position in itertools.count(0, stride):
            caught = False
            with interrupted_at(position) as fired:
                try:
                    step(x).block_until_ready()
                except KeyboardInterrupt:
                    caught = True
            assert (caught, thread_state()) == (bool(fired), before), fired
            if not fired:
                break
    assert position > 5
    close(step(x), expected)
    close(torch.func.grad(torch.sin)(torch.zeros(())), 1.0)  # It refuses to run under hooks.


def test_an_error_while_the_caller_handles_an_interrupt_stays_an_error():
    def fails(x):
        raise ArithmeticError("no good")

    f = torch2jax(fails, output_shapes=lambda x: x)
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.raises(ArithmeticError, match="no good"):
            f(jnp.ones(3))
