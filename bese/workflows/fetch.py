"""Download the challenge's FineWeb data from the Hugging Face Hub, into the layout that its scripts expect.

A download goes on where an earlier one stopped. A file takes its final name only after it has been checked.
"""

import contextlib
import hashlib
import http.client
import io
import os
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers

from bese import progress
from bese.corpus.listing import CHALLENGE_DOCUMENTS
from bese.display import count_of
from bese.errors import InputError, visible
from bese.formats.files import lock_folder, parse_json_object, typed_field
from bese.formats.shard import DEFAULT_PREFIX, SHARD_NAME, count_shard_tokens, shard_name
from bese.storage.download import TEMPORARY_STATUSES, Download

REPOSITORY = "willdepueoai/parameter-golf"
ROOT = "datasets"
DOCUMENTS_MANIFEST = "docs_selected.source_manifest.json"
STAGING = ".download"


@dataclass(frozen=True)
class RemoteFile:
    name: str  # below ROOT
    size: int
    sha256s: frozenset[str]  # The Hub and the challenge's manifest may each publish one.

    @property
    def base_name(self) -> str:
        return PurePosixPath(self.name).name


class Fetcher:
    def __init__(self, folder: Path, repository: str = REPOSITORY, revision: str | None = None) -> None:
        self._folder, self._repository, self._revision = folder, repository, revision

    def list_documents(self) -> list[RemoteFile]:
        with self._reading_manifest(DOCUMENTS_MANIFEST) as manifest:
            sha256 = typed_field(manifest, "docs_sha256", str)
        return [self._describe(CHALLENGE_DOCUMENTS, sha256)]

    def list_shards(self, variant: str, train_shards: int) -> list[RemoteFile]:
        """List the tokenizer, every validation shard, and the first training shards."""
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
        for split, count in ("val", counts["val"]), ("train", train_shards):
            names += [
                f"datasets/{name}/{shard_name(DEFAULT_PREFIX, split, number)}" for number in range(count)
            ]
        return [self._describe(name) for name in dict.fromkeys(names)]

    def fetch(self, files: list[RemoteFile], echo: Callable[[str], object]) -> None:
        with lock_folder(self._folder):
            wanted = [file for file in files if not self._is_complete(file)]
            self._make_room(wanted)
            for file in files:
                if file in wanted:
                    self._fetch_file(file)
                echo(f"{visible(self._folder / file.name)}: {'checked' if file.sha256s else 'size checked'}")
            shutil.rmtree(self._folder / STAGING, ignore_errors=True)

    def _is_complete(self, file: RemoteFile) -> bool:
        path = self._folder / file.name
        if path.exists() and (fault := _find_fault(path, file)):
            raise InputError(f"{path}: it is already there, but {fault}. Remove it to download it again.")
        return path.exists()

    def _partial_path(self, file: RemoteFile) -> Path:
        """Return a path that names the file's version, so that no download resumes another version."""
        version = hashlib.sha256(repr((file.name, file.size, sorted(file.sha256s))).encode()).hexdigest()
        return self._folder / STAGING / f"{file.base_name}.{version[:16]}.partial"

    def _make_room(self, wanted: list[RemoteFile]) -> None:
        """Remove what an earlier download left and this one cannot use. Refuse if the rest does not fit."""
        usable = {}
        for file in wanted:
            partial = self._partial_path(file)
            # Without a checksum, nothing could show that the two parts belong together.
            if file.sha256s and partial.is_file() and partial.stat().st_size <= file.size:
                usable[partial] = partial.stat().st_size
        for path in list((self._folder / STAGING).rglob("*")):
            if path not in usable and not path.is_dir():
                path.unlink()
        needed = sum(file.size for file in wanted) - sum(usable.values())
        if needed > (free := shutil.disk_usage(self._folder).free):
            raise InputError(
                f"{self._folder}: {needed:,} bytes are needed and {free:,} are free. Choose another disk."
            )

    def _fetch_file(self, file: RemoteFile) -> None:
        partial, path = self._partial_path(file), self._folder / file.name
        partial.parent.mkdir(exist_ok=True)
        is_continued = partial.exists()
        self._download_rest(file, partial)
        if fault := _find_fault(partial, file):
            partial.unlink()
            if is_continued:  # The damage may be in the part that was kept.
                return self._fetch_file(file)
            raise InputError(f"{file.name}: it arrived damaged: {fault}. Run the command again.")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.replace(path)

    def _download_rest(self, file: RemoteFile, partial: Path) -> None:
        try:
            with partial.open("ab") as stream:
                if stream.tell() < file.size:
                    self._download(file, stream)
                os.fsync(stream.fileno())
        except OSError as error:
            raise InputError(
                f"{partial}: cannot write it: {error.strerror}. Mend that, and run the command again."
            ) from None

    def _download(self, file: RemoteFile, stream: BinaryIO) -> None:
        """Append the rest of the file. We avoid the Hub's downloader, which starts over after a kill."""
        download = Download(self._url(file.name), file.name, build_hf_headers())
        with (
            progress.task(f"fetching {file.base_name}", file.size) as advance,
            contextlib.closing(download.pieces(stream.tell(), file.size)) as pieces,
        ):
            for piece in pieces:
                if piece.offset != stream.tell():  # The server cannot send a range, and starts again.
                    stream.truncate(stream.seek(piece.offset))
                stream.write(piece.content)
                stream.flush()
                advance(stream.tell())
                if stream.tell() > file.size:
                    return

    @contextlib.contextmanager
    def _reading_manifest(self, name: str) -> Iterator[dict[str, Any]]:
        content = io.BytesIO()
        self._download(self._describe(name), content)
        try:
            yield parse_json_object(content.getvalue())
        except InputError:
            raise
        except ValueError as error:
            raise InputError(
                f"{self._repository}: cannot use its {name}: {error}. Try another --revision."
            ) from None

    def _describe(self, name: str, sha256: str = "") -> RemoteFile:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise InputError(
                f"{self._repository}: its manifest names {name!r}, outside the folder. "
                "Try another --revision."
            )
        try:
            metadata = hub.get_hf_file_metadata(self._url(name), retry_on_errors=True)
        except Exception as error:  # The client passes on the errors of its HTTP library.
            raise InputError(f"{self._repository}: cannot fetch {name}: {_explain(error)}") from None
        if metadata.size is None:
            raise InputError(f"{self._repository}: the server gives no size for {name}. Check HF_ENDPOINT.")
        # The Hub tags a large file with its SHA-256.
        digests = (digest for digest in (sha256, metadata.etag or "") if re.fullmatch("[0-9a-f]{64}", digest))
        return RemoteFile(name, metadata.size, frozenset(digests))

    def _url(self, name: str) -> str:
        return hub.hf_hub_url(
            self._repository, f"{ROOT}/{name}", repo_type="dataset", revision=self._revision
        )


def _explain(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status is None:
        cause = str(error).strip().split("\n")[0] or type(error).__name__
        return f"{cause.rstrip('.')}. Check --repo and the network, and run the command again."
    if status in TEMPORARY_STATUSES:
        remedy = "Run the command again later."
    elif status in (401, 403):
        remedy = "Check --repo, and for a private dataset HF_TOKEN."
    else:
        remedy = "Check --repo and --revision."
    answer = f"HTTP {status} {http.client.responses.get(status, '')}".rstrip()
    return f"the server answers {answer}. {remedy}"


def _find_fault(path: Path, file: RemoteFile) -> str:
    """Return how the file differs from the published one, or an empty string."""
    if (size := path.stat().st_size) != file.size:
        return f"it has {size:,} bytes instead of {file.size:,}"
    digest = hashlib.sha256()
    with path.open("rb") as stream, progress.task(f"checking {file.base_name}", size) as advance:
        while block := stream.read(1 << 22):
            digest.update(block)
            advance(stream.tell())
    if file.sha256s - {digest.hexdigest()}:
        return "its SHA-256 is not the published one"
    try:
        if SHARD_NAME.fullmatch(file.base_name):
            count_shard_tokens(path)
    except InputError:
        return "its header is not a shard's of this size"
    return ""
