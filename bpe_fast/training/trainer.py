"""The trainer merges the commonest pair until the vocabulary is full.

The loop runs in a kernel, which returns to Python only when it needs more memory or the help of threads.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np

from bpe_fast.batch import Batch
from bpe_fast.encoding.encoder import Encoded, Encoder
from bpe_fast.jit import kernel
from bpe_fast.model import Model
from bpe_fast.spelling import Spelling
from bpe_fast.split import check_split
from bpe_fast.threads import map_on_threads, thread_count
from bpe_fast.training.cells import Cells, lay_out, lay_out_tokens
from bpe_fast.training.counting import PieceCounter
from bpe_fast.training.initial_index import index_symbol_pairs, index_token_pairs
from bpe_fast.training.merge_step import (
    StepWorkspace,
    list_new_pairs,
    make_step_workspace,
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
    needs_positions,
    needs_slots,
    pair_of,
    with_more_slots,
)

Pair = tuple[int, int]
Progress = Callable[[int], None]

POSITIONS_PER_PART = 20_000  # fewer are not worth waking a thread for
POSITIONS_PER_CALL = 2_000_000  # the kernel pauses this often, so that Ctrl-C and the progress bar respond
# In natural text the last of V merges has about 1 / (50 V) of all pairs. Far rarer pairs go unrecorded.
RARE_PAIR_FACTOR = 512

# The kernel returns to Python for one of these reasons.
PAUSED, NO_PAIR_LEFT, NEEDS_SLOTS, NEEDS_POSITIONS, NEEDS_THREADS = range(5)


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
    for _ in map_on_threads(counter.add, sections, threads):
        pass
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

    def prepare(min_share: float) -> tuple[Cells, PairIndex]:
        cells, symbols = lay_out(pieces, counts, spelling, vocab_size, workers)
        return cells, index_symbol_pairs(cells, symbols, spelling.size, min_share, workers)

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

    def prepare(min_share: float) -> tuple[Cells, PairIndex]:
        cells, symbols = lay_out_tokens(pieces, counts, frozen, vocab_size)
        return cells, index_token_pairs(cells, symbols, min_share)

    return _learn(prepare, len(frozen), vocab_size, threads, progress)


def _learn(
    prepare: Callable[[float], tuple[Cells, PairIndex]],
    base_size: int,
    vocab_size: int,
    threads: int,
    progress: Progress,
) -> np.ndarray:
    """Return each merge's left, right and count. `prepare` gives the cells and index for a `min_share`."""
    cells, index = prepare(1 / (RARE_PAIR_FACTOR * vocab_size))
    merges = _merge_all(cells, index, base_size, threads, progress)
    if index.min_count == 1 or base_size + len(merges) == vocab_size:
        return merges
    # The recorded pairs ran out, so start again and record all. The first try's memory is freed before that.
    del cells, index
    cells, index = prepare(0)
    return _merge_all(cells, index, base_size, threads, progress)


def _merge_all(
    cells: Cells, index: PairIndex, base_size: int, threads: int, progress: Progress
) -> np.ndarray:
    """Merge until the vocabulary is full or no recorded pair is left. Return what `_learn` does."""
    vocab_size = cells.separator
    work = make_step_workspace(cells, index, threads)
    merges = np.zeros((vocab_size, 3), np.int64)
    threaded_from = 2 * POSITIONS_PER_PART if threads > 1 else len(index.positions)
    token, reason = base_size, PAUSED
    with ThreadPoolExecutor(threads) as executor:
        while token < vocab_size and reason != NO_PAIR_LEFT:
            token, reason, slot = _merge_on_one_thread(cells, index, work, merges, token, threaded_from)
            if reason == NEEDS_SLOTS:
                index = with_more_slots(index, room=2 * token + 2)
            elif reason == NEEDS_POSITIONS:
                drop_stale_positions(index, cells, threads)
            elif reason == NEEDS_THREADS:
                _merge_on_threads(executor, cells, index, work, slot, token)
                token += 1
            progress(token - base_size)
    return merges[base_size:token]


@kernel
def _merge_on_one_thread(
    cells: Cells, index: PairIndex, work: StepWorkspace, merges: np.ndarray, token: int, threaded_from: int
) -> tuple[int, int, int]:
    """Merge until something needs Python. Return the next token, the reason, and the best pair's slot.

    `merges[token]` gets each merge's left, right and count. A pair with `threaded_from` positions or more
    is left to threads.
    """
    budget = POSITIONS_PER_CALL
    only_part, parts = 0, 1
    while token < cells.separator and budget > 0:
        slot = best_slot(index)
        if slot < 0:
            return token, NO_PAIR_LEFT, slot
        merges[token, 0], merges[token, 1] = pair_of(index, slot)
        merges[token, 2] = index.records[slot, COUNT]
        length = index.records[slot, LENGTH]
        if needs_slots(index, slot, token):
            return token, NEEDS_SLOTS, slot
        if needs_positions(index, slot):
            return token, NEEDS_POSITIONS, slot
        if length >= threaded_from:
            return token, NEEDS_THREADS, slot
        plan_parts(cells, index, work, slot, token, parts)
        replace_pair(cells, index, work, slot, token, only_part)
        update_counts(cells, index, work, slot, token, parts)
        list_new_pairs(cells, index, work, slot, only_part)
        token += 1
        budget -= length
    return token, PAUSED, -1


def _merge_on_threads(
    executor: Executor, cells: Cells, index: PairIndex, work: StepWorkspace, slot: int, token: int
) -> None:
    """Make one merge whose list of positions is long enough for threads to share."""
    parts = min(len(work.parts), int(index.records[slot, LENGTH]) // POSITIONS_PER_PART)

    def run_parts(phase: Callable[[int], None]) -> None:
        others = [executor.submit(phase, part) for part in range(1, parts)]
        phase(0)
        for other in others:
            other.result()

    plan_parts(cells, index, work, slot, token, parts)
    run_parts(lambda part: replace_pair(cells, index, work, slot, token, part))
    update_counts(cells, index, work, slot, token, parts)
    run_parts(lambda part: list_new_pairs(cells, index, work, slot, part))
