"""Opening a tokenizer file or a model folder, and telling the user how it was read."""

import contextlib
import logging
import os
from pathlib import Path

import numpy as np

from bese.errors import InputError, check_choice, warn
from bese.formats.byte_table import load_byte_table
from bese.formats.files import read_file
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
from bese.tokenizers.parsing import (
    unpickle_tokenizer as unpickle_tokenizer,  # pickles of bese 0.1 look for it here
)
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

logger = logging.getLogger(__name__)


def load(path: str | os.PathLike, *, split: str | None = None, transform: str | None = None) -> Tokenizer:
    """Open one of our files, or another program's tokenizer file or model folder.

    Only a rank file takes `split`. A published one is known by its content, and any other gets "gpt2". A
    .model that reserves the markers of CaseOps gets that transform, unless `transform` is "none".
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the tokenizer is {path!r:.60}. Give the path of its file.")
    path = Path(path)
    if split is not None:
        check_choice("split", split, SPLITS)
    if transform is not None:
        check_choice("transform", transform, TRANSFORMS)
    transform = transform or ("none" if path.name.endswith(NO_TRANSFORM_SUFFIX) else None)
    try:
        file = find_tokenizer_file(path)
        noted = next((name for name in SPLITS if file.name.endswith(f"{SPLIT_NOTE}{name}.tiktoken")), None)
        content = _read(file, with_settings=path.is_dir() and file.name == "tokenizer.json")
        tokenizer = _as_its_table_shows(content, file) or parse_tokenizer(
            content, split or noted, transform, first_ids=noted is not None
        )
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"{path}: cannot use this tokenizer: {error}. Give another file, or make one with `bese train`."
        ) from None
    if split not in (None, tokenizer.split):
        raise InputError(
            f"{path}: its split is {tokenizer.split}. Leave out --split, which is for rank files."
        )
    if transform not in (None, tokenizer.transform):
        raise InputError(
            f"{path}: its transform is {tokenizer.transform}. Leave out --transform, which is for a .model."
        )
    if tokenizer.file_suffix.startswith(SPLIT_NOTE) and not noted:
        _warn_of_split(path, content, split)
    if transform is None and tokenizer.foreign_file and tokenizer.transform != "none":
        logger.info(
            f"{path} reserves the markers of CaseOps, so it is applied; --transform none exports without it"
        )
    if isinstance(tokenizer.model, LibraryModel):
        logger.info(
            f"{path}: our kernels do not cover {tokenizer.model.feature}, so the tokenizers library encodes, "
            "which is slower"
        )
    return tokenizer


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


def _as_its_table_shows(content: bytes, file: Path) -> Tokenizer | None:
    """Exports and runs keep a byte table beside a tokenizer.json, which shows whether it has first ids."""
    table_file = file.with_name("byte_table.npz")
    if file.name != "tokenizer.json" or not table_file.is_file():
        return None
    for first_ids in False, True:
        with contextlib.suppress(ValueError):
            tokenizer = parse_tokenizer(content, first_ids=first_ids)
            if tokenizer.model.added is None or isinstance(tokenizer.model, LibraryModel):
                return tokenizer
            if np.array_equal(tokenizer.byte_table().base_bytes, load_byte_table(table_file).base_bytes):
                return tokenizer
    return None


def _warn_of_split(path: Path, content: bytes, split: str | None) -> None:
    if split is None:
        warn(
            f"{path}: a rank file does not name its split, and this is no published one, so "
            f"{DEFAULT_SPLIT} is assumed. If that is wrong, so are the ids. Give --split, one of "
            f"{', '.join(SPLITS)}."
        )
    elif known := recognise(as_utf_8(content)):
        warn(
            f"{path} is {known.name}'s rank file, whose split is {known.split}, so --split {split} gives "
            "other ids than its models know. Leave out --split."
        )
