"""WordPiece merges the pair that most raises the corpus's likelihood under a unigram model.

With f(x) = x log x, that log likelihood is the sum of f(count) over the tokens, less f(all tokens). A merge
changes four of those terms. The cells and the pair index are the BPE trainer's.
"""

import math
from collections.abc import Sequence

import numpy as np

from bese.tokenizers.models.wordpiece import MAX_PIECE_BYTES
from bpe_fast import Batch, Spelling
from bpe_fast.jit import helper, kernel
from bpe_fast.training.cells import Cells, lay_out
from bpe_fast.training.initial_index import index_symbol_pairs
from bpe_fast.training.merge_step import (
    SEEN,
    WEIGHT,
    StepWorkspace,
    list_new_pairs,
    make_step_workspace,
    plan_parts,
    replace_pair,
    update_counts,
)
from bpe_fast.training.pair_index import (
    COUNT,
    HEAP_SIZE,
    KEY,
    PairIndex,
    drop_stale_positions,
    find_slot,
    needs_positions,
    needs_slots,
    pair_of,
    with_more_slots,
)
from bpe_fast.training.trainer import Pair, Progress


def learn_by_likelihood(
    pieces: Sequence[Batch],
    counts: np.ndarray | None,
    spelling: Spelling,
    vocab_size: int,
    threads: int,
    progress: Progress,
) -> list[Pair]:
    """Learn merges as `bpe_fast`'s `learn_merges` does, but choose each pair by its gain in likelihood."""
    cells, symbols = lay_out(pieces, counts, spelling, vocab_size, threads)
    index = index_symbol_pairs(cells, symbols, spelling.size, 0, threads)
    work, stack = make_step_workspace(cells, index, 1), np.empty(128, np.int64)
    token_counts = np.zeros(cells.separator + 1, np.int64)
    _count_symbols(cells, token_counts)
    total = int(token_counts[:-1].sum())
    merges: list[Pair] = []
    while (token := spelling.size + len(merges)) < cells.separator:
        slot = _best_gain_slot(index, cells.lengths, token_counts, total, stack)
        if slot < 0:
            break
        if needs_slots(index, slot, token):
            index = with_more_slots(index, room=2 * token + 2)
            continue
        if needs_positions(index, slot):
            drop_stale_positions(index, cells, threads)
        left, right, merged = _merge(cells, index, work, slot, token)
        token_counts[left] -= merged
        token_counts[right] -= merged
        token_counts[token] = merged
        total -= merged
        merges.append((left, right))
        progress(len(merges))
    return merges


@helper
def _x_log_x(count: int) -> float:
    return count * math.log(count) if count else 0.0


@helper
def _gain(pairs: int, left: int, right: int, total: int, same: bool) -> float:
    """Return the gain from merging a pair. All arguments but `same` are counts."""
    if same:
        pairs = min(pairs, left // 2)  # in a run, a token can join only one of its two pairs
        parts = _x_log_x(left - 2 * pairs) - _x_log_x(left)
    else:
        parts = (_x_log_x(left - pairs) - _x_log_x(left)) + (_x_log_x(right - pairs) - _x_log_x(right))
    return parts + _x_log_x(pairs) + (_x_log_x(total) - _x_log_x(total - pairs))


@kernel
def _best_gain_slot(
    index: PairIndex, lengths: np.ndarray, token_counts: np.ndarray, total: int, stack: np.ndarray
) -> int:
    """Return the slot of the best pair, or -1. Ties go to the smallest pair.

    A pair that occurs n times gains less than n (log(total / n) + 1), which grows with n. So the walk down
    the heap of counts turns back wherever that bound falls below the best gain so far.
    """
    best, best_gain = -1, -math.inf
    stack[0], depth = 0, 1  # `stack[:depth]` holds the nodes of the heap that are still to be visited
    while depth:
        depth -= 1
        node = stack[depth]
        if node >= index.sizes[HEAP_SIZE]:
            continue
        most = min(index.heap[node, COUNT], total)
        if most * (math.log(total / most) + 1) < best_gain:
            continue
        stack[depth], stack[depth + 1] = 2 * node + 2, 2 * node + 1
        depth += 2
        slot = find_slot(index, index.heap[node, KEY])
        left, right = pair_of(index, slot)
        if index.records[slot, COUNT] and lengths[left] + lengths[right] <= MAX_PIECE_BYTES:
            gain = _gain(
                index.records[slot, COUNT], token_counts[left], token_counts[right], total, left == right
            )
            if gain > best_gain or (
                gain == best_gain and index.records[slot, KEY] < index.records[best, KEY]
            ):
                best, best_gain = slot, gain
    return best


@kernel
def _merge(
    cells: Cells, index: PairIndex, work: StepWorkspace, slot: int, token: int
) -> tuple[int, int, int]:
    """Make the merge. Return the pair, and how many occurrences of it were replaced."""
    only_part, parts, merged = 0, 1, 0
    left, right = pair_of(index, slot)
    plan_parts(cells, index, work, slot, token, parts)
    replace_pair(cells, index, work, slot, token, only_part)
    for neighbour in work.seen[0, : work.parts[0, SEEN]]:
        if neighbour & 1:  # each replaced occurrence has exactly one neighbour on its right
            merged += work.tallies[0, neighbour, WEIGHT]
    update_counts(cells, index, work, slot, token, parts)
    list_new_pairs(cells, index, work, slot, only_part)
    return left, right, merged


@kernel
def _count_symbols(cells: Cells, token_counts: np.ndarray) -> None:
    for position in range(len(cells.ids)):
        token_counts[cells.ids[position]] += cells.weights[position >> cells.shift]
