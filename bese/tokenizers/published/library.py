"""Hugging Face's `tokenizers` library encodes for any tokenizer.json that our stages cannot express.

The library then does all of the encoding, including added tokens, normalizing and splitting. We decode and
count bytes ourselves, from what its decoder makes of each token. Versions 0.23 and 1.0 both work.
"""

import contextlib
import copy
import functools
import importlib
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import orjson

from bese.errors import InputError
from bese.formats.byte_table import SENTENCEPIECE_SPACE, ByteTable
from bese.tokenizers.added_tokens import AddedToken
from bese.tokenizers.loss import Loss
from bese.tokenizers.models.longest_match import TokenTexts
from bese.tokenizers.offsets import TokenForms
from bese.tokenizers.published.vocabulary import (
    BYTE_CHARACTERS,
    JsonVocabulary,
    model_type,
    post_processor_roles,
    specials_of,
    steps_of,
    token_bytes,
)
from bese.tokenizers.published.writing import byte_level_record
from bese.tokenizers.specials import Encoded, with_bos
from bese.tokenizers.stages import TokenModel
from bpe_fast import Batch
from bpe_fast.model import id_dtype
from bpe_fast.threads import lazy

BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
SPLITTING_STEPS = ("ByteLevel", "Split", "Digits", "Punctuation")  # These drop no text by default.
SPACE_DROPPING_STEPS = ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")
NOT_IN_UTF_8 = bytes([0xC0, 0xC1, *range(0xF5, 0x100)])


class LibraryModel(TokenModel):
    """This model calls the library. `feature` names what our own stages cannot express."""

    def __init__(self, record: dict[str, Any], vocabulary: JsonVocabulary, feature: str) -> None:
        """Raise ValueError with the cause if the library is missing, or cannot read the file."""
        model = record["model"]
        if model.get("dropout"):
            raise ValueError("its model's dropout makes the ids random, which is not supported")
        self.feature, self.added, self._record = feature, tuple(vocabulary.added), record
        self._tokenizer = _LibraryTokenizer(record, feature)
        self._names = {token: name for name, token in vocabulary.ids.items()}

        unknown = model.get("unk_id")
        if isinstance(model.get("unk_token"), str):
            unknown = vocabulary.ids.get(model["unk_token"])
        unlisted = {
            *post_processor_roles(record.get("post_processor")).values(),
            unknown,
        } & self._names.keys()
        controls = {
            self._names[token]: token for token in sorted(unlisted - {*vocabulary.special_ids.values()})
        }
        self.specials = specials_of(record, vocabulary, controls, unknown if unknown in self._names else None)
        self.vocab_size = max(*self._names, self.specials.bos) + 1

        steps = steps_of(record.get("pre_tokenizer"), "pretokenizers")
        self._is_byte_level = bool(model.get("byte_level")) or any(
            step["type"] == "ByteLevel" for step in steps
        )
        lacking = bytes(
            byte
            for byte, name in enumerate(BYTE_CHARACTERS)
            if name not in vocabulary.model_ids and byte not in NOT_IN_UTF_8
        )
        self.description = f"{model_type(model).lower()}, run by the tokenizers library"
        if not (self._is_byte_level and _keeps_text(record, steps, self.added)):
            self.loss |= Loss.NORMALIZES
        if self._is_byte_level and lacking and unknown is None:
            self.missing_bytes, self.loss = lacking, self.loss | Loss.MISSING_BYTES
        if unknown is not None and not (self._is_byte_level and not lacking and model_type(model) == "BPE"):
            self.loss |= Loss.DROPS_UNKNOWNS

    def tokens_to_cut(self, allowed: Mapping[str, int]) -> list[AddedToken]:
        return []

    def allowing(self, allowed: Mapping[str, int]) -> Self:
        """Return a copy in which the allowed special texts are ordinary added tokens.

        The library itself can only match all special texts or none.
        """
        if not allowed:
            return self
        entries = self._record["added_tokens"]
        entries = [entry | {"special": False} if entry["content"] in allowed else entry for entry in entries]
        variant = copy.copy(self)
        variant._tokenizer = _LibraryTokenizer(self._record | {"added_tokens": entries}, self.feature)
        return variant

    def encode(self, batch: Batch, pieces: Batch, bos: int | None) -> Encoded:
        try:
            rows = self._tokenizer.encode([text.decode() for text in batch.to_list()])
        except UnicodeDecodeError as error:
            raise InputError(
                f"a text is not UTF-8 at byte {error.start}, and the tokenizers library reads nothing else. "
                "Convert the text, or use a byte-level tokenizer."
            ) from None
        except ValueError as error:
            raise InputError(f"cannot encode this text: {error}. Use another tokenizer.") from None
        offsets = np.array([0, *itertools.accumulate(map(len, rows))], np.int64)
        ids = np.fromiter(itertools.chain.from_iterable(rows), id_dtype(self.vocab_size), offsets[-1])
        if bos is None:
            return ids, offsets
        if bos in ids:
            raise InputError(
                f"this tokenizer's model makes its BOS, {self._names[bos]!r}, from the text of a document, "
                "which would cut that document in two. Remove that text from the corpus."
            )
        return with_bos(ids, offsets, bos)

    def decode(self, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        texts, table = self._texts
        is_first = np.pad(table.is_boundary_token[ids], (1, 0))
        is_first[offsets] = True
        ids = ids.astype(np.int64)
        return texts.decode(np.where(is_first[:-1], ids + self.vocab_size, ids), offsets)

    def keep(self, batch: Batch) -> Batch:
        return self.decode(*self.encode(batch, batch, None))

    def byte_table(self, markers: bytes = b"") -> ByteTable:
        return self._texts[1]

    def token_forms(self) -> TokenForms:
        model, steps = self._record["model"], steps_of(self._record.get("pre_tokenizer"), "pretokenizers")
        texts = self._spell_each_token() | {token.id: token.text.encode() for token in self.added or ()}
        return TokenForms(
            [texts.get(token, b"") for token in range(self.vocab_size)],
            self.specials.unk,
            unknown_is_word=model_type(model) in ("WordPiece", "WordLevel"),
            drops_spaces=any(step["type"] in SPACE_DROPPING_STEPS for step in steps),
        )

    def normalize(self, texts: list[str]) -> list[str]:
        rows = self._normalizer.encode(texts)
        normal = [
            bytes(row).translate(None, self.missing_bytes).decode(errors="surrogateescape") for row in rows
        ]
        return normal if self._is_byte_level else [text.replace(SENTENCEPIECE_SPACE, " ") for text in normal]

    def readable_tokens(self) -> list[str]:
        return [self._names.get(token, "") for token in range(self.vocab_size)]

    def record(self) -> dict[str, Any]:
        raise AssertionError("a foreign file is saved as it came")

    @lazy
    def _normalizer(self) -> "_LibraryTokenizer":
        """Return a tokenizer whose ids are the normalized bytes. Version 1.0 runs no normalizer alone."""
        record = byte_level_record({name: byte for byte, name in enumerate(BYTE_CHARACTERS)}, [], "none")
        return _LibraryTokenizer(record | {"normalizer": self._record.get("normalizer")}, self.feature)

    @lazy
    def _texts(self) -> tuple[TokenTexts, ByteTable]:
        """Return the texts of the ids, and their byte table.

        A token may lose its space at the start of a text, or where a word goes on. That form is listed too,
        at its id plus `vocab_size`.
        """
        texts, drops_first_space = self._decode_each_token()
        for token in self.specials.controls.values():
            texts[token] = b""
        texts |= self.specials.literals
        inside = [texts.get(token, b"") for token in range(self.vocab_size)]
        has_space = np.array([drops_first_space and text.startswith(b" ") for text in inside])
        first = [text.removeprefix(b" ") for text in inside] if drops_first_space else inside
        table = ByteTable.from_lengths(
            list(map(len, first)), {*self.specials.controls.values(), self.specials.bos}
        )
        table.has_leading_space[:], table.base_bytes[self.specials.bos] = has_space, 0
        if suffix := self._record["model"].get("end_of_word_suffix"):
            goes_on = [token for token, name in self._names.items() if not name.endswith(suffix)]
            table.is_boundary_token[goes_on] = True
        return TokenTexts(inside + first), table

    def _decode_each_token(self) -> tuple[dict[int, bytes], bool]:
        """Return what each token decodes to between two others, and whether a text loses its first space."""
        added = {token.id: token.text.encode() for token in self.added or ()}
        model = self._record["model"]
        if model.get("end_of_word_suffix"):  # The space after a word is counted with the next token.
            return {token: b" " + text for token, text in (self._spell_each_token() | added).items()}, True
        if self._is_byte_level:
            texts = {token: token_bytes(name) or name.encode() for token, name in self._names.items()}
            return texts | added, False
        if not self._record.get("decoder") and any(
            name[:1] == SENTENCEPIECE_SPACE for name in self._names.values()
        ):
            # With no decoder the library would keep the sign, and put a space between all tokens.
            texts, first = self._spell_each_token() | added, self._tokenizer.encode(["a"])[0][:1]
            return texts, any(texts[token].startswith(b" ") for token in first)
        letters = (
            token
            for token, name in self._names.items()
            if name.isascii() and name.isalnum() and token not in added
        )
        anchor, decode = next(letters, min(self._names)), self._tokenizer.decode
        head = decode([anchor])
        tail = decode([anchor, anchor]).removeprefix(head)
        texts = {}
        for token, name in self._names.items():
            if self._record["model"].get("byte_fallback") and (byte := BYTE_PIECE.fullmatch(name)):
                texts[token] = bytes.fromhex(byte[1])
            else:
                texts[token] = decode([anchor, token, anchor]).removeprefix(head).removesuffix(tail).encode()
        word = next((token for token, text in texts.items() if text[:1] == b" " and text[1:].isalpha()), None)
        return texts, word is not None and not decode([word]).startswith(" ")

    def _spell_each_token(self) -> dict[int, bytes]:
        """Return the text that each token's name stands for, without the marks of a word's start or end."""
        model, texts = self._record["model"], {}
        prefix, suffix = model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""
        for token, name in self._names.items():
            name = name.removeprefix(prefix).removesuffix(suffix)
            if model.get("byte_fallback") and (byte := BYTE_PIECE.fullmatch(name)):
                texts[token] = bytes.fromhex(byte[1])
            elif self._is_byte_level:
                texts[token] = token_bytes(name) or name.encode()
            else:
                texts[token] = name.replace(SENTENCEPIECE_SPACE, " ").encode()
        return texts


class _LibraryTokenizer:
    """This wrapper makes the library read special text as text, and never add, pad or truncate."""

    def __init__(self, record: dict[str, Any], feature: str) -> None:
        try:
            library = importlib.import_module("tokenizers")
        except ModuleNotFoundError:
            raise ValueError(
                f"{feature} needs the tokenizers library (install it with: pip install 'bese[tokenizers]')"
            ) from None
        content = orjson.dumps(record | {"truncation": None, "padding": None}).decode()
        with _library_errors(f"tokenizers {library.__version__} cannot read it"):
            tokenizer = library.Tokenizer.from_str(content)
            if hasattr(tokenizer, "compile"):  # from version 1.0 on
                tokenizer = tokenizer.compile()
                self._encode = functools.partial(tokenizer.encode_batch, encode_special_tokens=True)
            else:
                tokenizer.encode_special_tokens, self._encode = True, tokenizer.encode_batch_fast
        self.decode = functools.partial(tokenizer.decode, skip_special_tokens=False)

    def encode(self, texts: list[str]) -> list[list[int]]:
        with _library_errors("the tokenizers library failed"):
            return [row.ids for row in self._encode(texts, add_special_tokens=False)]


@contextlib.contextmanager
def _library_errors(what_happened: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The library's Rust panics do not derive from Exception.
        raise ValueError(f"{what_happened} ({error})") from None


def _keeps_text(record: dict[str, Any], steps: list[dict[str, Any]], added: tuple[AddedToken, ...]) -> bool:
    """Return whether a byte-level file only cuts the text, and neither adds to it nor drops any."""
    model = record["model"]
    return (
        all(step["type"] in SPLITTING_STEPS and step.get("behavior") != "Removed" for step in steps)
        and not any(step.get("add_prefix_space") for step in steps)
        and not any(token.lstrip or token.rstrip for token in added if not token.special)
        and all(
            token_bytes(token.text) == token.text.encode()
            for token in added
            if not token.special and token.text in model["vocab"]
        )
        and not (steps_of(record.get("normalizer"), "normalizers") or record.get("piece_normalizer"))
        and not (model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"))
    )
