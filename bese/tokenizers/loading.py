"""Opening any tokenizer file, recognised by its content."""

import base64
import codecs
import functools
import os
from pathlib import Path
from typing import Any

import orjson

from bese.alphabets import ALPHABETS, folding_alphabet
from bese.errors import InputError, check_choice
from bese.formats.files import check_version, read_file, typed_field
from bese.formats.published_bese import is_published_bese, parse_published_bese
from bese.tokenizers.base import FILE_FORMAT, FILE_VERSION, Tokenizer
from bese.tokenizers.bpe import BpeTokenizer
from bese.tokenizers.characters import CharacterTokenizer
from bese.tokenizers.hugging_face import parse_hugging_face
from bese.tokenizers.provenance import Provenance
from bese.tokenizers.tiktoken_file import LINE, parse_tiktoken
from bese.tokenizers.wordpiece import WordPieceTokenizer
from bpe_fast.split import SPLITS

MAX_FILE_BYTES = 2**28
SPLIT_NOTE = ".split-"  # in `tokenizer.split-cl100k.tiktoken`: the copy beside shards must name its split


def load(path: str | os.PathLike, *, split: str | None = None) -> Tokenizer:
    """Open one of our files, a published BESE file, a tokenizer.json, a .model or a .tiktoken file.

    Only a .tiktoken file takes `split`, which is "gpt2" by default.
    """
    path = Path(path)
    if split is not None:
        check_choice("split", split, SPLITS)
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(
            f"{path}: a tokenizer file has at most {MAX_FILE_BYTES:,} bytes. Is this the corpus?"
        )
    content = read_file(path, "tokenizer")
    noted = next((name for name in SPLITS if path.name.endswith(f"{SPLIT_NOTE}{name}.tiktoken")), "gpt2")
    try:
        tokenizer = parse_tokenizer(content, split or noted)
    except ValueError as error:
        raise InputError(
            f"{path}: cannot use this tokenizer: {error}. Give another file, or make one with `bese train`."
        ) from None
    if split not in (None, tokenizer.split):
        raise InputError(
            f"{path}: its split is {tokenizer.split}. Leave out --split, which is for .tiktoken files."
        )
    return tokenizer


def as_tokenizer(tokenizer: Tokenizer | str | os.PathLike) -> Tokenizer:
    return tokenizer if isinstance(tokenizer, Tokenizer) else load(tokenizer)


def parse_tokenizer(content: bytes, tiktoken_split: str) -> Tokenizer:
    """Raises ValueError with the cause."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16").encode() if is_utf16 else content.removeprefix(codecs.BOM_UTF8)
    tokenizer: Tokenizer
    if text.lstrip().startswith(b"{"):
        record = _parse_json(text)
        if record.get("format") == FILE_FORMAT:
            return _parse_own(record)
        tokenizer = _parse_foreign_json(record)
    elif LINE.match(text.lstrip()):
        tokenizer = parse_tiktoken(text, tiktoken_split)
        tokenizer.file_suffix = f"{SPLIT_NOTE}{tiktoken_split}.tiktoken"
    elif content.startswith(b"\n"):  # a protocol buffer's first field
        from bese.tokenizers.sentence_piece import SentencePieceTokenizer

        tokenizer = SentencePieceTokenizer(content)
        tokenizer.file_suffix = ".model"
    else:
        raise ValueError(
            "it is not JSON, a SentencePiece model or a .tiktoken file" if content else "it is empty"
        )
    tokenizer.foreign_file = content
    return tokenizer


@functools.lru_cache(maxsize=2)
def unpickle_tokenizer(content: bytes, split: str) -> Tokenizer:
    """Cached, since a cluster's worker gets the tokenizer with every task and should keep its warm tables."""
    return parse_tokenizer(content, split)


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
        return BpeTokenizer.from_merges(next(known, alphabet), "none", published.merges)
    if "model" in record and "pre_tokenizer" in record:
        return parse_hugging_face(record)
    raise ValueError("it is JSON, but not a bese, published BESE or Hugging Face tokenizer")


def _parse_own(record: dict[str, Any]) -> Tokenizer:
    check_version(record, FILE_VERSION)
    kind, special_texts = typed_field(record, "model", str), typed_field(record, "special_tokens", list)
    tokenizer: Tokenizer
    if kind in ("bpe", "wordpiece"):
        name, merges = typed_field(record, "alphabet", str), typed_field(record, "merges", list)
        if name not in ALPHABETS:
            raise ValueError(f"there is no alphabet {name!r}")
        if not all(type(merge) is list and list(map(type, merge)) == [int, int] for merge in merges):
            raise ValueError("each merge must be two ids")
        kind_class = BpeTokenizer if kind == "bpe" else WordPieceTokenizer
        tokenizer = kind_class.from_merges(
            ALPHABETS[name], typed_field(record, "split", str), merges, special_texts
        )
    elif kind == "chars":
        tokenizer = CharacterTokenizer(typed_field(record, "characters", str), special_texts)
    elif kind == "sentencepiece":
        from bese.tokenizers.sentence_piece import ExactSentencePieceTokenizer, SentencePieceTokenizer

        proto = base64.b64decode(typed_field(record, "proto", str), validate=True)
        exact = typed_field(record, "exact", bool)
        tokenizer = (ExactSentencePieceTokenizer if exact else SentencePieceTokenizer)(proto, special_texts)
    else:
        raise ValueError(f"there is no model {kind!r}")
    if typed_field(record, "vocab_size", int) != tokenizer.vocab_size:
        raise ValueError(
            f'"vocab_size" is {record["vocab_size"]}, but its contents make {tokenizer.vocab_size}'
        )
    if "trained_on" in record:
        tokenizer.provenance = Provenance.from_record(record["trained_on"])
    return tokenizer
