"""Mutable state that belongs with a frozen object."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class SideTable(Generic[Value]):
    """Maps each object, by identity, to a value that is made on first use and dies with it.

    A `WeakKeyDictionary` would not do. It compares keys by value, and it keeps an entry for ever if
    the value leads back to the key, as it does when a module holds its own wrapper. So the value is
    stored in the key's `__dict__`, where the garbage collector can see the cycle.
    """

    def __init__(self, name: str, make: Callable[[Any], Value]) -> None:
        """`make(key)` gives the first value. `name` must differ from every other table's."""
        self._name, self._make = f"<{name}>", make

    def __getitem__(self, key: Any) -> Value:
        try:
            return key.__dict__[self._name]
        except KeyError:
            return key.__dict__.setdefault(self._name, self._make(key))
