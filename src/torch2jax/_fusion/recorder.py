"""Records the operators that a function runs on fake tensors, below autograd and `torch.vmap`.

`make_fx` does this too, but it patches `torch.nn.Module` for the whole process while XLA's threads
may be running modules, and it needs a second trace to remove in-place operators.
"""

import inspect
import itertools
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.dtypes import dtype_t2j
from .._compat import torch_api
from .._compat import torch_fx as compat
from .aliases import Alias, Aliases, Root, View
from .checks import Checks
from .graph import Node, Value, find, flatten, needed_for, replace
from .rewrites import REWRITES
from .untraceable import Untraceable

aten = compat.aten
_CPU = torch.device("cpu")
# These read only the shape of their tensor argument, so its producer may still be dead code. Each
# has the value that it fills with, or the name of the parameter that holds it.
_FILLS: dict[str, Any] = {
    **dict.fromkeys(("zeros_like", "new_zeros", "zero", "_new_zeros_with_same_feature_meta"), 0),
    **dict.fromkeys(("empty_like", "new_empty", "new_empty_strided"), 0),
    **dict.fromkeys(("ones_like", "new_ones"), 1),
    **dict.fromkeys(("full_like", "new_full"), "fill_value"),
    "fill.Scalar": "value",
}


class Recorder(compat.TorchDispatchMode):
    """Use it inside `compat.fake_tensors()`."""

    def __init__(self, checks: Checks) -> None:
        super().__init__()
        self._checks = checks
        self.nodes: list[Node] = []
        self.literals: dict[Value, Tensor] = {}
        self.constants: dict[Value, Tensor] = {}
        self.inspected: set[Value] = set()  # The constants whose values have shaped the graph.
        self.refusal: Untraceable | None = None
        self._aliases = Aliases(self.nodes.append)
        # By `id`. The tensors are held too, so that no id is used twice.
        self._tensors: dict[int, tuple[Tensor, Alias]] = {}
        self._stand_ins: dict[int, Tensor] = {}
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._ordinals, self._foreign_ordinals = itertools.count(), itertools.count()
        self._depth = sum(1 for _ in traceback.walk_stack(inspect.currentframe())) - 1

    def new_tensor(self, value: Value) -> Tensor:
        tensor = torch.empty(value.shape, dtype=value.dtype, device=_CPU)
        return self._bind(tensor, Root.like(tensor, value))

    def read(self, tensor: Tensor) -> Value:
        return self._aliases.read(self._alias(self._fake(tensor)))

    def refuse(self, reason: str) -> Untraceable:
        """An error to raise. It is also kept, since the function may catch it and carry on."""
        error = Untraceable.at(reason, traceback.extract_stack()[self._depth :])
        self.refusal = self.refusal or error
        return error

    def is_data(self, tensor: Tensor, closure_is_fixed: bool = False) -> bool:
        """Whether it depends on an argument, on something closed over or on a random draw."""
        if id(tensor) not in self._tensors:
            return not closure_is_fixed
        nodes, values = needed_for(self.nodes, [self.read(tensor)], checks=False)
        sources = values.difference(*(node.outputs for node in nodes))
        may_draw = any(n.ordinal is not None or n.foreign_ordinal is not None for n in nodes)
        sources -= self.constants.keys() if closure_is_fixed else set()
        return may_draw or not sources <= self.literals.keys()

    def forbid_writes(self, tensors: Sequence[Tensor], why: str) -> None:
        for tensor in map(torch_api.unwrapped, tensors):
            if id(tensor) in self._tensors:
                self._alias(tensor).root.read_only = why

    def restore_gradients(self) -> None:
        """`backward()` sets `.grad` with no operator, so it is found and undone afterwards."""
        for tensor, gradient in self._gradients:
            if tensor.grad is not gradient:
                tensor.grad = gradient
                self.refuse("sets .grad of a tensor that it closes over")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is compat.DEVICE_QUERY:
            return _CPU
        if any(map(compat.handles_own_operators, types)):
            return NotImplemented
        if op is aten._linalg_check_errors.default:
            self._checks.reach(torch.linalg.LinAlgError)
        try:
            return self._dispatch(op, args, kwargs or {})
        except Untraceable as error:
            raise self.refuse(error.reason) from None
        except Exception as error:  # Perhaps a limit of fake tensors, so it must not be handled.
            self.refuse(f"cannot run {op} without data ({type(error).__name__}: {error})")
            raise

    def _dispatch(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default and not isinstance(args[0], compat.FakeTensor):
            return self._literal(args[0])
        kernel = compat.implicit_kernel(op)
        if kernel is not None:
            with self:
                return kernel(*args, **kwargs)
        originals = compat.named_arguments(op, args, kwargs)
        args, kwargs = replace((args, kwargs), Tensor, self._fake)
        if kwargs.get("device") is not None:
            kwargs["device"] = _CPU
        if compat.changes_only_metadata(op):
            self._change_metadata(op, args, kwargs)
            return originals["self"]
        if compat.written_parameters(op):
            return self._write(op, args, kwargs)
        return self._functional(op, args, kwargs)

    # Tensors

    def _bind(self, tensor: Tensor, alias: Alias) -> Tensor:
        self._tensors[id(tensor)] = tensor, alias
        return tensor

    def _alias(self, fake: Tensor) -> Alias:
        return self._tensors[id(fake)][1]

    def _fake(self, tensor: Tensor) -> Tensor:
        """`tensor` itself, or the fake that stands in for it if the function closes over it."""
        if id(tensor) in self._tensors:
            return tensor
        if isinstance(tensor, compat.FakeTensor) or tensor.is_meta:
            raise Untraceable("closes over a tensor that has no data")
        if id(tensor) not in self._stand_ins:
            value = _value_like(tensor)
            fake = torch.empty_strided(value.shape, tensor.stride(), dtype=value.dtype, device=_CPU)
            root = Root.like(tensor, value, closed_over=True)
            self._stand_ins[id(tensor)] = self._bind(fake, root)
            self.constants[value] = tensor
            if tensor.is_leaf and tensor.requires_grad:
                self._gradients.append((tensor, tensor.grad))
        return self._stand_ins[id(tensor)]

    def _literal(self, tensor: Tensor) -> Tensor:
        value = _value_like(tensor)
        with compat.real_tensors():
            self.literals[value] = tensor.detach().clone(memory_format=torch.contiguous_format)
        fake = torch.empty_strided(value.shape, tensor.stride(), dtype=value.dtype, device=_CPU)
        self._bind(fake, Root.like(fake, value))
        if not tensor.untyped_storage().resizable():
            self.forbid_writes([fake], "that shares memory with a NumPy array")
        return fake

    def _number_as_tensor(self, number: complex) -> Tensor:
        """A backward formula takes views of a Python number, which reaches us unwrapped."""
        with compat.real_tensors():
            tensor = torch.from_numpy(np.array(number)).clone()
        return self._literal(tensor)

    # Operators

    def _record(self, op: Any, args: tuple, kwargs: dict[str, Any], results: Sequence) -> Node:
        outputs = [_value_like(t) if isinstance(t, Tensor) else None for t in results]
        args, kwargs = replace((args, kwargs), Tensor, self.read)
        node, named = Node(op, args, kwargs, outputs), compat.named_arguments(op, args, kwargs)
        if compat.draws_random_numbers(op, named):
            if named.get("generator") is not None:
                raise Untraceable("draws from a torch.Generator of its own")
            if compat.in_backward_pass():
                raise Untraceable("draws random numbers in a backward pass, as a checkpoint does")
            node.ordinal = next(self._ordinals)
        if op.namespace not in ("aten", "prims", "torch2jax"):
            node.foreign_ordinal = next(self._foreign_ordinals)
        self.nodes.append(node)
        return node

    def _functional(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name = compat.operator_name(op)
        if name in REWRITES:
            with self:
                rewritten = REWRITES[name](op, *compat.named_arguments(op, args, kwargs).values())
            if rewritten is not None:
                return rewritten
        if op.is_view and not isinstance(args[0], Tensor):
            args = self._number_as_tensor(args[0]), *args[1:]
        if torch.Tag.data_dependent_output in op.tags:
            return self._with_data(op, args, kwargs)
        try:
            results = op(*args, **kwargs)
        except compat.NEEDS_DATA:
            return self._with_data(op, args, kwargs)
        if results is not None and not find(results, Tensor):
            return results  # A question about shapes.
        if name == "as_strided":
            return self._bind(results, self._strided(args[0], results))
        # A fake kernel may hand back its argument, where the real one makes a tensor.
        results = replace(results, Tensor, lambda t: aten.alias(t) if id(t) in self._tensors else t)
        if name in _FILLS:
            fill = compat.named_arguments(op, args, kwargs).get(_FILLS[name], _FILLS[name])
            op, args, kwargs = aten.full.default, (results.shape, fill), {"dtype": results.dtype}
        tensors = flatten(results)
        node = self._record(op, args, kwargs, tensors)
        for position, (tensor, value) in enumerate(zip(tensors, node.outputs, strict=True)):
            if value is not None and op.is_view:
                self._bind(tensor, View(value, self._alias(args[0]), node, position))
            elif value is not None:
                self._bind(tensor, Root.like(tensor, value))
        return results

    def _strided(self, source: Tensor, result: Tensor) -> Alias:
        """The view `result`, which has strides into the memory of `source`."""
        root = self._alias(source).root
        offset = result.storage_offset() - (0 if root.closed_over else root.offset)
        last = offset + sum((n - 1) * s for n, s in zip(result.shape, result.stride(), strict=True))
        memory = self._aliases.memory(root)
        outside = result.numel() and (offset < 0 or last >= memory.value.shape[0])
        shifted = root.closed_over and root.offset  # Its stand-in starts at offset 0.
        reinterpreted = result.dtype != root.value.dtype or source.is_conj() or source.is_neg()
        if outside or shifted or reinterpreted:
            raise Untraceable("uses as_strided on memory that is not simply a tensor's own")
        layout = list(result.shape), list(result.stride()), offset
        return self._aliases.view(memory, "as_strided", Value.like(result), *layout)

    def _change_metadata(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        tensor, name = args[0], compat.operator_name(op)
        if any(tensor is fake for fake in self._stand_ins.values()):
            raise Untraceable("changes the shape of a tensor that it closes over")
        if name in ("resize_", "resize_as_") and tensor.numel() == 0:
            op(*args, **kwargs)
            zeros = self._functional(aten.zeros_like.default, (tensor,), {})
            self._bind(tensor, self._alias(zeros))
        elif name in ("resize_", "resize_as_"):
            op(*args, **kwargs)
            self._bind(tensor, self._strided(tensor, tensor))
        elif compat.functional_variant(op) is not None and not name.startswith("set_"):
            view = self._functional(compat.functional_variant(op), args, kwargs)
            op(*args, **kwargs)
            self._bind(tensor, self._alias(view))
        else:
            raise Untraceable(f"changes a tensor's memory with {op}")

    def _write(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        named = compat.named_arguments(op, args, kwargs)
        written = find([named[name] for name in compat.written_parameters(op)], Tensor)
        variant = compat.functional_variant(op)
        if op is aten.copy_.default:
            results, values = args[0], [self.read(args[1])]
        elif variant is not None:
            inputs = {k: v for k, v in kwargs.items() if k in compat.parameters(variant)}
            # `bernoulli_` has a default that its functional variant lacks.
            for name, default in list(compat.parameters(variant).items())[len(args) :]:
                if default is None and named[name] is not None:
                    inputs[name] = named[name]
            if "dtype" in compat.parameters(variant) and named.get("dtype") is None:
                inputs["dtype"] = written[0].dtype  # As in `torch.sum(x, 0, out=wider)`.
            new = flatten(self._functional(variant, args, inputs))
            for tensor, source in zip(written, new, strict=True):
                if tensor.shape != source.shape:
                    self._change_metadata(aten.resize_.default, (tensor, source.shape), {})
            returned = tuple(named[name] for name in compat.returned_parameters(op) if name)
            results = returned[0] if len(returned) == 1 else returned or None
            values = [self.read(tensor) for tensor in new]
        else:
            results = op(*args, **kwargs)
            node = self._record(op, args, kwargs, flatten(results) + written)
            for tensor, value in zip(flatten(results), node.outputs, strict=False):
                if value is not None and id(tensor) not in self._tensors:
                    self._bind(tensor, Root.like(tensor, value))
            values = find(node.outputs[len(flatten(results)) :], Value)
        for tensor, value in zip(written, values, strict=True):
            self._aliases.write(self._alias(tensor), value)
        return results

    def _with_data(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Runs an operator that needs values, if they follow from the closure and Python data."""
        if op is aten.masked_select.default:
            with self:
                x, mask = torch.broadcast_tensors(*args)
                return aten.index(x.reshape(-1), [mask.reshape(-1)])
        if op is aten.index.Tensor:
            indices: list[Tensor | None] = []
            for index in args[1]:
                if index is not None and index.dtype in (torch.bool, torch.uint8):
                    mask = self._known(op, index)
                    with compat.real_tensors():
                        positions = mask.nonzero(as_tuple=True)
                    indices += map(self._literal, positions)
                else:
                    indices.append(index)
            return self._functional(op, (args[0], indices), {})
        args, kwargs = replace((args, kwargs), Tensor, lambda tensor: self._known(op, tensor))
        with compat.real_tensors():
            results = op(*args, **kwargs)
        return replace(results, Tensor, self._literal)

    def _known(self, reader: Any, tensor: Tensor) -> Tensor:
        if self.is_data(tensor, closure_is_fixed=True):
            if reader is compat.operator("_local_scalar_dense"):
                raise Untraceable("reads a tensor's value into Python, as `if x > 0` or .item() do")
            raise Untraceable(
                f"uses {reader}, which turns a tensor's values into a shape or a flag"
            )
        wanted, tensors = self.read(tensor), dict(self.literals)
        nodes, values = needed_for(self.nodes, [wanted], checks=False)
        self.inspected |= values & self.constants.keys()
        with compat.real_tensors():
            for value in values & self.constants.keys():
                tensors[value] = self.constants[value].detach().cpu().contiguous()
            for node in nodes:
                for value, result in node.run_in_torch(tensors).items():
                    tensors[value] = result.clone(memory_format=torch.contiguous_format)
        return tensors[wanted]


def _value_like(tensor: Tensor) -> Value:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Untraceable("uses a sparse or nested tensor")
    try:
        dtype_t2j(tensor.dtype)
    except TypeError:
        raise Untraceable(f"uses {tensor.dtype}, which JAX lacks") from None
    return Value.like(tensor)
