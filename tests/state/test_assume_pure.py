"""`assume_pure=True` is the user's promise that whatever the function changes is harmless."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import close

from torch2jax import torch2jax
from torch2jax.errors import StateWarning

pytestmark = pytest.mark.filterwarnings("error")
X = np.array([[1.0, 3.0], [2.0, 0.5]], np.float32)


class Noise:
    """Like a library's object that keeps statistics."""

    def __init__(self):
        self.evaluations, self.log = 0, []

    def __call__(self, t):
        self.evaluations += 1
        self.log.append(t)
        return t.sin()


def test_the_warning_names_it():
    with pytest.warns(StateWarning, match="assume_pure=True"):
        jax.jit(torch2jax(Noise()))(X)


@pytest.mark.parametrize(("fuse", "calls"), [(False, 1), ("strict", 0)])
def test_it_is_vectorised_and_fused_without_a_warning(fuse, calls):
    noise = Noise()
    f = torch2jax(noise, assume_pure=True, fuse=fuse)
    close(jax.jit(jax.vmap(f))(X), np.sin(X))
    assert noise.evaluations == len(noise.log) == calls
    close(jax.jit(jax.grad(lambda x: f(x).sum()))(X), jnp.cos(X))
