"""Track which files in the output folder an export wrote, and give them their final names.

Until the end, every shard and the manifest carry the suffix `.partial`. The partial manifest is the journal:
it lists only what has reached the disk. The caller must hold the folder's lock.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from bese.errors import InputError
from bese.exporter.plan import Plan
from bese.formats.files import sync_folder, write_atomically
from bese.formats.identity import file_sha256
from bese.formats.shard import SHARD_NAME, SPLITS, UNFINISHED_SUFFIX, shard_header
from bese.formats.shard_formats import is_export_name, is_sidecar_name
from bese.formats.shard_formats.base import IndexedFormat
from bese.shards.folder import ShardFolder, matches_checksum
from bese.shards.manifest import (
    MANIFEST_NAME,
    ORIGINS_HEADER_BYTES,
    ORIGINS_NAME,
    SPILL_NAME,
    Manifest,
    ShardEntry,
    is_export,
    read_manifest,
)

# This setting says that the user keeps the original tokenizer in this folder, so we must not replace it.
TOKENIZER_WAS_THERE = "tokenizer_was_there"
ORIGINS_STEP = 1 << 20


def read_manifest_or_journal(path: Path) -> Manifest | None:
    """Return the folder's manifest, or else its journal, if it has either."""
    file = path / (MANIFEST_NAME if is_export(path) else MANIFEST_NAME + UNFINISHED_SUFFIX)
    return read_manifest(file) if file.exists() else None


def sync(paths: Iterable[Path]) -> None:
    """Wait until these files are on the disk."""
    for path in paths:
        with path.open("rb") as stream:
            os.fsync(stream.fileno())


class ExportFolder:
    def __init__(self, path: Path, plan: Plan, recorded: Manifest | None) -> None:
        self.path, self.plan = path, plan
        self._journal = self.unfinished(MANIFEST_NAME)
        self.complete = is_export(path)
        self.earlier = recorded if recorded and recorded.has_documents else None
        self._ours = set(recorded.file_names()) if recorded else set()
        if recorded and recorded.settings.get(TOKENIZER_WAS_THERE):
            self._ours.discard(recorded.tokenizer.file)
        copy = self.plan.tokenizer_name
        self._tokenizer_was_there = (path / copy).exists() and copy not in self._ours
        self._refuse_foreign_files()

    def unfinished(self, name: str) -> Path:
        return self.path / f"{name}{UNFINISHED_SUFFIX}"

    def holds_intact(self, manifest: Manifest) -> bool:
        """Return whether the files match this manifest, which must have the plan's layout."""
        if self.complete and not self._holds_finished_files(manifest):
            return False
        parts = self.plan.layout.all_parts(manifest)
        return all(matches_checksum(self._find(part.file), part) for part in parts)

    def clear(self) -> None:
        """Remove the earlier export. Keep its journal, which lists the files that a kill would leave."""
        if self.complete:
            (self.path / MANIFEST_NAME).replace(self._journal)
        for name in self._ours - self.plan.small_files.keys():
            (self.path / name).unlink(missing_ok=True)
            self.unfinished(name).unlink(missing_ok=True)
        self.complete, self.earlier = False, None

    def rewind_to(self, manifest: Manifest) -> None:
        """Leave exactly the manifest's tokens on disk, under unfinished names."""
        self.write_journal(manifest)
        parts = self.plan.layout.all_parts(manifest)
        for part in parts:
            self._find(part.file).replace(self.unfinished(part.file))
            os.truncate(self.unfinished(part.file), part.offset + part.size)
        self._remove_leftovers(kept={part.file for part in parts})
        for name, content in self.plan.small_files.items():
            if not self._holds(name, content):
                write_atomically(self.path / name, content)

    def write_journal(self, manifest: Manifest) -> None:
        if self._tokenizer_was_there:
            manifest = dataclasses.replace(manifest, settings=manifest.settings | {TOKENIZER_WAS_THERE: True})
        write_atomically(self._journal, manifest.to_json())

    def read_origins(self, size: int) -> Iterator[np.ndarray]:
        """Yield the origins in the file's first `size` bytes, a part at a time."""
        for at in range(0, size, 8 * ORIGINS_STEP):
            count = min(ORIGINS_STEP, (size - at) // 8)
            yield np.fromfile(self._find(ORIGINS_NAME), "<i8", count, offset=ORIGINS_HEADER_BYTES + at)

    def finish(self, manifest: Manifest) -> None:
        """Give the files their final names, and the manifest last, each only once it is on the disk."""
        sync(self.unfinished(part.file) for part in self.plan.layout.all_parts(manifest))
        self.write_journal(manifest)
        self.unfinished(SPILL_NAME).unlink(missing_ok=True)
        names = [name for shard in manifest.all_shards() for name in shard.file_names()]
        for shard in manifest.all_shards():
            self._finish_shard(shard)
        if manifest.origins:
            names.append(ORIGINS_NAME)
            with self.unfinished(ORIGINS_NAME).open("r+b") as stream:
                header = {"descr": "<i8", "fortran_order": False, "shape": (manifest.origins.size // 8,)}
                np.lib.format.write_array_header_1_0(stream, header)
        sync(map(self.unfinished, names))
        for name in names:
            self.unfinished(name).replace(self.path / name)
        for folder in {(self.path / name).parent for name in names}:
            sync_folder(folder)
        self._journal.replace(self.path / MANIFEST_NAME)
        sync_folder(self.path)

    def _finish_shard(self, shard: ShardEntry) -> None:
        """Write the parts that had to wait for the shard's totals."""
        shard_format, dtype = self.plan.layout.format, self.plan.layout.dtype
        for part in self.plan.layout.parts(shard):  # A shard may have given its end to the last one.
            os.truncate(self.unfinished(part.file), part.offset + part.size)
        with self.unfinished(shard.file).open("r+b") as stream:
            stream.write(shard_format.header(shard.tokens, dtype))
        if shard.index and isinstance(shard_format, IndexedFormat):
            with self.unfinished(shard.index.file).open("r+b") as stream:
                shard_format.finish_index(stream, shard.index.size, dtype)
        if shard.sidecar:
            with self.unfinished(shard.sidecar.file).open("r+b") as stream:
                stream.write(shard_header(shard.tokens))
        if shard.metadata:
            content = shard_format.metadata(shard.tokens, dtype, self.plan.tokenizer_name)
            self.unfinished(shard.metadata).write_bytes(content)

    def _holds_finished_files(self, manifest: Manifest) -> bool:
        try:
            finished = ShardFolder.open_complete(self.path)
            for split in SPLITS:
                stream = finished.stream(split)
                if stream.tokens != manifest.splits[split].tokens:
                    return False
                if stream.index and stream.count_documents() != manifest.splits[split].documents:
                    return False
            small_files = manifest.tokenizer, manifest.byte_table
            return not finished.damaged_companions() and all(
                file_sha256(self.path / entry.file) == entry.sha256 for entry in small_files
            )
        except InputError:
            return False

    def _find(self, name: str) -> Path:
        """Return a file's final or unfinished path. A kill during the renaming leaves some of each."""
        return self.path / name if (self.path / name).exists() else self.unfinished(name)

    def _holds(self, name: str, content: bytes) -> bool:
        return (self.path / name).is_file() and (self.path / name).read_bytes() == content

    def _list_names(self) -> list[str]:
        """List what lies in the folder, and in the folders that some formats have for the splits."""
        folders = [self.path, *(self.path / split for split in SPLITS if (self.path / split).is_dir())]
        return sorted(
            path.relative_to(self.path).as_posix() for folder in folders for path in folder.iterdir()
        )

    def _remove_leftovers(self, kept: set[str]) -> None:
        """Remove what a killed export wrote after its last checkpoint."""
        half_written = tuple(f".{name}." for name in self.plan.small_files)
        emptied = {name.partition("/")[0] for name in self._ours}
        for name in self._list_names():
            final = name.removesuffix(UNFINISHED_SUFFIX)
            is_unlisted = (
                final != name
                and final not in kept
                and (is_export_name(final) or is_sidecar_name(final) or final in (ORIGINS_NAME, SPILL_NAME))
            )
            is_half_written = name.startswith(half_written) or (
                f"{UNFINISHED_SUFFIX}." in name and name[0] == "."
            )
            if is_unlisted or (name.endswith(".tmp") and is_half_written):
                (self.path / name).unlink()
                emptied.add(name.partition("/")[0])
        for split in emptied.intersection(SPLITS):
            with contextlib.suppress(OSError):  # It stays if it holds anything.
                (self.path / split).rmdir()

    def _refuse_foreign_files(self) -> None:
        """Refuse another program's file that we would replace, or that a trainer would take for a shard."""
        layout, small_files = self.plan.layout, self.plan.small_files
        ours = self._ours | ({MANIFEST_NAME} if self.complete else set())
        subfolders = {layout.format.shard_name("", split, 0).rpartition("/")[0] for split in SPLITS}
        would_be_read = {shard.name for shard in layout.format.find_shards(self.path)}
        for name in self._list_names():
            is_in_the_way = (
                name in (MANIFEST_NAME, ORIGINS_NAME)
                or (name in small_files and not self._holds(name, small_files[name]))
                or (name in subfolders and not (self.path / name).is_dir())
                or name in would_be_read
                or SHARD_NAME.fullmatch(name)
                or layout.format.own_names.fullmatch(name)
                or (layout.has_sidecars and is_sidecar_name(name))
            )
            if is_in_the_way and name not in ours:
                raise InputError(
                    f"{self.path / name}: `bese export` did not write this, and will not replace it or mix "
                    "with it. Move it, or choose another folder."
                )
