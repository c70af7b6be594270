"""Learning merges: the loop that takes the commonest pair until the vocabulary is full."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np

from bpe_fast.batch import Batch
from bpe_fast.encoding.encoder import Encoded, Encoder
from bpe_fast.intrinsics import as_variable
from bpe_fast.jit import kernel
from bpe_fast.model import Model
from bpe_fast.spelling import Spelling
from bpe_fast.split import check_split
from bpe_fast.threads import map_on_threads, thread_count
from bpe_fast.training.cells import Cells, lay_out, lay_out_tokens
from bpe_fast.training.counting import PieceCounter
from bpe_fast.training.merge_step import (
    Workspace,
    list_new_pairs,
    make_workspace,
    pair_in,
    plan_parts,
    replace_pair,
    update_counts,
)
from bpe_fast.training.pair_index import (
    COUNT,
    LENGTH,
    PairIndex,
    best_slot,
    drop_stale_positions,
    index_symbol_pairs,
    index_token_pairs,
    needs_pool,
    needs_slots,
    with_more_slots,
)

Pair = tuple[int, int]
Progress = Callable[[int], None]

POSITIONS_PER_PART = 20_000  # fewer are not worth waking a thread for
POSITIONS_PER_CALL = 2_000_000  # keeps Ctrl-C and progress prompt
# In natural text the last of V merges has about 1 / (50 V) of all pairs. Far rarer pairs go unrecorded.
FLOOR_MARGIN = 512

PAUSED, NO_PAIR_LEFT, NEEDS_SLOTS, NEEDS_POOL, NEEDS_THREADS = range(5)


def train(
    batches: Iterable[Batch],
    vocab_size: int,
    spelling: Spelling | None = None,
    split: str = "none",
    threads: int | None = None,
) -> list[Pair]:
    """Learn the merges that `reference.train` would. There are fewer than asked for if no pair is left.

    >>> train([Batch.of([b"aaabdaaabac"])], vocab_size=259)
    [(97, 97), (97, 98), (256, 257)]
    """
    check_split(split)
    spelling = spelling or Spelling.identity()
    if split == "none":
        return learn_merges(list(batches), None, spelling, vocab_size, threads)
    counter = PieceCounter(split)
    sections = (section for batch in batches for section in batch.sections())
    list(map_on_threads(counter.add, sections, threads))
    pieces, counts = counter.totals(threads)
    return learn_merges([pieces], counts, spelling, vocab_size, threads)


def learn_merges(
    pieces: Sequence[Batch],
    counts: np.ndarray | None,
    spelling: Spelling,
    vocab_size: int,
    threads: int | None = None,
    progress: Progress = lambda merges: None,
) -> list[Pair]:
    """Learn from pieces that are already split. Piece i occurs `counts[i]` times, or with None once."""
    if vocab_size < spelling.size:
        raise ValueError(f"a vocabulary of {vocab_size} cannot hold {spelling.size} base symbols")
    if counts is not None:
        counts = np.array(counts, np.int64)
        if counts.shape != (sum(batch.texts for batch in pieces),) or counts.min(initial=1) < 1:
            raise ValueError("each piece needs one count of at least 1")
    for batch in pieces:
        spelling.check(batch)
    workers = thread_count(threads)

    def prepare(rarity: float) -> tuple[Cells, PairIndex]:
        cells, symbols = lay_out(pieces, counts, spelling, vocab_size, workers)
        return cells, index_symbol_pairs(cells, symbols, spelling.size, rarity, workers)

    learned = _learn(prepare, spelling.size, vocab_size, workers, progress)
    return [(left, right) for left, right, _ in learned.tolist()]


def encode_all(model: Model, batches: Iterable[Batch], threads: int) -> list[Encoded]:
    """Return the texts as the model's tokens, in sections, for `continue_merges`."""
    sections = (section for batch in batches for section in batch.sections())
    return list(map_on_threads(Encoder(model).encode, sections, threads))


def continue_merges(
    pieces: Sequence[Encoded],
    counts: np.ndarray | None,
    frozen: np.ndarray,
    vocab_size: int,
    threads: int,
    progress: Progress = lambda merges: None,
) -> np.ndarray:
    """Learn more merges from pieces that a model has encoded. Return each one's left, right and count.

    `frozen` says for each of that model's tokens whether it must never be joined.
    """

    def prepare(rarity: float) -> tuple[Cells, PairIndex]:
        cells, symbols = lay_out_tokens(pieces, counts, frozen, vocab_size)
        return cells, index_token_pairs(cells, symbols, rarity)

    return _learn(prepare, len(frozen), vocab_size, threads, progress)


def _learn(
    prepare: Callable[[float], tuple[Cells, PairIndex]],
    base_size: int,
    vocab_size: int,
    threads: int,
    progress: Progress,
) -> np.ndarray:
    cells, index = prepare(1 / (FLOOR_MARGIN * vocab_size))
    merges = _merge_all(cells, index, base_size, threads, progress)
    if index.floor == 1 or base_size + len(merges) == vocab_size:
        return merges
    del cells, index
    return _merge_all(*prepare(0), base_size, threads, progress)  # the unrecorded pairs are needed after all


def _merge_all(
    cells: Cells, index: PairIndex, base_size: int, threads: int, progress: Progress
) -> np.ndarray:
    work = make_workspace(cells, index, threads)
    merges = np.zeros((cells.separator, 3), np.int64)
    shared_from = 2 * POSITIONS_PER_PART if threads > 1 else len(index.pool)
    token, state = base_size, PAUSED
    with ThreadPoolExecutor(threads) as executor:
        while token < cells.separator and state != NO_PAIR_LEFT:
            token, state, slot = _merge_alone(cells, index, work, merges, token, shared_from)
            if state == NEEDS_SLOTS:
                index = with_more_slots(index, room=2 * token + 2)
            elif state == NEEDS_POOL:
                drop_stale_positions(index, cells, threads)
            elif state == NEEDS_THREADS:
                _merge_together(executor, cells, index, work, slot, token)
                token += 1
            progress(token - base_size)
    return merges[base_size:token]


@kernel
def _merge_alone(
    cells: Cells, index: PairIndex, work: Workspace, merges: np.ndarray, token: int, shared_from: int
) -> tuple[int, int, int]:
    """Merge until something needs Python. Return the next token, the reason, and the best pair's slot."""
    budget = POSITIONS_PER_CALL
    only_part, parts = as_variable(0), as_variable(1)
    while token < cells.separator and budget > 0:
        slot = best_slot(index)
        if slot < 0:
            return token, NO_PAIR_LEFT, slot
        merges[token, 0], merges[token, 1] = pair_in(index, slot)
        merges[token, 2] = index.records[slot, COUNT]
        length = index.records[slot, LENGTH]
        if needs_slots(index, slot, token):
            return token, NEEDS_SLOTS, slot
        if needs_pool(index, slot):
            return token, NEEDS_POOL, slot
        if length >= shared_from:
            return token, NEEDS_THREADS, slot
        plan_parts(cells, index, work, slot, token, parts)
        replace_pair(cells, index, work, slot, token, only_part)
        update_counts(cells, index, work, slot, token, parts)
        list_new_pairs(cells, index, work, slot, only_part)
        token += 1
        budget -= length
    return token, PAUSED, -1


def _merge_together(
    executor: Executor, cells: Cells, index: PairIndex, work: Workspace, slot: int, token: int
) -> None:
    parts = min(len(work.parts), int(index.records[slot, LENGTH]) // POSITIONS_PER_PART)

    def share(phase: Callable[[int], None]) -> None:
        others = [executor.submit(phase, part) for part in range(1, parts)]
        phase(0)
        for other in others:
            other.result()

    plan_parts(cells, index, work, slot, token, parts)
    share(lambda part: replace_pair(cells, index, work, slot, token, part))
    update_counts(cells, index, work, slot, token, parts)
    share(lambda part: list_new_pairs(cells, index, work, slot, part))
