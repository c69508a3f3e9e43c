"""`torch.compile`d functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import close, normal
from torch._dynamo.backends.common import aot_autograd

from torch2jax import torch2jax

X = np.array([-1.0, 2.0, -3.0], np.float32)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_it_stays_compiled_forward_and_backward():
    runs = []

    def compiler(label):
        def compile_graph(graph, _):
            run = lambda args: runs.append(label) or graph(*args)
            run._boxed_call = True
            return run

        return compile_graph

    backend = aot_autograd(fw_compiler=compiler("forward"), bw_compiler=compiler("backward"))
    fn = torch.compile(lambda x: (x.sin() * x).sum(), backend=backend)
    f, g = torch2jax(fn), lambda x: (jnp.sin(x) * x).sum()
    for transform in (jax.hessian, jax.jacfwd, jax.vmap):
        close(transform(f)(X), transform(g)(X))
        runs.clear()
        close([jax.value_and_grad(f)(X), f(X)], [jax.value_and_grad(g)(X), g(X)])
        fn(torch.ones(3))
        assert runs == ["forward", "backward", "forward", "forward"]


@pytest.mark.slow
def test_inductor_with_dropout():
    f = torch2jax(torch.compile(lambda x: torch.nn.functional.dropout(x.exp())))
    x, key, state = normal(64), jax.random.key(0), torch.get_rng_state()
    value, pullback = jax.vjp(lambda x: f(x, rng=key), x)
    close([*pullback(jnp.ones(64)), *pullback(jnp.ones(64)), f(x, rng=key)], [value] * 3)
    assert 10 < (value == 0).sum() < 54 and torch.equal(torch.get_rng_state(), state)
    with pytest.raises(Exception, match="uncompiled"):
        jax.block_until_ready(jax.jvp(lambda x: f(x, rng=key), (x,), (x,)))
