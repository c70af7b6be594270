"""This module reads Hugging Face's tokenizer.json, in versions 1.0 and 2.0.

It translates a byte-level BPE into our stages. A file that they cannot express goes to library.py, so that no
field is ignored. Truncation, padding and the post-processor do not change the ids of a text itself, so we
read the post-processor only to find BOS and EOS, and whether it trims offsets.
"""

import itertools
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from bese.alphabets import Alphabet
from bese.tokenizers.added_tokens import AddedToken
from bese.tokenizers.base import Tokenizer
from bese.tokenizers.loss import Loss
from bese.tokenizers.missing_bytes import drop_bytes, stop_at_bytes
from bese.tokenizers.models.bpe import BpeModel, check_special_ids
from bese.tokenizers.provenance import Provenance
from bese.tokenizers.published.library import LibraryModel
from bese.tokenizers.published.merge_list import parse_merge_list
from bese.tokenizers.published.nfc import FIRST_LEAD, to_nfc
from bese.tokenizers.published.vocabulary import (
    BYTE_CHARACTERS,
    JsonVocabulary,
    NeedsLibrary,
    model_type,
    read_vocabulary,
    specials_of,
    steps_of,
    token_bytes,
)
from bese.tokenizers.specials import CONTROL_NAMES, Encoded, Specials
from bese.tokenizers.stages import ChainedIds, Transform
from bpe_fast import Batch, Model
from bpe_fast.batch import PADDING, Scratch
from bpe_fast.chain import Chain
from bpe_fast.split import split_batch
from bpe_fast.split.table import split_with_pattern

FILE_FIELDS = {
    "version", "truncation", "padding", "added_tokens", "role_to_token", "normalizer", "piece_normalizer",
    "pre_tokenizer", "model", "post_processor", "decoder",
}  # fmt: skip
# fuse_unk, unk_token and byte_fallback affect only the bytes that a vocabulary lacks.
MODEL_FIELDS = {
    "type", "vocab", "merges", "ignore_merges", "byte_level", "role_to_token", "fuse_unk", "unk_token",
    "byte_fallback", "trained_on",
}  # fmt: skip
KEEPS_MATCHES = (("Isolated", False), ("Isolated", True), ("Removed", True))  # a Split's behavior and invert


def parse_tokenizer_json(record: dict[str, Any]) -> Tokenizer:
    """Return the tokenizer, or raise ValueError with the cause."""
    vocabulary = read_vocabulary(record)
    try:
        tokenizer = _parse_byte_level(record, vocabulary)
    except NeedsLibrary as feature:
        tokenizer = Tokenizer(LibraryModel(record, vocabulary, str(feature)))
    steps = steps_of(record.get("post_processor"), "processors")
    tokenizer.model.offset_trimming = next((step for step in steps if step.get("trim_offsets")), None)
    if "trained_on" in record["model"]:  # `train --extend` writes it here, where the library allows it.
        tokenizer.provenance = Provenance.from_record(record["model"]["trained_on"])
    return tokenizer


def _parse_byte_level(record: dict[str, Any], vocabulary: JsonVocabulary) -> Tokenizer:
    model = record["model"]
    _check_fields(record, model)
    normalizers = [step["type"] for step in steps_of(record.get("normalizer"), "normalizers")]
    if set(normalizers) - {"NFC"}:
        raise NeedsLibrary(f"the normalizer {', '.join(normalizers)}")
    split, has_prefix_space = _parse_pre_tokenizer(record)
    missing = bytes(byte for byte, name in enumerate(BYTE_CHARACTERS) if name not in vocabulary.model_ids)
    for name in "unk_token", "byte_fallback", "ignore_merges":
        if missing and model.get(name):
            raise NeedsLibrary(f"{name} in a vocabulary that lacks some bytes")

    bpe = parse_merge_list(model, vocabulary, split)
    unmerged = _unmerged_tokens(vocabulary, bpe)
    if model.get("ignore_merges"):
        bpe.whole_pieces = _whole_pieces(unmerged, split, vocabulary)
        unmerged = {
            name: token for name, token in unmerged.items() if token_bytes(name) not in bpe.whole_pieces
        }
    for token in vocabulary.added:
        is_also_made = token.text in vocabulary.model_ids and token.text not in unmerged
        unmerged.pop(token.text, None)
        if is_also_made and (token.special or token_bytes(token.text) != token.text.encode()):
            raise NeedsLibrary(f"the added token {token.text!r:.60}, which its model also makes")
    specials = specials_of(record, vocabulary, unmerged)
    transforms: list[Transform] = [NFC()] if normalizers else []
    if normalizers and not all(unicodedata.is_normalized("NFC", token.text) for token in vocabulary.added):
        raise NeedsLibrary("an added token that is not in NFC")
    if has_prefix_space:
        transforms.append(PrefixSpace())
    return Tokenizer(ByteLevelModel(bpe, specials, vocabulary.added, missing), transforms)


def _check_fields(record: dict[str, Any], model: dict[str, Any]) -> None:
    if model_type(model) != "BPE":
        raise NeedsLibrary(f"the model type {model_type(model)}")
    if record.get("version", "1.0") not in ("1.0", "2.0"):
        raise NeedsLibrary(f"version {record['version']} of the format")
    others = [name for name in record.keys() - FILE_FIELDS if record[name]]
    others += [name for name in model.keys() - MODEL_FIELDS if model[name]]
    if others:
        raise NeedsLibrary(f"the field {min(others)}")
    decoders = [step["type"] for step in steps_of(record.get("decoder"), "decoders")]
    if decoders not in ([], ["ByteLevel"]):
        raise NeedsLibrary(f"the decoder {', '.join(decoders)}")


def _parse_pre_tokenizer(record: dict[str, Any]) -> tuple[str, bool]:
    """Return the split, and whether a text gets a space in front."""
    steps = steps_of(record.get("pre_tokenizer"), "pretokenizers")
    names = ", ".join(step["type"] for step in steps)
    spacing = [step["type"] for step in steps_of(record.get("piece_normalizer"), "piece_normalizers")]
    if spacing not in ([], ["PrefixSpace"]):
        raise NeedsLibrary(f"the piece_normalizer {', '.join(spacing)}")
    has_prefix_space, last_splits = bool(spacing), []
    if steps and steps[-1]["type"] == "ByteLevel":
        byte_level = steps.pop()
        has_prefix_space |= bool(byte_level.get("add_prefix_space"))
        last_splits = ["gpt2"] if byte_level.get("use_regex", True) else []
        if has_prefix_space and steps:
            raise NeedsLibrary("add_prefix_space after another pre-tokenizer")
    elif not record["model"].get("byte_level"):
        raise NeedsLibrary("a BPE that is not byte-level")
    match [*map(_split_of, steps), *last_splits]:
        case []:
            return "none", has_prefix_space
        case ["digits", "gpt2"]:
            return "smollm", has_prefix_space
        case [str(split)] if split != "digits":
            return split, has_prefix_space
    raise NeedsLibrary(f"the pre-tokenizer {names}, whose split is none of ours")


def _split_of(step: dict[str, Any]) -> str | None:
    """Return the split that a pre-tokenizer step performs, "digits" for single digits, or None.

    Each of our patterns matches all of a text, so keeping only the matches equals isolating them.
    """
    match step:
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern) | {"pattern": str(pattern)}}}:
            if (step.get("behavior", "Isolated"), bool(step.get("invert"))) in KEEPS_MATCHES:
                return split_with_pattern(pattern)
    return None


def _unmerged_tokens(vocabulary: JsonVocabulary, bpe: Model) -> dict[str, int]:
    """Return the tokens of the vocabulary that are neither bytes nor the result of a merge."""
    is_unmerged = np.isin(vocabulary.id_array, bpe.ids, invert=True)
    names = itertools.compress(vocabulary.model_ids, is_unmerged.tolist())
    return {name: vocabulary.model_ids[name] for name in sorted(names)}


def _whole_pieces(unmerged: dict[str, int], split: str, vocabulary: JsonVocabulary) -> dict[bytes, int]:
    """Return the unmerged tokens that `ignore_merges` can produce, by their bytes.

    A special or control token is among them only if the splitter leaves its text in one piece.
    """
    marks = {*vocabulary.special_ids, *CONTROL_NAMES}
    pieces = {}
    for name, token in unmerged.items():
        text = token_bytes(name)
        if text and (name not in marks or split_batch(Batch.of([text]), split, Scratch()).texts == 1):
            pieces[text] = token
    return pieces


# ---- A byte-level file needs these stages, which our own tokenizers do not use. ----

SPACE = ord(" ")


class _LossyTransform(Transform):
    """Decoding cannot undo it."""

    loss = Loss.NORMALIZES

    def invert(self, batch: Batch) -> Batch:
        return batch

    def chain_inverse(self, chain: Chain, batch: Batch) -> Batch:
        return batch


class NFC(_LossyTransform):
    normalizes = True

    def apply(self, batch: Batch, scratch: Scratch) -> Batch:
        return to_nfc(batch, scratch)

    def chain(self, chain: Chain, batch: Batch) -> Batch:
        stop_at_bytes(chain, batch, bytes(range(FIRST_LEAD, 256)))
        return batch


class PrefixSpace(_LossyTransform):
    """A text that starts with no space gets one. As in the library, decoding leaves it there."""

    def apply(self, batch: Batch, scratch: Scratch) -> Batch:
        starts = batch.offsets[:-1]
        needs_space = (starts < batch.offsets[1:]) & (batch.data[starts] != SPACE)
        data = np.insert(batch.data[: batch.size + PADDING], starts[needs_space], SPACE)
        return Batch(data, batch.offsets + np.pad(np.cumsum(needs_space), (1, 0)))


class ByteLevelModel(BpeModel):
    """This BPE has a list of added tokens, and its vocabulary may lack some bytes."""

    def __init__(
        self, bpe: Model, specials: Specials, added: Sequence[AddedToken], missing_bytes: bytes
    ) -> None:
        check_special_ids(bpe, specials)
        present = [byte for byte in range(256) if byte not in missing_bytes]
        alphabet = Alphabet(
            "bytes", bpe.spelling, {bpe.spelling.codes[byte]: bytes([byte]) for byte in present}
        )
        ordinary = [token for token in added if not token.special]
        super().__init__(alphabet, bpe, specials, added_texts={token.id: token.text for token in ordinary})
        self.added, self.missing_bytes = tuple(added), missing_bytes
        self.loss = Loss.MISSING_BYTES if missing_bytes else Loss.NONE
        if any(token.lstrip or token.rstrip for token in ordinary):
            self.loss |= Loss.NORMALIZES

    def encode(self, batch: Batch, pieces: Batch, bos: int | None) -> Encoded:
        """A missing byte is dropped after the split, so its neighbours in a piece may merge."""
        kept = self.keep(batch)
        return super().encode(kept, pieces if kept is batch else self.keep(pieces), bos)

    def chain_encoding(self, chain: Chain, batch: Batch) -> ChainedIds:
        stop_at_bytes(chain, batch, self.missing_bytes)
        return super().chain_encoding(chain, batch)

    def keep(self, batch: Batch) -> Batch:
        return drop_bytes(batch, self.missing_bytes)

    def normalize(self, texts: list[str]) -> list[str]:
        kept = (text.encode(errors="surrogateescape").translate(None, self.missing_bytes) for text in texts)
        return [text.decode(errors="surrogateescape") for text in kept]
