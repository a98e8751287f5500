"""The options and the report output that several commands share."""

import json
from pathlib import Path
from typing import Annotated, NoReturn

from typer import Exit, Option

from llama_impl.errors import InputError
from verify_llama.contract.limits import Limits
from verify_llama.io import require_writable
from verify_llama.report.model import Report

CHECKPOINT_HELP = "A directory in Hugging Face's or Meta's format, a GGUF file, or a hub id."
CONFIG_HELP = "A config.json, a checkpoint or a hub id; only its config and tokenizer are read."
Layers = Annotated[int | None, Option(min=1, help="The probe checkpoint's layer count; 2 for most configs if unset.")]
Impl = Annotated[str, Option(help="llama_impl, transformers, FILE.py[:NAME] or MODULE[:NAME]; NAME defaults to load.")]
Ckpt = Annotated[str, Option(help=CHECKPOINT_HELP)]
OptionalCkpt = Annotated[str | None, Option(help=CHECKPOINT_HELP)]
Dtype = Annotated[str, Option(help="The compute dtype: float32, bfloat16 or float16 (fp32, bf16, fp16).")]
Device = Annotated[str | None, Option(help="cpu, cuda, ...  Built-in subjects default to CUDA where available.")]
Seed = Annotated[int, Option(min=0, help="Changes the probes' weights and tokens.")]
Json = Annotated[Path | None, Option("--json", help="Also write the report as JSON.")]
Html = Annotated[Path | None, Option(help="Also write the report as one HTML file.")]
LimitsJson = Annotated[str, Option(help="The program's Limits as JSON, such as '{\"max_chunk\": 1}'.")]


def parse_limits(text: str) -> Limits:
    try:
        return Limits(**json.loads(text))
    except (json.JSONDecodeError, TypeError) as error:
        raise InputError(f"--limits must be a JSON object with the fields of Limits: {error}") from None


def require_outputs(json_file: Path | None, html: Path | None, *inputs: str | Path | None) -> None:
    if json_file and html and json_file.resolve() == html.resolve():
        raise InputError(f"{html}: --json and --html name the same file")
    for path in (json_file, html):
        require_writable(path, *inputs)


def exit_with_report(report: Report, json_file: Path | None, html: Path | None = None) -> NoReturn:
    from verify_llama.report.terminal import print_report

    try:
        print_report(report)
    finally:
        if json_file:
            report.write_json(json_file)
        if html:
            report.write_html(html)
    raise Exit(report.exit_status)
