"""Files that fsspec reads, such as `s3://bucket/data`. Each store's own package retries its requests."""

import contextlib
import datetime
import glob
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import fsspec

from bese.corpus.storage import SeekableReader, StoredFile, cause_of
from bese.errors import InputError

# Stores have different names for what changes with an object's content. The most exact come first.
VERSION_KEYS = ["generation", "ETag", "etag", "blob_id", "sha"]
VERSION_KEYS += ["mtime", "LastModified", "last_modified", "modificationTime", "modify", "created"]
LEAST_READ_AHEAD = 1 << 16  # for a store that always reads ahead


@dataclass(frozen=True)
class StoredObject(StoredFile):
    version: tuple[tuple[str, object], ...]

    remote = True

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        filesystem, path = _connect(self.address)
        # The readers ask for large ranges, so reading ahead would only fetch bytes twice.
        with filesystem.open(path, "rb", block_size=LEAST_READ_AHEAD, cache_type="none") as stream:
            yield _CheckedReader(self, stream, filesystem, path)

    def check_version(self, filesystem: Any, path: str) -> None:
        filesystem.invalidate_cache(path)
        filesystem.dircache.clear()  # Some stores answer `info` from the folder's cached listing.
        try:
            entry = filesystem.info(path)
        except FileNotFoundError:
            raise self.changed_error("was moved or removed") from None
        now = dict(_version_of(entry))
        comparisons = [now[key] == value for key, value in self.version if key in now]
        if entry["size"] != self.size or not all(comparisons[:1]):
            raise self.changed_error()


@dataclass(frozen=True)
class ChainedObject(StoredObject):
    """A file inside another, such as `zip://a.jsonl::s3://bucket/b.zip`, in which seeking is slow."""

    seekable = False


class _CheckedReader(SeekableReader):
    """Asks the store for the object's version after each read."""

    def __init__(self, file: StoredObject, stream: Any, filesystem: Any, path: str) -> None:
        super().__init__(file.size or 0)
        self._file, self._stream, self._filesystem, self._path = file, stream, filesystem, path

    def readinto(self, buffer: Any) -> int:
        if self._file.size is not None and self._position >= self._file.size:
            return 0
        try:
            if self._file.seekable:
                self._stream.seek(self._position)
            block = self._stream.read(len(buffer))
        finally:  # A change is also the true cause of a read that it made fail.
            self._file.check_version(self._filesystem, self._path)
        memoryview(buffer).cast("B")[: len(block)] = block
        self._position += len(block)
        return len(block)


def list_objects(url: str) -> tuple[list[StoredFile], dict[str, list[StoredFile]]]:
    """Return the objects that the URL names or matches, and those in each folder that it does."""
    try:
        filesystem, path = _connect(url)
        filesystem.invalidate_cache()
        if "::" in url:
            entry = filesystem.info(path)
            return [ChainedObject(url, url, entry["size"], _version_of(entry))], {}
        is_pattern = glob.has_magic(path)
        matches = filesystem.glob(path, detail=True) if is_pattern else {path: filesystem.info(path)}
        if not matches:
            raise FileNotFoundError(url)
        named = {name: entry for name, entry in matches.items() if entry["type"] != "directory"}
        folders = {name: filesystem.find(name, detail=True) for name in sorted(matches.keys() - named.keys())}
    except Exception as error:  # Each store has its own exceptions.
        raise InputError(
            f"{url}: cannot open it: {cause_of(error)}. Check the URL and your access."
        ) from None

    def address_of(name: str) -> str:
        # The URL's own beginning may name a host, which the listing leaves out.
        host, found, _ = url.rpartition(path.strip("/"))
        return host + name.lstrip("/") if found else filesystem.unstrip_protocol(name)

    def as_files(entries: dict[str, Any]) -> list[StoredFile]:
        return [
            StoredObject(address_of(name), address_of(name), entry["size"], _version_of(entry))
            for name, entry in entries.items()
        ]

    return as_files(named), {address_of(name): as_files(entries) for name, entries in folders.items()}


def _connect(url: str) -> tuple[Any, str]:
    outer, _, inner = url.rpartition("::")
    protocol = inner.partition("://")[0]
    if not outer or protocol not in ("http", "https"):
        return fsspec.url_to_fs(url)
    from bese.corpus.download import open_client, wire_form

    options = {protocol: {"get_client": open_client, "encoded": True}}
    return fsspec.url_to_fs(f"{outer}::{wire_form(inner)}", **options)


def _version_of(entry: dict[str, Any]) -> tuple[tuple[str, object], ...]:
    # A store may give one time as a number in a listing and as a date in `info`.
    values = {key: entry[key] for key in VERSION_KEYS if entry.get(key) is not None}
    return tuple(
        (key, value.timestamp() if isinstance(value, datetime.datetime) else value)
        for key, value in values.items()
    )
