"""Copies the objects of a closure, and the way that they refer to each other. Tensors are shared.

`copy.deepcopy` will not do. It runs the objects' own code, it copies tensors, and it shares
functions, so a lambda would go on using the original of whatever it closes over.
"""

import types
from collections.abc import Callable
from itertools import chain
from typing import Any

from . import holders
from .closure import ClosureScan, Node
from .holders import Contents, Global

Copies = dict[int, Any]  # By the id of each original.


def structural_copy(closure: ClosureScan, is_private: Callable[[Node], bool]) -> Copies:
    """Every mutable object is made before any is filled, so that cycles need no care.

    One that `is_private` needs no copy. If it refers to a copied object it is rewritten, and is
    then listed as its own copy.
    """
    shared = _shared_nodes(closure)
    nodes = [node for identity, node in closure.nodes.items() if identity not in shared]
    private = {node for node in nodes if is_private(node) and holders.is_mutable(node.value)}
    nodes = [node for node in nodes if node not in private]
    copies: Copies = {}
    namespaces: Copies = {}
    for node in nodes:
        value = node.value
        if type(value) is Global:
            if id(value.namespace) not in namespaces:
                namespaces[id(value.namespace)] = dict(value.namespace)
            copies[id(value)] = Global(namespaces[id(value.namespace)], value.name)
        elif (blank := holders.blank(value)) is not None:
            copies[id(value)] = blank
    for node in nodes:
        if type(node.value) is types.FunctionType:
            copies[id(node.value)] = _blank_function(node, copies, namespaces)
    mutable = [node for node in nodes if id(node.value) in copies]
    _rebuild_immutable([node for node in nodes if id(node.value) not in copies], copies)
    rewritten = [n for n in private if not copies.keys().isdisjoint(map(id, chain(*n.contents)))]
    copies |= {id(node.value): node.value for node in rewritten}
    mutable += rewritten
    # Dicts and sets go last, since they hash their keys, and a hash may read attributes.
    mutable.sort(key=lambda node: issubclass(type(node.value), dict | set))
    for node in mutable:
        holders.write(copies[id(node.value)], copied_contents(node.contents, copies))
    return copies


def copied_contents(contents: Contents, copies: Copies) -> Contents:
    keys = contents.keys
    if type(keys) is not range:
        keys = [copies.get(id(key), key) for key in keys]
    return Contents(keys, [copies.get(id(value), value) for value in contents.values])


def _blank_function(node: Node, copies: Copies, namespaces: Copies) -> types.FunctionType:
    function = node.value
    namespace = function.__globals__
    if not any(type(v) is Global and id(v) not in copies and _is_data(v) for v in node.links):
        namespace = namespaces.get(id(namespace), namespace)
    cells = tuple(copies.get(id(cell), cell) for cell in function.__closure__ or ())
    made = types.FunctionType(function.__code__, namespace, function.__name__, None, cells)
    made.__qualname__ = function.__qualname__
    return made


def _rebuild_immutable(nodes: list[Node], copies: Copies) -> None:
    """Tuples, methods and so on, each after its parts. They cannot contain themselves."""
    waiting = {id(node.value): node for node in nodes}
    stack = list(nodes)
    while stack:
        node = stack.pop()
        if id(node.value) not in waiting:
            continue
        if parts := [waiting[id(v)] for v in node.contents.values if id(v) in waiting]:
            stack += [node, *parts]
            continue
        del waiting[id(node.value)]
        if any(id(value) in copies for value in node.contents.values):
            values = copied_contents(node.contents, copies).values
            copies[id(node.value)] = holders.rebuilt(node.value, values)


def _shared_nodes(closure: ClosureScan) -> set[int]:
    """The objects that cannot be copied, and all that they lead to.

    If one route to an object were copied and another not, the function would see two objects.
    """
    nodes, shared = closure.nodes, set[int]()
    pending = [node for node in nodes.values() if not holders.can_copy(node.value)]
    pending += [nodes[id(generator)] for generator in holders.GLOBAL_GENERATORS.values()]
    for node in nodes.values():
        if issubclass(type(node.value), dict):  # A table by `id(...)` would not know the copy.
            pending += [
                nodes[key] for key in node.contents.keys if type(key) is int and key in nodes
            ]
    functions = [node for node in nodes.values() if type(node.value) is types.FunctionType]
    while pending:
        while pending:
            node = pending.pop()
            if id(node.value) not in shared:
                shared.add(id(node.value))
                keys = () if type(node.contents.keys) is range else node.contents.keys
                below = (*keys, *node.contents.values, *node.links)
                pending += [nodes[id(value)] for value in below if id(value) in nodes]
        # A function has one dict of globals. If it has a variable in common with a shared function,
        # either may assign to it, so this one must keep the original dict too.
        for node in functions:
            variables = [v for v in node.links if type(v) is Global]
            if any(id(v) in shared and _is_data(v) for v in variables):
                pending += [nodes[id(v)] for v in variables if id(v) not in shared]
    return shared


def _is_data(variable: Global) -> bool:
    value = variable.namespace.get(variable.name, holders.ABSENT)
    return value is not holders.ABSENT and not holders.is_definition(value)
