"""A torch callable with its options, and the convention by which a module is called."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from .._base import trees
from .._base.options import Options
from .._base.trees import Branch, Path, Structure
from ..errors import ContractError, MissingKey
from .operand import Role

# A module is wrapped as `fn(params, state, train, *args, **kwargs) -> (result, state)`. Only this
# file knows those positions. The rest of the package asks for an operand's role.
_WEIGHT_ROLES = (Role.PARAMETER, Role.STATE)
_MODULE_PREFIX = 3
_SMALL_MODULE = 1 << 20  # Elements.


@dataclasses.dataclass(frozen=True)
class ModuleInfo:
    """Marks a function that `wrap_module` made."""

    frozen: frozenset[str]  # Entries of the state that are taken not to change unless seen to.
    shard_state: str | None
    # The original module's weights, held weakly. A call that reaches one would ignore `params`.
    originals: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        # A trial run that needs data uses the original weights. A small module is often dropped as
        # soon as it is wrapped, so its weights are kept. For a large one, values are made up.
        weights = list(self.originals.values())
        if sum(t.numel() for t in weights) <= _SMALL_MODULE:
            object.__setattr__(self, "_kept", weights)

    def __reduce__(self) -> Any:
        return ModuleInfo, (self.frozen, self.shard_state)


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """What the user wrapped. Its arguments are always taken as one tree, `(args, kwargs)`."""

    fn: Callable[..., Any]
    name: str
    options: Options
    module: ModuleInfo | None = None

    def role_of(self, path: Path) -> tuple[Role, str | None]:
        """The role of the array at `path` in `(args, kwargs)`, and torch's name for a weight."""
        group, position, *rest = path
        if self.module and group == 0 and position < len(_WEIGHT_ROLES):
            return _WEIGHT_ROLES[position], rest[0]
        return Role.ARGUMENT, None

    def is_own_argument(self, path: Path) -> bool:
        """Whether `path` leads into one of the user's arguments, and not a module's weights."""
        return path[0] == 1 or path[1] >= self._prefix

    def weight_path(self, role: Role, key: str) -> Path:
        """The inverse of `role_of`."""
        return 0, _WEIGHT_ROLES.index(role), key

    def argument_label(self, path: Path) -> str:
        """How the user would write the argument at `path` in `(args, kwargs)`."""
        group, position, *rest = path
        if group == 1:
            return trees.describe_path(position, tuple(rest))
        if self.is_own_argument(path):
            return trees.describe_path("args", (position - self._prefix, *rest))
        return trees.describe_path(("params", "state", "train")[position], tuple(rest))

    def state_key(self, path: Path) -> str | None:
        """torch's name for the result at `path`, if that is an entry of a module's new state."""
        return path[1] if self.module and path[:1] == (1,) else None

    def result_label(self, path: Path) -> str:
        """How the user would write the result at `path`."""
        if self.module is None or not path:
            return trees.describe_path("result", path)
        return trees.describe_path(("result", "state")[path[0]], path[1:])

    def own_arguments(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The user's positional arguments, without a module's weights and mode."""
        return args[self._prefix :]

    def mode(self, arguments: Branch) -> bool | None:
        """The `train=` of a module's call. None if it leaves the modes as they are."""
        positional = arguments.children[0]
        assert isinstance(positional, Branch)
        train = positional.children[len(_WEIGHT_ROLES)] if self.module else None
        return train.value if isinstance(train, trees.Static) else None

    def with_blank_prefix(self, own: tuple[Any, ...]) -> tuple[Any, ...]:
        """The inverse of `own_arguments`, with None for each of the rest."""
        return (None,) * self._prefix + own

    def own_result(self, result: Structure) -> Structure:
        """The structure of the user's result, without a module's new state."""
        if self.module is None:
            return result
        assert isinstance(result, Branch)
        return result.children[0]

    def with_state(self, own: Structure, arguments: Branch) -> Structure:
        """The inverse of `own_result`. The new state has the structure of the old."""
        if self.module is None:
            return own
        positional = arguments.children[0]
        assert isinstance(positional, Branch)
        return trees.tuple_of(own, positional.children[_WEIGHT_ROLES.index(Role.STATE)])

    def missing_key(self, needed_by: str) -> MissingKey:
        return MissingKey(
            f"{self.name} draws random numbers, so {needed_by} needs a key to repeat them. "
            "Pass rng=jax.random.key(...) to the call."
        )

    def unsynchronised(self, layer: str) -> ContractError:
        return ContractError(
            f"{self.name} uses a {layer} on shards of the batch, but torch's calls on different "
            "devices cannot exchange statistics. For statistics over the whole batch, pass "
            "fuse=True and call it under plain jit, without batch_axes, out_specs or shard_map. "
            "For each shard's own statistics, use nn.BatchNorm and shard_state='mean'."
        )

    @property
    def _prefix(self) -> int:
        return _MODULE_PREFIX if self.module else 0
