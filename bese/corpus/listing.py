"""From a path, folder, glob or URL to the files that it names, in a fixed order."""

import glob
import logging
import os
import re
import stat
from pathlib import Path, PurePosixPath
from typing import Any

from bese.corpus.storage import COMPRESSED_SUFFIXES, STDIN, StoredFile
from bese.errors import InputError
from bese.formats.shard import SHARD_NAME, UNFINISHED_SUFFIX

SUFFIX_FORMATS = {
    ".txt": "txt",
    ".text": "txt",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
}
CHALLENGE_DOCUMENTS = "docs_selected.jsonl"
BESIDE_SHARDS = re.compile(r"manifest\.json|tokenizer\..*|byte_table\.npz|.*\.bin")
OUR_JSON = b'{\n  "format": "bese-'

logger = logging.getLogger(__name__)


def plain_suffix(name: str) -> str:
    """The suffix in lower case, under any compression's."""
    path = PurePosixPath(name.partition("?")[0].lower() if "://" in name else name.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path).suffix


def list_files(name: str, any_suffix: bool) -> list[StoredFile]:
    if name == STDIN:
        return [StoredFile("stdin", STDIN, None, seekable=False, one_shot=True)]
    if "://" in name:
        return _list_remote(name, any_suffix)
    path = Path(name)
    if name and path.exists() and not path.is_dir():
        return [_local_file(path)]
    pattern = glob.escape(name) if path.is_dir() else name
    matches = list(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207 (it may be absolute)
    if not matches:
        raise InputError(f"{name}: no such file or folder. Check the path.")
    named = [_local_file(match) for match in matches if not match.is_dir()]
    inside = [file for match in matches if match.is_dir() for file in _walk(match, frozenset())]
    return _choose(name, named, inside, any_suffix)


def _path_order(name: str) -> list[str]:
    return name.replace(os.sep, "/").split("/")


def _local_file(path: Path) -> StoredFile:
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}. Mend or remove it.") from None
    regular = stat.S_ISREG(status.st_mode)
    return StoredFile(
        str(path), str(path.absolute()), status.st_size if regular else None, regular, not regular
    )


def _walk(folder: Path, parents: frozenset[Path]) -> list[StoredFile]:
    """Follows links, but not round in a circle."""
    if (real := folder.resolve()) in parents:
        return []
    files = []
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if not _is_hidden(path.name):
            files += _walk(path, parents | {real}) if path.is_dir() else [_local_file(path)]
    return files


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")


def _choose(
    source: str, named: list[StoredFile], inside: list[StoredFile], any_suffix: bool
) -> list[StoredFile]:
    """The corpus among the files that a glob `named`, and those `inside` folders."""
    files = sorted({*named, *inside}, key=lambda file: _path_order(file.name))
    places = {file: file.address.removesuffix(UNFINISHED_SUFFIX).rpartition("/")[::2] for file in files}
    shard_folders = {folder for folder, name in places.values() if SHARD_NAME.fullmatch(name)}
    any_name = set(files) if any_suffix else set(named) - set(inside)

    def is_text(file: StoredFile) -> bool:
        folder, name = places[file]
        is_ours = (folder in shard_folders and BESIDE_SHARDS.fullmatch(name)) or _is_our_json(file)
        return not is_ours and (file in any_name or plain_suffix(file.name) in SUFFIX_FORMATS)

    # The challenge's documents come with manifests that are no text.
    chosen = [file for file in files if inside and places[file][1] == CHALLENGE_DOCUMENTS] or list(
        filter(is_text, files)
    )
    if not chosen:
        raise InputError(
            f"{source}: it holds no .txt, .jsonl, .json or .parquet file. --format txt reads any name."
        )
    if left_out := sorted(file.name for file in set(files) - set(chosen)):
        logger.info(f"{source}: left out {len(left_out):,} of {len(files):,} files, such as {left_out[0]}")
    return chosen


def _is_our_json(file: StoredFile) -> bool:
    """A tokenizer may well have been saved into its corpus's folder."""
    if file.remote or file.one_shot or not file.name.endswith(".json"):
        return False
    with file.open() as stream:
        return stream.read(len(OUR_JSON)) == OUR_JSON


def _list_remote(url: str, any_suffix: bool) -> list[StoredFile]:
    import fsspec

    try:
        filesystem, path = fsspec.url_to_fs(url)
        if url.startswith(("http://", "https://")) or "::" in url:  # a web server need not honour ranges
            return [StoredFile(url, url, filesystem.size(path), seekable=False)]
        matches = (
            filesystem.glob(path, detail=True) if glob.has_magic(path) else {path: filesystem.info(path)}
        )
        named = {name: entry for name, entry in matches.items() if entry["type"] != "directory"}
        inside = {
            name: entry
            for folder in matches.keys() - named.keys()
            for name, entry in filesystem.find(folder, detail=True).items()
            if not any(map(_is_hidden, name.removeprefix(folder).split("/")))
        }
    except Exception as error:  # each file system has its own
        cause = "no such file" if isinstance(error, FileNotFoundError) else " ".join(str(error).split())
        raise InputError(
            f"{url}: cannot open it: {cause.rstrip('.')}. Check the URL and your access."
        ) from None

    def as_file(name: str, entry: dict[str, Any]) -> StoredFile:
        # The URL's own beginning may name a host, which the listing leaves out.
        host, found, _ = url.rpartition(path.strip("/"))
        address = host + name.lstrip("/") if found else filesystem.unstrip_protocol(name)
        return StoredFile(address, address, entry["size"])

    files = ([as_file(name, entry) for name, entry in group.items()] for group in (named, inside))
    return _choose(url, next(files), next(files), any_suffix)
