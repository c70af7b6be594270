"""Writing a tokenizer for other programs."""

import dataclasses

import numpy as np

from bese.errors import InputError, warn
from bese.tokenizers.base import Tokenizer
from bese.tokenizers.bpe import BpeTokenizer
from bese.tokenizers.hugging_face import write_hugging_face
from bese.tokenizers.sentence_piece import SentencePieceTokenizer
from bese.tokenizers.tiktoken_file import write_tiktoken

MAX_VOCABULARY_BYTES = 2**27  # these formats spell out every token


def convert(tokenizer: Tokenizer, target: str, source_name: str) -> bytes:
    """The content of a file for `target`: hf, tiktoken, sentencepiece or lut."""
    try:
        if target == "lut":
            return _write_lut(tokenizer, source_name)
        if target == "sentencepiece":
            return _write_sentencepiece(tokenizer)
        if not isinstance(tokenizer, BpeTokenizer):
            raise ValueError("only a byte-level BPE can be written there with the same ids")
        if tokenizer.alphabet.name != "bytes":
            raise ValueError(
                f"that format merges raw bytes, and cannot express the {tokenizer.alphabet.name} alphabet"
            )
        if tokenizer.symbol_counts.sum() > MAX_VOCABULARY_BYTES:
            raise ValueError(f"its tokens hold more than {MAX_VOCABULARY_BYTES:,} bytes in all")
        if target == "hf":
            return write_hugging_face(tokenizer)
        content = write_tiktoken(tokenizer)
    except ValueError as error:
        raise InputError(
            f"{source_name}: cannot convert it to {target}: {error}. Use the file as it is."
        ) from None
    if tokenizer.specials.tokens:
        warn(
            f"the file cannot hold special tokens. Give tiktoken special_tokens={tokenizer.specials.tokens}."
        )
    return content


def _write_lut(tokenizer: Tokenizer, source_name: str) -> bytes:
    table, most = tokenizer.byte_table(), np.iinfo(np.int16).max
    if tokenizer.defect:
        raise ValueError(f"no table can count it right: {tokenizer.defect}")
    lengths = table.base_bytes + table.has_leading_space
    if lengths.max() > most:
        raise ValueError(f"token {lengths.argmax()} has {lengths.max():,} bytes, and int16 holds {most:,}")
    return dataclasses.replace(table, base_bytes=table.base_bytes.astype(np.int16)).to_npz(
        tokenizer.description, source_name
    )


def _write_sentencepiece(tokenizer: Tokenizer) -> bytes:
    if not isinstance(tokenizer, SentencePieceTokenizer):
        raise ValueError("SentencePiece did not train it")
    if tokenizer.specials.tokens:
        raise ValueError("its special tokens are not part of the SentencePiece model")
    if tokenizer.lossless:
        warn("SentencePiece itself reads U+2581 as a space, so there the model is not quite lossless.")
    return tokenizer.proto
