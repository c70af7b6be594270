"""Vocabularies that give each token a rank, and no merge: tiktoken's and SentencePiece's.

They join the neighbours whose joined bytes have the lowest rank. Wherever a token forms, the merges inside it
came in the order that they would on its bytes alone. So only one of its possible merges ever happens: the
last step of encoding its own bytes. That step needs only shorter tokens, so the merges can be found by
length.
"""

from collections.abc import Sequence

import numpy as np

from bpe_fast.batch import Batch
from bpe_fast.encoding.merge_table import MergeTable, add_merge, empty_table
from bpe_fast.encoding.merger import (
    LANE_SYMBOLS,
    LANES,
    MergeWorkspace,
    make_workspace,
    merge_lanes,
    merge_long_piece,
    open_lane,
    spell,
    write_lane,
)
from bpe_fast.intrinsics import as_variable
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
        raise ValueError(f"it needs at most {MAX_TOKENS:,} tokens, of two bytes or more")
    ranks = np.unique(ranks, return_inverse=True)[1]
    by_length = np.argsort(lengths, kind="stable")
    parts = _find_parts(tokens, ranks, by_length)

    # Where the ranks are an order in which the merges could have been learned, the model needs none.
    reachable = parts[:, 0] >= 0
    order = by_length[reachable[by_length]]
    part_ranks = np.pad(ranks, (BYTES, 0), constant_values=-1)[parts[order]]
    in_order = (part_ranks < ranks[order, None]).all() and np.bincount(ranks[order]).max(initial=0) <= 1
    if in_order:
        order = order[np.argsort(ranks[order])]
    numbers = np.arange(BYTES + tokens.texts)
    numbers[BYTES + order] = BYTES + np.arange(len(order))
    unreachable = np.flatnonzero(~reachable).tolist() if whole_pieces else []
    return Model(
        numbers[parts[order]],
        split=split,
        ids=np.concatenate([np.asarray(byte_ids, np.int64), ids[order]]),
        ranks=None if in_order else ranks[order],
        whole_pieces={tokens.text(index): int(ids[index]) for index in unreachable},
    )


def _find_parts(tokens: Batch, ranks: np.ndarray, by_length: np.ndarray) -> np.ndarray:
    """Return each token's two parts, or -1. A part is a byte, or BYTES plus an index into `tokens`."""
    size, longest = BYTES + tokens.texts, int(np.diff(tokens.offsets).max(initial=0))
    numbers = np.arange(size, dtype=np.uint32)
    table = empty_table(np.pad(ranks, (BYTES, 0)), numbers, Spelling.identity().table)
    parts = np.full((tokens.texts, 2), -1, np.int64)
    _encode_tokens(table, make_workspace(longest), tokens, by_length, np.empty(longest, np.uint32), parts)
    return parts


@kernel
def _encode_tokens(
    table: MergeTable,
    work: MergeWorkspace,
    tokens: Batch,
    by_length: np.ndarray,
    out: np.ndarray,
    parts: np.ndarray,
) -> None:
    """Encode each token with the merges of the shorter ones. Tokens of one length share the lanes."""
    data, offsets = tokens
    done, start = 0, as_variable(0)
    while done < len(by_length):
        length, lanes = offsets[by_length[done] + 1] - offsets[by_length[done]], 0
        for index in by_length[done : done + (LANES if length <= LANE_SYMBOLS else 1)]:
            if offsets[index + 1] - offsets[index] > length:
                break
            spell(table, work, lanes, data, offsets[index], offsets[index + 1])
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
                parts[index, 0], parts[index, 1] = out[0], out[1]
                add_merge(table, parts[index, 0], parts[index, 1], BYTES + index)
        done += lanes
