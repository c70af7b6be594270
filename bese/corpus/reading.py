"""`Corpus` turns whatever the user gave into chunks of documents, in a fixed order."""

import contextlib
import functools
import itertools
import logging
import os
import pickle
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from bese import progress
from bese.arguments import check_type
from bese.corpus.chunks import CHUNK_BYTES, Chunk, LoadedChunk, Notes, group_documents
from bese.corpus.duplicate_warning import DuplicateWarner
from bese.corpus.listing import Lister, local_name
from bese.corpus.options import Location, ReadOptions
from bese.corpus.python_inputs import TableColumn, as_document, check_texts, is_table, items_of
from bese.corpus.readers.dispatch import file_chunks
from bese.corpus.readers.text_field import record_chunks
from bese.corpus.shards.as_corpus import ShardCorpus
from bese.corpus.shards.folder import holds_shards
from bese.corpus.storage.local import LocalFile
from bese.corpus.storage.stored_file import PassEnd, StoredFile
from bese.corpus.workers import Workers
from bese.display import count_of
from bese.errors import InputError, visible, warn
from bese.tokenizers.batching import as_bytes
from bpe_fast import Batch
from bpe_fast.threads import Result

CorpusItem = str | bytes | os.PathLike | Location | Mapping[str, Any]
CorpusLike = CorpusItem | Iterable[CorpusItem]
Source = str | bytes | dict[str, Any] | StoredFile | ShardCorpus | TableColumn

FILES_KEPT_OPEN = 32  # These may be moved or replaced meanwhile. For any other file, that is an error.

logger = logging.getLogger(__name__)


class Corpus:
    """Every pass over one `Corpus` reads the same version of each file, or raises."""

    def __init__(
        self, corpus: CorpusLike, options: ReadOptions | None = None, shard_dir: Path | None = None
    ) -> None:
        """`shard_dir` is the folder being written or checked, which cannot also be the corpus."""
        check_type("read", options, ReadOptions | None, "a bese.ReadOptions")
        self.options, self._shard_dir = options or ReadOptions(), shard_dir
        self.lossy_source = ""  # a lossy tokenizer that the text came through
        self.skipped = 0  # bad records that the last pass left out
        self._warned: set[str] = set()
        self._lister = Lister(self.options)
        self._files: list[StoredFile] = []
        self._shard_folders: set[Path] = set()
        self._head: list[Chunk] = []  # what `peek` has read, and the next pass need not read again
        self._rest: Iterator[Chunk] | None = None  # the chunks after those
        self._spool: IO[bytes] | None = None  # the temporary copy of a stream
        items = items_of(corpus, self.options)
        parts = self._resolve(check_texts(items, self.options))
        # A list is resolved now, so that a missing file is found before any work.
        self.parts = list(parts) if isinstance(items, list | tuple) else None
        self._unlisted = parts if self.parts is None else ()
        self.one_shot = self.parts is None or any(file.one_shot for file in self._files)
        sizes = [_size_of(part) for part in self.parts or []]
        self.stored_bytes = None if self.one_shot or None in sizes else sum(filter(None, sizes))

    def chunks(self, chunk_bytes: int = CHUNK_BYTES) -> Generator[Chunk, None, None]:
        head, rest = self._head, self._rest
        self._head, self._rest = [], None
        yield from head
        if rest is not None:
            yield from rest
        elif self._spool:
            yield from self._replay(self._spool)
        else:
            yield from self._read(chunk_bytes)

    def peek(self) -> Iterator[Batch]:
        """Yield the first documents, without using up a stream or downloading them twice."""
        if self._spool or not (self.one_shot or any(file.remote for file in self._files)):
            yield from (chunk.load(Notes()) for chunk in self.chunks())
            return
        self._rest = self._rest or self._read(CHUNK_BYTES)
        yield from (chunk.load(Notes()) for chunk in list(self._head))
        with self._reporting_changes(on_cluster=False):
            for chunk in self._rest:
                notes = Notes()
                self._head.append(LoadedChunk(chunk.load(notes).copy(), chunk.stored_bytes, notes))
                yield self._head[-1].load(Notes())

    def allow_second_pass(self) -> None:
        """Copy a stream to a temporary file, which is deleted with this object."""
        if self.one_shot:
            spool = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, spool.close)
            for chunk in self.chunks():
                pickle.dump(chunk, spool)
            self._spool, self.one_shot = spool, False

    @contextlib.contextmanager
    def start_pass(self, workers: Workers, label: str | None) -> Iterator["CorpusPass"]:
        """Read the corpus once. When the block ends, check that no file has changed, and give the counts."""
        with (
            progress.task(label, self.stored_bytes) as advance,
            contextlib.closing(self.chunks(workers.chunk_bytes)) as chunks,
            self._reporting_changes(workers.is_cluster),
        ):
            reading = CorpusPass(chunks, workers, advance, self._warn_once)
            yield reading
        self._confirm_unchanged(workers.is_cluster)
        reading.duplicates.finish()
        self.skipped = reading.notes.skipped
        if self.skipped:
            records = count_of(self.skipped, "bad record")
            self._warn_once("skipped", f"skipped {records}. The first: {reading.notes.messages['skipped']}")

    @contextlib.contextmanager
    def _reporting_changes(self, on_cluster: bool) -> Iterator[None]:
        """If an error ends the block and a file has changed, report the change, which may have caused it."""
        try:
            yield
        except InputError:
            self._confirm_unchanged(on_cluster)
            raise

    def _confirm_unchanged(self, on_cluster: bool) -> None:
        end = PassEnd(on_cluster)
        for file in self._files:
            file.confirm_unchanged(end)

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(message)

    def _resolve(self, items: Iterable[Any]) -> Iterator[Source]:
        for item in items:
            if isinstance(item, str | bytes):
                yield item
            elif isinstance(item, Location):
                yield from self._open(local_name(item.name))
            elif isinstance(item, os.PathLike):
                name = os.fsdecode(item)
                yield from self._open("./-" if name == "-" else name)  # Only a Location means stdin.
            elif isinstance(item, Mapping):
                yield dict(item)
            else:
                yield TableColumn(item, self.options) if is_table(item) else as_document(item)

    def _open(self, name: str) -> Sequence[Source]:
        is_folder = os.path.isdir(name)  # noqa: PTH112 (Path.is_dir may raise.)
        if is_folder and self._shard_dir and Path(name).resolve() == self._shard_dir.resolve():
            raise InputError(f"{name}: the shards' folder is also the corpus. Keep them in two folders.")
        if is_folder and holds_shards(Path(name), bool(self.options.source_tokenizer)):
            logger.info(visible(f"{name}: reading the text that its shards decode to"))
            shards = ShardCorpus(Path(name), self.options.source_tokenizer)
            self.lossy_source = self.lossy_source or shards.lossy_source
            if (real := Path(name).resolve()) in self._shard_folders:
                warn(f"{name} is named more than once, and is read each time. Name it once to read it once.")
            self._shard_folders.add(real)
            return [shards]
        first = len(self._files)
        for file in self._lister.files_of(name):
            if isinstance(file, LocalFile) and len(self._files) < FILES_KEPT_OPEN:
                file = file.kept_open()
            self._files.append(file)
        return self._files[first:]

    def _read(self, chunk_bytes: int) -> Iterator[Chunk]:
        every_part: Iterable[Any] = self._unlisted if self.parts is None else self.parts
        for kind, parts in itertools.groupby(every_part, _kind_of):
            if kind is StoredFile:
                yield from file_chunks(parts, self.options, chunk_bytes)
            elif kind is dict:
                yield from record_chunks(parts, self.options, chunk_bytes)
            elif kind is bytes:
                batches = group_documents(map(as_bytes, parts), chunk_bytes)
                yield from (LoadedChunk(batch, batch.size) for batch in batches)
            else:
                for part in parts:
                    yield from part.chunks(chunk_bytes)

    @staticmethod
    def _replay(spool: IO[bytes]) -> Iterator[Chunk]:
        end = spool.seek(0, os.SEEK_END)
        spool.seek(0)
        while spool.tell() < end:
            yield pickle.load(spool)


class CorpusPass:
    """A pass reads a corpus once. Each call of `map` continues with the first chunk not yet yielded."""

    def __init__(
        self,
        chunks: Iterator[Chunk],
        workers: Workers,
        advance: progress.Advance,
        warn_once: Callable[[str, str], None],
    ) -> None:
        self.notes, self.duplicates = Notes(), DuplicateWarner(warn_once)
        self._chunks, self._workers, self._advance, self._warn_once = chunks, workers, advance, warn_once
        self._in_flight: deque[Chunk] = deque()
        self._done = 0

    def map(self, work: Callable[[Batch], Result]) -> Iterator[tuple[Chunk, Result]]:
        for notes, result in self._workers.map(
            functools.partial(_load_and_work, work), self._submitted_chunks()
        ):
            chunk = self._in_flight.popleft()
            self._done += chunk.stored_bytes
            self._advance(self._done)
            for name, start_hash in notes.start_hashes:
                self.duplicates.add(name, start_hash)
            self.notes.add(Notes(notes.skipped, notes.messages))
            for kind, message in notes.messages.items():
                if kind != "skipped":  # Skipped records are reported at the end, with their count.
                    self._warn_once(kind, message)
            yield chunk, result

    def _submitted_chunks(self) -> Iterator[Chunk]:
        """Yield the chunks that an abandoned `map` left unfinished, and then new ones."""
        yield from list(self._in_flight)
        for chunk in self._chunks:
            self._in_flight.append(chunk)
            yield chunk


def _load_and_work(work: Callable[[Batch], Result], chunk: Chunk) -> tuple[Notes, Result]:
    notes = Notes()
    return notes, work(chunk.load(notes))


def _kind_of(part: Source) -> type:
    if isinstance(part, str | bytes):
        return bytes
    return StoredFile if isinstance(part, StoredFile) else type(part)


def _size_of(part: Source) -> int | None:
    if isinstance(part, str | bytes):
        return len(part)
    return None if isinstance(part, dict) else part.size
