"""Everything but the corpus that decides an export's bytes."""

import functools
import hashlib
from dataclasses import dataclass

from bese.formats.manifest import Manifest, SplitEntry, TableEntry, TokenizerEntry
from bese.formats.shard import SPLITS
from bese.tokenizers import Tokenizer

BYTE_TABLE_NAME = "byte_table.npz"


@dataclass(frozen=True)
class Plan:
    tokenizer: Tokenizer
    prefix: str
    val_docs: int
    shard_tokens: int
    max_tokens: int  # 0: no budget
    special_text: str

    @functools.cached_property
    def small_files(self) -> dict[str, bytes]:
        name = f"tokenizer{self.tokenizer.file_suffix}"
        table = self.tokenizer.byte_table().to_npz(self.tokenizer.description, name)
        return {name: self.tokenizer.file_content, BYTE_TABLE_NAME: table}

    @functools.cached_property
    def empty_manifest(self) -> Manifest:
        tokenizer = self.tokenizer
        copy, table = (
            (name, hashlib.sha256(content).hexdigest()) for name, content in self.small_files.items()
        )
        return Manifest(
            self.prefix,
            TokenizerEntry(
                *copy, tokenizer.description, tokenizer.vocab_size, tokenizer.bos_id, tokenizer.lossless
            ),
            TableEntry(*table),
            reader={},
            splits={split: SplitEntry(0, 0, 0, []) for split in SPLITS},
            settings={
                name: getattr(self, name)
                for name in ("val_docs", "shard_tokens", "max_tokens", "special_text")
            },
        )
