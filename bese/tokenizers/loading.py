"""`load` opens a tokenizer file or a model folder, and tells the user how it was read."""

import contextlib
import logging
import os
from pathlib import Path
from typing import Any

from bese.arguments import as_path
from bese.errors import InputError, check_choice, warn
from bese.formats.files import check_replaceable, check_writable, read_file
from bese.tokenizers.base import Tokenizer
from bese.tokenizers.hub import download, hub_name
from bese.tokenizers.parsing import UnknownSplit, as_utf_8, is_tokenizer_json, parse_json, parse_tokenizer
from bese.tokenizers.parsing import unpickle_tokenizer as unpickle_tokenizer  # Pickles of 0.1 look here.
from bese.tokenizers.pipeline import check_split_argument
from bese.tokenizers.published.library import LibraryModel
from bese.tokenizers.published.model_folder import (
    FOLDER_FILES,
    TOKENIZER_FILES,
    apply_settings,
    find_tokenizer_file,
    join_vocab_and_merges,
    merges_beside,
    read_settings,
)
from bese.tokenizers.published.rank_file import recognise
from bese.tokenizers.transforms import TRANSFORMS
from bpe_fast.split import SPLITS

MAX_FILE_BYTES = 2**28
# A tokenizer under one of the usual names belongs to whatever keeps one of these files beside it.
OWNERS = {
    "run.json": "a run",
    "metrics.jsonl": "a run",
    "manifest.json": "an export",
    "manifest.json.partial": "an export",
    "submission.json": "a record",
    "tokenizer_config.json": "a model",
    "config.json": "a model",
}

logger = logging.getLogger(__name__)


def load(path: str | os.PathLike, *, split: str | None = None, transform: str | None = None) -> Tokenizer:
    """Open one of our files, another program's tokenizer file or model folder, or `hf://ORG/NAME`.

    Only a rank file takes `split`, and it needs one unless it is a published one. A .model that reserves the
    markers of CaseOps gets that transform, unless `transform` is "none".
    """
    path = as_path("the tokenizer", path)
    tokenizer = load_with_options_that_apply(path, split, transform, forces_split=True)
    if split not in (None, tokenizer.split):
        raise InputError(
            f"{path}: its split is {tokenizer.split}. Leave out --split, which is for rank files."
        )
    if transform not in (None, tokenizer.transform):
        raise InputError(
            f"{path}: its transform is {tokenizer.transform}. Leave out --transform, which is for a .model."
        )
    return tokenizer


def load_with_options_that_apply(
    path: Path, split: str | None, transform: str | None, forces_split: bool = False
) -> Tokenizer:
    """Do as `load` does, but ignore an option that this file does not need."""
    from bese.legacy import tokenizer as legacy  # That module imports this package.

    check_split_argument(split)
    if transform is not None:
        check_choice("transform", transform, TRANSFORMS)
    name = hub_name(path)
    local, shown = (path, str(path)) if name is None else (download(name, FOLDER_FILES), f"hf://{name}")
    try:
        file = find_tokenizer_file(local)
        content = _read(file, with_settings=local.is_dir() and file.name == "tokenizer.json")
        options: dict[str, Any] = legacy.options_in_name(file.name)
        options |= {key: value for key, value in (("split", split), ("transform", transform)) if value}
        if local.is_dir() and file.name != "tokenizer.json" and not merges_beside(file):
            options["settings"] = read_settings(local)
        tokenizer = legacy.parse_to_match_byte_table(content, file) or parse_tokenizer(content, **options)
    except UnknownSplit as error:
        raise InputError(
            f"{shown}: {error}. Give --split, one of {', '.join(SPLITS)} or regex:PATTERN."
        ) from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"{shown}: cannot use this tokenizer: {error}. Give another file, or make one with `bese train`."
        ) from None
    if split and "split" in tokenizer.foreign_options and (known := recognise(as_utf_8(content))):
        if not forces_split:
            return load_with_options_that_apply(path, None, transform)
        warn(
            f"{path} is {known.name}'s rank file, whose split is {known.split}, so --split {split} gives "
            "other ids than its models know. Leave out --split."
        )
    _refuse_contradicted_vocabulary(file, tokenizer)
    if transform is None and tokenizer.foreign_file and tokenizer.transform != "none":
        logger.info(
            f"{path} reserves the markers of CaseOps, so CaseOps is applied; --transform none turns it off"
        )
    if isinstance(tokenizer.model, LibraryModel):
        logger.info(
            f"{shown}: our kernels do not cover {tokenizer.model.feature}, so the tokenizers library "
            "encodes, which is slower"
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
        has_usual_name = any(map(file.match, ("tokenizer.*", *TOKENIZER_FILES)))
        for name, owner in OWNERS.items():
            if content and has_usual_name and file.with_name(name).exists():
                check_replaceable(path, content, f"it is the tokenizer of {owner}")


def _is_tokenizer(file: Path) -> bool:
    with contextlib.suppress(ValueError):
        return file.stat().st_size <= MAX_FILE_BYTES and bool(
            parse_tokenizer(read_file(file, "tokenizer"), "none")
        )
    return False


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


def _refuse_contradicted_vocabulary(vocab_file: Path, tokenizer: Tokenizer) -> None:
    """A vocab.json holds no split or normalizer, so a tokenizer.json beside it may describe other ones."""
    full_file = vocab_file.with_name("tokenizer.json")
    if vocab_file.name != "vocab.json" or not full_file.is_file():
        return
    try:
        full = parse_tokenizer(_read(full_file, with_settings=True))
    except ValueError:  # The user did not ask for that file, so it may be damaged.
        return
    if (full.split, full.loss) != (tokenizer.split, tokenizer.loss):
        raise InputError(
            f"{vocab_file}: the tokenizer.json beside it splits or normalizes text in another way, so these "
            "would not be the model's ids. Give the folder instead."
        )
