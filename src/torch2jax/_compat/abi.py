"""Whether the installed jaxlib can load the handler. It imports neither JAX nor torch."""

import importlib.metadata
import importlib.util
import re
from pathlib import Path
from typing import NamedTuple

OLDEST_JAXLIB = (0, 7, 2)
NEWEST_TESTED_FFI = (0, 5)  # That of jaxlib 0.12.1.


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
            f"{versions}, which is newer than any it was tested with. XLA keeps old versions "
            "working for 12 months. If JAX fails to start, upgrade torch2jax or downgrade JAX.",
        )
    return None
