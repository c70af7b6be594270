"""Show progress on stderr, as a bar on a terminal and as an occasional line in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from bese.errors import visible
from bese.progress import Advance

FIRST_LINE_SECONDS, LINE_SECONDS = 2, 10


@contextmanager
def show_progress(label: str, total: int | None, unit: str) -> Iterator[Advance]:
    label = visible(label)
    if not sys.stderr.isatty():
        yield _log_lines(label, total, unit)
        return
    from rich import progress
    from rich.console import Console

    amount = [progress.DownloadColumn(), progress.TransferSpeedColumn()]
    if unit != "bytes":
        amount = [progress.TextColumn(f"{{task.completed:,}} {unit}")] if total else []
    clock = progress.TimeRemainingColumn() if total else progress.TimeElapsedColumn()
    columns = progress.TextColumn("{task.description}", markup=False), progress.BarColumn(), *amount, clock
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, completed=done)


def _log_lines(label: str, total: int | None, unit: str) -> Advance:
    due = time.monotonic() + FIRST_LINE_SECONDS

    def advance(done: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + LINE_SECONDS
            share = f" of {total:,}" if total else ""
            print(f"{label}: {done:,}{share} {unit}", file=sys.stderr, flush=True)

    return advance
