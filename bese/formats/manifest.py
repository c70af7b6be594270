"""`manifest.json`: what a shard folder holds. It is written last, so its presence means "complete"."""

import json
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

from bese.errors import InputError
from bese.formats.files import check_version, parse_json_object, read_file, typed_field
from bese.formats.shard import SPLITS

MANIFEST_NAME = "manifest.json"
MANIFEST_FORMAT = "bese-shards"
MANIFEST_VERSION = 1


@dataclass(frozen=True)
class ShardEntry:
    file: str
    tokens: int
    crc32: int  # of the bytes after the header


@dataclass(frozen=True)
class SplitEntry:
    documents: int
    tokens: int  # with each document's BOS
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

    def to_json(self) -> bytes:
        record = {"format": MANIFEST_FORMAT, "version": MANIFEST_VERSION, **asdict(self)}
        return json.dumps(record, indent=2).encode() + b"\n"

    def file_names(self) -> list[str]:
        """Every file of the export but the manifest itself."""
        shards = [shard.file for split in self.splits.values() for shard in split.shards]
        return [self.tokenizer.file, self.byte_table.file, *shards]


def is_export(folder: Path) -> bool:
    """Other programs write a manifest.json too. One that cannot be parsed is taken for ours, and damaged."""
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
            if Path(name).name != name or name in ("", "..") or not name.isprintable():
                raise ValueError(f"{name!r} is not a plain file name")
    except ValueError as error:
        raise InputError(f"{path}: cannot use this manifest: {error}. Copy or export it again.") from None
    return manifest


def build_entry(entry_type: Any, record: Any) -> Any:
    """Build a dataclass from parsed JSON, checking each field against its annotation."""
    values = {}
    for member in fields(entry_type):
        optional = member.default is not MISSING or member.default_factory is not MISSING
        if optional and isinstance(record, dict) and member.name not in record:
            continue
        container, item_types = get_origin(member.type), get_args(member.type)
        json_type: Any = dict if is_dataclass(member.type) else container or member.type
        value = typed_field(record, member.name, json_type)
        if is_dataclass(member.type):
            value = build_entry(member.type, value)
        elif container is list:
            value = [build_entry(item_types[0], item) for item in value]
        elif container is dict:
            value = {key: build_entry(item_types[1], item) for key, item in value.items()}
        elif json_type is int and value < 0:
            raise ValueError(f'"{member.name}" is negative')
        values[member.name] = value
    return entry_type(**values)
