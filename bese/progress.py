"""Long tasks report their progress here. Nothing is shown unless a caller sets `display`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Advance = Callable[[int], None]  # It takes the amount done so far.
Display = Callable[[str, int | None, str], AbstractContextManager[Advance]]

display: Display | None = None


@contextmanager
def task(label: str | None, total: int | None, unit: str = "bytes") -> Iterator[Advance]:
    if display is None or label is None:
        yield lambda done: None
    else:
        with display(label, total, unit) as advance:
            yield advance
