"""Device selection and identification."""

import platform
from pathlib import Path

import torch

from llama_impl.errors import InputError


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Return `device` if it is available. None selects CUDA if there is a GPU, and otherwise the CPU."""
    try:
        return torch.zeros(1, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except Exception as error:  # torch raises a different type for each backend
        reason = str(error).partition("\n")[0][:120]
        raise InputError(f"device {str(device)!r} is not available: {reason}") from None


def get_processor_name(device: str) -> str:
    if torch.device(device).type == "cuda":
        return torch.cuda.get_device_name(device)
    return read_cpu_info("model name")


def read_cpu_info(*keys: str) -> str:
    """Return the value of the first of `keys` in /proc/cpuinfo, or else the platform's name for the processor."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    values = (line.partition(":")[2].strip() for line in lines if line.startswith(keys))
    return next(values, None) or platform.processor() or platform.machine()
