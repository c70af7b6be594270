"""The challenge's FineWeb data, from the Hugging Face Hub into the layout that its scripts expect.

A file takes its final name only after it has been checked.
"""

import contextlib
import hashlib
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub

from bese import progress
from bese.corpus.listing import CHALLENGE_DOCUMENTS
from bese.display import count_of
from bese.errors import InputError
from bese.formats.files import parse_json_object, typed_field
from bese.formats.shard import DEFAULT_PREFIX, SHARD_NAME, count_shard_tokens, shard_name

REPOSITORY = "willdepueoai/parameter-golf"
ROOT = "datasets"
DOCUMENTS_MANIFEST = "docs_selected.source_manifest.json"
STAGING = ".download"


@dataclass(frozen=True)
class RemoteFile:
    name: str  # below ROOT
    size: int
    sha256s: frozenset[str]  # each that someone has published for it


class Fetcher:
    def __init__(self, folder: Path, repository: str = REPOSITORY, revision: str | None = None) -> None:
        self._folder, self._repository, self._revision = folder, repository, revision

    def list_documents(self) -> list[RemoteFile]:
        with self._reading_manifest(DOCUMENTS_MANIFEST) as manifest:
            sha256 = typed_field(manifest, "docs_sha256", str)
        return [self._describe(CHALLENGE_DOCUMENTS, sha256)]

    def list_shards(self, variant: str, train_shards: int) -> list[RemoteFile]:
        """The tokenizer, every validation shard, and the first training shards."""
        with self._reading_manifest("manifest.json") as manifest:
            datasets = {
                typed_field(entry, "name", str): entry for entry in typed_field(manifest, "datasets", list)
            }
            name = variant if variant in datasets else f"fineweb10B_{variant}"
            if name not in datasets:
                raise InputError(f"there is no variant {variant!r}. Choose from {', '.join(datasets)}.")
            stats = typed_field(datasets[name], "stats", dict)
            counts = {split: typed_field(stats, f"files_{split}", int) for split in ("val", "train")}
            tokenizers = {
                typed_field(entry, "name", str): entry for entry in typed_field(manifest, "tokenizers", list)
            }
            tokenizer = typed_field(tokenizers, typed_field(datasets[name], "tokenizer_name", str), dict)
            names = [
                typed_field(tokenizer, key, str)
                for key in ("model_path", "vocab_path", "path")
                if tokenizer.get(key)
            ]
        if train_shards > counts["train"]:
            raise InputError(f"{name} has {count_of(counts['train'], 'training shard')}. Lower --shards.")
        for split, count in (counts | {"train": train_shards}).items():
            names += [
                f"datasets/{name}/{shard_name(DEFAULT_PREFIX, split, number)}" for number in range(count)
            ]
        return [self._describe(name) for name in dict.fromkeys(names)]

    def fetch(self, files: list[RemoteFile], echo: Callable[[str], object]) -> None:
        wanted = []
        for file in files:
            if not (path := self._folder / file.name).exists():
                wanted.append(file)
            elif fault := _find_fault(path, file):
                raise InputError(f"{path}: it is already there, but {fault}. Remove it to download it again.")
        started = sum(path.stat().st_size for path in (self._folder / STAGING).rglob("*") if path.is_file())
        needed, free = sum(file.size for file in wanted) - started, shutil.disk_usage(self._folder).free
        if needed > free:
            raise InputError(
                f"{self._folder}: {needed:,} bytes are needed and {free:,} are free. Choose another disk."
            )
        for file in files:
            path = self._folder / file.name
            if file in wanted:
                staged = self._download(file.name)
                if fault := _find_fault(staged, file):
                    staged.unlink()
                    raise InputError(f"{file.name}: it arrived damaged: {fault}. Run the command again.")
                path.parent.mkdir(parents=True, exist_ok=True)
                staged.replace(path)
            echo(f"{path}: {'checked' if file.sha256s else 'size checked'}")
        shutil.rmtree(self._folder / STAGING, ignore_errors=True)

    @contextlib.contextmanager
    def _reading_manifest(self, name: str) -> Iterator[dict[str, Any]]:
        content = self._download(name).read_bytes()
        try:
            yield parse_json_object(content)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(
                f"{self._repository}: cannot use its {name}: {error}. Try another --revision."
            ) from None

    def _describe(self, name: str, sha256: str = "") -> RemoteFile:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise InputError(
                f"{self._repository}: its manifest names {name!r}, outside the folder. Try another "
                "--revision."
            )
        with self._explaining_failure(name):
            url = hub.hf_hub_url(
                self._repository, f"{ROOT}/{name}", repo_type="dataset", revision=self._revision
            )
            metadata = hub.get_hf_file_metadata(url)
        # The Hub tags a large file with its SHA-256.
        digests = (digest for digest in (sha256, metadata.etag or "") if re.fullmatch("[0-9a-f]{64}", digest))
        return RemoteFile(name, metadata.size or 0, frozenset(digests))

    def _download(self, name: str) -> Path:
        staging = self._folder / STAGING
        staging.mkdir(parents=True, exist_ok=True)
        with self._explaining_failure(name):
            place = {"repo_type": "dataset", "revision": self._revision, "local_dir": staging}
            return Path(hub.hf_hub_download(self._repository, f"{ROOT}/{name}", **place))  # type: ignore[call-overload]

    @contextlib.contextmanager
    def _explaining_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client passes on those of its HTTP and storage libraries
            cause = (str(error).strip().split("\n")[0] or type(error).__name__).rstrip(".")
            raise InputError(
                f"{self._repository}: cannot fetch {name}: {cause}. Check the network, and run the command "
                "again."
            ) from None


def _find_fault(path: Path, file: RemoteFile) -> str:
    if (size := path.stat().st_size) != file.size:
        return f"it has {size:,} bytes instead of {file.size:,}"
    digest = hashlib.sha256()
    with path.open("rb") as stream, progress.task(f"checking {path.name}", size) as advance:
        while block := stream.read(1 << 22):
            digest.update(block)
            advance(stream.tell())
    if file.sha256s - {digest.hexdigest()}:
        return "its SHA-256 is not the published one"
    try:
        if SHARD_NAME.fullmatch(path.name):
            count_shard_tokens(path)
    except InputError:
        return "its header is not a shard's of this size"
    return ""
