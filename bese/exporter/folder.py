"""The output folder: who may write to it, and which of its files are ours.

Until the end, every shard and the manifest carry the suffix `.partial`. The partial manifest is the journal:
it lists only what has reached the disk.
"""

import contextlib
import dataclasses
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from bese.corpus.shard_folder import shard_checksum
from bese.errors import InputError
from bese.exporter.plan import Plan
from bese.formats.files import write_atomically
from bese.formats.manifest import MANIFEST_NAME, Manifest, ShardEntry, is_export, read_manifest
from bese.formats.shard import (
    HEADER_BYTES,
    SHARD_NAME,
    TOKEN_DTYPE,
    UNFINISHED_SUFFIX,
    count_shard_tokens,
    shard_header,
)

BORROWED = "tokenizer_was_there"  # the user keeps the original in this folder, so it is not ours to replace


class ExportFolder:
    def __init__(self, path: Path, plan: Plan) -> None:
        self.path, self._plan = path, plan
        self._journal = self.unfinished(MANIFEST_NAME)
        self.complete = is_export(path)
        record = path / MANIFEST_NAME if self.complete else self._journal
        self._recorded = read_manifest(record) if record.exists() else None
        has_work = self._recorded and any(split.documents for split in self._recorded.splits.values())
        self.earlier = self._recorded if has_work else None
        self._ours = set(self._recorded.file_names()) if self._recorded else set()
        if self._recorded and self._recorded.settings.get(BORROWED):
            self._ours.discard(self._recorded.tokenizer.file)
        copy = plan.empty_manifest.tokenizer.file
        self._borrows_tokenizer = (path / copy).exists() and copy not in self._ours
        self._refuse_strangers()

    @classmethod
    @contextlib.contextmanager
    def claim(cls, path: Path, plan: Plan) -> Iterator["ExportFolder"]:
        if path.exists() and not path.is_dir():
            raise InputError(f"{path}: it is a file. Give a folder for the shards.")
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
        try:
            try:  # the system drops this lock when its holder dies, so it is never stale
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"{path}: another export is writing there. Wait, or choose another folder."
                ) from None
            except OSError:  # some network file systems have no locks
                pass
            yield cls(path, plan)
        finally:
            os.close(descriptor)

    def unfinished(self, name: str) -> Path:
        return self.path / f"{name}{UNFINISHED_SUFFIX}"

    def holds_intact(self, manifest: Manifest) -> bool:
        if self.complete:
            try:
                if any(
                    count_shard_tokens(self.path / shard.file) != shard.tokens for shard in _shards(manifest)
                ):
                    return False
            except InputError:
                return False
            if not all(self._holds(name, content) for name, content in self._plan.small_files.items()):
                return False
        return all(
            shard_checksum(self._find(shard.file), shard.tokens) == shard.crc32 for shard in _shards(manifest)
        )

    def clear(self) -> None:
        """Remove the earlier export. Its record goes last, so that a kill leaves no file unaccounted for."""
        if self.complete:
            (self.path / MANIFEST_NAME).replace(self._journal)
        for name in self._ours - self._plan.small_files.keys():
            (self.path / name).unlink(missing_ok=True)
        self.complete, self._recorded, self.earlier = False, None, None

    def rewind_to(self, manifest: Manifest) -> None:
        """Leave exactly the manifest's tokens on disk, under unfinished names."""
        self.write_journal(manifest)
        kept = {self.unfinished(shard.file) for shard in _shards(manifest)}
        for shard in _shards(manifest):
            self._find(shard.file).replace(self.unfinished(shard.file))
            os.truncate(self.unfinished(shard.file), HEADER_BYTES + shard.tokens * TOKEN_DTYPE.itemsize)
        for path in self.path.iterdir():
            is_shard = path.suffix == UNFINISHED_SUFFIX and SHARD_NAME.fullmatch(path.stem)
            written = (self._journal.name, *self._plan.small_files)
            is_stray = path.suffix == ".tmp" and path.name.startswith(tuple(f".{name}." for name in written))
            if is_stray or (is_shard and path not in kept):
                path.unlink()
        for name, content in self._plan.small_files.items():
            if not self._holds(name, content):
                write_atomically(self.path / name, content)

    def write_journal(self, manifest: Manifest) -> None:
        if self._borrows_tokenizer:
            manifest = dataclasses.replace(manifest, settings=manifest.settings | {BORROWED: True})
        write_atomically(self._journal, manifest.to_json())

    def finish(self, manifest: Manifest) -> None:
        self.write_journal(manifest)
        for shard in _shards(manifest):
            with self.unfinished(shard.file).open("r+b") as stream:
                stream.write(shard_header(shard.tokens))
        for shard in _shards(manifest):
            self.unfinished(shard.file).replace(self.path / shard.file)
        self._journal.replace(self.path / MANIFEST_NAME)

    def _find(self, name: str) -> Path:
        """A kill may have come while the shards were taking their final names."""
        return self.path / name if (self.path / name).exists() else self.unfinished(name)

    def _holds(self, name: str, content: bytes) -> bool:
        return (self.path / name).is_file() and (self.path / name).read_bytes() == content

    def _refuse_strangers(self) -> None:
        ours = self._ours | ({MANIFEST_NAME} if self.complete else set())
        for name in sorted({path.name for path in self.path.iterdir()} - ours):
            in_the_way = name in self._plan.small_files and not self._holds(
                name, self._plan.small_files[name]
            )
            if in_the_way or name == MANIFEST_NAME or SHARD_NAME.fullmatch(name):
                raise InputError(
                    f"{self.path / name}: `bese export` did not write this, and will not replace it or mix "
                    "with it. Move it, or choose another folder."
                )


def _shards(manifest: Manifest) -> list[ShardEntry]:
    return [shard for split in manifest.splits.values() for shard in split.shards]
