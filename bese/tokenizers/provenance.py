"""A tokenizer file stores hashes of its training corpus, so that we can detect a score on that same text."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bese.formats.files import typed_field

KEPT_HASHES = 256


@dataclass(frozen=True)
class DocumentSet:
    """A DocumentSet summarizes documents in a way that does not depend on their order."""

    documents: int = 0
    hash_sum: int = 0  # modulo 2**64

    @classmethod
    def of(cls, hashes: np.ndarray) -> "DocumentSet":
        return cls(len(hashes), int(hashes.sum(dtype=np.uint64)))

    def __add__(self, other: "DocumentSet") -> "DocumentSet":
        return DocumentSet(self.documents + other.documents, (self.hash_sum + other.hash_sum) % 2**64)


@dataclass(frozen=True)
class Provenance:
    trained: DocumentSet  # with the leaks that training dropped
    held_out: DocumentSet
    smallest_hashes: tuple[int, ...]  # These are a sample of the training documents that are not empty.
    held_out_copies: int = 0  # This many held-out documents also occur among the training documents.
    held_out_parts: tuple[DocumentSet, ...] = ()  # from the start of each source, if there were several

    def count_seen(
        self, hashes: np.ndarray, head: DocumentSet, whole: DocumentSet | None, recurring: int = 0
    ) -> int | None:
        """Return a lower bound on how many of some documents were trained on, or None if nothing is known.

        `hashes` are those of a corpus's first documents, and `recurring` of those occur again later in it.
        `head` summarizes as many first documents as training held out. `whole` summarizes the whole corpus,
        or is None if it was not read to its end.
        """
        hits = int(np.isin(hashes, np.array(self.smallest_hashes, np.uint64)).sum())
        same_head = head == self.held_out
        copies = self.held_out_copies if same_head and len(hashes) >= head.documents else 0
        if same_head and whole == self.held_out + self.trained:  # This is the corpus that training read.
            if len(hashes) >= head.documents:
                return max(hits, copies + len(hashes) - head.documents)
            if self.held_out_copies:  # The file does not record which held-out documents recur.
                return hits or None
        if whole == DocumentSet.of(hashes) + self.trained:  # Training read exactly the rest of this corpus.
            return max(hits, recurring)
        if same_head and 0 < len(hashes) <= head.documents and not self.held_out_copies:
            return hits
        return max(hits, copies) or None

    def to_record(self) -> dict[str, Any]:
        parts = [
            {"documents": part.documents, "hash_sum": f"{part.hash_sum:016x}"} for part in self.held_out_parts
        ]
        return {
            "documents": self.trained.documents,
            "hash_sum": f"{self.trained.hash_sum:016x}",
            "held_out": self.held_out.documents,
            "held_out_hash_sum": f"{self.held_out.hash_sum:016x}",
            "smallest_hashes": [f"{value:016x}" for value in self.smallest_hashes],
            **({"held_out_copies": self.held_out_copies} if self.held_out_copies else {}),
            **({"held_out_parts": parts} if parts else {}),
        }

    @classmethod
    def from_record(cls, record: Any) -> "Provenance":
        """Read what `to_record` wrote, or raise ValueError with the cause."""
        trained, held_out = _parse_set(record), _parse_set(record, "held_out", "held_out_hash_sum")
        copies = typed_field(record, "held_out_copies", int) if "held_out_copies" in record else 0
        parts = typed_field(record, "held_out_parts", list) if "held_out_parts" in record else []
        if copies < 0:
            raise ValueError("a number of documents is negative")
        smallest = tuple(map(_parse_hash, typed_field(record, "smallest_hashes", list)))
        return cls(trained, held_out, smallest, copies, tuple(map(_parse_set, parts)))


def _parse_set(record: Any, count: str = "documents", total: str = "hash_sum") -> DocumentSet:
    if typed_field(record, count, int) < 0:
        raise ValueError("a number of documents is negative")
    return DocumentSet(record[count], _parse_hash(typed_field(record, total, str)))


def _parse_hash(text: Any) -> int:
    if not isinstance(text, str) or len(text) != 16 or text.strip("0123456789abcdef"):
        raise ValueError(f"{text!r:.40} is not a hash of 16 hexadecimal digits")
    return int(text, 16)
