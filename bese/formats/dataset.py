"""Open a shard folder for training: its shards, its byte table, and the label for a score on them."""

import hashlib
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bese.errors import InputError
from bese.formats.bare_shards import caseops_ids, find_sidecars, is_transformed, read_foreign_tokenizer
from bese.formats.byte_table import ByteTable, load_byte_table
from bese.formats.identity import file_sha256, join_checksums
from bese.formats.manifest import CompanionEntry, ShardEntry, is_export, load_manifest
from bese.formats.shard import SPLITS, count_shard_tokens, find_shards, map_shard, sidecar_of

CHALLENGE_TOKENIZER = "./data/tokenizers/fineweb_1024_bpe.model"
READABLE_FORMATS = ("golf", "llmc")  # The others do not open their documents with BOS.
NO_TRANSFORM_NAME = "tokenizer.transform-none.model"  # `bese.load` reads that choice from the name.
BYTE_COUNT_CHUNK = 1 << 22


def count_target_bytes(tokens: np.ndarray, table: ByteTable) -> int:
    """Count the bytes that every token but the first stands for."""
    chunks = (tokens[at : at + BYTE_COUNT_CHUNK + 1] for at in range(0, len(tokens), BYTE_COUNT_CHUNK))
    return sum(int(table.target_bytes(chunk[:-1], chunk[1:]).sum()) for chunk in chunks)


def _read_whole(paths: list[Path]) -> np.ndarray:
    """Return the shards' tokens as one array. Each is copied, since a mapped shard keeps its file open."""
    return np.concatenate([np.array(map_shard(path)) for path in paths])


@dataclass(frozen=True)
class ShardScan:
    crc32: int
    size: int  # in bytes
    highest_id: int


@dataclass(frozen=True, eq=False)
class Dataset:
    folder: Path
    shards: dict[str, list[Path]]  # by split
    table: ByteTable
    tokenizer_file: Path
    tokenizer_copy_name: str  # what a run calls its copy; the suffix says how to load it
    bos_id: int | None  # None if the tokenizer has none
    lossless: bool | None  # None if only the source text could tell
    label: str  # This is printed beside every score on these shards.
    checksums: dict[Path, int] = field(default_factory=dict)  # from the manifest
    sidecars: list[Path] = field(default_factory=list)  # a byte count for each validation token
    _scans: dict[Path, ShardScan] = field(default_factory=dict, init=False, repr=False)

    def count_tokens(self, split: str) -> int:
        return sum(count_shard_tokens(path) for path in self.shards[split])

    def validation_tokens(self) -> np.ndarray:
        return _read_whole(self.shards["val"])

    def validation_bytes(self) -> int:
        """Return the score's denominator. Sidecars overrule the table, which may count markers as text."""
        if not self.sidecars:
            return count_target_bytes(self.validation_tokens(), self.table)
        self._scan(self.sidecars)
        return int(_read_whole(self.sidecars)[1:].sum(dtype=np.int64))

    def fingerprint(self) -> str:
        """Return a hash of the byte table and of every token. Compare two such hashes with `same_data`.

        The part before the dash is the shorter hash that older runs stored. After `check_shards`, the
        training shards are not read again.
        """
        digest = hashlib.sha256(self.table.to_npz("", ""))
        for path in self.shards["val"] + self.sidecars:
            digest.update(map_shard(path).data)
        train, older_digest = self.shards["train"], digest.copy()
        count = str(self.count_tokens("train")).encode()
        older_digest.update(map_shard(train[0])[:4096].tobytes() + count)
        digest.update(
            b"%s %d" % (count, join_checksums((scan.crc32, scan.size) for scan in self._scan(train)))
        )
        return f"{older_digest.hexdigest()[:16]}-{digest.hexdigest()[:16]}"

    def check_shards(self, splits: Sequence[str] = SPLITS) -> None:
        """Read every shard once, so that damage or a wrong tokenizer is found before training."""
        highest = max(scan.highest_id for split in splits for scan in self._scan(self.shards[split]))
        size, tokens = self.table.vocab_size, sum(map(self.count_tokens, splits))
        if not self.checksums and highest < size // 2 and tokens > 10 * size:
            raise InputError(
                f"{self.folder}: the shards use no id above {highest}, but {self.tokenizer_file} has "
                f"{size} ids. Set TOKENIZER_PATH to the tokenizer that made them."
            )

    def _scan(self, paths: list[Path]) -> list[ShardScan]:
        unread = [path for path in paths if path not in self._scans]
        with ThreadPoolExecutor(8) as pool:
            self._scans.update(zip(unread, pool.map(self._scan_shard, unread), strict=True))
        return [self._scans[path] for path in paths]

    def _scan_shard(self, path: Path) -> ShardScan:
        tokens = map_shard(path)
        scan = ShardScan(zlib.crc32(tokens.data), tokens.nbytes, int(tokens.max(initial=0)))
        if scan.crc32 != self.checksums.get(path, scan.crc32):
            raise InputError(f"{path}: damaged shard: its checksum is not the manifest's. Export it again.")
        if scan.highest_id >= self.table.vocab_size and path not in self.sidecars:
            raise InputError(
                f"{path}: it holds id {scan.highest_id}, but {self.tokenizer_file} has only "
                f"{self.table.vocab_size} ids. Set TOKENIZER_PATH to the tokenizer that made it."
            )
        return scan


def open_dataset(
    folder: Path, tokenizer_file: Path | None = None, *, splits: Sequence[str] = SPLITS
) -> Dataset:
    """Open what `bese export` wrote, or bare shards with their tokenizer. `splits` must not be empty."""
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder. Set DATA_PATH to a folder of shards.")
    if is_export(folder):
        dataset = _open_export(folder, tokenizer_file)
    else:
        dataset = _open_bare_shards(folder, tokenizer_file or Path(CHALLENGE_TOKENIZER))
    for split in splits:
        if dataset.count_tokens(split) < 2:
            raise InputError(
                f"{folder}: no tokens to predict in *_{split}_*.bin. Export enough documents for both "
                "splits; --val-docs sets the validation share."
            )
    return dataset


def _open_export(folder: Path, given_tokenizer: Path | None) -> Dataset:
    manifest = load_manifest(folder)
    tokenizer, table_file = manifest.tokenizer, folder / manifest.byte_table.file
    layout = manifest.layout
    if layout and (layout.shard_format not in READABLE_FORMATS or layout.id_type != "uint16"):
        raise InputError(
            f"{folder}: train_gpt.py reads no {layout.shard_format} shards of {layout.id_type} ids. "
            f"Convert them with `bese export {folder} --tokenizer FILE -o DIR`, "
            "for a tokenizer of up to 65,536 ids."
        )
    for path, sha256 in (folder / tokenizer.file, tokenizer.sha256), (table_file, manifest.byte_table.sha256):
        if file_sha256(path) != sha256:
            raise InputError(f"{path}: its checksum is not the manifest's. Copy or export it again.")
    if given_tokenizer and file_sha256(given_tokenizer) != tokenizer.sha256:
        raise InputError(
            f"{given_tokenizer}: not the tokenizer that made {folder}. Export the text with this one. "
            "To train a new model on these shards, leave TOKENIZER_PATH unset."
        )
    entries = {split: manifest.splits[split].shards for split in SPLITS}
    label = f"{'lossless' if tokenizer.lossless else 'LOSSY'} tokenizer ({tokenizer.description})"
    if manifest.lossy_source:
        label += f", on text that came through a LOSSY tokenizer ({manifest.lossy_source})"
    shards = {split: [folder / shard.file for shard in entries[split]] for split in SPLITS}
    sidecars = [shard.sidecar for shard in entries["val"] if shard.sidecar]
    checked: list[ShardEntry | CompanionEntry] = [*manifest.all_shards(), *sidecars]
    copy_name = tokenizer.file
    if sidecars:
        label += ", with byte counts from sidecar files"
    elif markers := caseops_ids(folder / tokenizer.file):
        copy_name = NO_TRANSFORM_NAME
        if is_transformed(shards["val"], markers):
            label += ", with CaseOps markers COUNTED AS TEXT"
    return Dataset(
        folder,
        shards=shards,
        table=load_byte_table(table_file),
        tokenizer_file=folder / tokenizer.file,
        tokenizer_copy_name=copy_name,
        bos_id=tokenizer.bos_id,
        lossless=tokenizer.lossless and not manifest.lossy_source,
        label=label,
        checksums={folder / entry.file: entry.crc32 for entry in checked},
        sidecars=[folder / entry.file for entry in sidecars],
    )


def _open_bare_shards(folder: Path, tokenizer_file: Path) -> Dataset:
    shards = {split: find_shards(folder, split) for split in SPLITS}
    prefixes = {path.name.rsplit("_", 2)[0] for paths in shards.values() for path in paths}
    if len(prefixes) != 1:
        found = f"shards of several datasets ({', '.join(sorted(prefixes))})" if prefixes else "no shards"
        raise InputError(f"{folder}: it holds {found}. Set DATA_PATH to one dataset's golf or llmc shards.")
    try:
        table, bos_id, lossless = read_foreign_tokenizer(tokenizer_file.read_bytes())
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            f"{tokenizer_file}: cannot use this tokenizer: {cause}. {folder} has no manifest from "
            "`bese export`, so run that, or set TOKENIZER_PATH to its SentencePiece or published BESE file."
        ) from None
    label = f"{'LOSSY' if lossless is False else 'unverified'} tokenizer ({tokenizer_file.name})"
    copy_name = f"tokenizer{tokenizer_file.suffix}"
    if sidecars := find_sidecars(shards["val"]):
        label += ", with unverified byte counts from sidecar files"
    elif markers := caseops_ids(tokenizer_file):
        copy_name = NO_TRANSFORM_NAME
        if is_transformed(shards["val"], markers):
            raise InputError(
                f"{sidecar_of(shards['val'][0])}: it is missing, so the CaseOps markers would count as "
                "text. Copy it, or run `bese export`."
            )
    return Dataset(
        folder, shards, table, tokenizer_file, copy_name, bos_id, lossless, label, sidecars=sidecars
    )
