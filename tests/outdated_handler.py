"""Source that makes torch2jax's handlers report FFI 0.0, which every supported XLA has dropped.

To XLA, that is what today's handler will look like to a JAX of some years from now.
"""

OUTDATED_HANDLER = """
import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_void_p, py_object
from torch2jax import _core

Handler = ctypes.CFUNCTYPE(c_void_p, c_void_p)
api = ctypes.pythonapi
unwrap = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", api))
wrap = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", api))
real = Handler(unwrap(_core.handlers["cpu"], None))
WORD = ctypes.sizeof(c_size_t)

@Handler
def outdated(frame):
    error = real(frame)
    # The offsets in XLA's c_api.h of frame->extension_start->metadata->api_version.minor_version.
    extension = c_void_p.from_address(frame + WORD).value
    metadata = c_void_p.from_address(extension + 3 * WORD).value
    c_int.from_address(metadata + 3 * WORD + 4).value = 0
    return error

for name in _core.handlers:
    _core.handlers[name] = wrap(ctypes.cast(outdated, c_void_p), None, None)
"""
