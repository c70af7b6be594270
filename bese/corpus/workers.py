"""`Workers` hides threads or a Dask cluster behind one `map`, so that both run the same code."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from bese.corpus.chunks import CHUNK_BYTES, REMOTE_CHUNK_BYTES
from bese.errors import InputError, check_count
from bpe_fast.threads import Item, Result, map_in_order, thread_count


@dataclass(frozen=True)
class Workers:
    executor: Executor
    count: Callable[[], int]  # It returns the number of threads, which may change on a cluster.
    chunk_bytes: int = CHUNK_BYTES
    is_cluster: bool = False
    send: Callable[[Any], Any] = lambda function: function  # A cluster gets it once, not with each task.
    share: float = 1  # of the threads, if several maps run side by side

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield results in order, with few enough in flight that memory does not depend on the corpus."""
        count = round(self.count() * self.share)
        waiting = count if self.is_cluster else min(count, 4)  # Queued tasks hide delay but cost memory.
        return map_in_order(self.executor, self.send(function), items, ahead=count + waiting + 2)


@contextlib.contextmanager
def start_workers(threads: int | None, scheduler: str | None = None) -> Iterator[Workers]:
    check_count("threads", threads, least=1)
    if scheduler is not None:
        from bese.corpus.cluster import join_cluster

        if not isinstance(scheduler, str) and not hasattr(scheduler, "scheduler_address"):  # a Dask cluster
            raise InputError(f"scheduler is {scheduler!r}. Give an address such as 'tcp://host:8786'.")
        with join_cluster(scheduler) as cluster:
            yield Workers(
                cluster, cluster.count_threads, REMOTE_CHUNK_BYTES, is_cluster=True, send=cluster.send
            )
        return
    count = thread_count(threads)
    executor = ThreadPoolExecutor(count)
    try:
        yield Workers(executor, lambda: count)
    finally:
        executor.shutdown(cancel_futures=True)
