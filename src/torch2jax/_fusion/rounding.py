"""Keeps XLA from changing a chain of arithmetic, which torch rounds after each operator."""

import collections

from .graph import Graph, Node, Value
from .ops.arrays import rounded, settled

_SUMS = {"add", "sub", "rsub"}
_ARITHMETIC = {*_SUMS, "mul", "div", "addcmul", "addcdiv", "pow", "exp"}


class Rounding:
    def __init__(self, graph: Graph, on_cpu: bool) -> None:
        """To fuse a product with a sum is harmless, unless the sum should cancel it exactly.

        That takes a second reader of the product, or a difference of two products. Preventing it
        everywhere would cost a small function a quarter of its speed on a CPU. Other compilers
        remove what `rounded` adds, so there every result is `settled`.
        """
        self._on_cpu = on_cpu
        products = {node.outputs[0] for node in graph.nodes if _family(node) in ("mul", "pow")}
        readers = collections.Counter(value for node in graph.nodes for value in node.operands)
        self._may_cancel: set[Value] = set()
        for node in graph.nodes:
            if _family(node) in _SUMS:
                terms = [value for value in node.operands if value in products]
                is_difference = len(terms) == 2 and _family(node) != "add"
                self._may_cancel.update(v for v in terms if is_difference or readers[v] > 1)

    def applied(self, node: Node, results: list) -> list:
        if _family(node) not in _ARITHMETIC:
            return results
        (result,) = results
        may_fuse = self._on_cpu and node.outputs[0] not in self._may_cancel
        return [rounded(result) if may_fuse else settled(result)]


def _family(node: Node) -> str:
    return node.name.partition(".")[0]
