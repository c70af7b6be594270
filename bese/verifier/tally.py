"""One split's running totals, as its blocks arrive and are laid beside the source."""

import hashlib
from collections import Counter

import numpy as np
from zlib_ng import zlib_ng

from bese.formats.shard import TOKEN_DTYPE
from bese.verifier.claims import SplitClaim
from bese.verifier.digests import KEPT, SOURCE, BlockDigest, decode_documents, in_range, letters_of
from bese.verifier.findings import Difference
from bese.verifier.losses import LOSS_KINDS
from bese.verifier.source import Source
from bpe_fast import Batch

DIFFERENCES_SHOWN = 3
ODD_SHARE = 0.01  # of documents: folding case changes a few letters, such as the Kelvin sign
BEFORE, AFTER = 20, 30  # bytes of an excerpt, around the first difference


class Tally:
    def __init__(self, name: str, claim: SplitClaim, may_be_cut: bool) -> None:
        self.name, self.claim, self._may_be_cut = name, claim, may_be_cut
        # From the shards alone.
        self.documents = self.counted_bytes = self.stray_ids = self.highest_id = self.table_less_sidecar = 0
        self.checksums = [0] * len(claim.stream.paths)
        self.blame: Counter[tuple[int, int, int]] = Counter()
        # From laying them beside the source.
        self.source_documents = self.source_bytes = self.kept_bytes = 0
        self.exact = self.changed = self.miscounted = self.other_text = self.with_unknowns = 0
        self._other_letters, self._shown_other_letters = 0, False
        self.losses = np.zeros(len(LOSS_KINDS), np.int64)
        self.faults: list[Difference] = []  # documents that are wrong
        self.changes: list[Difference] = []  # documents that are merely normalized
        self.joins_documents = self.ends_cut = False
        self.fingerprint = hashlib.sha256()

    @property
    def unrelated(self) -> bool:
        """Is it other text altogether, and not the source under some transform?"""
        return self._shown_other_letters or self._other_letters > ODD_SHARE * self.documents

    @property
    def in_step(self) -> bool:
        return self.documents == self.source_documents and self.claim.has_documents and not self.unrelated

    def add_block(self, digest: BlockDigest) -> None:
        self.documents += len(digest.rows) * self.claim.has_documents
        self.counted_bytes += int(digest.rows["counted"].sum())
        self.stray_ids += int(digest.stray_ids)
        self.highest_id = max(self.highest_id, digest.highest_id)
        self.table_less_sidecar += digest.table_less_sidecar
        self.blame.update(digest.blame)
        block = digest.block
        size = (block.stop - block.start) * TOKEN_DTYPE.itemsize
        self.checksums[block.shard] = zlib_ng.crc32_combine(self.checksums[block.shard], digest.crc32, size)

    def add_source(self, wanted: np.ndarray) -> None:
        self.source_documents += len(wanted)
        self.source_bytes += int(wanted["lengths"][:, SOURCE].sum())
        self.kept_bytes += int(wanted["lengths"][:, KEPT].sum())
        if self.name == "val":
            self.fingerprint.update(wanted["sha256"].tobytes())

    def compare(self, found: np.ndarray, wanted: np.ndarray, source: Source) -> None:
        """Row i of the shards against row i of the source."""
        if self._may_be_cut and found["start"][-1] + found["tokens"][-1] == self.claim.stream.tokens:
            self._allow_cut(found[-1], wanted[-1], source.text(len(found) - 1))
        # A document may follow the source, its normalized form, or the tokenizer's other reading of it.
        miscounted = (found["counted"][:, None] != wanted["lengths"]).all(axis=1) & self.claim.counts_bytes
        decodes = np.full(len(found), self.claim.tokenizer is not None)
        exact = decodes & (found["hash"] == wanted["hashes"][:, SOURCE])
        other_text = decodes & (found["hash"][:, None] != wanted["hashes"]).all(axis=1)
        changed = decodes & ~exact & (wanted["hashes"] != wanted["hashes"][:, [SOURCE]]).any(axis=1)
        self.exact += int(exact.sum())
        self.changed += int(changed.sum())
        self.losses += wanted["losses"][changed].sum(axis=0)
        self.miscounted += int(miscounted.sum())
        self.other_text += int(other_text.sum())
        self.with_unknowns += int(found["has_unknown"].sum())
        self._other_letters += int((other_text & (found["letters"] != wanted["letters"])).sum())
        for shown, flagged in (
            (self.faults, miscounted | other_text),
            (self.changes, changed),
        ):
            for row in np.flatnonzero(flagged)[: DIFFERENCES_SHOWN - len(shown)].tolist():
                shown.append(self._describe(self.source_documents + row, found[row], source.text(row)))
                if shown is self.faults and other_text[row] and not self.claim.may_miscount:
                    # The workers have hashed no letters, so these few documents speak for the rest.
                    letters = letters_of(Batch.of([self._decode(found[row]), self._kept(source.text(row))]))
                    self._shown_other_letters |= letters.text(0) != letters.text(1)
        self.add_source(wanted)

    def _decode(self, found: np.void) -> bytes:
        ids = in_range(self.claim.stream.read(found["start"], found["start"] + found["tokens"]), self.claim)
        return decode_documents(self.claim, ids, np.array([0, len(ids)])).text(0)

    def _kept(self, text: bytes) -> bytes:
        assert self.claim.tokenizer
        return self.claim.tokenizer.normalize(Batch.of([text])).text(0)

    def _allow_cut(self, found: np.void, wanted: np.void, text: bytes) -> None:
        """Other programs stop at a token budget, in the middle of a document. Compare only what is there."""
        if not self.claim.counts_bytes or found["counted"] >= wanted["lengths"].min():
            return
        if self.claim.tokenizer:
            decoded = self._decode(found)
            while decoded.endswith("\ufffd".encode()):  # part of a character
                decoded = decoded[:-3]
            if not self._kept(text).startswith(decoded):
                return
            wanted["hashes"][SOURCE if text.startswith(decoded) else KEPT :] = found["hash"]
        wanted["lengths"][:] = found["counted"]
        self.ends_cut = True

    def _describe(self, document: int, found: np.void, text: bytes) -> Difference:
        counted = int(found["counted"]) if self.claim.counts_bytes else None
        if not self.claim.tokenizer:
            return Difference(self.name, document, len(text), counted, None, _excerpt(text, 0), None)
        decoded, kept = self._decode(found), self._kept(text)
        if not self.faults:  # after the first fault, documents may no longer be in step
            self.joins_documents |= len(decoded) > len(kept) > 0 and decoded.startswith(kept)
        offset = _first_difference(text, decoded)
        excerpts = _excerpt(text, offset), _excerpt(decoded, offset)
        return Difference(
            self.name, document, len(text), counted, None if text == decoded else offset, *excerpts
        )


def _first_difference(first: bytes, second: bytes) -> int:
    shorter = min(len(first), len(second))
    differs = np.frombuffer(first, np.uint8, shorter) != np.frombuffer(second, np.uint8, shorter)
    return int(differs.argmax()) if differs.any() else shorter


def _excerpt(text: bytes, offset: int) -> str:
    return text[max(offset - BEFORE, 0) : offset + AFTER].decode(errors="backslashreplace")
