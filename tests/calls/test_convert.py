"""`t2j`, `j2t` and their tree forms."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import close, normal

from torch2jax import dtype_j2t, dtype_t2j, j2t, t2j, tree_j2t, tree_t2j

VIEWS = {
    "strided": lambda t: t[:, ::2],
    "transposed": lambda t: t.t(),
    "offset": lambda t: t.flatten()[1:],
    "expanded": lambda t: t[:1].expand(5, 4),
    "conjugate": lambda t: torch.complex(t, t).conj(),
    "negated": lambda t: torch.complex(t, t).conj().imag,
    "one negated": lambda t: torch.complex(t, t)[0, :1].conj().imag,
    "one row": lambda t: t.view(1, 3, 4),
    "scalar": lambda t: t[1, 1],
    "empty": lambda t: t[:0],
    "requires grad": lambda t: t.requires_grad_() * 2,
    "bfloat16": lambda t: t.bfloat16().t(),
    "bool": lambda t: t > 0,
}


@pytest.mark.parametrize("via", ["dlpack", "cpu"])
@pytest.mark.parametrize("name", VIEWS)
def test_round_trip(name, via, platform):
    original = VIEWS[name](torch.randn(3, 4, device="cuda" if platform == "gpu" else "cpu"))
    array = t2j(original, via=via)
    back = j2t(array, via=via)
    close([array, back], [original, original], tol=0)
    assert (back.dtype, back.device) == (original.dtype, original.device)


@pytest.mark.parametrize("via", ["dlpack", "cpu"])
def test_float8(via):
    original = torch.tensor([0.5, -2.0]).to(torch.float8_e4m3fn)
    array = t2j(original, via=via)
    assert array.dtype == jnp.float8_e4m3fn
    close([array.astype("float32"), j2t(array, via=via).float()], [original.float()] * 2)


@pytest.mark.host
def test_when_memory_is_shared():
    array, original = normal(64), torch.ones(64)
    assert j2t(array).data_ptr() == array.unsafe_buffer_pointer()
    assert t2j(original).unsafe_buffer_pointer() == original.data_ptr()
    copy, back = t2j(original, via="cpu"), j2t(array, via="cpu")
    original.zero_(), back.zero_()
    close([copy, array], [np.ones(64), normal(64)])


def test_wide_integers():
    assert t2j(torch.tensor([7])).dtype == jnp.int32
    with pytest.raises(ValueError, match="x64"):
        t2j(torch.tensor([2**40]))


def test_trees():
    tree = collections.OrderedDict(b=[torch.ones(2), "text"], a={"z": None, "y": torch.zeros(1)})
    arrays = tree_t2j(tree)
    assert isinstance(arrays["b"][0], jax.Array) and list(arrays["a"]) == ["z", "y"]
    back = tree_j2t(arrays)
    assert type(back) is collections.OrderedDict and back["b"][1] == "text"
    assert torch.equal(back["b"][0], tree["b"][0])


def test_dtypes():
    assert (dtype_t2j(torch.bfloat16), dtype_j2t(jnp.bfloat16)) == (jnp.bfloat16, torch.bfloat16)
    with pytest.raises(TypeError, match="JAX has no dtype"):
        dtype_t2j(torch.qint8)


def test_bad_input(devices):
    for kind in (TypeError, RuntimeError):
        with pytest.raises(kind, match="torch2jax"):
            jax.jit(j2t)(jnp.ones(1))
    with pytest.raises(TypeError, match=r"must be a torch\.Tensor"):
        t2j(np.ones(1))
    with pytest.raises(ValueError, match="via must be"):
        t2j(torch.ones(1), via="pipe")
    mesh = jax.sharding.Mesh(devices(2), "x")
    with pytest.raises(ValueError, match=r"spans 2 devices.*addressable_shards"):
        j2t(jax.device_put(jnp.ones(2), jax.NamedSharding(mesh, jax.P("x"))))
