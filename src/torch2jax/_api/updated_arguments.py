"""Arguments that a function changes and returns, as a language model does with its cache.

In torch the caller may ignore the returned object, since it is the argument itself. Here an
argument that holds JAX arrays never changes, so only the returned one is up to date.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from .._base import trees
from .._base.trees import Path
from .._base.warn import warn_once
from .._observe.fresh_arguments import FreshArgument
from .._program.function import Function
from ..errors import StateWarning

# One array of each argument that a call has outdated, by its id. A dict takes no weak reference.
_outdated: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_stand_ins: weakref.WeakSet[FreshArgument] = weakref.WeakSet()


def note_use(
    function: Function, markers: Iterable[tuple[Path, int]], arrays: Sequence[Any]
) -> None:
    """`markers` has the path of each such argument, and the index of its first array."""
    for path, index in markers:
        if _outdated.get(id(arrays[index])) is arrays[index]:
            message = (
                f"{function.name} updates {function.argument_label(path)}, and an earlier call was "
                "given the same one. JAX arrays never change, so that call's update is only in the "
                "object that it returned. Pass that one to the next call."
            )
            warn_once(function, message, StateWarning, topic="argument")
        _outdated[id(arrays[index])] = arrays[index]


def with_stand_ins(
    args: tuple[Any, ...], kwargs: dict[str, Any], paths: Iterable[Path]
) -> tuple[list[Any], dict[str, Any]] | None:
    """The arguments, with a `FreshArgument` for each at `paths` that can have one, or None."""
    groups: Any = list(args), dict(kwargs)
    replaced = False
    for group, position in paths:
        value = groups[group][position]
        earlier = [stand_in for stand_in in list(_stand_ins) if stand_in.stands_for(value)]
        for stand_in in earlier:
            stand_in.fix()  # This call expects to see what the earlier one has done to it.
        if not earlier and type(value).__weakrefoffset__ and trees.can_rebuild(value):
            groups[group][position] = stand_in = FreshArgument(value)
            _stand_ins.add(stand_in)
            replaced = True
    return groups if replaced else None
