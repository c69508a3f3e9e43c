"""Functions from scientific libraries under `fuse=True`, compared with torch in value and gradient.

Each case pins how it fuses, and docs/fusion.md has the same table. As for the other real libraries,
this runs only on request: see `scripts/libraries`.
"""

import os
import re
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import close

from torch2jax import torch2jax
from torch2jax.errors import PerformanceWarning

if os.environ.get("TORCH2JAX_TEST_LIBRARIES") != "1":
    pytest.skip("run scripts/libraries to test real libraries", allow_module_level=True)

pytestmark = pytest.mark.host
WHOLLY, AROUND_A_CALL, NOT_FUSED = "wholly", "around one torch call", "an ordinary call"
CASES = {}


def case(library, name, outcome=WHOLLY):
    """Registers a function that returns a torch function and its arguments.

    The gradient is taken with respect to the first argument.
    """
    return lambda make: CASES.setdefault((library, name), (make, outcome))[0]


# torchani

WATERS = torch.tensor([[8, 1, 1, 8, 1]])


def atoms():
    return 4 * torch.rand(1, 5, 3)


def ani():
    import torchani

    return torchani.arch.simple_ani(("H", "O"), "wb97x-631gd", radial_shifts=4, angular_shifts=2)


@case("torchani", "ANI energy", NOT_FUSED)  # It reads the most neighbours of any atom into Python.
def _():
    model = ani()
    return lambda x: model((WATERS, x)).energies, atoms()


@case("torchani", "TwoBodyDispersionD3")
def _():
    from torchani.potentials import TwoBodyDispersionD3

    model = TwoBodyDispersionD3.from_functional(("H", "O"), "wb97x", cutoff=3.0)
    return lambda x: model(WATERS, x), atoms()


@case("torchani", "RepulsionXTB")
def _():
    from torchani.potentials import RepulsionXTB

    model = RepulsionXTB(("H", "O"), cutoff=3.0)
    return lambda x: model(WATERS, x), atoms()


@case("torchani", "ANINetworks")
def _():
    model = ani()
    kinds = model.species_converter(WATERS)  # It skips absent elements, so these must be fixed.
    return lambda x: model.neural_networks(kinds, x), torch.rand(1, 5, model.aev_computer.out_dim)


# MACE


def mace():
    from mace import modules  # It lets e3nn load its tables, so it comes first.

    from e3nn import o3  # isort: skip

    block = modules.interaction_classes["RealAgnosticResidualInteractionBlock"]
    model = modules.MACE(
        *(4.0, 4, 5, 1, block, block, 2, 2, o3.Irreps("4x0e + 4x1o"), o3.Irreps("4x0e")),
        *(np.zeros(2), 3.0, [1, 8], 2, torch.nn.functional.silu),
        radial_MLP=[8],
    )
    edges = (1 - torch.eye(4)).nonzero().T
    graph = {
        "node_attrs": torch.eye(2)[[1, 0, 0, 1]],
        "edge_index": edges,
        "shifts": torch.zeros(12, 3),
        "unit_shifts": torch.zeros(12, 3),
        "cell": torch.zeros(3, 3),
        "batch": torch.zeros(4, dtype=torch.int64),
        "ptr": torch.tensor([0, 4]),
    }
    return model, graph


@case("MACE", "energy")
def _():
    model, graph = mace()
    energy = lambda x, graph: model(graph | {"positions": x}, compute_force=False)["energy"]
    return energy, 2 * torch.rand(4, 3), graph


@case("MACE", "forces")
def _():
    model, graph = mace()
    forces = torch.enable_grad()(lambda x: model(graph | {"positions": x}, training=True)["forces"])
    return forces, 2 * torch.rand(4, 3)


# neuraloperator


@case("neuraloperator", "FNO")
def _():
    from neuralop.models import FNO

    return FNO((4, 4), 1, 1, 4, n_layers=2), torch.randn(2, 1, 8, 8)


@case("neuraloperator", "TFNO")
def _():
    from neuralop.models import TFNO

    return TFNO((4,), 1, 1, 4, n_layers=1, rank=0.5), torch.randn(2, 1, 8)


@case("neuraloperator", "H1Loss")
def _():
    from neuralop import H1Loss

    loss = H1Loss(d=2)
    return lambda x, y: loss(x, y), torch.randn(2, 1, 6, 6), torch.randn(2, 1, 6, 6)


# Pyro


@case("Pyro", "a model's log-density")
def _():
    import pyro
    import pyro.distributions as dist

    observed = torch.randn(6)

    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 2.0))
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
        with pyro.plate("data", 6):
            pyro.sample("y", dist.Normal(mean, scale), obs=observed)

    @pyro.validation_enabled(False)  # Or it would warn of an infinite value, which is a branch.
    def log_density(z):
        given = pyro.poutine.condition(model, {"mean": z[0], "scale": z[1].exp()})
        return pyro.poutine.trace(given).get_trace().log_prob_sum()

    return log_density, torch.randn(2)


@case("Pyro", "a spline flow")
def _():
    import pyro.distributions as dist

    base = dist.Normal(torch.zeros(2), torch.ones(2)).to_event(1)
    spline = dist.transforms.Spline(2, count_bins=4)
    return lambda x: dist.TransformedDistribution(base, [spline]).log_prob(x), torch.randn(3, 2)


@case("Pyro", "GaussianHMM")
def _():
    import pyro.distributions as dist

    def log_density(x):
        noise = dist.MultivariateNormal(torch.zeros(2), torch.eye(2))
        hmm = dist.GaussianHMM(noise, 0.9 * torch.eye(2), noise, torch.eye(2), noise, duration=4)
        return hmm.log_prob(x)

    return log_density, torch.randn(4, 2)


@case("Pyro", "ZeroInflatedPoisson")
def _():
    import pyro.distributions as dist

    def log_density(z, counts):
        return dist.ZeroInflatedPoisson(z[0].exp(), gate=z[1].sigmoid()).log_prob(counts)

    return log_density, torch.randn(2), torch.tensor([0.0, 2, 1])


# BoTorch


def fitted_process():
    from botorch.models import SingleTaskGP

    x = torch.rand(6, 2)
    model = SingleTaskGP(x, x.sum(-1, keepdim=True).sin()).eval()
    model.posterior(x)  # This fills its caches.
    return model


@case("BoTorch", "posterior mean", NOT_FUSED)  # A kernel asks whether its two inputs are equal.
def _():
    model = fitted_process()
    return lambda x: model.posterior(x).mean, torch.rand(3, 2)


@case("BoTorch", "LogExpectedImprovement", NOT_FUSED)  # GPyTorch branches on the variance.
def _():
    from botorch.acquisition import LogExpectedImprovement

    return LogExpectedImprovement(fitted_process(), best_f=0.9), torch.rand(3, 1, 2)


@case("BoTorch", "Warp")
def _():
    from botorch.models.transforms.input import Warp

    return Warp(d=2, indices=[0, 1], bounds=torch.tensor([[0.0, 0], [1, 1]])).eval(), torch.rand(
        3, 2
    )


@case("BoTorch", "Hartmann")
def _():
    from botorch.test_functions import Hartmann

    return Hartmann(dtype=torch.float32), torch.rand(3, 6)


# kornia


def image(channels=3):
    return 0.1 + 0.8 * torch.rand(1, channels, 8, 8)


@case("kornia", "gaussian_blur2d")
def _():
    from kornia.filters import gaussian_blur2d

    return lambda x, sigma: gaussian_blur2d(x, 3, sigma), image(), torch.ones(1, 2)


@case("kornia", "rgb_to_lab")
def _():
    from kornia.color import rgb_to_lab

    return rgb_to_lab, image()


@case("kornia", "ssim_loss")
def _():
    from kornia.losses import ssim_loss

    return lambda x, y: ssim_loss(x, y, 3), image(), image()


@case("kornia", "warp_perspective")
def _():
    from kornia.geometry import warp_perspective

    matrix = torch.eye(3)[None] + 0.02 * torch.randn(1, 3, 3)
    return lambda m, x: warp_perspective(x, m, (6, 6)), matrix, image(1)


@case("kornia", "find_homography_dlt")
def _():
    from kornia.geometry import find_homography_dlt

    points = torch.rand(1, 8, 2)
    return find_homography_dlt, points, 2 * points + 0.05 * torch.randn(1, 8, 2)


@case("kornia", "So3.exp")
def _():
    from kornia.geometry.liegroup import So3

    return lambda v: So3.exp(v).matrix(), torch.randn(2, 3)


# PyG

EDGES = torch.tensor([[0, 1, 1, 2, 3, 3, 4], [1, 0, 2, 1, 3, 4, 0]])


def graph_layer(name, *args, **kwargs):
    import torch_geometric.nn

    return getattr(torch_geometric.nn, name)(*args, **kwargs).eval(), torch.randn(5, 3), EDGES


case("PyG", "GCNConv")(lambda: graph_layer("GCNConv", 3, 4))
case("PyG", "GATConv")(lambda: graph_layer("GATConv", 3, 2, heads=2))
case("PyG", "SAGEConv")(lambda: graph_layer("SAGEConv", 3, 4))
case("PyG", "TransformerConv")(lambda: graph_layer("TransformerConv", 3, 2, heads=2))
case("PyG", "ChebConv")(lambda: graph_layer("ChebConv", 3, 2, K=2))


@case("PyG", "sort_edge_index", AROUND_A_CALL)
def _():
    from torch_geometric.utils import remove_self_loops, scatter, sort_edge_index

    def degrees(weights, edges):
        edges, weights = sort_edge_index(*remove_self_loops(edges, weights), num_nodes=5)
        return scatter(weights.square(), edges[0], dim_size=5)

    return degrees, torch.rand(7), EDGES


@case("PyG", "subgraph")
def _():
    from torch_geometric.utils import subgraph

    layer, x, edges = graph_layer("GraphConv", 3, 2)
    return lambda x, edges: layer(x, subgraph(x[:, 0] > 0, edges)[0]), x, edges


@case("PyG", "global_max_pool")
def _():
    from torch_geometric.nn import global_max_pool

    return lambda x, batch: global_max_pool(x, batch, 2), torch.randn(5, 3), torch.arange(5) // 3


# stable-baselines3


def policy(algorithm, environment):
    import stable_baselines3

    options = {"policy_kwargs": {"net_arch": [8]}, "device": "cpu", "seed": 0}
    return getattr(stable_baselines3, algorithm)("MlpPolicy", environment, **options).policy


@case("stable-baselines3", "PPO policy")
def _():
    net = policy("PPO", "Pendulum-v1")
    return lambda x: net(x, deterministic=True), torch.randn(4, 3)


@case("stable-baselines3", "evaluate_actions")
def _():
    return policy("PPO", "CartPole-v1").evaluate_actions, torch.randn(4, 4), torch.arange(4) % 2


@case("stable-baselines3", "SAC actor")
def _():
    net = policy("SAC", "Pendulum-v1")
    return lambda x: net.actor(x, deterministic=True), torch.randn(4, 3)


@case("stable-baselines3", "DQN values")
def _():
    return policy("DQN", "CartPole-v1").q_net, torch.randn(4, 4)


def total(results, sine):
    return sum(sine(y + 0.5).sum() for y in jax.tree.leaves(results))


@pytest.mark.parametrize(("library", "name"), CASES)
def test_a_function_fuses_as_pinned_and_matches_torch(library, name):
    torch.manual_seed(0)
    make, outcome = CASES[library, name]
    fn, *tensors = make()
    f, arrays = torch2jax(fn, fuse=True), jax.tree.map(torch.Tensor.numpy, tensors)
    step = jax.grad(lambda *xs: (total(ys := f(*xs), jnp.sin), ys), has_aux=True)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", PerformanceWarning)
        calls = jax.jit(f).lower(*arrays).as_text().count("custom_call @torch2jax")
        lowered = jax.jit(step).lower(*arrays)
    ours = [str(w.message) for w in seen if w.category.__module__.startswith("torch2jax")]
    if outcome == NOT_FUSED:
        assert len(ours) == 1 and "cannot be fused" in ours[0]
    else:
        assert (ours, calls) == ([], int(outcome == AROUND_A_CALL)), (calls, *ours)

    gradient, results = lowered.compile()(*arrays)
    expected = fn(tensors[0].requires_grad_(), *tensors[1:])
    (wanted,) = torch.autograd.grad(total(expected, torch.sin), tensors[0])
    close(results, expected, 1e-3)
    scale = wanted.abs().max()
    assert scale > 0
    close(gradient / scale.item(), wanted / scale, 1e-3)


def test_the_manual_has_the_same_table():
    manual = (Path(__file__).parents[2] / "docs/fusion.md").read_text()
    for (library, name), (_, outcome) in CASES.items():
        (row,) = re.findall(rf"^\| {library} \|(.*)\|$", manual, re.MULTILINE)
        assert name in row.split("|")[[WHOLLY, AROUND_A_CALL, NOT_FUSED].index(outcome)]
