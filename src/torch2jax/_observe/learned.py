"""What has been learnt about a signature by running it. The signature itself never changes."""

from typing import Any

from .._base import trees
from .._base.side_table import SideTable
from .._compat import torch_api
from .._program.observations import Observations
from .._program.operand import Role
from .._program.policy import policy
from .._program.signature import Inputs, Signature
from ..errors import ContractError
from .bindings import Bindings
from .closure import ClosureScan


class Learned:
    """The tracing thread and XLA's threads both update this, by replacing whole attributes."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self.observations: Observations | None = None
        self.bindings: Bindings | None = None
        self.must_loop: set[Any] = set()  # The mapped programs for which `torch.vmap` has failed.
        self.failed_calls = 0  # Those that `on_error="nan"` absorbed.
        self._decide()

    def record(self, seen: Observations) -> None:
        """Takes in what a watched run showed."""
        _check_module(self._signature.inputs, seen)
        self.observations = seen
        self._decide()

    def _decide(self) -> None:
        inputs = self._signature.inputs
        decided = policy(self.observations, inputs.function.options)
        copied = decided.copied_inputs
        if copied is None:
            copied = frozenset(range(len(inputs.arguments)))
        if decided.copy_state:
            unchanged = {argument for _, argument in self._signature.forwarded}
            copied |= set(inputs.indices(Role.STATE)) - unchanged
        # A cast makes a copy anyway. This is set first, since a reader goes by the policy.
        self.copied_inputs = tuple(sorted(copied - set(inputs.casts)))
        self.policy = decided


learned: SideTable[Learned] = SideTable("learned", Learned)


def scan_closure(inputs: Inputs) -> ClosureScan:
    """What the function can reach, through its closure or its static arguments."""
    return ClosureScan(inputs.function.fn, trees.statics(inputs.structure))


def _check_module(inputs: Inputs, seen: Observations) -> None:
    """`wrap_module` promises a pure function of its weights and its key."""
    function = inputs.function
    if function.module is None:
        return
    if seen.draws and not inputs.is_seeded:
        raise function.missing_key(needed_by="JAX")
    closed_over = set(map(torch_api.storage_id, seen.closed_over))
    for key, tensor in function.module.originals.items():
        if torch_api.storage_id(tensor) in closed_over:
            raise ContractError(
                f"{function.name} reaches the original module's {key!r} through a global, a helper "
                "object or a stored view, so it would ignore the value that it is given. Reach "
                "it through the module in each call: `self`, or a hook's first argument."
            )
