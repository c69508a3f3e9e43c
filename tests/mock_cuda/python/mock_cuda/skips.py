"""The tests that the mock cannot run, and why. A fault of torch2jax never belongs here.

A test that is written for real GPUs says so itself, with `@pytest.mark.hardware(reason)`.
"""

import re

# The reason -> "file::function", or "file::function[words]" for the cases with those words in their
# id. Files are relative to tests/.
SKIPS = {
    "it has no sparse tensors": [
        "calls/test_calls.py::test_any_result_layout[sparse]",
        "derivatives/test_unfused.py::test_sparse_gradients_equal_dense_ones",
        "derivatives/test_unfused.py::test_forward_mode_through_a_sparse_tensor_is_no_silent_zero",
    ],
    "it has no cuSOLVER, which JAX's side of the comparison needs": [
        "calls/test_calls.py::test_cholesky_of_an_input_plus_a_closed_over_tensor",
    ],
    "it has no cuSOLVER, which a fused factorisation needs": [
        "fusion/test_lowering.py::test_a_failure_gives_nan_in_its_own_lane",
    ],
    "it has no CUPTI, so the profiler records nothing of a GPU": [
        "calls/test_calls.py::test_calls_show_under_the_functions_name",
    ],
    "it cannot run the Triton kernels that inductor makes": [
        "calls/test_compile.py::test_inductor_with_dropout",
    ],
}


def split(entry):
    """The file, the function and the words of the case, which are empty for all cases."""
    return re.fullmatch(r"(.+?)::([^[]+)(?:\[(.*)\])?", entry, re.DOTALL).groups(default="")


def reason_to_skip(node_id):
    file, function, case = split(node_id.removeprefix("tests/"))
    for reason, entries in SKIPS.items():
        for entry in map(split, entries):
            if entry[:2] == (file, function) and entry[2] in case:
                return reason
    return None
