"""Fits a neural ODE: a PyTorch module is the vector field, diffrax solves it, and optax trains it.

The data are noisy trajectories of a damped pendulum. A solver calls its vector field hundreds of
times on a few numbers, so the module is fused: XLA compiles its operators into the solver's loop.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import torch
from torch import nn

from torch2jax import wrap_module

TIMES = np.linspace(0, 10, 51)
WINDOW = 6  # Training is on short pieces of the trajectories, where errors have not yet grown.
NOISE = 0.02


def pendulum(state: jax.Array) -> jax.Array:
    angle, speed = state
    return jnp.stack([speed, -jnp.sin(angle) - 0.2 * speed])


def solve(field: Callable[..., jax.Array], starts: jax.Array, times: np.ndarray) -> jax.Array:
    """The trajectories, in an array of shape (starts, times, 2)."""

    def one(start: jax.Array) -> jax.Array:
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, state, args: field(state)),
            diffrax.Tsit5(),
            t0=times[0],
            t1=times[-1],
            dt0=0.1,
            y0=start,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-5),
            max_steps=256,
        ).ys

    return jax.vmap(one)(starts)


def fit(net: nn.Module, data: np.ndarray, steps: int) -> tuple[Callable[..., Any], list[float]]:
    """The trained vector field, and the loss at each step."""
    apply, params, state = wrap_module(net, fuse="strict")
    optimizer = optax.adam(optax.cosine_decay_schedule(2e-2, steps))

    def loss(params: Any, pieces: jax.Array) -> jax.Array:
        predicted = solve(lambda y: apply(params, state, y)[0], pieces[:, 0], TIMES[:WINDOW])
        return jnp.mean((predicted - pieces) ** 2)

    @jax.jit
    def step(params: Any, opt_state: Any, pieces: jax.Array) -> tuple[Any, Any, jax.Array]:
        value, grads = jax.value_and_grad(loss)(params, pieces)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, value

    pieces = np.concatenate([data[:, i : i + WINDOW] for i in range(len(TIMES) - WINDOW + 1)])
    opt_state, losses, rng = optimizer.init(params), [], np.random.default_rng(0)
    for i in range(steps):
        params, opt_state, value = step(params, opt_state, rng.choice(pieces, 64))
        losses.append(float(value))
        if i % 100 == 0 or i == steps - 1:
            print(f"step {i:4}: loss {losses[-1]:.5f}")
    return lambda y: apply(params, state, y)[0], losses


def plot(data: np.ndarray, true: Any, learnt: Any, losses: list[float], path: Path) -> None:
    figure, (phase, course, training) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
    phase.scatter(*data.reshape(-1, 2).T, s=4, color="0.75", linewidths=0, label="training data")
    phase.plot(*true.T, color="black", label="pendulum")
    phase.plot(*learnt.T, "--", color="tab:red", label="neural ODE")
    phase.set(xlabel="angle", ylabel="angular speed", title="From a start that it has not seen")
    phase.legend(loc="lower right")
    course.plot(TIMES, true[:, 0], color="black")
    course.plot(TIMES, learnt[:, 0], "--", color="tab:red")
    course.set(xlabel="time", ylabel="angle", title="The same trajectory over time")
    training.semilogy(losses, linewidth=0.8)
    training.set(xlabel="step", ylabel="mean squared error", title="Training")
    figure.savefig(path, dpi=120)
    print(f"Wrote {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--plot", type=Path, default=Path("neural_ode.png"))
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    starts = np.vstack([[2.2, 0.0], rng.uniform([-2.5, -0.5], [2.5, 0.5], (24, 2))])
    held_out, *rest = np.asarray(solve(pendulum, jnp.asarray(starts), TIMES))
    data = np.float32(rest + rng.normal(0, NOISE, np.shape(rest)))

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 2))
    field, losses = fit(net, data, args.steps)
    (learnt,) = np.asarray(solve(field, jnp.asarray(starts[:1]), TIMES))

    error = np.sqrt(np.mean((learnt - held_out) ** 2))
    print(f"Held-out trajectory: RMS error {error:.3f}, on values of RMS {held_out.std():.3f}")
    plot(data, held_out, learnt, losses, args.plot)
    if not error < 0.3 * held_out.std():
        raise SystemExit("The neural ODE does not follow the pendulum. Train it for more steps.")


if __name__ == "__main__":
    main()
