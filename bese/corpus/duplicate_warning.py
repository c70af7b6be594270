"""Warn about a file that begins with the same documents as an earlier one.

The check finds a copy under any name, compression or format, and costs no extra reading. The rest of the two
files may differ, so both are still read.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from bese.corpus.chunks import Chunk, Notes
from bese.corpus.hashing import hash_documents
from bpe_fast import Batch

# A file's start ends at either limit. It is short enough to lie in the first chunk of every format.
START_DOCUMENTS, START_BYTES = 16, 1 << 14
COPIES_NAMED = 5


@dataclass(frozen=True)
class FirstChunk:
    """This wrapper hashes the start of a file when a worker loads the file's first chunk."""

    chunk: Chunk
    name: str

    @property
    def stored_bytes(self) -> int:
        return self.chunk.stored_bytes

    def load(self, notes: Notes) -> Batch:
        batch = self.chunk.load(notes)
        hash_file_starts(batch, [(self.name, 0, batch.texts)], notes)
        return batch


def mark_first_chunk(chunks: Iterator[Chunk], name: str) -> Iterator[Chunk]:
    if (first := next(chunks, None)) is not None:
        yield FirstChunk(first, name)
        yield from chunks


def hash_file_starts(batch: Batch, files: list[tuple[str, int, int]], notes: Notes) -> None:
    """Hash each file's first documents. `files` holds its name, and where it starts and stops in `batch`."""
    needed = min(batch.texts, files[-1][1] + START_DOCUMENTS)
    hashes, offsets = hash_documents(batch.section(0, needed)).tolist(), batch.offsets[: needed + 1]
    stops = np.searchsorted(offsets, offsets[[first for _, first, _ in files]] + START_BYTES).tolist()
    for (name, first, stop), long_enough in zip(files, stops, strict=True):
        stop = min(stop, first + START_DOCUMENTS, long_enough)
        if offsets[stop] > offsets[first]:
            notes.start_hashes.append((name, hash(tuple(hashes[first:stop]))))


class DuplicateWarner:
    """This class compares the hashes of the files' starts during one pass."""

    def __init__(self, warn_once: Callable[[str, str], None]) -> None:
        self._warn_once, self._copies = warn_once, 0
        self._names: dict[int, str] = {}

    def add(self, name: str, start_hash: int) -> None:
        if start_hash not in self._names:
            self._names[start_hash] = name
            return
        self._copies += 1
        if self._copies > COPIES_NAMED:
            return
        if (earlier := self._names[start_hash]) == name:
            repeat = f"{name} is named more than once, and is read each time."
            self._warn_once(f"copy {name}", f"{repeat} Name it once to read it once.")
        else:
            likeness = f"{name} begins with the same text as {earlier}, and both are read."
            self._warn_once(f"copy {name}", f"{likeness} If it is a copy, remove it.")

    def finish(self) -> None:
        if self._copies > COPIES_NAMED:
            self._warn_once(
                "copies", f"in all, {self._copies:,} files begin with the same text as an earlier file."
            )
