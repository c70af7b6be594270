"""A byte-level tokenizer.json needs these stages, which our own tokenizers do not use."""

from collections.abc import Sequence

import numpy as np

from bese.alphabets import Alphabet
from bese.tokenizers.added_tokens import AddedToken
from bese.tokenizers.loss import Loss
from bese.tokenizers.missing_bytes import drop_bytes, stop_at_bytes
from bese.tokenizers.models.bpe import BpeModel, check_special_ids
from bese.tokenizers.published.nfc import FIRST_LEAD, to_nfc
from bese.tokenizers.specials import Encoded, Specials
from bese.tokenizers.stages import ChainedIds, Transform
from bpe_fast import Batch, Model
from bpe_fast.batch import PADDING, Scratch
from bpe_fast.chain import Chain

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
