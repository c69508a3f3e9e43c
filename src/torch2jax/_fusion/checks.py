"""The places where torch would check values and raise, but a trace does not.

A function that catches such an error, to try again with jitter for example, branches on data. Only
a second trace, in which the check does fail, shows whether it does.
"""

import inspect
import traceback

from .untraceable import is_library_file

Site = tuple[tuple[str, int], ...]  # The files and lines of the user's frames, outermost first.


class Checks:
    """Make it in the frame that calls the function. The check at `failing` raises."""

    def __init__(self, failing: Site | None) -> None:
        self._failing = failing
        self._depth = sum(1 for _ in traceback.walk_stack(inspect.currentframe())) - 1
        self.sites: dict[Site, None] = {}  # Those at which something might catch an error.

    def reach(self, error: type[Exception]) -> None:
        stack = list(traceback.walk_stack(inspect.currentframe()))[: -self._depth]
        codes = [(f.f_code, line) for f, line in stack if not is_library_file(f.f_code.co_filename)]
        if any(code.co_exceptiontable for code, _ in codes):  # Other code has no `try` at all.
            site = tuple((code.co_filename, line) for code, line in reversed(codes))
            self.sites[site] = None
            if site == self._failing:
                raise error("torch2jax made this check fail, to see whether that is caught.")
