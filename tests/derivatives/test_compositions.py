"""Seeded compositions of transformations, against the same functions in `jax.numpy`."""

import jax
import jax.numpy as jnp
import pytest
import torch
from support import close, normal

from torch2jax import torch2jax

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

# Every function and every transformation has the form (vector, vector) -> vector, so all compose.
FUNCTIONS = {
    "elementwise": (lambda a, b: a.sin() * b.tanh(), lambda a, b: jnp.sin(a) * jnp.tanh(b)),
    "mixing": (
        lambda a, b: torch.outer(a, b).softmax(0) @ a,
        lambda a, b: jax.nn.softmax(jnp.outer(a, b), 0) @ a,
    ),
    "complex": (
        lambda a, b: torch.fft.fft(torch.complex(a, b).cos()).imag / 9,
        lambda a, b: jnp.fft.fft(jnp.cos(a + 1j * b)).imag / 9,
    ),
    "branching": (
        lambda a, b: (a * b).cos() if a[0] > b[1] else a.sin() + b,
        lambda a, b: jnp.where(a[0] > b[1], jnp.cos(a * b), jnp.sin(a) + b),
    ),
    "in place": (
        lambda a, b: a.mul_(2).sin() * b[a.argmax()],
        lambda a, b: jnp.sin(2 * a) * b[a.argmax()],
    ),
    "unused": (lambda a, b: a.cos(), lambda a, b: jnp.cos(a)),
}
rows = lambda v: jnp.stack([v, 0.5 - v])
TRANSFORMS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "grad": lambda f: jax.grad(lambda a, b: jnp.sin(f(a, b)).sum()),
    "vjp": lambda f: lambda a, b: sum(jax.vjp(f, a, b)[1](jnp.cos(b))),
    "jvp": lambda f: lambda a, b: sum(jax.jvp(f, (a, b), (b, jnp.sin(a)))),
    "linearize": lambda f: lambda a, b: jax.linearize(lambda v: f(a, v), b)[1](a),
    "jacfwd": lambda f: lambda a, b: jax.jacfwd(f, 1)(a, b) @ a,
    "jacrev": lambda f: lambda a, b: jax.jacrev(f)(a, b) @ b,
    "vmap first": lambda f: lambda a, b: jax.vmap(f, (0, None))(rows(a), b).prod(0),
    "vmap second": lambda f: lambda a, b: jax.vmap(f, (None, 1), 1)(a, rows(b).T) @ a[:2],
    "vmap both": lambda f: lambda a, b: b[:2] @ jax.vmap(f)(rows(a), rows(b)),
    "scan": lambda f: lambda a, b: jax.lax.scan(lambda c, v: (f(c, v) / 2, None), a, rows(b))[0],
    "cond": lambda f: lambda a, b: jax.lax.cond(a[1] > 0, f, lambda a, b: f(b, a), a, b),
}
WRAPPED = {name: torch2jax(pair[0]) for name, pair in FUNCTIONS.items()}


@hypothesis.settings(
    max_examples=80,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
@hypothesis.given(
    name=st.sampled_from(list(FUNCTIONS)),
    transforms=st.lists(st.sampled_from(list(TRANSFORMS)), min_size=2, max_size=3),
    seed=st.integers(0, 99),
)
def test_compositions(name, transforms, seed, x64):
    f, g = WRAPPED[name], FUNCTIONS[name][1]
    for transform in transforms:
        f, g = TRANSFORMS[transform](f), TRANSFORMS[transform](g)
    a, b = normal(2, 3, seed=seed).astype("float64")
    close(jax.jit(f)(a, b), jax.jit(g)(a, b), tol=1e-8)
