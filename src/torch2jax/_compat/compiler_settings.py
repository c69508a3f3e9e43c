"""Carries the settings of `torch.compile` to XLA's threads.

From torch 2.12, an assignment such as `torch._dynamo.config.recompile_limit = 64` holds only on the
thread that made it. So they are noted when a call is lowered, and XLA's threads take them up.
"""

import contextvars
import sys
import threading
from typing import Any

_MODULES = (
    "torch._dynamo.config",
    "torch._inductor.config",
    "torch._functorch.config",
    "torch.compiler.config",
    "torch.fx.experimental._config",
)
_latest: dict[tuple[str, str], Any] = {}  # By module and name. It is replaced, and never changed.
_thread = threading.local()


def note() -> None:
    """Takes this thread's settings for those that XLA's threads should have."""
    global _latest
    assigned, found = contextvars.copy_context(), {}
    for module in _MODULES:
        for name, entry in getattr(sys.modules.get(module), "_config", {}).items():
            variable = getattr(entry, "user_override", None)
            if isinstance(variable, contextvars.ContextVar) and variable in assigned:
                found[module, name] = getattr(sys.modules[module], name)
    _latest = found


def adopt() -> None:
    latest = _latest
    if getattr(_thread, "adopted", None) is not latest:
        _thread.adopted = latest
        for (module, name), value in latest.items():
            setattr(sys.modules[module], name, value)
