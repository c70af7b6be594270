"""Open a shard folder for training: its shards, their byte count, and the label for a score on them.

A record's script holds this file, so it reads the manifest as plain JSON and needs no tokenizer of ours.
"""

import base64
import contextlib
import hashlib
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import sentencepiece

from bese.errors import InputError
from bese.formats.byte_table import CASEOPS_MARKERS, SENTENCEPIECE_SPACE, ByteTable, load_byte_table
from bese.formats.files import check_version, parse_json_object, read_file, typed_field
from bese.formats.identity import file_sha256, join_checksums
from bese.formats.published_bese import CONTROL_IDS, is_published_bese, parse_published_bese
from bese.formats.shard import SPLITS, count_shard_tokens, find_shards, map_shard, sidecar_of
from bese.shards.manifest import MANIFEST_NAME, MANIFEST_VERSION, is_export

CHALLENGE_TOKENIZER = "./data/tokenizers/fineweb_1024_bpe.model"
READABLE_FORMATS = ("golf", "llmc")  # The others do not open their documents with BOS.
NO_TRANSFORM_NAME = "tokenizer.transform-none.model"  # `bese.load` reads that choice from the name.
BYTE_COUNT_CHUNK = 1 << 22
MAX_OVERCOUNT = 1.001  # Normalization may lengthen a text by this much.
ROUND_TRIP_PROBE = " Two  spaces,\ta tab,\r\nthe \ufb01 ligature, \u2581 and \U0001f600.\n\n"
MARKER_SAMPLE = 1 << 22  # tokens
MAX_LITERAL_MARKERS = 0.001  # Plain text holds a marker's character now and then, up to this share.


def count_target_bytes(tokens: np.ndarray, table: ByteTable) -> int:
    """Count the bytes that every token but the first stands for."""
    chunks = (tokens[at : at + BYTE_COUNT_CHUNK + 1] for at in range(0, len(tokens), BYTE_COUNT_CHUNK))
    return sum(int(table.target_bytes(chunk[:-1], chunk[1:]).sum()) for chunk in chunks)


def _read_whole(paths: list[Path]) -> np.ndarray:
    """Return the shards' tokens as one array. Each is copied, since a mapped shard keeps its file open."""
    return np.concatenate([np.array(map_shard(path)) for path in paths])


class ShardScan(NamedTuple):
    crc32: int
    size: int  # in bytes
    highest_id: int


@dataclass(frozen=True, eq=False)
class Dataset:
    folder: Path
    shards: dict[str, list[Path]]  # by split
    table: ByteTable
    tokenizer_file: Path | None  # None if the shards came with only a sidecar
    tokenizer_copy_name: str  # what a run calls its copy; the suffix says how to load it
    bos_id: int | None  # None if the tokenizer has none
    lossless: bool | None  # None if only the source text could tell
    description: str
    tokenizer_transform: str | None = None  # This is `bese.load`'s `transform` for that file.
    special_text: str = "text"
    source_bytes: int | None = None  # of the validation text, if the manifest has them
    checksums: dict[Path, int] = field(default_factory=dict)  # from the manifest
    sidecars: list[Path] = field(default_factory=list)  # a byte count for each validation token
    _scans: dict[Path, ShardScan] = field(default_factory=dict, init=False, repr=False)

    def count_tokens(self, split: str) -> int:
        return sum(count_shard_tokens(path) for path in self.shards[split])

    def validation_tokens(self) -> np.ndarray:
        return _read_whole(self.shards["val"])

    @property
    def label(self) -> str:
        """This is printed beside every score on these shards."""
        is_capped = not (self.sidecars or self.table_counts_bytes)
        return self.description + (", with the source's size, as the byte table counts too many" * is_capped)

    @property
    def table_counts_bytes(self) -> bool:
        return not self.sidecars and self.validation_bytes == self._counted_bytes

    @property
    def validation_bytes(self) -> int:
        """The score's denominator. It never has more bytes than the source is known to have."""
        if self.source_bytes is not None and self._counted_bytes > MAX_OVERCOUNT * self.source_bytes:
            return self.source_bytes
        return self._counted_bytes

    @cached_property
    def _counted_bytes(self) -> int:
        """Sidecars overrule the table, which may count markers as text."""
        self._scan(self.shards["val"] + self.sidecars)
        if self.sidecars:
            return int(_read_whole(self.sidecars)[1:].sum(dtype=np.int64))
        return count_target_bytes(self.validation_tokens(), self.table)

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
        if self.tokenizer_file and not self.checksums and highest < size // 2 and tokens > 10 * size:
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
            if not self.tokenizer_file:
                raise InputError(f"{path}: it holds id {scan.highest_id}. Set VOCAB_SIZE above that.")
            raise InputError(
                f"{path}: it holds id {scan.highest_id}, but {self.tokenizer_file} has only "
                f"{self.table.vocab_size} ids. Set TOKENIZER_PATH to the tokenizer that made it."
            )
        return scan


def open_dataset(
    folder: Path,
    tokenizer_file: Path | None = None,
    *,
    splits: Sequence[str] = SPLITS,
    vocab_size: int = 0,
    bos_id: int = -1,
) -> Dataset:
    """Open what `bese export` wrote, or bare shards. `splits` must not be empty.

    Bare shards need their tokenizer or, if they have sidecars, just `vocab_size` and `bos_id`.
    """
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder. Set DATA_PATH to a folder of shards.")
    if is_export(folder):
        try:
            dataset = _open_export(folder, tokenizer_file)
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(
                f"{folder / MANIFEST_NAME}: cannot use this manifest: {cause}. Copy or export it again."
            ) from None
    else:
        dataset = _open_bare_shards(folder, tokenizer_file, vocab_size, bos_id)
    for split in splits:
        if dataset.count_tokens(split) < 2:
            raise InputError(
                f"{folder}: no tokens to predict in *_{split}_*.bin. Export enough documents for both "
                "splits; --val-docs sets the validation share."
            )
    return dataset


def _open_export(folder: Path, given_tokenizer: Path | None) -> Dataset:
    manifest = parse_json_object(read_file(folder / MANIFEST_NAME, "manifest"))
    check_version(manifest, MANIFEST_VERSION)
    layout = {"shard_format": "golf", "id_type": "uint16"} | (manifest.get("layout") or {})
    if layout["shard_format"] not in READABLE_FORMATS or layout["id_type"] != "uint16":
        raise InputError(
            f"{folder}: train_gpt.py reads no {layout['shard_format']} shards of {layout['id_type']} ids. "
            f"Convert them with `bese export {folder} --tokenizer FILE -o DIR`, "
            "for a tokenizer of up to 65,536 ids."
        )

    def path_of(entry: dict) -> Path:
        if Path(entry["file"]).name != entry["file"]:
            raise ValueError(f"{entry['file']!r} is not a plain file name")
        return folder / entry["file"]

    tokenizer = manifest["tokenizer"]
    for entry in tokenizer, manifest["byte_table"]:
        if file_sha256(path_of(entry)) != entry["sha256"]:
            raise InputError(
                f"{path_of(entry)}: its checksum is not the manifest's. Copy or export it again."
            )
    if given_tokenizer and file_sha256(given_tokenizer) != tokenizer["sha256"]:
        raise InputError(
            f"{given_tokenizer}: not the tokenizer that made {folder}. Export the text with this one. "
            "To train a new model on these shards, leave TOKENIZER_PATH unset."
        )
    entries = {split: manifest["splits"][split]["shards"] for split in SPLITS}
    shards = {split: list(map(path_of, entries[split])) for split in SPLITS}
    sidecars = [shard["sidecar"] for shard in entries["val"] if shard.get("sidecar")]
    lossless, lossy_source = typed_field(tokenizer, "lossless", bool), manifest.get("lossy_source")
    description = f"{'lossless' if lossless else 'LOSSY'} tokenizer ({tokenizer['description']})"
    if lossy_source:
        description += f", on text that came through a LOSSY tokenizer ({lossy_source})"
    markers = [] if sidecars else _caseops_ids(path_of(tokenizer))
    if sidecars:
        description += ", with byte counts from sidecar files"
    elif _is_transformed(shards["val"], markers):
        description += ", with CaseOps markers COUNTED AS TEXT"
    if (manifest.get("selection") or {}).get("leaks") == "keep":
        description += ", with leaks kept: training may hold validation text"
    return Dataset(
        folder,
        shards,
        load_byte_table(path_of(manifest["byte_table"])),
        path_of(tokenizer),
        tokenizer_copy_name=NO_TRANSFORM_NAME
        if markers and tokenizer["file"].endswith(".model")
        else tokenizer["file"],
        bos_id=typed_field(tokenizer, "bos_id", int),
        lossless=lossless and not lossy_source,
        description=description,
        tokenizer_transform="none" if markers else None,
        special_text=str(manifest.get("settings", {}).get("special_text", "text")),
        source_bytes=typed_field(manifest["splits"]["val"], "source_bytes", int),
        checksums={path_of(entry): entry["crc32"] for entry in entries["val"] + entries["train"] + sidecars},
        sidecars=list(map(path_of, sidecars)),
    )


# ---- Without a manifest, only the tokenizer and the sidecars tell about the shards ----


def _open_bare_shards(folder: Path, given_tokenizer: Path | None, vocab_size: int, bos_id: int) -> Dataset:
    shards = {split: find_shards(folder, split) for split in SPLITS}
    prefixes = {path.name.rsplit("_", 2)[0] for paths in shards.values() for path in paths}
    if len(prefixes) != 1:
        found = f"shards of several datasets ({', '.join(sorted(prefixes))})" if prefixes else "no shards"
        raise InputError(f"{folder}: it holds {found}. Set DATA_PATH to one dataset's golf or llmc shards.")
    sidecars, from_sidecars = (
        _find_sidecars(shards["val"]),
        ", with unverified byte counts from sidecar files",
    )
    if sidecars and not given_tokenizer and vocab_size and bos_id >= 0:
        if not any((map_shard(path) == bos_id).any() for path in shards["val"]):
            raise InputError(
                f"{folder}: BOS_ID={bos_id} is in no validation shard. Give the id that starts documents."
            )
        table, description = (
            ByteTable.from_lengths([0] * vocab_size, []),
            f"unverified tokenizer (no file){from_sidecars}",
        )
        return Dataset(folder, shards, table, None, "", bos_id, None, description, sidecars=sidecars)

    tokenizer = given_tokenizer or Path(CHALLENGE_TOKENIZER)
    try:
        table, own_bos_id, lossless = _read_foreign_tokenizer(tokenizer.read_bytes(), counts=not sidecars)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            f"{tokenizer}: cannot use this tokenizer: {cause}. {folder} has no manifest from `bese export`, "
            "so run that, or set TOKENIZER_PATH to its SentencePiece or published BESE file. With byte "
            "sidecars, VOCAB_SIZE and BOS_ID can stand for TOKENIZER_PATH."
        ) from None
    markers = [] if sidecars else _caseops_ids(tokenizer)
    if _is_transformed(shards["val"], markers):
        raise InputError(
            f"{sidecar_of(shards['val'][0])}: it is missing, so the CaseOps markers would count as text. "
            "Copy it, or run `bese export`."
        )
    description = f"{'LOSSY' if lossless is False else 'unverified'} tokenizer ({tokenizer.name})"
    return Dataset(
        folder,
        shards,
        table,
        tokenizer,
        tokenizer_copy_name=NO_TRANSFORM_NAME if markers else f"tokenizer{tokenizer.suffix}",
        bos_id=own_bos_id,
        lossless=lossless,
        description=description + from_sidecars * bool(sidecars),
        tokenizer_transform="none" if markers else None,
        sidecars=sidecars,
    )


def _caseops_ids(tokenizer_file: Path) -> list[int]:
    """Return the ids of the CaseOps markers, if this is a SentencePiece model that has them."""
    content = tokenizer_file.read_bytes()
    with contextlib.suppress(ValueError, KeyError):  # An export may keep the model inside a file of ours.
        content = base64.b64decode(parse_json_object(content)["file"])
    try:
        model = sentencepiece.SentencePieceProcessor(model_proto=content)
    except RuntimeError:
        return []
    ids = [model.piece_to_id(marker) for marker in CASEOPS_MARKERS]
    return [] if model.unk_id() in ids else ids


def _is_transformed(val_shards: list[Path], markers: list[int]) -> bool:
    """Return True if the shards are under CaseOps, which puts a marker in every few words."""
    tokens = map_shard(val_shards[0])[:MARKER_SAMPLE] if val_shards and markers else np.zeros(0)
    return bool(np.isin(tokens, markers).sum() > MAX_LITERAL_MARKERS * len(tokens))


def _find_sidecars(val_shards: list[Path]) -> list[Path]:
    sidecars = [sidecar_of(path) for path in val_shards]
    if not any(path.exists() for path in sidecars):
        return []
    for shard, sidecar in zip(val_shards, sidecars, strict=True):
        if count_shard_tokens(sidecar) != count_shard_tokens(shard):
            raise InputError(f"{sidecar}: it needs one count for each token of {shard.name}. Write it again.")
    return sidecars


def _read_foreign_tokenizer(content: bytes, counts: bool) -> tuple[ByteTable, int | None, bool | None]:
    """Return the byte table, the BOS id and `lossless`, which is False if a probe shows a loss, or None.

    If the table `counts` the score's bytes, one that would count too many is refused.
    """
    model = sentencepiece.SentencePieceProcessor()
    try:
        model.LoadFromSerializedProto(content)
    except RuntimeError:
        try:
            record = parse_json_object(content)
        except ValueError as error:
            raise ValueError(f"it is no SentencePiece model, and {error}") from None
        if not is_published_bese(record):
            raise ValueError("it is JSON, but not a published BESE file") from None
        return parse_published_bese(record).byte_table(), CONTROL_IDS[1], False
    escapes_spaces = SENTENCEPIECE_SPACE in model.normalize("a b")
    if counts and escapes_spaces and model.is_unknown(model.piece_to_id(SENTENCEPIECE_SPACE)):
        raise ValueError("it has no piece for a lone space, so spaces would count 3 bytes and flatter scores")
    round_trips = model.decode(model.encode(ROUND_TRIP_PROBE)) == ROUND_TRIP_PROBE
    bos_id = model.bos_id() if model.bos_id() >= 0 else None
    return ByteTable.from_sentencepiece(model), bos_id, None if round_trips else False
