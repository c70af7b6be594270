"""Read files through fsspec, such as `s3://bucket/data`. Each store's own package retries its requests.

After a pass the store is listed again, which shows any change with one request for a whole folder.
"""

import contextlib
import glob
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import fsspec

from bese.errors import InputError
from bese.storage.stored_file import StoredFile, cause_of, name_of

# Stores have different names for what changes with an object's content.
VERSION_KEYS = ["size", "generation", "ETag", "etag", "blob_id", "sha", "CRC"]
VERSION_KEYS += ["mtime", "LastModified", "last_modified", "modificationTime", "modify", "created"]
MIN_READ_AHEAD = 1 << 16  # for a store that always reads ahead


@dataclass(frozen=True)
class StoredObject(StoredFile):
    source: str = field(repr=False)  # the URL whose listing had it

    remote = True

    def current_version(self, listings: dict[str, Any]) -> Hashable:
        if self.source not in listings:
            named, folders = list_objects(self.source)
            files = itertools.chain(named, *folders.values())
            listings[self.source] = {file.address: file.version for file in files}
        return listings[self.source].get(self.address)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        filesystem, path = fsspec.url_to_fs(self.address)
        # The readers ask for large ranges, so reading ahead would only fetch bytes twice.
        unbuffered = {"block_size": MIN_READ_AHEAD, "cache_type": "none"}
        options = unbuffered if self.seekable else {"block_size": 0}
        with filesystem.open(path, "rb", **options) as stream:
            yield stream


@dataclass(frozen=True)
class ChainedObject(StoredObject):
    """This file lies inside another, as in `zip://a.jsonl::s3://bucket/b.zip`, so seeking is slow."""

    seekable = False


def list_objects(url: str) -> tuple[list[StoredFile], dict[str, list[StoredFile]]]:
    """Return the objects that the URL matches, and the objects in each folder that it matches."""
    try:
        filesystem, path = fsspec.url_to_fs(url)
        filesystem.invalidate_cache()
        if "::" in url:
            entry = filesystem.info(path)
            return [ChainedObject(name_of(url), url, entry["size"], _version_of(entry), url)], {}
        is_pattern = glob.has_magic(path)
        matches = filesystem.glob(path, detail=True) if is_pattern else {path: filesystem.info(path)}
        if not matches:
            raise FileNotFoundError(url)
        named = {name: entry for name, entry in matches.items() if entry["type"] != "directory"}
        folders = {name: filesystem.find(name, detail=True) for name in sorted(matches.keys() - named.keys())}
    except Exception as error:  # Each store has its own exceptions.
        raise InputError(
            f"{name_of(url)}: cannot open it: {cause_of(error)}. Check the URL and your access."
        ) from None

    def address_of(name: str) -> str:
        # The URL's own beginning may name a host, which the listing leaves out.
        host, found, _ = url.rpartition(path.strip("/"))
        return host + name.lstrip("/") if found else filesystem.unstrip_protocol(name)

    def as_files(entries: dict[str, Any]) -> list[StoredFile]:
        return [
            StoredObject(name_of(address_of(name)), address_of(name), entry["size"], _version_of(entry), url)
            for name, entry in entries.items()
        ]

    inside = {name_of(address_of(name)): as_files(entries) for name, entries in folders.items()}
    return as_files(named), inside


def _version_of(entry: dict[str, Any]) -> tuple[str, ...]:
    return tuple(str(entry.get(key)) for key in VERSION_KEYS)
