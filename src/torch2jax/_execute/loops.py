"""Chooses between a loop and one call for all the rows of a `vmap`, and warns of a loop."""

import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

from .._base.options import LOOP_METHODS
from .._base.side_table import SideTable
from .._base.warn import warn_once
from .._observe.learned import learned
from .._program.signature import Signature
from ..errors import PerformanceWarning
from .repeats import Attempt
from .statistics import Mapping, Method, statistics

_NO_MEMORY = "the rows together ran out of memory"
# Why `torch.vmap` has failed, for each mapped program that it has failed for. This belongs to a
# policy, since it holds only for as long as the function stays as it was observed.
_refusals: SideTable[dict[Any, str]] = SideTable("refusals", lambda _: {})


class NeedsLoop(Exception):
    """The rows would not get together what they get alone. The message says why."""


class Choice(NamedTuple):
    signature: Signature
    key: Any  # Names the mapped program in the statistics.
    rows: int
    remedy: Callable[[], str] = str
    method: Method = Method.VECTORISED  # That of the one call.
    of_derivative: bool = False  # The rows are a derivative's vectors, as in `jacrev`.

    def run(
        self, together: Callable[[], list], loop: Callable[[], list], derivative: Any = None
    ) -> list:
        """Tries `together`, and remembers if only `loop` works.

        With `derivative`, both take the derivative of that name, of a `vmap` that is inside them.
        """
        signature, key = self.signature, (self.key, derivative)
        if signature.function.options.vmap_method in LOOP_METHODS:
            return self.loop(loop, "vmap_method asks for a loop")
        if reason := _refusals[learned[signature].policy].get(key):
            return self.loop(loop, reason)
        with Attempt() as attempt:  # torch.vmap has many ways to refuse. A real fault recurs below.
            results = together()
        if attempt.kind is None:
            if derivative is None:
                statistics[signature].mappings[self.key] = Mapping(self.method)
            return results
        if attempt.ran_out_of_memory:
            reason = _NO_MEMORY
        elif attempt.kind is NeedsLoop:
            reason = attempt.text
        else:
            text = textwrap.shorten(f"{attempt.kind.__name__}: {attempt.text}", 200)
            what = "its backward pass" if derivative or self.of_derivative else "it"
            reason = f"torch.vmap cannot run {what} ({text})"
        failed_before = learned[signature].failed_calls
        results = loop()
        if learned[signature].failed_calls != failed_before:
            # One row's data was to blame, and `on_error="nan"` has said so.
            statistics[signature].mappings[self.key] = Mapping(Method.LOOPED, "a row failed")
            return results
        if reason is not _NO_MEMORY:  # That may pass.
            _refusals[learned[signature].policy][key] = reason
        self._report(reason)
        return results

    def loop(self, loop: Callable[[], list], reason: str) -> list:
        results = loop()
        self._report(reason)
        return results

    def _report(self, reason: str) -> None:
        function = self.signature.function
        asked = function.options.vmap_method in LOOP_METHODS or function.options.has_side_effect
        remedy = "" if asked else self.remedy()
        if reason is _NO_MEMORY:
            remedy = "The next call will try again. Map over fewer rows, as jax.lax.map can."
        statistics[self.signature].mappings[self.key] = Mapping(Method.LOOPED, reason, remedy)
        if self.rows > 1 and not asked:
            what = f"the derivative of {function.name}" if self.of_derivative else function.name
            parts = (
                f"vmap runs {what} in a loop over {self.rows} rows, because {reason}.",
                remedy,
                "To accept the loop, pass vmap_method='sequential'.",
            )
            topic = "loop for memory" if reason is _NO_MEMORY else "loop"
            warn_once(function, " ".join(filter(None, parts)), PerformanceWarning, topic)
