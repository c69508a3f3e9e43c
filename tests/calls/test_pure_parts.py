"""The parts that run neither framework: trees, the policy, and the algebra of programs."""

import collections
import dataclasses

import numpy as np
import pytest
import torch

from torch2jax._base import trees
from torch2jax._base.options import Options
from torch2jax._compat import self_test, stack_frames
from torch2jax._program.function import Function, ModuleInfo
from torch2jax._program.observations import Observations
from torch2jax._program.operand import ROWS, ArrayType, Operand, Role
from torch2jax._program.policy import Policy, policy
from torch2jax._program.program import Call, Derivative, Level
from torch2jax._program.signature import Inputs, Signature
from torch2jax._program.task import Task
from torch2jax.errors import ContractError, UntestedVersionWarning

pytestmark = pytest.mark.host
A = np.zeros(1)
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Pair:
    left: object
    right: object


def test_a_tree_is_rebuilt_with_its_types_order_and_static_leaves():
    leaves, structure = trees.flatten({"z": [A, 3], "a": Point(A, Pair("text", A))})
    assert len(leaves) == trees.count(structure) == 3
    rebuilt = trees.builder(structure)([1, 2, 3])
    assert rebuilt == {"z": [1, 3], "a": Point(2, Pair("text", 3))} and list(rebuilt) == ["z", "a"]
    labels = [trees.describe_path("t", path) for path in trees.paths(structure)]
    assert labels == ["t['z'][0]", "t['a'].x", "t['a'].y.right"]


@pytest.mark.parametrize(("a", "b"), [(1, 1.0), (1, True), (0.0, -0.0), ([A], (A,))])
def test_values_that_compare_equal_have_different_structures(a, b):
    assert trees.flatten(a)[1] != trees.flatten(b)[1]
    assert hash(trees.flatten(a)[1]) == hash(trees.flatten(a)[1])


def test_a_prefix_is_spread_over_the_arrays_below_it():
    structure = trees.flatten(({"a": A, "b": [A, A]}, A))[1]
    is_leaf = lambda value: value is None or isinstance(value, int)
    spread = trees.broadcast_prefix(({"b": 1, "a": None}, 0), structure, is_leaf, "axes")
    assert spread == [None, 1, 1, 0]
    with pytest.raises(ValueError, match=r"axes\[0\] is \[1\]"):
        trees.broadcast_prefix(([1], 0), structure, is_leaf, "axes")


def test_a_mismatch_says_where_and_a_cycle_is_refused():
    with pytest.raises(trees.Mismatch) as caught:
        trees.collect(trees.flatten({"a": [A, 2]})[1], {"a": [torch.ones(1), 3]}, [])
    assert (caught.value.path, caught.value.expected, caught.value.found) == (("a", 1), "2", "3")
    cycle = []
    cycle.append(cycle)
    with pytest.raises(ContractError, match="contains itself"):
        trees.flatten(cycle)


def decide(**seen):
    return policy(Observations(**{"covers_every_path": True} | seen), Options())


def test_an_unobserved_function_takes_every_precaution_and_a_pure_one_none():
    precautions = "observe", "take_turns", "may_draw", "copy_state", "parameters_require_grad"
    unseen, pure = policy(None, Options()), decide()
    assert vars(unseen) == vars(Policy())
    assert all(getattr(unseen, name) and not getattr(pure, name) for name in precautions)
    assert (unseen.copied_inputs, pure.copied_inputs) == (None, frozenset())
    assert pure.graph_serves_any_order and not unseen.graph_serves_any_order
    assert pure.loop_always is None


def test_a_path_that_was_not_seen_is_not_assumed_harmless():
    partial = decide(covers_every_path=False)
    assert partial.may_draw and partial.copy_state and not partial.graph_serves_any_order
    assert not partial.needs_key


@pytest.mark.parametrize(
    ("seen", "field"),
    [
        ({"draws": True}, "loop_always"),
        ({"draws": True}, "needs_key"),
        ({"stores_tensors": True, "effect": "log[0]"}, "loop_always"),
        ({"written_closed_over": (torch.ones(1),)}, "take_turns"),
        ({"compiled": True, "draws": True}, "take_turns"),
        ({"kept_inputs": frozenset([1])}, "copied_inputs"),
        ({"reads_requires_grad": True}, "loop_for_derivatives"),
        ({"closed_over": (torch.ones(1, requires_grad=True),)}, "no_grad"),
    ],
)
def test_each_observation_brings_its_precaution(seen, field):
    assert getattr(decide(**seen), field) and not getattr(decide(), field)


def test_a_modules_arrays_have_roles():
    function = Function(print, "net", Options(), ModuleInfo(frozenset(), None))
    structure = trees.flatten_arguments(({"w": A}, {"n": A}, True, [A]), {"mask": A})[1]
    paths = list(trees.paths(structure))
    roles = [(Role.PARAMETER, "w"), (Role.STATE, "n"), (Role.ARGUMENT, None), (Role.ARGUMENT, None)]
    assert list(map(function.role_of, paths)) == roles
    labels = ["params['w']", "state['n']", "args[0][0]", "mask"]
    assert list(map(function.argument_label, paths)) == labels
    assert function.weight_path(Role.STATE, "n") == paths[1]


def linear_layer():
    """`(w[3, 2], x[5, 3]) -> y[5, 2]`, where x and y have independent rows."""
    w, x, y = (
        ArrayType.of(shape, torch.float32, rows)
        for shape, rows in [((3, 2), None), ((5, 3), 0), ((5, 2), 0)]
    )
    operands = tuple(Operand(t, Role.ARGUMENT, "", t.dtype) for t in (w, x))
    structure = trees.flatten_arguments((A, A), {})[1]
    inputs = Inputs(Function(print, "layer", Options()), structure, operands, x64=False)
    fields = {"state_count": 0, "declared": False, "has_unconfirmed_empty_result": False}
    return Call(Signature(inputs, None, (y,), (), digest="d", **fields))


def shapes(types):
    return [t.shape for t in types]


def test_levels_lead_outermost_first_and_keep_their_labels():
    inner = linear_layer().batched(Level(7, (False, True)))
    outer = inner.batched(Level(9, (True, False)))
    assert shapes(outer.inputs) == [(9, 3, 2), (7, 5, 3)]
    assert inner.outputs[0].factors == ("map0", ROWS, None)
    assert outer.outputs[0].factors == ("map1", "map0", ROWS, None)
    assert outer.ticket.shape == (9, 7, 5, 4)
    assert outer.outputs[0].local_shape({"map1": 3, ROWS: 1}) == (3, 7, 1, 2)


def test_the_two_directions_of_a_derivative_swap_their_types():
    forward = Derivative(linear_layer(), sources=(0,), targets=(0,), reverse=False)
    reverse = dataclasses.replace(forward, reverse=True)
    assert forward.inputs[2:] == reverse.outputs and reverse.inputs[2:] == forward.outputs
    assert (forward.passes, reverse.passes) == (2, 1)
    second = Derivative(reverse, sources=(0,), targets=(0,), reverse=False)
    assert (second.order, second.describe()) == (2, "jvp vjp layer")
    assert shapes(second.inputs) == [(3, 2), (5, 3), (5, 2), (3, 2)]


def test_a_stack_of_vectors_shares_a_graph_and_a_batch_of_primals_does_not():
    gradient = Derivative(linear_layer(), sources=(0,), targets=(0,), reverse=True)
    jacobian = gradient.batched(Level(7, (False, False, True)))
    assert jacobian.primal == linear_layer() and jacobian.primal_ticket.shape == (5, 4)
    per_example = gradient.batched(Level(7, (False, True, True)))
    # Each row needs its own copy of w, or it would get the sum of all the rows' gradients.
    assert per_example.primal == linear_layer().batched(Level(7, (True, True)))
    assert per_example.primal_ticket.shape == (7, 5, 4)
    assert shapes(jacobian.outputs) == shapes(per_example.outputs) == [(7, 3, 2)]


def test_tasks_are_named_by_value_and_signatures_are_frozen():
    task, recording = Task.of(linear_layer()), Task(linear_layer(), (0,), record=(1,))
    assert task == Task.of(linear_layer()) and task.name() == Task.of(linear_layer()).name()
    assert task.name() != recording.name() and shapes(recording.outputs) == [(5, 2), (5, 4)]
    with pytest.raises(dataclasses.FrozenInstanceError):
        task.signature.results = ()


def test_the_self_test_passes_on_this_installation():
    assert self_test.failed_checks() == set()
    assert self_test.untested({"JAX": "0.12.9", "torch": "2.6.0+cpu"}) == []
    assert self_test.untested({"torch": "3.0.0a0"}) == ["torch 3.0.0a0 is newer than 2.16"]


def test_a_release_that_renames_a_frame_gets_a_warning_and_the_cautious_answer(monkeypatch):
    monkeypatch.setattr(stack_frames, "unreliable", set())
    monkeypatch.setitem(vars(torch.utils.checkpoint), "__name__", "torch.utils.renamed")
    assert "checkpoint" not in stack_frames.enclosing_features()
    with pytest.warns(UntestedVersionWarning, match="checkpoint failed"):
        self_test.run_once.__wrapped__()
    assert "checkpoint" in stack_frames.enclosing_features()
