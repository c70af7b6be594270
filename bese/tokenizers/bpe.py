"""BPE over any alphabet, with our own ids or a foreign file's."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bese.alphabets import Alphabet
from bese.errors import InputError
from bese.formats.byte_table import ByteTable
from bese.formats.published_bese import CONTROL_IDS
from bese.tokenizers.base import Tokenizer
from bese.tokenizers.specials import Encoded, Specials
from bpe_fast import Batch, Decoder, Encoder, Model, Spelling
from bpe_fast.model import MAX_TOKENS

MAX_TOKEN_SYMBOLS = 2**26  # 26 merges can make this from a file of 1 KB
MAX_DECODED_SYMBOLS = 2**30
LONGEST_SHOWN = 256  # symbols of a piece in `vocab`
FOREIGN_BYTES = Alphabet("bytes", Spelling.identity(), {(byte,): bytes([byte]) for byte in range(256)})

Merges = Sequence[tuple[int, int]] | np.ndarray


class BpeTokenizer(Tokenizer):
    kind = "bpe"

    def __init__(self, alphabet: Alphabet, model: Model, specials: Specials) -> None:
        """Raises ValueError with the cause if the parts do not fit."""
        self.alphabet, self.model, self.specials, self.split = alphabet, model, specials, model.split
        self.vocab_size = max(int(model.ids.max()), *specials.ids.values()) + 1
        if self.vocab_size > MAX_TOKENS:
            raise ValueError(f"it has {self.vocab_size:,} ids, and the limit is {MAX_TOKENS:,}")
        self.lossless = alphabet.lossless
        self.description = f"{self.kind}, {alphabet.name}, {self.split} split, {self.vocab_size:,} ids"
        self.symbol_counts = self._by_id(model.totals(1))
        self._longest = int(self.symbol_counts.max())
        if self._longest > MAX_TOKEN_SYMBOLS:
            token = int((self.symbol_counts > MAX_TOKEN_SYMBOLS).argmax())
            raise ValueError(f"token {token} is longer than the limit of {MAX_TOKEN_SYMBOLS:,} symbols")

    @classmethod
    def from_merges(
        cls, alphabet: Alphabet, split: str, merges: Merges, special_texts: Sequence[str] = ()
    ) -> "BpeTokenizer":
        """Our own layout: the control ids, the alphabet, the merges, then the special tokens."""
        model = Model(merges, alphabet.spelling, split)
        if (model.merges < len(CONTROL_IDS)).any():
            raise ValueError("a merge joins a control token")
        return cls(alphabet, model, Specials.standard(CONTROL_IDS, special_texts, model.size))

    @property
    def merges(self) -> list[tuple[int, int]]:
        return [(left, right) for left, right in self.model.ids[self.model.merges].tolist()]

    def decode_documents(self, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        if self._longest > LONGEST_SHOWN and len(ids) * self._longest > MAX_DECODED_SYMBOLS:
            symbols = int(np.bincount(ids, minlength=self.vocab_size) @ self.symbol_counts)
            if symbols > MAX_DECODED_SYMBOLS:
                raise InputError(
                    f"these ids stand for {symbols:,} symbols, and the limit is {MAX_DECODED_SYMBOLS:,} at a "
                    "time. Decode fewer."
                )
        return self._decoder.decode(ids, offsets)

    def normalize(self, batch: Batch) -> Batch:
        return batch if self.lossless else batch.translate(self.alphabet.kept_bytes)

    def byte_table(self) -> ByteTable:
        lengths = self._by_id(self.model.totals(self.alphabet.symbol_bytes))
        for text, token in self.specials.counted.items():
            lengths[token] = len(text.encode())
        return ByteTable.from_lengths(lengths, {*self.specials.controls.values(), self.bos_id})

    def token_bytes(self) -> dict[int, bytes]:
        """The bytes of each id that text can produce, in merge order. For the bytes alphabet only."""
        first = self.alphabet.spelling.codes[0][0]
        ids = self.model.ids[first:]
        return dict(
            zip(ids.tolist(), self.decode_documents(ids, np.arange(len(ids) + 1)).to_list(), strict=True)
        )

    def _encode(self, batch: Batch, bos: int | None) -> Encoded:
        try:
            return self._encoder.encode(batch, bos)
        except ValueError as error:
            raise InputError(f"cannot encode this text: {error}. Cut it into smaller documents.") from None

    def _pieces(self) -> list[str]:
        starts: list[tuple[int, ...]] = [(symbol,) for symbol in range(self.alphabet.spelling.size)]
        for left, right in self.model.merges.tolist():
            starts.append((starts[left] + starts[right])[:LONGEST_SHOWN])
        pieces = [""] * self.vocab_size
        for token, start in zip(self.model.ids.tolist(), starts, strict=True):
            hidden = self.symbol_counts[token] - len(start)
            pieces[token] = self.alphabet.describe(start) + (f"⟨{hidden:,} more symbols⟩" if hidden else "")
        return pieces

    def _record(self) -> dict[str, Any]:
        return {
            "model": self.kind,
            "alphabet": self.alphabet.name,
            "split": self.split,
            "merges": self.merges,
        }

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.model, self.vocab_size)

    @functools.cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self.model, self.vocab_size, self.alphabet.readings, self.specials.literals)

    def _by_id(self, token_values: np.ndarray) -> np.ndarray:
        values = np.zeros(self.vocab_size, np.int64)
        values[self.model.ids] = token_values
        return values


def foreign_bpe(
    ids: Sequence[int] | np.ndarray, merges: Merges, split: str, specials: Specials
) -> BpeTokenizer:
    """A BPE that keeps a file's ids. Bytes are tokens 0 to 255, and merge i is token 256 + i."""
    model = Model(merges, FOREIGN_BYTES.spelling, split, ids)
    special_ids = list(specials.ids.values())
    if (
        min(special_ids) < 0
        or len(set(special_ids)) < len(special_ids)
        or np.isin(special_ids, model.ids).any()
    ):
        raise ValueError("a special token's id is negative, or is also another token's")
    return BpeTokenizer(FOREIGN_BYTES, model, specials)
