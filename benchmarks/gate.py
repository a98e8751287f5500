"""Measures the latency gate itself: its false positive rate, and its detection rate for a slowdown.

    python benchmarks/gate.py record runs/ --runs 5 [--impl transformers] [--neighbour]
    python benchmarks/gate.py report runs/

`record` makes live runs of perf/, each in a new process. `report` takes every ordered pair of one subject's
runs as a baseline and a later run, and applies the gate's decision to rounds resampled from the later one.
A slowdown multiplies the subject's recorded times, so the rates are estimates from resampling.
"""

import argparse
import json
import multiprocessing
import random
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import numpy as np
from pytest_benchmark.utils import parse_compare_fail

from verify_llama.latency.baseline import Baseline, read_baseline
from verify_llama.latency.statistics import compare_with_baseline

ROOT = Path(__file__).resolve().parents[1]
SLOWDOWN, ROUNDS_IN_MEASUREMENT = 1.10, 5
THRESHOLD_RULE = "median:5%"


def generate_load(seed: int) -> None:
    """Alternates between idle and busy. When busy, it occupies the core and evicts the caches."""
    schedule, matrix, large = random.Random(seed), np.ones((96, 96)), np.ones(1 << 23)
    while True:
        time.sleep(schedule.uniform(0.5, 4))
        end = time.monotonic() + schedule.uniform(0.5, 6)
        while time.monotonic() < end:
            large += 1
            for _ in range(100):
                matrix @ matrix


@contextmanager
def start_background_load() -> Iterator[None]:
    """A process for each core, all on one schedule, so that the gate cannot move to an idle core."""
    seed, cores = random.getrandbits(32), multiprocessing.cpu_count()
    workers = [multiprocessing.Process(target=generate_load, args=(seed,), daemon=True) for _ in range(cores)]
    for worker in workers:
        worker.start()
    try:
        yield
    finally:
        for worker in workers:
            worker.kill()


def record_runs(directory: Path, impl: str, runs: int, busy: bool) -> None:
    command = [sys.executable, "-m", "pytest", "perf/", "-q", "--benchmark-only", f"--impl={impl}"]
    command += [f"--benchmark-storage={directory.resolve()}", f"--benchmark-save={'busy' if busy else 'quiet'}"]
    for _ in range(runs):
        with start_background_load() if busy else nullcontext():
            process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        if process.returncode:
            sys.exit(process.stdout + process.stderr)
        print(process.stdout.splitlines()[-1], flush=True)


@dataclass(frozen=True)
class LiveRun:
    busy: bool
    gate: Baseline
    medians: dict[str, float]

    @staticmethod
    def read(file: Path) -> "LiveRun":
        medians = {row["param"]: row["stats"]["median"] for row in json.loads(file.read_text())["benchmarks"]}
        return LiveRun(file.stem.endswith("busy"), read_baseline(file), medians)


def get_gate_verdict(before: LiveRun, now: LiveRun, name: str, factor: float, rng: random.Random) -> str:
    rounds = [
        round_._replace(ratio=round_.ratio * factor, mean_ratio=round_.mean_ratio and round_.mean_ratio * factor)
        for round_ in now.gate.benchmarks[name].rounds
    ]
    return compare_with_baseline(
        before.gate.benchmarks[name].rounds, lambda: rng.choices(rounds, k=ROUNDS_IN_MEASUREMENT)
    )[0]


def get_threshold_verdict(before: LiveRun, now: LiveRun, name: str, factor: float, rng: random.Random) -> str:
    medians = {"median": now.medians[name] * factor}, {"median": before.medians[name]}
    return "slower" if parse_compare_fail(THRESHOLD_RULE).fails(*medians) else "no slower"


def compute_failure_rates(pairs: list[tuple[LiveRun, LiveRun]], rule: str, draws: int) -> list[float]:
    """The fractions of runs that fail if unchanged, all slower and one slower; then of unjudged benchmarks."""
    get_verdict, rng = get_gate_verdict if rule == "gate" else get_threshold_verdict, random.Random(0)
    counts: Counter[str] = Counter()
    for before, now in pairs * draws:
        same, slow = ([get_verdict(before, now, name, f, rng) for name in now.medians] for f in (1, SLOWDOWN))
        counts["unchanged"] += (
            bool({"slower", "inconclusive"} & set(same)) or "no slower" not in same
        )  # judging nothing is an error
        counts["all"] += "slower" in slow
        counts["one"] += slow.count("slower") / len(slow)  # type: ignore[assignment]
        counts["noisy"] += same.count("too noisy") / len(same)  # type: ignore[assignment]
    return [counts[key] / (len(pairs) * draws) for key in ("unchanged", "all", "one", "noisy")]


def print_report(directory: Path, draws: int) -> None:
    subjects = defaultdict(list)
    for file in sorted(directory.rglob("*.json")):
        run = LiveRun.read(file)
        subjects[run.gate.settings["subject"]].append(run)
    if not subjects:
        sys.exit(f"{directory}: holds no runs; make some with `record`")
    print("| Subject | Machine | Pairs | Rule | Unchanged fails | All 10% slower | One 10% slower | Too noisy |")
    print("|---" * 8 + "|")
    for subject, runs in subjects.items():
        for machine, busy in (("quiet", False), ("background load", True)):
            pairs = [(a, b) for a, b in permutations(runs, 2) if (a.busy or b.busy) == busy]
            for rule, times in (("gate", draws), (THRESHOLD_RULE, 1)) if pairs else ():
                rates = " | ".join(f"{rate:.1%}" for rate in compute_failure_rates(pairs, rule, times))
                print(f"| {subject} | {machine} | {len(pairs)} | {rule} | {rates} |", flush=True)
    print(f"Estimated from {sum(map(len, subjects.values()))} live runs, resampled {draws} times for each pair.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["record", "report"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--impl", default="llama_impl")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--neighbour", action="store_true", help="record under intermittent background load")
    parser.add_argument("--draws", type=int, default=5, help="resamplings of each pair")
    arguments = parser.parse_args()
    if arguments.action == "record":
        record_runs(arguments.directory, arguments.impl, arguments.runs, arguments.neighbour)
    else:
        print_report(arguments.directory, arguments.draws)


if __name__ == "__main__":
    main()
