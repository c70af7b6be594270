"""Running kernels on several cores."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def thread_count(threads: int | None) -> int:
    """Return `threads`, or with None as many as this process has cores."""
    if threads is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    return threads


def map_in_order(
    executor: Executor, function: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Iterator[Result]:
    """Map as `executor.map` does, but with at most `ahead` items in flight, so memory stays bounded."""
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def map_on_threads(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None
) -> Iterator[Result]:
    workers = thread_count(threads)
    if workers == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(workers) as executor:
        yield from map_in_order(executor, function, items, ahead=2 * workers + 2)


def share_work(task: Callable[[Item], object], items: Sequence[Item], threads: int | None) -> None:
    """Call `task` on each item. With no results to wait for, the caller is one of the threads."""
    remaining = iter(items)

    def work() -> None:
        try:
            for item in remaining:
                task(item)
        finally:
            deque(remaining, maxlen=0)  # after a failure, leave nothing for the others

    workers = min(thread_count(threads), len(items))
    if workers <= 1:
        return work()
    with ThreadPoolExecutor(workers) as executor:
        others = [executor.submit(work) for _ in range(workers - 1)]
        work()
    for other in others:
        other.result()


class Lender(Generic[Item]):
    """It lends each thread an object of its own, and keeps it for the next borrower."""

    def __init__(self, make: Callable[[], Item]) -> None:
        self._make = make
        self.idle: list[Item] = []

    @contextmanager
    def borrow(self) -> Iterator[Item]:
        try:
            item = self.idle.pop()
        except IndexError:
            item = self._make()
        yield item
        self.idle.append(item)  # not after an exception, which may have left it half updated
