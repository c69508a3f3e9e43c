"""The GPU table runs at toy sizes, and a failure loses no table. Nothing here looks at a time."""

import importlib
import json
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

WORKLOADS = ("gpt2", "bert", "resnet", "decode", "policy", "policy_rng", "attention")


@pytest.fixture
def benchmarks(monkeypatch):
    """Imports a module of benchmarks/, without wrap-torch2jax, which would compile for minutes."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setitem(sys.modules, "wrap_torch2jax", None)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return importlib.import_module


def results_of(gpu_table, workload, folder):
    (folder / "partial").mkdir()
    gpu_table.work_on(workload, True, folder)
    return json.loads((folder / workload).read_text())


@pytest.mark.host
@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_contenders_agree_and_every_graph_is_replayed(gpu, benchmarks, workload, tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip("optax")
    gpu_table = benchmarks("gpu_table")
    assert tuple(gpu_table.WORKLOADS) == WORKLOADS
    results = results_of(gpu_table, workload, tmp_path)
    assert list(gpu_table.problems(workload, results)) == []
    assert results["cuda_graph=True"]["notes"] == []


@pytest.mark.host
def test_a_contender_that_fails_leaves_the_others_in_the_table(benchmarks, tmp_path, monkeypatch):
    gpu_table = benchmarks("gpu_table")
    monkeypatch.setattr(benchmarks("gpu_workloads"), "torch2jax", None)
    results = results_of(gpu_table, "policy", tmp_path)
    assert "torch2jax: failed: TypeError" in next(gpu_table.problems("policy", results))
    assert " GB | failed |" in gpu_table.table({"policy": results})


@pytest.mark.host
def test_a_case_that_fails_is_a_row_of_the_table(benchmarks, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["run.py", "--quick", "--deadline", "0.01", "call", "vmap"])
    with pytest.raises(SystemExit, match="Failed"):
        benchmarks("run").main()
    assert capsys.readouterr().out.count("| failed: out of time |") == 2
