"""Download a large file over HTTP, for a corpus and for `bese fetch`.

A request that fails is repeated. If a body breaks off, we ask for the rest of it. The timeout limits how long
the server may send nothing, and never the total time.
"""

import base64
import contextlib
import logging
import string
import time
import urllib.parse
import urllib.request
from collections.abc import Generator, Iterator, Mapping
from typing import Any, NamedTuple

import fsspec.config
import urllib3
from urllib3 import BaseHTTPResponse, exceptions

from bese.errors import InputError, visible

PIECE_BYTES = 1 << 20
SILENCE_SECONDS = 60
MAX_SILENCES = 2  # in a row, with no new byte between them
ATTEMPTS, FIRST_CONTACT_ATTEMPTS = 7, 5  # A mistyped address should fail sooner than a long transfer.
FIRST_WAIT_SECONDS = 0.5  # Each later wait is twice as long.
LONGEST_WAIT_SECONDS = 300  # that a server may ask for
MAX_REDIRECTS = 10
TEMPORARY_STATUSES = {408, 429, *range(500, 600)} - {501, 505}
BROKEN_CONNECTION = (exceptions.ProtocolError, exceptions.NewConnectionError, exceptions.ProxyError)

logger = logging.getLogger(__name__)


class HttpVersion(NamedTuple):
    """A response states these facts about the whole file."""

    size: int | None
    tag: str  # the ETag, or else the time of the last change, or else nothing

    @classmethod
    def of(cls, response: BaseHTTPResponse) -> "HttpVersion":
        headers = response.headers
        size = headers.get("Content-Range" if response.status == 206 else "Content-Length", "")
        size = "" if _is_encoded(response) else size.rpartition("/")[2]
        tag = headers.get("ETag") or headers.get("Last-Modified", "")
        return cls(int(size) if size.isdecimal() else None, tag.removeprefix("W/"))


class Piece(NamedTuple):
    offset: int  # This goes back to 0 if the server cannot send a range.
    content: bytes
    version: HttpVersion
    is_range: bool  # It came in answer to a request for the rest of the file.


class Download:
    """This class downloads one file. Messages call the file `name`."""

    def __init__(self, url: str, name: str, headers: Mapping[str, str] | None = None) -> None:
        self._url, self._name = url, name
        configured = fsspec.config.conf.get("http", {}).get("headers", {})
        self._headers = {"Accept-Encoding": "identity", **configured, **(headers or {})}

    def ask_version(self, attempts: int = FIRST_CONTACT_ATTEMPTS) -> HttpVersion:
        with self._explaining_failure():
            with contextlib.suppress(exceptions.TimeoutError), self._request("HEAD", {}, attempts) as head:
                if head.status < 400 or head.status in TEMPORARY_STATUSES:
                    self._check_status(head)
                    return HttpVersion.of(head)
            with self._request("GET", {}, attempts) as response:  # A signed URL allows only GET.
                self._check_status(response)
                return HttpVersion.of(response)

    def pieces(self, position: int = 0, size: int | None = None) -> Generator[Piece, None, None]:
        """Yield the file from `position` on. `size` is the length to expect if the server states none.

        Only failures with no progress between them count towards giving up.
        """
        furthest, failures, silences, may_resume = position, 0, 0, True
        with self._explaining_failure():
            while True:
                wanted = {"Range": f"bytes={position}-"} if position and may_resume else {}
                timed_out = False
                try:
                    with self._request("GET", wanted, ATTEMPTS) as response:
                        is_range = response.status == 206
                        fits = response.headers.get("Content-Range", "").startswith(f"bytes {position}-")
                        if wanted and (response.status == 416 or (is_range and not fits)):
                            may_resume = False  # The server cannot send this range, so ask for all of it.
                            continue
                        self._check_status(response)
                        position = position if wanted and is_range else 0
                        version = HttpVersion.of(response)
                        may_resume = may_resume and not _is_encoded(response)
                        for content in _read_body(response):
                            yield Piece(position, content, version, is_range)
                            position += len(content)
                    if position >= (version.size if version.size is not None else size or 0):
                        return
                except (exceptions.ProtocolError, exceptions.SSLError, exceptions.TimeoutError) as error:
                    timed_out = isinstance(error, exceptions.TimeoutError)
                if position > furthest:
                    furthest, failures, silences = position, 0, 0
                failures, silences = failures + 1, silences + timed_out
                if silences == MAX_SILENCES:
                    raise exceptions.TimeoutError
                if failures == ATTEMPTS:
                    raise self._failure(f"the connection keeps breaking after {furthest:,} bytes")
                cause = "the server fell silent" if timed_out else "the connection broke"
                self._wait(f"{cause} after {position:,} bytes", failures - 1)

    def _request(self, method: str, headers: dict[str, str], attempts: int) -> BaseHTTPResponse:
        """Return the first answer that is no passing failure, or else the last answer."""
        failures = 0
        while True:
            failures += 1
            try:
                response = _follow_redirects(method, self._url, self._headers | headers)
            except BROKEN_CONNECTION as error:
                if failures == attempts:
                    raise self._failure(_cause_of(error)) from None
                self._wait("the connection failed", failures)
                continue
            if response.status not in TEMPORARY_STATUSES or failures == attempts:
                return response
            response.close()
            asked = None
            with contextlib.suppress(exceptions.InvalidHeader):
                asked = urllib3.Retry().get_retry_after(response)
            self._wait(_describe_status(response), failures, asked or 0)

    def _wait(self, cause: str, failures: int, asked_seconds: float = 0) -> None:
        if asked_seconds > LONGEST_WAIT_SECONDS:
            raise InputError(
                f"{self._name}: {cause}, and asks for a wait of over {LONGEST_WAIT_SECONDS} s. Run the "
                "command again later."
            )
        seconds = max(FIRST_WAIT_SECONDS * 2 ** (failures - 1) if failures else 0, asked_seconds)
        logger.info(visible(f"{self._name}: {cause}; trying again in {round(seconds, 1):g} s"))
        time.sleep(seconds)

    def _check_status(self, response: BaseHTTPResponse) -> None:
        if response.status in (200, 203, 206):
            return
        if response.status in TEMPORARY_STATUSES:
            remedy = ". Run the command again later."
        elif response.status in (404, 410):
            remedy = ", so there is no such file. Check the URL."
        else:
            remedy = ". Check the URL and your access."
        raise InputError(f"{self._name}: {_describe_status(response)}{remedy}")

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except exceptions.TimeoutError:
            raise self._failure(f"the server sent nothing for {MAX_SILENCES * SILENCE_SECONDS:g} s") from None
        except (exceptions.LocationValueError, ValueError):  # Their messages may quote part of a password.
            raise self._failure("its address, its proxy's address or a header is malformed") from None
        except exceptions.HTTPError as error:
            raise self._failure(_cause_of(error)) from None

    def _failure(self, cause: str) -> InputError:
        return InputError(
            f"{self._name}: cannot download it: {cause}. Check the URL and the network, and run the command "
            "again."
        )


def _follow_redirects(method: str, url: str, headers: dict[str, str]) -> BaseHTTPResponse:
    for _ in range(MAX_REDIRECTS):
        parts = urllib.parse.urlsplit(url)
        headers = headers | _basic_auth(parts, "Authorization")
        response = _send(method, parts, headers)
        if not (location := response.get_redirect_location()):
            return response
        response.close()
        # http.client decodes a header as Latin-1, whatever bytes it holds.
        url = urllib.parse.urljoin(url, urllib.parse.quote(location, string.punctuation, "latin-1"))
        if _origin(urllib.parse.urlsplit(url)) != _origin(parts):
            private = urllib3.Retry().remove_headers_on_redirect
            headers = {name: value for name, value in headers.items() if name.lower() not in private}
    raise exceptions.HTTPError("it redirects too many times")


def _send(method: str, url: urllib.parse.SplitResult, headers: dict[str, str]) -> BaseHTTPResponse:
    """Send one request, through the environment's proxy if there is one.

    urllib3 would rewrite the path and the query, which breaks a signed URL, and would log them. So it sees
    only the host, and the connection adds the rest as it was typed.
    """
    manager = urllib3.PoolManager()
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme, proxies.get("all"))
    if proxy and not urllib.request.proxy_bypass(url.netloc.rpartition("@")[2]):
        parts = urllib.parse.urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        manager = urllib3.ProxyManager(
            _origin(parts), proxy_headers=_basic_auth(parts, "Proxy-Authorization")
        )
    target = (url.path or "/") + (f"?{url.query}" if url.query else "")
    target = urllib.parse.quote(target, safe=string.punctuation, errors="surrogateescape")
    pool: Any = manager.connection_from_url(_origin(url))

    class Connection(pool.ConnectionCls):
        def putrequest(self, method: str, root: str, **options: Any) -> None:
            super().putrequest(method, root.removesuffix("/") + target, **options)

    pool.ConnectionCls = Connection
    return manager.urlopen(
        method,
        f"{_origin(url)}/",
        headers=headers,
        redirect=False,
        retries=False,
        preload_content=False,
        timeout=SILENCE_SECONDS,
    )


def _origin(url: urllib.parse.SplitResult) -> str:
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}"


def _basic_auth(url: urllib.parse.SplitResult, header: str) -> dict[str, str]:
    """Return the header for a URL's user and password, if it has them."""
    if not url.username:
        return {}
    login = urllib.parse.unquote_to_bytes(f"{url.username}:{url.password or ''}")
    return {header: f"Basic {base64.b64encode(login).decode()}"}


def _read_body(response: Any) -> Iterator[bytes]:
    """Yield the body in large pieces. What has arrived before a failure is yielded too."""
    pending = bytearray()
    try:
        while content := response.read1(PIECE_BYTES, decode_content=True):
            pending += content
            if len(pending) >= PIECE_BYTES:
                yield bytes(pending)
                pending.clear()
    except exceptions.HTTPError:
        yield bytes(pending)
        raise
    yield bytes(pending)


def _is_encoded(response: BaseHTTPResponse) -> bool:
    """Return whether the server compressed the body. Its lengths and ranges then count other bytes."""
    return response.headers.get("Content-Encoding", "identity") not in ("identity", "")


def _describe_status(response: BaseHTTPResponse) -> str:
    return f"the server answers HTTP {response.status} {response.reason or ''}".rstrip()


def _cause_of(error: BaseException) -> str:
    """Return the system's own words, without urllib3's wrappers around them."""
    while inner := error.__cause__ or next((arg for arg in error.args if isinstance(arg, OSError)), None):
        error = inner
    return (getattr(error, "strerror", None) or str(error)).rstrip(".")
