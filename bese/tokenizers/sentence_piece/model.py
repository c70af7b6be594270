"""`SentencePieceModel` is the model stage of a SentencePiece file. It counts bytes and chooses an engine."""

import base64
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import sentencepiece

from bese.display import count_of, quoted
from bese.formats.byte_table import SENTENCEPIECE_SPACE, ByteTable
from bese.tokenizers.loss import Loss
from bese.tokenizers.models.longest_match import TokenTexts
from bese.tokenizers.sentence_piece.settings import FolderSettings
from bese.tokenizers.sentence_piece.vocabulary import (
    BPE,
    CONTROL,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    ModelProto,
    PieceVocabulary,
)
from bese.tokenizers.specials import Encoded, Specials, check_special_texts, with_bos
from bese.tokenizers.stages import CannotChain, ChainedIds, TokenModel
from bpe_fast import Batch, Encoder
from bpe_fast.batch import PADDING
from bpe_fast.chain import Chain, one_text
from bpe_fast.encoding.fallback import Fallback
from bpe_fast.encoding.ranked import BYTES, model_from_ranks
from bpe_fast.intrinsics import get, store_word
from bpe_fast.jit import helper, kernel
from bpe_fast.model import id_dtype
from bpe_fast.threads import lazy
from bpe_fast.trie import Trie, longest_match, make_trie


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
    def _engine(self) -> "KernelEngine | LibraryEngine":
        vocabulary, dtype = self.vocabulary, id_dtype(self.vocab_size)
        # An unused piece merges and is then split again, which only the library does.
        if vocabulary.proto.trainer_spec.model_type == BPE and UNUSED not in vocabulary.types:
            return KernelEngine(vocabulary, self.specials.bos, dtype)
        return self._library

    @lazy
    def _library(self) -> "LibraryEngine":
        return LibraryEngine(self.vocabulary, id_dtype(self.vocab_size))

    @lazy
    def _texts(self) -> TokenTexts:
        texts = self.vocabulary.texts + [b""] * (self.vocab_size - len(self.vocabulary.names))
        for token, text in self._literals.items():
            texts[token] = text
        if not self.exact:
            texts[self.vocabulary.library.unk_id()] = self.vocabulary.proto.trainer_spec.unk_surface.encode()
        return TokenTexts(texts)


# ---- An engine turns normalized text into ids. Our kernels run a BPE, and the library any other. ----

# In a text that was not normalized, the library would alter its sign for a space, and any bad UTF-8.
UNSAFE = re.compile(f"([{SENTENCEPIECE_SPACE}\udc80-\udcff]+)")
CODE_BYTES = 4


class KernelEngine:
    """This engine runs SentencePiece's BPE as a BPE of bytes, whose first merges build the characters.

    Those first merges are called steps. A user-defined symbol never merges, so it acts as a character that no
    other piece holds. A symbol of several characters is first replaced by a code that is not valid UTF-8. A
    token that is not a piece in the end falls back to its bytes.
    """

    def __init__(self, vocabulary: PieceVocabulary, bos: int, dtype: np.dtype) -> None:
        symbols, pieces = _pieces_that_text_can_reach(vocabulary)
        long_symbols = {token: text.encode() for token, text in symbols.items() if len(text) > 1}
        self._symbols = make_trie([*long_symbols.values()], [*long_symbols]) if long_symbols else None
        merged = [token for token, text in pieces.items() if len(text) > 1]
        ids = {text.encode(): token for token, text in (pieces | symbols).items() if len(text) == 1}
        ids |= {_code(token).to_bytes(CODE_BYTES, "little"): token for token in long_symbols}
        characters = {*ids, *map(str.encode, set("".join(pieces.values())))}
        steps = sorted({text[:length] for text in characters for length in range(2, len(text) + 1)})

        # Tokens are numbered as bytes, then steps, then pieces, then BOS. Steps come before all scores.
        scores = np.array([piece.score for piece in vocabulary.proto.pieces])[merged]
        ranks = np.concatenate([np.arange(-len(steps), 0), np.unique(-scores, return_inverse=True)[1]])
        tokens = Batch.of([*steps, *(vocabulary.texts[token] for token in merged)])
        self._bos = BYTES + tokens.texts
        model = model_from_ranks(tokens, ranks, np.arange(BYTES, self._bos), np.arange(BYTES), "none")
        self._encoder = Encoder(model, self._bos + 1)

        unknown, byte_ids, spellings = vocabulary.library.unk_id(), vocabulary.byte_ids, {}
        short = [*(bytes([byte]) for byte in range(BYTES)), *steps]
        for token, text in enumerate(short):
            if byte_ids and text not in ids:
                written = SENTENCEPIECE_SPACE.encode() if text == b" " and vocabulary.escapes else text
                spellings[token] = [byte_ids[byte] for byte in written]
        final_ids = np.array([*(ids.get(text, unknown) for text in short), *merged, bos], dtype)
        self._fallback = Fallback(final_ids, spellings, -1 if byte_ids else unknown)

    def encode(self, batch: Batch, bos: int | None) -> Encoded:
        if self._symbols:
            coded = Batch(np.empty(2 * batch.size + PADDING, np.uint8), np.zeros_like(batch.offsets))
            _replace_symbols(self._symbols, batch, coded)
            batch = coded
        return self._fallback.apply(*self._encoder.encode(batch, None if bos is None else self._bos))

    def chain(self, chain: Chain, batch: Batch) -> ChainedIds:
        if self._symbols:
            coded = one_text(2 * len(batch.data))
            chain.add(_replace_symbols, self._symbols, batch, coded)
            batch = coded
        return *self._fallback.chain(chain, *self._encoder.chain(chain, batch)), None


class LibraryEngine:
    """This engine gives the library a copy of the model without its normalizer, which we have run."""

    def __init__(self, vocabulary: PieceVocabulary, dtype: np.dtype) -> None:
        proto = ModelProto(pieces=vocabulary.proto.pieces, trainer_spec=vocabulary.proto.trainer_spec)
        spec = proto.normalizer_spec
        spec.add_dummy_prefix = spec.remove_extra_whitespaces = False
        spec.escape_whitespaces = vocabulary.escapes
        for token in vocabulary.names_of(USER_DEFINED).keys() - vocabulary.matchable(USER_DEFINED).keys():
            proto.pieces[token].type = CONTROL  # Only the normalizer could match this symbol.
        self._library = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
        self._vocabulary, self._dtype = vocabulary, dtype

    def encode(self, batch: Batch, bos: int | None) -> Encoded:
        lists = [self._encode_text(text.decode(errors="surrogateescape")) for text in batch.to_list()]
        offsets = np.cumsum([0, *map(len, lists)])
        return with_bos(np.fromiter(itertools.chain(*lists), self._dtype, offsets[-1]), offsets, bos)

    def chain(self, chain: Chain, batch: Batch) -> ChainedIds:
        return *batch, lambda text: self._encode_text(text.decode(errors="surrogateescape"))

    def token_lengths(self, batch: Batch) -> np.ndarray:
        """Return each token's length, with 0 for BOS. Unlike an id, this also tells an <unk>'s length."""
        lengths = []
        for text in batch.to_list():
            spans = self._library.encode_as_offset_mapping(text)["offsets"]
            lengths += [0, *(stop - start for start, stop in spans)]
        return np.array(lengths, np.int64)

    def _encode_text(self, text: str) -> list[int]:
        if not (self._vocabulary.escapes and self._vocabulary.byte_ids):
            return self._library.encode(text)
        ids: list[int] = []
        for number, part in enumerate(UNSAFE.split(text)):
            if number % 2:  # `split` puts the matches at the odd places.
                ids += [self._vocabulary.byte_ids[byte] for byte in part.encode(errors="surrogateescape")]
            else:
                ids += self._library.encode(part)
        return ids


def _pieces_that_text_can_reach(vocabulary: PieceVocabulary) -> tuple[dict[int, str], dict[int, str]]:
    """Return the user-defined symbols and the normal pieces, by id."""
    symbols, pieces = vocabulary.matchable(USER_DEFINED), vocabulary.matchable(NORMAL)
    if single := {text for text in symbols.values() if len(text) == 1}:
        pieces = {token: text for token, text in pieces.items() if single.isdisjoint(text)}
    return symbols, pieces


@helper
def _code(token: int) -> int:
    """Return four bytes, of which the first starts no character and the others hold the id."""
    return 0x808080FF | (token >> 14 & 0x7F) << 8 | (token >> 7 & 0x7F) << 16 | (token & 0x7F) << 24


@kernel
def _replace_symbols(symbols: Trie, batch: Batch, out: Batch) -> None:
    size = 0
    for text in range(len(batch.offsets) - 1):
        at, stop = batch.offsets[text], batch.offsets[text + 1]
        while at < stop:
            token, end = longest_match(symbols, batch.data, at, stop)
            store_word(out.data, size, _code(token) if token >= 0 else get(batch.data, at))
            at, size = end, size + (CODE_BYTES if token >= 0 else 1)
        out.offsets[text + 1] = size
