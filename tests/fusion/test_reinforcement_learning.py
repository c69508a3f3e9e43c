"""examples/reinforcement_learning.py, in a shrunk form."""

import runpy
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.host,
    pytest.mark.filterwarnings("error::torch2jax.errors.StateWarning"),
    pytest.mark.filterwarnings("error::torch2jax.errors.PerformanceWarning"),
]


def test_the_policy_learns_to_balance_the_pole(tmp_path):
    pytest.importorskip("optax")
    pytest.importorskip("matplotlib").use("agg")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/reinforcement_learning.py"))
    totals = example["train"](updates=30, environments=32)
    assert totals[-1].mean() > 3 * totals[0].mean()
    example["plot"](totals, tmp_path / "reward.png")
    assert (tmp_path / "reward.png").read_bytes().startswith(b"\x89PNG")
