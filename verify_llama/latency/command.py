"""`verify-llama bench`, without `--base`."""

import sys
from contextlib import closing, redirect_stdout
from pathlib import Path

from llama_impl.errors import InputError
from verify_llama.io import expand_path, print_text, require_writable
from verify_llama.latency.baseline import read_baseline
from verify_llama.latency.context import BenchmarkContext
from verify_llama.latency.gate import Gate
from verify_llama.latency.invariants import INVARIANTS
from verify_llama.latency.timing import MeasurementOptions
from verify_llama.latency.workloads import WORKLOADS
from verify_llama.progress import track_progress
from verify_llama.report.model import EXIT_STATUS
from verify_llama.report.text import escape_control_characters
from verify_llama.subjects.executors.in_process import InProcessExecutor


def run_benchmarks(
    impl: str, ckpt: str | None, dtype: str, device: str | None, save: Path | None, compare: Path | None
) -> int:
    """Returns the exit status."""
    save, compare = (path and expand_path(path) for path in (save, compare))
    require_writable(save, compare, ckpt, impl.partition(":")[0])  # so a comparison never replaces its baseline
    with redirect_stdout(sys.stderr):  # keeps the subject's output out of the report
        context = BenchmarkContext(InProcessExecutor(impl, device), ckpt, dtype)
        with closing(Gate(context, read_baseline(compare, context.settings) if compare else None, compare)) as gate:
            for workload in track_progress(WORKLOADS, "timing"):
                gate.time_workload(workload, MeasurementOptions())
            for name in INVARIANTS:
                gate.check_invariant(name)
    verdict, lines = gate.get_verdict()[0], gate.format_summary()
    if save and verdict == "pass":
        if not gate.records:
            raise InputError(f"{save}: not written, as no benchmark could be timed ({gate.results[0]})")
        gate.to_baseline().write(save)
        lines.append(f"Recorded this run in {save}.")
    elif save:
        lines.append(f"Did not write {save}, as the run did not pass.")
    print_text(escape_control_characters("\n".join(lines)))
    return EXIT_STATUS[verdict]
