"""A report as one HTML file, with no script and no external resource."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from verify_llama.io import write_atomically
from verify_llama.report.text import escape_control_characters, format_ratio

if TYPE_CHECKING:
    from verify_llama.report.model import Check, Report

CHART_WIDTH, CHART_HEIGHT, CHART_FLOOR = 600, 90, 0.1


def write_page(path: Path, template: str, **context: Any) -> None:
    with write_atomically(path) as partial:
        partial.write_text(render_page(template, **context), encoding="utf-8")


def render_page(template: str, **context: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("verify_llama.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
    )
    environment.globals |= {f.__name__: f for f in (format_ratio, get_cell_class, build_chart, build_stage_grid)}
    return environment.get_template(template).render(context)


def get_cell_class(check: Check) -> str:
    """The CSS class: three levels within the tolerance, and three beyond it."""
    if check.passed:
        return f"within-{min(int(3 * (check.ratio or 0)), 2)}"
    return f"beyond-{min(int(math.log10(max(check.ratio or 1e9, 1))), 2)}"


def build_stage_grid(report: Report) -> tuple[list[int], dict[str, dict[int, Check]]]:
    """The layers, and for each stage its check in each of them."""
    rows: dict[str, dict[int, Check]] = {}
    for check in report.checks:
        if check.layer is not None and check.stage:
            rows.setdefault(check.stage, {})[check.layer] = check
    return sorted({layer for row in rows.values() for layer in row}), rows


@dataclass(frozen=True)
class Bar:
    index: int
    ratio: float | None
    x: float
    height: float


@dataclass(frozen=True)
class Chart:
    bars: list[Bar]
    bar_width: float
    tolerance_height: float
    top: float
    width: int = CHART_WIDTH
    height: int = CHART_HEIGHT


def build_chart(points: list[list[Any]]) -> Chart:
    """Bars on a logarithmic scale. An error that could not be measured reaches the top."""
    top = max([10, *(ratio for _, ratio in points if ratio is not None)])

    def compute_height(ratio: float | None) -> float:
        fraction = 1 if ratio is None else math.log(max(ratio / CHART_FLOOR, 1), top / CHART_FLOOR)
        return round(max(fraction * CHART_HEIGHT, 1), 1)

    step = CHART_WIDTH / len(points)
    bars = [
        Bar(index, ratio, round(slot * step, 1), compute_height(ratio)) for slot, (index, ratio) in enumerate(points)
    ]
    return Chart(bars, round(0.8 * step, 2), compute_height(1), top)
