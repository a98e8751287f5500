"""The selftest's rates."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from rich.table import Table

from verify_llama.io import write_atomically
from verify_llama.report.model import Check
from verify_llama.report.serialization import SCHEMA_VERSION
from verify_llama.report.terminal import STYLES, create_console
from verify_llama.version import __version__

Diagnosis = tuple[str | None, int | None, str | None]  # component, layer, cause
UNTESTABLE_FAULTS = (
    "custom 4D masks, which forward() has no argument for",
    "NaN left in unused cache slots, which no valid input puts there",
    "settings lost while reading a user's own config, which only --ckpt shows",
)


@dataclass(frozen=True)
class Result:
    name: str
    dtype: str
    seed: int
    faulty: bool
    hidden: bool  # by this dtype
    expected: Diagnosis | None
    verdict: str
    found: list[Diagnosis]
    worst_ratio: float | None  # None if some check had no error to measure, as with NaN
    worst_check: str | None
    usual_alarms: dict[str, bool]
    is_direction_correct: bool | None = None  # for a training mutant: whether the finding names the pass that is wrong
    evidence: str = ""  # for a correct variant that did not pass: its findings, with their tracebacks

    @property
    def detected(self) -> bool:
        return self.verdict == "fail"

    @property
    def check(self) -> Check:
        return Check(self.name, self.dtype, "", not self.detected, self.worst_ratio)

    @property
    def misnamed(self) -> bool:
        return any(cause not in (None, self.expected and self.expected[2]) for _, _, cause in self.found)

    @property
    def error(self) -> str | None:
        """Why this result fails the selftest, if it does."""
        if not self.faulty:
            return None if self.verdict == "pass" else "false alarm"
        if self.hidden:
            return None
        return "missed" if not self.detected else "wrong cause" if self.misnamed else None


def _format_rate(hits: Iterable[bool]) -> str:
    hits = list(hits)
    return f"{sum(hits)}/{len(hits)}"


@dataclass
class Summary:
    results: list[Result]
    device: str

    @property
    def verdict(self) -> str:
        return "fail" if any(result.error for result in self.results) else "pass"

    @property
    def dtypes(self) -> list[str]:
        return list(dict.fromkeys(result.dtype for result in self.results))

    def compute_rates(self) -> dict[str, dict[str, list[str]]]:
        """Section, row, then a cell for each dtype. The labels are keys of the JSON file."""
        sections: dict[str, dict[str, list[str]]] = {"Faults caught": {}, "False alarms": {}, "Diagnosis": {}}
        for dtype in self.dtypes:
            faulty = [r for r in self.results if r.dtype == dtype and r.faulty and not r.hidden]
            correct = [r for r in self.results if r.dtype == dtype and not r.faulty]
            cells = {}
            for section, group in (("Faults caught", faulty), ("False alarms", correct)):
                cells[section, "verify-llama"] = _format_rate(
                    r.detected if r.faulty else r.verdict != "pass" for r in group
                )
                for rule in next((r.usual_alarms for r in group if r.usual_alarms), {}):
                    cells[section, rule] = _format_rate(r.usual_alarms[rule] for r in group if r.usual_alarms)
            pairs = [(r.found[0], r.expected) for r in faulty if r.found and r.expected]
            cells["Diagnosis", "one finding"] = _format_rate(len(r.found) == 1 for r in faulty)
            cells["Diagnosis", "right block"] = _format_rate(found[0] == expected[0] for found, expected in pairs)
            cells["Diagnosis", "right layer"] = _format_rate(found[1] == expected[1] for found, expected in pairs)
            if directions := [r.is_direction_correct for r in faulty if r.is_direction_correct is not None]:
                cells["Diagnosis", "right pass"] = _format_rate(directions)
            cells["Diagnosis", "known cause named"] = _format_rate(
                found[2] == expected[2] for found, expected in pairs if expected[2]
            )
            cells["Diagnosis", "wrong cause named"] = _format_rate(r.misnamed for r in faulty)
            ratios = [[r.worst_ratio for r in group if r.worst_ratio is not None] for group in (faulty, correct)]
            cells["Diagnosis", "faintest fault, in budgets"] = f"{min(ratios[0], default=0):.2f}"
            cells["Diagnosis", "worst right subject, in budgets"] = f"{max(ratios[1], default=0):.2f}"
            if faulty and not any(r.found for r in self.results):  # detection alone was measured
                cells = {key: cell for key, cell in cells.items() if key[0] != "Diagnosis" or "worst" in key[1]}
            for (section, row), cell in cells.items():
                sections[section].setdefault(row, []).append(cell)
        return sections

    def list_notes(self) -> list[str]:
        hidden = dict.fromkeys(f"{r.name} in {r.dtype}" for r in self.results if r.hidden)
        notes = [
            f"{r.error}: {r.name} ({r.dtype}, seed {r.seed}) {r.evidence}".rstrip() for r in self.results if r.error
        ]
        notes += [f"Left out, because the dtype hides it: {description}" for description in hidden]
        if not any(result.usual_alarms for result in self.results):
            notes.append("Not measured: the baseline comparators, which need transformers")
        return notes + [f"Cannot be shown: {description}" for description in UNTESTABLE_FAULTS]

    def show(self) -> None:
        table, out = Table("", *self.dtypes, box=None, pad_edge=False), create_console()
        for section, rows in self.compute_rates().items():
            table.add_row(section, style="bold")
            for row, cells in rows.items():
                table.add_row(f"  {row}", *cells)
        out.print(table, "", *self.list_notes(), "", sep="\n")
        out.print(
            f"{self.verdict.upper()}: {len(self.results)} checks of mutants and correct variants on {self.device}",
            style=STYLES[self.verdict],
        )

    def write(self, json_file: Path | None, html: Path | None) -> None:
        if json_file:
            header = {"schema_version": SCHEMA_VERSION, "verdict": self.verdict}
            with write_atomically(json_file) as temporary_path:
                temporary_path.write_text(
                    json.dumps(header | asdict(self) | {"dtypes": self.dtypes, "rates": self.compute_rates()})
                )
        if html:
            from verify_llama.report.html import write_page

            write_page(html, "selftest.html", summary=self, version=__version__)
