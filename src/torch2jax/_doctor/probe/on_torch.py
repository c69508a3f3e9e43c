"""Checks of torch by itself."""

from typing import Any

import torch

from . import reference

_WEIGHT = torch.from_numpy(reference.WEIGHT)
_KERNEL = torch.from_numpy(reference.KERNEL)[None, None]


def start() -> dict[str, Any]:
    try:
        torch.cuda.init()  # Before it, the count comes from NVML, which CUDA may contradict.
    except (AssertionError, RuntimeError) as error:  # A CPU build, and no driver or no GPU.
        return {"gpus": [], "why_none": " ".join(str(error).split())[:600]}
    indices = range(torch.cuda.device_count())
    return {
        "gpus": [torch.cuda.get_device_name(index) for index in indices],
        "capabilities": [torch.cuda.get_device_capability(index) for index in indices],
        "architectures": torch.cuda.get_arch_list(),
        "why_none": "",
    }


def devices() -> dict[str, torch.device]:
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return {name: torch.device(name) for name in [*(f"cuda:{i}" for i in range(count)), "cpu"]}


def memory(device: torch.device) -> dict[str, int]:
    free, total = torch.cuda.mem_get_info(device)
    return {"free": free, "total": total}


def model(
    x: torch.Tensor, weight: torch.Tensor = _WEIGHT, kernel: torch.Tensor = _KERNEL
) -> torch.Tensor:
    return torch.nn.functional.conv1d((x @ weight)[:, None], kernel)[:, 0] ** 2


def compute(device: torch.device) -> None:
    # Not the pattern that JAX is given: its leftovers could pass for a copy.
    data, (x, _) = -reference.pattern(0), reference.inputs()
    reference.compare("the data read back", torch.tensor(data).to(device).cpu().numpy(), data)
    y = model(torch.tensor(x).to(device), _WEIGHT.to(device), _KERNEL.to(device))
    reference.compare("the result", y.cpu().numpy(), reference.result(x))


def copy(source: torch.device, target: torch.device, seed: int) -> None:
    data = -reference.pattern(seed)
    reference.compare("the copy", torch.tensor(data).to(source).to(target).cpu().numpy(), data)
