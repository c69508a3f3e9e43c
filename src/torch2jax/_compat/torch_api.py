"""torch's private API for tensors, threads, operators and graphs."""

import contextlib
import ctypes
import functools
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import private
from .thread_state import ThreadState

_C = private.module("torch._C")
_python_dispatch = private.module("torch.utils._python_dispatch")
_pytree = private.module("torch.utils._pytree")
aten: Any = torch.ops.aten
_CPU = torch.device("cpu")

DEVICE_QUERY = torch.ops.prim.device.default  # How C++ asks a fake tensor for its device.
TorchDispatchMode = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes
without_function_modes = _C.DisableTorchFunction
factory_functions = private.first(private.find("torch.utils._device._device_constructors"), set)
EXCHANGE_API = getattr(Tensor, "__dlpack_c_exchange_api__", None)
from_capsule = private.first(_C._from_dlpack, torch.from_dlpack)
FakeTensor = private.find("torch._subclasses.fake_tensor.FakeTensor")


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, tree)


# Memory


def version(tensor: Tensor) -> int:
    """A counter of in-place writes. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version


# These read several attributes in one step. Neither takes an inference tensor.
version_and_type = operator.attrgetter("_version", "shape", "dtype", "requires_grad")
version_and_grad = operator.attrgetter("_version", "grad")


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor that holds the data of one seen inside `torch.vmap`."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def storage_id(tensor: Tensor) -> int:
    """Equal for a tensor and its views, for as long as any of them lives."""
    tensor = unwrapped(tensor)
    return _C._storage_id(tensor) if _C._has_storage(tensor) else id(tensor)


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """The memory of an ordinary dense tensor."""
    plain = _C._has_storage(tensor) and not _python_dispatch.is_traceable_wrapper_subclass(tensor)
    return tensor.untyped_storage() if plain and not tensor._is_zerotensor() else None


def memory_of(tensor: Tensor) -> Any:
    """An object that stands for a tensor and its views, and that lives as long as they do."""
    tensor = unwrapped(tensor)
    storage = storage_of(tensor)
    return tensor if storage is None else storage


def storage_counters() -> tuple[Any, Any]:
    """A function from a tensor to its storage's address, and one from that to its count of users.

    The fast path reuses an input tensor only if its reference count shows that nothing else holds
    it. That proves nothing unless the count includes references from C++, so this tests for it,
    and the first function is None if it does not. Tensors are then made anew for each call.
    """
    tensor, holder = torch.empty(1, device="cpu"), torch.empty(1, device="cpu")
    before = sys.getrefcount(tensor)
    holder.grad = tensor
    counted = private.exists(_C._storage_Use_Count) and sys.getrefcount(tensor) > before
    return (_C._storage_id, _C._storage_Use_Count) if counted else (None, len)


def give_own_memory(storage: torch.UntypedStorage) -> None:
    """Moves a storage, and so all of its views, to a copy of its data."""
    copy = storage.clone()
    if hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(copy)
        return
    # Before torch 2.12 there is no method for that, so this does what the method does. In those
    # releases a `c10::StorageImpl` starts with two words for its class and its reference counts.
    # The next three are the data's address, its deleter and the deleter's argument. Unless both
    # addresses are found there, nothing is touched, and the caller reports the storage as kept.
    first_words: Any = ctypes.c_size_t * 5
    old, new = first_words.from_address(storage._cdata), first_words.from_address(copy._cdata)
    if (old[2], new[2]) == (storage.data_ptr(), copy.data_ptr()):
        old[2:], new[2:] = new[2:], old[2:]


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def is_same_view(tensor: Tensor, dense: Tensor) -> bool:
    """Whether `tensor` has exactly the memory and the values of `dense`, which is contiguous."""
    if storage_id(tensor) != storage_id(dense) or tensor.is_conj() or tensor.is_neg():
        return False
    return tensor.dtype == dense.dtype and tensor.shape == dense.shape and tensor.is_contiguous()


# The calling thread's state


@contextlib.contextmanager
def pristine_thread() -> Iterator[None]:
    """Gives this thread the torch state of a new one."""
    state = ThreadState()
    try:
        state.enter()
        yield
    finally:
        state.leave()


def without_modes() -> contextlib.AbstractContextManager:
    """Hides the block from function modes and dispatch modes. Usually there is none to leave."""
    if not _C._len_torch_dispatch_stack():
        return without_function_modes()
    stack = contextlib.ExitStack()
    stack.enter_context(without_dispatch_modes())
    stack.enter_context(without_function_modes())
    return stack


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


# Operators


class OperatorTraits(NamedTuple):
    defaults: dict[str, Any]  # The parameters in order, each with its default.
    written: tuple[str, ...]  # The parameters that the schema says are written to.
    may_write: bool
    overwrites: bool  # What it writes does not depend on what was there.
    changes_layout: bool  # It gives its first argument another shape or memory, as `resize_` does.
    may_draw: bool
    # The parameters that stop it from drawing if they are false. None if it never draws.
    switches_for_drawing: tuple[str, ...] | None
    reads_value: bool  # It turns tensor data into a Python value or a shape.
    introduces_tensor: bool  # Its argument was just made from Python data, as by `torch.tensor`.
    depends_on_layout_alone: bool  # Its results' layouts follow from those of its operands.


@functools.cache
def traits_of(op: Any) -> OperatorTraits:
    name, arguments, tags = op._schema.name, op._schema.arguments, set(op.tags)
    reads = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & tags)
    # These can change an operand's layout, or take an offset that is not relative to its own.
    irregular = torch.Tag.inplace_view in tags or "as_strided" in name or "set_" in name
    has_out = any(argument.is_out for argument in arguments)
    may_draw = torch.Tag.nondeterministic_seeded in tags
    draws = may_draw and "backward" not in name and "choice" not in name
    switches = {"train", "training", "dropout_p", "dropout", *(["p"] if "dropout" in name else [])}
    return OperatorTraits(
        defaults={a.name: a.default_value for a in arguments},
        written=tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write),
        may_write=op._schema.is_mutable or "batch_norm" in name,
        overwrites=has_out or name in ("aten::copy_", "aten::fill_", "aten::zero_"),
        changes_layout=torch.Tag.inplace_view in tags and op is not aten.detach_.default,
        may_draw=may_draw,
        switches_for_drawing=tuple(a.name for a in arguments if a.name in switches)
        if draws
        else None,
        reads_value=reads,
        introduces_tensor=op is aten.lift_fresh.default,
        depends_on_layout_alone=op.namespace == "aten" and not (reads or irregular or has_out),
    )


def operator_named(name: str) -> Any:
    """The ATen operator with a name such as "sin" or "aten::add.Tensor"."""
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def split_operands(op: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[list[Tensor], tuple]:
    """An operator call's tensors, and a hashable description of everything else about it."""
    tensors: list[Tensor] = []
    described = [_describe(value, tensors) for value in (*args, *kwargs.values())]
    return tensors, (op, *kwargs, *described)


def _describe(value: Any, tensors: list[Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors.append(value)
        return Tensor
    if type(value) is int:
        return value
    if isinstance(value, list | tuple):
        return tuple([_describe(item, tensors) for item in value])
    if isinstance(value, bool | float | complex):
        return repr(value)  # 1, 1.0 and True are equal, but promote differently.
    is_plain = isinstance(value, str | torch.dtype | torch.device | torch.memory_format)
    return value if is_plain or isinstance(value, torch.layout) else type(value)


def operator_arguments(op: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, defaults included."""
    defaults = traits_of(op).defaults
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def tensors_written(op: Any, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
    name, named = op._schema.name, operator_arguments(op, args, kwargs)
    is_norm = "batch_norm" in name and "backward" not in name  # Their schemas leave the update out.
    if is_norm and named.get("training", "update" in name or "gather" in name):
        return tensors_in([named.get("running_mean"), named.get("running_var")])
    written = () if torch.Tag.inplace_view in op.tags else traits_of(op).written
    return tensors_in([named[parameter] for parameter in written])


def is_plain_operator(op: Any) -> bool:
    """False for operators that take functions, such as `torch.cond`."""
    return isinstance(op, type(DEVICE_QUERY))


def may_read_size(op: Any, args: tuple) -> bool:
    """Whether `op` gives a shape, or a Python integer, that depends on tensor data."""
    if op is aten.index.Tensor:
        return any(t.dtype == torch.bool for t in tensors_in(args[1]))
    if op is aten._local_scalar_dense.default:
        return args[0].dtype != torch.bool and not args[0].is_floating_point()
    return torch.Tag.dynamic_output_shape in op.tags


def draws_random_numbers(op: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    switches = traits_of(op).switches_for_drawing
    if not switches:
        return switches is not None
    named = operator_arguments(op, args, kwargs)
    return all(named[switch] != 0 for switch in switches)  # False equals 0, and None does not.


def generator_id(generator: torch.Generator) -> int:
    return generator._cdata  # type: ignore[attr-defined]


_SEEDED_STATE = bytes(torch.Generator().manual_seed(0).get_state().tolist())


class _TwisterState(threading.local):
    """Room for a CPU generator's state. Making such a tensor costs more than filling it.

    The Mersenne Twister's 624 words are each a uint64, after a 24-byte header with the seed first.
    """

    def __init__(self) -> None:
        memory = bytearray(_SEEDED_STATE)
        words = np.frombuffer(memory, np.uint64, count=624, offset=24)
        header = memoryview(memory).cast("Q")
        self.views = torch.frombuffer(memory, dtype=torch.uint8), header, words


_twister = _TwisterState()


def seed_generator(generator: torch.Generator, entropy: Callable[[int], bytes]) -> None:
    """Seeds from `entropy(number_of_bytes)`. It runs no operator, so no mode sees it.

    On the CPU `manual_seed` keeps 32 bits, so a run of 100,000 keys would repeat a stream. The
    generator's whole state is filled instead.
    """
    is_on_cpu = generator.device == _CPU
    random_bytes = entropy(4 * 624 if is_on_cpu else 8)
    seed = int.from_bytes(random_bytes[:8], "little") >> 1
    if not is_on_cpu:
        generator.manual_seed(seed)
        return
    state, header, words = _twister.views
    header[0], words[:] = seed, np.frombuffer(random_bytes, np.uint32)
    generator.set_state(state)


def random_kernels() -> Iterator[tuple[Any, bool]]:
    """The random operators that have kernels, and whether a generator can be passed in."""
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    keys = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    for name in _C._dispatch_get_all_op_names():
        if name.startswith("aten::") and any(has_kernel(name, key) for key in keys):
            op = operator_named(name)
            takes_generator = any(a.name == "generator" for a in op._schema.arguments)
            if takes_generator or torch.Tag.nondeterministic_seeded in op.tags:
                yield op, takes_generator


def has_cuda_kernel(op: Any) -> bool:
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), "CUDA")


def math_attention(named: dict[str, Any]) -> Tensor:
    """`scaled_dot_product_attention` from operators that have derivatives of every order."""
    mask = named["attn_mask"]
    if mask is not None and mask.dtype == torch.bool:
        named = named | {"attn_mask": torch.where(mask, 0.0, -torch.inf).to(named["query"].dtype)}
    return aten._scaled_dot_product_attention_math(**named)[0]


def out_variant(op: Any) -> Any:
    """The overload of a functional `op` that writes to `out=`, or None."""
    wanted = [(a.name, str(a.type)) for a in op._schema.arguments] + [("out", "Tensor")]
    for overload in op.overloadpacket.overloads():
        candidate = getattr(op.overloadpacket, overload)
        if [(a.name, str(a.type)) for a in candidate._schema.arguments] == wanted:
            return candidate
    return None


_TracingContext = private.find("torch._guards.TracingContext")


def compiler_is_working() -> bool:
    """Whether `torch.compile` is tracing or tuning on this thread."""
    if not private.exists(_TracingContext):
        return torch.compiler.is_compiling()  # That is true while any thread compiles.
    return _TracingContext.try_get() is not None


# Autograd graphs


_hooks = private.getter("torch.Tensor._backward_hooks")
_late_hooks = private.getter("torch.Tensor._post_accumulate_grad_hooks")


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(_hooks(tensor) or _late_hooks(tensor))


def is_python_node(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def is_refusal(node: Any) -> bool:
    """Whether `node` is what `once_differentiable` leaves in place of a derivative."""
    return node is not None and node.name() == "torch::autograd::Error"


def saved_tensor_hooks_refused() -> bool:
    """True inside `torch.func.grad` and its kind."""
    return _C._autograd._saved_tensors_hooks_get_disabled_error_message() is not None


def lacks_derivative(error: BaseException) -> bool:
    """torch has no class for this error. If it rewords it, the error reaches the user as it is."""
    text = str(error)
    return "no autograd formula" in text or ("derivative for" in text and "not implemented" in text)


# Modules


# Tables of each module that cannot change what a call does, unless another of its tables does too.
MODULE_BOOKKEEPING = frozenset(
    name
    for name in vars(torch.nn.Module())
    if any(
        part in name for part in ("state_dict", "non_persistent", "with_kwargs", "always_called")
    )
)
# The hooks that torch runs around every module, by their ids.
GLOBAL_HOOKS = [
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]
METHODS_THAT_TORCH_CALLS = frozenset(["forward", "backward", "setup_context", "jvp", "vmap"])


def without_module_tables(path: list[Any]) -> Iterator[Any]:
    """Shortens `net._modules['a']._buffers['b']` to `net.a.b`, keeping the class of each key."""
    table = None
    for key in path:
        if table is not None:
            key, table = type(table)(key) if str(key).isidentifier() else key, None
        elif key in ("_modules", "_parameters", "_buffers"):
            table = key
            continue
        yield int(key) if type(key) is str and key.isdecimal() else key


def has_no_modes(module: torch.nn.Module) -> bool:
    """Whether `module` came from `ExportedProgram.module()`, whose `train` only raises."""
    return getattr(vars(module).get("train"), "__qualname__", "").startswith("ExportedProgram.")


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


def forget_weight_identity(attributes: dict[str, Any]) -> None:
    """Stops a copied RNN from noticing new weights: on CUDA it would repack them in place."""
    if any(isinstance(r, weakref.ref) for r in attributes.get("_flat_weight_refs", ())):
        attributes["_flat_weight_refs"] = [None] * len(attributes["_flat_weight_refs"])


# These read their operands' memory from the host without checking the device, and crash on a GPU's.
HOST_ONLY_FUNCTIONS = (
    private.find("torch._sobol_engine_draw"),
    private.find("torch._sobol_engine_ff_"),
)
