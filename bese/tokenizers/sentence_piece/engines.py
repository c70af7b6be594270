"""An engine turns normalized text into ids. Our kernels run a BPE, and the library runs any other model."""

import itertools
import re

import numpy as np
import sentencepiece

from bese.formats.byte_table import SENTENCEPIECE_SPACE
from bese.tokenizers.sentence_piece.vocabulary import (
    CONTROL,
    NORMAL,
    USER_DEFINED,
    ModelProto,
    PieceVocabulary,
)
from bese.tokenizers.specials import Encoded, with_bos
from bese.tokenizers.stages import ChainedIds
from bpe_fast import Batch, Encoder
from bpe_fast.batch import PADDING
from bpe_fast.chain import Chain, one_text
from bpe_fast.encoding.fallback import Fallback
from bpe_fast.encoding.ranked import BYTES, model_from_ranks
from bpe_fast.intrinsics import get, store_word
from bpe_fast.jit import helper, kernel
from bpe_fast.trie import Trie, longest_match, make_trie

# In a text that was not normalized, the library would alter its sign for a space, and any bad UTF-8.
UNSAFE = re.compile(f"([{SENTENCEPIECE_SPACE}\udc80-\udcff]+)")
CODE_BYTES = 4


class KernelEngine:
    """This engine runs SentencePiece's BPE as a BPE of bytes, whose first merges build the characters.

    Those first merges are called steps. A user-defined symbol never merges, so it acts as a character that no
    other piece holds. A symbol of several characters is first replaced by a code that is not valid UTF-8. A
    token that is not a piece in the end falls back to its bytes.
    """

    def __init__(self, vocabulary: PieceVocabulary, bos: int, dtype: np.dtype) -> None:
        symbols, pieces = _pieces_that_text_can_reach(vocabulary)
        long_symbols = {token: text.encode() for token, text in symbols.items() if len(text) > 1}
        self._symbols = make_trie([*long_symbols.values()], [*long_symbols]) if long_symbols else None
        merged = [token for token, text in pieces.items() if len(text) > 1]
        ids = {text.encode(): token for token, text in (pieces | symbols).items() if len(text) == 1}
        ids |= {_code.py_func(token).to_bytes(CODE_BYTES, "little"): token for token in long_symbols}  # type: ignore[attr-defined]
        characters = {*ids, *map(str.encode, set("".join(pieces.values())))}
        steps = sorted({text[:length] for text in characters for length in range(2, len(text) + 1)})

        # Tokens are numbered as bytes, then steps, then pieces, then BOS. Steps come before all scores.
        scores = np.array([piece.score for piece in vocabulary.proto.pieces])[merged]
        ranks = np.concatenate([np.arange(-len(steps), 0), np.unique(-scores, return_inverse=True)[1]])
        tokens = Batch.of([*steps, *(vocabulary.texts[token] for token in merged)])
        self._bos = BYTES + tokens.texts
        model = model_from_ranks(tokens, ranks, np.arange(BYTES, self._bos), np.arange(BYTES), "none")
        self._encoder = Encoder(model, self._bos + 1)

        unknown, byte_ids, spellings = vocabulary.library.unk_id(), vocabulary.byte_ids, {}
        short = [*(bytes([byte]) for byte in range(BYTES)), *steps]
        for token, text in enumerate(short):
            if byte_ids and text not in ids:
                written = SENTENCEPIECE_SPACE.encode() if text == b" " and vocabulary.escapes else text
                spellings[token] = [byte_ids[byte] for byte in written]
        final_ids = np.array([*(ids.get(text, unknown) for text in short), *merged, bos], dtype)
        self._fallback = Fallback(final_ids, spellings, -1 if byte_ids else unknown)

    def encode(self, batch: Batch, bos: int | None) -> Encoded:
        if self._symbols:
            coded = Batch(np.empty(2 * batch.size + PADDING, np.uint8), np.zeros_like(batch.offsets))
            _replace_symbols(self._symbols, batch, coded)
            batch = coded
        return self._fallback.apply(*self._encoder.encode(batch, None if bos is None else self._bos))

    def chain(self, chain: Chain, batch: Batch) -> ChainedIds:
        if self._symbols:
            coded = one_text(2 * len(batch.data))
            chain.add(_replace_symbols, self._symbols, batch, coded)
            batch = coded
        return *self._fallback.chain(chain, *self._encoder.chain(chain, batch)), None


class LibraryEngine:
    """This engine gives the library a copy of the model without its normalizer, which we have run."""

    def __init__(self, vocabulary: PieceVocabulary, dtype: np.dtype) -> None:
        proto = ModelProto(pieces=vocabulary.proto.pieces, trainer_spec=vocabulary.proto.trainer_spec)
        spec = proto.normalizer_spec
        spec.add_dummy_prefix = spec.remove_extra_whitespaces = False
        spec.escape_whitespaces = vocabulary.escapes
        for token in vocabulary.names_of(USER_DEFINED).keys() - vocabulary.matchable(USER_DEFINED).keys():
            proto.pieces[token].type = CONTROL  # Only the normalizer could match this symbol.
        self._library = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
        self._vocabulary, self._dtype = vocabulary, dtype

    def encode(self, batch: Batch, bos: int | None) -> Encoded:
        lists = [self._encode_text(text.decode(errors="surrogateescape")) for text in batch.to_list()]
        offsets = np.cumsum([0, *map(len, lists)])
        return with_bos(np.fromiter(itertools.chain(*lists), self._dtype, offsets[-1]), offsets, bos)

    def chain(self, chain: Chain, batch: Batch) -> ChainedIds:
        return *batch, lambda text: self._encode_text(text.decode(errors="surrogateescape"))

    def token_lengths(self, batch: Batch) -> np.ndarray:
        """Return each token's length, with 0 for BOS. Unlike an id, this also tells an <unk>'s length."""
        lengths = []
        for text in batch.to_list():
            spans = self._library.encode_as_offset_mapping(text)["offsets"]
            lengths += [0, *(stop - start for start, stop in spans)]
        return np.array(lengths, np.int64)

    def _encode_text(self, text: str) -> list[int]:
        if not (self._vocabulary.escapes and self._vocabulary.byte_ids):
            return self._library.encode(text)
        ids: list[int] = []
        for number, part in enumerate(UNSAFE.split(text)):
            if number % 2:  # `split` puts the matches at the odd places.
                ids += [self._vocabulary.byte_ids[byte] for byte in part.encode(errors="surrogateescape")]
            else:
                ids += self._library.encode(part)
        return ids


def _pieces_that_text_can_reach(vocabulary: PieceVocabulary) -> tuple[dict[int, str], dict[int, str]]:
    """Return the user-defined symbols and the normal pieces, by id."""
    symbols, pieces = vocabulary.matchable(USER_DEFINED), vocabulary.matchable(NORMAL)
    if single := {text for text in symbols.values() if len(text) == 1}:
        pieces = {token: text for token, text in pieces.items() if single.isdisjoint(text)}
    return symbols, pieces


@helper
def _code(token: int) -> int:
    """Return four bytes, of which the first starts no character and the others hold the id."""
    return 0x808080FF | (token >> 14 & 0x7F) << 8 | (token >> 7 & 0x7F) << 16 | (token & 0x7F) << 24


@kernel
def _replace_symbols(symbols: Trie, batch: Batch, out: Batch) -> None:
    size = 0
    for text in range(len(batch.offsets) - 1):
        at, stop = batch.offsets[text], batch.offsets[text + 1]
        while at < stop:
            token, end = longest_match(symbols, batch.data, at, stop)
            store_word(out.data, size, _code(token) if token >= 0 else get(batch.data, at))
            at, size = end, size + (CODE_BYTES if token >= 0 else 1)
        out.offsets[text + 1] = size
