"""Weightless copies of a module, so that each concurrent caller can fill one with its own weights.

`copy.deepcopy` will not do. It would copy the objects that hooks report to, and it shares
functions, so a compiled `forward` or a hook that closes over the module would use the original.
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

from .._compat import torch_api
from .._observe import holders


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
        self._names = names
        self._scratch = _unshared_containers(module) if scratch is None else scratch
        self._slots: list[tuple[Any, Any, str]] = []  # Container, key within it, weight.
        self.placeholders: dict[str, Placeholder] = {}
        self._copies: dict[int, Any] = {id(m): object.__new__(type(m)) for m in module.modules()}
        self.modules: list[Module] = list(self._copies.values())
        for original, copy in zip(module.modules(), self.modules, strict=True):
            self._copy_attributes(original, copy)
        self.scratch = [self._copies[i] for i in self._scratch & self._copies.keys()]
        self._pristine = [(c, c.copy()) for c in (*map(vars, self.modules), *self.scratch)]
        # Holding the ids is safe: each of these is reachable from the modules, or is in
        # `_pristine`.
        self.owned = {id(copy) for key, copy in self._copies.items() if id(copy) != key}
        del self._copies, self._names, self._scratch, original, copy
        self.root = self.modules[0]
        self.fewest_references = self.references()

    def clone(self) -> "Skeleton":
        return _copy_of(self.root, self.placeholders, self.scratch)

    def __reduce__(self) -> Any:
        return _copy_of, (self.root, self.placeholders, self.scratch)

    def fill(self, weights: dict[str, Any]) -> None:
        for container, key, name in self._slots:
            if key is _CELL:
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

    def _copy_attributes(self, original: Module, copy: Module) -> None:
        attributes = vars(copy)
        for key, value in vars(original).items():
            attributes[key] = self._copy(value)
            self._note_slot(attributes, key, value)
        torch_api.forget_weight_identity(attributes)

    def _note_slot(self, container: Any, key: Any, original: Any) -> None:
        if id(original) in self._names:
            self._slots.append((container, key, self._names[id(original)]))

    def _copy(self, value: Any) -> Any:
        """`value` itself if it leads to nothing of the module's."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if id(value) in self._names:
            placeholder = Placeholder(value)
            self.placeholders[self._names[id(value)]] = self._copies[id(value)] = placeholder
            return placeholder
        parts, scratch = _parts(value), id(value) in self._scratch
        if not (parts or scratch):
            return value
        self._copies[id(value)] = value  # For the length of a cycle.
        if scratch or any([self._copy(part) is not part for part in parts]):
            self._copies[id(value)] = self._rebuilt(value)
        return self._copies[id(value)]

    def _container(self, value: Any) -> Any:
        result = value.copy()
        if isinstance(value, dict):
            result.clear()
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            key = self._copy(key) if isinstance(key, Module) else key
            result[key] = self._copy(item)
            self._note_slot(result, key, item)
        return result

    def _rebuilt(self, value: Any) -> Any:
        copy = self._copy
        if isinstance(value, dict | list):
            return self._container(value)
        if isinstance(value, tuple | set | frozenset):
            return type(value)(map(copy, value))
        if isinstance(value, types.MethodType):
            return types.MethodType(copy(value.__func__), copy(value.__self__))
        if isinstance(value, functools.partial):
            result: Any = functools.partial(
                copy(value.func), *copy(value.args), **copy(value.keywords)
            )
        elif isinstance(value, types.CellType):
            cell = types.CellType(copy(value.cell_contents))
            self._note_slot(cell, _CELL, value.cell_contents)
            return cell
        else:
            closure = tuple(map(copy, value.__closure__ or ()))
            defaults = copy(value.__defaults__)
            result = types.FunctionType(value.__code__, value.__globals__, None, defaults, closure)
            result.__kwdefaults__ = value.__kwdefaults__
        vars(result).update({key: copy(item) for key, item in vars(value).items()})
        return result


def _copy_of(root: Module, placeholders: dict[str, Placeholder], scratch: list[Any]) -> Skeleton:
    return Skeleton(root, {id(t): key for key, t in placeholders.items()}, set(map(id, scratch)))


_CELL = object()
_MODULE_ATTRIBUTES = frozenset(vars(Module()))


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
        if key in _MODULE_ATTRIBUTES
        or (
            len(attributes[key]) <= 1000
            and sys.getrefcount(attributes[key]) == sys.getrefcount(lone[0])
        )
    }


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [*value.values(), *(key for key in value if isinstance(key, Module))]
    if type(value) in (list, tuple, set, frozenset):
        return list(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.CellType):
        return holders.cell_contents(value)
    if isinstance(value, types.FunctionType):
        return [*(value.__closure__ or ()), value.__defaults__]
    return []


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
