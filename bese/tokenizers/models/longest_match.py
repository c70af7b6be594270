"""These classes treat tokens as byte strings. They encode by the longest match, and decode by joining."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from bese.tokenizers.specials import Encoded
from bpe_fast import Batch
from bpe_fast.batch import PADDING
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


class TokenTexts:
    """TokenTexts holds the bytes of each id, and decodes by joining them."""

    def __init__(self, texts: Sequence[bytes]) -> None:
        self._texts = Batch.of(texts)
        self.lengths = np.diff(self._texts.offsets).astype(np.int32)

    def decode(self, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        ids = ids.astype(np.int64)
        ends = np.concatenate(([0], np.cumsum(self.lengths[ids])))
        data = np.empty(ends[-1] + PADDING, np.uint8)
        _join(self._texts, ids, ends, data)
        return Batch(data, ends[offsets])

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
) -> None:
    piece = written = 0
    for text in range(len(text_offsets) - 1):
        start = text_offsets[text]
        while start < text_offsets[text + 1]:
            while get(pieces.offsets, piece) <= start:
                piece += 1
            token, end = longest_match(trie, pieces.data, start, get(pieces.offsets, piece))
            put(ids, written, token if token >= 0 else unknown)
            start, written = end, written + 1
        offsets[text + 1] = written


@kernel
def _join(texts: Batch, ids: np.ndarray, ends: np.ndarray, data: np.ndarray) -> None:
    for index in range(len(ids)):
        for step in range(0, ends[index + 1] - ends[index], 16):
            copy_bytes(data, ends[index] + step, texts.data, texts.offsets[ids[index]] + step, 16)
