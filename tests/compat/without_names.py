"""Runs torch2jax as if a release had renamed private names. Usage: without_names.py FEATURE...

A release that renames a name also updates its own uses of it, so the name is hidden only from
torch2jax. Each trial is a fork of this process, which has imported JAX and torch but not started
them. First all names of a feature go at once, and every other feature must still work. Then each
name goes alone, and the feature must give the right result, or an error that names what is gone.
"""

import gc
import json
import multiprocessing
import os
import sys
import warnings

os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2", CUDA_VISIBLE_DEVICES="")

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import torch
import torch._dynamo
import torch.utils.checkpoint
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import torch2jax
from torch2jax._compat import private
from torch2jax._compat.private_names import ATTRIBUTES, CALLS, FALLS_BACK, FEATURES, WEAKENED
from torch2jax.errors import UntestedVersionWarning

X = np.arange(4, dtype=np.float32)
close = np.testing.assert_allclose


def cube(**options):
    return torch2jax.torch2jax(lambda x: (x**3).sum(), **options)


def call():
    close(jax.jit(cube())(X), 36)


def derivatives():
    close(jax.grad(cube())(X), 3 * X**2)


def draws_and_higher_derivatives():
    noisy = torch2jax.torch2jax(lambda x: x + torch.rand_like(x))
    first, again, other = (noisy(X, rng=jax.random.key(seed)) for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).all()
    close(jax.jvp(jax.grad(cube()), (X,), (X,))[1], 6 * X**2)


def vmap():
    close(jax.vmap(cube())(X), X**3)


def side_effects():
    seen = []
    jax.jit(torch2jax.torch2jax(lambda x: seen.append(x.tolist()), has_side_effect=True))(X)
    jax.effects_barrier()
    assert seen[-1] == X.tolist()


def auto_axes():
    rows = NamedSharding(Mesh(np.array(jax.devices()), "rows"), PartitionSpec("rows"))
    close(jax.jit(jax.vmap(cube()))(jax.device_put(X, rows)), X**3)


def wrap_module():
    layer = torch.nn.Linear(4, 1)
    apply, params, state = torch2jax.wrap_module(layer)
    close(apply(params, state, X)[0], layer(torch.tensor(X)).detach(), atol=1e-5)


def fuse():
    close(jax.jit(cube(fuse="strict"))(X), 36)


def fused_autocast():
    product = torch2jax.torch2jax(lambda x: x @ x, fuse="strict", autocast=jnp.bfloat16)
    assert "bf16" in jax.export.export(jax.jit(product), platforms=["cuda"])(X).mlir_module()


def jax2torch():
    x, f = torch.tensor(X, requires_grad=True), torch2jax.jax2torch(lambda x: jnp.sum(x**3))
    close(torch.autograd.grad(f(x), x)[0], 3 * X**2)
    close(torch.vmap(torch.func.grad(f))(x.detach()), 3 * X**2)


# Each probe, with the features that it needs beside calls.
PROBES = {
    call: set(),
    derivatives: {"derivatives"},
    draws_and_higher_derivatives: {"derivatives"},
    vmap: {"vmap"},
    side_effects: {"side effects"},
    auto_axes: {"a mesh with Auto axes", "vmap"},
    wrap_module: {"wrap_module"},
    fuse: {"fuse="},
    fused_autocast: {"fuse=", "fusion under autocast"},
    jax2torch: {"jax2torch"},
}


def faults_without(paths, probes):
    feature, resolve = FEATURES[paths[0]], private._resolve

    def resolve_others(path):
        if path in paths:
            raise AttributeError(path)
        return resolve(path)

    private._resolve = resolve_others
    faults = []
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UntestedVersionWarning)
        for probe in probes:
            try:
                probe()
            except Exception as error:
                may_stop = feature in {ATTRIBUTES, CALLS, *PROBES[probe]}
                explains = any(f"has no {path}, which" in str(error) for path in paths)
                if not (may_stop and explains):
                    faults.append(f"{probe.__name__} without {paths}: {error!r}")
    if feature in WEAKENED and not any(feature in str(w.message) for w in warned):
        faults.append(f"no warning without {paths}")
    return faults


def trials_of(feature):
    paths = [path for path in FEATURES if FEATURES[path] == feature]
    own = [probe for probe, needs in PROBES.items() if feature in needs][:1]
    if feature == FALLS_BACK:
        yield [path for path in paths if not is_only_way(path)], list(PROBES)
    else:
        yield paths, list(PROBES)
    if own or feature in {ATTRIBUTES, CALLS, *WEAKENED}:
        yield from (([path], own or [call]) for path in paths)


def is_only_way(path):
    """Whether `path` is one of two alternatives, and the installed JAX lacks the other."""
    if path == "jax._src.mesh.abstract_mesh_context_manager":
        return not hasattr(jax._src.config, "abstract_mesh_context_manager")
    return path == "jax._src.tree_util._registry" and not hasattr(jax.tree_util, "is_tree_node")


if __name__ == "__main__":
    trials = [trial for feature in sys.argv[1:] for trial in trials_of(feature)]
    gc.freeze()  # Or each fork's collector would touch, and so copy, all of this process.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        found = [pool.apply_async(faults_without, trial).get(timeout=120) for trial in trials]
    removed = {path for paths, _ in trials for path in paths} | set(filter(is_only_way, FEATURES))
    removed = [path for path in removed if FEATURES[path] in sys.argv[1:]]
    print(json.dumps({"faults": [f for faults in found for f in faults], "removed": removed}))
