"""What a tokenizer file remembers of its training corpus, to recognise it again."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bese.formats.files import typed_field

KEPT_HASHES = 16


@dataclass(frozen=True)
class DocumentSet:
    """A summary that does not depend on the order of the documents."""

    documents: int = 0
    hash_sum: int = 0  # modulo 2**64

    @classmethod
    def of(cls, hashes: np.ndarray) -> "DocumentSet":
        return cls(len(hashes), int(hashes.sum(dtype=np.uint64)))

    def __add__(self, other: "DocumentSet") -> "DocumentSet":
        return DocumentSet(self.documents + other.documents, (self.hash_sum + other.hash_sum) % 2**64)


@dataclass(frozen=True)
class Provenance:
    trained: DocumentSet
    held_out: DocumentSet
    smallest_hashes: tuple[int, ...]  # of the training documents that are not empty

    def count_seen(self, hashes: np.ndarray, head: DocumentSet, whole: DocumentSet | None) -> int | None:
        """How many of a corpus's first documents are known to have been trained on. None: unknown.

        `head` is as many of its first documents as were held out, and `whole` is all, if all were read.
        """
        hits = int(np.isin(hashes, np.array(self.smallest_hashes, np.uint64)).sum())
        same_head = head == self.held_out
        if same_head and whole == self.held_out + self.trained:
            return max(hits, len(hashes) - head.documents)
        if (same_head and 0 < len(hashes) <= head.documents) or whole == DocumentSet.of(
            hashes
        ) + self.trained:
            return hits
        return hits or None

    def to_record(self) -> dict[str, Any]:
        return {
            "documents": self.trained.documents,
            "hash_sum": f"{self.trained.hash_sum:016x}",
            "held_out": self.held_out.documents,
            "held_out_hash_sum": f"{self.held_out.hash_sum:016x}",
            "smallest_hashes": [f"{value:016x}" for value in self.smallest_hashes],
        }

    @classmethod
    def from_record(cls, record: Any) -> "Provenance":
        """Raises ValueError with the cause."""
        trained, held_out = (
            DocumentSet(typed_field(record, count, int), _parse_hash(typed_field(record, total, str)))
            for count, total in (("documents", "hash_sum"), ("held_out", "held_out_hash_sum"))
        )
        if min(trained.documents, held_out.documents) < 0:
            raise ValueError("a number of documents is negative")
        return cls(trained, held_out, tuple(map(_parse_hash, typed_field(record, "smallest_hashes", list))))


def _parse_hash(text: Any) -> int:
    if not isinstance(text, str) or len(text) != 16 or text.strip("0123456789abcdef"):
        raise ValueError(f"{text!r:.40} is not a hash of 16 hexadecimal digits")
    return int(text, 16)
