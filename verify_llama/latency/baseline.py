"""A recorded run, stored under one key of a JSON file so that pytest-benchmark's saved runs can hold it."""

import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_impl.errors import InputError, read_json
from verify_llama.io import write_atomically
from verify_llama.latency.statistics import Round

KEY = "latency_gate"
FORMAT_VERSION = 1  # also increment it if the meaning of a stored ratio changes
# Python names, and their keys in the file.
SETTING_KEYS = {name: name for name in ("subject", "model", "dtype", "device")} | {"calibration model": "yardstick"}
OPTIONAL_ROUND_KEYS = {"mean_ratio": "mean_ratios", "process_overhead": "process_overheads"}
MIN_ROUND_COUNT = 4
CALIBRATION_DIGEST = hashlib.sha256(Path(__file__).with_name("calibration_model.py").read_text().encode()).hexdigest()[
    :12
]


class MissingBaselineError(InputError):
    """The file is valid JSON, but the latency gate did not write it."""


@dataclass(frozen=True)
class BenchmarkRecord:
    description: str
    rounds: list[Round]


@dataclass(frozen=True)
class Baseline:
    settings: dict[str, str]
    benchmarks: dict[str, BenchmarkRecord]
    torch_version: str
    from_comparison: bool = False  # if so, it is a baseline only when the user names it

    def as_json(self) -> dict[str, Any]:
        return {
            KEY: {
                "format_version": FORMAT_VERSION,
                "settings": {key: self.settings[name] for name, key in SETTING_KEYS.items()},
                "benchmarks": {name: _serialize_record(record) for name, record in self.benchmarks.items()},
                "torch": self.torch_version,
                "compared": self.from_comparison,
            }
        }

    def write(self, path: Path) -> None:
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(self.as_json(), indent=1))

    def describe_mismatch(self, settings: dict[str, str]) -> str | None:
        is_equal = {name: self.settings[name] == settings[name] for name in SETTING_KEYS}
        is_equal["subject"] = _resolve_subject(self.settings["subject"]) == _resolve_subject(settings["subject"])
        differences = [
            f"another {name}: {self.settings[name]}, and this run has {settings[name]}"
            for name in SETTING_KEYS
            if not is_equal[name]
        ]
        return "it was recorded with " + "; ".join(differences) if differences else None


def normalize_subject(spec: str) -> str:
    """`spec` with its file relative to the working directory if it is inside, so that a checkout can move."""
    resolved = Path(_resolve_subject(spec))
    return resolved.relative_to(Path.cwd()).as_posix() if resolved.is_relative_to(Path.cwd()) else spec


def _resolve_subject(spec: str) -> str:
    """One string for every way to write the same `--impl`."""
    file, suffix, function = spec.removesuffix(":load").rpartition(".py")
    if not suffix or function[:1] not in ("", ":"):
        return spec.removesuffix(":load")
    return f"{Path(file + suffix).expanduser().resolve()}{function}"


def read_baseline(path: Path, settings: dict[str, str] | None = None) -> Baseline:
    """With `settings`, raises InputError unless a run with those settings is comparable with the baseline."""
    serialized = read_json(path).get(KEY)
    if serialized is None:
        raise MissingBaselineError(f"{path}: not a baseline of the latency gate; it has no {KEY!r}")
    try:
        if serialized["format_version"] != FORMAT_VERSION:
            raise InputError(
                f"{path}: has format version {serialized['format_version']!r}, and this verify-llama reads "
                f"{FORMAT_VERSION}; record a new baseline"
            )
        baseline = Baseline(
            {name: str(serialized["settings"][key]) for name, key in SETTING_KEYS.items()},
            {name: _deserialize_record(record) for name, record in serialized["benchmarks"].items()},
            serialized["torch"],
            serialized["compared"],
        )
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{path}: is damaged ({type(error).__name__}: {error}); record it again") from None
    if settings and (mismatch := baseline.describe_mismatch(settings)):
        raise InputError(f"{path}: cannot be compared, as {mismatch}")
    return baseline


def _serialize_record(record: BenchmarkRecord) -> dict[str, Any]:
    columns = {key: [getattr(round_, field) for round_ in record.rounds] for field, key in OPTIONAL_ROUND_KEYS.items()}
    return {
        "about": record.description,
        "rounds": [[round_.ratio, round_.calibration_seconds] for round_ in record.rounds],
        **{key: values for key, values in columns.items() if None not in values},
    }


def _deserialize_record(serialized: dict[str, Any]) -> BenchmarkRecord:
    rounds = [Round(float(ratio), float(seconds)) for ratio, seconds in serialized["rounds"]]
    for field, key in OPTIONAL_ROUND_KEYS.items():
        if key in serialized:
            pairs = zip(rounds, serialized[key], strict=True)
            rounds = [round_._replace(**{field: float(value)}) for round_, value in pairs]
    values = [value for round_ in rounds for value in round_ if value is not None]
    if len(rounds) < MIN_ROUND_COUNT or not all(0 < value < math.inf for value in values):
        raise ValueError(f"a benchmark needs {MIN_ROUND_COUNT} rounds of positive numbers")
    return BenchmarkRecord(serialized["about"], rounds)
