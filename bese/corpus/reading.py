"""`Corpus`: whatever the user gave, as chunks of documents in a fixed order."""

import contextlib
import functools
import itertools
import logging
import os
import pickle
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from bese import progress
from bese.corpus.chunks import CHUNK_BYTES, Chunk, Notes, ReadyChunk, group_documents
from bese.corpus.files import file_chunks
from bese.corpus.listing import list_files
from bese.corpus.options import Location, ReadOptions
from bese.corpus.shard_folder import ShardCorpus
from bese.corpus.storage import StoredFile
from bese.corpus.workers import Workers
from bese.display import count_of
from bese.errors import InputError, warn
from bese.formats.shard import holds_shards
from bese.tokenizers.batching import as_bytes
from bpe_fast import Batch
from bpe_fast.threads import Result

CorpusItem = str | bytes | os.PathLike | Location
CorpusLike = CorpusItem | Iterable[CorpusItem]
Part = str | bytes | StoredFile | ShardCorpus

LONGEST_PATH = 1024
NAMES_CHECKED = 64  # of a long list of texts; looking each one up on disk would be slow

logger = logging.getLogger(__name__)


class Corpus:
    def __init__(
        self, corpus: CorpusLike, options: ReadOptions | None = None, shard_dir: Path | None = None
    ) -> None:
        """`shard_dir` is the folder being written or checked, which cannot also be the corpus."""
        self.options, self._shard_dir = options or ReadOptions(), shard_dir
        self.lossy_source = ""  # a lossy tokenizer that the text came through
        self.skipped = 0  # bad records that the last pass left out
        self._said: set[str] = set()
        self._head: list[Chunk] = []  # of a one-shot corpus: what `peek` has read
        self._rest: Iterator[Chunk] | None = None
        self._spool: IO[bytes] | None = None
        items = [corpus] if isinstance(corpus, CorpusItem | bytearray | memoryview) else corpus
        if not isinstance(items, Iterable) or isinstance(items, Mapping):
            raise InputError(
                f"a corpus is text, a Path, or an iterable of those, not {type(corpus).__name__}."
            )
        self._unlisted = self._resolve(items)
        # A list is resolved now, so that a missing file is found before any work.
        self.parts = list(self._unlisted) if isinstance(items, list | tuple) else None
        self.one_shot = self.parts is None or any(getattr(part, "one_shot", False) for part in self.parts)
        sizes = [len(part) if isinstance(part, str | bytes) else part.size for part in self.parts or []]
        self.stored_bytes = None if self.one_shot or None in sizes else sum(filter(None, sizes))

    def chunks(self, chunk_bytes: int = CHUNK_BYTES) -> Iterator[Chunk]:
        if self._spool:
            return self._replay(self._spool)
        if not self.one_shot:
            return self._read(chunk_bytes)
        head, self._head = self._head, []
        return itertools.chain(head, self._rest or self._read(chunk_bytes))

    def peek(self) -> Iterator[Batch]:
        """The first documents, without using up a stream."""
        if not self.one_shot:
            yield from (chunk.load(Notes()) for chunk in self.chunks())
            return
        self._rest = self._rest or self._read(CHUNK_BYTES)
        yield from (chunk.load(Notes()) for chunk in list(self._head))
        for chunk in self._rest:
            self._head.append(chunk)
            yield chunk.load(Notes())

    def allow_second_pass(self) -> None:
        """Copy a stream to a temporary file, which is gone once this object is."""
        if self.one_shot:
            spool = tempfile.TemporaryFile()  # noqa: SIM115
            for chunk in self.chunks():
                pickle.dump(chunk, spool)
            self._spool, self.one_shot = spool, False
            weakref.finalize(self, spool.close)

    @contextlib.contextmanager
    def start_pass(self, workers: Workers, label: str | None) -> Iterator["Pass"]:
        with progress.task(label, self.stored_bytes) as advance:
            reading = Pass(self.chunks(workers.chunk_bytes), workers, advance, self._say)
            yield reading
        self.skipped = reading.notes.skipped
        if self.skipped:
            records = count_of(self.skipped, "bad record")
            self._say("skipped", f"skipped {records}. The first: {reading.notes.messages['skipped']}")

    def _say(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            warn(message)

    def _resolve(self, items: Iterable[Any]) -> Iterator[Part]:
        is_alone = isinstance(items, list) and len(items) == 1
        for index, item in enumerate(items):
            if isinstance(item, str) and index < NAMES_CHECKED and _names_a_file(item, or_folder=is_alone):
                raise InputError(
                    f"{item!r} names a file, but a str is taken as the text itself. Pass "
                    f"pathlib.Path({item!r})."
                )
            if isinstance(item, Location):
                yield from self._open(item.name)
            elif isinstance(item, os.PathLike):
                yield from self._open("./-" if Path(item) == Path("-") else os.fspath(item))  # not stdin
            else:
                yield item if isinstance(item, str) else as_bytes(item)

    def _open(self, name: str) -> Sequence[Part]:
        if name and self._shard_dir and Path(name).resolve() == self._shard_dir.resolve():
            raise InputError(f"{name}: the shards' folder is also the corpus. Keep them in two folders.")
        if not name or not holds_shards(Path(name)):
            return list_files(name, any_suffix=self.options.format == "txt")
        logger.info(f"{name}: reading the text that its shards decode to")
        shards = ShardCorpus(Path(name), self.options.source_tokenizer)
        self.lossy_source = self.lossy_source or shards.lossy_source
        return [shards]

    def _read(self, chunk_bytes: int) -> Iterator[Chunk]:
        every_part: Iterable[Any] = self._unlisted if self.parts is None else self.parts
        for kind, parts in itertools.groupby(every_part, _kind_of):
            if kind is StoredFile:
                yield from file_chunks(parts, self.options, chunk_bytes)
            elif kind is ShardCorpus:
                yield from (chunk for shards in parts for chunk in shards.chunks(chunk_bytes))
            else:
                batches = group_documents(map(as_bytes, parts), chunk_bytes)
                yield from (ReadyChunk(batch, batch.size) for batch in batches)

    @staticmethod
    def _replay(spool: IO[bytes]) -> Iterator[Chunk]:
        end = spool.seek(0, os.SEEK_END)
        spool.seek(0)
        while spool.tell() < end:
            yield pickle.load(spool)


class Pass:
    """One reading of a corpus. The work may change: each `map` goes on where the last one stopped."""

    def __init__(
        self,
        chunks: Iterator[Chunk],
        workers: Workers,
        advance: progress.Advance,
        say: Callable[[str, str], None],
    ) -> None:
        self.notes = Notes()
        self._chunks, self._workers, self._advance, self._say = chunks, workers, advance, say
        self._in_flight: deque[Chunk] = deque()
        self._done = 0

    def map(self, work: Callable[[Batch], Result]) -> Iterator[tuple[Chunk, Result]]:
        for notes, result in self._workers.map(functools.partial(_load_and_work, work), self._hand_out()):
            chunk = self._in_flight.popleft()
            self._done += chunk.stored_bytes
            self._advance(self._done)
            self.notes.add(notes)
            for kind, message in notes.messages.items():
                if kind != "skipped":  # said at the end, with the count
                    self._say(kind, message)
            yield chunk, result

    def _hand_out(self) -> Iterator[Chunk]:
        yield from list(self._in_flight)
        for chunk in self._chunks:
            self._in_flight.append(chunk)
            yield chunk


def _load_and_work(work: Callable[[Batch], Result], chunk: Chunk) -> tuple[Notes, Result]:
    notes = Notes()
    return notes, work(chunk.load(notes))


def _kind_of(part: Part) -> type:
    return bytes if isinstance(part, str) else type(part)


def _names_a_file(text: str, or_folder: bool) -> bool:
    exists = os.path.exists if or_folder else os.path.isfile  # unlike Path's, these never raise
    return len(text) <= LONGEST_PATH and "\n" not in text and exists(text)
