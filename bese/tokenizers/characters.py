"""One token for each character of the training corpus."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bese.formats.byte_table import ByteTable
from bese.tokenizers.base import Tokenizer
from bese.tokenizers.longest_match import Joiner, LongestMatcher
from bese.tokenizers.specials import CONTROL_NAMES, Encoded, Specials, with_bos
from bpe_fast import Batch

UNKNOWN_BYTE = b"?"


class CharacterTokenizer(Tokenizer):
    """An unseen character becomes one <unk> for each of its bytes, so the byte count stays right."""

    lossless = False
    loses_only_unknowns = True

    def __init__(self, characters: str, special_texts: Sequence[str] = ()) -> None:
        if not characters or list(characters) != sorted(set(characters)):
            raise ValueError("its characters must be sorted and distinct")
        self._characters = characters
        controls = range(len(characters), len(characters) + len(CONTROL_NAMES))
        self.specials = Specials.standard(controls, special_texts, controls.stop)
        self.vocab_size = controls.stop + len(special_texts)
        self.description = f"characters, {self.vocab_size:,} ids"
        texts = [character.encode() for character in characters]
        self._matcher = LongestMatcher(dict(enumerate(texts)), "none", controls[-1], self.vocab_size)
        self._joiner = Joiner([*texts, b"", b"", b"", UNKNOWN_BYTE, *self.specials.literals.values()])

    def decode_documents(self, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        return self._joiner.decode(ids, offsets)

    def normalize(self, batch: Batch) -> Batch:
        return self._joiner.decode(*self._matcher.encode(batch))

    def byte_table(self) -> ByteTable:
        return ByteTable.from_lengths(self._joiner.lengths, np.flatnonzero(self._joiner.lengths == 0))

    def _encode(self, batch: Batch, bos: int | None) -> Encoded:
        return with_bos(*self._matcher.encode(batch), bos)

    def _pieces(self) -> list[str]:
        return [*self._characters, *self.special_tokens]

    def _record(self) -> dict[str, Any]:
        return {"model": "chars", "characters": self._characters}
