"""`verify-llama bench --base`: records a baseline from a commit, then compares the working tree with it.

Each tree runs `verify-llama bench` in a new process. Nothing is written into the repository.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from llama_impl.errors import InputError, read_json
from verify_llama.io import print_text
from verify_llama.latency.baseline import CALIBRATION_DIGEST, read_baseline
from verify_llama.report.model import EXIT_STATUS
from verify_llama.report.text import escape_control_characters

TRAILER = "Accept-Slowdown"
# Runs the command line, and writes the files of all imported modules to argv[1]. It uses only the documented
# interface, since a repository that contains the harness runs the version in each tree.
LAUNCHER = """
import atexit, inspect, json, runpy, sys
def write_module_files(path=sys.argv.pop(1)):
    files = [inspect.getattr_static(module, "__file__", None) for module in list(sys.modules.values())]
    with open(path, "w") as output:
        json.dump([file for file in files if isinstance(file, str)], output)
atexit.register(write_module_files)
runpy.run_module("verify_llama", run_name="__main__")
"""


class NoBaselineError(Exception):
    """The base commit gave no usable baseline. The message says why."""


@dataclass(frozen=True)
class TreeRunner:
    root: Path  # of the working tree
    temporary_directory: Path
    options: list[str]

    def run_bench(self, tree: Path, *options: str) -> tuple[int, str]:
        """The exit status and the report, with `tree` in place of the working tree."""
        directory = tree / Path.cwd().relative_to(self.root)
        directory.mkdir(parents=True, exist_ok=True)
        # The tree precedes an editable install, which points at the working tree.
        entries = [Path(entry).resolve() for entry in sys.path]
        source_roots = [tree / entry.relative_to(self.root) for entry in entries if _is_source(entry, self.root)]
        search_path = os.pathsep.join(map(str, [*source_roots, tree, tree / "src", *entries]))
        self._module_list_file.unlink(missing_ok=True)
        process = subprocess.run(
            [sys.executable, "-c", LAUNCHER, self._module_list_file, "bench", *self.options, *options],
            cwd=directory,
            env=os.environ | {"PYTHONPATH": search_path, "PYTHONDONTWRITEBYTECODE": "1"},
            stdout=subprocess.PIPE,
            text=True,
        )
        print_text(process.stdout.rstrip())
        status = process.returncode if process.returncode in (0, 1) else EXIT_STATUS["inconclusive"]
        return status, process.stdout

    def require_imports_from(self, base_tree: Path) -> None:
        """Raises unless the last run timed the base commit's code, and none of the working tree's."""
        files = [Path(file).resolve() for file in read_json(self._module_list_file, list) if Path(file).is_absolute()]
        harness_root = Path(__file__).resolve().parents[2]
        harness_packages = [harness_root / name for name in ("verify_llama", "llama_impl", "oracles")]
        for file in files:
            is_installed_harness = harness_root != self.root and any(map(file.is_relative_to, harness_packages))
            if _is_source(file, self.root) and not file.is_relative_to(base_tree) and not is_installed_harness:
                raise NoBaselineError(f"the base commit imported {file} from the working tree")
        if not any(file.is_relative_to(base_tree) for file in files):
            raise NoBaselineError(f"the subject imports no file of {self.root}; name its adapter with --impl")

    @property
    def _module_list_file(self) -> Path:
        return self.temporary_directory / "modules.json"


def compare_with_commit(
    reference: str | None, impl: str, ckpt: str | None, dtype: str, device: str | None, require_baseline: bool = True
) -> int:
    """Returns the exit status. With no `reference`, the base is HEAD if files have changed, and otherwise HEAD^.

    A base that gives no baseline is an error with `require_baseline`. Otherwise the invariants alone decide.
    """
    default = "HEAD" if _run_git("status", "--porcelain", "--untracked-files=no") else "HEAD^"
    commit = _run_git("rev-parse", "--verify", "--end-of-options", f"{reference or default}^{{commit}}")
    if reference and commit is None:
        raise InputError(f"--base {reference}: no such commit in a git repository here; a shallow clone must fetch it")
    root = Path(_run_git("rev-parse", "--show-toplevel") or ".").resolve()
    adapter_file, function = re.split(r"(?<=\.py)(?=:\w+$|$)|$", impl, maxsplit=1)
    adapter = Path(adapter_file).expanduser().resolve() if adapter_file.endswith(".py") else None
    if adapter:  # relative inside the repository, so that each tree runs its own version
        impl = (os.path.relpath(adapter) if adapter.is_relative_to(root) else str(adapter)) + function
    if ckpt and Path(ckpt).expanduser().exists():
        ckpt = str(Path(ckpt).expanduser().resolve())
    values = {"impl": impl, "ckpt": ckpt, "dtype": dtype, "device": device}
    options = [f"--{name}={value}" for name, value in values.items() if value]

    with tempfile.TemporaryDirectory(prefix="latency-") as temporary_directory:
        runner = TreeRunner(root, Path(temporary_directory).resolve(), options)
        try:
            if commit is None:
                raise NoBaselineError("there is no base commit (a first commit, a shallow clone, or no repository)")
            trailers = _run_git("log", f"--format=%(trailers:key={TRAILER},valueonly)", f"{commit}..HEAD") or ""
            accepted_names = set(trailers.replace(",", " ").split())
            if "all" in accepted_names:
                require_baseline = False
                raise NoBaselineError(f"a commit since {commit[:12]} says '{TRAILER}: all'")
            return _compare_trees(runner, _export_commit(commit, runner, adapter), commit[:12], accepted_names)
        except NoBaselineError as error:
            if require_baseline:
                raise InputError(f"nothing was compared with {reference}: {error}") from None
            _print_status(f"{error}, so only the invariants are checked")
            status, _ = runner.run_bench(root)
            _print_status(f"NOTHING WAS COMPARED: {error}")
            return status


def _compare_trees(runner: TreeRunner, base_tree: Path, commit: str, accepted_names: set[str]) -> int:
    if accepted_names:
        _print_status(f"not compared, as a commit accepts their slowdown: {', '.join(sorted(accepted_names))}")
    failed_names = []
    # One process can be biased throughout, so a failure must repeat in two new processes.
    for attempt in range(2):
        file = runner.temporary_directory / f"baseline-{attempt}.json"
        _print_status(f"recording a baseline from {commit}")
        runner.run_bench(base_tree, f"--save={file}")
        if not file.exists():
            raise NoBaselineError(f"{commit} recorded no baseline")
        runner.require_imports_from(base_tree)
        try:
            baseline = read_baseline(file)
        except InputError:
            raise NoBaselineError(f"the format of baselines has changed since {commit}") from None
        if baseline.settings["calibration model"] != CALIBRATION_DIGEST:
            raise NoBaselineError(f"the calibration model has changed since {commit}")
        records = {name: record for name, record in baseline.benchmarks.items() if name not in accepted_names}
        replace(baseline, benchmarks=records).write(file)

        _print_status(f"comparing the working tree with {commit}")
        status, report = runner.run_bench(runner.root, *[f"--compare={file}"] * bool(records))
        if status == EXIT_STATUS["pass"]:
            return status
        failure_line = "".join(re.findall(r"^FAIL: (.*)", report, re.MULTILINE))
        failed_names.append(set(re.findall(r"(\S+) \(", failure_line)))
    if all(failed_names) and not set.intersection(*failed_names):
        print_text("PASS: nothing failed in both comparisons, so the failures were noise")
        return EXIT_STATUS["pass"]
    return status


def _export_commit(commit: str, runner: TreeRunner, adapter: Path | None) -> Path:
    """Checks `commit` out through a temporary index. Unlike `git archive`, that ignores export-ignore."""
    tree, index = runner.temporary_directory / "base", str(runner.temporary_directory / "index")
    for arguments in (["read-tree", commit], ["checkout-index", "--all", f"--prefix={tree}/"]):
        if _run_git("-C", str(runner.root), *arguments, GIT_INDEX_FILE=index) is None:
            raise NoBaselineError(f"git {arguments[0]} failed for {commit[:12]}")
    if adapter and adapter.is_file() and adapter.is_relative_to(runner.root):
        destination = tree / adapter.relative_to(runner.root)
        if not destination.exists():  # a new adapter can still time the old code
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(adapter, destination)
    return tree


def _is_source(path: Path, root: Path) -> bool:
    """Whether `path` is in the repository, and not in a Python environment that lies inside it."""
    prefixes = [Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix)]
    is_in_environment = any(prefix.is_relative_to(root) and path.is_relative_to(prefix / "lib") for prefix in prefixes)
    return path.is_relative_to(root) and not is_in_environment and "site-packages" not in path.parts


def _run_git(*arguments: str, **environment: str) -> str | None:
    """The output, or None if git fails."""
    try:
        process = subprocess.run(["git", *arguments], env=os.environ | environment, capture_output=True, text=True)
    except FileNotFoundError:
        raise InputError("--base needs git, which is not on PATH") from None
    return None if process.returncode else process.stdout.strip()


def _print_status(message: str) -> None:
    print_text(escape_control_characters(f"latency gate: {message}"))
