"""One report, in a terminal, as JSON, and in a real browser."""

import json
import shlex
import shutil
import subprocess

import pytest

import verify_llama
from verify_llama import InputError, Limits, Report
from verify_llama.report.terminal import print_report
from verify_llama.selftest.layer_mutants import with_layer_fault
from verify_llama.selftest.results import Result, Summary

HOSTILE = "<img src=x onerror=\"document.title='ran'\"> [bold]\x1b[2J"


@pytest.fixture(scope="module")
def report(shared_model):
    report = verify_llama.check(with_layer_fault("ffn", -1), shared_model, limits=Limits(max_len=30))
    report.subject = report.findings[0].traceback = report.settings["checkpoint"] = HOSTILE
    report.findings[0].reproduce = shlex.join(["verify-llama", "check", "--impl", "a long directory/" * 12])
    report.skip(HOSTILE, HOSTILE)
    return report


def test_the_terminal_fits_80_columns_and_escapes_control_characters(report, capsys):
    print_report(report)
    out = capsys.readouterr().out
    assert max(map(len, out.splitlines())) <= 80 and "\x1b" not in out and "[bold]\\x1b[2J" in out
    pasted = out.split("  reproduce\n")[1].split("\n\n")[0].replace("verify-llama", "printf '%s\\n'", 1)
    words = subprocess.run(["sh", "-c", pasted], capture_output=True, text=True).stdout.splitlines()
    assert words == shlex.split(report.findings[0].reproduce)[1:]


def test_json_has_the_documented_keys_and_opens_whole(report, tmp_path):
    report.write_json(tmp_path / "report.json")
    data = json.loads((tmp_path / "report.json").read_text())
    assert (data["schema_version"], data["verdict"]) == (1, "fail") and data["not_checked"]
    assert data["findings"][0].keys() >= {"block", "layer", "cause", "observed", "allowed", "reproduce"}
    assert Report.read_json(tmp_path / "report.json") == report


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.pop("checks"), "has no key 'checks'"),
        (lambda data: data.update(findings=3), "findings has the wrong type"),
        (lambda data: data["checks"].insert(0, "text"), r"checks\[0\] must be an object"),
        (lambda data: data["findings"][0].update(shown_by=[1]), r"findings\[0\].shown_by"),
        (lambda data: data.update(schema_version=2), "schema_version 1"),
    ],
)
def test_malformed_report_gives_one_error(report, tmp_path, change, message):
    change(data := report.to_dict())
    (tmp_path / "report.json").write_text(json.dumps(data))
    with pytest.raises(InputError, match=f"report.json: .*{message}"):
        Report.read_json(tmp_path / "report.json")


def test_an_empty_report_is_inconclusive():
    assert Report("nothing").exit_status == 2


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        pytest.skip("no Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.mark.parametrize(("scheme", "width"), [("light", 1000), ("dark", 360)])
def test_the_page(report, browser, tmp_path, scheme, width):
    report.write_html(tmp_path / "report.html")
    page, requests = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 700}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    assert len(requests) == 1 and page.locator("img, script").count() == 0
    assert page.inner_text("h1").startswith("FAIL <img") and page.locator("h2").first.inner_text().startswith("ffn")
    failed = sum(not check.passed for check in report.checks)
    assert page.locator("table .cell").count() == len(report.checks)
    assert page.locator("table .cell", has_text="\N{MULTIPLICATION SIGN}").count() == failed  # not by color alone
    assert page.locator("#stages [class*=beyond]").get_attribute("title").startswith("layers.1.ffn")
    assert page.locator("figure rect.over").count() > 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (background == "rgb(255, 255, 255)") == (scheme == "light")


def test_the_selftests_page(browser, tmp_path):
    missed = Result("relu", "float32", 0, True, False, ("ffn", None, None), "pass", [], 0.5, "ffn", {"atol": False})
    Summary([missed], "cpu").write(None, tmp_path / "selftest.html")
    page = browser.new_page()
    page.goto((tmp_path / "selftest.html").as_uri())
    assert page.inner_text("h1") == "FAIL selftest" and "missed: relu" in page.inner_text("body")
