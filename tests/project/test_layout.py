"""Imports run one way, and private API of JAX and torch stays in `_compat`."""

import ast
from pathlib import Path

import pytest

import torch2jax

pytestmark = pytest.mark.host
ROOT = Path(torch2jax.__file__).parent
FILES = sorted(ROOT.rglob("*.py"))
# Each may import only from itself and from the later ones.
LAYERS = [
    *("__main__", "_doctor", "__init__", "nnx", "equinox", "_format1"),
    *("_modules", "_api", "_primitive", "_fusion", "_trial", "_execute", "_observe", "_modes"),
    *("_devices", "_program", "_base", "_compat", "errors", "_core"),
]
FRAMEWORKS = {"jax", "jaxlib", "jnp", "lax", "torch", "Tensor", "Module"}


def layer_of(parts):
    return parts[0].removesuffix(".py")


def imported_layers(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = package[: len(package) - node.level + 1]
            for alias in node.names:
                parts = [*base, *(node.module or "").split("."), alias.name]
                name = layer_of([part for part in parts if part])
                yield name if name in LAYERS else "__init__"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(path):
    """Private imports from the frameworks, and private attributes that no class of ours defines."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for alias in node.names:
                parts = [*(getattr(node, "module", "") or "").split("."), *alias.name.split(".")]
                if FRAMEWORKS & set(parts[:2]) and any(map(is_private, parts)):
                    yield ".".join(parts)
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            chain = ast.unparse(node).split(".")
            # An operator's name may start with an underscore, and is public all the same.
            if chain[-2] != "aten" and (chain[0] in FRAMEWORKS or node.attr not in OUR_NAMES):
                yield ast.unparse(node)


def names_defined_here():
    names = {"_replace", "_fields", "_asdict", "_getframe", "_exit"}  # Python's own.
    for node in (n for path in FILES for n in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.update([node.attr] if ast.unparse(node.value) == "self" else [])
    return names


OUR_NAMES = names_defined_here()


def test_imports_run_one_way():
    upward = [
        (str(path.relative_to(ROOT)), name)
        for path in FILES
        for name in imported_layers(path)
        if LAYERS.index(name) < LAYERS.index(layer_of(path.relative_to(ROOT).parts))
    ]
    assert upward == []
    assert "_program" in imported_layers(ROOT / "_execute/plan.py")


def test_private_api_stays_in_compat():
    uses = {path: list(private_uses(path)) for path in FILES}
    assert "_src.tree_util._registry" in uses[ROOT / "_compat/jax_api.py"]
    assert "op._schema" in uses[ROOT / "_compat/torch_api.py"]
    assert {p.name: found for p, found in uses.items() if found and "_compat" not in p.parts} == {}


def test_every_error_and_warning_class_is_exported():
    classes = {name for name, value in vars(torch2jax.errors).items() if isinstance(value, type)}
    assert classes == set(torch2jax.errors.__all__)
    assert issubclass(torch2jax.errors.MissingKey, ValueError)


def test_every_export_resolves():
    assert set(torch2jax.__all__) <= set(dir(torch2jax))
    assert all(getattr(torch2jax, name) for name in torch2jax.__all__)
