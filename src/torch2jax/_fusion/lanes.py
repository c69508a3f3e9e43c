"""Takes the `vmap`s out of a program, so that torch traces one lane and `jax.vmap` maps it.

Lanes then stay apart: each has its own draws, and a NaN for a failure in one stays in that one. It
also needs no batching rule of torch's, and one trace serves every batch size.

A `vmap` below a derivative moves outward because its lanes are independent. The derivative of the
mapped program is the mapped derivative, except that the transpose of sharing an input is a sum.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from .._program.program import Derivative, Program


class Axis(NamedTuple):
    """One `vmap`. An input without it is shared, and an output without it is summed over it."""

    inputs: tuple[bool, ...]
    outputs: tuple[bool, ...]


def separate(program: Program) -> tuple[Program, list[Axis]]:
    """The program of one lane, and the axes to map it over, outermost first."""
    axes = [Axis(level.mask, (True,) * len(program.outputs)) for level in program.levels]
    if not isinstance(program, Derivative):
        return dataclasses.replace(program, levels=()), axes
    lane, inner_axes = separate(program.program)
    for inner in inner_axes:
        sources, targets = reversed(inner) if program.reverse else inner
        vectors = tuple(sources[i] for i in program.sources)
        axes.append(Axis(inner.inputs + vectors, tuple(targets[i] for i in program.targets)))
    return dataclasses.replace(program, program=lane, levels=()), axes


def lane_shapes(axes: Sequence[Axis], arrays: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
    return tuple(a.shape[sum(axis.inputs[i] for axis in axes) :] for i, a in enumerate(arrays))


def sizes_of(axes: Sequence[Axis], arrays: Sequence[Any]) -> list[int]:
    """The number of lanes along each axis, on this shard."""
    firsts = [axis.inputs.index(True) for axis in axes]
    return [arrays[i].shape[sum(a.inputs[i] for a in axes[:k])] for k, i in enumerate(firsts)]


def mapped(
    function: Callable[..., Any], axes: Sequence[Axis], partial: Sequence[frozenset[int]]
) -> Callable[..., Any]:
    """`function` over all lanes.

    It returns a pair. The first part gets every axis. The second is a list of arrays, each of which
    gets only the axes that `partial` has for it.
    """
    for k in reversed(range(len(axes))):
        in_axes = tuple(0 if has else None for has in axes[k].inputs)
        function = jax.vmap(function, in_axes, (0, [0 if k in have else None for have in partial]))
    return function
