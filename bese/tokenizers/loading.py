"""Opening any tokenizer file, recognised by its content."""

import copyreg
import functools
import logging
import os
from pathlib import Path
from typing import Any

import orjson

from bese.alphabets import ALPHABETS, folding_alphabet
from bese.errors import InputError, check_choice
from bese.formats.files import read_file, text_encoding
from bese.formats.published_bese import is_published_bese, parse_published_bese
from bese.tokenizers.base import FILE_FORMAT, Tokenizer
from bese.tokenizers.hugging_face import parse_hugging_face
from bese.tokenizers.models.bpe import BpeModel
from bese.tokenizers.own_file import parse_own_file
from bese.tokenizers.tiktoken_file import LINE, parse_tiktoken
from bese.tokenizers.transforms import TRANSFORMS
from bpe_fast.split import SPLITS

MAX_FILE_BYTES = 2**28
# The copy beside shards must name what its content does not, as in `tokenizer.split-cl100k.tiktoken`.
SPLIT_NOTE = ".split-"
NO_TRANSFORM_SUFFIX = ".transform-none.model"

logger = logging.getLogger(__name__)


def load(path: str | os.PathLike, *, split: str | None = None, transform: str | None = None) -> Tokenizer:
    """Open one of our files, a published BESE file, a tokenizer.json, a .model or a .tiktoken file.

    Only a .tiktoken file takes `split`, which is "gpt2" by default. A .model that reserves the markers of
    CaseOps gets that transform, unless `transform` is "none".
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the tokenizer is {path!r:.60}. Give the path of its file.")
    path = Path(path)
    if split is not None:
        check_choice("split", split, SPLITS)
    if transform is not None:
        check_choice("transform", transform, TRANSFORMS)
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(
            f"{path}: a tokenizer file has at most {MAX_FILE_BYTES:,} bytes. Is this the corpus?"
        )
    content = read_file(path, "tokenizer")
    noted = next((name for name in SPLITS if path.name.endswith(f"{SPLIT_NOTE}{name}.tiktoken")), "gpt2")
    transform = transform or ("none" if path.name.endswith(NO_TRANSFORM_SUFFIX) else None)
    try:
        tokenizer = parse_tokenizer(content, split or noted, transform)
    except ValueError as error:
        raise InputError(
            f"{path}: cannot use this tokenizer: {error}. Give another file, or make one with `bese train`."
        ) from None
    if split not in (None, tokenizer.split):
        raise InputError(
            f"{path}: its split is {tokenizer.split}. Leave out --split, which is for .tiktoken files."
        )
    if transform not in (None, tokenizer.transform):
        raise InputError(
            f"{path}: its transform is {tokenizer.transform}. Leave out --transform, which is for a .model."
        )
    if transform is None and tokenizer.foreign_file and tokenizer.transform != "none":
        logger.info(
            f"{path} reserves the markers of CaseOps, so it is applied; --transform none turns it off"
        )
    return tokenizer


def as_tokenizer(tokenizer: Tokenizer | str | os.PathLike) -> Tokenizer:
    return tokenizer if isinstance(tokenizer, Tokenizer) else load(tokenizer)


def parse_tokenizer(content: bytes, tiktoken_split: str, transform: str | None = None) -> Tokenizer:
    """Raise ValueError with the cause."""
    encoding = text_encoding(content)
    text = content if encoding == "utf-8" else content.decode(encoding).encode()
    if text.lstrip().startswith(b"{"):
        record = _parse_json(text)
        if record.get("format") == FILE_FORMAT:
            return parse_own_file(record)
        tokenizer = _parse_foreign_json(record)
    elif LINE.match(text.lstrip()):
        tokenizer = parse_tiktoken(text, tiktoken_split)
        tokenizer.file_suffix = f"{SPLIT_NOTE}{tiktoken_split}.tiktoken"
    elif content.startswith(b"\n"):  # a protocol buffer's first field
        from bese.tokenizers.sentence_piece.reading import parse_sentence_piece  # protobuf is slow to import

        tokenizer = parse_sentence_piece(content)
        tokenizer.file_suffix = ".model"
        if transform not in (None, tokenizer.transform):
            tokenizer = parse_sentence_piece(content, transform)
            tokenizer.file_suffix = NO_TRANSFORM_SUFFIX
    else:
        raise ValueError(
            "it is not JSON, a SentencePiece model or a .tiktoken file" if content else "it is empty"
        )
    tokenizer.foreign_file = content
    return tokenizer


@functools.lru_cache(maxsize=2)
def unpickle_tokenizer(content: bytes, split: str, transform: str = "none") -> Tokenizer:
    """A cluster's worker gets the tokenizer with every task, so it is cached with its warm tables."""
    return parse_tokenizer(content, split, transform)


def _pickle_tokenizer(tokenizer: Tokenizer) -> tuple[Any, ...]:
    return unpickle_tokenizer, (tokenizer.file_content, tokenizer.split, tokenizer.transform)


copyreg.pickle(Tokenizer, _pickle_tokenizer)


def _parse_json(text: bytes) -> dict[str, Any]:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None


def _parse_foreign_json(record: dict[str, Any]) -> Tokenizer:
    if is_published_bese(record):
        published = parse_published_bese(record)
        alphabet = folding_alphabet("another BESE alphabet", published.single_letters, published.groups)
        known = (known for known in ALPHABETS.values() if known.spelling == alphabet.spelling)
        return Tokenizer(BpeModel.from_merges(next(known, alphabet), "none", published.merges))
    if "model" in record and "pre_tokenizer" in record:
        return parse_hugging_face(record)
    raise ValueError("it is JSON, but not a bese, published BESE or Hugging Face tokenizer")
