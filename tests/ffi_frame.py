"""Calls an FFI handler as XLA does, with a call frame made by hand.

The layouts are those of version 0.1 of XLA's C interface, which the handlers are built against.
"""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import NamedTuple

import numpy as np

_DTYPES = {"int64": 5, "float32": 11}
_BUFFER, _SCALAR, _STRING, _EXECUTE, _METADATA = 1, 3, 4, 3, 1

_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _sized(**fields):
    """Most of XLA's structures start with their own size and a list of extensions."""
    return _struct(struct_size=c_size_t, extension=c_void_p, **fields)


def _new(cls, **values):
    return cls(struct_size=ctypes.sizeof(cls), **values)


_Version = _sized(major=c_int, minor=c_int)
_Buffer = _sized(dtype=c_int, data=c_void_p, rank=c_int64, dims=POINTER(c_int64))
_Buffers = _sized(size=c_int64, types=POINTER(c_int), items=POINTER(c_void_p))
_Attrs = _sized(
    size=c_int64, types=POINTER(c_int), names=POINTER(c_void_p), items=POINTER(c_void_p)
)
_Span = _struct(text=c_char_p, length=c_size_t)
_Scalar = _struct(dtype=c_int, value=POINTER(c_int64))
_Metadata = _struct(struct_size=c_size_t, version=_Version, traits=ctypes.c_uint32)
_Extension = _struct(struct_size=c_size_t, type=c_int, next=c_void_p, metadata=POINTER(_Metadata))
_Api = _sized(version=_Version, internal=c_void_p, functions=c_void_p * 18)
_Frame = _sized(
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    args=_Buffers,
    rets=_Buffers,
    attrs=_Attrs,
    future=c_void_p,
)
# Each of the runtime's functions that the handlers use: its place in the table, and its argument.
_CREATE_ERROR = 0, _sized(message=c_char_p, code=c_int)
_GET_STREAM = 4, _sized(context=c_void_p, stream=c_void_p)
_GET_RUN_ID = 16, _sized(context=c_void_p, run_id=c_int64)
_GET_ORDINAL = 17, _sized(context=c_void_p, ordinal=c_int32)


class HandlerError(RuntimeError):
    pass


class Metadata(NamedTuple):
    version: tuple[int, int]
    traits: int


def _run(handler, frame, stream=0, ordinal=0):
    errors = []

    def create_error(args):
        errors.append(args.contents.message.decode())
        return 1  # Any address but null: the handler only hands it back.

    def get_stream(args):
        args.contents.stream = stream

    def get_ordinal(args):
        args.contents.ordinal = ordinal

    api, callbacks = _new(_Api, version=_new(_Version, major=0, minor=1)), []
    entries = {_CREATE_ERROR: create_error, _GET_STREAM: get_stream, _GET_ORDINAL: get_ordinal}
    entries[_GET_RUN_ID] = lambda args: None
    for (place, argument), function in entries.items():
        callbacks.append(ctypes.CFUNCTYPE(c_void_p, POINTER(argument))(function))
        api.functions[place] = ctypes.cast(callbacks[-1], c_void_p)
    frame.api = ctypes.pointer(api)
    frame.struct_size = _Frame.future.offset  # XLA leaves the last field out of the count.
    # As in XLA, the handler starts without the GIL.
    entry = ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))(_capsule_pointer(handler, None))
    if entry(frame):
        raise HandlerError(errors[-1])


def _addresses(structures):
    return (c_void_p * len(structures))(*map(ctypes.addressof, structures))


def _describe(array):
    assert array.flags.c_contiguous
    return _new(
        _Buffer,
        dtype=_DTYPES[array.dtype.name],
        data=array.ctypes.data,
        rank=array.ndim,
        dims=(c_int64 * array.ndim)(*array.shape),
    )


def call(handler, name, inputs: list[np.ndarray], *, stream, ordinal):
    """Runs the target `name` on the arrays' memory."""
    described = [[_describe(array) for array in arrays] for arrays in (inputs, [])]
    args, rets = (
        _new(
            _Buffers, size=len(b), types=(c_int * len(b))(*[_BUFFER] * len(b)), items=_addresses(b)
        )
        for b in described
    )
    *names, target = (_Span(t, len(t)) for t in (b"name", b"num_devices", name.encode()))
    values = [target, _Scalar(_DTYPES["int64"], ctypes.pointer(c_int64(1)))]
    types = (c_int * 2)(_STRING, _SCALAR)
    attrs = _new(_Attrs, size=2, types=types, names=_addresses(names), items=_addresses(values))
    _run(handler, _new(_Frame, stage=_EXECUTE, args=args, rets=rets, attrs=attrs), stream, ordinal)


def metadata(handler):
    """What the handler tells XLA about itself when it is registered."""
    answer = _new(_Metadata)
    extension = _new(_Extension, type=_METADATA, metadata=ctypes.pointer(answer))
    _run(handler, _new(_Frame, extension=ctypes.addressof(extension), stage=_EXECUTE))
    return Metadata((answer.version.major, answer.version.minor), answer.traits)
