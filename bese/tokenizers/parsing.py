"""`parse_tokenizer` turns the content of any tokenizer file into a tokenizer. Pickles hold that content too.

bese 0.1 gave some foreign files other special ids than their own libraries do, and its exports and runs still
need those `legacy_ids`. With them, r50k and p50k have our four control tokens. A tokenizer.json has the ids
that are written in its list of added tokens, and its BOS is found by name alone.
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
# An export names its copy after any choice that the content cannot hold: `tokenizer.split-cl100k.tiktoken`.
SPLIT_NOTE = ".split-"
NO_TRANSFORM_SUFFIX = ".transform-none.model"
EXPORTED_BY_FIRST_RELEASE = ("r50k", "p50k")  # The other known rank files had too many ids for it.


def parse_tokenizer(
    content: bytes, split: str | None = None, transform: str | None = None, legacy_ids: bool = False
) -> Tokenizer:
    """Return the tokenizer, or raise ValueError with the cause.

    `split` applies only to a rank file, and `transform` only to a SentencePiece model.
    """
    text = as_utf_8(content)
    if text.lstrip().startswith(b"{"):
        record = parse_json(text)
        if record.get("format") == FILE_FORMAT:
            return parse_own_file(record)
        tokenizer = _parse_foreign_json(record, legacy_ids)
    elif LINE.match(text.lstrip()):
        tokenizer = _parse_ranks(text, split, legacy_ids)
    elif content.startswith(b"\n"):  # This byte opens the first field of a protocol buffer.
        tokenizer = _parse_model_file(content, transform)
    else:
        raise ValueError("it is not JSON, a SentencePiece model or a rank file" if content else "it is empty")
    tokenizer.foreign_file, tokenizer.has_legacy_ids = content, legacy_ids
    return tokenizer


def as_recorded(tokenizer: Tokenizer, entry: TokenizerEntry) -> Tokenizer:
    """Return the tokenizer with its legacy ids if a manifest's `entry` records those, or else unchanged."""
    content = tokenizer.foreign_file
    recorded = entry.bos_id, entry.vocab_size
    if content is None or recorded == (tokenizer.bos_id, tokenizer.vocab_size):
        return tokenizer
    if hashlib.sha256(content).hexdigest() == entry.sha256:
        with contextlib.suppress(ValueError):
            legacy = parse_tokenizer(content, tokenizer.split, tokenizer.transform, legacy_ids=True)
            if recorded == (legacy.bos_id, legacy.vocab_size):
                return legacy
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
    content: bytes, split: str, transform: str = "none", legacy_ids: bool = True
) -> Tokenizer:
    """Rebuild a pickled tokenizer. It is cached because a cluster's worker receives it with every task."""
    return parse_tokenizer(content, split, transform, legacy_ids)


def _pickle_tokenizer(tokenizer: Tokenizer) -> tuple[Any, ...]:
    choices = tokenizer.split, tokenizer.transform, tokenizer.has_legacy_ids
    return unpickle_tokenizer, (tokenizer.file_content, *choices)


copyreg.pickle(Tokenizer, _pickle_tokenizer)


def _parse_model_file(content: bytes, transform: str | None) -> Tokenizer:
    # These imports wait until they are needed, because protobuf is slow to import.
    from bese.tokenizers.sentence_piece.reading import build_tokenizer, default_transform
    from bese.tokenizers.sentence_piece.vocabulary import PieceVocabulary

    vocabulary = PieceVocabulary(content)
    default = default_transform(vocabulary)
    tokenizer = build_tokenizer(vocabulary, transform or default)
    tokenizer.file_suffix = ".model" if tokenizer.transform == default else NO_TRANSFORM_SUFFIX
    return tokenizer


def _parse_ranks(text: bytes, split: str | None, legacy_ids: bool) -> Tokenizer:
    known = recognise(text)
    split = split or (known.split if known else DEFAULT_SPLIT)
    # With an unusual split, the copy's name notes that split. Such a name loads with legacy ids, so the
    # original must get them too.
    if known and known.name in EXPORTED_BY_FIRST_RELEASE and (legacy_ids or split != known.split):
        known = None
    tokenizer = parse_rank_file(text, split, known)
    tokenizer.file_suffix = ".tiktoken" if known and split == known.split else f"{SPLIT_NOTE}{split}.tiktoken"
    return tokenizer


def _parse_foreign_json(record: dict[str, Any], legacy_ids: bool) -> Tokenizer:
    if is_published_bese(record):
        published = parse_published_bese(record)
        alphabet = folding_alphabet("another BESE alphabet", published.single_letters, published.groups)
        alphabet = next((ours for ours in ALPHABETS.values() if ours.spelling == alphabet.spelling), alphabet)
        return Tokenizer(BpeModel.from_merges(alphabet, "none", published.merges))
    if is_tekken(record):
        return parse_tekken(record)
    if not is_tokenizer_json(record):
        raise ValueError("it is JSON, but not a bese, published BESE, Hugging Face or Tekken tokenizer")
    if legacy_ids:
        written = {
            typed_field(entry, "content", str): typed_field(entry, "id", int)
            for entry in record.get("added_tokens") or []
        }
        record["model"]["vocab"] = typed_field(record["model"], "vocab", dict) | written
        record["post_processor"] = None
    return parse_tokenizer_json(record)
