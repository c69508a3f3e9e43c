"""The benchmarks still run. They compare their own results; nothing here looks at a time."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.host]

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_a_case_gives_a_table_and_a_plot(tmp_path):
    """The case is one without wrap-torch2jax, which would compile for minutes."""
    pytest.importorskip("matplotlib")
    command = [sys.executable, BENCHMARKS / "run.py", "--quick", "small_gradient"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| a tiny step" in done.stdout
    assert (tmp_path / "benchmark.png").read_bytes().startswith(b"\x89PNG")
