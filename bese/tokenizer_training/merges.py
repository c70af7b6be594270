"""This module trains BPE and WordPiece. They differ only in which pair they merge next."""

import functools
from collections.abc import Callable

import numpy as np

from bese import progress
from bese.errors import warn
from bese.tokenizer_training.settings import Settings
from bese.tokenizer_training.text import TextCollector, TrainingText
from bese.tokenizer_training.wordpiece import learn_by_likelihood
from bese.tokenizers.models.bpe import MAX_TOKEN_SYMBOLS, BpeModel
from bese.tokenizers.models.wordpiece import WordPieceModel
from bpe_fast import Batch, Model
from bpe_fast.training.counting import PieceCounter
from bpe_fast.training.trainer import Pair, continue_merges, encode_all, learn_merges
from bpe_fast.training.whole_characters import learn_whole_characters

# These are the defaults of --max-bytes.
MAX_BYTES_TO_COUNT = 1_000_000_000  # with a split, only the distinct pieces are kept
MAX_BYTES_TO_HOLD = 250_000_000  # merging takes about 11 bytes for each symbol that is kept


def learn_merge_model(text: TrainingText, settings: Settings) -> BpeModel:
    """Return a BPE or a WordPiece model of the text."""
    spelling, size = settings.alphabet.spelling, settings.size_before_specials
    merges = _learn_within_pieces(text, settings, settings.cross_words_after or size)
    cross_words_after = spelling.size + len(merges) if settings.cross_words_after else None
    if cross_words_after and cross_words_after < size:
        merges += _learn_across_pieces(text, settings, merges)
    too_long = np.flatnonzero(Model(merges, spelling).totals(1) > MAX_TOKEN_SYMBOLS)
    if len(too_long):
        warn(f"the merges end before a token that would pass the limit of {MAX_TOKEN_SYMBOLS:,} symbols.")
        merges = merges[: too_long[0] - spelling.size]
    return model_from_merges(settings, merges, cross_words_after)


def model_from_merges(
    settings: Settings, merges: list[Pair], cross_words_after: int | None = None
) -> BpeModel:
    if cross_words_after and cross_words_after >= settings.alphabet.spelling.size + len(merges):
        cross_words_after = None  # no merge came late enough
    model_class = BpeModel if settings.model == "bpe" else WordPieceModel
    return model_class.from_merges(
        settings.alphabet,
        settings.split,
        merges,
        settings.special_tokens,
        cross_words_after,
        settings.whole_characters,
    )


def _learn_within_pieces(text: TrainingText, settings: Settings, size: int) -> list[Pair]:
    learn: Callable[..., list[Pair]] = learn_merges if settings.model == "bpe" else learn_by_likelihood
    if settings.whole_characters:
        from bese.tokenizers.sentence_piece.writing import can_be_piece  # protobuf is slow to import

        learn = functools.partial(learn_whole_characters, allowed=can_be_piece)
    pieces, counts = gather_pieces(text, settings.split)
    spelling = settings.alphabet.spelling
    with progress.task("merging", size - spelling.size, "merges") as advance:
        return learn(pieces, counts, spelling, size, text.workers.count(), advance)


def _learn_across_pieces(text: TrainingText, settings: Settings, early_merges: list[Pair]) -> list[Pair]:
    """Encode the documents with the early merges, and learn the late ones from those tokens."""
    early = model_from_merges(settings, early_merges)
    threads, size = text.workers.count(), settings.size_before_specials
    documents = encode_all(early.bpe, text.collect(TextCollector, MAX_BYTES_TO_HOLD).batches, threads)
    frozen = np.zeros(early.bpe.size, bool)
    if settings.whole_characters:  # no late merge may join part of a character
        frozen[early.alphabet.spelling.spell(bytes(range(128, 256)))] = True
        frozen[list(early.character_steps())] = True
    with progress.task("merging across words", size - early.bpe.size, "merges") as advance:
        learned = continue_merges(documents, None, frozen, size, threads, advance)
    return [(left, right) for left, right, _ in learned.tolist()]


def gather_pieces(text: TrainingText, split: str) -> tuple[list[Batch], np.ndarray | None]:
    """Return the pieces to learn from, and how often each occurs, or None if each occurs once."""
    if split == "none":
        return text.collect(TextCollector, MAX_BYTES_TO_HOLD).batches, None
    threads = text.workers.count()
    pieces, counts = text.collect(lambda: PieceCounter(split), MAX_BYTES_TO_COUNT).totals(threads)
    if pieces.size > MAX_BYTES_TO_HOLD and not text.max_bytes:  # few pieces recur, as in Chinese
        del pieces, counts
        pieces, counts = text.collect(lambda: PieceCounter(split), MAX_BYTES_TO_HOLD).totals(threads)
    return [pieces], counts
