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
from bese.tokenizers import Tokenizer
from bese.tokenizers.loading import as_tokenizer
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
    may_miscount: bool  # is it worth comparing each token with the tokenizer's own length?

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
    table = (
        load_byte_table(Path(lut))
        if lut
        else load_byte_table(folder / manifest.byte_table.file)
        if manifest
        else None
    )
    named = given_tokenizer or (folder / manifest.tokenizer.file if manifest else None)
    tokenizer = None
    try:
        tokenizer = as_tokenizer(named) if named else None
    except InputError as error:
        if not (lut or any(sidecars.values())) or not Path(named).is_file():  # type: ignore[arg-type]
            raise
        report.notes.append(f"Only the counts are checked. {error}")
    if not (tokenizer or table or any(sidecars.values())):
        raise InputError(
            f"{folder}: these shards have no manifest. Name their --tokenizer, or their byte table with "
            "--lut."
        )
    if manifest:
        _check_small_files(folder, manifest, report)

    own_table = tokenizer.byte_table() if tokenizer else None
    table = table or own_table
    same_table = (
        table and own_table and all(map(np.array_equal, vars(table).values(), vars(own_table).values()))
    )
    if bos_id is None:
        bos_id = (
            tokenizer.bos_id
            if tokenizer
            else manifest.tokenizer.bos_id
            if manifest
            else _guess_bos(streams, table)
        )
    limit = min((known.vocab_size for known in (table, tokenizer) if known), default=MAX_VOCAB_SIZE)
    splits = {}
    for split, stream in streams.items():
        by_sidecar = bool(sidecars[split] and not lut)
        has_documents = stream.tokens == 0 or bos_id in stream.read(0, BOS_SEARCH)
        may_miscount = bool(tokenizer and (tokenizer.defect or by_sidecar or not same_table))
        splits[split] = SplitClaim(
            stream, bos_id, has_documents, limit, tokenizer, table, sidecars[split], by_sidecar, may_miscount
        )
    return Claims(manifest, tokenizer, splits, _wrong_entries(table, own_table, limit))


def _wrong_entries(table: ByteTable | None, own: ByteTable | None, size: int) -> np.ndarray:
    if not (table and own):
        return np.zeros(0, np.int64)
    claimed, true = (
        (known.base_bytes.astype(np.int64) + known.has_leading_space)[:size] for known in (table, own)
    )
    return np.flatnonzero(claimed != true)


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
