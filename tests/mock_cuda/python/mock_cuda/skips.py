"""The tests that the mock cannot run, and why. A fault of torch2jax never belongs here.

A test that is written for real GPUs says so itself, with `@pytest.mark.hardware(reason)`.
"""

import re

# The reason -> "file::function", or "file::function[words]" for the cases with those words in their
# id. Files are relative to tests/.
SKIPS = {
    "XLA's kernels are interpreted, and these are too large": [
        "cuda/test_gpu_hardware.py::test_torch_waits_for_a_slow_producer",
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
