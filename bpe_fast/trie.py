"""A trie holds byte strings, so that a kernel can find the longest one that starts at a position."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bpe_fast.batch import Batch
from bpe_fast.intrinsics import get, shift_right, wrapping_multiply
from bpe_fast.jit import helper, kernel
from bpe_fast.piece_keys import GOLDEN


class Trie(NamedTuple):
    """Each slot of an open-addressing table is a node. The root is the node after the last slot."""

    edges: np.ndarray  # int64 [slots]: `parent << 8 | byte`, or -1
    values: np.ndarray  # int32 [slots]: the value of the string that ends at the node, or -1
    shift: int  # turns a hash into a slot


def make_trie(strings: Sequence[bytes], values: Sequence[int]) -> Trie:
    """Return a trie of non-empty strings. If a string is given twice, its first value counts."""
    batch = Batch.of(strings)
    bits = (2 * batch.size + 2).bit_length()
    trie = Trie(np.full(1 << bits, -1, np.int64), np.full(1 << bits, -1, np.int32), 64 - bits)
    _insert(trie, batch, np.array(values, np.int64))
    return trie


@helper
def longest_match(trie: Trie, data: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    """Return the value and end of the longest string that starts `data[start:stop]`, or (-1, start + 1)."""
    node, value, end = len(trie.edges), -1, start + 1
    for at in range(start, stop):
        node = _child(trie, node, get(data, at))
        if get(trie.edges, node) < 0:
            break
        if get(trie.values, node) >= 0:
            value, end = get(trie.values, node), at + 1
    return value, end


@helper
def _child(trie: Trie, node: int, byte: int) -> int:
    """Return the slot of that child, or the empty slot where it belongs."""
    edge = node << 8 | byte
    slot = shift_right(wrapping_multiply(edge, GOLDEN), trie.shift)
    while get(trie.edges, slot) != edge and get(trie.edges, slot) >= 0:
        slot = (slot + 1) & (len(trie.edges) - 1)
    return slot


@kernel
def _insert(trie: Trie, strings: Batch, values: np.ndarray) -> None:
    for index in range(len(values)):
        node = len(trie.edges)
        for at in range(strings.offsets[index], strings.offsets[index + 1]):
            parent, node = node, _child(trie, node, get(strings.data, at))
            trie.edges[node] = parent << 8 | get(strings.data, at)
        if trie.values[node] < 0:
            trie.values[node] = values[index]
