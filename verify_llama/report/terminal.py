"""Renders a report in 80 columns."""

import re
import shlex
import textwrap

from rich.console import Console
from rich.table import Table
from rich.text import Text

from verify_llama.io import print_text
from verify_llama.report.model import Finding, Report
from verify_llama.report.text import escape_control_characters, format_ratio

WIDTH = 80
STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}


def create_console() -> Console:
    # Markup is off, so that text from a subject or a checkpoint is printed literally.
    return Console(width=WIDTH, markup=False, highlight=False, emoji=False)


def print_report(report: Report) -> None:
    console = create_console()
    with console.capture() as capture:
        _render_report(console, report)
    print_text(capture.get().removesuffix("\n"))


def _render_report(console: Console, report: Report) -> None:
    settings = ", ".join(f"{key} {value}" for key, value in report.settings.items())
    console.print(_wrap_text(report.subject + (f" ({settings})" if settings else "")), style="bold")
    if report.checks:
        console.print()
        console.print(_build_table(report))
    if report.not_checked:
        console.print("\nNot checked", style="bold")
    for reason, names in report.group_skips_by_reason().items():
        listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        console.print(_wrap_text(f"{listed}: {reason}", "  ", "    "))
    if any(len(names) > 3 for names in report.group_skips_by_reason().values()):
        console.print("  --json and --html list them all.", style="dim")
    for skipped in report.not_checked:
        _render_traceback(console, skipped.traceback)
    for finding in report.findings:
        _render_finding(console, finding)
    console.print()
    verdict, *code_lines = f"{report.verdict.upper()}: {report.summary}".split("\n")
    console.print(_wrap_text(verdict), style=STYLES[report.verdict])
    for line in code_lines:
        console.print(f"  {escape_control_characters(line)}", soft_wrap=True)


def _build_table(report: Report) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("")
    for title in ("checks", "failed", "worst error / tolerance"):
        table.add_column(title, justify="right")
    for group, checks in report.group_checks().items():
        failed_count = sum(not check.passed for check in checks)
        worst_ratio = max((check.ratio for check in checks if check.ratio is not None), default=None)
        cells = str(len(checks)), str(failed_count), format_ratio(worst_ratio)
        table.add_row(Text(escape_control_characters(group)), *cells, style="red" if failed_count else "")
    return table


def _render_finding(console: Console, finding: Finding) -> None:
    console.print()
    console.print(_wrap_text(finding.headline, "", "  "), style=STYLES["fail"])
    for label, text in finding.details:
        console.print(_wrap_text(text, f"  {label:<11}", " " * 13))
    _render_traceback(console, finding.traceback)
    console.print("  reproduce")
    console.print(_wrap_command(escape_control_characters(finding.reproduce)), soft_wrap=True)


def _render_traceback(console: Console, traceback: str | None) -> None:
    if traceback:
        text = textwrap.indent(escape_control_characters(traceback).rstrip(), "  ")
        console.print(text, style="dim", overflow="fold")


def _wrap_text(text: str, first_indent: str = "", indent: str = "") -> str:
    text = escape_control_characters(text)
    return textwrap.fill(text, WIDTH, initial_indent=first_indent, subsequent_indent=indent, break_on_hyphens=False)


def _wrap_command(command: str) -> str:
    """Break lines with backslashes, so that the result can be pasted into a shell."""
    if command.startswith("verify_llama."):  # Python, not a shell command
        return f"    {command}"
    lines = ["   "]
    for word in shlex.split(command):
        if len(lines[-1]) + len(shlex.quote(word)) > WIDTH - 3:
            lines[-1] += " \\"
            lines.append("     ")
        chunks = list(map(shlex.quote, re.findall(r"(?s).{1,66}\Z|.{1,65} |.{66}", word)))  # split after a space
        lines[-1] += " " + "".join(chunks[:1])
        for chunk in chunks[1:]:  # an unindented continuation line extends the same word
            lines[-1] += "\\"
            lines.append(chunk)
    return "\n".join(lines)
