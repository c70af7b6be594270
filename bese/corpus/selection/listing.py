"""Find the files that a path, a folder, a glob or a URL stands for."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bese.corpus.storage.local import STDIN, Stdin, local_file
from bese.corpus.storage.stored_file import StoredFile
from bese.errors import InputError

CHALLENGE_DOCUMENTS = "docs_selected.jsonl"


class Listing(NamedTuple):
    named: list[StoredFile]  # the files that the path or glob matches
    inside: list[StoredFile]  # the files in the folders that it matches
    is_one_file: bool = False  # The user named this very file.
    repeated_folders: tuple[tuple[str, str], ...] = ()  # Each pair is a link and the folder that it repeats.


def find_files(name: str) -> Listing:
    name = local_name(name)
    if name == STDIN:
        return Listing([Stdin()], [], is_one_file=True)
    if re.match("(?i)https?://", name):
        from bese.corpus.storage.web import WebFile  # The network's libraries take a while to import.

        return Listing([WebFile.at(name)], [], is_one_file=True)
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
    return Listing(list(named), list(inside), repeated_folders=tuple(walk.repeats))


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
        self.repeats: list[tuple[str, str]] = []
        self._entered: dict[Path, Path] = {}  # by real path

    def files_in(self, top: Path) -> Iterator[Path]:
        return (file for _, files in self.folders_in(top) for file in files)

    def folders_in(self, top: Path) -> Iterator[tuple[Path, list[Path]]]:
        waiting = [top]
        while waiting:
            folder = waiting.pop()
            real = folder.resolve()
            if real in self._entered:
                if (earlier := self._entered[real]) != folder and earlier not in folder.parents:
                    self.repeats.append((str(folder), str(earlier)))
                continue
            self._entered[real] = folder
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
    from bese.corpus.storage.object_store import list_objects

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
