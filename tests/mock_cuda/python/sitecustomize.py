"""Finishes the mock's set-up when torch and JAX are imported, in child processes too."""

import importlib.util
import sys


def _torch_imported(module):
    if hasattr(module, "_C"):  # Tests may import an imitation under this name.
        from mock_cuda import kernels

        kernels.install()


def _jax_imported(module):
    module.has_visible_nvidia_gpu = lambda: True  # It looks for /dev/nvidia0.


class _AfterImport:
    """An import hook that calls a function once its module has been run."""

    def __init__(self):
        self.pending = {"torch": _torch_imported, "jax._src.hardware_utils": _jax_imported}
        self.busy = False

    def find_spec(self, name, path=None, target=None):
        if name not in self.pending or self.busy:
            return None
        self.busy = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.busy = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_finish(module):
                execute(module)
                self.pending.pop(name, lambda _: None)(module)

            spec.loader.exec_module = execute_and_finish
        return spec


sys.meta_path.insert(0, _AfterImport())
