"""Read shards as a corpus: decode their documents, with the validation split first."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bese.corpus.chunks import Chunk, Notes
from bese.errors import InputError
from bese.formats.identity import file_sha256
from bese.formats.shard import SPLITS
from bese.shards.folder import ShardFolder
from bese.shards.token_stream import TokenBlock
from bese.shards.tokenizer import open_copy
from bese.tokenizers import Tokenizer, load
from bpe_fast import Batch


class ShardCorpus:
    def __init__(self, path: Path, tokenizer_file: str) -> None:
        folder = ShardFolder.open_complete(path)
        if manifest := folder.manifest:
            damaged = folder.damaged_shards() + folder.damaged_companions()
            if file_sha256(path / manifest.tokenizer.file) != manifest.tokenizer.sha256:
                damaged.append(manifest.tokenizer.file)
            if damaged:
                raise InputError(
                    f"{path / damaged[0]}: its checksum is not the manifest's. Copy or export it again."
                )
            tokenizer = open_copy(path, manifest)
        elif tokenizer_file:
            tokenizer = load(tokenizer_file)
        else:
            raise InputError(
                f"{path}: these shards have no manifest. Name their tokenizer with --source-tokenizer."
            )
        self._tokenizer = tokenizer
        marks = folder.find_marks(tokenizer.bos_id, tokenizer.eos_id)
        self._streams = {split: folder.stream(split, marks) for split in SPLITS}
        self.size = sum(stream.tokens * stream.dtype.itemsize for stream in self._streams.values())
        lossless = manifest.tokenizer.lossless if manifest else tokenizer.lossless
        lossy = [manifest.lossy_source if manifest else "", "" if lossless else tokenizer.description]
        self.lossy_source = "; ".join(filter(None, lossy))
        for stream in self._streams.values():
            if not manifest and not stream.has_documents():
                raise InputError(
                    f"{stream.files[0].path}: it has no {'EOS' if marks.bos is None else 'BOS'} "
                    f"(id {stream.cutting_mark}), so it holds no documents of this tokenizer. "
                    "Check --source-tokenizer."
                )

    def count_validation_documents(self) -> int:
        return self._streams["val"].count_documents()

    def chunks(self, chunk_bytes: int) -> Iterator[Chunk]:
        for stream in self._streams.values():
            yield from (DecodedBlock(block, self._tokenizer) for block in stream.blocks(chunk_bytes // 4))


@dataclass(frozen=True)
class DecodedBlock:
    block: TokenBlock
    tokenizer: Tokenizer

    @property
    def stored_bytes(self) -> int:
        return (self.block.stop - self.block.start) * self.block.stream.dtype.itemsize

    def load(self, notes: Notes) -> Batch:
        stream, size = self.block.stream, self.tokenizer.vocab_size
        ids, offsets, _ = self.block.documents(self.block.read())
        ids, offsets = stream.marks.strip(ids, offsets)
        if (highest := ids.max(initial=0)) >= size:
            raise InputError(
                f"{stream.files[self.block.shard].path}: it holds id {highest}, but the tokenizer "
                f"has only {size:,} ids. Check --source-tokenizer."
            )
        return self.tokenizer.decode_documents(ids, offsets)
