"""Finds what a run did to its own arguments.

Each call gets containers that were built for it, around tensors that it may not change. So a change
to an argument reaches the caller only if the function also returns that argument.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from .._base import trees
from .._base.trees import Attribute, Path
from .._compat import torch_api
from .._program.operand import Role
from . import holders
from .closure import Change, ClosureScan, Node, changes
from .isolation import Subject


class ArgumentRecord:
    """The arguments of one run, as they were before it."""

    def __init__(self, subject: Subject, tensors: Sequence[Tensor]) -> None:
        self._subject, self._tensors = subject, tensors
        self._containers: list[tuple[Path, Node]] = []
        self.args, self.kwargs = subject.arguments(tensors, self._note)

    def _note(self, path: Path, container: Any) -> None:
        function = self._subject.inputs.function
        if len(path) > 1 and function.is_own_argument(path):
            node = Node(container, None, function.argument_label(path), named=True)
            node.contents = holders.read(container)
            self._containers.append((path, node))

    def review(
        self, result: ClosureScan, written: Iterable[int], of_static: Iterable[Change]
    ) -> tuple[str | None, frozenset[Path]]:
        """The label of a change that is lost, and the arguments that are changed and returned.

        `written` has the indices of arrays. `of_static` has changes to the closure, of which the
        static arguments are a part: those are the caller's own objects, so nothing is lost there.
        """
        subject, lost, updated = self._subject, [], set()
        for path, node in self._containers:
            for change in changes(node, node.contents, holders.read(node.value)):
                if id(node.value) in result.nodes:
                    updated.add(path[:2])
                elif not _fills_cached_property(change):
                    lost.append(change.label)
        returned = set(map(torch_api.storage_id, result.of_type(Tensor)))
        paths = list(trees.paths(subject.inputs.structure)) if written else []
        for index in sorted(written):
            operand = subject.inputs.operands[index]
            if operand.role is not Role.ARGUMENT:
                continue
            if torch_api.storage_id(self._tensors[index]) not in returned:
                lost.append(operand.label)
            elif len(paths[index]) > 2:  # Of a bare array, JAX's users expect no update in place.
                updated.add(paths[index][:2])
        changed = {id(change.node.root().value) for change in of_static}
        for path, value in trees.static_leaves(subject.inputs.structure):
            if (
                len(path) == 2
                and id(value) in changed
                and id(subject.copy_of(value)) in result.nodes
            ):
                updated.add(path)
        return next(iter(lost), None), frozenset(updated)


def _fills_cached_property(change: Change) -> bool:
    is_new = type(change.key) is Attribute and change.old is holders.ABSENT
    declared = (vars(cls).get(change.key) for cls in type(change.node.value).__mro__)
    return is_new and any(hasattr(type(value), "__get__") for value in declared)
