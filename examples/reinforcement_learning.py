"""Trains a torch policy to balance a pole, in an environment that is written in JAX.

Acting, stepping the environments and updating the weights all lie in one jitted loop, so no Python
runs during training. The policy is ordinary torch code: it samples from a `torch.distributions`
object, for one observation at a time. The method is REINFORCE, with the mean return as a baseline.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import torch
from torch import nn

from torch2jax import wrap_module

HORIZON, DISCOUNT, TIME_STEP = 200, 0.98, 0.02
GRAVITY, CART_MASS, POLE_MASS, HALF_LENGTH, FORCE = 9.8, 1.0, 0.1, 0.5, 10.0


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))

    def forward(self, observation: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Whether to push the cart to the right, and the log-probability of that choice."""
        choices = torch.distributions.Categorical(logits=self.net(observation))
        action = choices.sample()
        return action, choices.log_prob(action)


def advance(state: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One step of a pole on a cart. Also says whether the pole is still up, on the track."""
    position, speed, angle, spin = state
    mass, sine, cosine = CART_MASS + POLE_MASS, jnp.sin(angle), jnp.cos(angle)
    push = (FORCE * (2 * action - 1) + POLE_MASS * HALF_LENGTH * spin**2 * sine) / mass
    inertia = HALF_LENGTH * (4 / 3 - POLE_MASS * cosine**2 / mass)
    turning = (GRAVITY * sine - cosine * push) / inertia
    acceleration = push - POLE_MASS * HALF_LENGTH * turning * cosine / mass
    state = state + TIME_STEP * jnp.stack([speed, acceleration, spin, turning])
    return state, (abs(position) < 2.4) & (abs(angle) < 0.21)


def train(updates: int, environments: int) -> np.ndarray:
    """The total reward of each episode, in an array of shape (updates, environments)."""
    torch.manual_seed(0)
    apply, params, buffers = wrap_module(Policy(), fuse="strict")
    optimizer = optax.adam(0.02)

    def episode(params: Any, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        def step(carry: Any, key: jax.Array) -> tuple[Any, Any]:
            state, is_alive = carry
            (action, log_prob), _ = apply(params, buffers, state, rng=key)
            moved, is_up = advance(state, action)
            is_alive &= is_up
            return (jnp.where(is_alive, moved, state), is_alive), (log_prob, is_alive * 1.0)

        start_key, key = jax.random.split(key)
        start = jax.random.uniform(start_key, (4,), minval=-0.05, maxval=0.05)
        return jax.lax.scan(step, (start, True), jax.random.split(key, HORIZON))[1]

    def loss(params: Any, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        keys = jax.random.split(key, environments)
        log_probs, rewards = jax.vmap(episode, (None, 0))(params, keys)
        delays = jnp.arange(HORIZON)[:, None] - jnp.arange(HORIZON)
        returns = rewards @ jnp.tril(DISCOUNT ** abs(delays))
        advantages = rewards * (returns - returns.mean(0))
        return -(advantages * log_probs).mean(), rewards.sum(1)

    def update(carry: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        params, opt_state = carry
        grads, totals = jax.grad(loss, has_aux=True)(params, key)
        steps, opt_state = optimizer.update(grads, opt_state)
        return (optax.apply_updates(params, steps), opt_state), totals

    @jax.jit
    def run(params: Any, keys: jax.Array) -> jax.Array:
        return jax.lax.scan(update, (params, optimizer.init(params)), keys)[1]

    return np.asarray(run(params, jax.random.split(jax.random.key(0), updates)))


def plot(totals: np.ndarray, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    low, high = np.quantile(totals, [0.1, 0.9], axis=1)
    axes.fill_between(range(len(totals)), low, high, alpha=0.25, label="10th to 90th percentile")
    axes.plot(totals.mean(1), label=f"mean of {totals.shape[1]} episodes")
    axes.set(xlabel="update", ylabel=f"reward (steps upright, of {HORIZON})", ylim=0)
    axes.set_title("A torch policy learns to balance a pole simulated in JAX")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=120)
    print(f"Wrote {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=40)
    parser.add_argument("--environments", type=int, default=64)
    parser.add_argument("--plot", type=Path, default=Path("reinforcement_learning.png"))
    args = parser.parse_args()

    start = time.perf_counter()
    totals = train(args.updates, args.environments)
    print(f"{totals.size * HORIZON:,} steps in {time.perf_counter() - start:.1f} s, with compiling")
    first, last = totals[0].mean(), totals[-1].mean()
    print(f"Mean reward: {first:.1f} at first, {last:.1f} at the end")
    plot(totals, args.plot)
    if not last > 2 * first:
        raise SystemExit("The policy has not learnt to balance the pole. Give it more --updates.")


if __name__ == "__main__":
    main()
