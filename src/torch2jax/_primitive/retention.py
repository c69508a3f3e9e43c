"""Lets a wrapped function own the objects that serve it, so that they are freed along with it.

Executables and registrations refer to a signature, and JAX's caches refer to some of those. If the
signature referred back strongly, a cache entry would keep its own key alive, and the model with it.
"""

import weakref
from collections.abc import Callable
from typing import Any

from .._base.side_table import SideTable
from .._program.signature import Signature


class Retained(dict[Any, Any]):
    """The wrapped function holds this strongly, and its signature only weakly."""

    def __init__(self, signature: Signature) -> None:
        _owners[signature].append(weakref.ref(self))


_owners: SideTable[list[Callable[[], Retained | None]]] = SideTable("retained", lambda _: [])


def retained_for(signature: Signature) -> dict[Any, Any]:
    """Where to keep things for `signature`. A throwaway, once its wrapped function has gone."""
    for owner in _owners[signature]:
        if (retained := owner()) is not None:
            return retained
    return {}
