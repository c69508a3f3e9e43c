"""Calls a module whose weights are tensor subclasses, as quantised ones are.

JAX holds only plain arrays. So `state` holds the parts of such a weight, under keys such as
"0.weight.scale", and each call rebuilds the weight around them.
"""

from typing import Any

from .._base.subclasses import Recipe, plain_parts
from .method import ModuleMethod
from .skeleton import Skeleton


class SubclassMethod(ModuleMethod):
    """A method that takes and returns the parts of subclass weights in `state`."""

    def __init__(self, template: Skeleton, name: str, recipes: dict[str, Recipe]) -> None:
        super().__init__(template, name)
        self._arguments = template, name, recipes
        self._recipes = recipes
        # The same parts can mean different weights, so the recipes tell two methods apart too.
        described = tuple((key, r.cls, r.context, r.shape) for key, r in recipes.items())
        self.reachable = (*self.reachable, described)

    def __call__(self, params: Any, state: Any, train: Any, /, *args: Any, **kwargs: Any) -> Any:
        whole = dict(state)
        for name, recipe in self._recipes.items():
            whole[name] = recipe.build(name, state)
            for key, _ in plain_parts(name, whole[name], recipe):
                del whole[key]
        out, updated = super().__call__(params, whole, train, *args, **kwargs)
        for name, recipe in self._recipes.items():
            updated.update(plain_parts(name, updated.pop(name), recipe))
        return out, {key: updated[key] for key in state}

    def __reduce__(self) -> Any:
        return SubclassMethod, self._arguments
