"""`load` opens a tokenizer file or a model folder, and tells the user how it was read."""

import contextlib
import logging
import os
from pathlib import Path

import numpy as np

from bese.arguments import as_path
from bese.errors import InputError, check_choice, warn
from bese.formats.byte_table import load_byte_table
from bese.formats.files import check_replaceable, check_writable, read_file
from bese.tokenizers.base import Tokenizer
from bese.tokenizers.parsing import (
    DEFAULT_SPLIT,
    NO_TRANSFORM_SUFFIX,
    SPLIT_NOTE,
    as_utf_8,
    is_tokenizer_json,
    parse_json,
    parse_tokenizer,
)
from bese.tokenizers.parsing import unpickle_tokenizer as unpickle_tokenizer  # Pickles of 0.1 look here.
from bese.tokenizers.published.known_ranks import recognise
from bese.tokenizers.published.library import LibraryModel
from bese.tokenizers.published.model_folder import (
    apply_settings,
    find_tokenizer_file,
    join_vocab_and_merges,
    merges_beside,
)
from bese.tokenizers.transforms import TRANSFORMS
from bpe_fast.split import SPLITS

MAX_FILE_BYTES = 2**28
# A tokenizer that is named `tokenizer.*` belongs to whatever keeps one of these files beside it.
OWNERS = {
    "run.json": "a run",
    "metrics.jsonl": "a run",
    "manifest.json": "an export",
    "manifest.json.partial": "an export",
    "submission.json": "a record",
    "tokenizer_config.json": "a model",
}

logger = logging.getLogger(__name__)


def load(path: str | os.PathLike, *, split: str | None = None, transform: str | None = None) -> Tokenizer:
    """Open one of our files, or another program's tokenizer file or model folder.

    Only a rank file takes `split`. A published one is known by its content, and any other gets "gpt2". A
    .model that reserves the markers of CaseOps gets that transform, unless `transform` is "none".
    """
    path = as_path("the tokenizer", path)
    tokenizer = load_with_options_that_apply(path, split, transform)
    if split not in (None, tokenizer.split):
        raise InputError(
            f"{path}: its split is {tokenizer.split}. Leave out --split, which is for rank files."
        )
    if transform not in (None, tokenizer.transform):
        raise InputError(
            f"{path}: its transform is {tokenizer.transform}. Leave out --transform, which is for a .model."
        )
    return tokenizer


def load_with_options_that_apply(path: Path, split: str | None, transform: str | None) -> Tokenizer:
    """Do as `load` does, but ignore an option that this kind of file does not take."""
    if split is not None:
        check_choice("split", split, SPLITS)
    if transform is not None:
        check_choice("transform", transform, TRANSFORMS)
    if transform is None and path.name.endswith(NO_TRANSFORM_SUFFIX):
        transform = "none"
    try:
        file = find_tokenizer_file(path)
        named_split = _split_in_name(file)
        content = _read(file, with_settings=path.is_dir() and file.name == "tokenizer.json")
        tokenizer = _parse_to_match_byte_table(content, file) or parse_tokenizer(
            content, split or named_split, transform, legacy_ids=named_split is not None
        )
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"{path}: cannot use this tokenizer: {error}. Give another file, or make one with `bese train`."
        ) from None
    if tokenizer.file_suffix.startswith(SPLIT_NOTE) and not named_split:
        _warn_of_split(path, content, split)
    if merges_beside(file):
        _warn_if_tokenizer_json_differs(file, tokenizer)
    if transform is None and tokenizer.foreign_file and tokenizer.transform != "none":
        logger.info(
            f"{path} reserves the markers of CaseOps, so CaseOps is applied; --transform none turns it off"
        )
    if isinstance(tokenizer.model, LibraryModel):
        logger.info(
            f"{path}: our kernels do not cover {tokenizer.model.feature}, so the tokenizers library encodes, "
            "which is slower"
        )
    return tokenizer


def check_tokenizer_output(path: Path, content: bytes | None, overwrite: bool) -> None:
    """Refuse to write a tokenizer over anything but a loose tokenizer, which nothing beside it needs.

    Before training, `content` is None. Any tokenizer passes then, since training may give the same one.
    """
    check_writable(path)
    if overwrite or not path.is_file():
        return
    if not _is_tokenizer(path):
        check_replaceable(path, content, "it is not a tokenizer")
    for file in path.absolute(), path.resolve():
        for name, owner in OWNERS.items():
            if content and file.name.startswith("tokenizer.") and file.with_name(name).exists():
                check_replaceable(path, content, f"it is the tokenizer of {owner}")


def _is_tokenizer(file: Path) -> bool:
    with contextlib.suppress(ValueError):
        return file.stat().st_size <= MAX_FILE_BYTES and bool(
            parse_tokenizer(read_file(file, "tokenizer"), DEFAULT_SPLIT)
        )
    return False


def _split_in_name(file: Path) -> str | None:
    """Return the split that an export wrote into the name of its copy of a rank file."""
    return next((split for split in SPLITS if file.name.endswith(f"{SPLIT_NOTE}{split}.tiktoken")), None)


def _read(file: Path, with_settings: bool) -> bytes:
    """Return the tokenizer as one file, even where it was spread over several."""
    if file.is_file() and file.stat().st_size > MAX_FILE_BYTES:
        raise InputError(
            f"{file}: a tokenizer file has at most {MAX_FILE_BYTES:,} bytes. Is this the corpus?"
        )
    content = read_file(file, "tokenizer")
    merges = merges_beside(file)
    if (merges or with_settings) and as_utf_8(content).lstrip().startswith(b"{"):
        record = parse_json(as_utf_8(content))
        if merges and set(map(type, record.values())) == {int}:
            return join_vocab_and_merges(record, merges)
        if with_settings and is_tokenizer_json(record):
            return apply_settings(record, file.parent) or content
    return content


def _parse_to_match_byte_table(content: bytes, file: Path) -> Tokenizer | None:
    """Return the tokenizer whose ids match the byte table beside it, or None if there is no such table.

    Exports and runs keep a table beside their tokenizer.json. It shows whether they used legacy ids.
    """
    table_file = file.with_name("byte_table.npz")
    if file.name != "tokenizer.json" or not table_file.is_file():
        return None
    for legacy_ids in False, True:
        with contextlib.suppress(ValueError):
            tokenizer = parse_tokenizer(content, legacy_ids=legacy_ids)
            if tokenizer.model.added is None or isinstance(tokenizer.model, LibraryModel):
                return tokenizer
            if np.array_equal(tokenizer.byte_table().base_bytes, load_byte_table(table_file).base_bytes):
                return tokenizer
    return None


def _warn_if_tokenizer_json_differs(vocab_file: Path, tokenizer: Tokenizer) -> None:
    """A vocab.json holds no split or normalizer, so a tokenizer.json beside it may describe other ones."""
    full_file = vocab_file.with_name("tokenizer.json")
    if vocab_file.name != "vocab.json" or not full_file.is_file():
        return
    with contextlib.suppress(ValueError):  # The user did not ask for that file, so it may be damaged.
        full = parse_tokenizer(_read(full_file, with_settings=True))
        if (full.split, full.loss) != (tokenizer.split, tokenizer.loss):
            warn(
                f"{vocab_file}: the tokenizer.json beside it splits or normalizes text in another way, so "
                "these ids may not be those that the model knows. Give the folder instead."
            )


def _warn_of_split(path: Path, content: bytes, split: str | None) -> None:
    if split is None:
        warn(
            f"{path}: a rank file does not name its split, and this is not a published one, so "
            f"{DEFAULT_SPLIT} is assumed. If that is wrong, so are the ids. Give --split, one of "
            f"{', '.join(SPLITS)}."
        )
    elif known := recognise(as_utf_8(content)):
        warn(
            f"{path} is {known.name}'s rank file, whose split is {known.split}, so --split {split} gives "
            "other ids than its models know. Leave out --split."
        )
