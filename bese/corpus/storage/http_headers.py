"""Read what an HTTP response says about the file's version, its range, and when to try again."""

import email.utils
import re
import time
from typing import NamedTuple

import aiohttp


class HttpVersion(NamedTuple):
    """A response states these facts about the whole file."""

    size: int | None
    tag: str  # the ETag, or else the time of the last change, or else nothing

    @classmethod
    def of(cls, response: aiohttp.ClientResponse) -> "HttpVersion":
        headers = response.headers
        size = headers.get("Content-Range" if response.status == 206 else "Content-Length", "")
        size = "" if is_encoded(response) else size.rpartition("/")[2]
        tag = headers.get("ETag") or headers.get("Last-Modified", "")
        return cls(int(size) if size.isdecimal() else None, tag.removeprefix("W/"))

    def differs_from(self, other: "HttpVersion") -> bool:
        """Return whether a field that both responses state has two values."""
        return any(mine and theirs and mine != theirs for mine, theirs in zip(self, other, strict=True))


def describe_status(response: aiohttp.ClientResponse) -> str:
    return f"the server answers HTTP {response.status} {response.reason or ''}".rstrip()


def is_encoded(response: aiohttp.ClientResponse) -> bool:
    """Return whether the server compressed the body. Its lengths and ranges then count other bytes."""
    return response.headers.get("Content-Encoding", "identity") not in ("identity", "")


def range_start(response: aiohttp.ClientResponse) -> int | None:
    found = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
    return int(found[1]) if found else None


def retry_after_seconds(response: aiohttp.ClientResponse) -> float:
    """Read Retry-After, which holds either seconds or a date."""
    value = response.headers.get("Retry-After", "")
    if value.isdecimal():
        return float(value)
    date = email.utils.parsedate_tz(value)
    return email.utils.mktime_tz(date) - time.time() if date else 0
