"""Turning the content of any tokenizer file into a tokenizer. A pickled tokenizer is that content too.

bese 0.1 gave some foreign files other special ids than their own libraries do. What it exported or trained
still needs those `first_ids`: our four control tokens in r50k and p50k, and in a tokenizer.json the ids that
the file writes, with a BOS that is found by its name alone.
"""

import contextlib
import copyreg
import functools
import hashlib
from typing import Any

import orjson

from bese.alphabets import ALPHABETS, folding_alphabet
from bese.formats.files import text_encoding, typed_field
from bese.formats.manifest import TokenizerEntry
from bese.formats.published_bese import is_published_bese, parse_published_bese
from bese.tokenizers.base import FILE_FORMAT, Tokenizer
from bese.tokenizers.models.bpe import BpeModel
from bese.tokenizers.own_file import parse_own_file
from bese.tokenizers.published.known_ranks import recognise
from bese.tokenizers.published.rank_file import parse_rank_file
from bese.tokenizers.published.rank_lines import LINE
from bese.tokenizers.published.tekken import is_tekken, parse_tekken
from bese.tokenizers.published.tokenizer_json import parse_tokenizer_json

DEFAULT_SPLIT = "gpt2"
# The copy beside shards must name what its content does not, as in `tokenizer.split-cl100k.tiktoken`.
SPLIT_NOTE = ".split-"
NO_TRANSFORM_SUFFIX = ".transform-none.model"
EXPORTED_BY_FIRST_RELEASE = ("r50k", "p50k")  # the other known rank files had too many ids for it


def parse_tokenizer(
    content: bytes, split: str | None = None, transform: str | None = None, first_ids: bool = False
) -> Tokenizer:
    """Raise ValueError with the cause. Only a rank file reads `split`, and only a .model `transform`."""
    text = as_utf_8(content)
    if text.lstrip().startswith(b"{"):
        record = parse_json(text)
        if record.get("format") == FILE_FORMAT:
            return parse_own_file(record)
        tokenizer = _parse_foreign_json(record, first_ids)
    elif LINE.match(text.lstrip()):
        tokenizer = _parse_ranks(text, split, first_ids)
    elif content.startswith(b"\n"):  # a protocol buffer's first field
        from bese.tokenizers.sentence_piece.reading import parse_sentence_piece  # protobuf is slow to import

        tokenizer = parse_sentence_piece(content)
        tokenizer.file_suffix = ".model"
        if transform not in (None, tokenizer.transform):
            tokenizer = parse_sentence_piece(content, transform)
            tokenizer.file_suffix = NO_TRANSFORM_SUFFIX
    else:
        raise ValueError("it is not JSON, a SentencePiece model or a rank file" if content else "it is empty")
    tokenizer.foreign_file, tokenizer.has_first_ids = content, first_ids
    return tokenizer


def as_recorded(tokenizer: Tokenizer, entry: TokenizerEntry) -> Tokenizer:
    """If an export was made from this tokenizer's file, but with its first ids, return it with those."""
    content = tokenizer.foreign_file
    recorded = entry.bos_id, entry.vocab_size
    if content is None or recorded == (tokenizer.bos_id, tokenizer.vocab_size):
        return tokenizer
    if hashlib.sha256(content).hexdigest() == entry.sha256:
        with contextlib.suppress(ValueError):
            first = parse_tokenizer(content, tokenizer.split, tokenizer.transform, first_ids=True)
            if recorded == (first.bos_id, first.vocab_size):
                return first
    return tokenizer


def as_utf_8(content: bytes) -> bytes:
    encoding = text_encoding(content)
    return content if encoding == "utf-8" else content.decode(encoding).encode()


def parse_json(text: bytes) -> dict[str, Any]:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None


def is_tokenizer_json(record: dict[str, Any]) -> bool:
    return isinstance(record.get("model"), dict)


@functools.lru_cache(maxsize=2)
def unpickle_tokenizer(
    content: bytes, split: str, transform: str = "none", first_ids: bool = True
) -> Tokenizer:
    """A cluster's worker gets the tokenizer with every task, so it is cached with its warm tables."""
    return parse_tokenizer(content, split, transform, first_ids)


def _pickle_tokenizer(tokenizer: Tokenizer) -> tuple[Any, ...]:
    choices = tokenizer.split, tokenizer.transform, tokenizer.has_first_ids
    return unpickle_tokenizer, (tokenizer.file_content, *choices)


copyreg.pickle(Tokenizer, _pickle_tokenizer)


def _parse_ranks(text: bytes, split: str | None, first_ids: bool) -> Tokenizer:
    known = recognise(text)
    split = split or (known.split if known else DEFAULT_SPLIT)
    # A file name that notes a split stands for the first ids, so another split must have those too.
    if known and known.name in EXPORTED_BY_FIRST_RELEASE and (first_ids or split != known.split):
        known = None
    tokenizer = parse_rank_file(text, split, known)
    tokenizer.file_suffix = ".tiktoken" if known and split == known.split else f"{SPLIT_NOTE}{split}.tiktoken"
    return tokenizer


def _parse_foreign_json(record: dict[str, Any], first_ids: bool) -> Tokenizer:
    if is_published_bese(record):
        published = parse_published_bese(record)
        alphabet = folding_alphabet("another BESE alphabet", published.single_letters, published.groups)
        known = (known for known in ALPHABETS.values() if known.spelling == alphabet.spelling)
        return Tokenizer(BpeModel.from_merges(next(known, alphabet), "none", published.merges))
    if is_tekken(record):
        return parse_tekken(record)
    if not is_tokenizer_json(record):
        raise ValueError("it is JSON, but not a bese, published BESE, Hugging Face or Tekken tokenizer")
    if first_ids:
        written = {
            typed_field(entry, "content", str): typed_field(entry, "id", int)
            for entry in record.get("added_tokens") or []
        }
        record["model"]["vocab"] = typed_field(record["model"], "vocab", dict) | written
        record["post_processor"] = None
    return parse_tokenizer_json(record)
