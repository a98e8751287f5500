"""Progress of long loops: a bar in a terminal, and an occasional line in a redirected log."""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

BAR_DELAY_SECONDS, LOG_INTERVAL_SECONDS = 2.0, 20.0

Item = TypeVar("Item")
_last_line_time: float | None = None


def start_progress_clock() -> None:
    """Measure the interval between lines from now on, so that a command of many short loops also logs progress."""
    global _last_line_time
    _last_line_time = time.monotonic()


def track_progress(
    items: Iterable[Item], description: str, unit: str = "it", total: int | None = None
) -> Iterator[Item]:
    from tqdm import tqdm

    total = len(items) if isinstance(items, Sized) else total
    if sys.stderr is None or sys.stderr.isatty():
        yield from tqdm(items, description, total, False, unit=unit, delay=BAR_DELAY_SECONDS, disable=not sys.stderr)
        return
    global _last_line_time
    start = last_line_time = time.monotonic()
    for completed_count, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - (_last_line_time or last_line_time) >= LOG_INTERVAL_SECONDS:
            line = tqdm.format_meter(completed_count, total, now - start, ncols=0, prefix=description, unit=unit)
            print(line, file=sys.stderr, flush=True)
            last_line_time, _last_line_time = now, _last_line_time and now
