"""`check` and `assert_conforms`. The runners select the checks, merge their findings and decide the verdict."""

import os
from collections.abc import Collection
from contextlib import closing
from typing import Any

from llama_impl.errors import InputError
from verify_llama.contract.limits import Limits
from verify_llama.contract.parts import Parts
from verify_llama.report.model import Report
from verify_llama.runner.adapter import check_subject
from verify_llama.runner.model_object import check_model_object
from verify_llama.subjects.discovery import is_model_object
from verify_llama.subjects.executors.in_process import InProcessExecutor


def check(
    load: Any = "llama_impl",
    ckpt: str | os.PathLike[str] | None = None,
    dtype: Any = None,
    device: str | None = None,
    seed: int = 0,
    *,
    limits: Limits | None = None,
    parts: Parts | None = None,
    probe: str | None = None,
    length: int | None = None,
    require: Collection[str] = (),
    config: str | os.PathLike[str] | None = None,
    layers: int | None = None,
    max_len: int | None = None,
    gradients: bool = False,
) -> Report:
    """Check an implementation in this process.

    `load` is a `load(case)` function, an adapter's module, or a value of `--impl`; `dtype` is then float32 by default.
    It may also be a transformers model, which is checked with its own weights, dtype and device.

    `limits` and `parts` default to LIMITS and PARTS in the adapter's module. `probe` and `length` repeat one finding's
    smallest case. Each feature in `require` is a failure unless it was checked. With `config`, `load` is called once,
    with `layers` layers of that config, and sequences have up to `max_len` tokens. `gradients` adds backward passes.
    """
    options: dict[str, Any]
    if is_model_object(load):
        options = {"ckpt": ckpt, "parts": parts, "probe": probe, "length": length, "config": config, "layers": layers}
        if names := [name for name, value in (options | {"max_len": max_len}).items() if value is not None]:
            raise InputError(f"{names[0]} applies to an adapter; a loaded model is checked on its own weights")
        return check_model_object(load, dtype, device, seed, limits, require, gradients)
    dtype = "float32" if dtype is None else dtype
    with closing(InProcessExecutor(load, device and str(device), limits, parts)) as executor:
        options = {"require": require, "config": config, "layers": layers, "max_len": max_len, "gradients": gradients}
        return check_subject(executor, ckpt, dtype, seed, probe, length, **options)


def assert_conforms(load: Any, *arguments: Any, **options: Any) -> Report:
    """Call `check`, and raise AssertionError unless the verdict is a pass."""
    __tracebackhide__ = True
    report = check(load, *arguments, **options)
    if report.verdict != "pass":
        raise AssertionError(str(report))
    return report
