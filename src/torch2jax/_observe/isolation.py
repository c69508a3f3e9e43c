"""Runs a function at trace time so that it leaves no trace, and undoes nothing of another thread's.

The function runs on a structural copy of its closure. What differs between the copy and the
original afterwards is exactly what the function did, whatever other threads were doing.

Some state cannot be copied: a class, a Python module, a tensor, and whatever those lead to, such as
a global that a method uses. That is shared with the copy, and put back afterwards. But a change
there could be another thread's. So it is put back only if no other thread has run, or if it holds
one of the run's own tensors.
"""

import contextlib
import io
import operator
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .._base import trees
from .._base.side_table import SideTable
from .._compat import jax_api, torch_api
from .._program.function import Function
from .._program.signature import Inputs
from . import holders
from .closure import Change, ClosureScan, Node, changes, is_in_module
from .holders import GLOBAL_GENERATORS, Contents
from .structural_copy import copied_contents, structural_copy
from .threads import OtherThreads


class Subject:
    """A function and its static arguments, with a record of all that they can reach."""

    def __init__(self, inputs: Inputs, lent: Any = None) -> None:
        """A module runs on `lent`, a weightless copy that is reset afterwards."""
        function = inputs.function
        self.inputs, self._lent = inputs, lent
        self._fn = function.fn if lent is None else lent
        roots = {function.name: function.fn} if lent is None else lent.roots()
        has_objects = False  # A scan that is kept must not keep an argument alive.
        for path, value in trees.static_leaves(inputs.structure):
            has_objects |= type(value) not in trees.SCALARS
            is_deferred = isinstance(value, trees.Deferred)
            roots[function.argument_label(path)] = value.fixed if is_deferred else value
        self._others = OtherThreads(inside_call=jax_api.computations_are_refused())
        self.closure = _scan(function, roots | GLOBAL_GENERATORS, keep=not has_objects)
        self._copies: dict[int, Any] = {}
        self._old: Container[int] = self.closure.nodes
        self._module_nodes = [
            node for node in self.closure.named if is_in_module(node) and not self.is_lent(node)
        ]

    def begin(self, on_copy: bool) -> None:
        """Starts a trial, from the state that was recorded."""
        self._copies = structural_copy(self.closure, self.is_lent) if on_copy else {}
        self._old = self.closure.nodes.keys() | set(map(id, self._copies.values()))

    def arguments(
        self,
        tensors: Sequence[Tensor],
        on_container: Callable[[trees.Path, Any], None] | None = None,
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return trees.build(self.inputs.structure, iter(tensors), self.copy_of, on_container)

    def run(self, tensors: Sequence[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.inputs.function.options.autocasting(tensors):
            return self.copy_of(self._fn)(*args, **kwargs)

    def copy_of(self, value: Any) -> Any:
        """The object that the function sees in place of one of the user's."""
        return self._copies.get(id(value), value)

    def original(self, value: Any) -> Any:
        """The inverse of `copy_of`."""
        if id(value) in self._old and id(value) not in self.closure.nodes:
            (identity,) = (i for i, made in self._copies.items() if made is value)
            return self.closure.nodes[identity].value
        return value

    def is_lent(self, node: Node) -> bool:
        """Whether this is a part of a module's weightless copy, which nothing else can see."""
        return self._lent is not None and self._lent.owns(node.value)

    def replaced_weights(self) -> frozenset[int]:
        """The indices of the parameters in whose place a module has put other tensors."""
        replaced = self._lent.replaced if self._lent is not None else ()
        return frozenset(
            i for i in self.inputs.parameters if self.inputs.operands[i].key in replaced
        )

    def arrays(self, storages: Container[Any]) -> list[Node]:
        """The tensors that lie in these storages, and the NumPy arrays that the code names."""
        nodes = self.closure.nodes.values()
        tensors = [n for n in nodes if issubclass(type(n.value), Tensor)]
        arrays = [n for n in nodes if type(n.value) is np.ndarray and n.contents.keys]
        return [
            *(node for node in tensors if torch_api.storage_id(node.value) in storages),
            *filter(_is_users, arrays),
        ]

    def new_objects(self, value: Any, code: bool = False) -> ClosureScan:
        """What `value` leads to, short of the objects that were there before the run."""
        return ClosureScan({"": value}, skip=self._old, code=code)

    def new_tensors(self, value: Any, code: bool = False) -> list[Tensor]:
        return [] if type(value) in trees.SCALARS else self.new_objects(value, code).of_type(Tensor)

    def changes(self, is_trial: bool = True) -> list[Change]:
        """What the function has changed since the record was made.

        If another thread has run, a change to the user's own objects may be that thread's. In a
        trial it then counts only if it stores a tensor, and `undo` reports the rest. A real call
        has no such report, so there it counts if the function's code names the object.
        """
        found = [c for identity in self._copies for c in self._changes_in_copy(identity)]
        lent, shared = self._changes_to_originals()
        found += lent
        if self._others.may_have_run():
            shared = [
                change
                for change in shared
                if not (self.has_copy(change.node) or _is_global_generator(change.node))
                and (self.new_tensors(change.new) or (_is_users(change.node) and not is_trial))
            ]
        return found + shared

    def may_have_drawn(self) -> bool:
        """Whether a global generator of Python's or NumPy's has moved, on whichever thread."""
        nodes = (self.closure.nodes[id(generator)] for generator in GLOBAL_GENERATORS.values())
        return any(changes(node, node.contents, holders.read(node.value)) for node in nodes)

    def modules_changed(self) -> bool:
        """Whether any module's attributes or weights are other objects than they were."""
        for node in self._module_nodes:
            before = map(self.copy_of, node.contents.values)
            if not all(map(operator.is_, before, holders.values_in(self.copy_of(node.value)))):
                return True
        return False

    def release(self) -> None:
        """Resets a module's weightless copy, as the end of any call does."""
        if self._lent is None:
            return
        for identity, made in self._copies.items():
            if id(made) == identity:
                holders.write(made, self.closure.nodes[identity].contents)
        self._lent.reset()

    def undo(self, is_ours: Callable[[Tensor], bool]) -> str | None:
        """Puts back the user's own objects. Returns the label of one that had to be left."""
        self.release()
        by_node: dict[Node, list[Change]] = {}
        for change in self._changes_to_originals()[1]:
            by_node.setdefault(change.node, []).append(change)
        alone, left = not self._others.may_have_run(), None
        for node, found in by_node.items():
            stored = (tensor for change in found for tensor in self.new_tensors(change.new))
            if holders.can_write(node.value) and (alone or any(map(is_ours, stored))):
                with torch_api.without_function_modes():
                    holders.write(node.value, _reverted(node, found))
            elif node.named if alone else self._may_be_ours(node):
                left = left or found[0].label
        self._copies = {}
        return left or self.advanced_iterator()

    def advanced_iterator(self) -> str | None:
        """The label of an iterator that a run may have advanced, which nothing can undo.

        Some, such as `itertools.cycle`, hide their position. So it is enough that the function is
        seen to refer to one.
        """
        names = self.closure.users_names
        for node in self.closure.named:
            if _is_users(node) and not holders.can_write(node.value):
                is_used = type(node.key) is not trees.Attribute or node.key in names
                if is_used and not issubclass(type(node.value), io.IOBase):  # A log, most often.
                    return node.label()
        return None

    def _may_be_ours(self, node: Node) -> bool:
        """Whether a change to this object is worth a warning, when another thread has run too."""
        return _is_users(node) and not (self.has_copy(node) or _is_global_generator(node))

    def has_copy(self, node: Node) -> bool:
        return id(node.value) in self._copies

    def _changes_in_copy(self, identity: int) -> list[Change]:
        node = self.closure.nodes[identity]
        before = copied_contents(node.contents, self._copies)
        return changes(node, before, holders.read(self._copies[identity]))

    def _changes_to_originals(self) -> tuple[list[Change], list[Change]]:
        """Those to a module's weightless copy, and those to the user's own objects.

        The function may reach an object of the user's even if that has a copy.
        """
        lent, shared = [], []
        for change in self.closure.changes():
            if self.is_lent(change.node):
                if not self.has_copy(change.node):  # Or it is its own, and was compared as that.
                    lent.append(change)
            # To import a module or define a class on first use is no change of state, and must
            # stay.
            elif not (change.old is holders.ABSENT and holders.is_definition(change.new)):
                shared.append(change)
        return lent, shared


_latest_scan: SideTable[list[ClosureScan]] = SideTable("scan", lambda _: [])


def _scan(function: Function, roots: dict[str, Any], keep: bool) -> ClosureScan:
    """A library's model reaches many thousands of objects, and is traced again for each shape."""
    latest = _latest_scan[function]
    for scan in latest[:]:
        if scan.is_current_for(roots):
            return scan
    scan = ClosureScan(roots)
    latest[:] = [scan] if keep and not scan.holds_much_memory() else []
    return scan


def _is_users(node: Node) -> bool:
    """An installed package's own bookkeeping is the likeliest thing for its threads to change."""
    return node.named and not node.in_package


def _is_global_generator(node: Node) -> bool:
    return any(node.value is generator for generator in GLOBAL_GENERATORS.values())


def _reverted(node: Node, found: list[Change]) -> Contents:
    """The node's old contents, with any definitions that have been added since."""
    now, old = holders.read(node.value), node.contents
    if type(now.keys) is range:
        return old
    undone = {id(change.new) for change in found}
    added = [
        c for c in changes(node, old, now) if c.old is holders.ABSENT and id(c.new) not in undone
    ]
    return Contents([*old.keys, *(c.key for c in added)], [*old.values, *(c.new for c in added)])


@contextlib.contextmanager
def opened(inputs: Inputs, is_trial: bool = True) -> Iterator[Subject]:
    """The function as it is. A module is on a weightless copy, which is reset afterwards."""
    function = inputs.function
    if function.module is None:
        yield Subject(inputs)
    else:
        with function.fn.lend(function.mode(inputs.structure), is_trial) as lent:  # type: ignore[attr-defined]
            yield Subject(inputs, lent)
