"""`PieceVocabulary` holds the pieces of a .model file, and the bytes that each stands for."""

from typing import Any

import numpy as np
import sentencepiece
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

from bese.formats.byte_table import SENTENCEPIECE_SPACE
from bpe_fast.threads import lazy

ModelProto: Any = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # the types of a piece
BPE = 2  # a type of model


class PieceVocabulary:
    def __init__(self, content: bytes) -> None:
        """Raise ValueError unless the library itself can load the file."""
        self.content, self.proto = content, ModelProto()
        self.library = sentencepiece.SentencePieceProcessor()
        try:
            self.library.LoadFromSerializedProto(content)
            self.proto.ParseFromString(content)
            self.names: list[str] = [piece.piece for piece in self.proto.pieces]
            "".join(self.names)  # This raises for a name that is not UTF-8, which protobuf gives as bytes.
        except (RuntimeError, ValueError, TypeError, DecodeError):
            raise ValueError("it is not a whole SentencePiece model") from None
        self.types = np.array([piece.type for piece in self.proto.pieces])
        if UNKNOWN not in self.types or self.library.unk_id() < 0:
            raise ValueError("it has no piece for unknown text")
        self.escapes: bool = self.proto.normalizer_spec.escape_whitespaces
        self.space = SENTENCEPIECE_SPACE if self.escapes else " "  # The names write a space like this.
        self.pieces = [name.replace(self.space, " ") for name in self.names]
        self.byte_ids = {int(name[3:5], 16): token for token, name in self.names_of(BYTE).items()}

    def ids_of(self, *types: int) -> list[int]:
        return np.flatnonzero(np.isin(self.types, types)).tolist()

    def names_of(self, *types: int) -> dict[int, str]:
        return {token: self.names[token] for token in self.ids_of(*types)}

    def matchable(self, kind: int) -> dict[int, str]:
        """Return the pieces of that type that text can match, by id.

        If the model escapes spaces, a piece with a plain space in its name never matches.
        """
        names, pieces, escapes = self.names, self.pieces, self.escapes
        return {token: pieces[token] for token in self.ids_of(kind) if not (escapes and " " in names[token])}

    @lazy
    def texts(self) -> list[bytes]:
        """Return the normalized bytes of each id. A control or unknown id has none."""
        texts = list(map(str.encode, self.pieces))
        for token in self.ids_of(UNKNOWN, CONTROL):
            texts[token] = b""
        for byte, token in self.byte_ids.items():
            texts[token] = bytes([byte])
        return texts
