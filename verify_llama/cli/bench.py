"""The `bench` command."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from llama_impl.config import require_dtype
from llama_impl.errors import InputError
from verify_llama.cli.options import Device, Dtype, Impl, OptionalCkpt


def bench(
    impl: Impl = "llama_impl",
    ckpt: OptionalCkpt = None,
    dtype: Dtype = "float32",
    device: Device = None,
    save: Annotated[Path | None, Option(help="Record this run as a baseline.")] = None,
    compare: Annotated[Path | None, Option(help="Fail if it is slower than this baseline.")] = None,
    base: Annotated[str | None, Option(help="Fail if the working tree is slower than this git commit.")] = None,
) -> None:
    """Time an implementation, and fail if it got slower."""
    if base is not None:
        if save or compare or not base:
            raise InputError("--base takes a commit, and cannot be combined with --save or --compare")
        from verify_llama.latency.base_commit import compare_with_commit

        raise Exit(compare_with_commit(base, impl, ckpt, require_dtype(dtype), device))
    from verify_llama.latency.command import run_benchmarks

    raise Exit(run_benchmarks(impl, ckpt, require_dtype(dtype), device, save, compare))
