"""What a shard folder claims: its tokens, and whatever turns those into bytes."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bese.corpus.shard_folder import list_shards, missing_shards
from bese.corpus.token_stream import TokenStream
from bese.errors import InputError
from bese.formats.byte_table import ByteTable, load_byte_table
from bese.formats.files import read_file
from bese.formats.manifest import Manifest
from bese.formats.shard import MAX_VOCAB_SIZE, SPLITS, count_shard_tokens, sidecar_of
from bese.tokenizers import Tokenizer, load
from bese.verifier.report import Report

USUAL_BOS = 1
BOS_SEARCH = 1 << 22  # tokens


@dataclass(frozen=True)
class SplitClaim:
    """All that a worker needs to count one split."""

    stream: TokenStream
    bos: int
    has_documents: bool  # False if there is no BOS to cut it at
    id_limit: int
    tokenizer: Tokenizer | None
    table: ByteTable | None
    sidecar: TokenStream | None
    counts_by_sidecar: bool
    may_miscount: bool  # the counts are not simply the tokenizer's own, so each token is held against it

    @property
    def counts_bytes(self) -> bool:
        return bool(self.table or self.sidecar)


@dataclass(frozen=True)
class Claims:
    manifest: Manifest | None
    tokenizer: Tokenizer | None
    splits: dict[str, SplitClaim]
    wrong_entries: np.ndarray  # the ids whose length in the table is not the tokenizer's


def open_claims(
    folder: Path,
    given_tokenizer: Tokenizer | str | os.PathLike | None,
    lut: str | os.PathLike | None,
    bos_id: int | None,
    report: Report,
) -> Claims:
    manifest, shards = list_shards(folder)
    streams = {split: TokenStream(shards[split]) for split in SPLITS}
    for name in missing_shards(manifest, shards):
        report.fail("missing_shard", f"{name} is missing from {folder}.")
    sidecars = {split: _open_sidecars(shards[split], report) for split in SPLITS}
    table = load_byte_table(Path(lut)) if lut else None
    if manifest:
        _check_small_files(folder, manifest, report)
        table = table or load_byte_table(folder / manifest.byte_table.file)
        given_tokenizer = given_tokenizer or folder / manifest.tokenizer.file
    tokenizer = _load_if_possible(given_tokenizer, bool(lut or any(sidecars.values())), report)
    if not (tokenizer or table or any(sidecars.values())):
        raise InputError(f"{folder}: these shards have no manifest. Name their --tokenizer, or give --lut.")
    if bos_id is None:
        known = tokenizer or (manifest and manifest.tokenizer)
        bos_id = known.bos_id if known else _guess_bos(streams, table)
    own_table = tokenizer.byte_table() if tokenizer else None
    if tokenizer and not table:
        table = tokenizer.entrants_table(bos_id)

    limit = min((known.vocab_size for known in (table, tokenizer) if known), default=MAX_VOCAB_SIZE)
    same_table = (
        table and own_table and all(map(np.array_equal, vars(table).values(), vars(own_table).values()))
    )
    may_miscount = bool(tokenizer and (tokenizer.defect or any(sidecars.values()) or not same_table))
    splits = {
        split: SplitClaim(
            stream=stream,
            bos=bos_id,
            has_documents=stream.tokens == 0 or bos_id in stream.read(0, BOS_SEARCH),
            id_limit=limit,
            tokenizer=tokenizer,
            table=table,
            sidecar=sidecars[split],
            counts_by_sidecar=bool(sidecars[split] and not lut),
            may_miscount=may_miscount,
        )
        for split, stream in streams.items()
    }
    wrong_entries = np.zeros(0, np.int64)
    if tokenizer and table and (lut or manifest):
        wrong_entries = _wrong_entries(table, tokenizer, limit)
    return Claims(manifest, tokenizer, splits, wrong_entries)


def _load_if_possible(
    given: Tokenizer | str | os.PathLike | None, has_counts: bool, report: Report
) -> Tokenizer | None:
    if given is None or isinstance(given, Tokenizer):
        return given
    try:
        return load(given)
    except InputError as error:
        if not has_counts or not Path(given).is_file():
            raise
        report.notes.append(f"Only the counts are checked. {error}")
        return None


def _wrong_entries(table: ByteTable, tokenizer: Tokenizer, size: int) -> np.ndarray:
    """A special token may count its text or, as a mere marker, nothing."""
    claimed, true = (
        (known.base_bytes.astype(np.int64) + known.has_leading_space)[:size]
        for known in (table, tokenizer.byte_table())
    )
    is_marker = np.isin(np.arange(size), list(tokenizer.special_tokens.values())) & (claimed == 0)
    return np.flatnonzero((claimed != true) & ~is_marker)


def _guess_bos(streams: dict[str, TokenStream], table: ByteTable | None) -> int:
    """The first token, if it stands for no text."""
    first = next((int(stream.read(0, 1)[0]) for stream in streams.values() if stream.tokens), USUAL_BOS)
    return first if table and first < table.vocab_size and table.base_bytes[first] == 0 else USUAL_BOS


def _open_sidecars(shards: list[Path], report: Report) -> TokenStream | None:
    sidecars = [sidecar_of(path) for path in shards]
    if not any(path.exists() for path in sidecars):
        return None
    for shard, sidecar in zip(shards, sidecars, strict=True):
        if not sidecar.exists() or count_shard_tokens(sidecar) != count_shard_tokens(shard):
            report.fail(
                "wrong_sidecar", f"{sidecar.name} must hold one count for each token of {shard.name}."
            )
            return None
    return TokenStream(sidecars)


def _check_small_files(folder: Path, manifest: Manifest, report: Report) -> None:
    for entry in manifest.tokenizer, manifest.byte_table:
        if hashlib.sha256(read_file(folder / entry.file, "file")).hexdigest() != entry.sha256:
            report.fail("wrong_checksum", f"{entry.file} is not the file that the manifest describes.")
