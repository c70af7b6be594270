"""Decide which files a path, a folder, a glob or a URL adds to the corpus."""

import contextlib
import functools
import glob
import hashlib
import logging
import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from bese import progress
from bese.corpus.chunks import CHUNK_BYTES, Notes
from bese.corpus.options import Location, ReadOptions
from bese.corpus.readers.dispatch import file_chunks
from bese.corpus.readers.fields import MissingColumn
from bese.corpus.suffixes import format_by_suffix, path_without_format, uncompressed_path
from bese.errors import InputError, visible, warn
from bese.formats.files import parse_json_object, typed_field
from bese.formats.shard import UNFINISHED_SUFFIX
from bese.shards.folder import export_folder_of, holds_shards
from bese.storage.local import STDIN, Stdin, local_file
from bese.storage.stored_file import StoredFile, name_of

CHALLENGE_DOCUMENTS = "docs_selected.jsonl"
NAMES_SHOWN = 5
SIDE_TABLE_FORMATS = ("csv", "tsv", "arrow")  # Statistics and indexes beside a corpus often have these.
METADATA_NAMES = r"""(?x)
    (.*[^a-z])?read[-_]?me([^a-z].*)?\.(txt|text|md|rst|html)
    | [\d_]*(read[-_ ]?me|licen[cs]e|copying|copyright|notice|changelog|citation|authors|contributing|credits
        | terms[-_ ]of[-_ ]use|data(set)?[-_ ]?card|datasheet)
        ([-_.][a-z]{2,3}([-_][a-z]{2})?|-apache)?(\.txt|\.text|\.md|\.rst|\.cff|\.html)?
    | ((md5|sha\d+)(sums?)?|checksums?|manifest|requirements|robots)(\.txt)?
    | .*\.(md5|sha\d+|crc)
    | (dataset_infos?|dataset_dict|dataset-metadata|croissant|datapackage)\.json
    | (_?metadata|(.*_)?manifest)\.json
    | (config|stats|schema|tokenizer|tokenizer_config|special_tokens_map|vocab)\.json
    | merges\.txt | _success | _metadata | _common_metadata
"""
SCRIPT_SUFFIXES = (".py", ".ipynb", ".sh", ".log", ".yaml", ".yml", ".toml")
BESIDE_SHARDS = re.compile(r"manifest\.json|tokenizer\..*|byte_table\.npz|.*\.bin")
OUR_JSON = b'{\n  "format": "bese-'
DATASET_CACHE = re.compile(r"cache-[0-9a-f]+.*\.arrow")
LARGEST_STATE = 1 << 26
DOCUMENTS_COMPARED = (1, None)  # first one, then all
SMALL_CHUNK_BYTES = 1 << 16

logger = logging.getLogger(__name__)


class Listing(NamedTuple):
    named: list[StoredFile]  # the files that the path or glob matches
    inside: list[StoredFile]  # the files in the folders that it matches
    is_one_file: bool = False  # The user named this very file.


class Lister:
    """A lister chooses the files of one corpus, source by source."""

    def __init__(self, options: ReadOptions) -> None:
        self._options, self._copy_finder = options, CopyFinder(options)
        self._named: dict[str, list[StoredFile]] = {}  # the files named outright, by folder
        self._named_outright: set[str] = set()  # their addresses
        self._parents: set[str] = set()  # of the folders that were named
        self._left_out: dict[str, list[str]] = {}  # the files' names, by reason
        self._read_again: list[str] = []

    def files_of(self, source: str) -> list[StoredFile]:
        listing = find_files(source)
        source = name_of(source) if "://" in source else source
        if not listing.is_one_file:
            self._parents.add(str(Path(source).absolute().parent))
            return [file for file in self._choose(source, listing) if not self._is_copy(file, source, False)]
        file = listing.named[0]
        if self._is_copy(file, source, True):
            return []
        self._named.setdefault(_folder_and_name(file)[0], []).append(file)
        self._named_outright.add(file.address)
        return [file]

    def finish(self) -> set[str]:
        """Report what was left out. Return the addresses of named files that are no corpus files after all.

        A shell turns `data/*` into names, so what lies beside a corpus is left out of those too.
        """
        unwanted: list[StoredFile] = []
        if self._options.format != "txt" and not self._options.legacy:
            for folder, named in self._named.items():
                if len(named) > 1 or folder in self._parents:
                    others = _files_beside_corpus(named)
                    unwanted += others if len(others) < len(named) or folder in self._parents else []
        self._leave_out("files that describe the corpus or were made from it", unwanted)
        for reason, names in self._left_out.items():
            if names:
                logger.info(visible(f"left out {reason}: {_list_first_few(names)}"))
        if self._read_again:
            warn(f"reading the same documents again, as named: {_list_first_few(self._read_again)}.")
        self._left_out, self._read_again, self._named = {}, [], {}
        return {file.address for file in unwanted}

    def _leave_out(self, reason: str, files: list[StoredFile]) -> None:
        self._left_out.setdefault(reason, []).extend(file.name for file in files)

    def _is_copy(self, file: StoredFile, source: str, is_named: bool) -> bool:
        """Return whether to leave out a repeat. Two names that were both typed may repeat on purpose."""
        if not (original := self._copy_finder.original_of(file, source)):
            return False
        name = file.name if file.name == original.name else f"{file.name} (the same as {original.name})"
        is_converted = name != file.name and len({path_without_format(f.name) for f in (file, original)}) == 1
        if (
            is_named
            and original.address in self._named_outright
            and (self._options.legacy or not is_converted)
        ):
            self._read_again.append(name)
            return False
        self._left_out.setdefault("what the corpus already has", []).append(name)
        return True

    def _choose(self, source: str, listing: Listing) -> list[StoredFile]:
        files, left_out = corpus_files(source, listing, self._options)
        if any(format_by_suffix(file.name) not in SIDE_TABLE_FORMATS for file in files):
            files, left_out["tables without the text column"] = _partition(files, self._is_side_table)
        for reason, others in left_out.items():
            self._leave_out(reason, others)
        texts = [file.name for file in files if format_by_suffix(file.name) == "txt"]
        if self._options.format == "auto" and 0 < len(texts) < len(files):  # These may be notes.
            logger.info(
                visible(f"{source}: beside its other files, reading as text: {_list_first_few(texts)}")
            )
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


class CopyFinder:
    """This class finds the files that repeat an earlier one.

    Only files that share a size, or a name apart from its suffixes, are opened. Their first documents are
    compared before the rest, so files that differ are hardly read.
    """

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._first_with: dict[Hashable, StoredFile] = {}
        self._digest = functools.cache(self._digest_documents)

    def original_of(self, file: StoredFile, scope: str) -> StoredFile | None:
        """Return an earlier file with the same documents. Release 0.2 compared only within one `scope`."""
        if (same := self._first_with.setdefault(("identity", file.identity), file)) is not file:
            return same
        if file.one_shot or file.size == 0:
            return None
        keys: list[Hashable] = [("name", path_without_format(file.name), self._options.legacy and scope)]
        # A small text file is one document among many, and equal documents are for --dedup to drop.
        is_document = format_by_suffix(file.name) in ("txt", None) and (file.size or 0) < CHUNK_BYTES
        if file.size and not is_document and not self._options.legacy:
            keys.append(("size", file.size))
        return next(filter(None, (self._find(key, file, 0) for key in keys)), None)

    def _find(self, key: Hashable, file: StoredFile, step: int) -> StoredFile | None:
        """Enter the file under `key`. If another has that key, tell the two apart by the next digest."""
        first = self._first_with.setdefault(key, file)
        if first is file:
            return None
        if step == len(DOCUMENTS_COMPARED):
            return first
        documents = DOCUMENTS_COMPARED[step]
        self._first_with.setdefault((key, self._digest(first, documents)), first)
        return self._find((key, self._digest(file, documents)), file, step + 1)

    def _digest_documents(self, file: StoredFile, count: int | None) -> Hashable:
        digest, done = hashlib.sha256(), 0
        chunks = file_chunks([file], self._options, SMALL_CHUNK_BYTES if count else CHUNK_BYTES)
        label = None if count else f"comparing {file.name} with a file like it"
        try:
            with contextlib.closing(chunks), progress.task(label, file.size) as advance:
                for chunk in chunks:
                    documents = chunk.load(Notes()).to_list()
                    for document in documents[:count]:
                        digest.update(len(document).to_bytes(8) + document)
                    advance(done := done + chunk.stored_bytes)
                    if count and documents:
                        break
        except InputError:  # The pass that reads the file will report it.
            return file.identity
        return digest.digest()


def _files_beside_corpus(files: list[StoredFile]) -> list[StoredFile]:
    is_ours, unused = own_output_test(files), unused_dataset_files(files)
    unused |= _scripts_beside_records(files)
    return [file for file in files if describes_corpus(file) or is_ours(file) or file.name in unused]


def _scripts_beside_records(files: list[StoredFile]) -> set[str]:
    """Name the scripts and logs that prepared a corpus. In a corpus of code, they outweigh any records."""
    scripts = [file for file in files if file.name.endswith(SCRIPT_SUFFIXES)]
    records = (file for file in files if format_by_suffix(file.name) not in (None, "txt", "json"))
    are_minor = scripts and sum(file.size or 0 for file in scripts) < sum(file.size or 0 for file in records)
    return {file.name for file in scripts} if are_minor else set()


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
    if not options.legacy:
        any_suffix -= _scripts_beside_records(files)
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


def refuse_pipes(corpus: Iterable[Location], reader: str) -> None:
    for location in corpus:
        if "://" not in location.name and any(file.one_shot for file in find_files(location.name).named):
            raise InputError(
                f"{location.name}: {reader} reads its corpus several times, so it cannot take stdin or a "
                "pipe. Give a file."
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


def find_files(name: str) -> Listing:
    name = local_name(name)
    if name == STDIN:
        return Listing([Stdin()], [], is_one_file=True)
    if found := re.search("(?is)(^|::)(https?://.*)", name):
        from bese.storage.web import WebArchiveMember, WebFile  # urllib3 takes a while to import.

        file = WebFile.at(found[2])
        return Listing(
            [WebArchiveMember(name_of(name), name, None, None, file) if found[1] else file], [], True
        )
    return _find_objects(name) if "://" in name else _find_local(name)


def local_name(name: str) -> str:
    """Return the path of a `file://` URL, and any other name as it is."""
    if not name.startswith(("file://", "local://")) or "::" in name:
        return name
    import fsspec

    return fsspec.url_to_fs(name)[1]


def _find_local(name: str) -> Listing:
    is_folder = os.path.isdir(name)  # noqa: PTH112 (Path's methods may raise.)
    if os.path.exists(name) and not is_folder:  # noqa: PTH110
        return Listing([local_file(Path(name))], [], is_one_file=True)
    matches = [Path(name)] if is_folder else sorted(set(map(Path, _match(name))))
    if not matches:
        is_url = re.match(r"\w\w+:/", name)  # Path("s3://bucket") has lost a slash.
        remedy = "Pass a URL as bese.Location(url), not as a Path." if is_url else "Check the path."
        raise InputError(f"{name}: no such file or folder. {remedy}")
    walk = _FolderWalk()
    named = [local_file(match) for match in matches if not match.is_dir()]
    inside = [local_file(path) for match in matches if match.is_dir() for path in walk.files_in(match)]
    return Listing(list(named), list(inside))


def _match(pattern: str) -> Iterator[str]:
    """Expand a glob. We walk `**` ourselves, because the `glob` module follows cycles of links."""
    parts = pattern.split("/")
    if "**" not in parts:
        if "\0" not in pattern:
            yield from glob.glob(pattern)  # noqa: PTH207 (Path.glob takes no absolute pattern.)
        return
    at = parts.index("**")
    tops = _match("/".join(parts[:at]) + "/") if at else ["."]
    if at == len(parts) - 1:  # `data/**` means the folder.
        yield from tops if at else _match("*")
        return
    for top in tops:
        for folder, _ in _FolderWalk().folders_in(Path(top)):
            yield from _match("/".join([glob.escape(str(folder)), *parts[at + 1 :]]))


class _FolderWalk:
    """This walk follows links, and enters each folder once."""

    def __init__(self) -> None:
        self._entered: set[Path] = set()  # by real path

    def files_in(self, top: Path) -> Iterator[Path]:
        return (file for _, files in self.folders_in(top) for file in files)

    def folders_in(self, top: Path) -> Iterator[tuple[Path, list[Path]]]:
        waiting = [top]
        while waiting:
            folder = waiting.pop()
            real = folder.resolve()
            if real in self._entered:
                continue
            self._entered.add(real)
            try:
                with os.scandir(folder) as entries:
                    found = sorted(
                        (entry.name, entry.is_dir()) for entry in entries if not _is_hidden(entry.name)
                    )
            except OSError as error:
                raise InputError(f"{folder}: cannot list it: {error.strerror}. Mend or remove it.") from None
            waiting += [folder / name for name, is_folder in reversed(found) if is_folder]
            yield folder, [folder / name for name, is_folder in found if not is_folder]


def _find_objects(url: str) -> Listing:
    from bese.storage.object_store import list_objects

    named, folders = list_objects(url)
    inside = [
        file
        for folder, files in folders.items()
        for file in files
        if not any(map(_is_hidden, file.name.removeprefix(folder).split("/")))
    ]
    return Listing(named, inside, is_one_file="::" in url or not (folders or glob.has_magic(url)))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")


def describes_corpus(file: StoredFile) -> bool:
    return bool(re.fullmatch(METADATA_NAMES, uncompressed_path(file.name).rpartition("/")[2]))


def own_output_test(files: list[StoredFile]) -> Callable[[StoredFile], bool]:
    """Return a test for exports and tokenizers, which may well have been saved into the corpus's folder."""
    others = (file.address for file in files if not format_by_suffix(file.name))
    exports = {address: folder for address in others if (folder := export_folder_of(address)) is not None}
    shard_folders = set(exports.values())

    def test(file: StoredFile) -> bool:
        folder, name = _folder_and_name(file)
        if file.address in exports or (folder in shard_folders and BESIDE_SHARDS.fullmatch(name)):
            return True
        if file.remote or file.one_shot or not name.endswith(".json"):
            return False
        with file.open() as stream:
            return stream.read(len(OUR_JSON)) == OUR_JSON

    return test


def unused_dataset_files(files: list[StoredFile]) -> set[str]:
    """Name the files of Hugging Face dataset folders that hold none of the dataset's rows.

    `map` and `filter` leave their results in the folder, and a second save may leave the first one's files.
    """
    folders: dict[str, dict[str, StoredFile]] = {}
    for file in files:
        folder, name = _folder_and_name(file)
        folders.setdefault(folder, {})[name] = file
    unused: set[str] = set()
    for by_name in folders.values():
        tables = {name for name in by_name if name.endswith(".arrow")}
        if tables and {"state.json", "dataset_info.json"} <= by_name.keys():
            extras = {"state.json", *tables} - _saved_tables(by_name["state.json"], tables)
        else:
            caches = {name for name in tables if DATASET_CACHE.fullmatch(name)}
            extras = caches if caches != tables else set()
        unused.update(by_name[name].name for name in extras)
    return unused


def _saved_tables(state: StoredFile, present: set[str]) -> set[str]:
    with state.open() as stream:
        content = stream.read(min(state.size or 0, LARGEST_STATE))
        entries = typed_field(parse_json_object(content), "_data_files", list)
        names = {typed_field(entry, "filename", str) for entry in entries}
    if missing := names - present:
        raise InputError(
            f"{state.name}: it lists {min(missing)}, which is not there. Copy the dataset again."
        )
    return names


def _folder_and_name(file: StoredFile) -> tuple[str, str]:
    folder, _, name = file.address.removesuffix(UNFINISHED_SUFFIX).rpartition("/")
    return folder, name
