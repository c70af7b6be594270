"""`manifest.json` says what a shard folder holds. It is written last, so its presence means "complete".

Version 2 adds `layout`, and the files beside each shard. An export that needs neither still has version 1.
"""

import json
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_origin

from bese.errors import InputError
from bese.formats.files import check_version, parse_json_object, read_file, typed_field
from bese.formats.shard import SPLITS

MANIFEST_NAME = "manifest.json"
MANIFEST_FORMAT = "bese-shards"
MANIFEST_VERSION = 2


@dataclass(frozen=True)
class CompanionEntry:
    """This describes a shard's index or sidecar."""

    file: str
    size: int  # in bytes, of what was appended after the header
    crc32: int  # of those bytes


@dataclass(frozen=True)
class ShardEntry:
    file: str
    tokens: int
    crc32: int  # of the bytes after the header
    index: CompanionEntry | None = None
    sidecar: CompanionEntry | None = None
    metadata: str | None = None

    def file_names(self) -> list[str]:
        companions = [entry.file for entry in (self.index, self.sidecar) if entry]
        return [self.file, *companions, *([self.metadata] if self.metadata else [])]


@dataclass(frozen=True)
class SplitEntry:
    documents: int
    tokens: int  # with each document's marks
    source_bytes: int
    shards: list[ShardEntry]


@dataclass(frozen=True)
class TokenizerEntry:
    file: str
    sha256: str
    description: str
    vocab_size: int
    bos_id: int
    lossless: bool


@dataclass(frozen=True)
class TableEntry:
    file: str
    sha256: str


@dataclass(frozen=True)
class LayoutEntry:
    shard_format: str = "golf"
    id_type: str = "uint16"
    eos_id: int | None = None  # closes each document
    sidecars: bool = False  # If True, only the sidecars can count the source's bytes.


@dataclass(frozen=True)
class Manifest:
    prefix: str
    tokenizer: TokenizerEntry
    byte_table: TableEntry
    reader: dict  # the options that turned the corpus into documents, so that verify reads it alike
    splits: dict[str, SplitEntry]
    lossy_source: str = ""  # a lossy tokenizer that the text came through before this one, if any
    settings: dict = field(default_factory=dict)  # the export's other arguments
    source_digest: str = ""  # of the documents' hashes, in order
    skipped_records: int = 0
    unknown_tokens: int = 0
    whole_corpus: bool = True  # False if a token budget ended the export
    dropped_bytes: int | None = None  # of the source, that left no token behind
    layout: LayoutEntry | None = None

    def to_json(self) -> bytes:
        entries = asdict(
            self, dict_factory=lambda items: {key: item for key, item in items if item is not None}
        )
        record = {"format": MANIFEST_FORMAT, "version": MANIFEST_VERSION if self.layout else 1, **entries}
        return json.dumps(record, indent=2).encode() + b"\n"

    def all_shards(self) -> list[ShardEntry]:
        return [shard for split in self.splits.values() for shard in split.shards]

    def file_names(self) -> list[str]:
        """List every file of the export but the manifest itself."""
        shard_files = [name for shard in self.all_shards() for name in shard.file_names()]
        return [self.tokenizer.file, self.byte_table.file, *shard_files]


def is_export(folder: Path) -> bool:
    """Return True if `bese export` wrote the folder's manifest.json, or if that file is damaged."""
    if not (folder / MANIFEST_NAME).exists():
        return False
    content = read_file(folder / MANIFEST_NAME, "manifest")
    try:
        return parse_json_object(content).get("format") == MANIFEST_FORMAT
    except ValueError:
        return True


def find_manifest(folder: Path) -> Manifest | None:
    return load_manifest(folder) if is_export(folder) else None


def load_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_NAME
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder. Give the folder that `bese export` wrote.")
    if not path.exists():
        raise InputError(
            f"{folder}: no {MANIFEST_NAME}, so this is not a finished export. Run `bese export`."
        )
    return read_manifest(path)


def read_manifest(path: Path) -> Manifest:
    content = read_file(path, "manifest")
    try:
        record = parse_json_object(content)
        if record.get("format") != MANIFEST_FORMAT:
            raise ValueError("`bese export` did not write it")
        check_version(record, MANIFEST_VERSION)
        manifest = build_entry(Manifest, record)
        if sorted(manifest.splits) != sorted(SPLITS):
            raise ValueError('"splits" must hold "val" and "train"')
        for name in manifest.file_names():
            # --overwrite deletes these files, so none may lie outside the folder.
            plain = name.rpartition("/")[2]
            if (
                name not in (plain, *(f"{split}/{plain}" for split in SPLITS))
                or plain in ("", ".", "..")
                or not name.isprintable()
            ):
                raise ValueError(f"{name!r} is not a plain file name")
    except ValueError as error:
        raise InputError(f"{path}: cannot use this manifest: {error}. Copy or export it again.") from None
    return manifest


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
        elif container is list:
            value = [build_entry(item_types[0], item) for item in value]
        elif container is dict:
            value = {key: build_entry(item_types[1], item) for key, item in value.items()}
        elif json_type is int and value < 0:
            raise ValueError(f'"{member.name}" is negative')
        values[member.name] = value
    return entry_type(**values)
