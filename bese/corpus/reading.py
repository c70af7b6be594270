"""`Corpus` turns whatever the user gave into chunks of documents, in a fixed order."""

import contextlib
import copy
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
from bese.corpus.listing import Lister, local_name
from bese.corpus.options import Location, ReadOptions
from bese.corpus.python_inputs import TableColumn, as_document, check_texts, is_table, items_of
from bese.corpus.readers.dispatch import file_chunks
from bese.corpus.readers.fields import record_chunks
from bese.corpus.readers.shards import ShardCorpus
from bese.corpus.workers import Workers
from bese.display import count_of
from bese.errors import InputError, visible, warn
from bese.shards.folder import holds_shards
from bese.storage.stored_file import StoredFile, name_of
from bese.tokenizers.batching import as_bytes
from bpe_fast import Batch
from bpe_fast.threads import Result

CorpusItem = str | bytes | os.PathLike | Location | Mapping[str, Any]
CorpusLike = CorpusItem | Iterable[CorpusItem]
Part = str | bytes | dict[str, Any] | StoredFile | ShardCorpus | TableColumn

logger = logging.getLogger(__name__)


class Source:
    """A source is one corpus argument, such as a file or a folder. Texts in a row are one source."""

    def __init__(self, name: str, parts: list[Part] | Iterator[Part], options: ReadOptions) -> None:
        self.name, self.options = name, options
        self.parts = parts if isinstance(parts, list) else []  # An iterator's parts are not known yet.
        self.files = [part for part in self.parts if isinstance(part, StoredFile)]
        self.one_shot = parts is not self.parts or any(file.one_shot for file in self.files)
        self.in_memory = parts is not self.parts or not all(
            isinstance(part, StoredFile | ShardCorpus) for part in self.parts
        )
        sizes = [_size_of(part) for part in self.parts]
        self.stored_bytes = None if self.one_shot or None in sizes else sum(filter(None, sizes))
        self._every_part = parts
        self._head: list[Chunk] = []  # what `peek` has read, and the next pass need not read again
        self._rest: Iterator[Chunk] | None = None  # the chunks after those
        self._spool: IO[bytes] | None = None  # the temporary copy of a stream

    def chunks(self, chunk_bytes: int = CHUNK_BYTES) -> Generator[Chunk, None, None]:
        head, rest = self._head, self._rest
        self._head, self._rest = [], None
        while head:
            yield head.pop(0)
        if rest is not None:
            yield from rest
        elif self._spool:
            yield from self._replay(self._spool)
        else:
            yield from self._read(chunk_bytes)

    def peek(self) -> Iterator[Chunk]:
        """Yield the first chunks, without using up a stream or downloading them twice."""
        if self._spool or not (self.one_shot or any(file.remote for file in self.files)):
            yield from self.chunks()
            return
        self._rest = self._rest or self._read(CHUNK_BYTES)
        yield from list(self._head)
        for chunk in self._rest:
            notes = Notes()
            self._head.append(LoadedChunk(chunk.load(notes).copy(), chunk.stored_bytes, notes))
            yield self._head[-1]

    def allow_second_pass(self) -> None:
        """Copy a stream to a temporary file, which is deleted with this object."""
        if self.one_shot:
            spool = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, spool.close)
            for chunk in self.chunks():
                pickle.dump(chunk, spool)
            self._spool, self.one_shot = spool, False

    def _read(self, chunk_bytes: int) -> Iterator[Chunk]:
        every_part: Iterable[Any] = self._every_part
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
        at, end = 0, spool.seek(0, os.SEEK_END)
        while spool.seek(at) < end:
            chunk, at = pickle.load(spool), spool.tell()
            yield chunk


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
        self._reported: set[str] = set()
        self._lister = Lister(self.options)
        self._files: list[StoredFile] = []
        items = items_of(corpus, self.options)
        checked = check_texts(items, self.options, isinstance(corpus, str))
        self.sources = self._find_sources(checked, isinstance(items, list | tuple))

    def chunks(self, chunk_bytes: int = CHUNK_BYTES) -> Generator[Chunk, None, None]:
        for source in self.sources:
            yield from source.chunks(chunk_bytes)

    @contextlib.contextmanager
    def start_pass(
        self, workers: Workers, label: str | None, chunks: Generator[Chunk, None, None] | None = None
    ) -> Iterator["CorpusPass"]:
        """Read the corpus, or these chunks of it. When the block ends, check that no file has changed."""
        sizes = [source.stored_bytes for source in self.sources]
        with (
            progress.task(label, None if None in sizes else sum(filter(None, sizes))) as advance,
            contextlib.closing(chunks or self.chunks(workers.chunk_bytes)) as chunks,
            self.reporting_changes(),
        ):
            reading = CorpusPass(chunks, workers, advance, self._report_once)
            yield reading
        self._confirm_unchanged()
        self.skipped = reading.notes.skipped
        if self.skipped:
            records = count_of(self.skipped, "bad record")
            self._report_once("skipped", f"skipped {records}. The first: {reading.notes.messages['skipped']}")

    @contextlib.contextmanager
    def reporting_changes(self) -> Iterator[None]:
        """If an error ends the block and a file has changed, report the change, which may have caused it."""
        try:
            yield
        except InputError:
            self._confirm_unchanged()
            raise

    def _confirm_unchanged(self) -> None:
        listings: dict[str, Any] = {}
        for file in self._files:
            file.confirm_unchanged(listings)

    def _report_once(self, kind: str, message: str) -> None:
        if kind not in self._reported:
            self._reported.add(kind)
            (warn if kind == "skipped" else logger.info)(visible(message))

    def _find_sources(self, items: Iterator[Any], is_list: bool) -> list[Source]:
        """Resolve a list or an iterator of names now, so that a missing file is found before any work."""
        if not is_list:
            first = list(itertools.islice(items, 1))
            items = itertools.chain(first, items)
            if not (first and isinstance(first[0], Location | os.PathLike)):
                return [Source("the texts", self._resolve_as_read(items), self.options)]
        named: list[tuple[str, list[Part]]] = []
        for are_texts, run in itertools.groupby(items, _is_text):
            if are_texts:
                named.append(("the texts", list(self._resolve(run))))
            else:
                named += [(_name_of(item), list(self._resolve([item]))) for item in run]
        unwanted = self._lister.finish()
        self._files = [file for file in self._files if file.address not in unwanted]
        return [
            Source(
                name, [part for part in parts if getattr(part, "address", "") not in unwanted], self.options
            )
            for name, parts in named or [("the texts", [])]
        ]

    def _resolve_as_read(self, items: Iterable[Any]) -> Iterator[Part]:
        yield from self._resolve(items)
        self._lister.finish()

    def _resolve(self, items: Iterable[Any]) -> Iterator[Part]:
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

    def _open(self, name: str) -> Sequence[Part]:
        is_folder = os.path.isdir(name)  # noqa: PTH112 (Path.is_dir may raise.)
        if is_folder and self._shard_dir and Path(name).resolve() == self._shard_dir.resolve():
            raise InputError(f"{name}: the shards' folder is also the corpus. Keep them in two folders.")
        if is_folder and holds_shards(Path(name), bool(self.options.source_tokenizer)):
            logger.info(visible(f"{name}: reading the text that its shards decode to"))
            shards = ShardCorpus(Path(name), self.options.source_tokenizer)
            self.lossy_source = self.lossy_source or shards.lossy_source
            return [shards]
        files = self._lister.files_of(name)
        self._files += files
        return files


class CorpusPass:
    """A pass reads a corpus once. Each call of `map` continues with the first chunk not yet yielded."""

    def __init__(
        self,
        chunks: Iterator[Chunk],
        workers: Workers,
        advance: progress.Advance,
        report_once: Callable[[str, str], None],
    ) -> None:
        self._chunks, self._workers, self._advance, self._report_once = chunks, workers, advance, report_once
        self.notes = Notes()
        self._in_flight: deque[Chunk] = deque()
        self._done = [0]  # the stored bytes that this pass and those beside it have read

    def beside(self, chunks: Iterator[Chunk], workers: Workers, repeats: bool = False) -> "CorpusPass":
        """Return a pass over other chunks that adds to this one's counts, unless it `repeats` some."""
        other = copy.copy(self)
        other._chunks, other._workers, other._in_flight = chunks, workers, deque()
        if repeats:
            other.notes, other._done, other._advance = Notes(), [0], lambda _: None
        return other

    def map(self, work: Callable[[Batch], Result]) -> Iterator[tuple[Chunk, Result]]:
        for notes, result in self._workers.map(
            functools.partial(_load_and_work, work), self._submitted_chunks()
        ):
            chunk = self._in_flight.popleft()
            self._done[0] += chunk.stored_bytes
            self._advance(self._done[0])
            self.notes.add(notes)
            for kind, message in notes.messages.items():
                if kind != "skipped":  # Skipped records are reported at the end, with their count.
                    self._report_once(kind, message)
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


def _is_text(item: Any) -> bool:
    return not (isinstance(item, Location | os.PathLike) or is_table(item))


def _name_of(item: Any) -> str:
    if is_table(item):
        return "the table"
    return name_of(item.name if isinstance(item, Location) else os.fsdecode(item))


def _kind_of(part: Part) -> type:
    if isinstance(part, str | bytes):
        return bytes
    return StoredFile if isinstance(part, StoredFile) else type(part)


def _size_of(part: Part) -> int | None:
    if isinstance(part, str | bytes):
        return len(part)
    return None if isinstance(part, dict) else part.size
