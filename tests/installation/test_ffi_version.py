"""A JAX that has dropped the handler's FFI version stops torch2jax, and nothing else."""

import textwrap

import pytest
from outdated_handler import OUTDATED_HANDLER
from support import run_python

pytestmark = pytest.mark.slow


def run(code):
    return run_python(OUTDATED_HANDLER + textwrap.dedent(code))


@pytest.mark.host
def test_registering_such_a_handler_would_stop_jax():
    """The control: XLA really refuses it, and at the worst moment."""
    done = run("""
        import jax
        jax.ffi.register_ffi_target("outdated", _core.handlers["cpu"])
        print("registered")
        jax.devices("cpu")
    """)
    assert done.stdout == "registered\n"
    assert "Unable to initialize backend" in done.stderr and "API version (0.0)" in done.stderr


def test_our_import_fails_with_the_remedy_and_jax_then_starts(platform):
    done = run(f"""
        import jax
        for _ in range(2):
            try:
                from torch2jax import torch2jax
            except ImportError as error:
                print(error)
            print(jax.jit(lambda x: x + 1)(jax.device_put(1, jax.devices({platform!r})[0])))
    """)
    before, first, after, second = done.stdout.splitlines()
    assert "refuses" in before and "Upgrade torch2jax-aot, or install an older JAX" in before
    assert (first, after, second) == ("2", before, "2"), done.stderr
