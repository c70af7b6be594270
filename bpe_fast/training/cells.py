"""The trainer holds its text as one array of cells, one for each symbol, which merges change in place.

A token covers as many cells as it has symbols. Its id stands in its first and its last cell, so both its
neighbours are one read away. A merge also overwrites the first cell of its right half. Here `ab` becomes X,
`cd` becomes Y, and then XY becomes Z:

    a b c d e  ->  X X c d e  ->  X X Y Y e  ->  Z X Z Z e

The X that is left inside Z is never read as a token. Ids only grow, so a position that once started a pair
still does exactly when both ids are still in their first cells.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bpe_fast.batch import Batch
from bpe_fast.intrinsics import get, put
from bpe_fast.jit import helper, kernel
from bpe_fast.spelling import CODE_ROW, LONGEST_CODE, Spelling
from bpe_fast.threads import map_on_threads, run_on_threads

MAX_CELLS = 2**32 - 1  # positions are uint32
MARGIN = 8  # so many separators stand before the first piece
WEIGHT_SHIFT = 3  # counted pieces start at multiples of 8 cells, so one weight serves 8


class Cells(NamedTuple):
    ids: np.ndarray  # uint16 or uint32 [cells]
    separator: int  # the id between pieces; it is the vocabulary size, so no token has it
    weights: np.ndarray  # int64; the piece at a position occurs `weights[position >> shift]` times
    shift: int
    lengths: np.ndarray  # int64 [separator + 1]: the cells that each token covers


@helper
def pair_starts_at(cells: Cells, position: int, left: int, right: int, left_length: int) -> bool:
    return (get(cells.ids, position) == left) & (get(cells.ids, position + left_length) == right)


def lay_out(
    batches: Sequence[Batch], counts: np.ndarray | None, spelling: Spelling, vocab_size: int, threads: int
) -> tuple[Cells, int]:
    """Return the cells of the pieces, and the number of symbols in them. Piece i occurs `counts[i]` times."""
    align = 1 if counts is None else 1 << WEIGHT_SHIFT
    sections = [section for batch in batches for section in batch.sections()]
    sizes = list(map_on_threads(lambda section: _measure(section, spelling.table, align), sections, threads))
    starts = np.cumsum([MARGIN] + [cells for cells, _ in sizes])
    first_pieces = np.cumsum([0] + [section.texts for section in sections])
    symbols = sum(symbols for _, symbols in sizes)
    cells = _empty_cells(starts[-1], symbols, spelling.size, vocab_size, weighted=counts is not None)

    def spell(index: int) -> None:
        weights = cells.weights[:0] if counts is None else counts[first_pieces[index] :]
        _spell(sections[index], weights, spelling.table, align, cells, starts[index], starts[index + 1])

    run_on_threads(spell, range(len(sections)), threads)
    return cells, symbols


def lay_out_tokens(
    sections: Sequence[tuple[np.ndarray, np.ndarray]],
    counts: np.ndarray | None,
    frozen: np.ndarray,
    vocab_size: int,
) -> tuple[Cells, int]:
    """Do what `lay_out` does, for pieces that are given as tokens and offsets.

    Each token takes one cell. A `frozen` token is written as a separator, so that nothing joins it.
    """
    align = 1 if counts is None else 1 << WEIGHT_SHIFT
    widths = [(np.diff(offsets) + align) & -align for _, offsets in sections]  # with one separator or more
    symbols, start = sum(len(tokens) for tokens, _ in sections), MARGIN
    size = MARGIN + sum(width.sum() for width in widths)
    cells = _empty_cells(size, symbols, len(frozen), vocab_size, weighted=counts is not None)
    cells.ids[:] = cells.separator
    symbol_of = np.where(frozen, cells.separator, np.arange(len(frozen)))
    for (tokens, offsets), width in zip(sections, widths, strict=True):
        shifts = start + np.cumsum(width) - width - offsets[:-1]
        cells.ids[np.arange(len(tokens)) + np.repeat(shifts, np.diff(offsets))] = symbol_of[tokens]
        start += width.sum()
    if counts is not None and widths:
        cells.weights[MARGIN >> WEIGHT_SHIFT :] = np.repeat(counts, np.concatenate(widths) >> WEIGHT_SHIFT)
    return cells, symbols


def _empty_cells(size: int, symbols: int, base_size: int, vocab_size: int, weighted: bool) -> Cells:
    if size > MAX_CELLS:
        raise ValueError(f"{symbols:,} symbols are too many to train on at once; the limit is {MAX_CELLS:,}")
    separator = min(vocab_size, base_size + symbols)  # every merge removes a token
    ids = np.empty(size, np.uint16 if separator < 2**16 else np.uint32)
    ids[:MARGIN] = separator
    lengths = np.ones(separator + 1, np.int64)
    if weighted:
        return Cells(ids, separator, np.zeros(size >> WEIGHT_SHIFT, np.int64), WEIGHT_SHIFT, lengths)
    return Cells(ids, separator, np.ones(1, np.int64), 62, lengths)  # all positions share the one weight


@kernel
def _measure(pieces: Batch, codes: np.ndarray, align: int) -> tuple[int, int]:
    """Return the cells that the pieces take with their separators, and the symbols among those."""
    cells = symbols = 0
    for piece in range(len(pieces.offsets) - 1):
        length = 0
        for at in range(pieces.offsets[piece], pieces.offsets[piece + 1]):
            length += get(codes, get(pieces.data, at) * CODE_ROW + LONGEST_CODE)
        symbols += length
        cells += (length + align) & -align
    return cells, symbols


@kernel
def _spell(
    pieces: Batch, counts: np.ndarray, codes: np.ndarray, align: int, cells: Cells, cursor: int, stop: int
) -> None:
    """Fill the cells from `cursor` to `stop`, and their weights unless `counts` is empty."""
    ids = cells.ids
    for piece in range(len(pieces.offsets) - 1):
        first = cursor
        for at in range(pieces.offsets[piece], pieces.offsets[piece + 1]):
            row = get(pieces.data, at) * CODE_ROW
            put(ids, cursor, get(codes, row))  # copying all three needs no branch on the code's length
            put(ids, cursor + 1, get(codes, row + 1))
            put(ids, min(cursor + 2, stop - 1), get(codes, row + 2))
            cursor += get(codes, row + LONGEST_CODE)
        end = (cursor + align) & -align
        for position in range(cursor, end):
            put(ids, position, cells.separator)
        cursor = end
        if len(counts):
            for block in range(first >> WEIGHT_SHIFT, end >> WEIGHT_SHIFT):
                cells.weights[block] = counts[piece]
