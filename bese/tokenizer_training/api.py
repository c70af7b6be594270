"""`bese.train` checks its settings, trains a tokenizer, and records which documents it learned from."""

import os
from collections.abc import Sequence

from bese.corpus.options import ReadOptions
from bese.corpus.reading import Corpus, CorpusLike
from bese.corpus.selection import Request, Splits, ValDocs, choose_splits
from bese.corpus.unlearned import avoid_learned_text
from bese.corpus.workers import start_workers
from bese.errors import InputError, check_count, warn
from bese.tokenizer_training.characters import learn_characters
from bese.tokenizer_training.extension import describe_saving, learn_extension
from bese.tokenizer_training.merges import learn_merge_model
from bese.tokenizer_training.settings import SENTENCEPIECE_MODELS, Settings, check_extension, check_settings
from bese.tokenizer_training.text import TrainingText
from bese.tokenizers import Tokenizer
from bese.tokenizers.transforms import TRANSFORMS
from bpe_fast.split import PatternError
from bpe_fast.warm_up import Step, compiling_ahead


def train(
    corpus: CorpusLike,
    vocab_size: int | None = None,
    alphabet: str = "bytes",
    split: str | None = None,
    threads: int | None = None,
    *,
    model: str = "bpe",
    special_tokens: Sequence[str] = (),
    val_docs: ValDocs = "auto",
    val_corpus: CorpusLike | None = None,
    weights: Sequence[float] | None = None,
    max_bytes: int | None = None,
    recipe: str = "exact",
    read: ReadOptions | None = None,
    transform: str = "none",
    cross_words_after: int | None = None,
    whole_characters: bool = False,
    extend: Tokenizer | str | os.PathLike | None = None,
) -> Tokenizer:
    """Train a tokenizer on text, a `Path`, or an iterable of those.

    The bytes alphabet defaults to the gpt2 split and 1,024 ids, and the BESE alphabets to no split and 288.
    Validation is chosen as `export` chooses it, and neither it nor its leaks are learned. A corpus beyond
    `max_bytes` is sampled, and `weights` are the sources' shares of the sampled bytes. `recipe="challenge"`
    gives SentencePiece the challenge's lossy settings.

    `transform` is "case", our reversible case transform, or "caseops", the challenge's. Merges may join words
    once the vocabulary has `cross_words_after` ids. With `whole_characters`, no merge joins part of a
    character to anything else.

    `extend` is a BPE to go on merging from, up to `vocab_size`. Its ids and its stages are kept.
    """
    settings = check_settings(
        model,
        alphabet,
        split,
        vocab_size if extend is None else None,
        special_tokens,
        recipe,
        transform,
        cross_words_after,
        whole_characters,
    )
    if extend is not None:
        settings = check_extension(settings, extend, vocab_size, split)
    check_count("max_bytes", max_bytes, least=1)
    held_out = None if val_corpus is None else Corpus(val_corpus, read)
    check_count("threads", threads, least=1)
    steps: list[Step] = [("merge", settings.vocab_size), ("split", settings.split)]
    steps.append(("encode", settings.vocab_size))  # A spare core prepares the export that usually follows.
    with compiling_ahead(steps if settings.model == "bpe" else [], threads):
        splits = choose_splits(Corpus(corpus, read), Request(val_docs, held_out, weights))
        if settings.base and splits.selection.validation not in ("given", "first"):
            splits = avoid_learned_text(splits, settings.base.provenance)
        splits.announce()
        return train_on(splits, settings, max_bytes, threads)


def train_on(splits: Splits, settings: Settings, max_bytes: int | None, threads: int | None) -> Tokenizer:
    """Do what `train` does, with settings that have been checked."""
    if settings.cross_words_after == settings.size_before_specials:
        raise InputError(
            f"no merge would cross words, since the merges end at {settings.size_before_specials:,} ids. "
            "Lower --cross-words-after, or raise --vocab-size."
        )
    with start_workers(threads) as workers:
        text = TrainingText(splits, settings, max_bytes, workers)
        try:
            tokenizer = _learn(text, settings)
        except InputError:
            raise
        except PatternError as error:
            raise InputError(f"{error}.") from None
        except (ValueError, MemoryError) as error:
            raise InputError(f"cannot train on this much text: {error}. Lower --max-bytes.") from None
    if settings.base:
        tokenizer.saving = describe_saving(settings.base, tokenizer, splits.validation)
    else:
        tokenizer.provenance = text.provenance
    if settings.vocab_size and tokenizer.vocab_size < settings.vocab_size:
        warn(
            f"stopped early with {tokenizer.vocab_size:,} of {settings.vocab_size:,} ids: the corpus has "
            "nothing more to make a token of."
        )
    return tokenizer


def _learn(text: TrainingText, settings: Settings) -> Tokenizer:
    if settings.base:
        return learn_extension(text, settings)
    if settings.model in SENTENCEPIECE_MODELS:
        # SentencePiece and protobuf are slow to import.
        from bese.tokenizer_training.sentence_piece import learn_sentence_piece

        return learn_sentence_piece(text, settings)
    learn = learn_characters if settings.model == "chars" else learn_merge_model
    return Tokenizer(learn(text, settings), TRANSFORMS[settings.transform])
