"""A module's method as a torch function of its weights."""

from collections.abc import Callable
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
        self._pools: dict[bool | None, Pool] = {None: Pool(template)}
        # A module's own `train` may use the weights, so it must run in each call.
        self._own_train = any(
            getattr(m.train, "__func__", None) is not Module.train for m in template.modules
        )
        self.reachable: tuple[Any, ...] = (
            template.root,
            name,
            getattr(type(template.root), name, None),
        )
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

    def _current(self, skeleton: Skeleton, name: str) -> Tensor:
        index, key = self._homes[name]
        parameters, buffers = torch_api.module_tables(skeleton.modules[index])
        return buffers[key] if key in buffers else parameters[key]

    def __reduce__(self) -> Any:
        return ModuleMethod, (self._template, self._name)
