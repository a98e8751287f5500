import itertools
from types import SimpleNamespace

from verify_llama import progress


def test_redirected_log_gets_plain_lines_across_short_loops(monkeypatch, capsys):
    clock = itertools.count(1, 4)  # each reading is 4 s later
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(progress, "_last_line_time", None)
    assert list(progress.track_progress("ab", "reading")) == ["a", "b"]
    assert capsys.readouterr().err == ""
    progress.start_progress_clock()
    for _ in range(4):
        list(progress.track_progress("ab", "reading"))
    log = capsys.readouterr().err
    assert [line[:8] for line in log.splitlines()] == ["reading:"] * 2 and "1/2" in log and "\r" not in log
