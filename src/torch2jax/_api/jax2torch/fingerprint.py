"""Notices writes that torch does not count, such as those through `.data` or NumPy.

The backward pass reads some of the inputs again, weights above all. Copies would cost their memory
for each call in the graph, so the forward pass keeps 64 bits for each and the backward compares.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

# Any large odd numbers will do. Multiplying by one permutes the 32-bit words.
_SPREAD, _MIX = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)


def fingerprints(arrays: Sequence[jax.Array]) -> jax.Array:
    return jnp.concatenate([_fingerprint(array) for array in arrays])


def _fingerprint(array: jax.Array) -> jax.Array:
    """Two sums of integers, so the value does not depend on the order in which XLA adds.

    The sum of the words shows any change to a single one. The other sum scrambles each word with
    its position first, so that it shows a shuffle, a fill or a change of signs.
    """
    words = _words(array).ravel()
    scrambled = words + jax.lax.iota(np.uint32, words.size) * _SPREAD
    scrambled = (scrambled ^ (scrambled >> 15)) * _MIX
    scrambled = scrambled ^ (scrambled >> 13)
    # On the CPU XLA does this in one pass. For a `jnp.sum` it would first store the terms.
    zero = np.uint32(0)
    sums = jax.lax.reduce(
        (words, scrambled), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), (0,)
    )
    return jnp.stack(sums)


def _words(array: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(array):
        return jnp.stack([_words(array.real), _words(array.imag)])
    if array.dtype == bool:
        return array.astype(np.uint32)
    unsigned = np.dtype(f"uint{8 * min(array.dtype.itemsize, 4)}")
    return jax.lax.bitcast_convert_type(array, unsigned).astype(np.uint32)
