"""`convert` writes a tokenizer in another program's format, or says why that format cannot hold it."""

import dataclasses
import json
from typing import Any

import numpy as np

from bese.errors import InputError, warn
from bese.tokenizers.base import Tokenizer
from bese.tokenizers.models.bpe import BpeModel
from bese.tokenizers.published.library import LibraryModel
from bese.tokenizers.published.tokenizer_json import ByteLevelModel
from bese.tokenizers.published.vocabulary import FLAGS
from bese.tokenizers.published.writing import write_rank_file, write_tokenizer_json
from bpe_fast import Batch
from bpe_fast.split import REGEX

MAX_VOCABULARY_BYTES = 2**27  # These formats spell out every token.
UNSPACED_TEXT = b"(a)(b)-c/d"


def convert(tokenizer: Tokenizer, target: str, source_name: str) -> bytes:
    """Return the content of a file for `target`: hf, tiktoken, sentencepiece or lut."""
    from bese.tokenizers.sentence_piece.writing import write_sentence_piece  # protobuf is slow to import

    try:
        if target == "lut":
            return _write_lut(tokenizer, source_name)
        if target == "sentencepiece":
            return write_sentence_piece(tokenizer)
        if target == "hf":
            return as_tokenizer_json(tokenizer)
        content = write_rank_file(_plain_bpe(tokenizer))
    except ValueError as error:
        remedy = "" if target == "sentencepiece" else " Use the file as it is."
        raise InputError(f"{source_name}: cannot convert it to {target}: {error}.{remedy}") from None
    if tokenizer.specials.tokens:
        warn(
            f"the file cannot hold special tokens. Give tiktoken special_tokens={tokenizer.specials.tokens}."
        )
    return content


def convert_to_folder(tokenizer: Tokenizer, source_name: str) -> dict[str, bytes]:
    """Return the files of a folder for transformers' AutoTokenizer, by name."""
    from bese.tokenizers.sentence_piece.writing import SentencePieceModel, plain_model_file

    model, specials = tokenizer.model, tokenizer.specials
    texts = {token: text for text, token in specials.ids.items()}
    roles = {"bos": specials.bos, "eos": specials.eos, "unk": specials.unk, "pad": specials.pad}
    if specials.pad is None:  # transformers cannot pad without one, and the attention mask hides it anyway.
        roles["pad"] = specials.bos if specials.eos is None else specials.eos
    settings: dict[str, Any] = {
        f"{role}_token": texts[token] for role, token in roles.items() if token in texts
    }
    listed = specials.tokens | {texts[token]: token for token in roles.values() if token in texts}
    flags = {token.id: {flag: getattr(token, flag) for flag in FLAGS} for token in model.added or ()}
    settings["added_tokens_decoder"] = {
        str(token): {"content": text, **flags.get(token, {"normalized": False}), "special": True}
        for text, token in listed.items()
    }
    settings["clean_up_tokenization_spaces"] = False
    try:
        if not isinstance(model, SentencePieceModel):
            files, kind = {"tokenizer.json": as_tokenizer_json(tokenizer)}, "PreTrainedTokenizerFast"
        elif tokenizer.transform != "none":
            raise ValueError(f"only we have the {tokenizer.transform} transform")
        elif model.added is not None:
            raise ValueError("it came from such a folder")
        else:
            files, kind = {"tokenizer.model": plain_model_file(model)}, "SentencePieceBackend"
    except ValueError as error:
        raise InputError(
            f"{source_name}: cannot convert it to transformers: {error}. Use it as it is."
        ) from None
    config = json.dumps({"tokenizer_class": kind} | settings, indent=2, ensure_ascii=False)
    return files | {"tokenizer_config.json": config.encode()}


def as_tokenizer_json(tokenizer: Tokenizer) -> bytes:
    """Return a file that Hugging Face's library runs with the same ids. Raise ValueError with the cause."""
    if isinstance(tokenizer.model, ByteLevelModel | LibraryModel) and tokenizer.foreign_file:
        if tokenizer.foreign_options:
            raise ValueError("it has the special ids of bese 0.1, which its own library does not give")
        return tokenizer.foreign_file
    return write_tokenizer_json(_plain_bpe(tokenizer))


def _plain_bpe(tokenizer: Tokenizer) -> BpeModel:
    """Return the model if a tokenizer.json or a rank file can express it. Otherwise raise ValueError."""
    model = tokenizer.model
    if not isinstance(model, BpeModel):
        raise ValueError(f"that format cannot give the ids of its model ({model.description})")
    if model.alphabet.name != "bytes":
        raise ValueError(
            f"that format merges raw bytes, and cannot express its alphabet ({model.alphabet.name})"
        )
    if tokenizer.transforms:
        raise ValueError(
            f"that format cannot express its {tokenizer.transform.replace('none', 'normalizing')} transform"
        )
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
    ids, _ = tokenizer.encode_documents(Batch.of([UNSPACED_TEXT]))
    if table.target_bytes(ids[:-1], ids[1:]).sum() > len(UNSPACED_TEXT) + 1:  # One space may open a text.
        raise ValueError("a table would count spaces that its decoder adds, so export writes a sidecar")
    lengths = table.base_bytes + table.has_leading_space
    if lengths.max() > most:
        raise ValueError(f"token {lengths.argmax()} has {lengths.max():,} bytes, and int16 holds {most:,}")
    return dataclasses.replace(table, base_bytes=table.base_bytes.astype(np.int16)).to_npz(
        tokenizer.description, source_name
    )
