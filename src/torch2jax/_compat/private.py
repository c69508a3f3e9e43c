"""The only way to a private name of JAX or torch, so that losing one stops only what needs it.

`module("torch._C")` is used like the module itself. But where the installed release lacks a name,
it gives a stand-in, which raises an error only when it is used. `private_names.py` declares each
name, with the feature that needs it. Importing this file imports neither JAX nor torch.
"""

import importlib
import importlib.metadata
import operator
import types
from typing import Any, NoReturn

from ..errors import ContractError
from .private_names import FEATURES, NEWEST_TESTED


def module(path: str) -> Any:
    """A private module. Each of its names is looked up once, and is then a plain attribute."""
    view = types.ModuleType(path)

    def look_up(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = find(f"{path}.{name}")
        if isinstance(value, types.ModuleType):
            value = module(f"{path}.{name}")
        setattr(view, name, value)
        return value

    vars(view)["__getattr__"] = look_up
    return view


def find(path: str) -> Any:
    """The value at a dotted path, or a stand-in."""
    try:
        return _resolve(path)
    except (AttributeError, ImportError):
        return _Missing(path, (), {"_path": path})


def getter(path: str) -> Any:
    """For a path such as "torch.Tensor._base", a function that reads that attribute of a tensor."""
    found = find(path)
    return operator.attrgetter(path.rpartition(".")[2]) if exists(found) else found


def exists(value: Any) -> bool:
    """False for a stand-in. `hasattr` cannot tell, since a `module` has every name."""
    return not isinstance(value, _Missing)


def first(value: Any, fallback: Any) -> Any:
    return value if exists(value) else fallback


def missing(feature: str) -> list[str]:
    return [path for path, user in FEATURES.items() if user == feature and not exists(find(path))]


def error(path: str) -> ContractError:
    users = (user for name, user in FEATURES.items() if f"{name}.".startswith(f"{path}."))
    library = "torch" if path.startswith("torch") else "JAX"
    installed = importlib.metadata.version(library)
    tested = ".".join(map(str, NEWEST_TESTED[library]))
    return ContractError(
        f"{library} {installed} has no {path}, which torch2jax needs for "
        f"{next(users, 'this feature')}. This torch2jax was tested up to {library} {tested}. "
        f"Upgrade torch2jax-aot, or install an older {library}."
    )


def _resolve(path: str) -> Any:
    """In a path, "()" makes an instance, for an attribute that only instances have."""
    parent, _, name = path.rpartition(".")
    if not parent:
        return importlib.import_module(name)
    owner = _resolve(parent)
    if name.endswith("()"):
        return getattr(owner, name.removesuffix("()"))()
    if isinstance(owner, types.ModuleType) and not hasattr(owner, name):
        return importlib.import_module(path)
    return getattr(owner, name)


class _Missing(type):
    """The type of stand-ins. Each is a class, so that a class of ours can still derive from it."""

    _path: str

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls

    def _refuse(cls, *_: Any, **__: Any) -> NoReturn:
        raise error(cls._path)

    __call__ = __instancecheck__ = __subclasscheck__ = __bool__ = _refuse
    __iter__ = __contains__ = __getitem__ = __setitem__ = __ge__ = _refuse
