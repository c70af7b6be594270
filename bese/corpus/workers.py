"""Threads or a Dask cluster behind one `map`, so that both run the same code."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from dataclasses import dataclass

from bese.corpus.chunks import CHUNK_BYTES, REMOTE_CHUNK_BYTES
from bese.errors import InputError, check_count
from bese.extras import require
from bpe_fast.threads import Item, Result, map_in_order, thread_count

CONNECT_SECONDS = 10

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workers:
    executor: Executor
    count: Callable[[], int]  # a cluster may grow or shrink
    chunk_bytes: int = CHUNK_BYTES

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Results in order, with few enough in flight that memory does not depend on the corpus."""
        return map_in_order(self.executor, function, items, ahead=2 * self.count() + 2)


@contextlib.contextmanager
def start_workers(threads: int | None, scheduler: str | None = None) -> Iterator[Workers]:
    check_count("threads", threads, least=1)
    if scheduler is not None:
        with _join_cluster(scheduler) as workers:
            yield workers
        return
    count = thread_count(threads)
    # The Python around each chunk holds the GIL, so many threads need larger chunks to keep out of its way.
    chunk_bytes = CHUNK_BYTES * min(max(count // 4, 1), 3)
    executor = ThreadPoolExecutor(count)
    try:
        yield Workers(executor, lambda: count, chunk_bytes)
    finally:
        executor.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _join_cluster(address: str) -> Iterator[Workers]:
    distributed = require("distributed", extra="cluster")
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{address}: no Dask scheduler answers: {error}. Start one with `dask scheduler`."
        ) from None
    with client:
        if not client.nthreads():
            logger.info(f"waiting for a worker to join {address}")
            client.wait_for_workers(1)
        try:
            yield Workers(
                client.get_executor(pure=False), lambda: sum(client.nthreads().values()), REMOTE_CHUNK_BYTES
            )
        except (distributed.KilledWorker, CancelledError) as error:
            raise InputError(
                f"{address}: the cluster lost a task ({type(error).__name__}). Check its scheduler and its "
                "workers' memory, then run the same command again."
            ) from None
