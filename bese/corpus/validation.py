"""Choose how many documents, from the first on, are validation. Training and export choose alike."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from bese.corpus.chunks import Notes
from bese.corpus.listing import CHALLENGE_DOCUMENTS
from bese.corpus.options import ReadOptions
from bese.corpus.reading import Corpus
from bese.corpus.shards.as_corpus import ShardCorpus
from bese.corpus.storage.stored_file import StoredFile
from bese.corpus.suffixes import format_by_suffix
from bese.display import count_of
from bese.errors import check_count, warn

CHALLENGE_VALIDATION_DOCUMENTS = 50_000
SHARE, MAX_BYTES = 20, 1_000_000  # By default, validation gets one byte in twenty, up to a megabyte.

logger = logging.getLogger(__name__)


def choose_validation(corpus: Corpus, val_docs: int | None) -> int:
    """Return the number of validation documents. If `val_docs` is None, choose a small share.

    A lone text file would be a single document, so in that case the corpus is set to cut it into sections.
    """
    check_count("val_docs", val_docs)
    first = next(iter(corpus.sources[0].parts), None)
    own = predefined_validation(corpus)
    if own is not None and (val_docs is None or (val_docs == 0 and isinstance(first, ShardCorpus))):
        logger.info(f"validation: the first {count_of(own, 'document')}, which is this corpus's own split")
        return own
    if val_docs is not None:
        if own not in (None, val_docs):
            warn(f"this corpus's own validation set is its first {own:,} documents, not {val_docs:,}.")
        return int(val_docs)
    if (
        isinstance(first, StoredFile)
        and len(corpus.sources) == len(corpus.sources[0].parts) == 1
        and _may_be_one_text(first, corpus.options)
    ):
        corpus.options = corpus.sources[0].options = dataclasses.replace(
            corpus.options, txt_documents="section"
        )
    ends = np.cumsum(_first_lengths(corpus))
    if len(ends) < 2:
        logger.info("validation: none, since the corpus is too small to spare a document")
        return 0
    documents = min(int(np.searchsorted(ends, min(ends[-1] / SHARE, MAX_BYTES))) + 1, len(ends) - 1)
    cut = ", with any plain text cut at paragraph breaks" if corpus.options.txt_documents == "section" else ""
    amount = f"{count_of(documents, 'document')} ({count_of(int(ends[documents - 1]), 'byte')})"
    logger.info(f"validation: the first {amount}{cut}; see --val-docs")
    return documents


def predefined_validation(corpus: Corpus) -> int | None:
    """Return the size of the split that shards, or the challenge's documents, come with."""
    first = next(iter(corpus.sources[0].parts), None)
    if isinstance(first, StoredFile) and Path(first.name).name.startswith(CHALLENGE_DOCUMENTS):
        return CHALLENGE_VALIDATION_DOCUMENTS
    return first.count_validation_documents() if isinstance(first, ShardCorpus) else None


def _first_lengths(corpus: Corpus) -> np.ndarray:
    """Return the lengths of enough documents to settle the share."""
    lengths, total, documents = [np.zeros(0, np.int64)], 0, 0
    for batch in (chunk.load(Notes()) for source in corpus.sources for chunk in source.peek()):
        lengths.append(np.diff(batch.offsets))
        total, documents = total + batch.size, documents + batch.texts
        if total >= SHARE * MAX_BYTES and documents > 1:
            break
    return np.concatenate(lengths)


def _may_be_one_text(file: StoredFile, options: ReadOptions) -> bool:
    kind = (format_by_suffix(file.name) or "txt") if options.format == "auto" else options.format
    return kind == "txt" and options.txt_documents == "file"
