"""A chunk is the unit of work: a piece of the corpus that any thread or machine can load by itself."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from bese.corpus.options import ReadOptions
from bese.errors import InputError
from bpe_fast.batch import Batch, Scratch

CHUNK_BYTES = 1 << 20
REMOTE_CHUNK_BYTES = 1 << 23  # A request or a cluster's task costs milliseconds, whatever its size.
MAX_DOCUMENT_BYTES = 1 << 30

_thread = threading.local()


@dataclass
class Notes:
    """A worker collects what it left out of a chunk here, and the main thread shows them."""

    skipped: int = 0  # the number of bad records that were left out
    messages: dict[str, str] = field(default_factory=dict)  # Each key is a kind of notice, shown once.

    def report_bad_record(self, message: str, options: ReadOptions) -> None:
        """Raise an error, or with `--on-error skip` count the record."""
        if options.on_error == "stop":
            raise InputError(f"{message} --on-error skip leaves such records out.") from None
        self.skipped += 1
        self.messages.setdefault("skipped", message)

    def add(self, other: "Notes") -> None:
        self.skipped += other.skipped
        self.messages = other.messages | self.messages

    def take(self) -> "Notes":
        """Return the notes so far, and start the count again for the next chunk."""
        taken = Notes(self.skipped, dict(self.messages))
        self.skipped = 0
        return taken


class Chunk(Protocol):
    @property
    def stored_bytes(self) -> int:
        """Return its share of the files' size, for the progress bar."""

    def load(self, notes: Notes) -> Batch:
        """Return its documents. They stay valid until this thread loads another chunk."""


@dataclass(frozen=True)
class LoadedChunk:
    """These documents are already in memory, because their source can only be read in order."""

    batch: Batch
    stored_bytes: int
    notes: Notes = field(default_factory=Notes)

    def load(self, notes: Notes) -> Batch:
        notes.add(self.notes)
        return self.batch


def group_documents(documents: Iterable[bytes], size: int) -> Iterator[Batch]:
    """Yield batches of about `size` bytes. The last may be empty, so that it can carry the last notes."""
    group: list[bytes] = []
    held = 0
    for document in documents:
        group.append(document)
        held += len(document) + 16  # Empty documents must fill a batch too.
        if held >= size:
            yield Batch.of(group)
            group, held = [], 0
    yield Batch.of(group)


def check_document_size(size: int, place: str) -> None:
    if size > MAX_DOCUMENT_BYTES:
        raise InputError(
            f"{place}: a document is longer than the limit of {MAX_DOCUMENT_BYTES:,} bytes. Cut it up; "
            "for a .txt file, --txt-documents does that."
        )


def thread_scratch() -> Scratch:
    """Return the buffers that this thread reuses from one chunk to the next."""
    if not hasattr(_thread, "scratch"):
        _thread.scratch = Scratch()
    return _thread.scratch
