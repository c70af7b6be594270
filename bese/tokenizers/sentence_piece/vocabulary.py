"""The pieces of a .model file, and the bytes that each stands for."""

import functools
from typing import Any

import sentencepiece
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

from bese.formats.byte_table import SENTENCEPIECE_SPACE

ModelProto: Any = sentencepiece_model_pb2.ModelProto
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # the types of a piece
BPE = 2  # a type of model


class Vocabulary:
    def __init__(self, content: bytes) -> None:
        """Raise ValueError unless the library itself can load the file."""
        self.content, self.proto = content, ModelProto()
        self.library = sentencepiece.SentencePieceProcessor()
        try:
            self.library.LoadFromSerializedProto(content)
            self.proto.ParseFromString(content)
            self.names: list[str] = [piece.piece for piece in self.proto.pieces]
            "".join(self.names)  # protobuf gives bytes for a name that is not UTF-8
        except (RuntimeError, ValueError, TypeError, DecodeError):
            raise ValueError("it is not a whole SentencePiece model") from None
        self.types: list[int] = [piece.type for piece in self.proto.pieces]
        self.escapes: bool = self.proto.normalizer_spec.escape_whitespaces
        self.byte_ids = {int(name[3:5], 16): token for token, name in self.names_of(BYTE).items()}

    def names_of(self, *types: int) -> dict[int, str]:
        return {token: self.names[token] for token, kind in enumerate(self.types) if kind in types}

    def as_text(self, name: str) -> str:
        return name.replace(SENTENCEPIECE_SPACE, " ") if self.escapes else name

    def can_match(self, name: str) -> bool:
        """Return False for a piece with a plain space, where all spaces are written as U+2581."""
        return not (self.escapes and " " in name)

    @functools.cached_property
    def texts(self) -> list[bytes]:
        """Return the normalized bytes of each id. A control or unknown id has none."""
        texts = [self.as_text(name).encode() for name in self.names]
        for token in self.names_of(UNKNOWN, CONTROL):
            texts[token] = b""
        for byte, token in self.byte_ids.items():
            texts[token] = bytes([byte])
        return texts
