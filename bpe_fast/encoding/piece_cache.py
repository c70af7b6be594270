"""The piece cache is a hash table from a short piece to its few ids.

An entry takes 32 bytes: 16 for the piece's key, and 16 for its ids, packed as packed_ids.py says. A piece
hashes to a line of two entries, which is one line of the processor's cache. So a lookup costs at most one
wait for memory, and never probes further. A new piece pushes the older entry out of its line.
"""

from typing import NamedTuple

import numpy as np

from bpe_fast.batch import aligned_zeros
from bpe_fast.encoding.packed_ids import pack_ids
from bpe_fast.encoding.piece_store import PieceStore, empty_store
from bpe_fast.intrinsics import copy_bytes, folded_multiply, get
from bpe_fast.jit import helper
from bpe_fast.piece_keys import GOLDEN, SHORT_PIECE, short_key

ENTRY_SIZE = 4  # int64: two for the key, then two for the ids
IDS = 2  # the ids begin this far into an entry
LINE_SIZE = 2 * ENTRY_SIZE
GROUP_SIZE = 512  # so many pieces are looked up together
SALT = 0x2545F4914F6CDD1D

Key = tuple[int, int, int]  # a piece's `low` and `high`, and where its line begins in the cache's entries


class PieceCache(NamedTuple):
    """One thread owns a cache. The last three arrays describe the group of pieces that it is encoding.

    A short piece whose ids do not fit in an entry has an entry with no ids.
    """

    entries: np.ndarray  # int64 [lines * LINE_SIZE]
    large_pieces: PieceStore  # the pieces that are too long for an entry, or have too many ids
    whole_pieces: PieceStore  # `Model.whole_pieces`
    cuts: np.ndarray  # `fragments.cut_table`
    keys: np.ndarray  # int64 [GROUP_SIZE * 3]: the Key of each piece
    misses: np.ndarray  # int64 [GROUP_SIZE]: the indices of the pieces that are not in the cache
    found: np.ndarray  # int64 [GROUP_SIZE * 2]: the packed ids of each piece


def make_cache(size: int, whole_pieces: PieceStore, cuts: np.ndarray) -> PieceCache:
    """Return an empty cache of `size` bytes, a power of two. Its large pieces take up to half as much."""
    return PieceCache(
        entries=aligned_zeros(size // 8),
        large_pieces=empty_store(size // 256 - 1, size // 4),
        whole_pieces=whole_pieces,
        cuts=cuts,
        keys=np.empty(3 * GROUP_SIZE, np.int64),
        misses=np.empty(GROUP_SIZE, np.int64),
        found=aligned_zeros(2 * GROUP_SIZE),
    )


def enlarge_cache(cache: PieceCache, size: int) -> PieceCache:
    """Return a larger cache with the same short pieces.

    A piece's line is the low bits of its hash. So repeating the old entries puts each piece in its new line.
    """
    larger = make_cache(size, cache.whole_pieces, cache.cuts)
    larger.entries.reshape(-1, len(cache.entries))[:] = cache.entries
    return larger


@helper
def cache_key(cache: PieceCache, data: np.ndarray, start: int, length: int) -> Key:
    """Return the piece's Key. All long pieces get the same one, which is never stored."""
    low, high = short_key(data, start, min(length, SHORT_PIECE + 1))
    return low, high, folded_multiply(low ^ SALT, high ^ GOLDEN) & (len(cache.entries) - LINE_SIZE)


@helper
def find_entry(cache: PieceCache, key: Key) -> tuple[int, bool]:
    """Return where the piece's ids would be in `cache.entries`, and whether they are. It takes no branch."""
    low, high, line = key
    entry = line + ENTRY_SIZE * (not _holds(cache.entries, line, low, high))
    return entry + IDS, _holds(cache.entries, entry, low, high)


@helper
def add_entry(cache: PieceCache, key: Key, ids: np.ndarray, at: int, count: int) -> None:
    """Give a short piece the ids `ids[at : at + count]`. The line's first entry moves to second place."""
    low, high, line = key
    entries = cache.entries
    copy_bytes(entries, line + ENTRY_SIZE, entries, line, 32)
    entries[line], entries[line + 1] = low, high
    pack_ids(entries, line + IDS, ids, at, count)


@helper
def _holds(entries: np.ndarray, entry: int, low: int, high: int) -> bool:
    return ((get(entries, entry) ^ low) | (get(entries, entry + 1) ^ high)) == 0
