"""Weightless copies of a module, so that each concurrent caller can fill one with its own weights.

The copy is a structural one, so a compiled `forward`, or a hook that closes over the module, uses
the copy too. It leaves out other objects, such as those that hooks report to.
"""

import contextlib
import functools
import sys
import types
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module

from .._base.trees import Attribute
from .._compat import torch_api
from .._observe import holders
from .._observe.changes import Holder
from .._observe.structural_copy import can_copy, loses_order, structural_copy

TORCH_ATTRIBUTES = frozenset(vars(Module()))
_CAN_HAVE_SLOTS = (Module, dict, list, types.CellType)


class Placeholder:
    """Stands where a weight will go. It is no tensor, so code that uses it too early fails."""

    def __init__(self, like: Any) -> None:
        self.shape, self.dtype = tuple(like.shape), like.dtype


class Skeleton:
    """A copy of `module` with a slot wherever it refers to one of the tensors in `names`.

    `names` maps the id of each weight to its key. Whatever does not lead to a weight or to a
    submodule is shared with the original, except for `scratch`: the ids of containers that a call
    may fill. By default those are the ones that only their module refers to.
    """

    def __init__(
        self, module: Module, names: dict[int, str], scratch: set[int] | None = None
    ) -> None:
        scratch = _unshared_containers(module) if scratch is None else scratch
        originals = _leading_to(module, names.keys() | scratch)
        weights = [holder.value for holder in originals if id(holder.value) in names]
        originals = [holder for holder in originals if id(holder.value) not in names]
        self.placeholders = {names[id(weight)]: Placeholder(weight) for weight in weights}
        copies: dict[int, Any] = {id(m): object.__new__(type(m)) for m in module.modules()}
        copies |= {id(weight): self.placeholders[names[id(weight)]] for weight in weights}
        structural_copy(originals, copies)
        self.modules: list[Module] = [copies[id(m)] for m in module.modules()]
        self._slots: list[tuple[Any, Any, str]] = []  # Container, key within it, weight.
        for holder in originals:
            for key, item in zip(*holder.contents, strict=True):
                if id(item) in names and isinstance(holder.value, _CAN_HAVE_SLOTS):
                    owner = copies[id(holder.value)]
                    if type(key) is Attribute:
                        owner, key = vars(owner), str(key)
                    self._slots.append((owner, key, names[id(item)]))
        for attributes in map(vars, self.modules):
            torch_api.forget_weight_identity(attributes)
        self.scratch = [copies[i] for i in scratch & copies.keys()]
        self._pristine = [(c, c.copy()) for c in (*map(vars, self.modules), *self.scratch)]
        # Holding the ids is safe: each copy is reachable from the modules, or is in `_pristine`.
        self.owned = set(map(id, copies.values()))
        del copies  # It must not count among the references.
        self.root = self.modules[0]
        self.fewest_references = self.references()

    def clone(self) -> "Skeleton":
        return _copy_of(self.root, self.placeholders, self.scratch)

    def __reduce__(self) -> Any:
        return _copy_of, (self.root, self.placeholders, self.scratch)

    def fill(self, weights: dict[str, Any]) -> None:
        for container, key, name in self._slots:
            if type(container) is types.CellType:
                container.cell_contents = weights[name]
            else:
                container[key] = weights[name]

    def replaced(self, weights: dict[str, Any]) -> set[str]:
        """The names of the `weights` in whose slots a call has put something else."""
        slots = (slot for slot in self._slots if isinstance(slot[0], dict) and slot[2] in weights)
        return {name for table, key, name in slots if table.get(key) is not weights[name]}

    def reset(self) -> None:
        """Drops the weights, and any attribute, item or hook that the call added."""
        for container, contents in self._pristine:
            if container or contents:
                container.clear()
                (container.extend if type(container) is list else container.update)(contents)
        self.fill(self.placeholders)

    def references(self) -> int:
        """It grows if something comes to refer to a submodule. Nothing else shows that."""
        return sum(map(sys.getrefcount, self.modules))

    def is_in_graph(self, references_before: int, weights: dict[str, Tensor]) -> bool:
        """Whether a call's graph refers to a submodule, as torch.utils.checkpoint's does.

        It will run that submodule again in the backward pass. So this skeleton must keep these
        weights, and belongs to the graph from now on.
        """
        grew = self.references() > references_before
        return grew and any(t.requires_grad for t in weights.values())


def _leading_to(root: Module, targets: set[int]) -> list[Holder]:
    """The submodules, the objects with ids in `targets`, and whatever leads to any of those."""
    modules = set(map(id, root.modules()))
    ends = targets | modules
    found = holders.walk(root, skip=lambda value: id(value) not in ends and not _is_plain(value))
    users = defaultdict(list)
    for value, contents in found:
        for part in (*contents.keys, *holders.parts_of(value, contents)):
            users[id(part)].append(id(value))
    pending = list(ends)
    while pending:
        fresh = set(users.pop(pending.pop(), ())) - ends
        ends |= fresh
        pending += fresh
    return [Holder(value, contents=contents) for value, contents in found if id(value) in ends]


def _copy_of(root: Module, placeholders: dict[str, Placeholder], scratch: list[Any]) -> Skeleton:
    return Skeleton(root, {id(t): key for key, t in placeholders.items()}, set(map(id, scratch)))


def _unshared_containers(root: Module) -> set[int]:
    """torch's own tables, and each short list, dict or set that only its module refers to.

    Copying one that a hook object also holds would cut the two apart. A long one is data. Only a
    reference count shows that nothing else holds a container. It is compared with that of a lone
    one, found in the same way, so it does not matter what a release of Python counts.
    """
    lone: dict[int, list] = {0: []}
    return {
        id(attributes[key])
        for attributes in map(vars, root.modules())
        for key in attributes
        if type(attributes[key]) in (list, set, dict, OrderedDict, defaultdict)
        if key in TORCH_ATTRIBUTES
        or (
            len(attributes[key]) <= 1000
            and not loses_order(attributes[key])
            and sys.getrefcount(attributes[key]) == sys.getrefcount(lone[0])
        )
    }


def _is_plain(value: Any) -> bool:
    """Whether it is a built-in container or callable, and so no object with a life of its own."""
    callables = types.MethodType | types.FunctionType | types.CellType | functools.partial
    is_container = isinstance(value, dict) or type(value) in (list, tuple, set, frozenset)
    return (is_container or isinstance(value, callables)) and can_copy(value)


class Pool:
    """Lends out skeletons. `list.pop` and `list.append` are atomic, so it needs no lock."""

    def __init__(self, template: Skeleton) -> None:
        self.template = template
        self._idle: list[Skeleton] = []
        # An observer goes on referring to the skeleton that it has seen, and lets go at any time.
        # That would upset the count of references in a call, so no real call gets one of those.
        self.idle_for_trials: list[Skeleton] = []

    @contextlib.contextmanager
    def filled(self, weights: dict[str, Tensor]) -> Iterator[Skeleton]:
        """A skeleton that holds `weights` for one call."""
        skeleton = self.take(self._idle)
        # Garbage from an earlier call may refer to a submodule and be collected during this one,
        # which would cancel out a graph's reference. The lowest count ever seen has no such part.
        skeleton.fewest_references = min(skeleton.fewest_references, skeleton.references())
        skeleton.fill(weights)
        try:
            yield skeleton
        except BaseException:
            skeleton.reset()
            raise
        if not skeleton.is_in_graph(skeleton.fewest_references, weights):
            skeleton.reset()
            self._idle.append(skeleton)

    def take(self, idle: list[Skeleton]) -> Skeleton:
        try:
            return idle.pop()
        except IndexError:
            return self.template.clone()
