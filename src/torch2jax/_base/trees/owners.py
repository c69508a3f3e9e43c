"""Weak references from the parts of an object back to that object.

A graph or a table often keeps its data in a store, which refers weakly to its owner. In a rebuilt
tree the store must refer to the new owner. So the reference is taken out when the store is taken
apart, and the new owner puts itself in its place.
"""

import weakref
from collections.abc import Iterator
from typing import Any

# Marks such a place. It is a dead reference, as a part that has lost its owner would have.
NO_OWNER: weakref.ref[Any] = weakref.ref(set())


def unlinked(part: Any, attribute: Any) -> Any:
    """`attribute` itself, or NO_OWNER if it refers weakly to an object that holds `part`."""
    if type(attribute) is weakref.ref and any(p is part for p in _parts(attribute())):
        return NO_OWNER
    return attribute


def has_owner(part: Any) -> bool:
    return any(
        unlinked(part, value) is NO_OWNER for value in getattr(part, "__dict__", {}).values()
    )


def link_parts(owner: Any) -> None:
    for part in _parts(owner):
        attributes = getattr(part, "__dict__", {})
        for name in [name for name, value in attributes.items() if value is NO_OWNER]:
            if type(owner).__weakrefoffset__:
                attributes[name] = weakref.ref(owner)


def _parts(owner: Any) -> Iterator[Any]:
    """The attributes of `owner`, and the items of those that are lists, tuples or dicts."""
    for value in getattr(owner, "__dict__", {}).values():
        if type(value) in (list, tuple, dict):
            yield from value.values() if type(value) is dict else value
        else:
            yield value
