"""Molecular dynamics: a PyTorch module is the potential, and JAX integrates the motion.

A cold Lennard-Jones gas condenses into clusters, so the number of neighbouring pairs keeps growing.
Under `jit` a shape cannot depend on the data. So the neighbour list is padded to a capacity, and
comes with its true count. When the count exceeds the capacity, those steps are run again with a
larger list.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import Tensor, nn

from torch2jax import torch2jax

# Lengths, energies and masses are in units of one atom's.
SPACING, TEMPERATURE, CUTOFF = 2.3, 0.15, 2.5
SKIN = 0.6  # The list reaches this far past the cutoff, so it holds until an atom moves half of it.
TIME_STEP, STEPS_PER_LIST = 0.004, 10
SPARE = 1.2  # A new list has this much room for each pair that exists.


def nearest_image(offsets: Tensor, box: float) -> Tensor:
    return offsets - box * (offsets / box).round()


def neighbours(positions: Tensor, box: float) -> Tensor:
    """The indices of each close pair. How many there are depends on the data."""
    distances = nearest_image(positions[:, None] - positions, box).norm(dim=-1)
    return (distances < CUTOFF + SKIN).triu(1).nonzero()


def padded_neighbours(positions: Tensor, box: float, capacity: int) -> tuple[Tensor, Tensor]:
    pairs = neighbours(positions, box)
    count = torch.tensor(len(pairs))
    return nn.functional.pad(pairs, (0, 0, 0, capacity - len(pairs))), count


class LennardJones(nn.Module):
    """Any torch potential could take its place, such as a trained network."""

    def forward(self, positions: Tensor, pairs: Tensor, box: float) -> Tensor:
        first, second = pairs.unbind(1)
        squares = nearest_image(positions[first] - positions[second], box).square().sum(-1)
        # Padding pairs atom 0 with itself. It is moved to the cutoff, where the energy is zero.
        squares = torch.where(first == second, CUTOFF**2, squares).clamp(max=CUTOFF**2)
        fade = (1 - (squares / CUTOFF**2) ** 4) ** 2  # The force then reaches zero smoothly.
        return (4 * (squares**-6 - squares**-3) * fade).sum()


find_pairs, potential = torch2jax(padded_neighbours), torch2jax(LennardJones())


@functools.partial(jax.jit, static_argnames=("box", "capacity"))
def advance(positions: jax.Array, velocities: jax.Array, box: float, capacity: int) -> Any:
    """Velocity Verlet steps on one neighbour list. They are wrong if `count > capacity`."""
    pairs, count = find_pairs(positions, box, capacity)
    energy_and_slope = jax.value_and_grad(lambda x: potential(x, pairs, box))

    def step(carry: Any, _: None) -> Any:
        x, v, slope = carry
        v = v - TIME_STEP / 2 * slope
        x = x + TIME_STEP * v
        energy, slope = energy_and_slope(x)
        v = v - TIME_STEP / 2 * slope
        return (x, v, slope), jnp.stack([energy, jnp.sum(v**2) / 2])

    start = positions, velocities, energy_and_slope(positions)[1]
    (x, v, _), energies = jax.lax.scan(step, start, length=STEPS_PER_LIST)
    return x, v, energies, count, jnp.linalg.norm(x - positions, axis=1).max()


def simulate(side: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Each step's potential and kinetic energy for one atom; and each list's count and capacity."""
    box = side * SPACING
    positions = SPACING * jnp.indices((side,) * 3, jnp.float32).reshape(3, -1).T
    velocities = TEMPERATURE**0.5 * jax.random.normal(jax.random.key(0), positions.shape)
    # Outside `jit`, the unpadded function works as it is.
    capacity = int(SPARE * len(torch2jax(neighbours)(positions, box)))
    energies, lists = [], []
    while len(lists) * STEPS_PER_LIST < steps:
        x, v, energy, count, moved = advance(positions, velocities, box, capacity)
        if count > capacity:
            capacity = int(SPARE * count)
            print(
                f"step {len(lists) * STEPS_PER_LIST:5}: {count} pairs, reallocated for {capacity}"
            )
            continue
        if moved > SKIN / 2:
            raise SystemExit("An atom outran the neighbour list. Lower STEPS_PER_LIST.")
        positions, velocities = x, v
        energies.append(energy)
        lists.append((int(count), capacity))
    return np.concatenate(energies) / len(positions), np.array(lists)


def plot(energies: np.ndarray, lists: np.ndarray, path: Path) -> None:
    figure, (energy, pairs) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    times = TIME_STEP * np.arange(len(energies))
    energy.plot(times, energies[:, 1], color="tab:red", linewidth=0.8, label="kinetic")
    energy.plot(times, energies.sum(1), color="black", label="total")
    energy.plot(times, energies[:, 0], color="tab:blue", linewidth=0.8, label="potential")
    energy.set(xlabel="time", ylabel="energy per atom", title="The total energy is conserved")
    energy.legend(loc="center right", bbox_to_anchor=(1, 0.7))
    pairs.step(times[::STEPS_PER_LIST], lists[:, 1], color="black", where="post", label="capacity")
    pairs.plot(times[::STEPS_PER_LIST], lists[:, 0], color="tab:green", label="count")
    pairs.set(xlabel="time", ylabel="pairs", title="The neighbour list grows as the gas condenses")
    pairs.legend(loc="lower right")
    figure.savefig(path, dpi=120)
    print(f"Wrote {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=6, help="atoms along each edge of the box")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--plot", type=Path, default=Path("molecular_dynamics.png"))
    args = parser.parse_args()
    if args.side * SPACING < 2 * (CUTOFF + SKIN) or args.steps < 1:
        parser.error("--side must be at least 3, and --steps at least 1")

    energies, lists = simulate(args.side, args.steps)
    drift, released = np.ptp(energies.sum(1)), np.ptp(energies[:, 0])
    print(f"Per atom, the potential energy varied by {released:.4f}, and the total by {drift:.6f}")
    plot(energies, lists, args.plot)
    if not drift < 0.01:
        raise SystemExit("The total energy is not conserved. Lower TIME_STEP.")


if __name__ == "__main__":
    main()
