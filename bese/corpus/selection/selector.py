"""Decide which files of a folder or a glob are the corpus, and tell the user about the others.

A file that the user names outright is always read.
"""

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path

from bese import progress
from bese.corpus.chunks import CHUNK_BYTES, Notes
from bese.corpus.options import Location, ReadOptions
from bese.corpus.readers.dispatch import file_chunks
from bese.corpus.readers.text_column import MissingColumn
from bese.corpus.selection.listing import CHALLENGE_DOCUMENTS, Listing, find_files
from bese.corpus.selection.metadata_files import (
    describes_corpus,
    is_dataset_cache,
    own_output_test,
    unused_dataset_files,
)
from bese.corpus.shards.folder import holds_shards
from bese.corpus.storage.stored_file import StoredFile
from bese.corpus.suffixes import format_by_suffix, path_without_format
from bese.errors import InputError, visible, warn

NAMES_SHOWN = 5
SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|dev|val|valid|validation)(?![a-z])", re.IGNORECASE)
SIDE_TABLE_FORMATS = ("csv", "tsv", "arrow")  # Statistics and indexes beside a corpus often have these.

logger = logging.getLogger(__name__)


class Selector:
    """A selector chooses the files of one corpus. It remembers them, so that none is read twice."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._taken: dict[Hashable, tuple[str, bool]] = {}  # each file's name, and if it was named outright
        self._sources_with_repeats = 0
        self._named_metadata: list[str] = []  # that the user has not yet been warned of

    def select(self, source: str) -> list[StoredFile]:
        listing = find_files(source)
        files = listing.named if listing.is_one_file else self._choose(source, listing)
        repeats = [f"{folder} (the same folder as {earlier})" for folder, earlier in listing.repeated_folders]
        chosen = []
        for file in files:
            earlier, was_named = self._taken.get(file.identity, ("", False))
            if earlier and not (was_named and listing.is_one_file):  # Naming a file twice may be on purpose.
                repeats.append(
                    file.name if earlier == file.name else f"{file.name} (the same file as {earlier})"
                )
            else:
                self._taken[file.identity] = file.name, listing.is_one_file
                chosen.append(file)
        if repeats:
            self._sources_with_repeats += 1
            if self._sources_with_repeats <= NAMES_SHOWN:
                warn(f"{source}: left out what the corpus already has: {_list_first_few(repeats)}.")
            elif self._sources_with_repeats == NAMES_SHOWN + 1:
                warn("more sources overlap. Each of their files is read once.")
        self._warn_about_named_metadata(chosen if listing.is_one_file else [])
        return chosen

    def _choose(self, source: str, listing: Listing) -> list[StoredFile]:
        files, left_out = corpus_files(source, listing, self._options)
        if any(format_by_suffix(file.name) not in SIDE_TABLE_FORMATS for file in files):
            files, left_out["tables without the text column"] = _partition(files, self._is_side_table)
        for reason, others in left_out.items():
            if others:
                logger.info(
                    visible(f"{source}: left out {reason}: {_list_first_few(file.name for file in others)}")
                )
        texts = [file.name for file in files if format_by_suffix(file.name) == "txt"]
        if self._options.format == "auto" and 0 < len(texts) < len(files):  # These may be notes.
            logger.info(
                visible(f"{source}: beside its other files, reading as text: {_list_first_few(texts)}")
            )
        files, copies = self._without_copies(files)
        if copies:
            warn(f"{source}: left out what the corpus already has: {_list_first_few(copies)}.")
        _warn_about_mixed_splits(source, [file.name for file in files])
        return files

    def _is_side_table(self, file: StoredFile) -> bool:
        if format_by_suffix(file.name) not in SIDE_TABLE_FORMATS or self._options.format == "txt":
            return False
        if self._options.format in ("jsonl", "json", "parquet"):
            return True
        try:
            with contextlib.closing(file_chunks([file], self._options, 1)) as chunks:
                next(chunks, None)
        except MissingColumn:
            return True
        return False

    def _without_copies(self, files: list[StoredFile]) -> tuple[list[StoredFile], list[str]]:
        """Leave out `a.jsonl.gz` or `a.parquet` beside `a.jsonl`, if it holds exactly the same documents."""
        kept, copies = [], []
        by_stem: dict[str, list[StoredFile]] = {}
        for file in files:
            siblings = by_stem.setdefault(path_without_format(file.name), [])
            if original := next(
                (other for other in siblings if self._have_same_documents(other, file)), None
            ):
                copies.append(f"{file.name} (the same documents as {original.name})")
            else:
                kept.append(file)
                siblings.append(file)
        return kept, copies

    def _have_same_documents(self, first: StoredFile, second: StoredFile) -> bool:
        if first.one_shot or second.one_shot:
            return False
        try:
            with progress.task(f"comparing {second.name} with {first.name}", second.size) as advance:
                pairs = itertools.zip_longest(self._documents(first), self._documents(second, advance))
                return all(one == other for one, other in pairs)
        except InputError:  # The pass that reads the file will report it.
            return False

    def _documents(self, file: StoredFile, advance: progress.Advance | None = None) -> Iterator[bytes]:
        done = 0
        for chunk in file_chunks([file], self._options, CHUNK_BYTES):
            yield from chunk.load(Notes()).to_list()
            done += chunk.stored_bytes
            if advance:
                advance(done)

    def _warn_about_named_metadata(self, named: list[StoredFile]) -> None:
        """Warn about a README or a cache that is named outright, as when a shell expands `data/*`."""
        self._named_metadata += [
            file.name for file in named if describes_corpus(file) or is_dataset_cache(file)
        ]
        if len(self._taken) > len(self._named_metadata) > 0 and self._options.format != "txt":
            names = _list_first_few(self._named_metadata)
            warn(f"the corpus includes {names}. If that is a mistake, leave it out, or give the folder.")
            self._named_metadata = []


def corpus_files(
    source: str, listing: Listing, options: ReadOptions
) -> tuple[list[StoredFile], dict[str, list[StoredFile]]]:
    """Return the files to read, in name order, and the other files under the reason for leaving them out."""
    by_name = {file.name: file for file in (*listing.named, *listing.inside)}
    files = sorted(by_name.values(), key=lambda file: file.name.split("/"))
    if listing.inside and any(file.name.rpartition("/")[2] == CHALLENGE_DOCUMENTS for file in files):
        files, others = _partition(files, lambda file: file.name.rpartition("/")[2] != CHALLENGE_DOCUMENTS)
        return files, {"what lies beside the challenge's documents": others}
    left_out = {}
    any_suffix = {file.name for file in listing.named} - {file.name for file in listing.inside}
    unused = unused_dataset_files(files)
    files, left_out["shards and tokenizers"] = _partition(files, own_output_test(files))
    files, left_out["files that are no part of the saved dataset"] = _partition(
        files, lambda file: file.name in unused
    )
    if options.format != "txt":
        files, left_out["files of other kinds"] = _partition(
            files, lambda file: file.name not in any_suffix and not format_by_suffix(file.name)
        )
        if "_temporary" not in source.split("/"):  # Spark and Hadoop keep the output of failed tasks there.
            files, left_out["unfinished files"] = _partition(
                files, lambda file: "/_temporary/" in f"/{file.name}"
            )
        if not all(map(describes_corpus, files)):  # A corpus may well consist of READMEs.
            files, left_out["files that describe the corpus"] = _partition(files, describes_corpus)
    if not files:
        raise InputError(
            f"{source}: it holds no .txt, .jsonl, .json, .csv, .tsv, .parquet, .arrow or .feather file. "
            "--format txt reads any name."
        )
    return files, left_out


def local_inputs(corpus: Iterable[Location], options: ReadOptions) -> Iterator[Path]:
    """Yield the files on this machine that a corpus may read, so that no output replaces one of them."""
    for location in corpus:
        is_remote = "://" in location.name and not location.name.startswith("file://")
        if not is_remote and not holds_shards(Path(location.name), bool(options.source_tokenizer)):
            listing = find_files(location.name)
            files = listing.named if listing.is_one_file else corpus_files(location.name, listing, options)[0]
            yield from (Path(file.address) for file in files)


def _warn_about_mixed_splits(source: str, names: list[str]) -> None:
    """Warn if files are named for different splits, since a model would then train on its test data."""
    shared_folder = os.path.commonprefix(names).rpartition("/")[0]  # noqa: RUF071 (A name may be a URL.)
    examples: dict[str, str] = {}  # the first file of each split
    for name in names:
        if found := SPLIT_WORD.search(name, len(shared_folder)):
            examples.setdefault(found[0].lower(), name)
    if len(examples) > 1:
        warn(
            f"{source}: every split is read, as in {_list_first_few(examples.values())}. To read one split, "
            "give its folder or a glob."
        )


def _partition(
    files: list[StoredFile], is_unwanted: Callable[[StoredFile], bool]
) -> tuple[list[StoredFile], list[StoredFile]]:
    kept: list[StoredFile] = []
    unwanted: list[StoredFile] = []
    for file in files:
        (unwanted if is_unwanted(file) else kept).append(file)
    return kept, unwanted


def _list_first_few(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more
