"""`bese compare` and `bese sweep` use this module to measure tokenizers on the same text."""

import contextlib
import functools
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bese.corpus.hashing import hash_documents
from bese.corpus.reading import Corpus
from bese.corpus.selection import Request, choose_splits
from bese.corpus.unlearned import avoid_learned_text, has_learned
from bese.corpus.workers import start_workers
from bese.display import Table, count_of
from bese.errors import InputError, warn
from bese.reports.bigram import held_out_bits
from bese.shards.layout import Marks
from bese.tokenizers import Tokenizer
from bese.tokenizers.loss import Loss
from bese.tokenizers.provenance import DocumentSet
from bpe_fast import Batch

MODEL_DIM = 512  # the challenge's baseline
MAX_BYTES = 20_000_000
TIMINGS = 3
TIMED_BYTES = 2_000_000

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Measurement:
    name: str
    description: str
    vocab_size: int
    documents: int
    bytes: int
    tokens: int  # with no BOS
    bytes_per_token: float
    bigram_bpb: float  # on held-out text; lower is better
    tokens_per_word: float  # a word is a run of bytes between ASCII white space
    unknown_rate: float  # of characters: lost to <unk> or to BESE's symbol for any other byte
    fallback_rate: float  # of characters: cut into several tokens
    unused_ids: int  # apart from the control and special tokens
    exact_documents: int
    lossless: bool  # on this text
    embedding_parameters: int
    megabytes_per_second: float  # one thread, warm
    documents_in_training: int | None  # at least this many; None is unknown


def read_held_out(corpus: Corpus, documents: int | None, max_bytes: int = MAX_BYTES) -> Batch:
    """Return the corpus's first `documents`. If that is None, stop at `max_bytes` instead."""
    texts: list[bytes] = []
    size = 0
    with start_workers(1) as workers, corpus.start_pass(workers, "reading") as reading:
        for text in (text for _, batch in reading.map(Batch.to_list) for text in batch):
            if len(texts) == documents:
                break
            if documents is None and size >= max_bytes:
                logger.info(f"measuring on the first {size:,} bytes; --max-bytes sets this")
                break
            texts.append(text)
            size += len(text)
    if size == 0:
        raise InputError(
            "there is no text to measure on. Give a corpus with more documents, or raise --val-docs."
        )
    return Batch.of(texts)


def read_unlearned(corpus: Corpus, tokenizers: Sequence[Tokenizer], max_bytes: int = MAX_BYTES) -> Batch:
    """Return the corpus's start. If a tokenizer learned from that, return the text that they all held out."""
    provenances = [tokenizer.provenance for tokenizer in tokenizers]
    if not any(has_learned(corpus, max_bytes, provenance) for provenance in set(provenances)):
        return read_held_out(corpus, None, max_bytes)
    with contextlib.suppress(InputError):  # Its remedies are those of `export`.
        splits = functools.reduce(avoid_learned_text, provenances, choose_splits(corpus, Request()))
        if splits.validation.size and all(avoid_learned_text(splits, one) is splits for one in provenances):
            logger.info("a tokenizer learned from this corpus, so only its validation text is measured")
            return next(splits.validation.sections(max_bytes))
    raise InputError(
        "a tokenizer learned from this text, which would flatter it. Give --corpus other text, or measure "
        "its first documents all the same with --val-docs N."
    )


def measure(name: str, tokenizer: Tokenizer, text: Batch, model_dim: int = MODEL_DIM) -> Measurement:
    ids, offsets = tokenizer.encode_documents(text)
    source = text.data[: text.size]
    bare_ids, bare_offsets = Marks(tokenizer.bos_id).strip(ids, offsets)
    decoded = tokenizer.decode_documents(bare_ids, bare_offsets)
    exact = int((hash_documents(decoded) == hash_documents(text)).sum())
    words = sum(len(document.split()) for document in text.to_list())
    is_first_byte = source >> 6 != 0b10
    kept, unknown = tokenizer.normalize(text), 0
    # Where the table counts a transform's markers, its lengths are those of the text that holds them.
    counted = kept if tokenizer.table_counts_source else tokenizer.model.decode(bare_ids, bare_offsets)
    cut = _count_cut_characters(tokenizer, ids, offsets, counted)
    if tokenizer.loss.keeps_positions:
        unknown = int(((kept.data[: text.size] == ord("?")) & (source != ord("?")) & is_first_byte).sum())
    elif Loss.DROPS_UNKNOWNS in tokenizer.loss:
        # One <unk> may stand for a run of characters. Such a model never cuts a character.
        known = ids != tokenizer.specials.unk
        rest = tokenizer.decode_documents(ids[known], np.cumsum([0, *known])[offsets])
        unknown, cut = max(_count_characters(kept) - _count_characters(rest), 0), 0
    used = np.bincount(bare_ids, minlength=tokenizer.vocab_size) > 0
    used[list(tokenizer.special_tokens.values())] = True
    characters = max(_count_characters(text), 1)
    return Measurement(
        name=name,
        description=tokenizer.description,
        vocab_size=tokenizer.vocab_size,
        documents=text.texts,
        bytes=text.size,
        tokens=len(bare_ids),
        bytes_per_token=text.size / max(len(bare_ids), 1),
        bigram_bpb=held_out_bits(bare_ids, bare_offsets, tokenizer.vocab_size) / max(text.size, 1),
        tokens_per_word=len(bare_ids) / max(words, 1),
        unknown_rate=unknown / characters,
        fallback_rate=cut / characters,
        unused_ids=int((~used).sum()),
        exact_documents=exact,
        lossless=exact == text.texts,
        embedding_parameters=tokenizer.vocab_size * model_dim,
        megabytes_per_second=_time_encoding(tokenizer, text),
        documents_in_training=_count_seen(name, tokenizer, text),
    )


def as_table(measurements: list[Measurement]) -> Table:
    header = ["tokenizer", "ids", "bytes/token", "bigram bpb", "tokens/word", "unknown", "fallback"]
    header += ["unused ids", "round trip", "embedding", "MB/s", "trained on it"]
    rows = [
        [
            row.name,
            f"{row.vocab_size:,}",
            f"{row.bytes_per_token:.3f}",
            f"{row.bigram_bpb:.4f}{'' if row.lossless else ' LOSSY'}",
            f"{row.tokens_per_word:.3f}",
            f"{row.unknown_rate:.2%}",
            f"{row.fallback_rate:.2%}",
            f"{row.unused_ids:,}",
            "exact" if row.lossless else f"LOSSY {row.exact_documents:,}/{row.documents:,}",
            f"{row.embedding_parameters:,}",
            f"{row.megabytes_per_second:.1f}",
            {None: "unknown", 0: "no"}.get(row.documents_in_training, "YES"),
        ]
        for row in measurements
    ]
    return Table(header, rows)


def _count_characters(batch: Batch) -> int:
    return int((batch.data[: batch.size] >> 6 != 0b10).sum())


def _count_cut_characters(tokenizer: Tokenizer, ids: np.ndarray, offsets: np.ndarray, kept: Batch) -> int:
    """Return how many characters of `kept` have a token boundary inside them."""
    ends = np.concatenate([[0], np.cumsum(tokenizer.true_lengths(ids))])
    # Each document is moved to its true start, so that a miscount does not shift the later ones.
    ends += np.repeat(kept.offsets[:-1] - ends[offsets[:-1]], np.diff(offsets))
    continues = kept.data[: kept.size] >> 6 == 0b10
    cuts = ends[ends < kept.size]
    return len(np.unique(np.cumsum(~continues)[cuts[continues[cuts]]]))


def _time_encoding(tokenizer: Tokenizer, text: Batch) -> float:
    sample, best = next(text.sections(TIMED_BYTES)), float("inf")
    for _ in range(TIMINGS):
        started = time.perf_counter()
        tokenizer.encode_documents(sample)
        best = min(best, time.perf_counter() - started)
    return sample.size / best / 1e6


def _count_seen(name: str, tokenizer: Tokenizer, text: Batch) -> int | None:
    if not (provenance := tokenizer.provenance):
        return None
    hashes = hash_documents(text)
    seen = provenance.count_seen(
        hashes, DocumentSet.of(hashes[: provenance.held_out.documents]), DocumentSet.of(hashes)
    )
    if seen:
        warn(
            f"{name} was trained on at least {count_of(seen, 'document')} of this text, which flatters it. "
            "Give held-out text."
        )
    return seen
