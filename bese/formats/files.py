"""Read and write small files, and lock folders, so that a failure is clear and leaves nothing half done."""

import fcntl
import json
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from types import NoneType
from typing import Any, BinaryIO, get_args, get_origin

from bese.errors import InputError

_locked_folders: set[int] = set()  # the descriptors through which this process holds folder locks


@contextmanager
def lock_folder(path: Path) -> Iterator[None]:
    """Make the folder if it is missing, and be its only writer until the block ends.

    The lock is the system's own, on the folder itself. It leaves no file, and it ends when its holder dies.
    """
    try:
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    except FileExistsError:
        raise InputError(f"{path}: it is a file. Give a folder to write into.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot use this folder: {error.strerror}. Give another one.") from None
    _locked_folders.add(descriptor)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"{path}: another export, run or download is writing there. Wait, or choose another folder."
            ) from None
        except OSError:  # Some network file systems have no locks, and work on them must still be possible.
            pass
        yield
    finally:
        if descriptor in _locked_folders:  # A forked child has emptied the set, and must not unlock.
            _locked_folders.remove(descriptor)
            with suppress(OSError):  # A child that was forked a moment ago may still have the descriptor.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _close_inherited_locks() -> None:
    """Close the locks in a forked child, which would otherwise keep them after its parent is killed."""
    while _locked_folders:
        os.close(_locked_folders.pop())


os.register_at_fork(after_in_child=_close_inherited_locks)


@contextmanager
def atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the name `path` only once it is written in full."""
    if path.exists() and not path.is_file():  # A pipe or /dev/stdout must be written to, not replaced.
        with path.open("wb") as stream:
            yield stream
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with unfinished.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def sync_folder(path: Path) -> None:
    """Put the folder's list of files on the disk, so that a new name survives a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems cannot.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse, before any long work, an output that could not be written or would replace an input."""
    if path.is_dir():
        raise InputError(f"{path}: it is a folder. Give a file to write.")
    if path.is_file() and any(source.is_file() and path.samefile(source) for source in inputs):
        raise InputError(f"{path}: it is also an input, which would be lost. Give another file to write.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not path.exists() and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"{path}: cannot write into {folder}. Give another file to write.")


def check_replaceable(path: Path, content: bytes | None = None, what: str = "it exists") -> None:
    """Refuse to replace a user's file, unless it is empty or holds `content` already.

    Call it unless the user gave --overwrite. `content` is None if it is not known yet.
    """
    size = path.stat().st_size if path.is_file() else 0
    if size and not (content and len(content) == size and read_file(path, "file") == content):
        raise InputError(
            f"{path}: {what}, and would be lost. Give another path, or --overwrite to replace it."
        )


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_writer(path) as stream:
        stream.write(content)


def read_file(path: Path, what: str) -> bytes:
    """Return the file's bytes; `what` names its role in the error."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot read the {what}: {error.strerror}. Check the path.") from None


def text_encoding(start: bytes, default: str = "utf-8") -> str:
    """Return the codec that a file's BOM names, which also drops the BOM. With no BOM, return `default`."""
    found = json.detect_encoding(start)
    # These three answers come from a BOM. The others are guesses.
    return found if found in ("utf-8-sig", "utf-16", "utf-32") else default


def parse_json_object(content: bytes) -> dict[str, Any]:
    """Parse a JSON object in UTF-8 or UTF-16, with or without a BOM. Raise ValueError with the cause."""
    try:
        parsed = json.loads(content)
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    if not isinstance(parsed, dict):
        raise ValueError("it is not a JSON object")
    return parsed


def typed_field(record: Any, key: str, kind: type) -> Any:
    """Return `record[key]`, or raise ValueError unless it is there and exactly of type `kind`."""
    if not isinstance(record, dict) or key not in record:
        raise ValueError(f'"{key}" is missing')
    if type(record[key]) is not kind:
        raise ValueError(f'"{key}" should be {kind.__name__}, not {type(record[key]).__name__}')
    return record[key]


def check_version(record: dict[str, Any], newest: int) -> None:
    """Raise ValueError unless this release can read the record's format version."""
    version = typed_field(record, "version", int)
    if not 1 <= version <= newest:
        raise ValueError(f"it has format version {version}, and this release of bese reads up to {newest}")


def build_entry(entry_type: Any, record: Any) -> Any:
    """Build a dataclass from parsed JSON, checking each field against its annotation."""
    values: dict[str, Any] = {}
    for member in fields(entry_type):
        optional = member.default is not MISSING or member.default_factory is not MISSING
        if optional and isinstance(record, dict) and member.name not in record:
            continue
        kind = get_args(member.type)[0] if NoneType in get_args(member.type) else member.type
        if kind is not member.type and isinstance(record, dict) and record.get(member.name, 0) is None:
            values[member.name] = None
            continue
        container, item_types = get_origin(kind), get_args(kind)
        json_type: Any = dict if is_dataclass(kind) else container or kind
        value = typed_field(record, member.name, json_type)
        if is_dataclass(kind):
            value = build_entry(kind, value)
        elif container is list and not is_dataclass(item_types[0]):
            if not all(type(item) is item_types[0] and item >= 0 for item in value):
                raise ValueError(f'"{member.name}" should hold {item_types[0].__name__}s from 0 on')
        elif container is list:
            value = [build_entry(item_types[0], item) for item in value]
        elif container is dict:
            value = {key: build_entry(item_types[1], item) for key, item in value.items()}
        elif json_type is int and value < 0:
            raise ValueError(f'"{member.name}" is negative')
        values[member.name] = value
    return entry_type(**values)
