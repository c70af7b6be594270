"""Hand out the source documents' digests in order, and a document's text when a check needs it."""

import functools
from collections.abc import Iterator

import numpy as np

from bese.corpus.chunks import Chunk, Notes
from bese.corpus.hashing import Keys
from bese.corpus.reading import CorpusPass
from bese.tokenizers.provenance import DocumentSet
from bese.verifier.inputs import SplitInputs
from bese.verifier.losses import SAMPLE_BYTES
from bese.verifier.source_digests import SOURCE, SOURCE_ROW, digest_source
from bpe_fast import Batch


class Source:
    def __init__(self, reading: CorpusPass, split: SplitInputs, keys: Keys) -> None:
        self._reading, tokenizer = reading, split.tokenizer
        self._digest = functools.partial(digest_source, tokenizer, keys, split.may_miscount)
        self._rows = np.zeros(0, SOURCE_ROW)  # the digests of the current chunk
        self._first = self._at = 0  # The rows last taken are `_rows[_first:_at]`.
        self._held_out = tokenizer.provenance.held_out.documents if tokenizer and tokenizer.provenance else 0
        self.taken = DocumentSet()
        self.head = DocumentSet()  # the first documents, as many as the tokenizer held out
        self._first_chunks: list[Chunk] = []
        self._first_bytes = 0
        self._texts: Batch | None = None  # the texts of the current chunk, once they are needed
        self.start_digests(fingerprints=True)

    def start_digests(self, fingerprints: bool) -> None:
        """Digest the chunks from here on, with or without each document's SHA-256."""
        self._digests = self._reading.map(functools.partial(self._digest, fingerprints))

    def has_more(self) -> bool:
        while self._at == len(self._rows):
            if (digest := next(self._digests, None)) is None:
                return False
            self._chunk, self._rows = digest
            self._at, self._texts = 0, None
            if self._first_bytes < SAMPLE_BYTES:
                self._first_chunks.append(self._chunk)
                self._first_bytes += int(self._rows["lengths"][:, SOURCE].sum())
        return True

    def take(self, documents: int) -> Iterator[np.ndarray]:
        """Yield the next documents' rows, a chunk at a time. There are fewer if the corpus ends."""
        while documents > 0 and self.has_more():
            self._first, self._at = self._at, min(self._at + documents, len(self._rows))
            rows = self._rows[self._first : self._at]
            self.head += DocumentSet.of(rows["stored_hash"][: max(self._held_out - self.taken.documents, 0)])
            self.taken += DocumentSet.of(rows["stored_hash"])
            documents -= len(rows)
            yield rows

    def peek_rows(self) -> np.ndarray:
        """Return the rows that `take` would yield next. `has_more` must be True."""
        return self._rows[self._at :]

    def peek_texts(self, max_documents: int) -> Batch:
        return self._reload().section(self._at, min(self._at + max_documents, len(self._rows)))

    def text(self, row: int) -> bytes:
        """Return a document of the rows last taken."""
        return self._reload().text(self._first + row)

    def _reload(self) -> Batch:
        if self._texts is None:  # It is copied, since a loaded chunk is valid only until the next is loaded.
            self._texts = Batch.of(self._chunk.load(Notes()).to_list())
        return self._texts

    def sample(self) -> Batch:
        """Return the first SAMPLE_BYTES of the corpus."""
        texts, room = [], SAMPLE_BYTES
        for chunk in self._first_chunks:
            for text in chunk.load(Notes()).to_list():
                texts.append(text[:room])
                room -= len(texts[-1])
        return Batch.of(texts)
