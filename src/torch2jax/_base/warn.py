"""Warnings that a wrapped function gives only once."""

import warnings

from .side_table import SideTable

_given: SideTable[set[object]] = SideTable("warnings", lambda _: set())


def warn_once(owner: object, message: str, category: type[Warning], topic: object = None) -> None:
    """Warns, unless `owner` has already warned in this `category` about this `topic`."""
    given = _given[owner]
    if (category, topic) not in given:
        # If a filter makes an error of the warning, the next call must fail in the same way.
        warnings.warn(message, category, stacklevel=2)
        given.add((category, topic))
