"""The order of the child's steps. One whose prerequisite failed is left out."""

import faulthandler
import importlib
import itertools
import json
import os
import resource
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from ..._compat import abi
from .. import pool, steps
from .session import Session


def serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Crashes are expected here.
    faulthandler.enable(all_threads=False)
    session = Session(**json.load(sys.stdin))
    _follow(session)
    session.finish()


def _follow(session: Session) -> None:
    # The order of a user's program: every import comes before the first use of a device.
    handler = session.set_up(steps.HANDLER, _load_handler)
    jax = session.set_up(steps.IMPORT_JAX, partial(_import, "jax"))
    torch = session.set_up(steps.IMPORT_TORCH, partial(_import, "torch"))
    accepted = handler and jax and session.set_up(steps.OFFER_HANDLER, _offer_handler)
    ours = accepted and torch and session.set_up(steps.IMPORT_TORCH2JAX, _import_torch2jax)
    jax = jax and session.set_up(steps.START_JAX, lambda: _module("on_jax").start())
    torch = torch and session.set_up(steps.START_TORCH, lambda: _module("on_torch").start())

    if torch:
        on_torch = _module("on_torch")
        for name, device in on_torch.devices().items():
            if device.type == "cuda":
                session.check(steps.MEMORY, [name], partial(on_torch.memory, device))
        _check_devices(session, on_torch, steps.TORCH_DEVICE, steps.TORCH_COPY)
    if jax:
        sound = _check_devices(session, _module("on_jax"), steps.JAX_DEVICE, steps.JAX_COPY)
        if torch and pool.requested(os.environ):
            _check_pools(session, sound)
        if ours and torch:
            _check_calls(session, sound)


def _check_devices(session: Session, framework: Any, compute: str, copy: str) -> dict[str, Any]:
    """Returns the devices that work by themselves."""
    sound = {
        name: device
        for name, device in framework.devices().items()
        if session.check(compute, [name], partial(framework.compute, device))
    }
    for seed, pair in enumerate(itertools.permutations(sound, 2), start=1):
        session.check(copy, pair, partial(framework.copy, sound[pair[0]], sound[pair[1]], seed))
    return sound


def _check_pools(session: Session, devices: dict[str, Any]) -> None:
    for name, device in devices.items():
        if device.platform == "gpu":
            session.check(steps.POOL, [name], partial(_module("on_both").share_pool, device, name))


def _check_calls(session: Session, devices: dict[str, Any]) -> None:
    wrapped = _module("wrapped")

    def passes(check: str, action: Callable[..., None], *names: str) -> bool:
        return session.check(check, names, partial(action, [devices[name] for name in names]))

    sound = [
        name
        for name in devices
        if passes(steps.CALL, wrapped.call, name) and passes(steps.GRADIENT, wrapped.gradient, name)
    ]
    peers = [name for name in sound if devices[name].platform == devices[sound[0]].platform]
    if len(peers) > 1:
        passes(steps.SHARDED, wrapped.gradient, *peers)


def _module(name: str) -> Any:
    """A sibling that imports JAX or torch, and so cannot be imported before they have been."""
    return importlib.import_module(f".{name}", __package__)


def _load_handler() -> dict[str, Any]:
    core = importlib.import_module("torch2jax._core")
    return {"ffi": core.ffi_version, "file": core.__file__}


def _offer_handler() -> None:
    core = importlib.import_module("torch2jax._core")
    abi.require_accepted(core.handlers["cpu"], core.ffi_version)


def _import(name: str) -> dict[str, Any]:
    module = importlib.import_module(name)
    if not hasattr(module, "__version__"):
        where = module.__file__ or ", ".join(module.__path__)
        raise ImportError(f"{where} is not the {name} package, but is imported in its place.")
    facts = {"version": str(module.__version__), "file": module.__file__}
    if name == "torch":
        facts |= {"cuda": module.version.cuda, "hip": module.version.hip}
    return facts


def _import_torch2jax() -> None:
    importlib.import_module("torch2jax._api.wrap")  # The package itself imports nothing.
