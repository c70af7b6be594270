"""`Cluster` runs tasks on Dask. Unlike Dask's own executor, it raises promptly if the scheduler dies."""

import asyncio
import concurrent.futures
import contextlib
import logging
import operator
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from bese.errors import InputError, visible
from bese.extras import require

ANSWER_SECONDS = 15  # for the scheduler to answer
POLL_SECONDS = 1
WORKER_SECONDS = 600  # for a first or a new worker to join
# Dask logs a traceback for each call that a lost scheduler breaks. We raise one error instead.
NOISY_LOGGERS = ("distributed.client", "distributed.core", "distributed.batched", "distributed.comm")

logger = logging.getLogger(__name__)


class Cluster(concurrent.futures.Executor):
    def __init__(self, client: Any, address: str, killed_worker: type[Exception]) -> None:
        self._client, self._address, self._killed_worker = client, address, killed_worker

    def count_threads(self) -> int:
        """Ask the scheduler, which also shows that it is alive. With no workers, wait for one."""
        began = None
        while not (threads := sum(self._ask_threads().values())):
            if began is None:
                began = time.monotonic()
                logger.info(visible(f"waiting for a worker to join {self._address}"))
            elif time.monotonic() - began > WORKER_SECONDS:
                raise InputError(
                    f"{self._address}: the cluster has had no worker for {WORKER_SECONDS:g} s. Start one "
                    "with `dask worker`, then run the same command again."
                )
            time.sleep(POLL_SECONDS)
        return threads

    def send(self, function: Callable[..., Any]) -> Any:
        """Return a stand-in for `submit`. It is a task's result, so Dask can make it again if it is lost."""
        import cloudpickle

        with self._explaining_failure(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(cloudpickle.loads, cloudpickle.dumps(function), pure=False)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if self._client.status != "running":
            raise self._lost_scheduler()
        with self._explaining_failure():
            future = self._client.submit(operator.call, function, *arguments, **keywords, pure=False)
            # The result is fetched as soon as it is ready, not when its turn comes.
            fetching = asyncio.run_coroutine_threadsafe(_await(future), self._client.loop.asyncio_loop)
        return _Task(self, fetching)

    def wait_for(self, fetching: concurrent.futures.Future[Any]) -> Any:
        """Return a task's result, and meanwhile check that the cluster can still give it."""
        while not concurrent.futures.wait([fetching], POLL_SECONDS).done and not fetching.cancelled():
            self.count_threads()
        with self._explaining_failure():
            return fetching.result()

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            self._ask_threads()  # A lost scheduler causes many kinds of error, so check for it first.
            if not isinstance(error, self._killed_worker | concurrent.futures.CancelledError):
                raise
            raise InputError(
                f"{self._address}: the cluster lost a task ({type(error).__name__}). Check its scheduler and "
                "its workers' memory, then run the same command again."
            ) from None

    def _ask_threads(self) -> dict[str, int]:
        if self._client.status == "running":
            with contextlib.suppress(OSError, AttributeError):  # A client that is closing has no `scheduler`.
                return self._client.nthreads(callback_timeout=ANSWER_SECONDS)
        raise self._lost_scheduler()

    def _lost_scheduler(self) -> InputError:
        return InputError(
            f"{self._address}: the Dask scheduler has stopped answering. Start it again, then run the same "
            "command to go on."
        )


class _Task:
    """This class has the two methods of a future that `map_in_order` calls."""

    def __init__(self, cluster: Cluster, fetching: concurrent.futures.Future[Any]) -> None:
        self._cluster, self._fetching = cluster, fetching

    def result(self) -> Any:
        return self._cluster.wait_for(self._fetching)

    def cancel(self) -> None:
        with contextlib.suppress(RuntimeError):  # The client's event loop may have ended.
            self._fetching.cancel()


async def _await(future: Any) -> Any:
    try:
        return await future
    finally:
        future.release()  # Dask's own `cancel` would wait for the scheduler.


@contextlib.contextmanager
def join_cluster(address: str) -> Iterator[Cluster]:
    distributed = require("distributed", extra="cluster")
    with _silenced(NOISY_LOGGERS):
        try:
            client = distributed.Client(address, timeout=ANSWER_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{address}: no Dask scheduler answers: {error}. Start one with `dask scheduler`."
            ) from None
        try:
            cluster = Cluster(client, address, distributed.KilledWorker)
            cluster.count_threads()
            yield cluster
        finally:
            with contextlib.suppress(OSError):
                client.close(timeout=ANSWER_SECONDS / 5)


@contextlib.contextmanager
def _silenced(names: tuple[str, ...]) -> Iterator[None]:
    levels = {name: logging.getLogger(name).level for name in names}
    try:
        for name in names:
            logging.getLogger(name).setLevel(logging.CRITICAL)
        yield
    finally:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
