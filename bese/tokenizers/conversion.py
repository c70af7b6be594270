"""`convert` writes a tokenizer in another program's format, or says why that format cannot hold it."""

import dataclasses

import numpy as np

from bese.errors import InputError, warn
from bese.tokenizers.base import Tokenizer
from bese.tokenizers.models.bpe import BpeModel
from bese.tokenizers.published.byte_level import ByteLevelModel
from bese.tokenizers.published.library import LibraryModel
from bese.tokenizers.published.writing import write_rank_file, write_tokenizer_json
from bese.tokenizers.sentence_piece.writing import write_sentence_piece
from bpe_fast.split import REGEX

MAX_VOCABULARY_BYTES = 2**27  # These formats spell out every token.


def convert(tokenizer: Tokenizer, target: str, source_name: str) -> bytes:
    """Return the content of a file for `target`: hf, tiktoken, sentencepiece or lut."""
    try:
        if target == "lut":
            return _write_lut(tokenizer, source_name)
        if target == "sentencepiece":
            return write_sentence_piece(tokenizer)
        if target == "hf" and isinstance(tokenizer.model, ByteLevelModel | LibraryModel):
            return tokenizer.foreign_file or b""  # It is a tokenizer.json already.
        model = _plain_bpe(tokenizer)
        if target == "hf":
            return write_tokenizer_json(model)
        content = write_rank_file(model)
    except ValueError as error:
        remedy = "" if target == "sentencepiece" else " Use the file as it is."
        raise InputError(f"{source_name}: cannot convert it to {target}: {error}.{remedy}") from None
    if tokenizer.specials.tokens:
        warn(
            f"the file cannot hold special tokens. Give tiktoken special_tokens={tokenizer.specials.tokens}."
        )
    return content


def _plain_bpe(tokenizer: Tokenizer) -> BpeModel:
    """Return the model if a tokenizer.json or a rank file can express it. Otherwise raise ValueError."""
    model = tokenizer.model
    if not isinstance(model, BpeModel):
        raise ValueError("only a byte-level BPE can be written there with the same ids")
    if model.alphabet.name != "bytes":
        raise ValueError(
            f"that format merges raw bytes, and cannot express the {model.alphabet.name} alphabet"
        )
    if tokenizer.transforms:
        raise ValueError("that format cannot express its transform")
    if model.split.startswith(REGEX):
        raise ValueError("other libraries would read its regex split in their own ways")
    if model.missing_bytes:
        raise ValueError(f"that format needs all 256 bytes, and it lacks {len(model.missing_bytes)}")
    if not all(token.special for token in model.added or ()):
        raise ValueError("that format cannot express added tokens that are not special")
    if model.bpe.cross_words_after is not None:
        raise ValueError("that format cannot express merges that cross words")
    if model.whole_characters and model.character_steps():
        raise ValueError(
            "that format would keep part of a character as one token, where ours writes single bytes"
        )
    if model.symbol_counts.sum() > MAX_VOCABULARY_BYTES:
        raise ValueError(f"its tokens hold more than {MAX_VOCABULARY_BYTES:,} bytes in all")
    return model


def _write_lut(tokenizer: Tokenizer, source_name: str) -> bytes:
    table, most = tokenizer.byte_table(), np.iinfo(np.int16).max
    if tokenizer.loss.defect:
        raise ValueError(f"no table can count it right: {tokenizer.loss.defect}")
    if not tokenizer.table_counts_source:
        raise ValueError(
            f"no table can count the source of {tokenizer.transform}, so export writes a sidecar"
        )
    lengths = table.base_bytes + table.has_leading_space
    if lengths.max() > most:
        raise ValueError(f"token {lengths.argmax()} has {lengths.max():,} bytes, and int16 holds {most:,}")
    return dataclasses.replace(table, base_bytes=table.base_bytes.astype(np.int16)).to_npz(
        tokenizer.description, source_name
    )
