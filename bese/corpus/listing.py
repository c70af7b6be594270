"""From a path, folder, glob or URL to the files that it names, in a fixed order."""

import glob
import logging
import os
import stat
from pathlib import Path, PurePosixPath

from bese.corpus.storage import COMPRESSED_SUFFIXES, STDIN, StoredFile
from bese.errors import InputError
from bese.formats.shard import holds_shards

SUFFIX_FORMATS = {
    ".txt": "txt",
    ".text": "txt",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
}
CHALLENGE_DOCUMENTS = "docs_selected.jsonl"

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
    if path.is_dir() and name:
        return _choose(name, _walk(path, frozenset()), any_suffix)
    if path.exists() and name:
        return [_local_file(path)]
    if matches := sorted(glob.glob(name, recursive=True), key=_path_order):  # noqa: PTH207 (absolute patterns)
        files = (file for match in matches for file in list_files(match, any_suffix))
        return list(dict.fromkeys(files))  # `**` matches a folder and what it holds
    raise InputError(f"{name}: no such file or folder. Check the path.")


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
        if not _is_hidden(path.name) and not holds_shards(path):  # an export may lie inside its corpus
            files += _walk(path, parents | {real}) if path.is_dir() else [_local_file(path)]
    return files


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")


def _choose(folder: str, files: list[StoredFile], any_suffix: bool) -> list[StoredFile]:
    """A folder's corpus files. The challenge's documents come with manifests that are no text."""
    chosen = [file for file in files if Path(file.name).name == CHALLENGE_DOCUMENTS] or [
        file for file in files if any_suffix or plain_suffix(file.name) in SUFFIX_FORMATS
    ]
    if not chosen:
        raise InputError(
            f"{folder}: it holds no .txt, .jsonl, .json or .parquet file. --format txt reads files of any "
            "name."
        )
    if left_out := sorted({file.name for file in files} - {file.name for file in chosen}):
        logger.info(
            f"{folder}: left out {len(left_out):,} of its {len(files):,} files, such as {left_out[0]}"
        )
    return chosen


def _list_remote(url: str, any_suffix: bool) -> list[StoredFile]:
    import fsspec

    try:
        filesystem, path = fsspec.url_to_fs(url)
        if url.startswith(("http://", "https://")) or "::" in url:  # a web server need not honour ranges
            return [StoredFile(url, url, filesystem.size(path), seekable=False)]
        is_folder = not glob.has_magic(path) and filesystem.isdir(path)
        found = filesystem.find(path, detail=True) if is_folder else filesystem.glob(path, detail=True)
    except Exception as error:  # each file system has its own
        cause = "no such file" if isinstance(error, FileNotFoundError) else " ".join(str(error).split())
        raise InputError(
            f"{url}: cannot open it: {cause.rstrip('.')}. Check the URL and your access."
        ) from None
    files = []
    for name in sorted(found, key=_path_order):
        hidden = is_folder and any(map(_is_hidden, name.removeprefix(path).split("/")))
        if found[name]["type"] != "directory" and not hidden:
            # The URL's own beginning may name a host, which the listing leaves out.
            tail = path.strip("/")
            host = url.rstrip("/").removesuffix(tail) if url.rstrip("/").endswith(tail) else None
            address = filesystem.unstrip_protocol(name) if host is None else host + name.lstrip("/")
            files.append(StoredFile(address, address, found[name]["size"]))
    if not files:
        raise InputError(f"{url}: no such file or folder. Check the URL.")
    return _choose(url, files, any_suffix) if is_folder else files
