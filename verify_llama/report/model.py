"""The result of a check. The terminal, JSON, HTML and pytest failures are all rendered from it."""

import html
import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llama_impl.errors import InputError, prefix_errors_with_path, read_json
from verify_llama.io import expand_path, write_atomically
from verify_llama.report.serialization import REPORT_SCHEMA, SCHEMA_VERSION, serialize, validate
from verify_llama.report.text import escape_control_characters, format_count, format_ratio

EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 2}
BLOCKS = (
    "tokenizer", "embedding", "norm", "rope", "attention", "kv_cache", "ffn", "residual", "lm_head", "loss", "sampling",
)  # fmt: skip


@dataclass
class Finding:
    """One fault. The attributes have the names of the keys in docs/formats.md."""

    block: str | None
    layer: int | None
    cause: str | None  # only if the oracle with this fault reproduces the subject
    observed: float | None  # None if there was no error to measure: see `problem`
    allowed: float | None
    reproduce: str
    probe: str  # the check that shows it best
    about: str = ""
    cause_id: str | None = None
    fitted: float | str | None = None
    fix: str | None = None
    problem: str | None = None
    hint: str | None = None
    traceback: str | None = None
    smallest_case: str | None = None
    shown_by: list[str] = field(default_factory=list)
    error_by: dict[str, list[list[float | None]]] = field(default_factory=dict)  # [index, error ratio] pairs
    direction: str | None = None  # set by gradient checks: the pass that is wrong, "forward" or "backward"

    @property
    def headline(self) -> str:
        location = (self.block or "model") + ("" if self.layer is None else f", layer {self.layer}")
        location += f", {self.direction} pass" if self.direction else ""
        return f"{location}: {self.cause or self.problem or 'wrong, cause unknown'}"

    @property
    def details(self) -> list[tuple[str, str]]:
        excess = self.observed / self.allowed if self.observed is not None and self.allowed else None
        rows = {
            "fix": self.fix,
            "seen": f"error {self.observed:.3g}" if self.observed is not None else self.cause and self.problem,
            "allowed": None if excess is None else f"{self.allowed:.3g}, so {format_ratio(excess)} times too much",
            "where": f"{self.probe} ({self.about})" if self.about else self.probe,
            "smallest": self.smallest_case,
            "hint": self.hint,
        }
        return [(label, text) for label, text in rows.items() if text]

    def __str__(self) -> str:
        rows = [*self.details, ("reproduce", self.reproduce)]
        lines = [self.headline, *(f"  {label:<10}{text}" for label, text in rows), self.traceback or ""]
        return "\n".join(lines).rstrip()


@dataclass
class Check:
    """One comparison that was made."""

    name: str
    group: str  # a component, "whole model", "laws" or "checkpoint"
    about: str
    passed: bool
    ratio: float | None  # error divided by tolerance; None if there was none to measure
    layer: int | None = None
    stage: str | None = None


@dataclass
class NotChecked:
    what: str
    reason: str
    traceback: str | None = None  # of an undeclared exception on an optional case


@dataclass
class Report:
    subject: str
    settings: dict[str, Any] = field(default_factory=dict)  # dtype, device, seed, checkpoint
    versions: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    not_checked: list[NotChecked] = field(default_factory=list)
    inconclusive: str | None = None  # why the checks that ran are insufficient for a pass
    scope: str | None = None  # what a pass covers

    @property
    def verdict(self) -> str:
        if self.findings:
            return "fail"
        return "inconclusive" if self.inconclusive or not self.checks else "pass"

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    @property
    def summary(self) -> str:
        skipped = f"; {len(self.not_checked)} skipped" if self.not_checked else ""
        if self.findings:
            failed_count = sum(not check.passed for check in self.checks)
            faults = format_count(len(self.findings), "fault")
            return f"{faults}, detected by {failed_count} of {len(self.checks)} checks{skipped}"
        if self.verdict == "pass":
            count = "1 check" if len(self.checks) == 1 else f"all {len(self.checks)} checks"
            return f"{count} passed{f' {self.scope}' if self.scope else ''}{skipped}"
        return self.inconclusive or "nothing could be checked"

    def skip(self, name: str, reason: str) -> None:
        self.not_checked.append(NotChecked(name, reason))

    def group_checks(self) -> dict[str, list[Check]]:
        order = dict.fromkeys([*BLOCKS, *(check.group for check in self.checks)])
        groups = {group: [check for check in self.checks if check.group == group] for group in order}
        return {group: checks for group, checks in groups.items() if checks}

    def group_skips_by_reason(self) -> dict[str, list[str]]:
        reasons: dict[str, list[str]] = {}
        for skipped in self.not_checked:
            reasons.setdefault(skipped.reason, []).append(skipped.what)
        return reasons

    def to_dict(self) -> dict[str, Any]:
        return {"schema_version": SCHEMA_VERSION, **serialize(self, REPORT_SCHEMA)}

    def write_json(self, path: str | os.PathLike[str]) -> None:
        with write_atomically(Path(path)) as partial:
            partial.write_text(json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n")

    def write_html(self, path: str | os.PathLike[str]) -> None:
        from verify_llama.report.html import write_page

        write_page(Path(path), "report.html", report=self)

    @staticmethod
    def read_json(path: str | os.PathLike[str]) -> "Report":
        file = expand_path(path)
        data = read_json(file)
        with prefix_errors_with_path(file):
            if data.get("schema_version") != SCHEMA_VERSION:
                raise InputError(f"not a report with schema_version {SCHEMA_VERSION}")
            values = validate(data, REPORT_SCHEMA, "report")
        del values["verdict"]  # derived from the other keys
        for key, kind in (("findings", Finding), ("checks", Check), ("not_checked", NotChecked)):
            values[key] = [kind(**entry) for entry in values[key]]
        return Report(**values)

    def __repr__(self) -> str:
        headline = f"; first: {self.findings[0].headline}" if self.findings else ""
        return escape_control_characters(f"<Report {self.verdict.upper()}: {self.summary}{headline}>")

    def _repr_html_(self) -> str:
        """For notebooks. The frame keeps the page's styles from applying to the notebook."""
        from verify_llama.report.html import render_page

        page = html.escape(render_page("report.html", report=self))
        style = "width: 100%; height: 40em; border: 0"
        return f'<iframe sandbox title="verify-llama report" style="{style}" srcdoc="{page}"></iframe>'

    def __str__(self) -> str:
        lines = [f"{self.verdict.upper()}: {self.summary}", *map(str, self.findings)]
        lines += [f"not checked: {', '.join(names)}: {why}" for why, names in self.group_skips_by_reason().items()]
        lines += [skipped.traceback.rstrip() for skipped in self.not_checked if skipped.traceback]
        return escape_control_characters("\n".join(lines))


def to_json_float(value: float) -> float | None:
    """Round to 4 digits. JSON has no NaN and no infinity, so they become None."""
    return float(f"{value:.4g}") if math.isfinite(value) else None
