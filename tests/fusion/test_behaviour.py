"""The tests of the ordinary call, collected again with `fuse=True` as the default.

A part of them runs by default. `TORCH2JAX_TEST_OPERATORS=all` runs every one that is not about the
call itself.
"""

import importlib
import importlib.util
import inspect
import os
import sys
import types
from pathlib import Path

import jax
import pytest
from fused_support import torch_calls

from torch2jax import torch2jax
from torch2jax._base.options import Options
from torch2jax._fusion import plan
from torch2jax._primitive import fused

pytestmark = pytest.mark.slow
EVERYTHING = os.environ.get("TORCH2JAX_TEST_OPERATORS") == "all"
# Each file of tests, with the library that it needs.
FILES = {
    **dict.fromkeys(("calls", "compositions", "errors", "gradients", "higher_order"), "torch"),
    **dict.fromkeys(("lost_derivatives", "modules", "peer", "random", "sharding"), "torch"),
    **dict.fromkeys(("tracing", "unfused", "vmap", "habits", "weights", "scan"), "torch"),
    **dict.fromkeys(("compile", "decoding", "large_models", "state", "state_property"), "torch"),
    "state_of_modules": "torch",
    "nnx": "flax",
    "equinox": "equinox",
}
QUICK = {
    "calls.any_shapes_without_examples_or_warnings",
    "calls.control_flow",
    "calls.no_arguments_and_no_arrays",
    "gradients.a_custom_operator_and_its_backward_are_honoured",
    "gradients.a_linear_function_can_be_transposed",
    "gradients.a_pullback_can_be_called_many_times_in_any_order",
    "gradients.closed_over_weights_get_no_gradient",
    "gradients.complex_conventions",
    "gradients.integer_and_boolean_values",
    "gradients.results_that_are_inputs_constants_or_each_other",
    "gradients.sparse_gradients",
    "gradients.torch_checkpoint_inside",
    "higher_order.a_backward_that_is_not_differentiable_is_never_a_silent_zero",
    "higher_order.a_derivative_that_torch_cannot_see_warns",
    "higher_order.a_functions_own_jvp_is_the_fallback",
    "modules.a_module_that_differentiates_its_own_weights",
    "modules.an_ensemble_under_vmap",
    "modules.apply_can_be_pickled",
    "modules.statistics_update_once_per_step",
    "modules.train_is_fixed_at_trace_time",
    "modules.unchanged_state_bypasses_the_call",
    "state.carried_state_under_a_transformation",
    "tracing.torch_cond",
    "vmap.an_error_that_the_function_catches_affects_only_its_row",
}
# The tests that hold only for an ordinary call, under the reason why.
ABOUT_THE_CALL = {
    "A fused call keeps no graph.": ["gradients.unclaimed_graphs_stay_under_the_budget"],
    "It counts torch's calls, or looks for them in a profile.": [
        "calls.calls_show_under_the_functions_name",
        "compile.it_stays_compiled_forward_and_backward",
        "vmap.what_torch_cannot_vectorise_is_looped_in_one_call",
    ],
    "It looks at the buffers that a call is lent.": [
        "decoding.a_loop_updates_one_buffer",
        "decoding.a_modules_buffer_is_updated_in_place",
    ],
    "Its backward pass is an ordinary call without a graph, so the write is an error.": [
        "state_of_modules.a_buffer_that_the_backward_pass_writes"
    ],
    "XLA rounds in its own way, and flushes denormals.": [
        "calls.results_are_bit_exact_with_denormals",
        "decoding.autocast",
    ],
    "Where torch would raise, the results are marked instead.": [
        "calls.an_integer_that_does_not_fit_is_an_error",
        "habits.a_guard_does_not_protect_a_call_under_vmap",
    ],
    "XLA partitions the operators, so nothing need be declared.": ["sharding.nothing_declared"],
    "It has a sequence or a tensor that is too large to put in a program.": [
        "habits.a_recurrent_layer_is_traced_from_one_step",
        "state.the_scan_runs_none_of_the_users_code_and_has_no_depth_limit",
    ],
    "The closure is read when JAX traces, and not when the call runs.": [
        "state.a_derivative_that_runs_the_function_again_from_other_state",
        "state.a_pullback_keeps_the_closure_of_its_forward_call",
        "state.a_tensor_that_is_written_within_one_trace",
        "state.a_value_that_changes_on_every_call_is_not_traced_every_time",
        "state.an_item_that_changes_within_one_trace",
        "state.dropout_that_is_switched_on_and_off",
        "state.tracing_undoes_nothing_of_another_threads",
        "state.training_mode_is_noticed_by_a_program_that_was_compiled_before",
        "state.what_was_seen_in_eval_mode_does_not_rule_in_training",
        "tracing.a_change_after_the_trace_has_ended_is_allowed",
    ],
}
# The tests in which some function cannot be fused, under the words in which the warning says why.
# Any other fallback fails a test in QUICK. Many of the rest are about state, and cannot fuse.
FALL_BACK = {
    "no fake impl": ["gradients.a_custom_operator_and_its_backward_are_honoured"],
    "a sparse or nested tensor": ["gradients.sparse_gradients"],
    "reads a tensor's value": [
        "higher_order.a_backward_that_is_not_differentiable_is_never_a_silent_zero"
    ],
    "has only reverse mode": [
        "higher_order.a_backward_that_is_not_differentiable_is_never_a_silent_zero"
    ],
    "out of torch": ["higher_order.a_derivative_that_torch_cannot_see_warns"],
    "HigherOrderOperator": ["tracing.torch_cond"],
    "catches the error": ["vmap.an_error_that_the_function_catches_affects_only_its_row"],
    "has a side effect": ["state.carried_state_under_a_transformation"],
    "function changes": ["state.carried_state_under_a_transformation"],
}


@pytest.fixture(autouse=True)
def fused_by_default(monkeypatch, request):
    check = Options.__post_init__

    def as_given(**options):
        made = Options(**options)
        object.__setattr__(made, "fuse", False)
        return made

    def with_fuse(options):
        object.__setattr__(options, "fuse", options.fuse or True)
        check(options)

    monkeypatch.setattr(Options, "__post_init__", with_fuse)
    monkeypatch.setattr(fused, "Options", as_given)  # For the operators that stay in torch.
    # Many tests expect certain warnings or none, so a fallback is collected here instead.
    fallbacks = []
    monkeypatch.setattr(plan, "warn_once", lambda _, message, *a, **k: fallbacks.append(message))
    yield
    label = request.node.originalname.removeprefix("test_").replace("__", ".", 1)
    reasons = [reason for reason, labels in FALL_BACK.items() if label in labels]
    unexpected = {text for text in fallbacks if not any(reason in text for reason in reasons)}
    assert label not in QUICK or not unexpected, f"{label} fell back: {' '.join(unexpected)}"


def copy_of(test, marks):
    copy = types.FunctionType(
        test.__code__, test.__globals__, None, test.__defaults__, test.__closure__
    )
    vars(copy).update(vars(test))
    copy.pytestmark = [*getattr(test, "pytestmark", []), *marks]
    return copy


def collect(file):
    """Yields the tests of a file under new names, and the fixtures that they name."""
    (path,) = Path(__file__).parents[1].glob(f"*/test_{file}.py")
    if str(path.parent) not in sys.path:  # As pytest does for each folder that it collects.
        sys.path.append(str(path.parent))
    module = importlib.import_module(path.stem)
    marks = getattr(module, "pytestmark", [])
    marks = [mark.mark for mark in (marks if isinstance(marks, list) else [marks])]
    for name, value in vars(module).items():
        label = f"{file}.{name.removeprefix('test_')}"
        if name.startswith("test_"):
            FOUND.add(label)
            test = copy_of(value, marks)
            starts_a_process = any(mark.name == "slow" for mark in test.pytestmark)
            if (EVERYTHING or label in QUICK) and not (label in EXCLUDED or starts_a_process):
                yield f"test_{label.replace('.', '__')}", test
                for wanted in inspect.signature(test).parameters:
                    if type(vars(module).get(wanted)) is type(fused_by_default):
                        yield wanted, vars(module)[wanted]


EXCLUDED, FOUND = {label for labels in ABOUT_THE_CALL.values() for label in labels}, set()
INSTALLED = [file for file, library in FILES.items() if importlib.util.find_spec(library)]
for _file in INSTALLED:
    globals().update(collect(_file))


def test_a_function_is_fused_here():
    """Otherwise the rest would pass as ordinary calls."""
    assert torch_calls(jax.grad(torch2jax(lambda x: x.sin().sum())), jax.numpy.ones(3)) == 0


@pytest.mark.host
def test_the_lists_name_tests_that_exist():
    assert {label for label in QUICK | EXCLUDED if label.split(".")[0] in INSTALLED} <= FOUND
