"""This module reads our own tokenizer file, which `Tokenizer.file_content` writes."""

import base64
from typing import Any

from bese.alphabets import ALPHABETS, Alphabet
from bese.formats.files import check_version, typed_field
from bese.tokenizers.base import FILE_VERSION, Tokenizer
from bese.tokenizers.models.bpe import BpeModel
from bese.tokenizers.models.characters import CharacterModel
from bese.tokenizers.models.wordpiece import WordPieceModel
from bese.tokenizers.provenance import Provenance
from bese.tokenizers.transforms import TRANSFORMS


def parse_own_file(record: dict[str, Any]) -> Tokenizer:
    """Return the tokenizer, or raise ValueError with the cause."""
    check_version(record, FILE_VERSION)
    kind, special_texts = typed_field(record, "model", str), typed_field(record, "special_tokens", list)
    transform = _optional_field(record, "transform", str) or "none"
    if transform not in TRANSFORMS:
        raise ValueError(f"there is no transform {transform!r}")
    if kind in ("bpe", "wordpiece"):
        tokenizer = Tokenizer(_parse_merges(record, transform), TRANSFORMS[transform])
    elif kind == "chars":
        characters = typed_field(record, "characters", str)
        if not set(markers_of(transform)) <= set(characters):
            raise ValueError("its characters lack the markers of its transform")
        tokenizer = Tokenizer(CharacterModel(characters, special_texts), TRANSFORMS[transform])
    elif kind == "sentencepiece":
        from bese.tokenizers.sentence_piece.reading import build_tokenizer  # protobuf is slow to import
        from bese.tokenizers.sentence_piece.vocabulary import PieceVocabulary

        proto = base64.b64decode(typed_field(record, "proto", str), validate=True)
        tokenizer = build_tokenizer(
            PieceVocabulary(proto), transform, special_texts, typed_field(record, "exact", bool)
        )
    else:
        raise ValueError(f"there is no model {kind!r}")
    if typed_field(record, "vocab_size", int) != tokenizer.vocab_size:
        raise ValueError(
            f'"vocab_size" is {record["vocab_size"]}, but its contents make {tokenizer.vocab_size}'
        )
    tokenizer.file_version = record["version"]  # A copy keeps the bytes, and so the hash, of the original.
    if "trained_on" in record:
        tokenizer.provenance = Provenance.from_record(record["trained_on"])
    return tokenizer


def markers_of(transform: str) -> str:
    """Return the characters that the named transform inserts."""
    return "".join(marker for stage in TRANSFORMS[transform] for marker in stage.markers)


def alphabet_behind(transform: str, name: str) -> Alphabet:
    """Return the named alphabet, adapted to the transform's markers. Raise ValueError if it loses them."""
    if name not in ALPHABETS:
        raise ValueError(f"there is no alphabet {name!r}")
    if transform != "none" and not ALPHABETS[name].lossless:
        raise ValueError(f"the {name} alphabet would lose the markers of the {transform} transform")
    table_counts_source = all(stage.table_counts_source for stage in TRANSFORMS[transform])
    return ALPHABETS[name].with_markers(markers_of(transform).encode() if table_counts_source else b"")


def _parse_merges(record: dict[str, Any], transform: str) -> BpeModel:
    merges = typed_field(record, "merges", list)
    if not all(type(merge) is list and list(map(type, merge)) == [int, int] for merge in merges):
        raise ValueError("each merge must be two ids")
    model_class = BpeModel if record["model"] == "bpe" else WordPieceModel
    return model_class.from_merges(
        alphabet_behind(transform, typed_field(record, "alphabet", str)),
        typed_field(record, "split", str),
        merges,
        record["special_tokens"],
        _optional_field(record, "cross_words_after", int),
        bool(_optional_field(record, "whole_characters", bool)),
        _optional_field(record, "first_special", int),
    )


def _optional_field(record: dict[str, Any], key: str, kind: type) -> Any:
    return typed_field(record, key, kind) if key in record else None
