"""The merge table is a hash table from a pair of tokens to the token that their merge makes."""

from typing import NamedTuple

import numpy as np

from bpe_fast.batch import aligned_zeros
from bpe_fast.intrinsics import get, put, shift_right, wrapping_multiply
from bpe_fast.jit import helper, kernel
from bpe_fast.model import ID_BITS, MAX_TOKENS, Model
from bpe_fast.piece_keys import GOLDEN

NO_TOKEN = MAX_TOKENS  # it has all ID_BITS set, and is also the rank of a pair that no merge joins
MAX_SYMBOLS = 2**29  # a piece that cannot be cut into fragments may have this many symbols
SPARSE_SLOTS = 2**15  # up to this size, a table is kept sparse, so that few lookups need a second try


class MergeTable(NamedTuple):
    slots: np.ndarray  # int64: left, right and token in one number, or -1; open addressing
    shift: int  # turns a hash into a slot
    symbol_pairs: np.ndarray  # int32 [256 * 256]: a copy that stays in cache; empty if there are more symbols
    ranks: np.ndarray  # int32 [tokens + 1]: the last is NO_TOKEN; empty if each token is its own rank
    lengths: np.ndarray  # int32 [tokens + 1]: the cells that each token covers; the last is 1
    ids: np.ndarray  # uint16 or uint32 [tokens]: the id of each token
    codes: np.ndarray  # Spelling.table


def empty_table(
    ranks: np.ndarray | None, ids: np.ndarray, codes: np.ndarray, symbols: int = 256
) -> MergeTable:
    """Return a table with room for a merge for each token."""
    bits = max(3 * len(ids), min(8 * len(ids), SPARSE_SLOTS)).bit_length()
    slots = aligned_zeros(1 << bits)
    slots[:] = -1
    lengths = np.ones(len(ids) + 1, np.int32)
    ranks = np.array([] if ranks is None else np.append(ranks, NO_TOKEN), np.int32)
    symbol_pairs = np.full(1 << 16 if symbols <= 256 else 0, NO_TOKEN, np.int32)
    return MergeTable(slots, 64 - bits, symbol_pairs, ranks, lengths, ids, codes)


def make_table(model: Model, dtype: np.dtype, first_token: int | None = None) -> MergeTable:
    """Return the table of the merges from `first_token` on. Each earlier token covers one cell."""
    base_size = model.spelling.size
    first_token = first_token or base_size
    ranks = None if model.ranks is None else np.pad(model.ranks, (base_size, 0))
    table = empty_table(ranks, model.ids.astype(dtype), model.spelling.table, first_token)
    _add_merges(table, model.merges[first_token - base_size :], first_token)
    return table


@helper
def pair_key(left: int, right: int) -> int:
    return left << ID_BITS | right


@helper
def home_slot(table: MergeTable, pair: int) -> int:
    """Return the slot where the search for a pair begins."""
    return shift_right(wrapping_multiply(pair, GOLDEN), table.shift)


@helper
def _find_slot(table: MergeTable, pair: int) -> int:
    """Return the pair's slot, or the empty slot where it belongs."""
    slot, mask = home_slot(table, pair), len(table.slots) - 1
    slot = (slot + _holds_another(table, slot, pair)) & mask  # a branch here would often be mispredicted
    while _holds_another(table, slot, pair):
        slot = (slot + 1) & mask
    return slot


@helper
def _holds_another(table: MergeTable, slot: int, pair: int) -> bool:
    """The XOR is zero at this pair and negative at an empty slot, so one test tells both."""
    return ((get(table.slots, slot) >> ID_BITS) ^ pair) > 0


@helper
def merged_token(table: MergeTable, pair: int) -> int:
    """Return the token that the pair makes, or NO_TOKEN."""
    return get(table.slots, _find_slot(table, pair)) & NO_TOKEN


@helper
def rank_of(table: MergeTable, token: int) -> int:
    return get(table.ranks, min(token, len(table.ids))) if len(table.ranks) else token


@helper
def length_of(table: MergeTable, token: int) -> int:
    return get(table.lengths, min(token, len(table.ids)))


@helper
def add_merge(table: MergeTable, left: int, right: int, token: int) -> None:
    slot = _find_slot(table, pair_key(left, right))
    if table.slots[slot] < 0:  # if a merge is listed twice, only the first can ever apply
        table.slots[slot] = pair_key(left, right) << ID_BITS | token
        if len(table.symbol_pairs) and left | right < 256:
            put(table.symbol_pairs, left << 8 | right, token)
    table.lengths[token] = min(length_of(table, left) + length_of(table, right), MAX_SYMBOLS)


@kernel
def _add_merges(table: MergeTable, merges: np.ndarray, first_token: int) -> None:
    for merge in range(len(merges)):
        add_merge(table, merges[merge, 0], merges[merge, 1], first_token + merge)
