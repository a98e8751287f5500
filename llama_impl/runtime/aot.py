"""Compiles a function of tensors with AOTInductor, and caches the machine code on disk for later processes.

Unlike `torch.compile`, this never recompiles implicitly or falls back to eager, and a call costs microseconds.
One layer's program can therefore serve every layer, and compile time does not depend on the layer count.
"""

import hashlib
import os
import platform
import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs
import torch
from torch import Tensor, nn

from llama_impl.devices import read_cpu_info
from llama_impl.errors import InputError
from llama_impl.kernels.cpu import KEY_BLOCK, StepKernels

Program = Callable[[list[Tensor]], list[Tensor]]
MAX_CACHE_LENGTH = 1 << 20
PACKAGE_DIRECTORY = Path(__file__).parents[1]
INDUCTOR_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"cpp.enable_floating_point_contract_flag": "fast"},
    "cuda": {"coordinate_descent_tuning": True},
}


def get_cache_directory() -> Path:
    return Path(os.environ.get("LLAMA_IMPL_CACHE") or platformdirs.user_cache_dir("llama_impl"))


def compile_function(
    function: Callable[..., Sequence[Tensor]], inputs: list[Tensor], key_axes: dict[int, int], cache_key: str
) -> Program:
    """Compile `function` for contiguous tensors like `inputs`. The program does not validate its inputs.

    `key_axes` maps the index of an input to its cache axis, whose length may be any multiple of KEY_BLOCK.
    `cache_key` must describe everything that `function` depends on besides its inputs.
    """
    if torch.__version__ < "2.8":
        raise InputError(f"compile requires torch 2.8 or later, found {torch.__version__}")
    shapes = [
        (x.dtype, [size for axis, size in enumerate(x.shape) if axis != key_axes.get(index)])
        for index, x in enumerate(inputs)
    ]
    device = inputs[0].device
    target = (torch.cuda.get_device_name(device), device.index) if device.type == "cuda" else torch.get_num_threads()
    digest = hashlib.sha256(repr((cache_key, shapes, target, _hash_environment())).encode())
    file = get_cache_directory() / f"{function.__name__.strip('_')}-{digest.hexdigest()[:24]}.pt2"
    if not file.exists():
        _require_compiler()
        _build_package(function, inputs, key_axes, file)
    return _load_package(file, device)


def _require_compiler() -> None:
    name = os.environ.get("CXX", "clang++" if platform.system() == "Darwin" else "g++")
    if not shutil.which(name):
        raise InputError(f"compile requires a C++ compiler, and {name} was not found; set CXX to use another")


@cache
def _hash_environment() -> str:
    """Covers our source, torch and the CPU's instruction sets: machines may share a home directory."""
    flags = read_cpu_info("flags", "Features")
    digest = hashlib.sha256(repr((torch.__version__, platform.machine(), flags)).encode())
    for source in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


class _TracedFunction(nn.Module):
    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        with StepKernels():
            return tuple(output.contiguous() for output in self.function(*inputs))


def _build_package(function: Callable[..., Any], inputs: list[Tensor], key_axes: dict[int, int], file: Path) -> None:
    from torch._inductor import aoti_compile_and_package

    capacity = KEY_BLOCK * torch.export.Dim("blocks", min=1, max=MAX_CACHE_LENGTH // KEY_BLOCK)
    dynamic_shapes = [{key_axes[index]: capacity} if index in key_axes else None for index in range(len(inputs))]
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        temporary_directory = tempfile.TemporaryDirectory(dir=file.parent)
    except OSError as error:
        raise InputError(f"{file.parent}: {error.strerror}; set LLAMA_IMPL_CACHE to another directory") from None
    with temporary_directory, torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # raised by torch about its own internals
        module = _TracedFunction(function)
        program = torch.export.export(module, (inputs,), dynamic_shapes=(dynamic_shapes,), strict=False)
        package = Path(temporary_directory.name) / file.name
        options = dict(INDUCTOR_OPTIONS[inputs[0].device.type])
        aoti_compile_and_package(program, package_path=str(package), inductor_configs=options)
        package.replace(file)  # atomic, since another process may be about to load it


@cache
def _load_package(file: Path, device: torch.device) -> Program:
    index = -1 if device.index is None else device.index
    lockless = device.type == "cuda"  # locking waits on events, which a CUDA graph cannot capture
    try:  # aoti_load_package would import the whole compiler, and unpack a pytree on every call
        return torch._C._aoti.AOTIModelPackageLoader(str(file), "model", lockless, 1, index).run
    except RuntimeError as error:
        reason = str(error).partition("\n")[0][:120]
        raise InputError(f"{file}: cannot be loaded ({reason}); delete it to compile again") from None
