"""Small torch functions inside JAX's solvers and samplers, with `fuse=` and without.

Each program is a function of a *model*: a JAX function of parameters and an input. The contenders
differ only in where that comes from.
"""

import functools
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from harness import CALL, JAX, OURS, TORCHAX, Case, Contenders, Step
from torch import Tensor

from torch2jax import torch2jax

Fn = Callable[..., Any]


def normal(*shape: int, scale: float = 1.0) -> jax.Array:
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return jnp.asarray(scale * values)


# The models, each in torch and in jax.numpy


def regression_in_torch(weights: Tensor, x: Tensor, y: Tensor) -> Tensor:
    logits = x @ weights
    return (y * logits - F.softplus(logits)).sum() - 0.5 * weights.square().sum()


def regression_in_jax(weights: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    logits = x @ weights
    return (y * logits - jax.nn.softplus(logits)).sum() - 0.5 * jnp.square(weights).sum()


def mlp_in_torch(layers: list[tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
    for weight, bias in layers[:-1]:
        x = F.linear(x, weight, bias).tanh()
    return F.linear(x, *layers[-1])


def mlp_in_jax(layers: list[tuple[jax.Array, jax.Array]], x: jax.Array) -> jax.Array:
    for weight, bias in layers[:-1]:
        x = jnp.tanh(x @ weight.T + bias)
    return x @ layers[-1][0].T + layers[-1][1]


def mlp_layers(*sizes: int) -> list[tuple[jax.Array, jax.Array]]:
    pairs = itertools.pairwise(sizes)
    return [(normal(n, m, scale=m**-0.5), normal(n, scale=0.1)) for m, n in pairs]


def curve_in_torch(p: Tensor, t: Tensor) -> Tensor:
    return p[0] * torch.exp(-p[1] * t) * torch.cos(p[2] * t + p[3]) + p[4]


def curve_in_jax(p: jax.Array, t: jax.Array) -> jax.Array:
    return p[0] * jnp.exp(-p[1] * t) * jnp.cos(p[2] * t + p[3]) + p[4]


def transformer_in_torch(blocks: list[list[Tensor]], x: Tensor) -> Tensor:
    for qkv, out, up, down in blocks:
        heads = F.linear(F.layer_norm(x, x.shape[-1:]), qkv).unflatten(-1, (3, 4, -1))
        attended = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
        x = x + F.linear(attended.transpose(1, 2).flatten(2), out)
        x = x + F.linear(F.linear(F.layer_norm(x, x.shape[-1:]), up).relu(), down)
    return x


def transformer_in_jax(blocks: list[list[jax.Array]], x: jax.Array) -> jax.Array:
    for qkv, out, up, down in blocks:
        heads = (jax.nn.standardize(x) @ qkv.T).reshape(*x.shape[:2], 3, 4, -1)
        attended = jax.nn.dot_product_attention(*jnp.moveaxis(heads, 2, 0))
        x = x + attended.reshape(x.shape) @ out.T
        x = x + jax.nn.relu(jax.nn.standardize(x) @ up.T) @ down.T
    return x


# The programs. Each gives a function to jit, and its arguments.


def log_density_of(model: Fn) -> Fn:
    x = normal(200, 10)
    y = (x @ normal(10) > normal(200)).astype(jnp.float32)
    return lambda weights: model(weights, x, y)


def hmc(model: Fn) -> tuple[Fn, tuple]:
    """32 chains, each making 50 moves of 10 leapfrog steps."""
    slope = jax.value_and_grad(log_density_of(model))

    def leapfrog(state: tuple, _: None) -> tuple[tuple, None]:
        position, momentum, _, gradient = state
        momentum = momentum + 0.01 * gradient
        position = position + 0.02 * momentum
        height, gradient = slope(position)
        return (position, momentum + 0.01 * gradient, height, gradient), None

    def move(old: tuple, key: jax.Array) -> tuple[tuple, None]:
        kick, coin = jax.random.split(key)
        momentum = jax.random.normal(kick, (10,))
        (position, final, *rest), _ = jax.lax.scan(
            leapfrog, (old[0], momentum, *old[1:]), length=10
        )
        gain = rest[0] - old[1] - 0.5 * (final @ final - momentum @ momentum)
        accept = functools.partial(jnp.where, jnp.log(jax.random.uniform(coin)) < gain)
        return jax.tree.map(accept, (position, *rest), old), None

    def chain(key: jax.Array) -> jax.Array:
        start = jnp.zeros(10)
        return jax.lax.scan(move, (start, *slope(start)), jax.random.split(key, 50))[0][0]

    return lambda keys: jax.vmap(chain)(keys).mean(0), (jax.random.split(jax.random.key(0), 32),)


def nuts(model: Fn) -> tuple[Fn, tuple]:
    import blackjax

    sampler = blackjax.nuts(log_density_of(model), 0.05, jnp.ones(10))

    def step(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        state = sampler.step(key, state)[0]
        return state, state.position

    def chain(keys: jax.Array) -> jax.Array:
        return jax.lax.scan(step, sampler.init(jnp.zeros(10)), keys)[1].mean(0)

    return chain, (jax.random.split(jax.random.key(0), 200),)


def ode(model: Fn) -> tuple[Fn, tuple]:
    import diffrax

    def solve(layers: Any, start: jax.Array) -> jax.Array:
        term = diffrax.ODETerm(lambda t, y, layers: model(layers, y))
        solution = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, 2.0, 0.02, start, layers)
        return jnp.square(solution.ys).sum()

    return solve, (mlp_layers(4, 64, 64, 4), normal(4))


def ode_gradient(model: Fn) -> tuple[Fn, tuple]:
    solve, args = ode(model)
    return jax.grad(solve), args


def least_squares(model: Fn) -> tuple[Fn, tuple]:
    import optimistix

    t = jnp.linspace(0, 5, 200)
    measured = curve_in_jax(jnp.array([2.0, 0.5, 3.0, 0.3, 0.1]), t) + normal(200, scale=0.01)

    def fit(guess: jax.Array) -> jax.Array:
        # Rounding decides when a tolerance is met. So none is, and all contenders take 30 steps.
        solver = optimistix.LevenbergMarquardt(rtol=0.0, atol=0.0)
        return optimistix.least_squares(
            lambda p, _: model(p, t) - measured, solver, guess, max_steps=30, throw=False
        ).value

    return fit, (jnp.array([1.0, 1.0, 2.7, 0.0, 0.0]),)


def pinn(model: Fn) -> tuple[Fn, tuple]:
    """The gradient of a loss on the Laplacian at 256 points."""

    def residual(layers: Any, point: jax.Array) -> jax.Array:
        hessian = jax.hessian(lambda point: model(layers, point)[0])(point)
        return jnp.trace(hessian) + jnp.prod(jnp.sin(point))

    def loss(layers: Any, points: jax.Array) -> jax.Array:
        return jnp.mean(jax.vmap(residual, (None, 0))(layers, points) ** 2)

    return jax.value_and_grad(loss), (mlp_layers(2, 64, 64, 1), normal(256, 2))


def transformer_gradient(model: Fn) -> tuple[Fn, tuple]:
    shapes = [(768, 256), (256, 256), (1024, 256), (256, 1024)]
    blocks = [[normal(n, m, scale=m**-0.5) for n, m in shapes] for _ in range(2)]
    step = jax.value_and_grad(lambda blocks, x: jnp.mean(model(blocks, x) ** 2))
    return step, (blocks, normal(8, 64, 256))


class Work(NamedTuple):
    title: str
    program: Callable[[Fn], tuple[Fn, tuple]]
    in_torch: Fn
    in_jax: Fn
    tolerance: float = 1e-3


REGRESSION, MLP = (regression_in_torch, regression_in_jax), (mlp_in_torch, mlp_in_jax)
SMALL = {
    # Rounding changes which moves a sampler accepts, so only its averages agree.
    "hmc": Work("HMC, 32 chains", hmc, *REGRESSION, tolerance=0.1),
    "nuts": Work("BlackJAX NUTS", nuts, *REGRESSION, tolerance=0.2),
    "ode": Work("diffrax Tsit5", ode, *MLP),
    "ode-gradient": Work("diffrax Tsit5, gradient", ode_gradient, *MLP),
    "least-squares": Work("Levenberg-Marquardt", least_squares, curve_in_torch, curve_in_jax),
    "pinn": Work("a PINN's Laplacian step", pinn, *MLP),
}
TRANSFORMER = Work(
    "2-layer transformer, gradient", transformer_gradient, transformer_in_torch, transformer_in_jax
)


def through_torchax(fn: Fn) -> Fn:
    import torchax.interop

    def model(*args: Any) -> Any:
        with torchax.default_env():
            return torchax.interop.call_torch(fn, *args)

    return model


def has_torchax() -> bool:
    try:
        importlib.import_module("torchax")
    except (ImportError, AttributeError):  # It names operators that the newest torch has dropped.
        return False
    return True


def models(work: Work, with_torchax: bool = False) -> dict[str, Callable[[], Fn]]:
    found = {
        OURS: lambda: torch2jax(work.in_torch, fuse="strict"),
        JAX: lambda: work.in_jax,
        CALL: lambda: torch2jax(work.in_torch),
    }
    if with_torchax and has_torchax():
        found[TORCHAX] = lambda: through_torchax(work.in_torch)
    return found


def compiled(work: Work) -> Contenders:
    def step(model: Callable[[], Fn]) -> Step:
        program, args = work.program(model())
        return functools.partial(jax.jit(program), *args)

    return {name: functools.partial(step, model) for name, model in models(work, True).items()}


def from_scratch(work: Work) -> Contenders:
    """Each step wraps, traces, compiles and runs. Imports happen in a first step, untimed."""

    def step(model: Callable[[], Fn]) -> Any:
        jax.clear_caches()
        program, args = work.program(model())
        return jax.jit(program)(*args)

    ours_and_jax = {name: models(work)[name] for name in (OURS, JAX)}
    return {
        name: lambda m=model: functools.partial(step, m) for name, model in ours_and_jax.items()
    }


# Unchanged libraries. A row is left out where its library is missing.


def rollouts() -> Contenders:
    """50 steps of 32 pendulums, whose actions a stable-baselines3 policy draws."""
    from gymnasium.spaces import Box
    from stable_baselines3.common.policies import ActorCriticPolicy

    policy = ActorCriticPolicy(Box(-8, 8, (3,)), Box(-2, 2, (1,)), lambda _: 0, log_std_init=-3)
    linear = [*policy.mlp_extractor.policy_net[::2], policy.action_net]
    layers = [(jnp.array(m.weight.detach()), jnp.array(m.bias.detach())) for m in linear]
    fused = torch2jax(lambda seen: policy(seen[None])[0][0], fuse="strict")

    def twin(seen: jax.Array, rng: jax.Array) -> jax.Array:
        return mlp_in_jax(layers, seen) + np.exp(-3) * jax.random.normal(rng, (1,))

    def step(act: Fn) -> Step:
        def swing(state: tuple, key: jax.Array) -> tuple[tuple, jax.Array]:
            angle, speed = state
            torque = act(jnp.stack([jnp.cos(angle), jnp.sin(angle), speed]), rng=key)[0]
            speed += 0.75 * jnp.sin(angle) + 0.15 * torque
            return (angle + 0.05 * speed, speed), jnp.cos(angle)

        def episode(angle: jax.Array, keys: jax.Array) -> jax.Array:
            return jax.lax.scan(swing, (angle, jnp.zeros(())), keys)[1]

        reward = jax.jit(lambda *starts: jax.vmap(episode)(*starts).mean())
        keys = jax.random.split(jax.random.key(0), (32, 50))
        return functools.partial(reward, 3 + normal(32, scale=0.5), keys)

    return {OURS: lambda: step(fused), JAX: lambda: step(twin)}


def first_mace_gradient() -> Contenders:
    """The forces on 8 atoms. Each step wraps, traces, compiles and runs."""
    from mace import modules  # It lets e3nn load its tables, so it comes first.

    from e3nn.o3 import Irreps  # isort: skip

    block = modules.interaction_classes["RealAgnosticResidualInteractionBlock"]
    model = modules.MACE(
        *(4.0, 8, 5, 2, block, block, 2, 2, Irreps("16x0e + 16x1o"), Irreps("16x0e")),
        *(np.zeros(2), 7.0, [1, 8], 3, F.silu),
    )
    edges = (1 - torch.eye(8)).nonzero().T
    graph = {
        "node_attrs": torch.eye(2).repeat(4, 1),
        "edge_index": edges,
        **dict.fromkeys(("shifts", "unit_shifts"), torch.zeros(edges.shape[1], 3)),
        "cell": torch.zeros(3, 3),
        "batch": torch.zeros(8, dtype=torch.int64),
        "ptr": torch.tensor([0, 8]),
    }

    def energy(positions: Tensor) -> Tensor:
        return model(graph | {"positions": positions}, compute_force=False)["energy"].sum()

    def step(fuse: Any) -> jax.Array:
        jax.clear_caches()
        return jax.jit(jax.grad(torch2jax(energy, fuse=fuse)))(normal(8, 3))

    return {OURS: lambda: lambda: step("strict"), CALL: lambda: lambda: step(False)}


def case(title: str, make: Callable[[Work], Contenders], work: Work) -> Case:
    return Case(title, functools.partial(make, work), (JAX,), tolerance=work.tolerance)


CASES = {
    **{f"fused-{name}": case(f"fused: {w.title}", compiled, w) for name, w in SMALL.items()},
    "fused-transformer": case(f"fused: {TRANSFORMER.title}", compiled, TRANSFORMER),
    **{
        f"first-{name}": case(f"fused, first result: {w.title}", from_scratch, w)
        for name, w in SMALL.items()
    },
}
if importlib.util.find_spec("stable_baselines3"):
    # The two draw other numbers, so only their average rewards agree.
    CASES["fused-policy"] = Case(
        "fused: a stable-baselines3 policy", rollouts, (JAX,), tolerance=0.02
    )
if importlib.util.find_spec("mace"):
    CASES["first-mace"] = Case("fused, first result: MACE's forces", first_mace_gradient, (CALL,))
