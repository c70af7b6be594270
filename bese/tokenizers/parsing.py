"""`parse_tokenizer` turns the content of any tokenizer file into a tokenizer. A pickle holds it too."""

import base64
import copyreg
import functools
from typing import Any

import orjson

from bese.alphabets import ALPHABETS, folding_alphabet
from bese.formats.files import check_version, text_encoding, typed_field
from bese.formats.published_bese import is_published_bese, parse_published_bese
from bese.tokenizers.base import FILE_FORMAT, FILE_VERSION, Tokenizer
from bese.tokenizers.models.bpe import BpeModel
from bese.tokenizers.own_file import parse_own_file
from bese.tokenizers.published.model_folder import check_settings_add_nothing
from bese.tokenizers.published.rank_file import LINE, parse_rank_file, recognise
from bese.tokenizers.published.tekken import is_tekken, parse_tekken
from bese.tokenizers.published.tokenizer_json import parse_tokenizer_json
from bese.tokenizers.transforms import TRANSFORMS

FOREIGN_OPTIONS = {"split": str, "transform": str, "settings": dict, "legacy_ids": bool}
EXPORTED_BY_FIRST_RELEASE = ("r50k", "p50k")  # The other known rank files had too many ids for it.


class UnknownSplit(ValueError):
    """The file is a rank file that we do not know, and no split was given."""


def parse_tokenizer(
    content: bytes,
    split: str | None = None,
    transform: str | None = None,
    legacy_ids: bool = False,
    settings: dict[str, Any] | None = None,
) -> Tokenizer:
    """Return the tokenizer, or raise ValueError with the cause.

    `split` applies only to a rank file, and `transform` only to a SentencePiece model. `settings` are those
    of a model folder that has no tokenizer.json. bese/legacy/tokenizer.py explains `legacy_ids`.
    """
    text = as_utf_8(content)
    if text.lstrip().startswith(b"{"):
        record = parse_json(text)
        if record.get("format") == FILE_FORMAT:
            return _unwrap(record) if record.get("model") == "foreign" else parse_own_file(record)
        tokenizer = _parse_foreign_json(record, legacy_ids)
    elif LINE.match(text.lstrip()):
        tokenizer = _parse_ranks(text, split, legacy_ids)
    elif content.startswith(b"\n"):  # This byte opens the first field of a protocol buffer.
        from bese.tokenizers.sentence_piece.reading import parse_model_file  # protobuf is slow to import

        tokenizer, settings = parse_model_file(content, transform, settings), None
    else:
        raise ValueError("it is not JSON, a SentencePiece model or a rank file" if content else "it is empty")
    if settings:
        check_settings_add_nothing(settings, tokenizer.specials)
    tokenizer.foreign_file = content
    if tokenizer.foreign_options:
        tokenizer.file_suffix = ".json"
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
    content: bytes, split: str | None, transform: str | None = "none", legacy_ids: bool = True
) -> Tokenizer:
    """Rebuild a pickled tokenizer. The defaults are for the pickles of bese 0.1."""
    return parse_tokenizer(content, split, transform, legacy_ids)


copyreg.pickle(Tokenizer, lambda tokenizer: (unpickle_tokenizer, (tokenizer.serialize(), None, None, False)))


def _unwrap(record: dict[str, Any]) -> Tokenizer:
    """Read a file of ours that holds a foreign file, with the options that it was loaded with."""
    check_version(record, FILE_VERSION)
    options = {key: typed_field(record, key, kind) for key, kind in FOREIGN_OPTIONS.items() if key in record}
    content = base64.b64decode(typed_field(record, "file", str), validate=True)
    if options.get("transform", "none") not in TRANSFORMS:
        raise ValueError(f"there is no transform {options['transform']!r}")
    return parse_tokenizer(content, **options)


def _parse_ranks(text: bytes, split: str | None, legacy_ids: bool) -> Tokenizer:
    known = recognise(text)
    if known:
        split = split or known.split
    elif split is None:
        parse_rank_file(text, "none", None)  # If the file is damaged, that is the cause to name.
        raise UnknownSplit("a rank file does not name its split, and this is not a published one")
    options: dict[str, Any] = {} if known and split == known.split else {"split": split}
    if legacy_ids and known and known.name in EXPORTED_BY_FIRST_RELEASE:
        known, options["legacy_ids"] = None, True
    tokenizer = parse_rank_file(text, split, known)
    tokenizer.file_suffix, tokenizer.foreign_options = ".tiktoken", options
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
    tokenizer = parse_tokenizer_json(record)
    tokenizer.foreign_options = {"legacy_ids": True} if legacy_ids else {}
    return tokenizer
