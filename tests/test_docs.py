"""Runs the docs' snippets and commands, on a small generated model in place of each checkpoint."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from llama_impl.checkpoint import open_checkpoint
from tests.writers import write_meta
from verify_llama.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TAKE_MINUTES = ("selftest", "bench")  # so only their options are checked, as for the commands that need a server


def run_command(line, cli):
    words = shlex.split(line, comments=True)
    expected = int(found[1]) if (found := re.search(r"# exits (\d)", line)) else 0
    if words[0] == "verify-llama" and (words[1] in TAKE_MINUTES or {"--url", "--serve"} & set(words)):
        typer.main.get_command(app).commands[words[1]].make_context(words[1], words[2:])
    elif words[0] == "verify-llama":
        finished = cli(*words[1:])
        assert finished.status == expected, line + finished.out + finished.err
        return finished.out
    elif words[0] == "node":
        subprocess.run([shutil.which("node") or pytest.skip("needs Node.js"), *words[1:]], check=True)
    elif words[0] == "make":
        subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
    else:  # the suites, the benchmarks and torchrun have their own tests
        assert words[0] in ("pip", "pytest", "python", "torchrun"), line
        assert all(
            (ROOT / word).exists() for word in words if re.match(r"[a-z]+/\w*(\.py)?$", word) and word != "runs/"
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_and_commands(page, cli, shared_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    shutil.copytree(ROOT / "examples", "examples")
    for name in ("my-model", "HuggingFaceTB/SmolLM2-135M"):
        shutil.copytree(shared_model, name)
    write_meta(open_checkpoint(shared_model), tmp_path / "my-meta-model")
    printed = ""
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "python":
            file = Path(named[1] if (named := re.match(r"# (\w+\.py)\n", text)) else "snippet.py")
            file.write_text(text)
            runpy.run_path(file)
        elif language == "sh":
            printed = "".join(run_command(line, cli) or "" for line in text.splitlines())
        elif language == "text":  # what the commands before it print; digits vary with the processor
            assert re.sub(r"[\d. ]+", "", text) in re.sub(r"[\d. ]+", "", printed)
        elif language == "diff":
            file, old, new = re.fullmatch(r"--- (.*)\n-(.*)\n\+(.*)\n", text).groups()
            Path(file).write_text(Path(file).read_text().replace(old, new))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        assert not heading or re.search(rf"^#+ {heading.replace('-', '.')}$", file.read_text(), re.M | re.I), heading
