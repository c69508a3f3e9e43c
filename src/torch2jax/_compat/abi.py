"""Whether the installed jaxlib can load the handler. Importing this needs neither JAX nor torch."""

import importlib.metadata
import importlib.util
import re
from pathlib import Path
from typing import Any, NamedTuple

from . import private

OLDEST_JAXLIB = (0, 7, 2)
NEWEST_TESTED_FFI = (0, 6)  # That of jaxlib 0.12.2.
REMEDY_FOR_REFUSAL = "Upgrade torch2jax-aot, or install an older JAX."


class Problem(NamedTuple):
    fatal: bool
    message: str


def installed_jaxlib() -> tuple[str, tuple[int, int] | None]:
    """jaxlib's version, and the FFI version in its headers if it ships them."""
    version = importlib.metadata.version("jaxlib")
    spec = importlib.util.find_spec("jaxlib")
    header = (
        Path(spec.origin if spec and spec.origin else "").parent / "include/xla/ffi/api/c_api.h"
    )
    text = header.read_text() if header.is_file() else ""
    numbers = re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", text)
    return version, (int(numbers[0]), int(numbers[1])) if len(numbers) == 2 else None


def check(built: tuple[int, int], version: str, runtime: tuple[int, int] | None) -> Problem | None:
    """Compares the FFI version that the handler was `built` for with jaxlib's."""
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < OLDEST_JAXLIB:
        oldest = ".".join(map(str, OLDEST_JAXLIB))
        return Problem(
            True, f"torch2jax needs jaxlib {oldest} or newer, not {version}. Upgrade JAX."
        )
    if runtime is None:
        return None
    versions = "torch2jax was built for XLA's FFI {}.{}, and jaxlib {} has {}.{}".format(
        *built, version, *runtime
    )
    if runtime < built:
        return Problem(True, f"{versions}. Upgrade JAX, or install a released torch2jax wheel.")
    if runtime[0] != built[0]:
        return Problem(True, f"{versions}. Upgrade torch2jax, or install an older JAX.")
    if runtime > max(built, NEWEST_TESTED_FFI):
        return Problem(
            False,
            f"{versions}, which is newer than any it was tested with. If wrapped calls fail, "
            "upgrade torch2jax or downgrade JAX.",
        )
    return None


def require_accepted(handler: Any, built: tuple[int, int]) -> None:
    """Raises an ImportError if XLA refuses the handler, as it does once its FFI version is dropped.

    No header says which versions XLA still accepts, so XLA must be asked. The public way to
    register a handler only queues it until a backend starts, and a refusal then stops that backend,
    for all of the process. This offers it to the CPU's registry at once and starts nothing. A GPU
    plugin has jaxlib's version, so it would give the same answer.
    """
    offer = private.find("jaxlib._jax.register_custom_call_target")
    if not private.exists(offer):
        return
    try:
        offer("torch2jax_offered", handler, "cpu", api_version=1)
    except RuntimeError as error:
        version = importlib.metadata.version("jaxlib")
        raise ImportError(
            f"jaxlib {version} refuses torch2jax's compiled library, which was built for XLA's FFI "
            f"{built[0]}.{built[1]}. {REMEDY_FOR_REFUSAL}"
        ) from error
