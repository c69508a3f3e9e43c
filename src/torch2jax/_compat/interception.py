"""Replaces some of torch's kernels, on the threads that ask for it.

The replacements sit under a dispatch key that torch itself leaves unused. Unlike a dispatch mode,
this costs other operators nothing and leaves `torch.compile` on. Nothing promises that the keys
will go on working so, which is why each is tried out when it is installed.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..errors import ContractError
from . import private, thread_state, torch_api

_C = private.module("torch._C")
_ops = private.module("torch._ops")

RANDOM_KEY, HIGHER_ORDER_KEY = thread_state.RANDOM_KEY, thread_state.HIGHER_ORDER_KEY


class Interceptor:
    """A set of replacement kernels.

    `kernels()` maps each operator to one, which is called as `kernel(op, proceed, args, kwargs)`.
    `proceed` runs torch's own kernel. `sample()` calls one of the operators, to no effect. Nothing
    is registered with torch until it is needed.
    """

    def __init__(
        self,
        key: str,
        kernels: Callable[[], dict[Any, Callable[..., Any]]],
        sample: Callable[[], object],
    ) -> None:
        self._name, self._kernels = key, kernels
        self._libraries: list[Any] = []
        self._mutex = threading.Lock()
        self._sample, self._entered, self._ready = sample, False, False

    @functools.cached_property
    def _key(self) -> Any:
        return _C._dispatch_key_parse(self._name)

    def install(self) -> None:
        """`active` does this too. Calling it earlier keeps the work off XLA's threads."""
        with self._mutex:
            if not self._libraries:
                self._register()
            if not self._ready:
                self._try_out()

    def _try_out(self) -> None:
        with torch_api.pristine_thread(), self.visible(), _C._IncludeDispatchKeyGuard(self._key):
            self._sample()
        if not self._entered:
            raise ContractError(
                f"torch {torch.__version__} ignores the kernels that torch2jax registers, so "
                "random numbers and higher derivatives would be wrong. Upgrade torch2jax, or "
                "downgrade torch."
            )
        self._ready = True

    def _register(self) -> None:
        # torch.cond and its kind dispatch in Python, where the fallback below does not count.
        private.first(_ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS, []).append(self._key)
        for op in list(private.first(_ops._higher_order_ops, {}).values()):
            op.fallthrough(self._key)
        everything, library = (torch.library.Library(n, "IMPL") for n in ("_", "aten"))
        everything.fallback(torch.library.fallthrough_kernel, self._name)
        for op, kernel in self._kernels().items():
            library.impl(op, self._entry(op, kernel), self._name, with_keyset=True)
        self._libraries = [everything, library]

    def _entry(self, op: Any, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def entry(keys: Any, *args: Any, **kwargs: Any) -> Any:
            self._entered = True
            proceed = functools.partial(op.redispatch, keys.remove(self._key))
            return kernel(op, proceed, args, kwargs)

        return torch.compiler.disable(entry)  # Compiled code may call it, after a graph break.

    def active(self) -> Any:
        """A context in which this thread uses the replacements."""
        if not self._ready:
            self.install()
        return _C._IncludeDispatchKeyGuard(self._key)

    def hidden(self) -> Any:
        return _C._SetExcludeDispatchKeyGuard(self._key, True)

    def visible(self) -> Any:
        """For use in a dispatch mode, inside which torch hides these kernels."""
        return _C._SetExcludeDispatchKeyGuard(self._key, False)
