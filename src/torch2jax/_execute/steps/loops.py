"""Chooses between a loop and one call for all the rows of a `vmap`, and warns of a loop."""

import textwrap
from collections.abc import Callable

from ..._base.options import LOOP_METHODS
from ..._base.warn import warn_once
from ..._observe.learned import learned
from ..._program.signature import Signature
from ...errors import PerformanceWarning
from ..context import RunContext
from ..log import Mapping, Method
from ..retry import OUT_OF_MEMORY, Attempt

_NO_MEMORY = "the rows together ran out of memory"


class NeedsLoop(Exception):
    """The rows would not get together what they get alone. The message says why."""


class Choice:
    """Tries one call for all the rows, and remembers if only a loop works."""

    def __init__(
        self,
        signature: Signature,
        context: RunContext,
        remedy: Callable[[], str] = str,
        order: int = 0,
        around_backward: bool = False,
    ) -> None:
        """With an `order`, the rows are the vectors of that derivative, as in `jacrev`.

        With `around_backward`, both methods take a derivative of a `vmap` that is inside them.
        """
        self._function, self._known = signature.function, learned[signature]
        self._mappings, self._remedy = context.log.mappings, remedy
        self._order, self._around_backward = order, around_backward
        is_asked = self._function.options.vmap_method in LOOP_METHODS
        self._refusal = "vmap_method asks for a loop" if is_asked else None

    def run(
        self,
        together: Callable[[], list],
        loop: Callable[[], list],
        rows: int,
        method: Method = Method.VECTORISED,
    ) -> list:
        """`method` says how `together` works."""
        reason = self._refusal
        if reason is None:
            with Attempt() as attempt:  # torch.vmap has many ways to refuse.
                results = together()
            if attempt.kind is None:
                if not self._around_backward:
                    self._mappings[self._order] = Mapping(method)
                return results
            reason = self._reason(attempt.kind, attempt.text)
        failed_before = self._known.failed_calls
        results = loop()  # A fault of the function's own is raised again here.
        if self._refusal is None and self._known.failed_calls != failed_before:
            # One row's data was to blame, and `on_error="nan"` has said so.
            self._mappings[self._order] = Mapping(Method.LOOPED, "a row failed")
            return results
        if reason is not _NO_MEMORY:  # The next call may find more memory.
            self._refusal = reason
        self.report(reason, rows)
        return results

    def report(self, reason: str, rows: int) -> None:
        """Logs a loop, and warns of it unless the user has asked for one."""
        function = self._function
        asked = function.options.vmap_method in LOOP_METHODS or function.options.has_side_effect
        remedy = "" if asked else self._remedy()
        if reason is _NO_MEMORY:
            remedy = "The next call will try again. Map over fewer rows, as jax.lax.map can."
        self._mappings[self._order] = Mapping(Method.LOOPED, reason, remedy)
        if rows > 1 and not asked:
            what = f"the derivative of {function.name}" if self._order else function.name
            parts = (
                f"vmap runs {what} in a loop over {rows} rows, because {reason}.",
                remedy,
                "To accept the loop, pass vmap_method='sequential'.",
            )
            topic = "loop for memory" if reason is _NO_MEMORY else "loop"
            warn_once(function, " ".join(filter(None, parts)), PerformanceWarning, topic)

    def _reason(self, kind: type[BaseException], text: str) -> str:
        if issubclass(kind, OUT_OF_MEMORY):
            return _NO_MEMORY
        if kind is NeedsLoop:
            return text
        what = "its backward pass" if self._around_backward or self._order else "it"
        return f"torch.vmap cannot run {what} ({textwrap.shorten(f'{kind.__name__}: {text}', 200)})"
