"""One split's running totals, as its blocks arrive and are laid beside the source."""

import hashlib
from collections import Counter

import numpy as np
from zlib_ng import zlib_ng

from bese.formats.shard import TOKEN_DTYPE
from bese.verifier.claims import SplitClaim
from bese.verifier.digests import BlockDigest, decode_documents, in_range
from bese.verifier.losses import LOSS_KINDS
from bese.verifier.report import Difference
from bese.verifier.source import Source
from bpe_fast import Batch

DIFFERENCES_SHOWN = 3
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
        self.exact = self.miscounted = self.other_text = self.with_unknowns = 0
        self.losses = np.zeros(len(LOSS_KINDS), np.int64)
        self.faults: list[Difference] = []  # documents that are wrong
        self.changes: list[Difference] = []  # documents that are merely normalized
        self.joins_documents = self.ends_cut = False
        self.fingerprint = hashlib.sha256()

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
        self.source_bytes += int(wanted["length"].sum())
        self.kept_bytes += int(wanted["kept_length"].sum())
        if self.name == "val":
            self.fingerprint.update(wanted["sha256"].tobytes())

    def compare(self, found: np.ndarray, wanted: np.ndarray, source: Source) -> None:
        """Row i of the shards against row i of the source."""
        if self._may_be_cut and found["start"][-1] + found["tokens"][-1] == self.claim.stream.tokens:
            self._allow_cut(found[-1], wanted[-1], source.text(len(found) - 1))
        miscounted = (found["counted"] != wanted["length"]) & (found["counted"] != wanted["kept_length"])
        miscounted &= self.claim.counts_bytes
        exact = found["hash"] == wanted["hash"]
        other_text = ~exact & (found["hash"] != wanted["kept_hash"]) & ~found["has_unknown"]
        if not self.claim.tokenizer:
            exact = other_text = np.zeros(len(found), bool)
        elif self.claim.tokenizer.loses_only_unknowns and not self.claim.tokenizer.specials.tokens:
            # Its normalization already says where <unk> goes.
            other_text = ~exact & (found["hash"] != wanted["kept_hash"])
        self.exact += int(exact.sum())
        self.losses += wanted["losses"][~exact].sum(axis=0)
        self.miscounted += int(miscounted.sum())
        self.other_text += int(other_text.sum())
        self.with_unknowns += int(found["has_unknown"].sum())
        for shown, flagged in (
            (self.faults, miscounted | other_text),
            (self.changes, ~exact & bool(self.claim.tokenizer)),
        ):
            for row in np.flatnonzero(flagged)[: DIFFERENCES_SHOWN - len(shown)].tolist():
                shown.append(self._describe(self.source_documents + row, found[row], source.text(row)))
        self.add_source(wanted)

    def _decode(self, found: np.void) -> bytes:
        ids = in_range(self.claim.stream.read(found["start"], found["start"] + found["tokens"]), self.claim)
        return decode_documents(self.claim, ids, np.array([0, len(ids)])).text(0)

    def _kept(self, text: bytes) -> bytes:
        assert self.claim.tokenizer
        return self.claim.tokenizer.normalize(Batch.of([text])).text(0)

    def _allow_cut(self, found: np.void, wanted: np.void, text: bytes) -> None:
        """Other programs stop at a token budget, in the middle of a document. Compare only what is there."""
        if not self.claim.counts_bytes or found["counted"] >= min(wanted["length"], wanted["kept_length"]):
            return
        if self.claim.tokenizer:
            decoded = self._decode(found)
            while decoded.endswith("\ufffd".encode()):  # part of a character
                decoded = decoded[:-3]
            if not self._kept(text).startswith(decoded):
                return
            wanted["kept_hash"] = found["hash"]
            if text.startswith(decoded):
                wanted["hash"] = found["hash"]
        wanted["length"] = wanted["kept_length"] = found["counted"]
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
