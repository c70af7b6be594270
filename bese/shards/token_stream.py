"""Read a split's shards as one run of tokens, in blocks that any worker can read by itself.

A mark is a BOS that opens a document or an EOS that closes one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bese.errors import InputError
from bese.formats.shard import TOKEN_DTYPE, TokenFile
from bese.formats.shard_formats.base import IndexedFormat
from bese.shards.layout import Marks
from bese.storage.local import local_file

MARK_SEARCH = 1 << 22  # A stream with no mark among this many first tokens is taken to have none.
FIRST_STEP, LARGEST_STEP = 1 << 12, 1 << 22  # tokens read at a time in a search for a mark
LARGEST_READ = 1 << 28  # tokens; the system returns at most 2 GB from one call
MAX_DOCUMENT_TOKENS = 1 << 30
NO_MARKS = Marks()


class TokenStream:
    """A stream finds its documents by the format's index if there is one, and otherwise by the marks."""

    def __init__(
        self, files: Sequence[TokenFile], marks: Marks = NO_MARKS, index: IndexedFormat | None = None
    ) -> None:
        self.files = list(files)
        self._stored_files = [local_file(file.path) for file in files]  # These raise if a file changes.
        self.marks, self.index = marks, index
        self.dtype = next((file.dtype for file in files if file.tokens), TOKEN_DTYPE)
        self.starts = np.cumsum([0, *(file.tokens for file in files)])
        self.tokens = int(self.starts[-1])

    @property
    def cutting_mark(self) -> int | None:
        """Return the id that separates documents."""
        return self.marks.eos if self.marks.bos is None else self.marks.bos

    def has_documents(self) -> bool:
        if self.index or self.tokens == 0:
            return True
        return self.cutting_mark is not None and self.cutting_mark in self.read(0, MARK_SEARCH)

    def count_documents(self) -> int:
        if self.index:
            return sum(len(ends) for file in self.files for ends in self.index.document_ends(file))
        return sum(
            len(self.document_starts(block.start, block.read())) for block in self.blocks(LARGEST_STEP)
        )

    def blocks(self, size: int) -> Iterator["TokenBlock"]:
        for shard in range(len(self.files)):
            start, stop = self.starts[shard : shard + 2].tolist()
            if self.index:
                for offsets in _group_documents(self.index.document_ends(self.files[shard]), size):
                    first, last = start + int(offsets[0]), start + int(offsets[-1])
                    yield TokenBlock(self, shard, first, last, offsets - offsets[0])
            else:
                yield from (
                    TokenBlock(self, shard, at, min(at + size, stop)) for at in range(start, stop, size)
                )

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the tokens in a range. They are unsigned, so that a negative id is out of range too.

        We read the files and do not map them, since mapped pages would count as this process's memory.
        """
        tokens = np.empty(max(min(stop, self.tokens) - start, 0), f"<u{self.dtype.itemsize}")
        done = 0
        while done < len(tokens):
            shard = int(np.searchsorted(self.starts, start + done, "right")) - 1
            part = tokens[done : self.starts[shard + 1] - start][:LARGEST_READ]
            first_token = int(start + done - self.starts[shard])
            with self._stored_files[shard].open() as stream:
                stream.seek(self.files[shard].offset + first_token * self.dtype.itemsize)
                if stream.readinto(part.data) != part.nbytes:  # type: ignore[attr-defined]
                    raise self._stored_files[shard].changed_error()
            done += len(part)
        return tokens

    def document_starts(self, start: int, tokens: np.ndarray) -> np.ndarray:
        """Given the tokens from `start` on, return the places among them at which a document begins."""
        bos, eos = self.marks.bos, self.marks.eos
        if bos is None:
            previous_tokens = np.append(self.read(max(start - 1, 0), max(start, 1)), tokens[:-1])
            starts = np.flatnonzero(previous_tokens == eos)
        elif bos != eos:
            starts = np.flatnonzero(tokens == bos)
        else:
            # BOS and EOS are one id. In a run of them after some text, every second one opens a document.
            places = np.flatnonzero(tokens == bos)
            follows_text = np.diff(places, prepend=-1) > 1
            first_run = -self._marks_before(start)
            run_starts = np.maximum.accumulate(np.where(follows_text, places, first_run))
            starts = places[(places - run_starts) % 2 == 1]
        return np.union1d([0], starts) if start == 0 else starts

    def _marks_before(self, place: int) -> int:
        """Count the marks in a row before `place`. The stream's start counts as a closing mark."""
        stop = place
        while stop:
            start = max(stop - max(place - stop, FIRST_STEP), stop - LARGEST_STEP, 0)
            if len(text := np.flatnonzero(self.read(start, stop) != self.marks.bos)):
                return place - (start + int(text[-1])) - 1
            stop = start
        return place + 1


@dataclass(frozen=True, eq=False)
class TokenBlock:
    """A block is part of one shard. It owns the documents that begin in it, wherever they end."""

    stream: TokenStream
    shard: int
    start: int
    stop: int
    offsets: np.ndarray | None = None  # of its documents, where an index gives them

    def read(self) -> np.ndarray:
        return self.stream.read(self.start, self.stop)

    def documents(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        """Given the block's tokens, return its documents' ids and offsets, and their start in the stream.

        The documents keep their marks.
        """
        if self.offsets is not None:
            return tokens, self.offsets, self.start
        starts = self.stream.document_starts(self.start, tokens)
        if len(starts) == 0:
            return tokens[:0], np.zeros(1, np.int64), self.stop
        ids = np.concatenate([tokens[starts[0] :], *self._rest_of_document()])
        return ids, np.append(starts - starts[0], len(ids)), self.start + int(starts[0])

    def _rest_of_document(self) -> Iterator[np.ndarray]:
        at, step = self.stop, FIRST_STEP
        while at < self.stream.tokens:
            if at - self.stop > MAX_DOCUMENT_TOKENS:
                raise InputError(
                    f"{self.stream.files[self.shard].path}: a document runs past {MAX_DOCUMENT_TOKENS:,} "
                    f"tokens with no mark (id {self.stream.cutting_mark}). Check the tokenizer."
                )
            tokens = self.stream.read(at, at + step)
            starts = self.stream.document_starts(at, tokens)
            yield tokens[: starts[0]] if len(starts) else tokens
            if len(starts):
                return
            at, step = at + step, min(2 * step, LARGEST_STEP)


def _group_documents(parts_of_index: Iterator[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Yield the offsets of as many whole documents as `size` tokens hold, and at least of one."""
    offsets = np.zeros(1, np.int64)
    for ends in parts_of_index:
        offsets = np.append(offsets[-1], ends)
        while len(offsets) > 1:
            documents = max(int(np.searchsorted(offsets, offsets[0] + size, "right")) - 1, 1)
            yield offsets[: documents + 1]
            offsets = offsets[documents:]
