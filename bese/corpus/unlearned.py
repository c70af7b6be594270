"""Keep a validation set that nobody asked for clear of the text that the tokenizer learned from.

A tokenizer's file has a sample of its documents' hashes, and the sums of all that it learned and held out.
"""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from bese.corpus.hashing import hash_documents
from bese.corpus.reading import Corpus, Source
from bese.corpus.selection import Splits, peek_batches
from bese.corpus.suffixes import format_by_suffix
from bese.errors import InputError
from bese.shards.manifest import Selection
from bese.tokenizers.provenance import DocumentSet, Provenance

MAX_STREAM_BYTES = 1 << 26  # What is read ahead of a stream or a download stays in memory.
# A search for the training corpus ends if it meets none of the sample where it should have met this many.
EXPECTED_HITS = 8
MIN_HITS = 3  # Fewer may be documents that any corpus has.


def avoid_learned_text(splits: Splits, provenance: Provenance | None) -> Splits:
    """Return these splits, or else those that the tokenizer held out, or refuse."""
    held_out = DocumentSet.of(hash_documents(splits.validation))
    if provenance is None or not held_out.documents or held_out == provenance.held_out:
        return splits
    selection = splits.selection
    if selection.validation == "named":
        is_learned = _meets_sample([hash_documents(splits.validation)], provenance)
        is_learned = is_learned or _begins_training_corpus(splits.corpus.sources, provenance)
        if not is_learned:
            return splits
    else:
        sizes = [part.size for part in splits.validation_parts]
        readings = list(_readings(splits))
        if not any(_was_learned(sources, sizes, provenance) for sources in readings):
            return splits
        for sources in readings if selection.validation == "share" else []:
            if sources is not splits.sources and not _is_our_choice(splits, sources):
                continue
            if any(heads := _held_out_heads(sources, provenance)):
                sections = selection.sections if sources is splits.sources else not selection.sections
                splits.corpus.options = sources[0].options
                chosen = dataclasses.replace(selection, heads=heads, sections=sections)
                return Splits(splits.corpus, chosen, sources=sources)
    raise InputError(
        "the tokenizer learned from the text that would be validation, which would flatter any score. Train "
        "it again on this corpus with `bese train`, or name a validation set with --val-corpus."
    )


def has_learned(corpus: Corpus, size: int, provenance: Provenance | None) -> bool:
    """Return True if the tokenizer's file shows that it learned from the first `size` bytes of a source."""
    sources = corpus.sources
    whole = Splits(corpus, Selection("first", [0] * len(sources)), sources=sources)
    return provenance is not None and any(
        _was_learned(reading, [size] * len(sources), provenance) for reading in _readings(whole)
    )


def _readings(splits: Splits) -> Iterator[list[Source]]:
    """Yield the sources, and then the same with their text files cut in each other way."""
    yield splits.sources
    files = [file for source in splits.sources for file in source.files]
    texts = [file for file in files if format_by_suffix(file.name) in ("txt", "txt" if file.remote else None)]
    if texts and not any(source.one_shot for source in splits.sources):
        # A whole file or an unbroken paragraph must fit in memory.
        are_small = all(file.size is not None and file.size <= MAX_STREAM_BYTES for file in texts)
        for unit in ("section", "line", "file", "paragraph")[: 4 if are_small else 2]:
            if unit != splits.corpus.options.txt_documents:
                other = dataclasses.replace(splits.corpus.options, txt_documents=unit, separator="")
                yield [Source(source.name, source.parts, other) for source in splits.sources]


def _is_our_choice(splits: Splits, sources: list[Source]) -> bool:
    """Return True if these sources differ only by the sections that we may cut, or not, unasked."""
    units = splits.corpus.options.txt_documents, sources[0].options.txt_documents
    return units == (("section", "file") if splits.selection.sections else ("file", "section"))


def _was_learned(sources: list[Source], sizes: list[int], provenance: Provenance) -> bool:
    """Return True if the tokenizer learned from the first `sizes` bytes of any source."""
    heads = _held_out_heads(sources, provenance)
    for number, (source, size, held_out) in enumerate(zip(sources, sizes, heads, strict=True)):
        hashes = list(_hashes_within(source, size))
        if sum(map(len, hashes)) <= held_out:
            continue
        if (
            held_out
            or _meets_sample(hashes, provenance)
            or _begins_training_corpus(sources[number:], provenance)
        ):
            return True
    return False


def _held_out_heads(sources: list[Source], provenance: Provenance) -> list[int]:
    """Return how many first documents of each source the tokenizer held out."""
    parts = [part for part in provenance.held_out_parts or [provenance.held_out] if part.documents]
    heads = []
    for source in sources:
        hashes = _first_hashes(source, max((part.documents for part in parts), default=0))
        matching = (part.documents for part in parts if DocumentSet.of(hashes[: part.documents]) == part)
        heads.append(max(matching, default=0))
    return heads


def _begins_training_corpus(sources: list[Source], provenance: Provenance) -> bool:
    """Return True if the tokenizer's corpus is the start of these sources, or holds all of the first."""
    whole, seen, hits = provenance.held_out + provenance.trained, DocumentSet(), 0
    sample = np.array(provenance.smallest_hashes, np.uint64)
    spacing = provenance.trained.documents / max(len(sample), 1)  # documents for each one in the sample
    for source in sources:
        for hashes in _hashes(source):
            room = whole.documents - seen.documents
            seen, hits = seen + DocumentSet.of(hashes[:room]), hits + int(np.isin(sample, hashes).sum())
            is_hopeless = (
                not hits and seen.documents > provenance.held_out.documents + EXPECTED_HITS * spacing
            )
            if is_hopeless or len(hashes) >= room:
                return seen == whole
        if source is sources[0] and hits >= max(MIN_HITS, seen.documents / spacing / 2):
            return True
    return False


def _meets_sample(hashes: Iterable[np.ndarray], provenance: Provenance) -> bool:
    sample = np.array(provenance.smallest_hashes, np.uint64)
    return any(np.isin(part, sample).any() for part in hashes)


def _hashes(source: Source) -> Iterator[np.ndarray]:
    is_kept = source.one_shot or any(file.remote for file in source.files)
    size = 0
    for batch in peek_batches(source):
        yield hash_documents(batch)
        if is_kept and (size := size + batch.size) > MAX_STREAM_BYTES:
            return


def _first_hashes(source: Source, documents: int) -> np.ndarray:
    found, parts = [np.zeros(0, np.uint64)], _hashes(source)
    while documents > 0 and (hashes := next(parts, None)) is not None:
        found.append(hashes)
        documents -= len(hashes)
    return np.concatenate(found)


def _hashes_within(source: Source, size: int) -> Iterator[np.ndarray]:
    """Yield the hashes of the documents that begin within a source's first `size` bytes."""
    batches = peek_batches(source)
    while size > 0 and (batch := next(batches, None)) is not None:
        yield hash_documents(batch)[batch.offsets[:-1] < size]
        size -= batch.size
