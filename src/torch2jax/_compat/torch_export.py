"""What `torch.export` does to the modules that it makes."""

from torch.nn import Module


def has_no_modes(module: Module) -> bool:
    """Whether `module` came from `ExportedProgram.module()`, whose `train` only raises."""
    return getattr(vars(module).get("train"), "__qualname__", "").startswith("ExportedProgram.")
