"""examples/molecular_dynamics.py, in a shrunk form."""

import re
from pathlib import Path

import pytest
from support import run_python

pytestmark = [pytest.mark.slow, pytest.mark.host]
SCRIPT = Path(__file__).parents[2] / "examples/molecular_dynamics.py"


def test_energy_is_conserved_across_a_reallocation(tmp_path):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "plot.png"
    flags = "--side", "4", "--steps", "600", "--plot", str(plot)
    done = run_python(SCRIPT.read_text(), *flags, env={"MPLBACKEND": "agg"}, timeout=500)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert "reallocated" in done.stdout
    potential, total = map(float, re.findall(r" by ([\d.]+)", done.stdout))
    assert total < 0.01 * potential
    assert plot.read_bytes().startswith(b"\x89PNG")
