"""`SentencePieceModel` is the model stage of a SentencePiece file. It counts bytes and chooses an engine."""

import base64
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bese.display import count_of, quoted
from bese.formats.byte_table import SENTENCEPIECE_SPACE, ByteTable
from bese.tokenizers.loss import Loss
from bese.tokenizers.models.longest_match import TokenTexts
from bese.tokenizers.sentence_piece.engines import KernelEngine, LibraryEngine
from bese.tokenizers.sentence_piece.settings import FolderSettings
from bese.tokenizers.sentence_piece.vocabulary import (
    BPE,
    CONTROL,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    PieceVocabulary,
)
from bese.tokenizers.specials import Encoded, Specials, check_special_texts
from bese.tokenizers.stages import CannotChain, ChainedIds, TokenModel
from bpe_fast import Batch
from bpe_fast.chain import Chain
from bpe_fast.model import id_dtype
from bpe_fast.threads import lazy


class SentencePieceModel(TokenModel):
    """An `exact` model has no normalizer before it. It writes U+2581 and bad UTF-8 as byte pieces."""

    def __init__(
        self,
        vocabulary: PieceVocabulary,
        special_texts: Sequence[str] = (),
        exact: bool = False,
        folder: FolderSettings | None = None,
    ) -> None:
        """The special tokens take the ids after the file's. Raise ValueError with the cause."""
        self.vocabulary, self.exact, library = vocabulary, exact, vocabulary.library
        self.description = "exact sentencepiece" if exact else "sentencepiece"
        controls = {name: token for token, name in vocabulary.names_of(CONTROL, UNKNOWN).items()}
        roles = {
            role: token for role in ("bos", "eos", "pad") if (token := getattr(library, f"{role}_id")()) >= 0
        }
        size, new = len(vocabulary.names), []
        if folder:
            self.added, roles = tuple(folder.added), roles | folder.roles
            new = [token for token in folder.added if token.id >= size and not token.at_start]
            size = max([size, *(token.id + 1 for token in new)])
        if "bos" not in roles:
            roles["bos"], controls["<bos>"], size = size, size, size + 1
        check_special_texts(special_texts)
        tokens = dict(zip(special_texts, itertools.count(size))) | {t.text: t.id for t in new if t.special}
        self.specials = Specials.published(tokens, controls, **roles, unk=library.unk_id())
        self.vocab_size = size + len(special_texts)
        self._literals = self.specials.literals | {t.id: t.text.encode() for t in new if not t.special}
        if not vocabulary.byte_ids:
            self.loss |= Loss.DROPS_UNKNOWNS
        space = library.piece_to_id(SENTENCEPIECE_SPACE)
        if vocabulary.escapes and vocabulary.types[space] not in (NORMAL, USER_DEFINED):
            self.loss |= Loss.MISCOUNTS_SPACES

    def encode(self, batch: Batch, pieces: Batch, bos: int | None) -> Encoded:
        return self._engine.encode(batch, bos)

    def decode(self, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        texts = self._texts.decode(ids, offsets)
        if self.loss.defect:  # The bytes of the sign stand for a space, though the library leaves the sign.
            return Batch.of([text.replace(SENTENCEPIECE_SPACE.encode(), b" ") for text in texts.to_list()])
        return texts

    def chain_encoding(self, chain: Chain, batch: Batch) -> ChainedIds:
        return self._engine.chain(chain, batch)

    def chain_decoding(self, chain: Chain, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        if self.loss.defect:
            raise CannotChain
        return self._texts.chain(chain, ids, offsets)

    def byte_table(self, markers: bytes = b"") -> ByteTable:
        lengths = self._texts.lengths_without(markers, self._literals)
        is_boundary = [*self.specials.controls.values(), *self.vocabulary.ids_of(UNUSED), self.specials.bos]
        lengths[is_boundary] = 0
        table, spec = ByteTable.from_lengths(lengths, is_boundary), self.vocabulary.proto.normalizer_spec
        adds_prefix = (
            spec.add_dummy_prefix and not self.vocabulary.proto.trainer_spec.treat_whitespace_as_suffix
        )
        if not self.exact and (self.vocabulary.escapes or adds_prefix):
            # The challenge's table skips a leading space after a boundary, which leaves out the dummy space.
            first_characters = np.array(self.vocabulary.names, "U1")
            is_text = np.isin(self.vocabulary.types, (NORMAL, USER_DEFINED))
            table.has_leading_space[: len(is_text)] = is_text & (first_characters == self.vocabulary.space)
            table.base_bytes[table.has_leading_space] -= 1
            table.is_boundary_token[self.specials.bos] = adds_prefix or spec.remove_extra_whitespaces
            restarts = [token.id for token in self.added or () if not token.normalized]
            table.is_boundary_token[restarts] |= adds_prefix  # The text after these has a dummy space too.
        return table

    def challenge_table(self) -> ByteTable:
        columns = vars(ByteTable.from_sentencepiece(self.vocabulary.library, as_challenge=True)).values()
        table = ByteTable(*(np.pad(column, (0, self.vocab_size - len(column))) for column in columns))
        table.is_boundary_token[self.specials.bos] = self.byte_table().is_boundary_token[self.specials.bos]
        return table

    @lazy
    def challenge_miscount(self) -> str:
        names = self.vocabulary.names_of(NORMAL, USER_DEFINED).values()
        wrong = [name for name in names if SENTENCEPIECE_SPACE in name[1:] and self.vocabulary.escapes]
        if self.loss.defect or not wrong:
            return self.loss.defect
        example = quoted(wrong[0].replace(SENTENCEPIECE_SPACE, " "))
        return (
            f"it counts each space after a piece's first byte as three bytes, and the model has "
            f"{count_of(len(wrong), 'piece')} with such spaces, like {example}"
        )

    def token_lengths(self, batch: Batch, ids: np.ndarray) -> np.ndarray:
        if self.loss:
            return self._library.token_lengths(batch)
        return self._texts.lengths.take(ids)

    def true_lengths(self, ids: np.ndarray, counted: np.ndarray) -> np.ndarray:
        """Count three byte pieces that spell U+2581 as one space, or as nothing if they are the dummy."""
        if self.loss == Loss.MISCOUNTS_SPACES and len(ids) > 3:
            first, second, third = (self.vocabulary.byte_ids[byte] for byte in SENTENCEPIECE_SPACE.encode())
            spaces = np.flatnonzero((ids[1:-2] == first) & (ids[2:-1] == second) & (ids[3:] == third))
            counted[spaces + 1] = counted[spaces + 2] = 0
            adds_space = self.vocabulary.proto.normalizer_spec.add_dummy_prefix
            counted[spaces] -= adds_space & (ids[spaces] == self.specials.bos)
        return counted

    def readable_tokens(self) -> list[str]:
        pieces = self.vocabulary.pieces
        return pieces + [
            self._literals.get(token, b"").decode() for token in range(len(pieces), self.vocab_size)
        ]

    def record(self) -> dict[str, Any]:
        proto = base64.b64encode(self.vocabulary.content).decode()
        return {"model": "sentencepiece", "exact": self.exact, "proto": proto}

    @lazy
    def _engine(self) -> KernelEngine | LibraryEngine:
        vocabulary, dtype = self.vocabulary, id_dtype(self.vocab_size)
        # An unused piece merges and is then split again, which only the library does.
        if vocabulary.proto.trainer_spec.model_type == BPE and UNUSED not in vocabulary.types:
            return KernelEngine(vocabulary, self.specials.bos, dtype)
        return self._library

    @lazy
    def _library(self) -> LibraryEngine:
        return LibraryEngine(self.vocabulary, id_dtype(self.vocab_size))

    @lazy
    def _texts(self) -> TokenTexts:
        texts = self.vocabulary.texts + [b""] * (self.vocab_size - len(self.vocabulary.names))
        for token, text in self._literals.items():
            texts[token] = text
        if not self.exact:
            texts[self.vocabulary.library.unk_id()] = self.vocabulary.proto.trainer_spec.unk_surface.encode()
        return TokenTexts(texts)
