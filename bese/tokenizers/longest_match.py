"""A vocabulary as plain byte strings: encoding by the longest match, and decoding by joining."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bese.tokenizers.specials import Encoded
from bpe_fast import Batch
from bpe_fast.batch import PADDING, Scratch
from bpe_fast.intrinsics import copy_bytes, get, put, shift_right, wrapping_multiply
from bpe_fast.jit import helper, kernel
from bpe_fast.model import id_dtype
from bpe_fast.piece_keys import GOLDEN
from bpe_fast.split import split_batch
from bpe_fast.threads import Lender


class _Trie(NamedTuple):
    """Each slot of an open-addressing table is a node. The root is the node after the last slot."""

    edges: np.ndarray  # int64 [slots]: `parent << 8 | byte`, or -1
    tokens: np.ndarray  # int32 [slots]: the token that ends at the node, or -1
    shift: int


class LongestMatcher:
    """Takes the longest token that starts the rest of a piece. A byte that starts none becomes `unknown`."""

    def __init__(self, tokens: Mapping[int, bytes], split: str, unknown: int, vocab_size: int) -> None:
        texts = Batch.of(list(tokens.values()))
        bits = (2 * texts.size + 2).bit_length()
        self._trie = _Trie(np.full(1 << bits, -1, np.int64), np.full(1 << bits, -1, np.int32), 64 - bits)
        _insert(self._trie, texts, np.array(list(tokens), np.int64))
        self._split, self._unknown = split, unknown
        self._dtype = id_dtype(vocab_size)
        self._scratches = Lender(Scratch)

    def encode(self, batch: Batch) -> Encoded:
        with self._scratches.borrow() as scratch:
            pieces = split_batch(batch, self._split, scratch)
            ids, offsets = scratch.array("ids", batch.size, self._dtype), np.zeros_like(batch.offsets)
            _match(self._trie, pieces, batch.offsets, self._unknown, ids, offsets)
            return ids[: offsets[-1]].copy(), offsets


class Joiner:
    """Decodes by joining `texts[id]`."""

    def __init__(self, texts: Sequence[bytes]) -> None:
        self._texts = Batch.of(texts)
        self.lengths = np.diff(self._texts.offsets)

    def decode(self, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        ids = ids.astype(np.int64)
        ends = np.concatenate(([0], np.cumsum(self.lengths[ids])))
        data = np.empty(ends[-1] + PADDING, np.uint8)
        _join(self._texts, ids, ends, data)
        return Batch(data, ends[offsets])


@helper
def _child(trie: _Trie, node: int, byte: int) -> int:
    """The slot of that child, or the empty slot where it belongs."""
    edge = node << 8 | byte
    slot = shift_right(wrapping_multiply(edge, GOLDEN), trie.shift)
    while get(trie.edges, slot) != edge and get(trie.edges, slot) >= 0:
        slot = (slot + 1) & (len(trie.edges) - 1)
    return slot


@kernel
def _insert(trie: _Trie, texts: Batch, ids: np.ndarray) -> None:
    for index in range(len(ids)):
        node = len(trie.edges)
        for at in range(texts.offsets[index], texts.offsets[index + 1]):
            parent, node = node, _child(trie, node, get(texts.data, at))
            trie.edges[node] = parent << 8 | get(texts.data, at)
        if trie.tokens[node] < 0:
            trie.tokens[node] = ids[index]


@kernel
def _match(
    trie: _Trie, pieces: Batch, text_offsets: np.ndarray, unknown: int, ids: np.ndarray, offsets: np.ndarray
) -> None:
    piece = written = 0
    for text in range(len(text_offsets) - 1):
        start = text_offsets[text]
        while start < text_offsets[text + 1]:
            while get(pieces.offsets, piece) <= start:
                piece += 1
            node, token, end = len(trie.edges), unknown, start + 1
            for at in range(start, get(pieces.offsets, piece)):
                node = _child(trie, node, get(pieces.data, at))
                if get(trie.edges, node) < 0:
                    break
                if get(trie.tokens, node) >= 0:
                    token, end = get(trie.tokens, node), at + 1
            put(ids, written, token)
            start, written = end, written + 1
        offsets[text + 1] = written


@kernel
def _join(texts: Batch, ids: np.ndarray, ends: np.ndarray, data: np.ndarray) -> None:
    for index in range(len(ids)):
        for step in range(0, ends[index + 1] - ends[index], 16):
            copy_bytes(data, ends[index] + step, texts.data, texts.offsets[ids[index]] + step, 16)
