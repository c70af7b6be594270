"""Open a folder of shards in any format, whether `bese export` or another program wrote it."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from zlib_ng import zlib_ng

from bese.errors import InputError
from bese.formats.files import parse_json_object
from bese.formats.shard import SHARD_NAME, SPLITS, UNFINISHED_SUFFIX, TokenFile, damaged_shard
from bese.formats.shard_formats import SHARD_FORMATS, ShardFormat, is_export_name
from bese.formats.shard_formats.base import FoundShard, IndexedFormat
from bese.shards.layout import ChecksummedRange, Layout, Marks, loose_parts
from bese.shards.manifest import MANIFEST_FORMAT, MANIFEST_NAME, Manifest, find_manifest
from bese.shards.token_stream import MARK_SEARCH, NO_MARKS, TokenStream

LARGEST_MANIFEST = 1 << 26
BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class ShardFolder:
    path: Path
    manifest: Manifest | None
    format: ShardFormat
    shards: list[FoundShard]  # as they lie on disk, in order

    @classmethod
    def open(cls, path: Path) -> "ShardFolder":
        if not path.is_dir():
            raise InputError(f"{path}: no such folder. Give a folder of shards.")
        if manifest := find_manifest(path):
            shard_format = Layout.of(manifest).format
            shards = [
                shard for shard in shard_format.find_shards(path) if shard.prefix in ("", manifest.prefix)
            ]
        else:
            shard_format, shards = _recognize(path)
        return cls(path, manifest, shard_format, sorted(shards, key=_in_order))

    @classmethod
    def open_complete(cls, path: Path) -> "ShardFolder":
        """Open the folder, and refuse it if it lacks a shard."""
        folder = cls.open(path)
        if missing := folder.missing_shards():
            raise InputError(f"{path}: {missing[0]} is missing. Copy or export it again.")
        return folder

    def names(self, split: str) -> list[str]:
        return [shard.name for shard in self.shards if shard.split == split]

    def missing_shards(self) -> list[str]:
        """Name the absent shards that the manifest lists, or that a gap in the numbers implies."""
        if self.manifest:
            present = {shard.name for shard in self.shards}
            return [shard.file for shard in self.manifest.all_shards() if shard.file not in present]
        return [
            f"{shard.split} shard {shard.number + 1}"
            for shard, following in itertools.pairwise(self.shards)
            if shard.number is not None
            and following.split == shard.split
            and following.number != shard.number + 1
        ]

    def token_files(self, split: str) -> list[TokenFile]:
        files = [self.format.open(self.path / name) for name in self.names(split)]
        filled = [file for file in files if file.tokens]
        for file in filled:
            expected = Layout.of(self.manifest).dtype if self.manifest else filled[0].dtype
            if file.dtype != expected:
                raise damaged_shard(
                    file.path, f"it holds {file.dtype.name} ids in a dataset of {expected.name}"
                )
        return files

    def stream(self, split: str, marks: Marks = NO_MARKS) -> TokenStream:
        index = self.format if isinstance(self.format, IndexedFormat) else None
        return TokenStream(self.token_files(split), marks, index)

    def first_and_last_tokens(self) -> tuple[np.ndarray, int | None]:
        """Return the first tokens of the first split that has any, and that split's last token."""
        for split in SPLITS:
            if (stream := self.stream(split)).tokens:
                return stream.read(0, MARK_SEARCH), int(stream.read(stream.tokens - 1, stream.tokens)[0])
        return np.zeros(0, np.int64), None

    def find_marks(self, bos: int | None, eos: int | None) -> Marks:
        """Return which of a tokenizer's BOS and EOS mark the documents here. A manifest states that."""
        if self.manifest:
            return Layout.of(self.manifest).marks
        head, last = self.first_and_last_tokens()
        if self.format.opens_with_bos:
            before_bos = head[:-1][head[1:] == bos]
            closes = eos != bos and len(before_bos) > 0 and bool((before_bos == eos).all())
            return Marks(bos, eos if closes else None)
        closing = bos if eos is None else eos  # These formats close documents, and some writers add BOS too.
        if len(head) == 0 or head[0] != bos or last == closing == bos:
            return Marks(None, closing)
        return Marks(bos, None if closing == bos else closing)

    def damaged_shards(self) -> list[str]:
        """Name the token files whose content is not what the manifest says."""
        assert self.manifest
        parts = [Layout.of(self.manifest).parts(shard)[0] for shard in self.manifest.all_shards()]
        return [part.file for part in parts if not matches_checksum(self.path / part.file, part)]

    def damaged_companions(self) -> list[str]:
        """Name the indexes, sidecars and other files that are not what the manifest says."""
        assert self.manifest
        layout = Layout.of(self.manifest)
        damaged = [p.file for p in loose_parts(self.manifest) if not matches_checksum(self.path / p.file, p)]
        for shard in self.manifest.all_shards():
            damaged += [
                part.file
                for part in layout.parts(shard)[1:]
                if not matches_checksum(self.path / part.file, part)
            ]
            if shard.metadata:
                expected = layout.format.metadata(shard.tokens, layout.dtype, self.manifest.tokenizer.file)
                path = self.path / shard.metadata
                if not path.is_file() or path.read_bytes() != expected:
                    damaged.append(shard.metadata)
        return damaged


def matches_checksum(path: Path, part: ChecksummedRange) -> bool:
    """Return True if the file has the bytes that the part describes. More bytes may follow them."""
    checksum, left = 0, part.size
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        stream.seek(part.offset)
        while left and (block := stream.read(min(left, BLOCK_BYTES))):
            checksum, left = zlib_ng.crc32(block, checksum), left - len(block)
    return not left and checksum == part.crc32


def holds_shards(path: Path, has_tokenizer: bool = False) -> bool:
    """Return True if a corpus in this folder is the text that its shards decode to.

    Names such as `train.bin` often stand beside their source text. Without a manifest, they count only if the
    user has named their tokenizer.
    """
    if not path.is_dir():
        return False
    if any(SHARD_NAME.fullmatch(file.name.removesuffix(UNFINISHED_SUFFIX)) for file in path.iterdir()):
        return True
    if any(_is_our_manifest(path / name) for name in (MANIFEST_NAME, MANIFEST_NAME + UNFINISHED_SUFFIX)):
        return True
    return has_tokenizer and any(known.find_shards(path) for known in SHARD_FORMATS.values())


def export_folder_of(address: str) -> str | None:
    """If an export could have written a file at this path or URL, return the export's folder."""
    steps = address.removesuffix(UNFINISHED_SUFFIX).split("/")
    for depth in 1, 2:
        if is_export_name("/".join(steps[-depth:])):
            return "/".join(steps[:-depth])
    return None


def _is_our_manifest(path: Path) -> bool:
    """Return whether an export wrote this file. A corpus may have an unrelated manifest.json."""
    if not path.is_file() or path.stat().st_size > LARGEST_MANIFEST:
        return False
    try:
        return parse_json_object(path.read_bytes()).get("format") == MANIFEST_FORMAT
    except ValueError:
        return False


def _recognize(path: Path) -> tuple[ShardFormat, list[FoundShard]]:
    if any(file.suffix == UNFINISHED_SUFFIX for file in path.iterdir()):
        raise InputError(f"{path}: this export is unfinished. Run the same `bese export` again to finish it.")
    for shard_format in SHARD_FORMATS.values():
        shards = shard_format.find_shards(path)
        if len(prefixes := sorted({shard.prefix for shard in shards})) > 1:
            raise InputError(
                f"{path}: it holds shards of several datasets ({', '.join(prefixes)}). "
                "Give the folder of one."
            )
        if shards and shard_format.recognizes(path / shards[0].name):
            return shard_format, shards
    raise InputError(
        f"{path}: it holds no shards. Give a folder of *_val_*.bin, val.bin, *.bin with *.idx, or *.ds files."
    )


def _in_order(shard: FoundShard) -> tuple[str, list[str | int]]:
    """Sort by name, with numbers by their value."""
    pieces = re.split(r"(\d+)", shard.name)  # Text and numbers alternate.
    return shard.split, [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)]
