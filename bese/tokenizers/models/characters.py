"""`CharacterModel` has one token for each character of the training corpus."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bese.formats.byte_table import ByteTable
from bese.tokenizers.loss import Loss
from bese.tokenizers.models.longest_match import LongestMatcher, TokenTexts
from bese.tokenizers.specials import CONTROL_NAMES, Encoded, Specials, with_bos
from bese.tokenizers.stages import ChainedIds, TokenModel
from bpe_fast import Batch
from bpe_fast.chain import Chain

UNKNOWN_BYTE = b"?"


class CharacterModel(TokenModel):
    """An unseen character becomes one <unk> for each of its bytes, so the byte count stays right."""

    description = "characters"
    loss = Loss.UNKNOWN_BYTES

    def __init__(self, characters: str, special_texts: Sequence[str] = ()) -> None:
        if not characters or list(characters) != sorted(set(characters)):
            raise ValueError("its characters must be sorted and distinct")
        self._characters = characters
        controls = range(len(characters), len(characters) + len(CONTROL_NAMES))
        self.specials = Specials.standard(controls, special_texts, controls.stop)
        self.vocab_size = controls.stop + len(special_texts)
        texts = [character.encode() for character in characters]
        self._matcher = LongestMatcher(dict(enumerate(texts)), controls[-1], self.vocab_size)
        self._texts = TokenTexts([*texts, b"", b"", b"", UNKNOWN_BYTE, *self.specials.literals.values()])

    def encode(self, batch: Batch, pieces: Batch, bos: int | None) -> Encoded:
        return with_bos(*self._matcher.encode(batch, pieces), bos)

    def decode(self, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        return self._texts.decode(ids, offsets)

    def chain_encoding(self, chain: Chain, batch: Batch) -> ChainedIds:
        return *self._matcher.chain(chain, batch, batch), None

    def chain_decoding(self, chain: Chain, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        return self._texts.chain(chain, ids, offsets)

    def keep(self, batch: Batch) -> Batch:
        return self.decode(*self._matcher.encode(batch, batch))

    def byte_table(self, markers: bytes = b"") -> ByteTable:
        lengths = self._texts.lengths_without(markers, self.specials.literals)
        return ByteTable.from_lengths(lengths, np.flatnonzero(self._texts.lengths == 0))

    def readable_tokens(self) -> list[str]:
        return [*self._characters, *self.specials.ids]

    def record(self) -> dict[str, Any]:
        return {"model": "chars", "characters": self._characters}
