"""BPE and WordPiece. They differ only in which pair they merge next."""

import numpy as np

from bese import progress
from bese.errors import InputError, warn
from bese.tokenizers.bpe import MAX_TOKEN_SYMBOLS, BpeTokenizer
from bese.tokenizers.wordpiece import WordPieceTokenizer
from bese.training.likelihood import learn_by_likelihood
from bese.training.settings import Settings
from bese.training.text import Keeper, TrainingText
from bpe_fast import Batch, Model
from bpe_fast.counting import PieceCounter
from bpe_fast.trainer import learn_merges

MAX_BYTES_TO_COUNT = 1_000_000_000
MAX_BYTES_TO_HOLD = 250_000_000  # merging takes about 11 bytes for each symbol


def learn_from_merges(text: TrainingText, settings: Settings) -> BpeTokenizer:
    pieces, counts = _gather_pieces(text, settings.split)
    spelling, size = settings.alphabet.spelling, settings.size_before_specials
    learn, kind = (
        (learn_merges, BpeTokenizer) if settings.model == "bpe" else (learn_by_likelihood, WordPieceTokenizer)
    )
    with progress.task("merging", size - spelling.size, "merges") as advance:
        try:
            merges = learn(pieces, counts, spelling, size, text.workers.count(), advance)
        except (ValueError, MemoryError) as error:
            raise InputError(f"cannot train on this much text: {error}. Lower --max-bytes.") from None
    too_long = np.flatnonzero(Model(merges, spelling).totals(1) > MAX_TOKEN_SYMBOLS)
    if len(too_long):
        warn(f"the merges end before a token that would pass the limit of {MAX_TOKEN_SYMBOLS:,} symbols.")
        merges = merges[: too_long[0] - spelling.size]
    return kind.from_merges(settings.alphabet, settings.split, merges, settings.special_tokens)


def _gather_pieces(text: TrainingText, split: str) -> tuple[list[Batch], np.ndarray | None]:
    if split == "none":
        return text.collect(Keeper, MAX_BYTES_TO_HOLD).batches, None
    pieces, counts = text.collect(lambda: PieceCounter(split), MAX_BYTES_TO_COUNT).totals(
        text.workers.count()
    )
    if pieces.size > MAX_BYTES_TO_HOLD and not text.max_bytes:  # text with few repeats, such as Chinese
        del pieces, counts
        pieces, counts = text.collect(lambda: PieceCounter(split), MAX_BYTES_TO_HOLD).totals(
            text.workers.count()
        )
    return [pieces], counts
