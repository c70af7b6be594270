"""`BpeModel` runs a BPE over any alphabet, with our own ids or a foreign file's."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from bese.alphabets import Alphabet
from bese.errors import InputError
from bese.formats.byte_table import ByteTable
from bese.formats.published_bese import CONTROL_IDS
from bese.tokenizers.loss import Loss
from bese.tokenizers.specials import Encoded, Specials
from bese.tokenizers.stages import ChainedIds, TokenModel
from bpe_fast import Batch, Decoder, Encoder, Model, Spelling
from bpe_fast.chain import Chain
from bpe_fast.encoding.fallback import Fallback
from bpe_fast.model import MAX_TOKENS
from bpe_fast.threads import lazy

MAX_TOKEN_SYMBOLS = 2**26  # Only 26 merges can make a token this long, so a small file needs the limit.
MAX_DECODED_SYMBOLS = 2**30
LONGEST_SHOWN = 256  # `Tokenizer.vocab` shows this many symbols of a token.
LONGEST_STEP = 3  # An unfinished character has at most this many bytes.
FOREIGN_BYTES = Alphabet("bytes", Spelling.identity(), {(byte,): bytes([byte]) for byte in range(256)})

Merges = Sequence[tuple[int, int]] | np.ndarray


class BpeModel(TokenModel):
    """With `whole_characters`, a character that the merges cannot finish is written as single bytes."""

    kind = "bpe"

    def __init__(
        self,
        alphabet: Alphabet,
        bpe: Model,
        specials: Specials,
        whole_characters: bool = False,
        added_texts: Mapping[int, str] | None = None,
    ) -> None:
        """Raise ValueError if the parts do not fit. `added_texts` are further ids that stand for text."""
        self.alphabet, self.bpe, self.specials, self.split = alphabet, bpe, specials, bpe.split
        self.whole_characters, self._added_texts = whole_characters, added_texts or {}
        self.vocab_size = max(bpe.id_count - 1, *specials.ids.values(), *self._added_texts) + 1
        if self.vocab_size > MAX_TOKENS:
            raise ValueError(f"it has {self.vocab_size:,} ids, and the limit is {MAX_TOKENS:,}")
        if whole_characters and alphabet.name != "bytes":
            raise ValueError("only the bytes alphabet keeps characters whole")
        self.loss = Loss.NONE if alphabet.lossless else Loss.REPLACES_BYTES
        self.description = f"{self.kind}, {alphabet.name}, {self.split.partition(':')[0]} split"
        if bpe.cross_words_after is not None:
            self.description += f" up to {bpe.cross_words_after:,} ids"
        if whole_characters:
            self.description += ", whole characters"
        self.symbol_counts = self._totals(1)
        self._longest = int(self.symbol_counts.max())
        if self._longest > MAX_TOKEN_SYMBOLS:
            token = int((self.symbol_counts > MAX_TOKEN_SYMBOLS).argmax())
            raise ValueError(f"token {token} is longer than the limit of {MAX_TOKEN_SYMBOLS:,} symbols")

    @classmethod
    def from_merges(
        cls,
        alphabet: Alphabet,
        split: str,
        merges: Merges,
        special_texts: Sequence[str] = (),
        cross_words_after: int | None = None,
        whole_characters: bool = False,
        first_special: int | None = None,
    ) -> Self:
        """Build our own layout: the control ids, the alphabet, the merges, then the special tokens.

        In an extended tokenizer, these have the ids from `first_special` on, and further merges follow them.
        """
        size, ids = alphabet.spelling.size + len(merges), None
        if first_special is not None:
            special_ids = range(first_special, first_special + len(special_texts))
            if not alphabet.spelling.size <= first_special <= size or np.isin(merges, special_ids).any():
                raise ValueError("its special tokens' ids are out of range, or a merge joins one")
            ids = np.delete(np.arange(size + len(special_ids)), special_ids)
            merges = np.array(merges) - len(special_ids) * (np.array(merges) >= first_special)
        bpe = Model(merges, alphabet.spelling, split, ids, cross_words_after=cross_words_after)
        if (bpe.merges < len(CONTROL_IDS)).any():
            raise ValueError("a merge joins a control token")
        return cls(
            alphabet,
            bpe,
            Specials.standard(CONTROL_IDS, special_texts, first_special or size),
            whole_characters,
        )

    def with_merges(self, more: list[tuple[int, int]]) -> Self:
        """Return this model of our own layout with further merges, whose ids follow its last."""
        texts, first_special = list(self.specials.tokens), min(self.specials.tokens.values(), default=None)
        options = self.bpe.cross_words_after, self.whole_characters, first_special
        return self.from_merges(self.alphabet, self.split, self.merges + more, texts, *options)

    @property
    def merges(self) -> list[tuple[int, int]]:
        return [(left, right) for left, right in self.bpe.ids[self.bpe.merges].tolist()]

    def encode(self, batch: Batch, pieces: Batch, bos: int | None) -> Encoded:
        try:
            encoded = self._encoder.encode_pieces(batch, pieces, bos)
        except ValueError as error:
            raise InputError(f"cannot encode this text: {error}. Cut it into smaller documents.") from None
        return self._steps_as_bytes.apply(*encoded) if self.whole_characters else encoded

    def decode(self, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        if self._longest > LONGEST_SHOWN and len(ids) * self._longest > MAX_DECODED_SYMBOLS:
            symbols = int(np.bincount(ids, minlength=self.vocab_size) @ self.symbol_counts)
            if symbols > MAX_DECODED_SYMBOLS:
                raise InputError(
                    f"these ids stand for {symbols:,} symbols, and the limit is {MAX_DECODED_SYMBOLS:,} at a "
                    "time. Decode fewer."
                )
        return self._decoder.decode(ids, offsets)

    def chain_encoding(self, chain: Chain, batch: Batch) -> ChainedIds:
        encoded = self._encoder.chain(chain, batch)
        return *(self._steps_as_bytes.chain(chain, *encoded) if self.whole_characters else encoded), None

    def chain_decoding(self, chain: Chain, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        return self._decoder.chain(chain, ids, offsets)

    def keep(self, batch: Batch) -> Batch:
        return batch.translate(self.alphabet.kept_bytes) if self.loss else batch

    def byte_table(self, markers: bytes = b"") -> ByteTable:
        symbol_bytes = np.array(self.alphabet.symbol_bytes)
        symbol_bytes[self.alphabet.spelling.spell(markers)] = 0
        lengths = self._totals(symbol_bytes)
        for text, token in self.specials.counted.items():
            lengths[token] = len(text.encode())
        for token, text in self._added_texts.items():
            lengths[token] = len(text.encode())
        return ByteTable.from_lengths(lengths, {*self.specials.controls.values(), self.specials.bos})

    def ends_inside_byte(self, ids: np.ndarray) -> np.ndarray:
        return self._ends_inside_byte[ids]

    def token_bytes(self, longest: int = MAX_TOKEN_SYMBOLS) -> dict[int, bytes]:
        """Return the bytes of each id that text can produce, in merge order. The alphabet must be bytes."""
        ids = np.array([*self.bpe.ids[self.alphabet.spelling.codes[0][0] :], *self.bpe.whole_pieces.values()])
        ids = ids[self.symbol_counts[ids] <= longest]
        return dict(zip(ids.tolist(), self.decode(ids, np.arange(len(ids) + 1)).to_list(), strict=True))

    def character_steps(self) -> dict[int, bytes]:
        """Return the merged tokens that hold only the first bytes of one character."""
        texts = self.token_bytes(LONGEST_STEP).items()
        return {token: text for token, text in texts if len(text) > 1 and not text.decode(errors="ignore")}

    def readable_tokens(self) -> list[str]:
        starts: list[tuple[int, ...]] = [(symbol,) for symbol in range(self.alphabet.spelling.size)]
        for left, right in self.bpe.merges.tolist():
            starts.append((starts[left] + starts[right])[:LONGEST_SHOWN])
        pieces = [""] * self.vocab_size
        for token, start in zip(self.bpe.ids.tolist(), starts, strict=True):
            hidden = self.symbol_counts[token] - len(start)
            pieces[token] = self.alphabet.describe(start) + (f"⟨{hidden:,} more symbols⟩" if hidden else "")
        for piece, token in self.bpe.whole_pieces.items():
            pieces[token] = self.alphabet.describe(piece)
        for token, text in self._added_texts.items():
            pieces[token] = text
        return pieces

    def record(self) -> dict[str, Any]:
        record: dict[str, Any] = {"model": self.kind, "alphabet": self.alphabet.name, "split": self.split}
        if self.bpe.cross_words_after is not None:
            record["cross_words_after"] = self.bpe.cross_words_after
        if self.whole_characters:
            record["whole_characters"] = True
        if (first_special := min(self.specials.tokens.values(), default=self.bpe.size)) < self.bpe.size:
            record["first_special"] = first_special
        return record | {"merges": self.merges}

    @lazy
    def _ends_inside_byte(self) -> np.ndarray:
        openers = {symbol for code in self.alphabet.spelling.codes for symbol in code[:-1]}
        by_token = [symbol in openers for symbol in range(self.alphabet.spelling.size)]
        for right in self.bpe.merges[:, 1].tolist():
            by_token.append(by_token[right])
        by_id = np.zeros(self.vocab_size, bool)
        by_id[self.bpe.ids] = by_token
        return by_id

    @lazy
    def _encoder(self) -> Encoder:
        return Encoder(self.bpe, self.vocab_size)

    @lazy
    def _decoder(self) -> Decoder:
        literals = self.specials.literals | {
            token: text.encode() for token, text in self._added_texts.items()
        }
        return Decoder(self.bpe, self.vocab_size, self.alphabet.readings, literals)

    @lazy
    def _steps_as_bytes(self) -> Fallback:
        spellings = {
            token: self.alphabet.spelling.spell(text) for token, text in self.character_steps().items()
        }
        return Fallback(np.arange(self.vocab_size, dtype=self._encoder.dtype), spellings)

    def _totals(self, symbol_values: Any) -> np.ndarray:
        """Return for each id the sum of its symbols' values. A token without merges counts its bytes."""
        values = np.zeros(self.vocab_size, np.int64)
        values[self.bpe.ids] = self.bpe.totals(symbol_values)
        values[list(self.bpe.whole_pieces.values())] = list(map(len, self.bpe.whole_pieces))
        return values


def foreign_bpe(bpe: Model, specials: Specials) -> BpeModel:
    """Return the model of a BPE over raw bytes that keeps a file's ids."""
    check_special_ids(bpe, specials)
    return BpeModel(FOREIGN_BYTES, bpe, specials)


def check_special_ids(bpe: Model, specials: Specials) -> None:
    special_ids = list(specials.ids.values())
    if (
        min(special_ids) < 0
        or len(set(special_ids)) < len(special_ids)
        or np.isin(special_ids, [*bpe.whole_pieces.values()]).any()
        or np.isin(special_ids, bpe.ids).any()
    ):
        raise ValueError("a special token's id is negative, or is also another token's")
