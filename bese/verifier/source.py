"""The source's side of the comparison: its documents' digests, handed out in order."""

import functools
from collections.abc import Iterator

import numpy as np

from bese.corpus.chunks import Chunk, Notes
from bese.corpus.hashing import Keys
from bese.corpus.reading import Pass
from bese.tokenizers.provenance import DocumentSet
from bese.verifier.claims import SplitClaim
from bese.verifier.digests import SOURCE, SOURCE_ROW, digest_source
from bese.verifier.losses import SAMPLE_BYTES
from bpe_fast import Batch


class Source:
    def __init__(self, reading: Pass, claim: SplitClaim, keys: Keys) -> None:
        self._reading, tokenizer = reading, claim.tokenizer
        self._digest = functools.partial(digest_source, tokenizer, keys, claim.may_miscount)
        self._rows, self._at = np.zeros(0, SOURCE_ROW), 0
        self._held_out = tokenizer.provenance.held_out.documents if tokenizer and tokenizer.provenance else 0
        self.taken, self.head = DocumentSet(), DocumentSet()  # `head`: as many as the tokenizer held out
        self._first_chunks: list[Chunk] = []
        self._first_bytes = 0
        self.digest_with(fingerprints=True)

    def digest_with(self, fingerprints: bool) -> None:
        self._digests = self._reading.map(functools.partial(self._digest, fingerprints))

    def has_more(self) -> bool:
        while self._at == len(self._rows):
            if (digest := next(self._digests, None)) is None:
                return False
            (self._chunk, self._rows), self._at = digest, 0
            if self._first_bytes < SAMPLE_BYTES:
                self._first_chunks.append(self._chunk)
                self._first_bytes += int(self._rows["lengths"][:, SOURCE].sum())
        return True

    def take(self, documents: int) -> Iterator[np.ndarray]:
        """The next documents' rows, a chunk at a time. There are fewer if the corpus ends."""
        while documents > 0 and self.has_more():
            self._first, self._at = self._at, min(self._at + documents, len(self._rows))
            rows = self._rows[self._first : self._at]
            self.head += DocumentSet.of(rows["stored_hash"][: max(self._held_out - self.taken.documents, 0)])
            self.taken += DocumentSet.of(rows["stored_hash"])
            documents -= len(rows)
            yield rows

    def text(self, row: int) -> bytes:
        """A document of the rows last taken, read again."""
        return self._chunk.load(Notes()).text(self._first + row)

    def sample(self) -> Batch:
        """The first SAMPLE_BYTES of the corpus."""
        texts, room = [], SAMPLE_BYTES
        for chunk in self._first_chunks:
            for text in chunk.load(Notes()).to_list():
                texts.append(text[:room])
                room -= len(texts[-1])
        return Batch.of(texts)
