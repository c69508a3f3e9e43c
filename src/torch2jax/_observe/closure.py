"""Finds the Python state that a function can reach: its closure, its globals, modules and so on."""

import collections
import sys
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _core
from .._base import trees
from .._base.trees import SCALARS, Attribute
from .._compat import torch_api
from . import holders
from .holders import ABSENT, Contents, Global

# A container with more items than this is data, not configuration.
_BULK_SEQUENCE, _BULK_DICT = 256, 4096
# NumPy counts no writes, so an array's bytes are copied to compare them later, up to this total.
_ARRAY_BYTES = 64 << 20
# Python calls special methods without any code naming them. These never run during a call.
_UNCALLED = {"__init__", "__new__", "__init_subclass__", "__repr__", "__str__", "__reduce__"}


class Node:
    """One object that was found, with what it held at that time."""

    __slots__ = ("contents", "in_package", "key", "links", "named", "parent", "token", "value")

    def __init__(self, value: Any, parent: "Node | None", key: Any, named: bool) -> None:
        self.value, self.parent, self.key = value, parent, key
        self.named = named  # Reachable code spells out the way to it. See `ClosureScan`.
        # It was reached through a global of an installed package, and not through the user's
        # objects.
        self.in_package: bool = parent is not None and parent.in_package
        if type(value) is Global:
            self.in_package |= holders.is_installed(value.namespace)
        self.contents = holders.NOTHING
        self.token: bytes | None = None  # Its part in the digest.
        self.links: list[Any] = []  # What it leads to without holding: its class, or its variables.

    def root(self) -> "Node":
        node = self
        while node.parent is not None:
            node = node.parent
        return node

    def label(self, key: Any = None) -> str:
        """How the user would write this object, or its entry `key`."""
        path, node = [key], self
        while node.parent is not None and not issubclass(type(node.value), _NAMED_BY_THEMSELVES):
            path.append(node.key)
            node = node.parent
        root = node.value.__name__ if issubclass(type(node.value), type) else node.key
        steps = [step for step in reversed(path) if step is not None]
        return trees.describe_path(str(root), tuple(torch_api.without_module_tables(steps)))


_NAMED_BY_THEMSELVES = (Global, types.CellType, type)


class Change(NamedTuple):
    """An entry of an object that is not what it was. A value is ABSENT where there was none."""

    node: Node
    key: Any
    old: Any
    new: Any

    @property
    def label(self) -> str:
        grew = self.old is ABSENT and isinstance(self.key, int)
        return self.node.label(None if grew else self.key)


def changes(node: Node, before: Contents, after: Contents) -> list[Change]:
    if len(before.values) == len(after.values):
        pairs = zip((*before.keys, *before.values), (*after.keys, *after.values), strict=True)
        if all(a is b or holders.same(a, b) or _same_name(a, b) for a, b in pairs):
            return []
        is_set = issubclass(type(node.value), set | frozenset)  # Its copy may have another order.
        if is_set and set(map(_identity, before.values)) == set(map(_identity, after.values)):
            return []
    old, new = ({_identity(k): (k, v) for k, v in zip(*c, strict=True)} for c in (before, after))
    found = []
    for identity, (key, _) in (old | new).items():
        was, now = (side.get(identity, (key, ABSENT))[1] for side in (old, new))
        if not holders.same(was, now):
            found.append(Change(node, key, was, now))
    return found


def _same_name(a: Any, b: Any) -> bool:
    return type(a) is type(b) is Attribute and a == b


def _identity(key: Any) -> Any:
    """Stands for a dict's key without calling its `__hash__`."""
    return (type(key), key) if type(key) in SCALARS or type(key) is Attribute else id(key)


class ClosureScan:
    """Everything reachable from `roots`, in an order that is the same in every process.

    The scan has no cap, takes linear time, and runs none of the user's code.

    A function's globals are those whose names its code mentions. In the same way, objects are
    *named* if the code mentions each attribute on the way to them. Only those go into the digest
    and are watched between calls, so that a function which reads `args.scale` does not depend on
    `args.rank`. The rest is found all the same, so a trial run cannot change it unnoticed.

    An installed package's globals can lead to everything in the process, as a logger's or a test
    runner's do. So from those, only attributes that the code mentions are followed.
    """

    def __init__(self, roots: dict[str, Any], skip: Container[int] = (), code: bool = True) -> None:
        """`roots` are by their labels. Objects whose ids are in `skip` are left out.

        Without `code`, so are functions, classes and modules.
        """
        self.nodes: dict[int, Node] = {}
        self.names: set[str] = set()  # The globals and attributes that reachable code mentions.
        self.roots, self._skip, self._code = roots, skip, code
        self._variables: dict[tuple[int, str], Global] = {}
        self._array_bytes = 0
        self._pending: collections.deque[Node] = collections.deque()
        self._waiting: dict[str, list[tuple[Node, Any]]] = collections.defaultdict(list)
        self._modules: list[Node] = []  # The Python modules that the user's own code can reach.
        self.users_names: set[str] = set()  # Those of `names` that are not an installed package's.
        self._unnamed: list[tuple[Node, Any, Any]] = []
        self._named = True
        # Most objects have a probe, by which the library tells at once that they are unchanged.
        self._probed: list[Node] = []
        self._probes: list[Any] = []
        self._readings: list[Any] = []
        self._unprobed: list[Node] = []
        with torch_api.without_function_modes():
            for label, root in roots.items():
                self._add(root, None, label)
            self._drain()
            self.named, self._named = list(self.nodes.values()), False
            while self._unnamed or self._pending:
                self._add_the_rest()
                self._drain()

    def of_type(self, cls: Any, only_named: bool = False) -> list[Any]:
        nodes = self.named if only_named else self.nodes.values()
        return [node.value for node in nodes if issubclass(type(node.value), cls)]

    def changes(self) -> list[Change]:
        """How the objects differ from what they held when they were found."""
        suspects, unchanged = list(self._unprobed), _core.watched_unchanged
        if not unchanged(tuple(self._probes), tuple(self._readings)):
            entries = zip(self._probed, self._probes, self._readings, strict=True)
            suspects += [node for node, probe, old in entries if not unchanged((probe,), (old,))]
        with torch_api.without_function_modes():
            return [c for n in suspects for c in changes(n, n.contents, holders.read(n.value))]

    def holds_much_memory(self) -> bool:
        """Whether it has copies of large arrays, or gradients that their owner may want to free."""
        tensors = (n for n in self.nodes.values() if issubclass(type(n.value), torch.Tensor))
        has_gradients = any(node.contents.values[-1] is not None for node in tensors)
        return has_gradients or self._array_bytes > 1 << 20

    def is_current_for(self, roots: dict[str, Any]) -> bool:
        """Whether a new scan from these roots would find the same."""
        if roots.keys() != self.roots.keys():
            return False
        return all(map(holders.same, roots.values(), self.roots.values())) and not self.changes()

    def _add(self, value: Any, parent: Node | None, key: Any) -> None:
        if type(value) in SCALARS or id(value) in self.nodes or value is ABSENT:
            return
        if id(value) not in self._skip and (self._code or not holders.is_definition(value)):
            self._pending.append(node := Node(value, parent, key, self._named))
            self.nodes[id(value)] = node

    def _link(self, node: Node, value: Any, key: Any) -> None:
        node.links.append(value)
        self._add(value, node, key)

    def _drain(self) -> None:
        while self._pending:
            self._visit(self._pending.popleft())

    def _add_the_rest(self) -> None:
        unnamed, self._unnamed = self._unnamed, []
        for parent, key, value in unnamed:
            if type(value) is Global:
                parent.links.append(value)
            self._add(value, parent, key)

    def _visit(self, node: Node) -> None:
        value, cls = node.value, type(node.value)
        if cls is np.ndarray:
            if self._array_bytes + value.nbytes > _ARRAY_BYTES:
                return
            self._array_bytes += value.nbytes
        if (probe := holders.probe_for(value)) is None:
            self._unprobed.append(node)
        else:
            self._probed.append(node)
            self._probes.append(probe)
            self._readings += _core.read_watched((probe,))
        keys, values = node.contents = holders.read(value)
        if holders.is_live_iterator(cls):
            return
        if cls is types.FunctionType:
            self._visit_function(node)
        elif issubclass(cls, types.ModuleType):
            if not node.in_package:
                self._modules.append(node)
                self._follow_module(node, value, sorted(self.users_names))
        elif issubclass(cls, type):
            for base in value.__bases__:
                self._link(node, base, None)
        elif not holders.in_framework(cls.__module__):
            self._link(node, cls, None)
        if set(map(type, values)) <= SCALARS and type(keys) is range:
            return
        is_bulk = len(keys) > (_BULK_DICT if issubclass(cls, dict) else _BULK_SEQUENCE)
        # torch calls a module's submodules and hooks itself, so the user's code need not name them.
        by_name = issubclass(cls, type) or not holders.in_framework(cls.__module__)
        by_name = (by_name or cls.__name__.endswith("Namespace")) and not _is_module(cls)
        for key, child in zip(keys, values, strict=True):
            if type(key) not in SCALARS and type(key) is not Attribute:
                self._unnamed.append((node, None, key))
            if type(child) in SCALARS:
                continue
            if type(key) is Attribute and by_name and not self._is_mentioned(key, child):
                self._waiting[key].append((node, child))
                if not (node.in_package or (issubclass(cls, type) and _is_method(child))):
                    self._unnamed.append((node, key, child))
            elif is_bulk and not issubclass(cls, type):
                self._unnamed.append((node, key, child))
            else:
                self._add(child, node, key)

    def _is_mentioned(self, name: str, value: Any) -> bool:
        special = name.startswith("__") and name not in _UNCALLED and _is_method(value)
        return name in self.names or special or name in torch_api.METHODS_THAT_TORCH_CALLS

    def _visit_function(self, node: Node) -> None:
        function = node.value
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        if holders.in_framework(function.__globals__.get("__name__")):
            # A framework's function matters only for the user's code that it wraps.
            for name, cell in cells:
                if callable(holders.read(cell).values[0]):
                    self._link(node, cell, name)
            return
        for name, cell in cells:
            self._link(node, cell, name)
        names = sorted({name for code in code_objects(function) for name in code.co_names})
        is_installed = holders.is_installed(function.__globals__)
        for name in names:
            # A name that is not defined yet matters too, but most of those are attributes.
            if name in function.__globals__:
                self._link(node, self._variable(function.__globals__, name), name)
            elif not is_installed:
                self._unnamed.append((node, name, self._variable(function.__globals__, name)))
                if name in sys.modules:  # It may be imported inside the function.
                    self._unnamed.append((node, name, sys.modules[name]))
        fresh = [name for name in names if name not in self.names]
        self.names.update(fresh)
        for name in fresh:
            for owner, child in self._waiting.pop(name, ()):
                self._add(child, owner, Attribute(name))
        if is_installed:
            for name in names:
                if issubclass(type(module := function.__globals__.get(name)), types.ModuleType):
                    self._follow_module(node, module, names, data_only=True)
        else:
            fresh = [name for name in names if name not in self.users_names]
            self.users_names.update(fresh)
            for owner in self._modules:
                self._follow_module(owner, owner.value, fresh)

    def _follow_module(
        self, owner: Node, module: Any, names: Iterable[str], data_only: bool = False
    ) -> None:
        """`data_only` is for where one package uses another, whose code could lead anywhere."""
        namespace = _namespace(module)
        if holders.in_framework(namespace.get("__name__")):
            return
        # What an installed package keeps in its globals may differ between the ranks of a job.
        is_installed = holders.is_installed(namespace)
        for name in names:
            value = namespace.get(name, ABSENT)
            if (
                value is ABSENT
                or name.startswith("__")
                or (data_only and holders.is_definition(value))
            ):
                continue
            variable, label = self._variable(namespace, name), f"{namespace.get('__name__')}.{name}"
            if is_installed and type(value) not in SCALARS:
                self._unnamed.append((owner, label, variable))
            else:
                self._link(owner, variable, label)
            if issubclass(type(value), types.ModuleType):  # Its names are the user's too.
                self._link(owner, value, label)

    def _variable(self, namespace: dict[str, Any], name: str) -> Global:
        key = id(namespace), name
        if key not in self._variables:
            self._variables[key] = Global(namespace, name)
        return self._variables[key]


def is_in_module(node: Node) -> bool:
    """Whether this is a torch module, or one of its dicts, such as that of its parameters."""
    if node.parent is not None and issubclass(type(node.value), dict):
        node = node.parent
    return _is_module(type(node.value))


def code_objects(function: types.FunctionType) -> Iterator[types.CodeType]:
    """The function's code, and that of the functions and comprehensions inside it."""
    pending = [function.__code__]
    while pending:
        yield (code := pending.pop())
        pending += [c for c in code.co_consts if type(c) is types.CodeType]


def _namespace(module: types.ModuleType) -> dict[str, Any]:
    return object.__getattribute__(module, "__dict__")


def _is_module(cls: type) -> bool:
    return issubclass(cls, torch.nn.Module)


def _is_method(value: Any) -> bool:
    return type(value) in (types.FunctionType, staticmethod, classmethod, property)
