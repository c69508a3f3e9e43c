"""The options of `torch2jax` and `wrap_module`, checked once."""

import dataclasses
from typing import Any

LOOP_METHODS = ("sequential", "sequential_unrolled")
LEADING_AXIS_METHODS = ("expand_dims", "broadcast_all", "legacy_vectorized")


@dataclasses.dataclass(frozen=True)
class Options:
    output_shapes: Any = None
    batch_axes: Any = None
    in_specs: Any = None
    out_specs: Any = None
    vmap_method: str | None = None
    lock: Any = None
    has_side_effect: bool = False
    on_error: str = "raise"

    @classmethod
    def parse(cls, given: dict[str, Any]) -> "Options":
        known = [field.name for field in dataclasses.fields(cls)]
        for name in given.keys() - known:
            if name in ("train", "rng"):
                raise TypeError(f"There is no option {name!r}. Pass {name}= to each call instead.")
            raise TypeError(
                f"There is no option {name!r}. The options are example_kw, {', '.join(known)}, "
                "and for wrap_module also method and shard_state."
            )
        return cls(**given)

    def __post_init__(self) -> None:
        check_choice("vmap_method", self.vmap_method, (None, *LOOP_METHODS, *LEADING_AXIS_METHODS))
        check_choice("on_error", self.on_error, ("raise", "nan"))
        check_choice("has_side_effect", self.has_side_effect, (False, True))
        if not (self.lock is None or type(self.lock) is bool or hasattr(self.lock, "__enter__")):
            raise TypeError(f"lock must be None, True, False or a lock object, not {self.lock!r}.")
        if self.in_specs is not None and self.out_specs is None:
            raise ValueError("in_specs needs out_specs, to say how the results are partitioned.")
        if self.batch_axes is not None and self.out_specs is not None:
            raise ValueError("Pass batch_axes or out_specs, not both: each sets the partitioning.")

    def behaviour(self) -> tuple[Any, ...]:
        """The options that change what a call does, beyond the types that it takes and returns."""
        return self.vmap_method, self.on_error, self.has_side_effect


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
