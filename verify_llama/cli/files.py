"""The commands that work on files, with no running subject: `reference`, `compare`, `cases` and `diff`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from llama_impl.config import require_dtype
from llama_impl.errors import InputError
from verify_llama.cli.options import (
    CHECKPOINT_HELP,
    CONFIG_HELP,
    Ckpt,
    Dtype,
    Html,
    Json,
    Layers,
    LimitsJson,
    OptionalCkpt,
    Seed,
    exit_with_report,
    parse_limits,
    require_outputs,
)
from verify_llama.contract.limits import Limits
from verify_llama.io import print_text
from verify_llama.report.text import escape_control_characters


def reference(
    ckpt: Ckpt,
    out: Annotated[Path, Option(help="The safetensors file to write.")],
    tokens: Annotated[Path | None, Option(help="A JSON list, or a safetensors or .npz file with `tokens`.")] = None,
    text: Annotated[str | None, Option(help="Text for the checkpoint's tokenizer, in place of --tokens.")] = None,
    trace: Annotated[bool, Option("--trace", help="Also write each layer's activations.")] = False,
) -> None:
    """Write the float64 oracle's logits for some tokens."""
    from verify_llama.offline.reference import write_reference

    logits = write_reference(ckpt, out, tokens, text, trace)
    print_text(escape_control_characters(f"Wrote logits {list(logits.shape)}{' and activations' * trace} to {out}"))


def compare(
    dump: Annotated[Path, Argument(help="A safetensors or .npz file, or a directory that `cases` wrote.")],
    dtype: Dtype,
    ckpt: OptionalCkpt = None,
    limits: LimitsJson = "{}",
    json_file: Json = None,
    html: Html = None,
) -> None:
    """Compare the logits that a program in any language wrote with the oracle's."""
    require_outputs(json_file, html, dump, dump / "cases.json", ckpt)
    dtype, declared_limits = require_dtype(dtype), parse_limits(limits)
    command = ["verify-llama", "compare", str(dump), "--dtype", dtype]
    if dump.is_dir():
        from verify_llama.offline.export_cases import compare_cases

        if ckpt or declared_limits != Limits():
            raise InputError(f"{dump}: a cases directory has its own checkpoints and limits; omit --ckpt and --limits")
        exit_with_report(compare_cases(dump, dtype, shlex.join(command)), json_file, html)
    if ckpt is None:
        raise InputError(f"{dump}: " + ("requires --ckpt, the model that wrote it" if dump.exists() else "not found"))
    from verify_llama.numerics.tolerance import get_precision
    from verify_llama.offline.compare_dump import compare_dump

    command += ["--ckpt", ckpt, *["--limits", limits] * (declared_limits != Limits())]
    report = compare_dump(dump, ckpt, get_precision(dtype, declared_limits), shlex.join(command))
    exit_with_report(report, json_file, html)


def cases(
    directory: Annotated[Path, Argument(help="A new or empty directory.")], seed: Seed = 0, limits: LimitsJson = "{}"
) -> None:
    """Write the probes as files, for a program that Python cannot call."""
    from verify_llama.offline.export_cases import write_cases

    case_count = write_cases(directory, seed, parse_limits(limits))
    message = (
        f"Wrote {case_count} cases to {directory}.\n"
        "In each, make the calls in calls.json and append the float32 logits to\nlogits.bin. Then run:\n"
        f"  verify-llama compare {shlex.quote(str(directory))} --dtype float32"
    )
    print_text(escape_control_characters(message))


def probe_checkpoint(
    config: Annotated[str, Option(help=CONFIG_HELP)],
    out: Annotated[Path, Option(help="A new directory, or a new GGUF file.")],
    file_format: Annotated[str | None, Option("--format", help="hf or gguf; by the suffix of --out if unset.")] = None,
    dtype: Annotated[str, Option(help="The stored dtype. Every choice holds the weights exactly.")] = "bfloat16",
    layers: Layers = None,
    seed: Seed = 0,
) -> None:
    """Write the checkpoint of `check --config`, to convert, quantize or serve."""
    from verify_llama.offline.probe_checkpoint import require_new_output, write_probe_checkpoint
    from verify_llama.probes.packed.source import generate_packed_checkpoint

    dtype, file_format = require_dtype(dtype), require_new_output(out, file_format)
    tokens = write_probe_checkpoint(generate_packed_checkpoint(config, seed, layers), out, file_format, dtype)
    message = f"Wrote {out}. Pass it to check or compare as --ckpt.\nThe token ids for a dump are in {tokens}."
    print_text(escape_control_characters(message))


def diff(
    first: Annotated[str, Argument(help=CHECKPOINT_HELP)],
    second: Annotated[str, Argument(help="Another checkpoint.")],
    allow_rounding: Annotated[
        bool, Option("--allow-rounding", help="Treat tensors that differ only by rounding as equal.")
    ] = False,
    json_file: Json = None,
) -> None:
    """Report whether two checkpoints are the same model, and if not, what differs."""
    from verify_llama.offline import checkpoint_diff

    require_outputs(json_file, None, first, second)
    command = shlex.join(["verify-llama", "diff", first, second, *["--allow-rounding"] * allow_rounding])
    exit_with_report(checkpoint_diff.diff(first, second, command, allow_rounding), json_file)
