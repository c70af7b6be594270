"""Decide which documents are validation and which are training. Every command asks this module.

`choose_splits` turns the user's `Request` into a `Selection`, which an export's manifest stores. `Splits`
applies a selection to a corpus, so a restart and `verify` find the same documents without choosing again.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import logging
import math
import numbers
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from bese.arguments import check_flag
from bese.corpus.chunks import Chunk, LoadedChunk, Notes
from bese.corpus.leaks import LeakFinder
from bese.corpus.listing import CHALLENGE_DOCUMENTS
from bese.corpus.options import ReadOptions
from bese.corpus.readers.shards import ShardCorpus
from bese.corpus.reading import Corpus, Source
from bese.corpus.split_names import TEST, TRAIN, VAL, named_splits
from bese.corpus.suffixes import format_by_suffix
from bese.corpus.workers import start_workers
from bese.display import count_of
from bese.errors import InputError, check_choice, check_count, visible
from bese.formats.official import OFFICIAL_DOCUMENTS
from bese.shards.manifest import Selection
from bese.storage.stored_file import StoredFile
from bpe_fast import Batch
from bpe_fast.batch import PADDING

ValDocs = int | Literal["auto"] | None  # None chooses. "auto" does too, unless the text is in memory.

SHARE, MAX_SHARE_BYTES = 20, 1_000_000  # By default, validation gets one byte in twenty, up to a megabyte.
MAX_VALIDATION_BYTES = 2 * 10**9  # It is held in memory, for the leak scan.
MAX_SOURCES = 64  # More count as one, like the files of a folder.
MAX_TEXT_BYTES = 1 << 17  # A larger text file is cut up where one document would be too coarse a unit.
PIECE_BYTES = 1 << 12
SHORTEST_CUT = 1024  # A lone document of this size is a toy, which needs no validation.
CHALLENGE_FILE_BYTES = 48_166_275_520
# This is the SHA-256 of the first 64 letters and digits of the challenge's first document.
CHALLENGE_START = "dc2565322e6fea74b2e035944c53622a69e8119438f651c42350ef0a573f3b49"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """These are the user's flags that bear on the selection."""

    val_docs: ValDocs = None
    val_corpus: Corpus | None = None
    weights: Sequence[float] | None = None
    shuffle: int | None = None
    dedup: bool = False
    leaks: str = "drop"
    has_budget: bool = False

    def __post_init__(self) -> None:
        if self.val_docs != "auto":
            check_count("val_docs", self.val_docs)
        check_count("shuffle", self.shuffle, 0, 2**63 - 1)
        check_flag("dedup", self.dedup)
        check_choice("leaks policy", self.leaks, ("drop", "keep"))
        if self.val_corpus and self.val_docs not in (None, "auto"):
            raise InputError("--val-corpus and --val-docs both name the validation set. Give one.")
        if self.weights is not None:
            weights = list(self.weights) if isinstance(self.weights, Sequence | np.ndarray) else []
            are_numbers = all(
                isinstance(weight, numbers.Real) and 0 <= weight < math.inf for weight in weights
            )
            if not (are_numbers and any(weights)):
                raise InputError(f"weights is {self.weights!r:.60}. Give a number from 0 on for each source.")
            object.__setattr__(self, "weights", weights)

    def first_documents(self, corpus: Corpus) -> int | None:
        """Return how many first documents are asked for as validation, or None to let the rules choose."""
        if self.val_docs == "auto":
            in_memory = all(source.in_memory for source in corpus.sources)
            return 0 if in_memory and not self.val_corpus else None
        if self.val_docs == 0 and _holds_shards(corpus.sources[0]):  # Shards keep their own split.
            return None
        return None if self.val_docs is None else int(self.val_docs)


class Splits:
    """This class applies a selection. It holds the validation text, and hands out the training chunks."""

    def __init__(
        self,
        corpus: Corpus,
        selection: Selection,
        val_corpus: Corpus | None = None,
        sources: list[Source] | None = None,
    ) -> None:
        """Pass the `sources` that the selection was chosen on, since a stream's start is kept in them."""
        if (selection.validation == "given") != bool(val_corpus):
            raise InputError(
                "these shards took their validation set from the corpus. Leave out --val-corpus."
                if val_corpus
                else "these shards took their validation set from --val-corpus. Give that too."
            )
        self.corpus, self.selection = corpus, selection
        if selection.sections:
            cut_into_sections(corpus)
        named = named_splits(corpus) if selection.validation == "named" else {}
        if selection.validation == "named" and not named:
            raise InputError(
                "these shards took their validation set from files named for it, and this corpus has none. "
                "Give all the files, under their old names."
            )
        self.sources = sources or _regroup(_training_sources(corpus, val_corpus, named), len(selection.heads))
        self.lossy_source = corpus.lossy_source or (val_corpus.lossy_source if val_corpus else "")
        self.skipped = 0  # the bad records in validation files
        if selection.validation in ("given", "named"):
            files: list[Any] = [file for file in _files_of(corpus) if named.get(file.name) == VAL]
            reader = val_corpus or corpus
            held_out = val_corpus.sources if val_corpus else [Source("", files, corpus.options)]
            for source in held_out if selection.sections else []:  # Only training files are cut.
                source.options = dataclasses.replace(source.options, txt_documents="file")
            chunks = (chunk for source in held_out for chunk in source.chunks())
            with start_workers(1) as workers, reader.start_pass(workers, None, chunks) as reading:
                parts = [join_batches(batch for _, batch in reading.map(Batch.copy))]
            self.skipped = reader.skipped
        else:
            with corpus.reporting_changes():
                parts = [
                    join_batches(_head(*pair)) for pair in zip(self.sources, selection.heads, strict=True)
                ]
        self.validation = parts[0] if len(parts) == 1 else join_batches(parts)

    @property
    def validation_parts(self) -> list[Batch]:
        """Return the validation documents that each source gave, if they come from the sources' starts."""
        ends = np.minimum(np.cumsum([0, *self.selection.heads]), self.validation.texts).tolist()
        return [self.validation.section(*bounds) for bounds in itertools.pairwise(ends)]

    def leak_finder(self) -> LeakFinder:
        text = self.validation
        formats = {
            self.corpus.options.format,
            *(format_by_suffix(file.name) for file in _files_of(self.corpus)),
        }
        if self.selection.sections and "txt" in formats:
            # Our cuts may fall anywhere in a copy, and leave part of it in a section that is mostly new.
            cuts = np.union1d(text.offsets, np.arange(0, text.size, PIECE_BYTES))
            pieces = Batch(text.data, cuts)
            is_whole = np.diff(cuts) == PIECE_BYTES
            text = join_batches(
                [text, *(pieces.section(at, at + 1) for at in np.flatnonzero(is_whole).tolist())]
            )
        return LeakFinder(text)

    def training_chunks(self, number: int, chunk_bytes: int) -> Generator[Chunk, None, None]:
        """Yield a source's chunks, without its validation documents."""
        left = self.selection.heads[number]
        with contextlib.closing(self.sources[number].chunks(chunk_bytes)) as chunks:
            for chunk in chunks:
                if left:
                    batch = chunk.load(notes := Notes())
                    skipped = min(left, batch.texts)
                    chunk = LoadedChunk(batch.section(skipped, batch.texts).copy(), chunk.stored_bytes, notes)
                    left -= skipped
                yield chunk

    def announce(self) -> None:
        """Tell the user of a validation set that a rule chose."""
        rule, text = self.selection.validation, self.validation
        if rule in ("given", "first"):
            return
        if rule == "named":
            named = named_splits(self.corpus)
            val, test = ([name for name in named if named[name] == split] for split in (VAL, TEST))
            origin = f"from {_first_of(val)}" + (f", with {_first_of(test)} left out" if test else "")
        else:
            start = "the start of each source" if len(self.sources) > 1 else "the start of the corpus"
            cut = ", with plain text cut at paragraph breaks" if self.selection.sections else ""
            origin = f"from {start}{cut}" if rule == "share" else "which is this corpus's own split"
        amount = f"{count_of(text.texts, 'document')} ({count_of(text.size, 'byte')})"
        logger.info(visible(f"validation: {amount}, {origin}; see --val-corpus and --val-docs"))


def choose_splits(corpus: Corpus, request: Request) -> Splits:
    """Choose the validation set by the first rule that applies."""
    first = request.first_documents(corpus)
    # This must be settled before anything is read, since a stream is read only once.
    if sections := _needs_sections(corpus, request, first):
        cut_into_sections(corpus)
    if request.val_corpus:
        rule = "given"
    elif first is not None:
        rule = "first"
    else:
        rule = own_validation(corpus) or "share"
    named = named_splits(corpus) if rule == "named" else {}
    sources, weights = _weigh(_training_sources(corpus, request.val_corpus, named), request.weights)
    by_size = weights is None and request.has_budget and len(sources) > 1
    with corpus.reporting_changes():
        measured = _measure(sources) if rule == "share" or by_size else []
        shares = weights or _as_shares([max(size, 1) for _, size in measured])
        if rule == "share":
            heads = _share_heads(measured, shares)
        elif rule == "first":
            heads = _first_heads(sources, first or 0)
        else:
            heads = [own_head(source) if rule in ("challenge", "shards") else 0 for source in sources]
        for source, head, weight in zip(sources, heads, weights or (), strict=False):
            if weight and _count_first(source, head + 1) <= head:
                raise InputError(
                    f"{source.name}: it has no training document to fill its share. Leave it out."
                )
        is_untouched = heads == [OFFICIAL_DOCUMENTS] and request.shuffle is None and not request.dedup
        is_published = is_untouched and is_challenge(sources[0])
    selection = Selection(
        rule,
        heads,
        sections,
        "published" if is_published else request.leaks,
        shares if by_size else weights,
        by_size,
        None if request.shuffle is None else int(request.shuffle),
        request.dedup,
    )
    splits = Splits(corpus, selection, request.val_corpus, sources)
    if splits.validation.texts < sum(heads):
        raise InputError(
            f"{sources[0].name}: it has {count_of(splits.validation.texts, 'document')}, and the challenge's "
            f"validation set is its first {OFFICIAL_DOCUMENTS:,}. Fetch it again, or give --val-docs."
        )
    if rule in ("given", "named") and not splits.validation.size:
        raise InputError("the validation files hold no text. Check them, or give --val-docs.")
    return splits


def own_validation(corpus: Corpus) -> str | None:
    """Return the rule by which this corpus brings its own validation set, if it does."""
    with corpus.reporting_changes():
        if len(corpus.sources) <= MAX_SOURCES and any(map(is_challenge, corpus.sources)):
            return "challenge"
    if any(
        _holds_shards(source) and (own_head(source) or len(corpus.sources) == 1) for source in corpus.sources
    ):
        return "shards"
    return "named" if named_splits(corpus) else None


def find_difference(selection: Selection, corpus: Corpus, request: Request) -> str:
    """Say how the flags that made `selection` differ from these, or return "" if they may be the same."""
    rule, first = selection.validation, request.first_documents(corpus)
    if (rule == "given") != bool(request.val_corpus):
        return f"made {'without' if request.val_corpus else 'with'} --val-corpus"
    if first is not None and (rule == "named" or (any(selection.heads[1:]) and rule != "first")):
        return "made without --val-docs"
    # 0.2 did not record whether the user had given the number.
    is_asked_for = rule == "first" and selection.leaks not in ("unchecked", "published")
    if first != sum(selection.heads) and (first is not None or is_asked_for):
        return f"made with --val-docs {sum(selection.heads)}" + (
            "" if first is None else f" instead of {first}"
        )
    named = named_splits(corpus) if rule == "named" else {}
    _, weights = _weigh(_training_sources(corpus, request.val_corpus, named), request.weights)
    pairs = {
        "--weights": (None if selection.by_size else selection.weights, weights),
        "--shuffle": (selection.shuffle, request.shuffle),
        "--dedup": (selection.dedup, request.dedup),
        "--leaks": (selection.leaks if selection.leaks in ("drop", "keep") else request.leaks, request.leaks),
    }
    return next(
        (f"made with another choice of {flag}" for flag, (was, now) in pairs.items() if was != now), ""
    )


def cut_into_sections(corpus: Corpus) -> None:
    if corpus.options.txt_documents == "file":
        corpus.options = dataclasses.replace(corpus.options, txt_documents="section")
        for source in corpus.sources:
            source.options = corpus.options


def peek_batches(source: Source) -> Iterator[Batch]:
    """Yield a source's first documents, and leave them to be read again. A batch is valid until the next."""
    return (chunk.load(Notes()) for chunk in source.peek())


# The sources


def _files_of(corpus: Corpus) -> list[StoredFile]:
    return [file for source in corpus.sources for file in source.files]


def _training_sources(
    corpus: Corpus, val_corpus: Corpus | None, named: dict[str, int]
) -> list[Source | None]:
    """Return each source without its validation and test files, or None if it has nothing else."""
    held_out = {file.identity for file in _files_of(val_corpus)} if val_corpus else set()
    sources: list[Source | None] = []
    for source in corpus.sources:
        others = {f.name for f in source.files if f.identity in held_out or named.get(f.name, TRAIN) != TRAIN}
        if others:
            parts = [
                part for part in source.parts if not (isinstance(part, StoredFile) and part.name in others)
            ]
            source = Source(source.name, parts, corpus.options)
        sources.append(source if source.parts or source.one_shot else None)
    return sources


def _weigh(
    sources: list[Source | None], weights: Sequence[float] | None
) -> tuple[list[Source], list[float] | None]:
    """Return the sources that count, and their shares if the user gave any."""
    count = max(sum(map(bool, sources)), 1)
    if weights is None:
        return _regroup(sources, count if count <= MAX_SOURCES else 1), None
    if len(weights) == len(sources):
        weights = [weight for weight, source in zip(weights, sources, strict=True) if source]
    if len(weights) != count or not any(weights):
        raise InputError(
            f"--weights has {count_of(len(weights), 'number')} for {count_of(count, 'source')} of training "
            "text. Give one for each. A folder or a quoted glob is one source."
        )
    if count > MAX_SOURCES:
        raise InputError(f"--weights mixes at most {MAX_SOURCES} sources. Group the files into folders.")
    return _regroup(sources, count), _as_shares(weights)


def _as_shares(weights: Sequence[float]) -> list[float]:
    """Scale the weights to a sum of 1. Exact fractions make 0.1,0.3 the same as 1,3."""
    exact = [Fraction(str(float(weight))) for weight in weights]
    return [float(weight / sum(exact)) for weight in exact]


def _regroup(found: list[Source | None], count: int) -> list[Source]:
    """Return `count` sources. The same files may be named one by one, or by their folder."""
    sources = [source for source in found if source] or [Source("the corpus", [], ReadOptions())]
    parts = [part for source in sources for part in source.parts]
    if len(sources) == count:
        return sources
    if count == 1:
        return [Source(f"{sources[0].name} and {len(sources) - 1:,} more", parts, sources[0].options)]
    if count == len(parts):
        return [Source(getattr(part, "name", ""), [part], sources[0].options) for part in parts]
    raise InputError(
        f"the shards were made from {count} sources, and this corpus has {len(sources)}. Name the same "
        "ones, in their order."
    )


def _head(source: Source, documents: int) -> Iterator[Batch]:
    batches = peek_batches(source)
    while documents and (batch := next(batches, None)) is not None:
        yield batch.section(0, min(documents, batch.texts))
        documents -= min(documents, batch.texts)


def join_batches(batches: Iterable[Batch]) -> Batch:
    data, offsets = bytearray(), [np.zeros(1, np.int64)]
    for batch in batches:
        offsets.append(batch.offsets[1:] + len(data))
        data += batch.data[: batch.size].data
        if len(data) > MAX_VALIDATION_BYTES:
            raise InputError(
                f"the validation set is larger than the limit of {MAX_VALIDATION_BYTES:,} bytes. Lower "
                "--val-docs, or name a smaller set with --val-corpus."
            )
    data += bytes(PADDING)
    return Batch(np.frombuffer(data, np.uint8), np.concatenate(offsets))


def _count_first(source: Source, at_most: int) -> int:
    return sum(batch.texts for batch in _head(source, at_most))


def _first_heads(sources: list[Source], documents: int) -> list[int]:
    heads: list[int] = []
    for source in sources:
        heads.append(_count_first(source, documents - sum(heads)))
    if sum(heads) < documents:
        raise InputError(
            f"--val-docs is {documents:,}, and the corpus has only {count_of(sum(heads), 'document')}. Lower "
            "it, or cut a text file into documents with --txt-documents."
        )
    return heads


# A corpus's own split


def is_challenge(source: Source) -> bool:
    """Return True for the challenge's corpus or shards, under any name."""
    first = source.parts[0] if source.parts else None
    if isinstance(first, StoredFile):
        if (
            first.name.rpartition("/")[2].startswith(CHALLENGE_DOCUMENTS)
            or first.size == CHALLENGE_FILE_BYTES
        ):
            return True
        if _is_text_file(first, source.options) and format_by_suffix(first.name):
            return False
    start = b"".join(batch.text(0)[:1024] for batch in _head(source, 1) if batch.texts)
    if hashlib.sha256(re.sub(rb"[^A-Za-z0-9]", b"", start)[:64]).hexdigest() != CHALLENGE_START:
        return False
    if isinstance(first, ShardCorpus):
        return first.count_validation_documents() == OFFICIAL_DOCUMENTS
    return _count_first(source, OFFICIAL_DOCUMENTS + 1) > OFFICIAL_DOCUMENTS  # Otherwise it is a sample.


def _holds_shards(source: Source) -> bool:
    return bool(source.parts) and isinstance(source.parts[0], ShardCorpus)


def own_head(source: Source) -> int:
    """Return the size of the validation set that shards, or the challenge's documents, begin with."""
    if source.parts and isinstance(shards := source.parts[0], ShardCorpus):
        return shards.count_validation_documents()
    return OFFICIAL_DOCUMENTS if is_challenge(source) else 0


def _first_of(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


# A share of each source


def _is_text_file(file: StoredFile, options: ReadOptions) -> bool:
    kind = (format_by_suffix(file.name) or "txt") if options.format == "auto" else options.format
    return kind == "txt" and options.txt_documents == "file"


def _needs_sections(corpus: Corpus, request: Request, first: int | None) -> bool:
    """Return True if a text file is too large to be held out, dropped or mixed as one document."""
    largest: float = MAX_TEXT_BYTES
    if first is None and not request.val_corpus and not named_splits(corpus):
        largest = min(sum(source.stored_bytes or 0 for source in corpus.sources) / SHARE, MAX_SHARE_BYTES) / 2
    elif first is not None and (first or (request.weights is None and request.shuffle is None)):
        return False  # The user counts the documents as they are.
    return any(
        _is_text_file(f, corpus.options) and (f.size is None or f.size > largest) for f in _files_of(corpus)
    )


def _measure(sources: list[Source]) -> list[tuple[np.ndarray, float]]:
    """Return the lengths of each source's first documents, and its size, estimated if it is large."""
    measured, total = [], 0.0
    for source in sources:
        lengths, size, stored, known, scale = [np.zeros(0, np.int64)], 0, 0, 0.0, 1.0
        enough = 2 * MAX_SHARE_BYTES if source.stored_bytes else SHARE * MAX_SHARE_BYTES
        for chunk in source.peek():
            lengths.append(np.diff(chunk.load(Notes()).offsets))
            size, stored = size + int(lengths[-1].sum()), stored + chunk.stored_bytes
            estimate = max((source.stored_bytes or 0) / max(stored, 1), 1)
            # A file that is twice the size needed, on disk and by its start, is not read to make sure.
            known = max(size, min(source.stored_bytes or 0, size * estimate) / 2)
            if size >= enough and total + known >= SHARE * MAX_SHARE_BYTES and sum(map(len, lengths)) > 1:
                scale = estimate
                break
        measured.append((np.concatenate(lengths), size * scale))
        total += known
    return measured


def _share_heads(measured: list[tuple[np.ndarray, float]], shares: list[float]) -> list[int]:
    """Take first documents, each from the source furthest behind its share, until there are enough."""
    total = sum(size for (_, size), share in zip(measured, shares, strict=True) if share)
    wanted = min(total / SHARE, MAX_SHARE_BYTES)
    givers, lengths, turns = [], [], []
    for number, ((found, size), share) in enumerate(zip(measured, shares, strict=True)):
        ends = np.cumsum(found)
        # Every source keeps its last document for training, and gives no more than half of its text.
        spare = min(int(np.searchsorted(ends, size / 2, "right")), len(found) - 1) if share else 0
        for_turn = (ends - found / 2)[: max(spare, 0)] / (share or 1)
        if spare > 0 and ends[0] <= wanted / len(measured):  # So that a small source has its say too.
            for_turn[0] = 0
        givers.append(np.full(len(for_turn), number))
        lengths.append(found[: len(for_turn)])
        turns.append(for_turn)
    order = np.argsort(np.concatenate(turns), kind="stable")
    ends = np.cumsum(np.concatenate(lengths)[order])
    if total == 0 or (total <= SHORTEST_CUT and sum(len(found) for found, _ in measured) == 1):
        return [0] * len(measured)
    if ends[-1:].sum() < wanted / 4:
        raise InputError(
            "the corpus's first documents hold more than half of its text, which is too much for validation. "
            "Name a validation set with --val-corpus or --val-docs, or give --val-docs 0 for none."
        )
    taken = order[: np.searchsorted(ends, wanted) + 1]
    return np.bincount(np.concatenate(givers)[taken], minlength=len(measured)).tolist()
