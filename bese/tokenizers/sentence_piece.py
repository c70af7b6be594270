"""SentencePiece models: other people's as they are, and our own made exact."""

import base64
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import sentencepiece

from bese.errors import InputError
from bese.formats.byte_table import SENTENCEPIECE_SPACE, ByteTable
from bese.tokenizers.base import Tokenizer
from bese.tokenizers.longest_match import Joiner
from bese.tokenizers.specials import Encoded, Specials, check_special_texts, with_bos
from bpe_fast import Batch
from bpe_fast.model import id_dtype

SPACE = SENTENCEPIECE_SPACE.encode()
# What SentencePiece would alter: its own sign for a space, and bytes that are not UTF-8.
UNSAFE = re.compile(f"([{SENTENCEPIECE_SPACE}\udc80-\udcff]+)")


class SentencePieceTokenizer(Tokenizer):
    """Gives the library's own ids. At the least, that turns U+2581 into a space, so it is never lossless."""

    lossless = False
    keeps_positions = False
    kind = "sentencepiece"

    def __init__(self, proto: bytes, special_texts: Sequence[str] = ()) -> None:
        """The special tokens take the ids after the model's. Raises ValueError with the cause."""
        self.proto = proto
        self._model = model = sentencepiece.SentencePieceProcessor()
        try:
            model.LoadFromSerializedProto(proto)
            self._names = [model.id_to_piece(token) for token in range(model.vocab_size())]
        except (RuntimeError, ValueError):
            raise ValueError("it is not a whole SentencePiece model") from None
        size = len(self._names)
        controls = {
            name: token
            for token, name in enumerate(self._names)
            if model.is_control(token) or model.is_unknown(token)
        }
        bos = model.bos_id()
        if bos < 0:
            bos = controls["<bos>"] = size
        check_special_texts(special_texts)
        tokens = dict(zip(special_texts, itertools.count(max(size, bos + 1))))
        eos, pad = (token if token >= 0 else None for token in (model.eos_id(), model.pad_id()))
        self.specials = Specials(bos, eos, pad, model.unk_id(), controls, tokens)
        self.vocab_size = max(size, bos + 1) + len(tokens)
        self.description = f"{self.kind}, {self.vocab_size:,} ids"
        self._dtype = id_dtype(self.vocab_size)
        self._byte_ids = [model.piece_to_id(f"<0x{byte:02X}>") for byte in range(256)]
        self._adds_space = model.normalize("a").startswith(SENTENCEPIECE_SPACE)
        self.drops_unknowns = not all(map(model.is_byte, self._byte_ids))
        if model.is_unknown(model.piece_to_id(SENTENCEPIECE_SPACE)):
            self.description += ", MISCOUNTS spaces"
            self.defect = (
                "the model has no piece for a lone space (U+2581), so such a space falls back to that sign's "
                "three bytes or to <unk>, and is not counted as one byte"
            )

    def decode_documents(self, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        texts = []
        for start, stop in itertools.pairwise(offsets.tolist()):
            text = b""
            for added in np.flatnonzero(ids[start:stop] >= len(self._names)) + start:
                text += self._decode(ids[start:added]) + self.specials.literals.get(int(ids[added]), b"")
                start = added + 1
            texts.append(text + self._decode(ids[start:stop]))
        return Batch.of(texts)

    def normalize(self, batch: Batch) -> Batch:
        texts = (self._model.normalize(text).replace(SPACE, b" ") for text in batch.to_list())
        return Batch.of([text.removeprefix(b" ") if self._adds_space else text for text in texts])

    def byte_table(self) -> ByteTable:
        return self._table

    def true_lengths(self, ids: np.ndarray) -> np.ndarray:
        lengths = super().true_lengths(ids)
        if self.defect and len(ids) > 3:
            first, second, third = (self._byte_ids[byte] for byte in SPACE)
            spaces = np.flatnonzero((ids[1:-2] == first) & (ids[2:-1] == second) & (ids[3:] == third))
            lengths[spaces + 1] = lengths[spaces + 2] = 0
            lengths[spaces] -= self._adds_space & (ids[spaces] == self.bos_id)
        return lengths

    def entrants_table(self, bos: int) -> ByteTable:
        return self._make_table(as_challenge=True) if self.foreign_file else super().entrants_table(bos)

    @functools.cached_property
    def _table(self) -> ByteTable:
        return self._make_table(as_challenge=False)

    def _make_table(self, as_challenge: bool) -> ByteTable:
        columns = vars(ByteTable.from_sentencepiece(self._model, as_challenge=as_challenge)).values()
        table = ByteTable(*(np.pad(column, (0, self.vocab_size - len(self._names))) for column in columns))
        for text, token in self.specials.counted.items():
            table.base_bytes[token] = len(text.encode())
        # A space after a boundary is not counted, which is wrong if the model keeps a text's own first space.
        table.is_boundary_token[self.bos_id] = self._adds_space or self._model.normalize(" a") == "a"
        return table

    def _decode(self, ids: np.ndarray) -> bytes:
        return self._model.decode(ids.tolist(), out_type=bytes) or b""

    def _encode(self, batch: Batch, bos: int | None) -> Encoded:
        lists = self._encode_texts(batch.to_list())
        offsets = np.cumsum([0, *map(len, lists)])
        return with_bos(np.fromiter(itertools.chain(*lists), self._dtype, offsets[-1]), offsets, bos)

    def _encode_texts(self, texts: list[bytes]) -> list[list[int]]:
        try:
            return self._model.encode([text.decode() for text in texts], num_threads=1)
        except UnicodeDecodeError as error:
            raise InputError(
                f"a text is not UTF-8 at byte {error.start}, which this SentencePiece model needs. Use a BPE."
            ) from None

    def _pieces(self) -> list[str]:
        pieces = [name.replace(SENTENCEPIECE_SPACE, " ") for name in self._names]
        return pieces + [""] * (self.vocab_size - len(pieces))

    def _record(self) -> dict[str, Any]:
        return {
            "model": "sentencepiece",
            "exact": self.lossless,
            "proto": base64.b64encode(self.proto).decode(),
        }


class ExactSentencePieceTokenizer(SentencePieceTokenizer):
    """A model that normalizes nothing. What the library would still alter is written as byte pieces."""

    lossless = True
    kind = "exact sentencepiece"

    def __init__(self, proto: bytes, special_texts: Sequence[str] = ()) -> None:
        super().__init__(proto, special_texts)
        probe = " A  \ufb01\t\n "
        unchanged = self._model.normalize(probe) == probe.replace(" ", SENTENCEPIECE_SPACE)
        if self.defect or not unchanged or self.drops_unknowns:
            raise ValueError("it claims to be exact, but its model normalizes text or lacks byte pieces")
        texts = dict(enumerate(piece.encode() for piece in self._pieces()))
        texts |= {token: bytes([byte]) for byte, token in enumerate(self._byte_ids)}
        texts |= dict.fromkeys(self.specials.controls.values(), b"") | self.specials.literals
        self._joiner = Joiner(list(texts.values()))

    def decode_documents(self, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        return self._joiner.decode(ids, offsets)

    def normalize(self, batch: Batch) -> Batch:
        return batch

    def byte_table(self) -> ByteTable:
        return ByteTable.from_lengths(self._joiner.lengths, self.specials.controls.values())

    def _encode_texts(self, texts: list[bytes]) -> list[list[int]]:
        cut_texts = [UNSAFE.split(text.decode(errors="surrogateescape")) for text in texts]
        encoded = iter(
            self._model.encode([safe for parts in cut_texts for safe in parts[::2]], num_threads=1)
        )
        lists = []
        for parts in cut_texts:
            ids = next(encoded)
            for unsafe in parts[1::2]:
                ids += [self._byte_ids[byte] for byte in unsafe.encode(errors="surrogateescape")]
                ids += next(encoded)
            lists.append(ids)
        return lists
