"""GPUs for a machine that has none: their rules, on the host's memory.

A tensor "on GPU n" is an ordinary tensor whose device is `cpu:n`, so views, autograd and
`torch.vmap` treat it as they would any other. As on CUDA, an operator refuses operands on different
devices and NumPy refuses such a tensor. Work is done at once, but it is booked on the current
stream of a stand-in for `torch.cuda`, and two uses of one tensor that no event orders are a race.

Inside `simulated()`, each torch call that JAX makes goes through the real CUDA handler and runner.
"""

import collections
import contextlib
import threading
import weakref

import ffi_frame
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from torch2jax import _core
from torch2jax._base.dtypes import dtype_t2j
from torch2jax._compat import torch_api as compat
from torch2jax._devices import placement, streams
from torch2jax._execute import runner
from torch2jax._primitive import registry, startup
from torch2jax._primitive.rules import torch_call
from torch2jax._program.operand import factor_sizes
from torch2jax._trial import inference

aten = torch.ops.aten
HOST = torch.device("cpu")
DL_CPU, DL_CUDA = 1, 2
_COPIES = (aten._to_copy.default, aten.copy_.default)
_TAKE_HOST_INDICES = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
_FROM_PYTHON_DATA = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)


def gpu(index):
    return torch.device("cpu", index)


def xla_stream(index):
    """The made-up address of XLA's stream for a GPU."""
    return 0x7F00_0000_1000 + 0x100 * index


class _Seed(torch.Tensor):
    """Only a subclass can be made with a device of its choosing. Its aliases are plain tensors."""

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise AssertionError("never dispatched")


def _viewing(storage, like):
    seed = torch.Tensor._make_wrapper_subclass(_Seed, (0,), dtype=like.dtype, device=storage.device)
    view = aten.alias(seed).set_(storage, like.storage_offset(), like.shape, like.stride())
    torch._C._set_conj(view, like.is_conj())
    torch._C._set_neg(view, like.is_neg())
    return view.data  # At version 0.


@contextlib.contextmanager
def _unobserved():
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def _placed(tensor, device):
    """The memory of a host tensor, as if it were on `device`."""
    with _unobserved():
        memory = tensor.untyped_storage()
        storage = torch._C._construct_storage_from_data_pointer(
            memory.data_ptr(), device, memory.nbytes()
        )
        storage.host, storage.write, storage.reads = memory, {}, {}
        return _viewing(storage, tensor)


def _unplaced(tensor):
    with _unobserved():
        return _viewing(tensor.untyped_storage().host, tensor)


class Stream:
    """Its `clock` has, for each stream, the number of that one's launches that it comes after."""

    def __init__(self, machine, name, index):
        self.machine, self.name, self.index = machine, name, index
        self.clock = collections.Counter()

    def wait_stream(self, other):
        self.machine.log.append(("wait", self.name, other.name))
        self.clock |= other.clock

    def launch(self, op, reads, writes):
        self.machine.log.append(("launch", self.name, str(op)))
        self.clock[self.name] += 1
        now = {self.name: self.clock[self.name]}
        for tensor, writing in [*((t, False) for t in reads), *((t, True) for t in writes)]:
            storage = tensor.untyped_storage()
            for earlier in (storage.write, storage.reads) if writing else (storage.write,):
                for name, time in earlier.items():
                    if self.clock[name] < time:
                        self.machine.races.append(f"{op} on {self.name} can overtake {name}")
            if writing:
                storage.write, storage.reads = now, {}
            else:
                storage.reads = storage.reads | now


class Cuda:
    """The part of `torch.cuda` that the library may use. Anything else is an AttributeError."""

    def __init__(self, machine):
        self._machine, self._thread, self._streams = machine, threading.local(), {}
        self.available, self.started = True, False

    def is_available(self):
        return self.available

    def is_initialized(self):
        return self.started

    def init(self):
        self._machine.log.append(("init",))
        self.started = True

    def named_stream(self, name, index):
        return self._streams.setdefault(name, Stream(self._machine, name, index))

    def ExternalStream(self, pointer, device):
        self._machine.log.append(("wrap", pointer, device))
        return self.named_stream(f"xla{device}" + "'" * (pointer != xla_stream(device)), device)

    def default_stream(self, device):
        index = device if isinstance(device, int) else device.index
        return self.named_stream(f"default{index}", index)

    def current_stream(self, device):
        default = self.default_stream(device)
        return vars(self._thread).get(default.index, default)

    def current_device(self):
        return vars(self._thread).get("device", 0)

    @contextlib.contextmanager
    def _setting(self, key, value, before):
        vars(self._thread)[key] = value
        try:
            yield
        finally:
            vars(self._thread)[key] = before

    def device(self, index):
        return self._setting("device", index, self.current_device())

    def stream(self, stream):
        return self._setting(stream.index, stream, self.current_stream(stream.index))


class _Kernels(TorchDispatchMode):
    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            tensors = compat.tensors_in((args, kwargs))
            devices = [t.device for t in tensors] + [kwargs.get("device") or HOST]
            no_data = op.is_view or torch.Tag.inplace_view in op.tags or op.namespace == "prim"
            no_data |= any(map(compat.is_fake, tensors)) or torch.device("meta") in devices
            if no_data or all(device == HOST for device in devices):
                return op(*args, **kwargs)
            return self._launch(op, args, kwargs, tensors)

    def _launch(self, op, args, kwargs, tensors):
        machine, resident = self.machine, [t for t in tensors if t.device != HOST]
        written = compat.tensors_written(op, args, kwargs)
        target = kwargs.get("device") or (written or resident)[0].device
        if op in _COPIES:
            source = tensors[-1].device
        elif op is aten._pack_padded_sequence.default:
            source = target
            if args[1].device != HOST:
                raise RuntimeError("'lengths' must be a 1D CPU int64 tensor")
        else:
            source = target
            self._check_agreement(op, tensors, written)
        stream = machine.cuda.current_stream(target if source == HOST else source)
        originals = {}

        def on_host(tensor):
            alias = tensor if tensor.device == HOST else _unplaced(tensor)
            originals[id(alias)] = alias, tensor
            return alias

        host_args, host_kwargs = compat.map_tensors(on_host, (args, kwargs))
        result = op(*host_args, **host_kwargs | ({"device": HOST} if "device" in kwargs else {}))

        def on_target(tensor):
            if id(tensor) in originals:
                return originals[id(tensor)][1]
            batch_sizes = op is aten._pack_padded_sequence.default and tensor is result[1]
            return tensor if target == HOST or batch_sizes else _placed(tensor, target)

        result = compat.map_tensors(on_target, result)
        writes = [t for t in (*written, *compat.tensors_in(result)) if t.device != HOST]
        # torch copies between GPUs on the source's stream, between two waits.
        peers = HOST not in (source, target) and source != target
        if peers:
            stream.wait_stream(machine.cuda.current_stream(target))
        stream.launch(op, resident, writes)
        if peers:
            machine.cuda.current_stream(target).wait_stream(stream)
        if source != target:
            machine.copies.append((source, target, tuple(tensors[-1].shape)))
            machine.copied.append(weakref.ref(result.untyped_storage()))
        blocking = not compat.operator_arguments(op, args, kwargs).get("non_blocking")
        if (source != target and not peers and blocking) or compat.reads_value(op):
            machine.log.append(("sync", stream.name))
        return result

    @staticmethod
    def _check_agreement(op, tensors, written):
        exempt = tensors[1:] if op in _TAKE_HOST_INDICES else ()
        devices = {t.device for t in written}
        for t in tensors:
            index = any(t is e for e in exempt) and not t.is_floating_point()
            if t.device != HOST or (t.dim() > 0 and not index):
                devices.add(t.device)
        if len(devices) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, found {devices}")


class _Functions(TorchFunctionMode):
    """What torch decides before it dispatches, by the device's type alone."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.Tensor.numpy, torch.Tensor.__array__) and args[0].device != HOST:
            raise TypeError(f"can't convert {args[0].device} device type tensor to numpy")
        result = func(*args, **kwargs)
        device = kwargs.get("device")
        return result.to(device) if func in _FROM_PYTHON_DATA and device else result


class Machine:
    def __init__(self):
        self.cuda = Cuda(self)
        self.log, self.races, self.loans, self.recorded = [], [], [], []
        self.copies, self.copied = [], []  # Between devices: what was copied, and the copy.
        self._thread = threading.local()

    @contextlib.contextmanager
    def rules(self):
        with _Functions(), _Kernels(self):
            yield

    @contextlib.contextmanager
    def on(self, index, stream=None):
        """JAX's computations run on this GPU, and not under `jit`, so that each call is seen."""
        self._thread.place = index, stream or xla_stream(index)
        with jax.disable_jit():
            yield
        del self._thread.place

    def reset(self):
        self.log.clear()
        self.copies.clear()

    def events(self, kind):
        return [event[1:] for event in self.log if event[0] == kind]

    def execute(self, *operands, task):
        """XLA's part. The buffers are spoilt afterwards, as XLA would reuse them."""
        ordinal, stream = self._thread.place
        sizes = factor_sizes(task.inputs, operands)
        inputs = [np.array(operand, order="C") for operand in operands]
        outputs = [np.full(s.local_shape(sizes), 99, dtype_t2j(s.dtype)) for s in task.outputs]
        lease = registry.register(task)
        handler, name = _core.handlers["CUDA"], lease.runner.name
        ffi_frame.call(handler, name, inputs, outputs, stream=stream, ordinal=ordinal)
        results = [jnp.asarray(output.copy()) for output in outputs]
        for buffer in inputs + outputs:
            buffer.fill(77)
        return results

    def from_capsule(self, capsule, float8):
        described = ffi_frame.dl_tensor(capsule)
        kind, index = described.device_type, described.device_index
        if kind == DL_CPU:
            return startup._from_capsule(capsule, float8)
        assert self.cuda.started
        self.loans.append((kind, index, described.data, tuple(described.shape[: described.rank])))
        described.device_type, described.device_index = DL_CPU, 0
        with _unobserved():
            tensor = _placed(startup._from_capsule(capsule, float8), gpu(index))
        # XLA has launched the producer of the buffer, or its last reader, on its own stream.
        pointer = self._thread.place[1]
        name = f"xla{index}" + "'" * (pointer != xla_stream(index))
        self.cuda.named_stream(name, index).launch("xla", [], [tensor])
        return tensor


class _Torch:
    """`torch`, as `streams` sees it."""

    def __init__(self, cuda):
        self.cuda = cuda

    def __getattr__(self, name):
        return getattr(torch, name)


@contextlib.contextmanager
def converter(from_capsule):
    """Has the handlers make their tensors with `from_capsule`."""
    _core.set_converter(torch.Tensor, None, from_capsule)
    try:
        yield
    finally:
        _core.set_converter(torch.Tensor, compat.EXCHANGE_API, startup._from_capsule)


@contextlib.contextmanager
def simulated():
    machine, pristine, serve = Machine(), compat.pristine_thread, runner.Runner._serve

    @contextlib.contextmanager
    def pristine_thread():
        with pristine(), machine.rules():
            yield

    def serve_on_stand_in(self, frame, device):
        assert device == torch.device("cuda", frame.ordinal)
        return serve(self, frame, gpu(device.index))

    def record_stream(tensor, stream):
        machine.recorded.append((tuple(tensor.shape), stream.name))

    with pytest.MonkeyPatch.context() as patch, converter(machine.from_capsule), machine.rules():
        patch.setattr(compat, "pristine_thread", pristine_thread)
        patch.setattr(runner.Runner, "_serve", serve_on_stand_in)
        patch.setattr(streams, "torch", _Torch(machine.cuda))
        patch.setattr(streams, "is_gpu", lambda device: device != placement.CPU)
        patch.setattr(torch.Tensor, "record_stream", record_stream)
        patch.setattr(inference, "trial_device", lambda *_: gpu(machine._thread.place[0]))
        patch.setattr(torch_call, "impl", machine.execute)
        streams._external_stream.cache_clear()
        try:
            yield machine
        finally:
            streams._external_stream.cache_clear()
