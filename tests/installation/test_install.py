"""The package installs and runs outside the checkout, in every way that it is distributed."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

pytestmark = [pytest.mark.host, pytest.mark.slow]

ROOT = Path(__file__).parents[2]
UV = (sys.executable, "-m", "uv")

PROGRAM = """
import json
import jax, jax.numpy as jnp, torch
import torch2jax

f = torch2jax.torch2jax(lambda x: torch.sin(x).sum())
value, gradient = jax.jit(jax.value_and_grad(f))(jnp.arange(3.0))
print(json.dumps([torch2jax._core.__file__, value.item(), gradient.tolist()]))
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(kind, folder):
    pytest.importorskip("uv")
    run(*UV, "build", f"--{kind}", "--python", sys.executable, "--out-dir", folder, ROOT)
    (product,) = folder.glob("torch2jax_aot-*")
    return product


def source_files(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        path.relative_to(folder).as_posix() for path in files if path.suffix not in (".so", ".pyc")
    }


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The scripts name the wheel that they have just built."""
    given = os.environ.get("TORCH2JAX_TEST_WHEEL")
    return Path(given) if given else build("wheel", tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    return build("sdist", tmp_path_factory.mktemp("sdist"))


class Environment:
    """A new virtual environment, for a user with no compiler and a read-only home."""

    def __init__(self, folder, with_pip=False):
        self.prefix, self.home, self.empty = (folder / n for n in ("env", "home", "empty"))
        venv.create(self.prefix, symlinks=True, with_pip=with_pip)
        self.python = self.prefix / "bin" / "python"
        self.home.mkdir(mode=0o555)
        self.empty.mkdir()
        self.bare = {"HOME": str(self.home), "PATH": str(self.empty), "JAX_PLATFORMS": "cpu"}
        if "LD_LIBRARY_PATH" in os.environ:  # An HPC module's Python may not start without it.
            self.bare["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]

    def install_source(self, source):
        pytest.importorskip("uv")
        run(*UV, "pip", "install", "--python", self.python, "--no-deps", source)

    def check(self):
        """Runs a call and its gradient, with JAX and torch borrowed from this interpreter."""
        (site,) = self.prefix.glob("lib/python*/site-packages")
        borrowed = (path for path in sys.path if path.endswith("-packages"))
        (site / "borrowed.pth").write_text("\n".join(borrowed))
        output = run(self.python, "-c", PROGRAM, env=self.bare, cwd=self.empty)
        library, value, gradient = json.loads(output)
        assert Path(library).is_relative_to(site)
        np.testing.assert_allclose(value, np.sin([0, 1, 2]).sum(), rtol=1e-6)
        np.testing.assert_allclose(gradient, np.cos([0, 1, 2]), rtol=1e-6)
        # Permissions do not bind root, so look.
        assert list(self.home.iterdir()) == list(self.empty.iterdir()) == []


def test_the_wheel_holds_the_package_and_one_library(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    (library,) = (name for name in names if name.endswith(".so"))
    assert library.startswith("torch2jax/_core.")
    assert library.endswith(".abi3.so") == (sys.version_info >= (3, 12))
    assert names - {library} == {f"torch2jax/{n}" for n in source_files(ROOT / "src/torch2jax")}


def test_the_wheel_has_the_notices_of_the_code_compiled_into_it(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (n for n in archive.namelist() if ".dist-info/licenses/THIRD_PARTY" in n)
        text = archive.read(name).decode()
        assert name in archive.read(name.split("/")[0] + "/RECORD").decode()
    _, *parts = re.split(r"={80}\n(.*)\n={80}\n", text)
    nanobind, robin_map, xla = parts[1::2]
    assert "Wenzel Jakob" in nanobind and "Redistributions in binary form" in nanobind
    assert "Thibaut Goetghebuer-Planchon" in robin_map and "OTHER DEALINGS" in robin_map
    assert "The OpenXLA Authors" in xla and "4. Redistribution." in xla


@pytest.mark.parametrize(
    ("extra", "machine", "allowed"),
    [
        ("cuda12", "x86_64", ["2.8.0", "2.10.0", "2.10.0+cu128"]),
        ("cuda12", "aarch64", ["2.10.0+cu128"]),  # The default builds have no CUDA there.
        ("cuda13", "x86_64", ["2.11.0", "2.16.0"]),
        ("cuda13", "aarch64", ["2.11.0", "2.16.0"]),
    ],
)
def test_an_extra_allows_only_tested_builds_of_torch_for_its_cuda(wheel, extra, machine, allowed):
    (package,) = importlib.metadata.distributions(path=[str(wheel)])
    versions = ["2.7.1", "2.8.0", "2.10.0", "2.10.0+cu128", "2.11.0", "2.16.0", "2.17.0"]
    where = {"extra": extra, "platform_machine": machine}
    for wanted in map(Requirement, package.requires):
        if wanted.name == "torch" and wanted.marker and wanted.marker.evaluate(where):
            versions = list(wanted.specifier.filter(versions))
    assert versions == allowed


def test_the_wheel_installs_offline_and_needs_no_compiler_or_home(wheel, tmp_path):
    environment = Environment(tmp_path, with_pip=True)
    offline = ("--no-index", "--no-deps", "--no-cache-dir")
    run(environment.python, "-m", "pip", "install", *offline, wheel, env=environment.bare)
    environment.check()


@pytest.mark.build
def test_the_sdist_holds_the_source_and_nothing_built(sdist):
    with tarfile.open(sdist) as archive:
        names = {member.name.split("/", 1)[1] for member in archive if member.isfile()}
    needed = {"CMakeLists.txt", "pyproject.toml", "README.md", "PKG-INFO"}
    for folder in ("src", "cmake", "tests"):
        needed |= {f"{folder}/{name}" for name in source_files(ROOT / folder)}
    assert needed - names == set()
    assert [name for name in names if name.endswith((".so", ".o", ".pyc", ".whl"))] == []
    assert [name for name in names if name.startswith(("build/", ".venv"))] == []


@pytest.mark.build
def test_the_sdist_installs(sdist, tmp_path):
    environment = Environment(tmp_path)
    environment.install_source(sdist)
    environment.check()


@pytest.mark.build
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_git_url_installs(tmp_path):
    # A repository of the working tree as it is now, so that uncommitted changes count.
    repository = tmp_path / "repository.git"
    run("git", "init", "--bare", repository)
    git = ("git", f"--git-dir={repository}", f"--work-tree={ROOT}")
    settings = ("user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false")
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, *(f for s in settings for f in ("-c", s)), "commit", "--message=Snapshot", cwd=ROOT)

    environment = Environment(tmp_path)
    environment.install_source(f"git+{repository.as_uri()}")
    environment.check()
