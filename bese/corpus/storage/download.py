"""Download a large file over HTTP, for a corpus and for `bese fetch`.

aiohttp-retry repeats a request that fails. If a body breaks off, we ask for the rest of it. The timeout
limits how long the server may send nothing, and never the total time.
"""

import asyncio
import contextlib
import logging
import re
import string
import urllib.parse
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Generator, Mapping
from typing import Any, NamedTuple, TypeVar

import aiohttp
import aiohttp_retry
import fsspec
import yarl

from bese.corpus.storage.http_headers import (
    HttpVersion,
    describe_status,
    is_encoded,
    range_start,
    retry_after_seconds,
)
from bese.errors import InputError, visible

PIECE_BYTES = 1 << 20
SILENCE_SECONDS = 60
MAX_SILENCES = 2  # in a row, with no new byte between them
ATTEMPTS, FIRST_CONTACT_ATTEMPTS = 7, 5  # A mistyped address should fail sooner than a long transfer.
FIRST_WAIT_SECONDS = 0.5  # Each later wait is twice as long.
LONGEST_WAIT_SECONDS = 300  # that a server may ask for
TEMPORARY_STATUSES = {408, 429, *range(500, 600)} - {501, 505}

Result = TypeVar("Result")
logger = logging.getLogger(__name__)


class Piece(NamedTuple):
    offset: int  # This goes back to 0 if the server cannot send a range.
    content: bytes
    version: HttpVersion
    is_range: bool  # It came in answer to a request for the rest of the file.


class Backoff(aiohttp_retry.ExponentialRetry):
    """This policy waits as long as the server asks, or else twice as long as the last time."""

    def __init__(self, name: str, attempts: int) -> None:
        super().__init__(
            attempts,
            start_timeout=FIRST_WAIT_SECONDS / 2,
            statuses=TEMPORARY_STATUSES,
            exceptions={aiohttp.ClientOSError, aiohttp.ServerDisconnectedError},
            retry_all_server_errors=False,
        )
        self._name = name

    def get_timeout(self, attempt: int, response: aiohttp.ClientResponse | None = None) -> float:
        seconds, cause = super().get_timeout(attempt), "the connection failed"
        if response is not None:
            response.close()
            seconds, cause = max(seconds, retry_after_seconds(response)), describe_status(response)
        if seconds > LONGEST_WAIT_SECONDS:
            raise InputError(
                f"{self._name}: {cause}, and asks for a wait of {seconds:,.0f} s. Run the command again then."
            )
        logger.info(visible(f"{self._name}: {cause}; trying again in {round(seconds, 1):g} s"))
        return seconds


class Download:
    """This class downloads one file. Messages call the file `name`."""

    def __init__(
        self, url: str, name: str, headers: Mapping[str, str] | None = None, proxy: str | None = None
    ) -> None:
        self._url, self._name = url, name
        self._settings = fsspec.filesystem("http")  # It holds the event loop and the user's fsspec options.
        self._headers = {"Accept-Encoding": "identity", **self._settings.kwargs.get("headers", {})}
        self._headers |= headers or {}
        self._options = {"proxy": proxy} | self._settings.kwargs

    def ask_version(self, attempts: int = FIRST_CONTACT_ATTEMPTS) -> HttpVersion:
        async def ask() -> HttpVersion:
            with contextlib.suppress(TimeoutError):
                async with self._request("HEAD", {}, attempts) as response:
                    if response.ok or response.status in TEMPORARY_STATUSES:
                        self._check_status(response)
                        return HttpVersion.of(response)
            async with self._request("GET", {}, attempts) as response:  # A signed URL allows only GET.
                self._check_status(response)
                return HttpVersion.of(response)

        return self._run(ask())

    def pieces(self, start: int = 0, size: int | None = None) -> Generator[Piece, None, None]:
        """Yield the file from `start` on. `size` is the length to expect if the server states none."""
        pieces = self._receive(start, size)

        async def next_piece() -> Piece | None:
            return await anext(pieces, None)

        # A finalizer also runs at exit, while the event loop is still alive.
        close = weakref.finalize(self, _close_on, self._settings.loop, pieces)
        try:
            while piece := self._run(next_piece()):
                yield piece
        finally:
            close()

    async def _receive(self, position: int, size: int | None) -> AsyncGenerator[Piece, None]:
        """Yield pieces over as many requests as it takes. Only failures with no progress between count."""
        furthest, failures, silences, may_resume = position, 0, 0, True
        while True:
            wanted = {"Range": f"bytes={position}-"} if position and may_resume else {}
            try:
                async with self._request("GET", wanted, ATTEMPTS) as response:
                    is_range = response.status == 206
                    if wanted and (
                        response.status == 416 or (is_range and range_start(response) != position)
                    ):
                        may_resume = False  # The server cannot send this range, so ask for the whole file.
                        continue
                    self._check_status(response)
                    position = position if wanted and is_range else 0
                    version, may_resume = HttpVersion.of(response), may_resume and not is_encoded(response)
                    async for content in _read_body(response):
                        yield Piece(position, content, version, is_range)
                        position += len(content)
                if position >= (version.size if version.size is not None else size or 0):
                    return
                timed_out = False
            except (aiohttp.ClientPayloadError, TimeoutError) as error:
                timed_out = isinstance(error, TimeoutError)
            if position > furthest:
                furthest, failures, silences = position, 0, 0
            failures += 1
            if timed_out:
                silences += 1
            if silences == MAX_SILENCES:
                raise TimeoutError
            if failures == ATTEMPTS:
                raise aiohttp.ClientPayloadError(f"the connection keeps breaking after {furthest:,} bytes")
            cause = "the server fell silent" if timed_out else "the connection broke"
            logger.info(visible(f"{self._name}: {cause} after {position:,} bytes; asking for the rest"))
            await asyncio.sleep(FIRST_WAIT_SECONDS * 2 ** (failures - 2) if failures > 1 else 0)

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, headers: dict[str, str], attempts: int
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = yarl.URL(quote_url(self._url), encoded=True)
        options = self._options | {"headers": self._headers | headers}
        async with (
            await open_client(**self._settings.client_kwargs) as client,
            client.request(method, url, Backoff(self._name, attempts), **options) as response,
        ):
            yield response

    def _check_status(self, response: aiohttp.ClientResponse) -> None:
        if response.status in (200, 203, 206):
            return
        if response.status in TEMPORARY_STATUSES:
            remedy = ". Run the command again later."
        elif response.status in (404, 410):
            remedy = ", so there is no such file. Check the URL."
        else:
            remedy = ". Check the URL and your access."
        raise InputError(f"{self._name}: {describe_status(response)}{remedy}")

    def _run(self, work: Coroutine[Any, Any, Result]) -> Result:
        future = asyncio.run_coroutine_threadsafe(work, self._settings.loop)
        try:
            return future.result()
        except InputError:
            raise
        except TimeoutError:
            cause = f"the server sent nothing for {MAX_SILENCES * SILENCE_SECONDS:g} s"
        except (aiohttp.ClientError, ValueError) as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        finally:
            future.cancel()  # After Ctrl-C it is still running.
        raise InputError(
            f"{self._name}: cannot download it: {cause}. Check the URL and the network, and run the command "
            "again."
        )


async def open_client(**options: Any) -> aiohttp_retry.RetryClient:
    timeout = aiohttp.ClientTimeout(total=None, connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
    defaults: dict[str, Any] = {"timeout": timeout, "requote_redirect_url": False}
    return aiohttp_retry.RetryClient(retry_options=Backoff("HTTP", ATTEMPTS), **defaults | options)


def quote_url(url: str) -> str:
    """Return the URL as typed, apart from spaces and other characters that HTTP cannot carry."""
    scheme, _, rest = url.partition("://")
    host = re.split("[/?#]", rest)[0]
    origin = f"{scheme.lower()}://{host}" if host.isascii() else str(yarl.URL(f"{scheme}://{host}"))
    return origin + urllib.parse.quote(rest[len(host) :], safe=string.punctuation, errors="surrogateescape")


async def _read_body(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Yield the body in large pieces. What has arrived before a failure is yielded too."""
    pending = bytearray()
    try:
        async for content in response.content.iter_any():
            pending += content
            if len(pending) >= PIECE_BYTES:
                yield bytes(pending)
                pending.clear()
    except (aiohttp.ClientPayloadError, TimeoutError):
        yield bytes(pending)
        raise
    yield bytes(pending)


def _close_on(loop: asyncio.AbstractEventLoop, pieces: AsyncGenerator[Piece, None]) -> None:
    async def close() -> None:
        await pieces.aclose()

    with contextlib.suppress(RuntimeError, TimeoutError):  # A cancelled read is closing it already.
        asyncio.run_coroutine_threadsafe(close(), loop).result(timeout=1)
