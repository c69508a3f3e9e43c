"""Finds the private names of JAX and torch in source files. As a script, it counts a folder's."""

import ast
import sys
import types
from pathlib import Path
from typing import NamedTuple

from torch2jax._compat import private

LIBRARIES = {"jax", "jaxlib", "torch"}
PYTHONS_OWN = {"_replace", "_fields", "_asdict", "_make"}
PYTHONS_OWN |= {"_getframe", "_exit", "_DummyThread", "_count"}


class Use(NamedTuple):
    file: str
    name: str  # A dotted path, or ".name" for an attribute of some object.
    guarded: bool  # It is reached through `_compat/private.py`.


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def uses_in(root):
    trees = {path: ast.parse(path.read_text()) for path in sorted(Path(root).rglob("*.py"))}
    defined = {path: PYTHONS_OWN | set(_defined_in(tree)) for path, tree in trees.items()}
    anywhere = set().union(*defined.values())
    return {
        Use(str(path.relative_to(root)), name, guarded)
        for path, tree in trees.items()
        # `_compat` uses no object from the other folders, whose attributes may have torch's names.
        for name, guarded in _Scanner(tree, defined[path] if "_compat" in path.parts else anywhere)
    }


def _defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if ast.unparse(node.value) == "self" else []


class _Scanner(ast.NodeVisitor):
    """Follows imports and assignments, to give each chain of attributes its full path."""

    def __init__(self, tree, ours):
        self.aliases, self.ours, self.found = {}, ours, set()
        self.in_foreign_class = False
        self.visit(tree)

    def __iter__(self):
        return iter(self.found)

    def path_of(self, node):
        """(path, guarded), or None if `node` is not a name in JAX or torch."""
        if isinstance(node, ast.Name):
            return self.aliases.get(node.id)
        if isinstance(node, ast.Attribute) and (base := self.path_of(node.value)):
            return f"{base[0]}.{node.attr}", base[1]
        lookups = ("private.module", "private.find", "private.getter")
        if isinstance(node, ast.Call) and ast.unparse(node.func) in lookups:
            return (node.args[0].value, True) if isinstance(node.args[0], ast.Constant) else None
        return None

    def is_inherited(self, node):
        """Whether `node` is `super()._name`, in a class that derives from JAX's or torch's."""
        return self.in_foreign_class and ast.unparse(node.value) == "super()"

    def visit_ClassDef(self, node):
        before, self.in_foreign_class = self.in_foreign_class, any(map(self.path_of, node.bases))
        self.generic_visit(node)
        self.in_foreign_class = before

    def note(self, path, guarded):
        # An operator's name may start with an underscore, and is public all the same.
        parts = path.split(".")[4 if path.startswith("torch.ops.") else 0 :]
        if any(map(is_private, parts)) and not path.endswith("__"):
            self.found.add((path, guarded))

    def visit_Import(self, node):
        for alias in node.names:
            package = alias.name.partition(".")[0]
            if package in LIBRARIES:
                self.aliases[alias.asname or package] = alias.name if alias.asname else package, 0
                self.note(alias.name, False)

    def visit_ImportFrom(self, node):
        if not node.level and node.module.partition(".")[0] in LIBRARIES:
            for alias in node.names:
                self.aliases[alias.asname or alias.name] = f"{node.module}.{alias.name}", False
                self.note(f"{node.module}.{alias.name}", False)

    def visit_Assign(self, node):
        self.generic_visit(node)
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        pairs = [(target, node.value)]
        if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
            pairs = zip(target.elts, node.value.elts, strict=False)
        for name, value in pairs:
            if isinstance(name, ast.Name) and (path := self.path_of(value)):
                self.aliases[name.id] = path

    visit_AnnAssign = visit_Assign

    def visit_Call(self, node):
        if path := self.path_of(node):
            self.note(*path)
        self.generic_visit(node)

    def visit_Attribute(self, node):
        if path := self.path_of(node):
            return self.note(*path)
        is_operator = ast.unparse(node.value).endswith("aten")
        is_ours = node.attr in self.ours and not self.is_inherited(node)
        if is_private(node.attr) and not is_ours and not is_operator:
            self.found.add((f".{node.attr}", False))
        return self.generic_visit(node)


def distinct(uses):
    """The names, without the modules that they lie in, and without the attributes of each."""
    names = {_without_attributes(use.name) for use in uses}
    return {name for name in names if not any(other.startswith(f"{name}.") for other in names)}


def _without_attributes(path):
    parts = path.split(".")
    for end in range(2, len(parts)):
        prefix = ".".join(parts[:end])
        if parts[0] and any(map(is_private, parts[:end])):
            value = private.find(prefix)
            is_module = isinstance(value, types.ModuleType) and not prefix.endswith(".ir")
            if private.exists(value) and not is_module:
                return prefix
    return path


if __name__ == "__main__":
    names = sorted(distinct(uses_in(Path(sys.argv[1]))))
    print(*names, len(names), sep="\n")
