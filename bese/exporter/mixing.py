"""Put the training documents in order: drop leaks and duplicates, mix the sources, and stop at the budget.

Workers encode each source's documents, and one thread then decides on them one by one. No decision depends on
where a chunk ends, so the result is the same on any number of threads, and a restart can go on from any
document. Mixing needs no randomness: the next document comes from the source furthest behind its share.
"""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from bese.corpus.chunks import Chunk, Notes
from bese.corpus.hashing import hash_documents
from bese.corpus.reading import CorpusPass
from bese.corpus.selection import Splits
from bese.corpus.workers import Workers
from bese.errors import InputError
from bese.exporter.encoding import Documents, EncodedDocuments, Encoder, copy_documents
from bese.shards.manifest import ORIGIN_BITS, Dropped, Manifest, SourceEntry
from bpe_fast import Batch
from bpe_fast.intrinsics import get, put, shift_right
from bpe_fast.jit import helper, kernel

# This is what is known of a source's next document. A REPEAT was kept in the first epoch, and a SKIP was not.
NEW, LEAK, REPEAT, SKIP, END = range(5)
OVER_BUDGET, RAN_OUT = -1, -2  # Otherwise `_choose` returns the source whose chunk it has used up.
MAX_LOAD, GROWTH = 0.8, 1.5  # So the table of hashes takes 10 to 15 bytes a document.


class NothingToTrainOn(InputError):
    """Running the same command again would not help, so what it wrote is not kept."""


class Queues(NamedTuple):
    """Each source has a row here, for the documents of its current chunk."""

    lengths: np.ndarray
    hashes: np.ndarray
    kinds: np.ndarray
    at: np.ndarray  # the next document
    stop: np.ndarray
    tokens: np.ndarray  # that the source has given
    shares: np.ndarray


class Reader:
    """A reader hands out one source's encoded chunks, epoch after epoch, and counts what is used of them."""

    def __init__(self, start_pass: Callable[[bool], CorpusPass], encode: Callable[[bool], Encoder]) -> None:
        self._start_pass, self._encode = start_pass, encode
        self._reading = start_pass(False)
        self._chunks: Iterator[EncodedDocuments] | None = None
        self.entry, self.digest = SourceEntry(), hashlib.sha256()
        self.size: int | None = None  # its documents, once its end has been met
        self.chunk: EncodedDocuments
        self.kept: np.ndarray | None = None  # a bit for each document that its first epoch kept

    @property
    def place(self) -> int:
        """Return the number of its next document."""
        return self.entry.read % self.size if self.size else self.entry.read

    def skip(self, entry: SourceEntry) -> Iterator[np.ndarray]:
        """Read past the documents that an earlier export used, and yield their hashes."""
        for hashes in self._skip(entry.read):
            self.digest.update(hashes.data)
            self.entry = SourceEntry(read=self.entry.read + len(hashes))
            yield hashes
        first_epoch, self.entry = self.entry.read, entry
        if 0 < first_epoch < entry.read and (entry.epochs or 0) > 1:
            self.start_epoch(first_epoch)
            for _ in self._skip(self.place):
                pass

    def start_epoch(self, size: int) -> None:
        self.size, self._reading, self._chunks = size, self._start_pass(True), None

    def advance(self) -> bool:
        """Take the next chunk that has a document. Return False at the end of an epoch."""
        self._chunks = self._chunks or self._encode_rest(None)
        for chunk in self._chunks:
            if len(chunk.hashes):
                self.chunk = chunk
                return True
        return False

    def _skip(self, documents: int) -> Iterator[np.ndarray]:
        for chunk, hashes in self._reading.map(hash_documents) if documents else ():
            yield hashes[:documents]
            if len(hashes) >= documents:
                self._chunks = self._encode_rest(chunk.load(Notes()).section(documents, len(hashes)).copy())
                return
            documents -= len(hashes)

    def _encode_rest(self, first: Batch | None) -> Iterator[EncodedDocuments]:
        encode = self._encode(self.size is None)
        if first and first.texts:
            yield encode(first)
        yield from (encoded for _, encoded in self._reading.map(encode))


class Mixer:
    def __init__(
        self, splits: Splits, reading: CorpusPass, workers: Workers, encoder: Encoder, max_tokens: int
    ) -> None:
        self._splits, self._selection, self._budget = splits, splits.selection, max_tokens or 2**62
        count, weights = len(splits.sources), self._selection.weights
        self._ends_together = weights is not None and not self._selection.by_size
        self._repeats = self._ends_together and max_tokens > 0
        self.dropped, self.unknown_tokens, self.dropped_bytes = Dropped(), 0, 0
        self._seen = HashSet() if self._selection.dedup else None
        rows, places = np.zeros((3, count, 1), np.int64), np.zeros((3, count), np.int64)
        self._queues = Queues._make([*rows, *places, np.array(weights or [1.0] * count)])
        self._open_chunks: dict[int, Generator[Chunk, None, None]] = {}

        def make_reader(number: int) -> Reader:
            # Sources that are read side by side share the chunks in flight, and so the memory.
            own = dataclasses.replace(workers, share=self._queues.shares[number])
            return Reader(
                lambda again: reading.beside(self._open(number, workers.chunk_bytes), own, again),
                lambda is_first: encoder if is_first else dataclasses.replace(encoder, find_leaks=None),
            )

        for source in splits.sources if self._repeats else []:
            source.allow_second_pass()
        self.readers = [make_reader(number) for number in range(count)]

    @property
    def sources(self) -> list[SourceEntry]:
        def epochs(reader: Reader) -> float | None:
            return None if reader.size is None else reader.entry.read / reader.size if reader.size else 1.0

        return [dataclasses.replace(reader.entry, epochs=epochs(reader)) for reader in self.readers]

    @property
    def source_digest(self) -> str:
        digests = [reader.digest for reader in self.readers]
        joined = hashlib.sha256(b"".join(digest.digest() for digest in digests))
        return (joined if len(digests) > 1 else digests[0]).hexdigest()

    def skip(self, earlier: Manifest) -> None:
        """Go on from an earlier export. Its documents are read and hashed again, but not encoded."""
        self.dropped = earlier.dropped
        self.unknown_tokens, self.dropped_bytes = earlier.unknown_tokens, earlier.dropped_bytes or 0
        self._queues.tokens[:] = [entry.tokens for entry in earlier.sources]
        for reader, entry in zip(self.readers, earlier.sources, strict=True):
            for hashes in reader.skip(entry):
                if self._seen:
                    self._seen.add(hashes)

    def documents(self, origins: Callable[[], Iterable[np.ndarray]]) -> Iterator[Documents]:
        """Yield the training documents. `origins` must give those of all that has been yielded."""
        numbers = np.flatnonzero(self._queues.shares).tolist()
        for group in [numbers] if self._selection.weights else [[number] for number in numbers]:
            for number in group:
                self._refill(number, origins)
            outcome = 0
            while outcome != RAN_OUT and (self._queues.at < self._queues.stop).any():
                documents, outcome = self._take()
                yield documents
                if outcome == OVER_BUDGET:
                    return
                if outcome != RAN_OUT:
                    self._refill(outcome, origins)

    def count_losses(self, encoded: EncodedDocuments, rows: np.ndarray | slice) -> None:
        self.unknown_tokens += int(encoded.unknown_tokens[rows].sum())
        self.dropped_bytes += int(encoded.dropped_bytes[rows].sum())

    def close(self) -> None:
        for chunks in self._open_chunks.values():
            chunks.close()

    def _open(self, number: int, chunk_bytes: int) -> Iterator[Chunk]:
        self._open_chunks[number] = self._splits.training_chunks(number, chunk_bytes)
        return self._open_chunks[number]

    def _refill(self, number: int, origins: Callable[[], Iterable[np.ndarray]]) -> None:
        reader = self.readers[number]
        while not reader.advance():
            size = reader.entry.read if reader.size is None else reader.size
            if self._ends_together and not reader.entry.documents:
                raise NothingToTrainOn(
                    f"{self._splits.sources[number].name}: it has no training document that is not a leak "
                    "or a duplicate, so it cannot fill its share. Leave it out."
                )
            if not self._repeats:
                reader.size = size
                self._queue(number, np.zeros(int(self._ends_together), np.int64), 0, END)
                return
            reader.start_epoch(size)
        kinds = reader.chunk.is_leak.astype(np.int64)
        if reader.size is not None:
            if reader.kept is None:
                reader.kept = np.zeros(reader.size, bool)
                for found in origins():
                    reader.kept[found[found >> ORIGIN_BITS == number] - self._first_origin(number)] = True
            kinds = np.where(reader.kept[reader.place :][: len(kinds)], REPEAT, SKIP)
        self._queue(number, np.diff(reader.chunk.offsets), reader.chunk.hashes.view(np.int64), kinds)

    def _first_origin(self, number: int) -> int:
        return (number << ORIGIN_BITS) + self._selection.heads[number]

    def _queue(
        self, number: int, lengths: np.ndarray, hashes: np.ndarray | int, kinds: np.ndarray | int
    ) -> None:
        queues, count = self._queues, len(lengths)
        if count > queues.lengths.shape[1]:
            rows = (np.pad(rows, ((0, 0), (0, count))) for rows in queues[:3])
            self._queues = queues = Queues._make([*rows, *queues[3:]])
        queues.lengths[number, :count], queues.hashes[number, :count] = lengths, hashes
        queues.kinds[number, :count], queues.at[number], queues.stop[number] = kinds, 0, count

    def _take(self) -> tuple[Documents, int]:
        """Decide on documents until a chunk is used up or the export ends. Return those that are kept."""
        queues, before = self._queues, self._queues.at.copy()
        waiting = int((queues.stop - queues.at).sum())
        table = self._seen.reserve(waiting) if self._seen else np.zeros(0, np.int64)
        chosen, counts = np.empty((2, waiting), np.int64), np.zeros(3, np.int64)
        outcome = _choose(queues, table, self._budget - int(queues.tokens.sum()), chosen, counts)
        kept, leaks, duplicates = counts.tolist()
        self.dropped = Dropped(self.dropped.leaks + leaks, self.dropped.duplicates + duplicates)
        if self._seen:
            self._seen.count += kept
        numbers, rows = chosen[:, :kept]
        offsets, origins = np.append(0, np.cumsum(queues.lengths[numbers, rows])), np.empty(kept, np.int64)
        ids = np.zeros(0, np.uint16)
        for number in np.flatnonzero(queues.at > before).tolist():
            reader, places = self.readers[number], np.flatnonzero(numbers == number)
            chunk, own = reader.chunk, rows[places]
            origins[places] = self._first_origin(number) + reader.place - before[number] + own
            if kept == len(own) == queues.at[number] - before[number]:  # They need no copying.
                ids = chunk.ids[chunk.offsets[own[0]] : chunk.offsets[own[-1] + 1]]
            elif len(own):
                ids = ids if len(ids) else np.empty(offsets[-1], chunk.ids.dtype)
                copy_documents(chunk.ids, chunk.offsets[own], ids, offsets[places], np.diff(offsets)[places])
            if reader.size is None:
                reader.digest.update(chunk.hashes[before[number] : queues.at[number]].data)
            self.count_losses(chunk, own)
            reader.entry = SourceEntry(
                reader.entry.documents + len(own),
                int(queues.tokens[number]),
                reader.entry.source_bytes + int(chunk.source_bytes[own].sum()),
                reader.entry.read + int(queues.at[number] - before[number]),
            )
        return Documents(ids, offsets, origins), outcome


class HashSet:
    """This is a table with linear probing. A hash's place grows with its value, and 0 marks an empty one."""

    def __init__(self) -> None:
        self._table, self.count = np.zeros(1 << 16, np.int64), 0

    def add(self, hashes: np.ndarray) -> None:
        self.count += _insert_all(self.reserve(len(hashes)), hashes.view(np.int64) | 1)

    def reserve(self, more: int) -> np.ndarray:
        """Return the table, with room for `more` hashes."""
        if self.count + more > MAX_LOAD * len(self._table):
            old, self._table = (
                self._table,
                np.zeros(math.ceil((self.count + more) / MAX_LOAD * GROWTH), np.int64),
            )
            # The new table's pages are touched as the old one's are freed, so the two are never both held.
            while len(old):
                rest = max(len(old) - (1 << 20), 0)
                _insert_all(self._table, old[rest:])
                old.resize(rest, refcheck=False)
        return self._table


@helper
def _find_place(table: np.ndarray, code: int) -> int:
    """Return where the table has this hash, or the empty place for it."""
    place = min(int(shift_right(code, 11) * 2.0**-53 * len(table)), len(table) - 1)
    while get(table, place) and get(table, place) != code:
        place = place + 1 if place + 1 < len(table) else 0
    return place


@kernel
def _insert_all(table: np.ndarray, codes: np.ndarray) -> int:
    added = 0
    for at in range(len(codes)):
        code = get(codes, at)
        if code:
            place = _find_place(table, code)
            added += get(table, place) == 0
            put(table, place, code)
    return added


@kernel
def _choose(queues: Queues, seen: np.ndarray, room: int, chosen: np.ndarray, counts: np.ndarray) -> int:
    """Write the source and the row of each document kept. Count those, the leaks and the duplicates."""
    while True:
        source, earliest = 0, np.inf
        for number in range(len(queues.at)):
            if queues.at[number] < queues.stop[number]:
                # A document's turn is at its middle, so no source is ever off by more than half of one.
                turn = (
                    queues.tokens[number] + queues.lengths[number, queues.at[number]] / 2
                ) / queues.shares[number]
                if turn < earliest:
                    source, earliest = number, turn
        row = queues.at[source]
        kind, length, code = (
            queues.kinds[source, row],
            queues.lengths[source, row],
            queues.hashes[source, row] | 1,
        )
        place = _find_place(seen, code) if len(seen) and kind == NEW else -1
        if kind == END:
            return RAN_OUT
        if kind == LEAK:
            counts[1] += 1
        elif place >= 0 and seen[place]:
            counts[2] += 1
        elif kind != SKIP:
            if length > room:
                return OVER_BUDGET
            if place >= 0:
                seen[place] = code
            chosen[0, counts[0]], chosen[1, counts[0]] = source, row
            counts[0] += 1
            queues.tokens[source] += length
            room -= length
        queues.at[source] += 1
        if queues.at[source] == queues.stop[source]:
            return source
