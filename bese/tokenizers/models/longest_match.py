"""These classes treat tokens as byte strings. They encode by the longest match, and decode by joining."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from bese.tokenizers.specials import Encoded
from bpe_fast import Batch
from bpe_fast.batch import PADDING
from bpe_fast.chain import Chain, one_text
from bpe_fast.intrinsics import copy_bytes, get, put
from bpe_fast.jit import kernel
from bpe_fast.model import id_dtype
from bpe_fast.trie import Trie, longest_match, make_trie


class LongestMatcher:
    """A LongestMatcher takes the longest token at each place. A byte that starts none is `unknown`."""

    def __init__(self, tokens: Mapping[int, bytes], unknown: int, vocab_size: int) -> None:
        self._trie = make_trie(list(tokens.values()), list(tokens))
        self._unknown, self._dtype = unknown, id_dtype(vocab_size)

    def encode(self, batch: Batch, pieces: Batch) -> Encoded:
        ids, offsets = np.empty(batch.size, self._dtype), np.zeros_like(batch.offsets)
        _match(self._trie, pieces, batch.offsets, self._unknown, ids, offsets)
        return ids[: offsets[-1]], offsets

    def chain(self, chain: Chain, batch: Batch, pieces: Batch) -> Encoded:
        """The chain stops at a text that has an unknown byte."""
        ids, offsets = np.empty(len(batch.data), self._dtype), np.zeros(2, np.int64)
        chain.add(_match, self._trie, pieces, batch.offsets, self._unknown, ids, offsets, high=0)
        return ids, offsets


class TokenTexts:
    """TokenTexts holds the bytes of each id, and decodes by joining them."""

    def __init__(self, texts: Sequence[bytes]) -> None:
        self._texts = Batch.of(texts)
        self.lengths = np.diff(self._texts.offsets).astype(np.int32)

    def decode(self, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        ids = np.require(ids, id_dtype(len(self.lengths)), ["C", "W"])
        size = int(self.lengths.take(ids).sum(dtype=np.int64))
        texts = Batch(np.empty(size + PADDING, np.uint8), np.zeros(len(offsets), np.int64))
        _join(self._texts, ids, np.array(offsets, np.int64), texts)
        return texts

    def chain(self, chain: Chain, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        text = one_text(16 * len(ids))
        chain.add(_join, self._texts, ids, offsets, text, low=True)
        return text

    def lengths_without(self, markers: bytes, literal_ids: Collection[int]) -> np.ndarray:
        """Return each text's length without its `markers`. The texts of `literal_ids` count in full."""
        if not markers:
            return self.lengths.copy()
        is_marker = np.isin(self._texts.data, list(markers))
        counts = np.diff(np.concatenate(([0], np.cumsum(is_marker)))[self._texts.offsets])
        counts[list(literal_ids)] = 0
        return self.lengths - counts


@kernel
def _match(
    trie: Trie, pieces: Batch, text_offsets: np.ndarray, unknown: int, ids: np.ndarray, offsets: np.ndarray
) -> int:
    """Fill `ids` and `offsets`, and return the number of unknown bytes."""
    piece = written = unknowns = 0
    for text in range(len(text_offsets) - 1):
        start = text_offsets[text]
        while start < text_offsets[text + 1]:
            while get(pieces.offsets, piece) <= start:
                piece += 1
            token, end = longest_match(trie, pieces.data, start, get(pieces.offsets, piece))
            put(ids, written, token if token >= 0 else unknown)
            start, written, unknowns = end, written + 1, unknowns + (token < 0)
        offsets[text + 1] = written
    return unknowns


@kernel
def _join(tokens: Batch, ids: np.ndarray, offsets: np.ndarray, texts: Batch) -> bool:
    """Fill `texts`, and return False if its data is too short."""
    size = 0
    for text in range(len(offsets) - 1):
        for at in range(offsets[text], offsets[text + 1]):
            start = get(tokens.offsets, get(ids, at))
            length = get(tokens.offsets, get(ids, at) + 1) - start
            if size + length + PADDING > len(texts.data):
                return False
            for step in range(0, length, 16):
                copy_bytes(texts.data, size + step, tokens.data, start + step, 16)
            size += length
        texts.offsets[text + 1] = size
    return True
