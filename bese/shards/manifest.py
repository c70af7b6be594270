"""`manifest.json` says what a shard folder holds. It is written last, so its presence means "complete"."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from bese.errors import InputError
from bese.formats.files import build_entry, check_version, parse_json_object, read_file
from bese.formats.shard import SPLITS
from bese.legacy.manifest import upgrade_manifest

MANIFEST_NAME = "manifest.json"
MANIFEST_FORMAT = "bese-shards"
MANIFEST_VERSION = 3
# This file has an int64 for each training document: its source's number, and below that its own number there.
ORIGINS_NAME, ORIGINS_HEADER_BYTES, ORIGIN_BITS = "origins.npy", 128, 40
SPILL_NAME = "shuffle.spill"
VALIDATION_RULES = ("given", "first", "challenge", "shards", "named", "share")


@dataclass(frozen=True)
class CompanionEntry:
    """This describes a file that grows along with the shards, such as an index or a sidecar."""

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
class Selection:
    """A selection says which documents go where. `bese.corpus.selection` chooses and applies it."""

    validation: str  # the rule that chose it, one of VALIDATION_RULES
    heads: list[int]  # for each source, how many of its first documents are validation
    sections: bool = False  # Text files were cut into sections for that.
    # "drop" or "keep". The challenge's corpus stays as "published", and 0.2 left its exports "unchecked".
    leaks: str = "drop"
    weights: list[float] | None = None  # each source's share of the training tokens
    by_size: bool = False  # The weights are only the sources' sizes, so each is read once, to its end.
    shuffle: int | None = None
    dedup: bool = False

    def flags(self) -> list[str]:
        """Return the flags with which `bese export` selects so, apart from --val-corpus."""
        weights = ",".join(map(str, self.weights)) if self.weights and not self.by_size else None
        values = {
            "--val-docs": sum(self.heads) if self.validation == "first" else None,
            "--weights": weights,
            "--shuffle": self.shuffle,
            "--leaks": "keep" if self.leaks in ("keep", "unchecked") else None,
        }
        words = [word for flag, value in values.items() if value is not None for word in (flag, str(value))]
        return words + ["--dedup"] * self.dedup


@dataclass(frozen=True)
class SourceEntry:
    """This says what a source gave to the training split. A document counts each time that it is used."""

    documents: int = 0
    tokens: int = 0
    source_bytes: int = 0
    read: int = 0  # documents, with those that were dropped
    epochs: float | None = None  # None if the export ended before the source did


@dataclass(frozen=True)
class Dropped:
    leaks: int = 0
    duplicates: int = 0


@dataclass(frozen=True)
class Manifest:
    prefix: str
    tokenizer: TokenizerEntry
    byte_table: TableEntry
    reader: dict  # the options that turned the corpus into documents, so that verify reads it alike
    splits: dict[str, SplitEntry]
    selection: Selection
    sources: list[SourceEntry]
    dropped: Dropped = Dropped()
    lossy_source: str = ""  # a lossy tokenizer that the text came through before this one, if any
    settings: dict = field(default_factory=dict)  # the export's other arguments
    source_digest: str = ""  # of the documents' hashes, in order
    skipped_records: int = 0
    unknown_tokens: int = 0
    whole_corpus: bool = True  # False if a token budget or the weights ended the export
    dropped_bytes: int | None = None  # of the source, that left no token behind
    layout: LayoutEntry | None = None
    origins: CompanionEntry | None = None  # None if training has the sources' documents in their order
    spill: CompanionEntry | None = None  # an unfinished shuffle's documents

    def to_json(self) -> bytes:
        entries = asdict(
            self, dict_factory=lambda items: {key: item for key, item in items if item is not None}
        )
        record = {"format": MANIFEST_FORMAT, "version": MANIFEST_VERSION, **entries}
        return json.dumps(record, indent=2).encode() + b"\n"

    def all_shards(self) -> list[ShardEntry]:
        return [shard for split in self.splits.values() for shard in split.shards]

    @property
    def has_documents(self) -> bool:
        return bool(self.all_shards() or self.spill)

    def file_names(self) -> list[str]:
        """List every file of the export but the manifest itself."""
        shard_files = [name for shard in self.all_shards() for name in shard.file_names()]
        others = (self.tokenizer, self.byte_table, self.origins, self.spill)
        return [entry.file for entry in others if entry] + shard_files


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
        manifest = build_entry(Manifest, upgrade_manifest(record))
        if sorted(manifest.splits) != sorted(SPLITS):
            raise ValueError('"splits" must hold "val" and "train"')
        selection, sources = manifest.selection, manifest.sources
        if selection.validation not in VALIDATION_RULES:
            raise ValueError(f"{selection.validation!r} is no rule for validation")
        if not 0 < len(sources) == len(selection.heads) == len(selection.weights or sources):
            raise ValueError('"selection" must describe each of the "sources"')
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
