"""Open a shard folder with what counts its bytes: a tokenizer, a byte table or sidecars."""

import contextlib
import functools
import io
import pickle
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from bese.errors import InputError
from bese.extras import require
from bese.formats.byte_table import CASEOPS_MARKERS, ByteTable, load_byte_table, table_from_arrays
from bese.formats.files import read_file
from bese.formats.identity import file_sha256
from bese.formats.shard import SPLITS, open_shard
from bese.legacy.tokenizer import as_recorded
from bese.shards.folder import ShardFolder
from bese.shards.layout import Layout, Marks
from bese.shards.manifest import Manifest
from bese.shards.token_stream import TokenStream
from bese.shards.tokenizer import TokenizerLike, open_copy, open_tokenizer
from bese.tokenizers import Tokenizer
from bese.verifier.report import Report

USUAL_BOS = 1
MAX_IDS = 2**32

BosChoice = int | Literal["none"] | None  # With None, the manifest or the tokenizer gives the id.
COLUMNS = ("base_bytes", "has_leading_space", "is_boundary_token")
FORMS = f"one array with each id's bytes, or the three arrays {', '.join(COLUMNS)}"


@dataclass(frozen=True)
class SplitInputs:
    """This holds all that a worker needs to count one split."""

    stream: TokenStream
    has_documents: bool  # False if nothing in the shards tells documents apart
    unmarked: bool  # The user has said so, with `--bos-id none`.
    id_limit: int  # Every id must be below this.
    tokenizer: Tokenizer | None
    table: ByteTable | None
    sidecar: TokenStream | None
    counts_by_sidecar: bool  # If False, the table gives the count, and a sidecar is only compared with it.
    may_miscount: bool  # If True, each token's count is compared with its length in the tokenizer.

    @property
    def counts_bytes(self) -> bool:
        return bool(self.table or self.sidecar)


@dataclass(frozen=True)
class Inputs:
    folder: ShardFolder
    tokenizer: Tokenizer | None
    splits: dict[str, SplitInputs]
    wrong_entries: np.ndarray  # the ids whose length in the table is not the tokenizer's

    @property
    def manifest(self) -> Manifest | None:
        return self.folder.manifest


def open_inputs(
    path: Path,
    given_tokenizer: TokenizerLike | None,
    transform: str | None,
    lut: Path | None,
    bos_id: BosChoice,
    report: Report,
) -> Inputs:
    folder = ShardFolder.open(path)
    manifest = folder.manifest
    for name in folder.missing_shards():
        report.fail("missing_shard", f"{name} is missing from {path}.")
    sidecars = {name: _open_sidecars(folder, name, report) for name in SPLITS}
    has_sidecars = any(sidecars.values())
    table = load_lut(lut) if lut else None
    if manifest:
        _check_small_files(folder, manifest, report)
        table = table or load_byte_table(path / manifest.byte_table.file)
        if transform is None and _is_manifests_tokenizer(path, manifest, given_tokenizer):
            with contextlib.suppress(InputError):  # `_load_if_possible` reports it.
                given_tokenizer = open_copy(path, manifest)
        given_tokenizer = given_tokenizer or path / manifest.tokenizer.file
    tokenizer = _load_if_possible(given_tokenizer, transform, bool(lut) or has_sidecars, report)
    if tokenizer and manifest:
        tokenizer = as_recorded(tokenizer, manifest)
    if not (tokenizer or table or has_sidecars):
        raise InputError(f"{path}: these shards have no manifest. Name their --tokenizer, or give --lut.")
    marks = _choose_marks(folder, tokenizer, table, sidecars["val"], bos_id)
    if tokenizer and not table:
        entrants_table = tokenizer.entrants_table(tokenizer.bos_id if marks.bos is None else marks.bos)
        table = marks.adapt_table(entrants_table, tokenizer.bos_id)

    limit = min((known.vocab_size for known in (table, tokenizer) if known), default=MAX_IDS)
    may_miscount = False
    if tokenizer and table:
        may_miscount = has_sidecars or not _is_trusted_table(table, tokenizer, marks)
    # Where no table can count the source and sidecars do, a split that has none is simply not counted.
    relies_on_sidecars = bool(sidecars["val"] or (manifest and Layout.of(manifest).has_sidecars)) and not lut
    needs_sidecar = relies_on_sidecars and bool(manifest or (tokenizer and not tokenizer.table_counts_source))
    splits = {}
    for split in SPLITS:
        stream = folder.stream(split, marks)
        has_documents = stream.has_documents() or bool(manifest and marks == folder.find_marks(None, None))
        is_counted = bool(sidecars[split]) or not needs_sidecar
        splits[split] = SplitInputs(
            stream=stream,
            has_documents=has_documents,
            unmarked=bos_id == "none" and not has_documents,
            id_limit=limit,
            tokenizer=tokenizer,
            table=table if is_counted else None,
            sidecar=sidecars[split],
            counts_by_sidecar=bool(sidecars[split] and not lut),
            may_miscount=may_miscount and is_counted,
        )
    wrong_entries = np.zeros(0, np.int64)
    if tokenizer and table and (lut or manifest):
        wrong_entries = _wrong_entries(table, tokenizer, limit)
    return Inputs(folder, tokenizer, splits, wrong_entries)


@functools.lru_cache(maxsize=2)
def marker_bytes(tokenizer: Tokenizer) -> np.ndarray:
    """Return how many of each id's bytes belong to CaseOps markers, which stand for no text."""
    if tokenizer.table_counts_source:
        return np.zeros(tokenizer.vocab_size, np.int64)
    return np.array(
        [
            sum(piece.count(marker) * len(marker.encode()) for marker in CASEOPS_MARKERS)
            for piece in tokenizer.vocab
        ]
    )


def _is_trusted_table(table: ByteTable, tokenizer: Tokenizer, marks: Marks) -> bool:
    """Return True if this is the tokenizer's own table, and that table is known to count the source."""
    own_table = marks.adapt_table(tokenizer.byte_table(), tokenizer.bos_id)
    is_own = all(np.array_equal(array, vars(own_table)[name]) for name, array in vars(table).items())
    return is_own and tokenizer.table_counts_source and not tokenizer.loss.defect


def _is_manifests_tokenizer(folder: Path, manifest: Manifest, given: TokenizerLike | None) -> bool:
    """Return True if `given` is None, or the file that the export's copy was made from."""
    if given is None or isinstance(given, Tokenizer) or not Path(given).is_file():
        return given is None
    with contextlib.suppress(InputError):
        return open_copy(folder, manifest).foreign_file == Path(given).read_bytes()
    return False


def _load_if_possible(
    given: TokenizerLike | None, transform: str | None, has_counts: bool, report: Report
) -> Tokenizer | None:
    """Load the tokenizer. If bese cannot read its file and other counts are at hand, go on without it."""
    if given is None:
        return None
    try:
        return open_tokenizer(given, transform)
    except InputError as error:
        if not has_counts or isinstance(given, Tokenizer) or not Path(given).is_file():
            raise
        report.notes.append(f"Only the counts are checked. {error}")
        return None


def _wrong_entries(table: ByteTable, tokenizer: Tokenizer, size: int) -> np.ndarray:
    """Return the ids that the table gets wrong. A special token or a marker may count its text or nothing."""
    claimed, true = (
        (known.base_bytes.astype(np.int64) + known.has_leading_space)[:size]
        for known in (table, tokenizer.byte_table())
    )
    is_uncounted_special = np.isin(np.arange(size), list(tokenizer.special_tokens.values())) & (claimed == 0)
    is_right = (claimed == true) | (claimed == true - marker_bytes(tokenizer)[:size])
    return np.flatnonzero(~is_right & ~is_uncounted_special)


def _choose_marks(
    folder: ShardFolder,
    tokenizer: Tokenizer | None,
    table: ByteTable | None,
    sidecar: TokenStream | None,
    bos_id: BosChoice,
) -> Marks:
    bos, eos = (tokenizer.bos_id, tokenizer.eos_id) if tokenizer else _guess_marks(folder, table, sidecar)
    marks = folder.find_marks(bos, eos)
    if bos_id is None:
        return marks
    if bos_id == "none":
        return Marks(eos=None if folder.format.opens_with_bos else marks.eos)
    if folder.manifest:
        return Marks(bos_id, marks.eos)
    # In a format that closes its documents, the id that the user names may be the closing one.
    head, _ = folder.first_and_last_tokens()
    closes = not folder.format.opens_with_bos and bos_id not in head[:1]
    return folder.find_marks(bos_id, bos_id if closes else eos)


def _guess_marks(
    folder: ShardFolder, table: ByteTable | None, sidecar: TokenStream | None
) -> tuple[int | None, int | None]:
    """With no tokenizer, take the first token for BOS and the last for EOS, if they stand for no text."""
    head, last = folder.first_and_last_tokens()

    def is_empty(token: int | None) -> bool:
        if table is None or token is None or token >= table.vocab_size:
            return False
        return not (table.base_bytes[token] or table.has_leading_space[token])

    first = int(head[0]) if len(head) else USUAL_BOS
    if is_empty(first) or first == USUAL_BOS or (not table and sidecar and 0 in sidecar.read(0, 1)):
        bos: int | None = first
    else:  # To cut at an id that stands for text would invent documents.
        bos = USUAL_BOS if is_empty(USUAL_BOS) else None
    return bos, last if is_empty(last) else None


def _open_sidecars(folder: ShardFolder, split: str, report: Report) -> TokenStream | None:
    shards = folder.token_files(split)
    sidecars = [folder.path / folder.format.sidecar_name(name) for name in folder.names(split)]
    if not any(path.exists() for path in sidecars):
        return None
    for shard, sidecar in zip(shards, sidecars, strict=True):
        if not sidecar.exists() or open_shard(sidecar).tokens != shard.tokens:
            report.fail(
                "wrong_sidecar", f"{sidecar.name} must hold one count for each token of {shard.path.name}."
            )
            return None
    return TokenStream([open_shard(path) for path in sidecars])


def _check_small_files(folder: ShardFolder, manifest: Manifest, report: Report) -> None:
    entries = manifest.tokenizer, manifest.byte_table
    altered = [entry.file for entry in entries if file_sha256(folder.path / entry.file) != entry.sha256]
    for name in altered + folder.damaged_companions():
        report.fail("wrong_checksum", f"{name} is not the file that the manifest describes.")


def load_lut(path: Path) -> ByteTable:
    content = read_file(path, "byte table")
    # torch writes a zip file whose first member is a pickle. Before version 1.6 it wrote the pickle alone.
    is_torch = content.startswith(b"\x80") or (content.startswith(b"PK") and b"/data.pkl" in content[:400])
    torch = require("torch", extra="gpt") if is_torch else None
    try:
        stored = _load_tensors(torch, content) if torch else _load_arrays(content)
        return table_from_arrays(_name_columns(stored))
    except Exception as error:  # zipfile, NumPy and torch raise a dozen unrelated types on damaged input.
        raise InputError(
            f"{path}: cannot use this byte table: {error}. Give an .npz, .npy or .pt file of {FORMS}."
        ) from None


def _load_arrays(content: bytes) -> Any:
    if not content.startswith((b"PK", b"\x93NUMPY")):
        raise ValueError("neither NumPy nor torch wrote it")
    stored = np.load(io.BytesIO(content), allow_pickle=False)
    if not isinstance(stored, np.ndarray):
        return dict(stored)
    return {name: stored[name] for name in stored.dtype.names} if stored.dtype.names else stored


def _load_tensors(torch: Any, content: bytes) -> Any:
    def as_array(value: Any) -> np.ndarray:
        if not isinstance(value, torch.Tensor):
            return np.asarray(value)
        if value.numel() > len(content):  # A view can repeat one stored number without end.
            raise ValueError("a tensor has more entries than the file has bytes")
        return value.detach().double().numpy()

    try:
        with warnings.catch_warnings(action="ignore"):
            stored = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # torch's own message advises loading the file unsafely.
        raise ValueError("it holds more than tensors, and reading that could run its code") from None
    if isinstance(stored, dict):
        return {str(name): as_array(value) for name, value in stored.items()}
    if isinstance(stored, tuple | list) and len(stored) == len(
        COLUMNS
    ):  # The challenge's script has them so.
        return np.stack([as_array(value) for value in stored])
    return as_array(stored)


def _name_columns(stored: Any) -> dict[str, np.ndarray]:
    """Return the three arrays by name. Byte counts alone mean that no token's count depends on context."""
    if isinstance(stored, dict):
        named = {name.lower().removesuffix("_lut"): array for name, array in stored.items()}
        arrays = [array for array in named.values() if array.ndim]
        if len(arrays) == 1 and named.keys().isdisjoint(COLUMNS[1:]):
            named |= _name_columns(arrays[0])
        if missing := [name for name in COLUMNS if name not in named]:
            raise ValueError(f"it has no {' or '.join(missing)}")
        return named | {name: _as_integers(named[name]) for name in COLUMNS}
    if stored.ndim == 2 and len(COLUMNS) in stored.shape:
        rows = _as_integers(stored if len(stored) == len(COLUMNS) else stored.T)
        if not np.isin(rows[1:], (0, 1)).all():
            raise ValueError("its second and third arrays must hold only 0 and 1")
        return dict(zip(COLUMNS, rows, strict=True))
    if stored.ndim != 1 or stored.dtype == bool:
        raise ValueError(f"it holds {stored.dtype} of shape {stored.shape}")
    counts = _as_integers(stored)
    return dict(zip(COLUMNS, (counts, np.zeros(len(counts), bool), counts == 0), strict=True))


def _as_integers(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "f":
        return array
    if not (np.isfinite(array) & (array == array.round())).all():
        raise ValueError("it holds numbers that are not whole")
    return array.astype(np.float64).clip(-1, 2**32).astype(np.int64)
