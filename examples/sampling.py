"""Samples a log-density written in PyTorch with BlackJAX's NUTS, several chains under jax.vmap.

The target is a banana: x ~ N(0, 1) and y ~ N(BEND * x^2, WIDTH^2). Its moments are known exactly.
"""

import argparse
from pathlib import Path
from typing import Any

import blackjax
import jax
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch.distributions import Normal

from torch2jax import torch2jax

BEND, WIDTH = 0.5, 0.5


def log_density(point: torch.Tensor) -> torch.Tensor:
    x, y = point.unbind(-1)
    return Normal(0.0, 1.0).log_prob(x) + Normal(BEND * x**2, WIDTH).log_prob(y)


def sample(chains: int, warmup: int, draws: int) -> np.ndarray:
    """Returns an array of shape (chains, draws, 2)."""
    # The sampler calls this many thousands of times on two numbers, so XLA should compile it into
    # the loop. BlackJAX differentiates it like any JAX function.
    target = torch2jax(log_density, fuse="strict")

    def run_chain(key: jax.Array) -> jax.Array:
        start_key, warmup_key, draw_key = jax.random.split(key, 3)
        tuner = blackjax.window_adaptation(blackjax.nuts, target, target_acceptance_rate=0.9)
        (state, settings), _ = tuner.run(warmup_key, jax.random.normal(start_key, (2,)), warmup)
        nuts = blackjax.nuts(target, **settings)

        def step(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
            state, _ = nuts.step(key, state)
            return state, state.position

        return jax.lax.scan(step, state, jax.random.split(draw_key, draws))[1]

    return np.asarray(jax.jit(jax.vmap(run_chain))(jax.random.split(jax.random.key(0), chains)))


def check_moments(samples: np.ndarray) -> None:
    x, y = samples[..., 0], samples[..., 1]
    moments = [("x", x, 0), ("y", y, BEND), ("x^2", x**2, 1), ("y^2", y**2, 3 * BEND**2 + WIDTH**2)]
    for name, values, exact in moments:
        error = values.std() / np.sqrt(blackjax.diagnostics.effective_sample_size(values))
        print(f"E[{name}] = {values.mean():.3f} +- {error:.3f} (exact: {exact:.3f})")
        if not abs(values.mean() - exact) < 5 * error:
            raise SystemExit(f"E[{name}] is more than five standard errors from its exact value.")


def plot(samples: np.ndarray, path: Path) -> None:
    figure, (cloud, trace) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    xs, ys = torch.meshgrid(torch.linspace(-4, 4, 200), torch.linspace(-2, 8, 200), indexing="xy")
    heights = log_density(torch.stack([xs, ys], -1))
    cloud.scatter(*samples.reshape(-1, 2).T, s=3, alpha=0.3, linewidths=0)
    levels = heights.max() - torch.tensor([4.5, 2.0, 0.5])
    cloud.contour(xs, ys, heights, levels, colors="black", linestyles="solid", linewidths=0.8)
    cloud.set(xlabel="x", ylabel="y", title="NUTS draws and contours of the torch density")
    trace.plot(samples[:3, :200, 0].T, linewidth=0.8)
    trace.set(xlabel="draw", ylabel="x", title="The start of the first chains")
    figure.savefig(path, dpi=120)
    print(f"Wrote {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chains", type=int, default=16)
    parser.add_argument("--warmup", type=int, default=200)
    parser.add_argument("--draws", type=int, default=500)
    parser.add_argument("--plot", type=Path, default=Path("sampling.png"))
    args = parser.parse_args()

    samples = sample(args.chains, args.warmup, args.draws)
    plot(samples, args.plot)
    check_moments(samples)


if __name__ == "__main__":
    main()
