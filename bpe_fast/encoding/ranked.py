"""This module finds the merges of a vocabulary that gives only ranks, as tiktoken's and SentencePiece's do.

Those libraries join the two neighbours whose joined bytes have the lowest rank, so a token could be made in
several ways. But wherever a token forms, the merges inside it came in the order that they would on its bytes
alone. So only one way ever happens: the last step of encoding the token's own bytes. That step needs only
shorter tokens, so the merges can be found from the shortest token to the longest.
"""

from collections.abc import Sequence

import numpy as np

from bpe_fast.batch import Batch
from bpe_fast.encoding.merge_long import merge_long_piece
from bpe_fast.encoding.merge_short import merge_lanes, open_lane, write_lane
from bpe_fast.encoding.merge_table import MergeTable, add_merge, empty_table
from bpe_fast.encoding.merge_workspace import (
    LANE_SYMBOLS,
    LANES,
    MergeWorkspace,
    load_symbols,
    make_workspace,
)
from bpe_fast.jit import kernel
from bpe_fast.model import MAX_TOKENS, Model
from bpe_fast.spelling import Spelling

BYTES = 256
Numbers = Sequence[int] | np.ndarray


def model_from_ranks(
    tokens: Batch, ranks: Numbers, ids: Numbers, byte_ids: Numbers, split: str, whole_pieces: bool = False
) -> Model:
    """Return the model of distinct `tokens` of two bytes or more, each with its rank and its id.

    A token that no merge can reach is left out or, with `whole_pieces`, stands for a piece of just its bytes.

    >>> tokens = Batch.of([b"abc", b"bc", b"ab"])
    >>> model = model_from_ranks(tokens, [2, 0, 1], [9, 8, 7], range(10, 266), "none")
    >>> model.merges.tolist(), model.ids[256:].tolist()
    ([[98, 99], [97, 98], [97, 256]], [8, 7, 9])
    """
    lengths, ids = np.diff(tokens.offsets), np.asarray(ids, np.int64)
    if BYTES + tokens.texts > MAX_TOKENS or lengths.min(initial=2) < 2:
        raise ValueError(
            f"a vocabulary can have at most {MAX_TOKENS:,} tokens, and a merged one needs two bytes"
        )
    ranks = np.unique(ranks, return_inverse=True)[1]
    by_length = np.argsort(lengths.astype(np.min_scalar_type(lengths.max(initial=0))), kind="stable")
    halves = _find_halves(tokens, ranks, by_length)

    # Where the ranks are an order in which the merges could have been learned, the model needs none.
    reachable = halves[:, 0] >= 0
    order = by_length[reachable[by_length]]
    half_ranks = np.pad(ranks, (BYTES, 0), constant_values=-1)[halves[order]]
    in_order = (half_ranks < ranks[order, None]).all() and np.bincount(ranks[order]).max(initial=0) <= 1
    if in_order:
        order = order[np.argsort(ranks[order])]
    renumbered = np.arange(BYTES + tokens.texts)
    renumbered[BYTES + order] = BYTES + np.arange(len(order))
    unreachable = np.flatnonzero(~reachable).tolist() if whole_pieces else []
    return Model(
        renumbered[halves[order]],
        split=split,
        ids=np.concatenate([np.asarray(byte_ids, np.int64), ids[order]]),
        ranks=None if in_order else ranks[order],
        whole_pieces={tokens.text(index): int(ids[index]) for index in unreachable},
    )


def _find_halves(tokens: Batch, ranks: np.ndarray, by_length: np.ndarray) -> np.ndarray:
    """Return each token's two halves, or -1. A half is a byte, or BYTES plus an index into `tokens`."""
    size, longest = BYTES + tokens.texts, int(np.diff(tokens.offsets).max(initial=0))
    numbers = np.arange(size, dtype=np.uint32)
    table = empty_table(np.pad(ranks, (BYTES, 0)), numbers, Spelling.identity().table)
    halves = np.full((tokens.texts, 2), -1, np.int64)
    _encode_tokens(table, make_workspace(longest), tokens, by_length, np.empty(longest, np.uint32), halves)
    return halves


@kernel
def _encode_tokens(
    table: MergeTable,
    work: MergeWorkspace,
    tokens: Batch,
    by_length: np.ndarray,
    out: np.ndarray,
    halves: np.ndarray,
) -> None:
    """Encode each token with the merges of the shorter ones. If two tokens are left, they are its halves.

    Short tokens of one length are encoded side by side.
    """
    data, offsets = tokens
    done, start = 0, 0
    while done < len(by_length):
        length, lanes = offsets[by_length[done] + 1] - offsets[by_length[done]], 0
        for index in by_length[done : done + (LANES if length <= LANE_SYMBOLS else 1)]:
            if offsets[index + 1] - offsets[index] > length:
                break
            load_symbols(table, work, lanes, data, offsets[index], offsets[index + 1])
            lanes += 1
        if length <= LANE_SYMBOLS:
            for lane in range(lanes):
                open_lane(work, lane, length)
            merge_lanes(table, work, lanes)
        for lane in range(lanes):
            if length <= LANE_SYMBOLS:
                count = write_lane(table, work, lane, out, start)
            else:
                count = merge_long_piece(table, work, length, out, start)
            if count == 2:
                index = by_length[done + lane]
                halves[index, 0], halves[index, 1] = out[0], out[1]
                add_merge(table, halves[index, 0], halves[index, 1], BYTES + index)
        done += lanes
