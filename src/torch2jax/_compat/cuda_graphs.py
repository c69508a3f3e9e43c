"""Whether compiled code would use CUDA graphs, from the settings that its wrapper holds."""

import inspect

from . import torch_api


def are_requested() -> bool:
    """Whether the caller is inside a function that was compiled with `mode="reduce-overhead"`."""
    wrappers, frame = torch_api.compile_wrapper_code(), inspect.currentframe()
    while frame is not None:
        if frame.f_code in wrappers:
            settings = getattr(frame.f_locals.get("self"), "compiler_config", None) or {}
            if settings.get("triton.cudagraphs"):
                return True
        frame = frame.f_back
    return False
