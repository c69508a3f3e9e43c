"""The callable that users get back: it keeps a specialisation for each kind of arguments."""

import functools
import inspect
import operator
import re
import sys
import threading
import types
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from torch import Tensor

from .._base import trees
from .._base.convert import to_array, to_tensor
from .._base.dtypes import narrowed, shared_dtype
from .._compat import jax_api
from .._execute import failures
from .._primitive import startup, unclaimed
from .._program.function import Function
from .._trial.examples import Example
from .._trial.operands import parameters_of
from ..errors import ContractError
from . import symbolic_rows, varying_shapes
from .specialisation import Specialisation
from .updated_arguments import note_use, with_stand_ins

_MAX_SPECIALISATIONS = 256
_is_weakly_typed = operator.attrgetter("weak_type")


def name_of(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__name__", None)
    return re.sub(r"[^\w.]", "", name if isinstance(name, str) else type(fn).__name__) or "function"


def is_key(value: Any) -> bool:
    if not isinstance(value, jax.Array | np.ndarray):
        return False
    raw = value.dtype == np.uint32 and value.shape[-1:] in ((2,), (4,))
    return raw or jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def signature_with_rng(fn: Any) -> inspect.Signature:
    """That of the torch function, without its annotations, which are of tensors."""
    parameters = [p.replace(annotation=p.empty) for p in parameters_of(fn).values()]
    if all(p.name != "rng" for p in parameters):
        parameters.append(inspect.Parameter("rng", inspect.Parameter.KEYWORD_ONLY, default=None))
    return inspect.Signature(sorted(parameters, key=lambda p: p.kind))


class Wrapped:
    """A torch function as a JAX function."""

    def __init__(self, function: Function, examples: dict[Any, Example]) -> None:
        self._function, self._examples = function, examples
        self._specialisations: dict[Any, Specialisation] = {}
        self._mutex = threading.Lock()
        self.__name__ = self.__qualname__ = function.name
        if isinstance(function.fn, types.FunctionType):
            functools.update_wrapper(self, function.fn, updated=())
            del self.__wrapped__  # type: ignore[attr-defined]  # Its signature lacks `rng`.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if startup.forked:
            raise RuntimeError(
                "This process was forked from one that had started JAX, whose threads do not "
                "survive a fork. Start workers with multiprocessing's 'spawn' method."
            )
        unclaimed.free_if_grown()
        key = self._take_key(kwargs) if "rng" in kwargs else None
        if self._examples:
            args = tuple(self._like_example(i, value) for i, value in enumerate(args))
        arrays, structure = trees.flatten_arguments(args, kwargs)
        try:
            avals = tuple(map(jax.typeof, arrays))
        except TypeError:
            arrays = self._converted(arrays, structure)
            avals = tuple(map(jax.typeof, arrays))
        if any(map(_is_weakly_typed, avals)):  # torch has no such types, so they need no trial.
            avals = tuple(a.update(weak_type=False) if _is_weakly_typed(a) else a for a in avals)
        if np.ndarray in map(type, arrays):
            self._check_integers(arrays, avals, structure)
        identity = (
            structure,
            avals,
            None if key is None else jax.typeof(key),
            jax_api.x64_enabled(),
        )
        specialisation = self._specialisations.get(identity)
        if specialisation is None and symbolic_rows.applies(self._function, structure, avals):
            specialise = functools.partial(self._specialise, (identity, "one row"), structure)
            return symbolic_rows.call_by_rows(self._function, structure, arrays, key, specialise)
        if specialisation is None or specialisation.is_stale():
            specialisation = self._specialise(identity, structure, arrays, key)
        if specialisation.updated_statics and not jax_api.is_eager():
            replaced = with_stand_ins(args, kwargs, specialisation.updated_statics)
            if replaced is not None:
                self._specialisations.pop(identity, None)  # It would keep the objects alive.
                return self(*replaced[0], **replaced[1], **({} if key is None else {"rng": key}))
        if specialisation.updated_containers:
            note_use(self._function, specialisation.updated_containers, arrays)
        operands = arrays if key is None else (*arrays, key)
        try:
            outputs = _run(specialisation, operands)
        except ContractError as error:  # See `varying_shapes.py`.
            results = varying_shapes.take_results(error, specialisation.signature, operands)
            if results is None:
                raise
            if jax_api.outermost_trace() is None:
                outputs = varying_shapes.as_arrays(results, specialisation.signature, operands)
            else:
                shapes = tuple(tuple(tensor.shape) for tensor in results)
                specialisation = self._specialisations.get((identity, shapes))
                if specialisation is None or specialisation.is_stale():
                    specialisation = self._specialise(
                        (identity, shapes), structure, arrays, key, shapes
                    )
                outputs = _run(specialisation, operands)
        return specialisation.staged.result(outputs, arrays)

    def _like_example(self, position: int, value: Any) -> Any:
        """A number is an array where the example has one."""
        is_number = isinstance(value, int | float | complex | np.number)
        return np.asarray(value) if is_number and (0, position) in self._examples else value

    def _take_key(self, kwargs: dict[str, Any]) -> Any:
        rng = kwargs["rng"]
        if is_key(rng):
            if rng.ndim != (rng.dtype == np.uint32):
                raise ValueError(
                    f"rng must be one key, but it has shape {rng.shape}. Use jax.vmap over keys."
                )
        elif "rng" in parameters_of(getattr(self._function.fn, "method", self._function.fn)):
            return None  # It is an argument of the torch function itself.
        elif rng is not None:
            raise TypeError(f"rng must be a JAX key, such as jax.random.key(0), not {rng!r:.80}.")
        return kwargs.pop("rng")

    def _converted(self, leaves: list[Any], structure: trees.Branch) -> list[Any]:
        labels = (self._function.argument_label(path) for path in trees.paths(structure))
        arrays = []
        for leaf, label in zip(leaves, labels, strict=True):
            shared_dtype(leaf.dtype, f"{self._function.name}: {label}")
            arrays.append(to_array(leaf, label) if isinstance(leaf, Tensor) else leaf)
        return arrays

    def _check_integers(self, arrays: list[Any], avals: tuple, structure: trees.Branch) -> None:
        """With x64 off, JAX would let NumPy's 64-bit integers wrap around."""
        for array, aval, path in zip(arrays, avals, trees.paths(structure), strict=True):
            if type(array) is np.ndarray and array.dtype.kind in "iu" and array.dtype != aval.dtype:
                label = f"{self._function.name}: {self._function.argument_label(path)}"
                narrowed(to_tensor(array), shared_dtype(aval.dtype, label), label)

    def _specialise(
        self, identity: Any, structure: trees.Branch, arrays: Any, key: Any, shapes: Any = None
    ) -> Specialisation:
        earlier = self._specialisations.get(identity)
        specialisation = Specialisation(
            self._function, self._examples, structure, arrays, key, earlier, shapes
        )
        with self._mutex:
            if len(self._specialisations) >= _MAX_SPECIALISATIONS:
                del self._specialisations[next(iter(self._specialisations))]
            self._specialisations[identity] = specialisation
        return specialisation

    @property
    def __signature__(self) -> inspect.Signature:
        """JAX reads it for `static_argnames` and `custom_vjp`."""
        return signature_with_rng(self._function.fn)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """As a decorator on a method, it takes `self` like any other argument."""
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        found: Any = sys.modules.get(self.__module__)
        for part in self.__qualname__.split("."):
            found = getattr(found, part, None)
        if found is self:  # As a decorator, it has taken the function's place in its module.
            return self.__qualname__
        function = self._function
        return _rebuild, (
            function.fn,
            function.name,
            function.options,
            function.module,
            self._examples,
        )

    def __repr__(self) -> str:
        return f"<torch2jax function {self._function.name}>"


def _run(specialisation: Specialisation, operands: Sequence[Any]) -> list[Any]:
    """An eager call raises the function's own exception, and not XLA's report of it."""
    try:
        return specialisation.staged.run(*operands)
    except (ValueError, RuntimeError) as error:
        own = failures.original(error)
        if own is None:
            raise
        raise own from own.__cause__


def _rebuild(fn: Any, name: str, options: Any, module: Any, examples: Any) -> Wrapped:
    return Wrapped(Function(fn, name, options, module), examples)
