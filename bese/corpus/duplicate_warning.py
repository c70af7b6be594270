"""Warn about a file that begins with the same documents as an earlier one.

This finds a copy under any name, compression or format, and costs no extra reading. It proves nothing about
the rest of the two files, so both are kept.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from bese.corpus.chunks import Chunk, Notes
from bese.corpus.hashing import hash_documents
from bpe_fast import Batch

# An opening ends at either limit. It is short enough to lie in the first chunk of every format.
OPENING_DOCUMENTS, OPENING_BYTES = 16, 1 << 14
COPIES_NAMED = 5


@dataclass(frozen=True)
class FirstChunk:
    chunk: Chunk
    name: str

    @property
    def stored_bytes(self) -> int:
        return self.chunk.stored_bytes

    def load(self, notes: Notes) -> Batch:
        batch = self.chunk.load(notes)
        note_openings(batch, [(self.name, 0, batch.texts)], notes)
        return batch


def mark_first_chunk(chunks: Iterator[Chunk], name: str) -> Iterator[Chunk]:
    if (first := next(chunks, None)) is not None:
        yield FirstChunk(first, name)
        yield from chunks


def note_openings(batch: Batch, files: list[tuple[str, int, int]], notes: Notes) -> None:
    """Hash each file's first documents. `files` holds its name, and where it starts and stops in `batch`."""
    needed = min(batch.texts, files[-1][1] + OPENING_DOCUMENTS)
    hashes, offsets = hash_documents(batch.section(0, needed)).tolist(), batch.offsets[: needed + 1]
    stops = np.searchsorted(offsets, offsets[[first for _, first, _ in files]] + OPENING_BYTES).tolist()
    for (name, first, stop), long_enough in zip(files, stops, strict=True):
        stop = min(stop, first + OPENING_DOCUMENTS, long_enough)
        if offsets[stop] > offsets[first]:
            notes.openings.append((name, hash(tuple(hashes[first:stop]))))


class CopyFinder:
    """Compares the openings of the files in one pass."""

    def __init__(self, say: Callable[[str, str], None]) -> None:
        self._say, self._copies = say, 0
        self._names: dict[int, str] = {}

    def add(self, name: str, opening: int) -> None:
        if opening not in self._names:
            self._names[opening] = name
            return
        self._copies += 1
        if self._copies > COPIES_NAMED:
            return
        if (earlier := self._names[opening]) == name:
            repeat = f"{name} is named more than once, and is read each time."
            self._say(f"copy {name}", f"{repeat} If that is a slip, name it once.")
        else:
            likeness = f"{name} begins with the same text as {earlier}, and both are read."
            self._say(f"copy {name}", f"{likeness} If it is a copy, remove it.")

    def finish(self) -> None:
        if self._copies > COPIES_NAMED:
            self._say(
                "copies", f"in all, {self._copies:,} files begin with the same text as an earlier file."
            )
