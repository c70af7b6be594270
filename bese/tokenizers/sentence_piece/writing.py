"""This module writes a tokenizer as a .model that the library runs with the same ids.

Our BPE keeps its ids, and each merge becomes a piece whose score is minus its rank. The model neither
normalizes nor escapes spaces. So its pieces hold the text's own bytes, and the challenge's formula counts
them exactly.
"""

import re

import numpy as np

from bese.display import quoted
from bese.formats.byte_table import SENTENCEPIECE_SPACE
from bese.tokenizers.base import Tokenizer
from bese.tokenizers.models.bpe import BpeModel
from bese.tokenizers.sentence_piece.model import SentencePieceModel
from bese.tokenizers.sentence_piece.vocabulary import BPE, BYTE, CONTROL, NORMAL, UNKNOWN, ModelProto
from bese.tokenizers.specials import CONTROL_NAMES
from bpe_fast import Batch
from bpe_fast.encoding.ranked import model_from_ranks

LONGEST_PIECE = 7999  # The library refuses a piece of more bytes.
STEP_NAME = "<step {}>"  # A token that holds an unfinished character gets this name. No text yields it.
RESERVED = re.compile(
    b"|".join([rb"<0x[0-9A-F]{2}>", STEP_NAME.format(r"\d+").encode(), *map(str.encode, CONTROL_NAMES)])
)
FLAGS = "--model bpe --alphabet bytes --split none --whole-characters, and no --transform"


def can_be_piece(text: bytes) -> bool:
    """Return whether a token of whole characters can be a piece that the challenge's formula counts right."""
    has_bad_character = b"\0" in text or SENTENCEPIECE_SPACE.encode() in text
    return len(text) <= LONGEST_PIECE and not has_bad_character and not RESERVED.fullmatch(text)


def write_sentence_piece(tokenizer: Tokenizer) -> bytes:
    """Return the content of a .model, or raise ValueError with the cause and the remedy."""
    model = tokenizer.model
    if isinstance(model, SentencePieceModel):
        return _unwrap(tokenizer, model)
    try:
        return _write_bpe(tokenizer)
    except ValueError as error:
        raise ValueError(f"{error}. Train one with {FLAGS}") from None


def _unwrap(tokenizer: Tokenizer, model: SentencePieceModel) -> bytes:
    """Return the .model that is stored inside a SentencePiece tokenizer."""
    if model.added is not None:
        raise ValueError("a .model cannot hold the settings of its folder. Use the folder as it is")
    if tokenizer.specials.tokens:
        raise ValueError(
            "its special tokens are not part of the SentencePiece model. Train one without --special"
        )
    if tokenizer.transform == "case":
        raise ValueError(
            "a .model cannot record the case transform. Train one with --transform caseops or none"
        )
    if tokenizer.transform == "caseops":  # Its scripts count by a sidecar.
        return model.vocabulary.content
    if not model.exact and model.challenge_miscount:
        cause = model.challenge_miscount
        raise ValueError(f"the challenge's script would miscount it: {cause}. Train one with {FLAGS}")
    return plain_model_file(model)


def plain_model_file(model: SentencePieceModel) -> bytes:
    """Return the model's file. An exact one gets plain spaces, since it keeps U+2581 apart from them."""
    if not model.exact:
        return model.vocabulary.content
    proto = ModelProto.FromString(model.vocabulary.content)
    proto.normalizer_spec.escape_whitespaces = False
    for piece, text in zip(proto.pieces, model.vocabulary.pieces, strict=True):
        piece.piece = text
    return proto.SerializeToString()


def _write_bpe(tokenizer: Tokenizer) -> bytes:
    model = tokenizer.model
    if not isinstance(model, BpeModel) or model.kind != "bpe" or model.alphabet.name != "bytes":
        raise ValueError("only a BPE of bytes can be written there")
    if tokenizer.transforms:
        raise ValueError("the library would not apply its transform")
    if tokenizer.split != "none":
        raise ValueError(f"the library has no {tokenizer.split} split")
    if tokenizer.foreign_file:
        raise ValueError("its ids are another program's")
    names = {token: (name, CONTROL) for name, token in tokenizer.special_tokens.items()}
    names[tokenizer.special_tokens["<unk>"]] = "<unk>", UNKNOWN
    if model.whole_characters:
        names |= {token: (STEP_NAME.format(token), CONTROL) for token in model.character_steps()}
    texts = model.token_bytes(LONGEST_PIECE)
    for token in sorted(set(range(tokenizer.vocab_size)) - names.keys()):
        names[token] = _name_of(token, texts.get(token))
    if len({name for name, _ in names.values()}) < len(names):
        raise ValueError("two of its tokens would have the same name")
    _check_merges(model, texts)

    proto = ModelProto()
    for token, (name, kind) in sorted(names.items()):
        proto.pieces.add(piece=name, type=kind, score=-token if kind == NORMAL else 0)
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    trainer.model_type, trainer.vocab_size, trainer.byte_fallback = BPE, tokenizer.vocab_size, True
    for name in CONTROL_NAMES:
        setattr(trainer, f"{name[1:-1]}_id", tokenizer.special_tokens[name])
        setattr(trainer, f"{name[1:-1]}_piece", name)
    normalizer.name = "identity"
    normalizer.add_dummy_prefix = normalizer.remove_extra_whitespaces = normalizer.escape_whitespaces = False
    return proto.SerializeToString()


def _name_of(token: int, text: bytes | None) -> tuple[str, int]:
    if text is None:
        raise ValueError(f"token {token} is longer than the library's limit of {LONGEST_PIECE:,} bytes")
    if len(text) == 1:
        return f"<0x{text[0]:02X}>", BYTE
    try:
        name = text.decode()
    except UnicodeDecodeError:
        raise ValueError(f"token {token} holds part of a character, which no piece can") from None
    if not can_be_piece(text):
        raise ValueError(f"token {token} is {quoted(name[:40])}, which SentencePiece reads in its own way")
    return name, NORMAL


def _check_merges(model: BpeModel, texts: dict[int, bytes]) -> None:
    """Raise ValueError unless the library would apply the same merges as we do.

    The library joins any two pieces that spell a third. Trained merges agree with that, but edited ones may
    not.
    """
    byte_ids, ids = list(texts)[:256], list(texts)[256:]
    ranked = model_from_ranks(Batch.of([texts[token] for token in ids]), ids, ids, byte_ids, "none")
    if not np.array_equal(ranked.ids[ranked.merges], model.bpe.merges):
        raise ValueError("the library would join its tokens in other ways than its merges do")
