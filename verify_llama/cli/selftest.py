"""The `selftest` command."""

from typing import Annotated

from typer import Exit, Option

from llama_impl.config import require_dtype
from verify_llama.cli.options import Html, Json, require_outputs
from verify_llama.report.model import EXIT_STATUS


def selftest(
    dtype: Annotated[list[str] | None, Option(help="Repeat for several; all three if unset.")] = None,
    subject: Annotated[list[str] | None, Option(help="Only these subjects: a name or a glob; repeatable.")] = None,
    device: Annotated[str, Option(help="cpu, cuda, ...")] = "cpu",
    seeds: Annotated[int, Option(min=1, help="Seeds for each mutant.")] = 1,
    right_seeds: Annotated[int, Option(min=1, help="Seeds for each correct implementation.")] = 1,
    quick: Annotated[bool, Option("--quick", help="A subset of the subjects, in bfloat16.")] = False,
    files: Annotated[bool, Option("--through-files", help="Judge by `cases` and `compare`, not by `check`.")] = False,
    gradients: Annotated[bool, Option("--gradients", help="Training steps, in place of forward passes.")] = False,
    families: Annotated[bool, Option("--families", help="LLaMA's relatives, each at its own config.")] = False,
    diagnosis: Annotated[bool, Option(help="If off, each mutant stops at its first failing probe.")] = True,
    jobs: Annotated[int | None, Option(min=1, help="Processes; one for each core if unset.")] = None,
    json_file: Json = None,
    html: Html = None,
) -> None:
    """Measure the harness: its detection rate on mutants, and its false positives."""
    from verify_llama.selftest import results, runner

    require_outputs(json_file, html)
    dtypes = [require_dtype(name) for name in dtype or []]
    selection = (quick, jobs, files, subject or [], gradients, families, diagnosis)
    summary = results.Summary(runner.run_selftest(dtypes, device, seeds, right_seeds, *selection), device)
    summary.show()
    summary.write(json_file, html)
    raise Exit(EXIT_STATUS[summary.verdict])
