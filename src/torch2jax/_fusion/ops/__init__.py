"""JAX rules for ATen operators, one module for each family.

torch's autograd is traced along with the function, so a rule only has to get values right. Nothing
differentiates through one. An operator with no rule here gets torch's decomposition, if it has one.
"""

from . import (  # noqa: F401  Importing a family registers its rules.
    activations,
    attention,
    convolution,
    creation,
    elementwise,
    fft,
    indexing,
    linalg,
    losses,
    matmul,
    norms,
    pooling,
    random,
    recurrent,
    reductions,
    resampling,
    shapes,
    sorting,
    special,
)
from .arrays import cast
from .table import RULES, Hardware, Op, Origin, find_rule

__all__ = ["RULES", "Hardware", "Op", "Origin", "cast", "find_rule"]
