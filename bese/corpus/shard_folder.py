"""A folder of shards, ours or another program's, and the same as a corpus."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from zlib_ng import zlib_ng

from bese.corpus.chunks import CHUNK_BYTES, Chunk, Notes
from bese.corpus.token_stream import TokenBlock, TokenStream, without_bos
from bese.errors import InputError
from bese.formats.manifest import Manifest, find_manifest
from bese.formats.shard import HEADER_BYTES, SPLITS, TOKEN_DTYPE, UNFINISHED_SUFFIX, find_shards
from bese.tokenizers import Tokenizer, load
from bpe_fast import Batch


def list_shards(folder: Path) -> tuple[Manifest | None, dict[str, list[Path]]]:
    """The manifest, if `bese export` wrote the folder, and each split's shards as they lie on disk."""
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder. Give a folder of shards.")
    manifest = find_manifest(folder)
    if not manifest and any(path.suffix == UNFINISHED_SUFFIX for path in folder.iterdir()):
        raise InputError(
            f"{folder}: this export is unfinished. Run the same `bese export` again to finish it."
        )
    shards = {split: find_shards(folder, split, manifest.prefix if manifest else None) for split in SPLITS}
    prefixes = {path.name.rsplit("_", 2)[0] for paths in shards.values() for path in paths}
    if not manifest and len(prefixes) != 1:
        found = f"shards of several datasets ({', '.join(sorted(prefixes))})" if prefixes else "no shards"
        raise InputError(f"{folder}: it holds {found}. Give the folder of one dataset's *_val_*.bin files.")
    return manifest, shards


def missing_shards(manifest: Manifest | None, shards: dict[str, list[Path]]) -> list[str]:
    """Names that the manifest lists, or that a gap in the numbers implies, and that are not there."""
    names = {path.name for paths in shards.values() for path in paths}
    if manifest:
        return [
            shard.file
            for split in manifest.splits.values()
            for shard in split.shards
            if shard.file not in names
        ]
    gaps = []
    for split, paths in shards.items():
        numbers = [int(path.stem.rpartition("_")[2]) for path in paths]
        gaps += [f"{split} shard {number + 1}" for number in numbers[:-1] if number + 1 not in numbers]
    return gaps


def list_all_shards(folder: Path) -> tuple[Manifest | None, dict[str, list[Path]]]:
    """As `list_shards`, but a missing shard is refused."""
    manifest, shards = list_shards(folder)
    if missing := missing_shards(manifest, shards):
        raise InputError(f"{folder}: {missing[0]} is missing. Copy or export it again.")
    return manifest, shards


class ShardCorpus:
    """The text that shards decode to: validation documents first, then training documents."""

    def __init__(self, folder: Path, tokenizer_file: str) -> None:
        manifest, shards = list_all_shards(folder)
        if not manifest and not tokenizer_file:
            raise InputError(
                f"{folder}: these shards have no manifest. Name their tokenizer with --source-tokenizer."
            )
        self._tokenizer = tokenizer = load(folder / manifest.tokenizer.file if manifest else tokenizer_file)
        if manifest and hashlib.sha256(tokenizer.file_content).hexdigest() != manifest.tokenizer.sha256:
            raise InputError(
                f"{folder / manifest.tokenizer.file}: its checksum is not the manifest's. Export again."
            )
        if manifest:
            check_checksums(folder, manifest)
        self._streams = {split: TokenStream(shards[split]) for split in SPLITS}
        self.size = sum(stream.tokens for stream in self._streams.values()) * TOKEN_DTYPE.itemsize
        lossless = manifest.tokenizer.lossless if manifest else tokenizer.lossless
        lossy = [manifest.lossy_source if manifest else "", "" if lossless else tokenizer.description]
        self.lossy_source = "; ".join(filter(None, lossy))
        for stream in self._streams.values():
            if stream.tokens and tokenizer.bos_id not in stream.read(0, 1 << 22):
                raise InputError(
                    f"{stream.paths[0]}: it has no BOS (id {tokenizer.bos_id}), so it holds no documents "
                    "of this tokenizer. Check --source-tokenizer."
                )

    def count_validation_documents(self) -> int:
        stream, bos = self._streams["val"], self._tokenizer.bos_id
        headless = stream.tokens > 0 and stream.read(0, 1)[0] != bos
        return int(
            headless + sum(np.count_nonzero(block.read() == bos) for block in stream.blocks(CHUNK_BYTES))
        )

    def chunks(self, chunk_bytes: int) -> Iterator[Chunk]:
        for stream in self._streams.values():
            yield from (DecodedBlock(block, self._tokenizer) for block in stream.blocks(chunk_bytes // 4))


@dataclass(frozen=True)
class DecodedBlock:
    block: TokenBlock
    tokenizer: Tokenizer

    @property
    def stored_bytes(self) -> int:
        return (self.block.stop - self.block.start) * TOKEN_DTYPE.itemsize

    def load(self, notes: Notes) -> Batch:
        bos, size = self.tokenizer.bos_id, self.tokenizer.vocab_size
        ids, offsets, _ = self.block.documents(self.block.read(), bos)
        if (highest := ids.max(initial=0)) >= size:
            raise InputError(
                f"{self.block.stream.paths[self.block.shard]}: it holds id {highest}, but the tokenizer "
                f"has only {size:,} ids. Check --source-tokenizer."
            )
        return self.tokenizer.decode_documents(*without_bos(ids, offsets, bos))


def check_checksums(folder: Path, manifest: Manifest) -> None:
    for split in manifest.splits.values():
        for shard in split.shards:
            if shard_checksum(folder / shard.file, shard.tokens) != shard.crc32:
                raise InputError(
                    f"{folder / shard.file}: its checksum is not the manifest's. Copy or export it again."
                )


def shard_checksum(path: Path, tokens: int) -> int | None:
    """The CRC-32 of a shard's first tokens, or None if it has fewer or is missing."""
    checksum, left = 0, tokens * TOKEN_DTYPE.itemsize
    if not path.is_file():
        return None
    with path.open("rb") as stream:
        stream.seek(HEADER_BYTES)
        while left and (block := stream.read(min(left, CHUNK_BYTES))):
            checksum, left = zlib_ng.crc32(block, checksum), left - len(block)
    return None if left else checksum
