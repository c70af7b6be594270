"""A text can be cut between any two bytes that no token holds side by side, and no id changes.

The parts are called fragments. A model with no split sends them through the piece cache in the place of
pieces. For a SentencePiece model they turn out to be about its words.
"""

import numpy as np

from bpe_fast.batch import Batch, Scratch
from bpe_fast.chain import Chain
from bpe_fast.intrinsics import get, load_word, put
from bpe_fast.jit import helper, kernel


def cut_table(joinable: np.ndarray) -> np.ndarray:
    """Return a table that has 1 at `second << 8 | first` if a text may be cut between those two bytes."""
    return np.ascontiguousarray(~joinable.T).ravel().view(np.uint8)


def cut_into_fragments(batch: Batch, cuts: np.ndarray, scratch: Scratch) -> Batch:
    """Return the same bytes with an offset for each fragment. The offsets live in `scratch`."""
    offsets = scratch.array("fragment offsets", batch.size + 2, np.int64)
    return Batch(batch.data, offsets[: _list_fragments(batch, cuts, offsets)])


def chain_fragments(chain: Chain, batch: Batch, cuts: np.ndarray) -> Batch:
    fragments = Batch(batch.data, np.empty(len(batch.data), np.int64))
    chain.add(_list_fragments, batch, cuts, fragments.offsets)
    return fragments


@helper
def may_cut_before(cuts: np.ndarray, data: np.ndarray, at: int) -> int:
    return get(cuts, load_word(data, at - 1) & 0xFFFF)


@kernel
def _list_fragments(batch: Batch, cuts: np.ndarray, offsets: np.ndarray) -> int:
    """Fill `offsets`, and return how many there are.

    The loop writes every position, and keeps it only if it is a cut. That needs no branch.
    """
    count = 0
    for text in range(len(batch.offsets) - 1):
        start, stop = batch.offsets[text], batch.offsets[text + 1]
        put(offsets, count, start)
        count += start < stop
        for at in range(start + 1, stop):
            put(offsets, count, at)
            count += may_cut_before(cuts, batch.data, at)
    offsets[count] = batch.offsets[-1]
    return count + 1
