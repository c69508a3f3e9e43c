"""A module's method as a torch function of its weights."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module

from .._compat import torch_api
from .skeleton import Pool, Skeleton

Weights = dict[str, Tensor]


class ModuleMethod:
    """The torch function `(params, state, train, *args, **kwargs) -> (out, state)`."""

    def __init__(self, template: Skeleton, name: str) -> None:
        self._template, self._name = template, name
        self._pools: dict[bool | None, Any] = {None: Pool(template)}
        # A module's own `train` may use the weights, so it must run in each call.
        self._own_train = any(
            getattr(m.train, "__func__", None) is not Module.train for m in template.modules
        )
        # What else tells this method from another, for the scan of its closure.
        self.reachable: tuple[Any, ...] = (name, getattr(type(template.root), name, None))
        self._homes = {
            f"{prefix}.{key}".removeprefix("."): (index, key)
            for index, (prefix, module) in enumerate(template.root.named_modules())
            for table in torch_api.module_tables(module)
            for key in table
        }

    @property
    def method(self) -> Callable[..., Any]:
        return getattr(self._template.root, self._name)

    def prepare(self, train: bool | None) -> None:
        if train not in self._pools:
            template = self._template.clone()
            if not self._own_train:
                template.root.train(bool(train))
            self._pools[train] = Pool(template)

    def __call__(
        self, params: Weights, state: Weights, train: bool | None, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, Weights]:
        with self._pools[train].filled(params | state) as skeleton:
            if self._own_train and train is not None:
                skeleton.root.train(train)
            if self._name == "forward":  # Through `__call__`, for the hooks.
                out = skeleton.root(*args, **kwargs)
            else:
                out = getattr(skeleton.root, self._name)(*args, **kwargs)
            return out, {name: self._current(skeleton, name) for name in state}

    @contextlib.contextmanager
    def observed(self, train: bool | None, is_trial: bool) -> Iterator["ObservedModule"]:
        """A version of this method for an observer. Its one skeleton is not reset between runs."""
        pool = self._pools[train]
        module = ObservedModule(
            pool.take(pool.idle_for_trials if is_trial else []), object.__new__(type(self))
        )
        vars(module.method).update(vars(self), _pools={train: module})
        try:
            yield module
        finally:
            module.end(pool)

    def _current(self, skeleton: Skeleton, name: str) -> Tensor:
        index, key = self._homes[name]
        parameters, buffers = torch_api.module_tables(skeleton.modules[index])
        return buffers[key] if key in buffers else parameters[key]

    def __reduce__(self) -> Any:
        return ModuleMethod, (self._template, self._name)


class ObservedModule:
    """A method on one skeleton, which shows what a call has done to the module's attributes."""

    def __init__(self, skeleton: Skeleton, method: ModuleMethod) -> None:
        self._skeleton, self.method = skeleton, method
        self._graphs_weights: Weights | None = None
        self.replaced: set[str] = set()  # The weights in whose place the last call put others.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.method(*args, **kwargs)

    def roots(self) -> dict[str, Any]:
        """All that a call can reach, by label."""
        return {"self": self._skeleton.root, "method": self.method.reachable}

    def owns(self, value: Any) -> bool:
        return id(value) in self._skeleton.owned

    @contextlib.contextmanager
    def filled(self, weights: Weights) -> Iterator[Skeleton]:
        """Like `Pool.filled`, but it removes only the weights, and leaves other changes."""
        skeleton, references = self._skeleton, self._skeleton.references()
        skeleton.fill(weights)
        try:
            yield skeleton
            self.replaced = skeleton.replaced(weights)
            self._graphs_weights = weights if skeleton.is_in_graph(references, weights) else None
        finally:
            skeleton.fill(skeleton.placeholders)

    def reset(self) -> None:
        self._graphs_weights = None
        self._skeleton.reset()

    def end(self, pool: Pool) -> None:
        if self._graphs_weights is None:
            self._skeleton.reset()
            pool.idle_for_trials.append(self._skeleton)
        else:
            self._skeleton.fill(self._graphs_weights)
        self._graphs_weights = None
        vars(self.method).clear()  # That breaks a cycle, which would hold the weights.
