"""One real job with each of several torch libraries, compared with the same job in plain torch.

Every job is pure, so a `StateWarning` fails it. The libraries are not among the test dependencies,
so this runs only on request: `scripts/libraries` installs them and sets TORCH2JAX_TEST_LIBRARIES=1.
"""

import os

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from support import close, normal, tensor
from torch import nn

from torch2jax import torch2jax, wrap_module, write_back

if os.environ.get("TORCH2JAX_TEST_LIBRARIES") != "1":
    pytest.skip("run scripts/libraries to test real libraries", allow_module_level=True)

import diffrax
import diffusers
import gpytorch
import peft
import torchdiffeq
import transformers
import zuko
from e3nn import o3

pytestmark = pytest.mark.filterwarnings("error::torch2jax.errors.StateWarning")

STEPS = 4


def trainable(module):
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def torch_gradients(module):
    return {name: weight.grad for name, weight in trainable(module).items()}


# Both trainers use momentum. Adam would scale a gradient that is only rounding up to a whole step.
def train_in_jax(loss_fn, params, state, rate):
    """`loss_fn(params, state)` returns the loss and the new state."""
    optimizer = optax.sgd(rate, momentum=0.9)

    @jax.jit
    def step(params, state, opt_state):
        (loss, state), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, state)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), state, opt_state, loss

    opt_state, losses = optimizer.init(params), []
    for _ in range(STEPS):
        params, state, opt_state, loss = step(params, state, opt_state)
        losses.append(loss)
    return params, state, losses


def train_in_torch(loss_fn, module, rate):
    optimizer = torch.optim.SGD(trainable(module).values(), rate, momentum=0.9)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = loss_fn()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    assert losses[-1] < losses[0]
    return losses


@pytest.mark.parametrize("name", ["DDIMScheduler", "DPMSolverMultistepScheduler"])
def test_diffusers_samples_a_unet_and_differentiates_the_sample(name):
    unet = diffusers.UNet2DModel(
        sample_size=4,
        in_channels=1,
        out_channels=1,
        layers_per_block=1,
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        norm_num_groups=2,
    ).eval()
    # A multistep scheduler counts its steps and keeps earlier outputs. `set_timesteps` resets
    # both, so the whole loop is pure although a single step is not.
    scheduler = getattr(diffusers, name)(num_train_timesteps=100)

    def sample(image):
        scheduler.set_timesteps(3)
        for time in scheduler.timesteps:
            image = scheduler.step(unet(image, time).sample, time, image).prev_sample
        return image

    f = torch2jax(sample)
    noise, target = normal(2, 1, 4, 4), normal(2, 1, 4, 4, seed=1)
    image = jax.jit(f)(noise)
    gradient = jax.jit(jax.grad(lambda noise: (f(noise) * target).sum()))(noise)
    jax.block_until_ready((image, gradient))  # The plain run below shares the scheduler.

    torch_noise = tensor(noise, grad=True)
    expected = sample(torch_noise)
    (expected * tensor(target)).sum().backward()
    close(image, expected, tol=1e-4)
    close(gradient, torch_noise.grad, tol=1e-4)


class Regression(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel())

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    def loss(self, x, y):
        return -gpytorch.mlls.ExactMarginalLogLikelihood(self.likelihood, self)(self(x), y)


def test_gpytorch_fits_hyperparameters_with_optax():
    x = jnp.linspace(0, 1, 12)[:, None]
    y = jnp.sin(6 * x[:, 0]) + 0.1 * normal(12)
    model = Regression(tensor(x), tensor(y))
    apply, params, state = wrap_module(model, method="loss")

    params, _, losses = train_in_jax(lambda p, s: apply(p, s, x, y), params, state, rate=0.1)

    close(losses, train_in_torch(lambda: model.loss(tensor(x), tensor(y)), model, rate=0.1))
    close(params, trainable(model))


def test_gpytorch_predicts_with_a_gradient():
    x = torch.linspace(0, 1, 12)[:, None]
    ours, theirs = (Regression(x, torch.sin(6 * x[:, 0])).eval() for _ in range(2))
    upper_bound = lambda model, x: ((y := model(x)).mean + y.stddev).sum()
    points = jnp.array([[0.3], [1.2]])

    f = torch2jax(lambda x: upper_bound(ours, x))
    actual = jax.jit(jax.value_and_grad(f))(points)

    torch_points = tensor(points, grad=True)
    expected = upper_bound(theirs, torch_points)
    close(actual, (expected, torch.autograd.grad(expected, torch_points)[0]), tol=1e-4)


class Potential(nn.Module):
    """The energy of a few atoms, which does not change when they are rotated."""

    def __init__(self):
        super().__init__()
        irreps = o3.Irreps.spherical_harmonics(2)
        self.harmonics = o3.SphericalHarmonics(irreps, normalize=True)
        self.product = o3.FullyConnectedTensorProduct(irreps, irreps, "4x0e")
        self.readout = o3.Linear("4x0e", "0e")

    def forward(self, positions):
        count = len(positions)
        others = (torch.arange(count)[:, None] + torch.arange(1, count)) % count
        bonds = positions[others] - positions[:, None]
        weights = torch.exp(-bonds.norm(dim=-1, keepdim=True) / 2)
        density = (weights * self.harmonics(bonds)).sum(1)
        return self.readout(self.product(density, density).tanh()).sum()


def test_e3nn_gives_energy_and_forces_and_trains_on_forces():
    model = Potential()
    apply, params, state = wrap_module(model)
    positions = normal(4, 3)

    def force_loss(params, positions):
        energy, slope = jax.value_and_grad(lambda r: apply(params, state, r)[0])(positions)
        return (slope**2).sum(), (energy, -slope)

    evaluate = jax.jit(jax.grad(force_loss, has_aux=True))
    grads, (energy, forces) = evaluate(params, positions)

    torch_positions = tensor(positions, grad=True)
    expected = model(torch_positions)
    (slope,) = torch.autograd.grad(expected, torch_positions, create_graph=True)
    (slope**2).sum().backward()
    close((energy, forces), (expected, -slope))
    close(grads, torch_gradients(model), tol=1e-4)

    rotation = o3.rand_matrix().numpy()
    _, rotated = evaluate(params, positions @ rotation)
    close(rotated, (energy, forces @ rotation), tol=1e-4)


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, time, y):
        return self.net(y) * torch.cos(time)


class NeuralODE(nn.Module):
    def __init__(self, solve):
        super().__init__()
        self.field = Field()
        self.solve = solve

    def forward(self, start):
        times = torch.tensor([0.0, 1.0])
        return self.solve(self.field, start, times, rtol=1e-5, atol=1e-6)[-1]


@pytest.mark.parametrize("solve", [torchdiffeq.odeint, torchdiffeq.odeint_adjoint])
def test_torchdiffeq_differentiates_a_neural_ode_in_both_modes(solve):
    model = NeuralODE(solve)
    apply, params, state = wrap_module(model)
    start = normal(2)

    grads = jax.jit(jax.grad(lambda p: (apply(p, state, start)[0] ** 2).sum()))(params)
    jacobian = jax.jit(jax.jacfwd(lambda y: apply(params, state, y)[0]))(start)

    (model(tensor(start)) ** 2).sum().backward()
    close(grads, torch_gradients(model), tol=1e-4)
    close(jacobian, torch.autograd.functional.jacobian(model, tensor(start)), tol=1e-4)


class Density(nn.Module):
    def __init__(self):
        super().__init__()
        self.flow = zuko.flows.NSF(2, context=1, transforms=2, bins=4, hidden_features=(8,))

    def forward(self, x, context):
        return -self.flow(context).log_prob(x).mean()


def test_zuko_trains_a_flow():
    model = Density()
    apply, params, state = wrap_module(model)
    context = normal(16, 1)
    x = context + 0.5 * normal(16, 2, seed=1)

    params, _, losses = train_in_jax(lambda p, s: apply(p, s, x, context), params, state, rate=0.01)

    close(losses, train_in_torch(lambda: model(tensor(x), tensor(context)), model, rate=0.01))
    close(params, trainable(model))


def lora_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
    )
    adapters = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), adapters)


def test_peft_trains_lora_adapters_and_merges_them():
    model, reference = lora_model(), lora_model()
    apply, params, state = wrap_module(model)
    assert len(params) == 4 and all("lora_" in name for name in params)
    tokens = jax.random.randint(jax.random.key(0), (2, 6), 0, 16)
    ids = tensor(tokens).long()

    def loss_fn(params, state):
        out, state = apply(params, state, tokens, labels=tokens, use_cache=False, train=True)
        return out.loss, state

    params, state, losses = train_in_jax(loss_fn, params, state, rate=0.05)
    write_back(model, params, state)

    close(losses, train_in_torch(lambda: reference(ids, labels=ids).loss, reference, rate=0.05))
    close(params, trainable(reference))
    close(model.merge_and_unload()(ids).logits, reference(ids).logits)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.filterwarnings("error::torch2jax.errors.PerformanceWarning")  # As when it cannot fuse.
def test_diffrax_integrates_a_torch_vector_field(fuse):
    field = Field()
    apply, params, state = wrap_module(field, fuse=fuse)
    start, steps = normal(2), 8

    def loss_fn(params):
        term = diffrax.ODETerm(lambda time, y, params: apply(params, state, time, y)[0])
        solution = diffrax.diffeqsolve(
            term, diffrax.Heun(), 0.0, 1.0, 1 / steps, start, args=params, max_steps=steps
        )
        return (solution.ys[-1] ** 2).sum()

    loss, grads = jax.jit(jax.value_and_grad(loss_fn))(params)

    y = tensor(start)
    for time in torch.arange(steps) / steps:
        slope = field(time, y)
        y = y + (slope + field(time + 1 / steps, y + slope / steps)) / (2 * steps)
    expected = (y**2).sum()
    expected.backward()
    close(loss, expected)
    close(grads, torch_gradients(field))
