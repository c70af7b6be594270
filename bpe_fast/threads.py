"""Kernels release the GIL, so these functions can run them on several cores with plain Python threads."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Generic, TypeVar, cast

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
    """Yield `function(item)` for each item, in order."""
    workers = thread_count(threads)
    if workers == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(workers) as executor:
        yield from map_in_order(executor, function, items, ahead=2 * workers + 2)


def run_on_threads(task: Callable[[Item], object], items: Sequence[Item], threads: int | None) -> None:
    """Call `task` on each item, in any order. The calling thread does its share of the work."""
    remaining = iter(items)
    stopped = threading.Event()

    def work() -> None:
        try:
            for item in remaining:
                if stopped.is_set():
                    break
                task(item)
        except BaseException:
            stopped.set()
            raise

    workers = min(thread_count(threads), len(items))
    if workers <= 1:
        work()
        return
    with ThreadPoolExecutor(workers) as executor:
        others = [executor.submit(work) for _ in range(workers - 1)]
        work()
    for other in others:
        other.result()


class lazy(Generic[Result]):
    """This property is built on first use, by one thread while the others wait.

    `functools.cached_property` has no lock from Python 3.12 on. In 3.11 a forked child may find it locked.
    """

    def __init__(self, build: Callable[[Any], Result]) -> None:
        self._build, self.__doc__ = build, build.__doc__
        self._unlock()
        os.register_at_fork(after_in_child=self._unlock)

    def __get__(self, instance: Any, owner: type | None = None) -> Result:
        if instance is None:
            return cast(Result, self)
        values, name = instance.__dict__, self._build.__name__
        with self._lock:
            if name not in values:
                values[name] = self._build(instance)
        return values[name]

    def _unlock(self) -> None:
        self._lock = threading.RLock()


class ObjectPool(Generic[Item]):
    """A pool lends each thread an object of its own, and keeps the object for the next borrower."""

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
        self.idle.append(item)  # an exception skips this, since it may have left the item half updated
