"""`SplitStats` keeps one split's totals, as its blocks arrive and are compared with the source."""

import hashlib
from collections import Counter

import numpy as np
from zlib_ng import zlib_ng

from bese.verifier.inputs import SplitInputs
from bese.verifier.losses import LOSS_KINDS
from bese.verifier.report import Difference
from bese.verifier.shard_digests import BlockDigest, WrongLengths, decode_documents
from bese.verifier.source import Source
from bese.verifier.source_digests import (
    NORMALIZED,
    SOURCE,
    blank_bytes_at_ends,
    excerpt,
    first_difference,
    fold_case,
    letters_of,
)
from bpe_fast import Batch

DIFFERENCES_SHOWN = 3
MAX_OTHER_LETTERS_SHARE = 0.01  # Case folding changes a few letters, such as the Kelvin sign.


class SplitStats:
    def __init__(self, name: str, split: SplitInputs, may_be_cut: bool) -> None:
        self.name, self.split, self._may_be_cut = name, split, may_be_cut
        self.has_documents = split.has_documents  # The source may show those of unmarked shards.
        # These come from the shards alone.
        self.documents = self.counted_bytes = self.bytes_by_table = self.bytes_by_sidecar = 0
        self.ids_out_of_range = self.highest_id = self.unknown_tokens = 0
        self.checksums = [0] * len(split.stream.files)
        self.blame: WrongLengths = Counter()
        self.leaked_by_shards: set[int] = set()  # validation documents
        # These come from the source alone.
        self.leaked_by_source: set[int] = set()
        self.source_documents = self.dropped_bytes = 0
        self.normalized_documents = 0  # The tokenizer's normalization changes these.
        self.source_lengths = np.zeros(3, np.int64)  # in each of the source's three forms
        self.fingerprint = hashlib.sha256()
        # These count the compared documents of each kind.
        self.exact = 0  # They decode to the source.
        self.changed = 0  # They do not, and the tokenizer's normalization changes them.
        self.other_text = 0  # They decode to none of the source's forms.
        self.miscounted = self.miscounted_without_unknowns = self.miscounted_by_sidecar = 0
        self.one_byte_over = 0
        self.trimmed = self.trimmed_bytes = 0  # A sidecar leaves out the white space at their ends.
        self._other_letters = 0  # Even their letters and digits are not the source's.
        self.losses = np.zeros(len(LOSS_KINDS), np.int64)  # in bytes
        # The first few documents that differ are examined more closely.
        self.wrong_examples: list[Difference] = []
        self.normalized_examples: list[Difference] = []
        self._example_has_other_letters = False
        self._examples_case_folded: list[bool] = []
        self.joins_documents = False  # One of them runs on into the next document.
        self.ends_cut = False  # The last document is cut short.
        # These apply to unmarked shards.
        self.other_text_from: int | None = None  # the first document with other text
        self.has_total = False  # Their total was compared with a known part of the source.

    @property
    def source_bytes(self) -> int:
        return int(self.source_lengths[SOURCE])

    @property
    def normalized_bytes(self) -> int:
        return int(self.source_lengths[NORMALIZED])

    @property
    def true_bytes(self) -> int:
        """Return the bytes that the tokens spell. With a sidecar or no tokenizer, the count must serve."""
        if self.split.counts_by_sidecar:
            return self.counted_bytes
        return self.counted_bytes - self.excess_bytes

    @property
    def excess_bytes(self) -> int:
        """Return how many more bytes are counted than the tokens spell."""
        return sum((claimed - true) * count for (_, claimed, true), count in self.blame.items())

    @property
    def is_compared_by_total(self) -> bool:
        return self.split.unmarked and not self.has_documents

    @property
    def is_case_folded(self) -> bool:
        """Return True if the first documents with other text are the source without its capitals."""
        return bool(self._examples_case_folded) and all(self._examples_case_folded)

    @property
    def is_other_corpus(self) -> bool:
        """Return True if the shards hold other text altogether, and not the source under some transform."""
        if self.is_case_folded:  # Folding turns a few letters outside ASCII into letters within it.
            return False
        return (
            self._example_has_other_letters or self._other_letters > MAX_OTHER_LETTERS_SHARE * self.documents
        )

    @property
    def is_aligned(self) -> bool:
        """Return True if each document of the shards was compared with its own source document."""
        return self.documents == self.source_documents and self.has_documents and not self.is_other_corpus

    def add_block(self, digest: BlockDigest) -> None:
        rows = digest.rows
        if self.split.has_documents:
            self.documents += len(rows)
        self.counted_bytes += int(rows["counted"].sum())
        self.bytes_by_table += int(rows["by_table"].sum())
        self.bytes_by_sidecar += int(rows["by_sidecar"].sum())
        self.unknown_tokens += int(rows["unknowns"].sum())
        self.ids_out_of_range += digest.ids_out_of_range
        self.highest_id = max(self.highest_id, digest.highest_id)
        self.blame.update(digest.blame)
        self.leaked_by_shards.update(digest.leaked.tolist())
        size = digest.tokens * self.split.stream.dtype.itemsize
        self.checksums[digest.shard] = zlib_ng.crc32_combine(self.checksums[digest.shard], digest.crc32, size)

    def add_source(self, source_rows: np.ndarray) -> None:
        self.source_documents += len(source_rows)
        self.source_lengths += source_rows["lengths"].sum(axis=0)
        self.dropped_bytes += int(source_rows["dropped"].sum())
        self.leaked_by_source.update((source_rows["leak"][source_rows["leak"] > 0] - 1).tolist())
        hashes = source_rows["hashes"]
        self.normalized_documents += int((hashes[:, NORMALIZED] != hashes[:, SOURCE]).sum())
        if self.name == "val":
            self.fingerprint.update(source_rows["sha256"].tobytes())

    def compare(
        self, shard_rows: np.ndarray, source_rows: np.ndarray, source: Source, numbers: np.ndarray
    ) -> None:
        """Compare each row of the shards with the same row of the source. `numbers` are their places."""
        if (
            self._may_be_cut
            and shard_rows["start"][-1] + shard_rows["tokens"][-1] == self.split.stream.tokens
        ):
            self._allow_cut(shard_rows[-1], source_rows[-1], source.text(len(shard_rows) - 1))
        # A document may match any of the source's three forms.
        miscounted = (shard_rows["counted"][:, None] != source_rows["lengths"]).all(
            axis=1
        ) & self.split.counts_bytes
        if self.split.sidecar:
            wrong_sidecar = self._check_sidecar(shard_rows["by_sidecar"], source_rows["lengths"], source)
            miscounted = wrong_sidecar if self.split.counts_by_sidecar else miscounted
        decodes = np.full(len(shard_rows), self.split.tokenizer is not None)
        exact = decodes & (shard_rows["hash"] == source_rows["hashes"][:, SOURCE])
        other_text = decodes & (shard_rows["hash"][:, None] != source_rows["hashes"]).all(axis=1)
        changed = decodes & ~exact & (source_rows["hashes"] != source_rows["hashes"][:, [SOURCE]]).any(axis=1)
        self.exact += int(exact.sum())
        self.changed += int(changed.sum())
        self.losses += source_rows["losses"][changed].sum(axis=0)
        self.miscounted += int(miscounted.sum())
        self.other_text += int(other_text.sum())
        self.miscounted_without_unknowns += int((miscounted & (shard_rows["unknowns"] == 0)).sum())
        self._other_letters += int((other_text & (shard_rows["letters"] != source_rows["letters"])).sum())
        self.one_byte_over += int((shard_rows["counted"] == source_rows["lengths"][:, NORMALIZED] + 1).sum())
        for row in _first_rows(miscounted | other_text, DIFFERENCES_SHOWN - len(self.wrong_examples)):
            self.wrong_examples.append(self._describe(int(numbers[row]), shard_rows[row], source.text(row)))
            if other_text[row]:
                self._examine_other_text(self._decode(shard_rows[row]), self._normalize(source.text(row)))
        for row in _first_rows(changed, DIFFERENCES_SHOWN - len(self.normalized_examples)):
            self.normalized_examples.append(
                self._describe(int(numbers[row]), shard_rows[row], source.text(row))
            )
        self.add_source(source_rows)

    def _check_sidecar(self, counted: np.ndarray, lengths: np.ndarray, source: Source) -> np.ndarray:
        """Return which documents the sidecar miscounts. It may leave out the white space at their ends."""
        wrong = (counted[:, None] != lengths).all(axis=1)
        shortfall = lengths[:, SOURCE] - counted
        for row in np.flatnonzero(shortfall > 0).tolist():
            if shortfall[row] <= blank_bytes_at_ends(source.text(row)):
                wrong[row] = False
                self.trimmed += 1
                self.trimmed_bytes += int(shortfall[row])
        self.miscounted_by_sidecar += int(wrong.sum())
        return wrong

    def _examine_other_text(self, decoded: bytes, normalized: bytes) -> None:
        """Note whether an example is case-folded. Compare its letters, if the workers did not."""
        self._examples_case_folded.append(
            decoded == decoded.lower() and fold_case(decoded) == fold_case(normalized)
        )
        if not self.split.may_miscount:
            letters = letters_of(Batch.of([decoded, normalized]))
            self._example_has_other_letters |= letters.text(0) != letters.text(1)

    def _decode(self, shard_row: np.void) -> bytes:
        ids = self.split.stream.read(shard_row["start"], shard_row["start"] + shard_row["tokens"])
        return decode_documents(self.split, ids, np.array([0, len(ids)])).text(0)

    def _normalize(self, text: bytes) -> bytes:
        assert self.split.tokenizer
        return self.split.tokenizer.normalize(Batch.of([text])).text(0)

    def _allow_cut(self, shard_row: np.void, source_row: np.void, text: bytes) -> None:
        """Shorten `source_row` to match a last document that a token budget cut in the middle."""
        is_short = self.split.counts_bytes and shard_row["counted"] < source_row["lengths"].min()
        if self.split.tokenizer and shard_row["hash"] not in source_row["hashes"]:
            decoded = self._decode(shard_row)
            while decoded.endswith("\ufffd".encode()):  # part of a character
                decoded = decoded[:-3]
            if not self._normalize(text).startswith(decoded):
                return
            source_row["hashes"][SOURCE if text.startswith(decoded) else NORMALIZED :] = shard_row["hash"]
            source_row["lengths"][:] = shard_row["counted"] if is_short else len(decoded)
            self.ends_cut = True
        elif is_short and not self.split.tokenizer:
            source_row["lengths"][:] = shard_row["counted"]
            self.ends_cut = True

    def _describe(self, document: int, shard_row: np.void, text: bytes) -> Difference:
        counted = int(shard_row["counted"]) if self.split.counts_bytes else None
        if not self.split.tokenizer:
            return Difference(self.name, document, len(text), counted, None, excerpt(text, 0), None)
        decoded, normalized = self._decode(shard_row), self._normalize(text)
        if not self.wrong_examples:  # After the first wrong document, the rest may be misaligned.
            self.joins_documents |= len(decoded) > len(normalized) > 0 and decoded.startswith(normalized)
        offset = first_difference(np.frombuffer(text, np.uint8), np.frombuffer(decoded, np.uint8))
        excerpts = excerpt(text, offset), excerpt(decoded, offset)
        return Difference(
            self.name, document, len(text), counted, None if text == decoded else offset, *excerpts
        )


def _first_rows(flags: np.ndarray, count: int) -> list[int]:
    return np.flatnonzero(flags)[:count].tolist()
