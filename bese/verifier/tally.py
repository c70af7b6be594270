"""A tally keeps one split's totals, as its blocks arrive and are compared with the source."""

import hashlib
import re
import unicodedata
from collections import Counter

import numpy as np
from zlib_ng import zlib_ng

from bese.verifier.claims import SplitClaim
from bese.verifier.findings import Difference
from bese.verifier.losses import LOSS_KINDS
from bese.verifier.shard_digests import Blames, BlockDigest, decode_documents
from bese.verifier.source import Source
from bese.verifier.source_digests import KEPT, SOURCE, letters_of
from bpe_fast import Batch

DIFFERENCES_SHOWN = 3
ODD_SHARE = 0.01  # of documents: folding case changes a few letters, such as the Kelvin sign
BEFORE, AFTER = 20, 30  # bytes of an excerpt, around the first difference
# White space, and what SentencePiece's usual normalization drops or turns into a space.
BLANKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f\u200b-\u200f\u2581\ufeff\ufffd]*")


class Tally:
    def __init__(self, name: str, claim: SplitClaim, may_be_cut: bool) -> None:
        self.name, self.claim, self._may_be_cut = name, claim, may_be_cut
        self.has_documents = claim.has_documents  # The source may show those of unmarked shards.
        # These come from the shards alone.
        self.documents = self.counted_bytes = self.bytes_by_table = self.bytes_by_sidecar = 0
        self.stray_ids = self.highest_id = self.unknown_tokens = 0
        self.checksums = [0] * len(claim.stream.files)
        self.blame: Blames = Counter()
        # These come from laying the shards beside the source. Most count documents.
        self.source_documents = self.exact = self.changed = self.miscounted = self.other_text = 0
        self.source_lengths = np.zeros(3, np.int64)  # in each of the source's forms
        self.miscounted_without_unknowns = self.miscounted_by_sidecar = self.dropped_bytes = 0
        self.trimmed = self.trimmed_bytes = 0  # white space at a document's ends that a sidecar leaves out
        self._other_letters, self._shown_other_letters = 0, False
        self._shown_case_folded: list[bool] = []
        self.losses = np.zeros(len(LOSS_KINDS), np.int64)
        self.faults: list[Difference] = []  # documents that are wrong
        self.changes: list[Difference] = []  # documents that are merely normalized
        self.joins_documents = self.ends_cut = False
        self.other_text_from: int | None = None  # in unmarked shards, the first document with other text
        self.has_total = False  # Unmarked shards were compared with a known part of the source, as a whole.
        self.fingerprint = hashlib.sha256()

    @property
    def source_bytes(self) -> int:
        return int(self.source_lengths[SOURCE])

    @property
    def kept_bytes(self) -> int:
        return int(self.source_lengths[KEPT])

    @property
    def true_bytes(self) -> int:
        """Return the bytes that the tokens spell. With a sidecar or no tokenizer, the count must serve."""
        if self.claim.counts_by_sidecar:
            return self.counted_bytes
        return self.counted_bytes - self.excess_bytes

    @property
    def excess_bytes(self) -> int:
        """Return how many more bytes are counted than the tokens spell."""
        return sum((claimed - true) * count for (_, claimed, true), count in self.blame.items())

    @property
    def is_compared_by_total(self) -> bool:
        return self.claim.unmarked and not self.has_documents

    @property
    def is_case_folded(self) -> bool:
        """Return True if the first documents with other text are the source without its capitals."""
        return bool(self._shown_case_folded) and all(self._shown_case_folded)

    @property
    def unrelated(self) -> bool:
        """Return True if the shards hold other text altogether, and not the source under some transform."""
        if self.is_case_folded:  # Folding turns a few letters outside ASCII into letters within it.
            return False
        return self._shown_other_letters or self._other_letters > ODD_SHARE * self.documents

    @property
    def in_step(self) -> bool:
        return self.documents == self.source_documents and self.has_documents and not self.unrelated

    def add_block(self, digest: BlockDigest) -> None:
        rows = digest.rows
        self.documents += len(rows) * self.claim.has_documents
        self.counted_bytes += int(rows["counted"].sum())
        self.bytes_by_table += int(rows["by_table"].sum())
        self.bytes_by_sidecar += int(rows["by_sidecar"].sum())
        self.unknown_tokens += int(rows["unknowns"].sum())
        self.stray_ids += digest.stray_ids
        self.highest_id = max(self.highest_id, digest.highest_id)
        self.blame.update(digest.blame)
        size = digest.tokens * self.claim.stream.dtype.itemsize
        self.checksums[digest.shard] = zlib_ng.crc32_combine(self.checksums[digest.shard], digest.crc32, size)

    def add_source(self, wanted: np.ndarray) -> None:
        self.source_documents += len(wanted)
        self.source_lengths += wanted["lengths"].sum(axis=0)
        self.dropped_bytes += int(wanted["dropped"].sum())
        if self.name == "val":
            self.fingerprint.update(wanted["sha256"].tobytes())

    def compare(self, found: np.ndarray, wanted: np.ndarray, source: Source) -> None:
        """Hold each row of the shards against the same row of the source."""
        if self._may_be_cut and found["start"][-1] + found["tokens"][-1] == self.claim.stream.tokens:
            self._allow_cut(found[-1], wanted[-1], source.text(len(found) - 1))
        # A document may follow the source, its normalized form, or the tokenizer's other reading of it.
        miscounted = (found["counted"][:, None] != wanted["lengths"]).all(axis=1) & self.claim.counts_bytes
        if self.claim.sidecar:
            wrong_sidecar = self._check_sidecar(found["by_sidecar"], wanted["lengths"], source)
            miscounted = wrong_sidecar if self.claim.counts_by_sidecar else miscounted
        decodes = np.full(len(found), self.claim.tokenizer is not None)
        exact = decodes & (found["hash"] == wanted["hashes"][:, SOURCE])
        other_text = decodes & (found["hash"][:, None] != wanted["hashes"]).all(axis=1)
        changed = decodes & ~exact & (wanted["hashes"] != wanted["hashes"][:, [SOURCE]]).any(axis=1)
        self.exact += int(exact.sum())
        self.changed += int(changed.sum())
        self.losses += wanted["losses"][changed].sum(axis=0)
        self.miscounted += int(miscounted.sum())
        self.other_text += int(other_text.sum())
        self.miscounted_without_unknowns += int((miscounted & (found["unknowns"] == 0)).sum())
        self._other_letters += int((other_text & (found["letters"] != wanted["letters"])).sum())
        for shown, flagged in (
            (self.faults, miscounted | other_text),
            (self.changes, changed),
        ):
            for row in np.flatnonzero(flagged)[: DIFFERENCES_SHOWN - len(shown)].tolist():
                shown.append(self._describe(self.source_documents + row, found[row], source.text(row)))
                if shown is self.faults and other_text[row]:
                    self._examine_other_text(self._decode(found[row]), self._kept(source.text(row)))
        self.add_source(wanted)

    def _check_sidecar(self, counted: np.ndarray, lengths: np.ndarray, source: Source) -> np.ndarray:
        """Return which documents the sidecar miscounts. It may leave out the white space at their ends."""
        wrong = (counted[:, None] != lengths).all(axis=1)
        shortfall = lengths[:, SOURCE] - counted
        for row in np.flatnonzero(shortfall > 0).tolist():
            if shortfall[row] <= _blank_bytes_at_ends(source.text(row)):
                wrong[row] = False
                self.trimmed += 1
                self.trimmed_bytes += int(shortfall[row])
        self.miscounted_by_sidecar += int(wrong.sum())
        return wrong

    def _examine_other_text(self, decoded: bytes, kept: bytes) -> None:
        """These few documents speak for the rest where the workers have hashed no letters."""
        self._shown_case_folded.append(decoded == decoded.lower() and _fold_case(decoded) == _fold_case(kept))
        if not self.claim.may_miscount:
            letters = letters_of(Batch.of([decoded, kept]))
            self._shown_other_letters |= letters.text(0) != letters.text(1)

    def _decode(self, found: np.void) -> bytes:
        ids = self.claim.stream.read(found["start"], found["start"] + found["tokens"])
        return decode_documents(self.claim, ids, np.array([0, len(ids)])).text(0)

    def _kept(self, text: bytes) -> bytes:
        assert self.claim.tokenizer
        return self.claim.tokenizer.normalize(Batch.of([text])).text(0)

    def _allow_cut(self, found: np.void, wanted: np.void, text: bytes) -> None:
        """Other programs stop at a token budget, in the middle of a document. Compare only what is there."""
        is_short = self.claim.counts_bytes and found["counted"] < wanted["lengths"].min()
        if self.claim.tokenizer and found["hash"] not in wanted["hashes"]:
            decoded = self._decode(found)
            while decoded.endswith("\ufffd".encode()):  # part of a character
                decoded = decoded[:-3]
            if not self._kept(text).startswith(decoded):
                return
            wanted["hashes"][SOURCE if text.startswith(decoded) else KEPT :] = found["hash"]
            wanted["lengths"][:] = found["counted"] if is_short else len(decoded)
            self.ends_cut = True
        elif is_short and not self.claim.tokenizer:
            wanted["lengths"][:] = found["counted"]
            self.ends_cut = True

    def _describe(self, document: int, found: np.void, text: bytes) -> Difference:
        counted = int(found["counted"]) if self.claim.counts_bytes else None
        if not self.claim.tokenizer:
            return Difference(self.name, document, len(text), counted, None, _excerpt(text, 0), None)
        decoded, kept = self._decode(found), self._kept(text)
        if not self.faults:  # after the first fault, documents may no longer be in step
            self.joins_documents |= len(decoded) > len(kept) > 0 and decoded.startswith(kept)
        offset = first_difference(np.frombuffer(text, np.uint8), np.frombuffer(decoded, np.uint8))
        excerpts = _excerpt(text, offset), _excerpt(decoded, offset)
        return Difference(
            self.name, document, len(text), counted, None if text == decoded else offset, *excerpts
        )


def first_difference(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of what both arrays begin with."""
    shorter = min(len(first), len(second))
    differs = first[:shorter] != second[:shorter]
    return int(differs.argmax()) if differs.any() else shorter


def _blank_bytes_at_ends(text: bytes) -> int:
    characters = text.decode(errors="surrogateescape")
    ends = (BLANKS.match(side) for side in (characters, characters[::-1]))
    return sum(len(blanks[0].encode()) for blanks in ends if blanks)


def _fold_case(text: bytes) -> str:
    return unicodedata.normalize("NFKC", text.decode(errors="replace")).casefold()


def _excerpt(text: bytes, offset: int) -> str:
    return text[max(offset - BEFORE, 0) : offset + AFTER].decode(errors="backslashreplace")
