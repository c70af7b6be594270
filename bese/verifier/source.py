"""Hand out the source documents' digests in order, and a document's text when a check needs it."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from bese.corpus.chunks import Chunk, LoadedChunk, Notes
from bese.corpus.hashing import Keys
from bese.corpus.reading import CorpusPass
from bese.corpus.selection import Splits, join_batches
from bese.corpus.workers import Workers
from bese.tokenizers.provenance import DocumentSet
from bese.verifier.inputs import SplitInputs
from bese.verifier.leaks import ValidationText
from bese.verifier.losses import SAMPLE_BYTES
from bese.verifier.source_digests import SOURCE, SOURCE_ROW, digest_source
from bpe_fast import Batch


class Source:
    """The documents come in the shards' order: validation, and then each source's training documents."""

    def __init__(
        self,
        splits: Splits,
        reading: CorpusPass,
        workers: Workers,
        split: SplitInputs,
        keys: Keys,
        apart: bool,
    ) -> None:
        """If the sources are read `apart`, nothing follows validation until `start_source` is called."""
        self.splits, self._pass, self._workers, tokenizer = splits, reading, workers, split.tokenizer
        self._digest = functools.partial(digest_source, tokenizer, keys, split.may_miscount)
        self._work = functools.partial(self._digest, True, None)
        # Where the shards' text is not the source's, only the source shows what is a leak.
        self.finds_leaks = split.unmarked or not (tokenizer and tokenizer.lossless)
        self._validation: list[Batch] | None = [] if self.finds_leaks else None  # until training begins
        self.validation_text: ValidationText | None = None
        self._picked: np.ndarray | None = None
        self._rows = np.zeros(0, SOURCE_ROW)  # the digests of the current chunk
        self._first = self._at = 0  # The rows last taken are `_rows[_first:_at]`.
        self._held_out = tokenizer.provenance.held_out.documents if tokenizer and tokenizer.provenance else 0
        self.taken = DocumentSet()
        self.head = DocumentSet()  # the first documents, as many as the tokenizer held out
        self._first_chunks: list[Chunk] = []
        self._first_bytes = 0
        self._texts: Batch | None = None  # the texts of the current chunk, once they are needed
        validation = (LoadedChunk(batch, 0) for batch in splits.validation.sections(workers.chunk_bytes))
        numbers = range(0 if apart else len(splits.sources))
        training = (
            chunk for number in numbers for chunk in splits.training_chunks(number, workers.chunk_bytes)
        )
        self._read(itertools.chain(validation, training))

    def start_training(self) -> None:
        """From here on, look for leaks of the documents so far, and take no fingerprints."""
        if self._validation is not None:
            self.validation_text, self._validation = ValidationText(join_batches(self._validation)), None
        self._work = functools.partial(self._digest, False, self.validation_text)
        self._digests = self._reading.map(self._work)
        if self.validation_text and self._at < len(self._rows):
            self._rows = self._work(self._reload())

    def start_source(self, number: int) -> None:
        self._at = len(self._rows)
        self._read(self.splits.training_chunks(number, self._workers.chunk_bytes))

    def _read(self, chunks: Iterator[Chunk]) -> None:
        self._reading = self._pass.beside(chunks, self._workers)
        self._digests = self._reading.map(self._work)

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
            documents, self._picked = documents - len(rows), None
            if self._validation is not None:
                self._validation.append(self._reload().section(self._first, self._at))
            yield rows

    def peek_rows(self) -> np.ndarray:
        """Return the rows that `take` would yield next. `has_more` must be True."""
        return self._rows[self._at :]

    def peek_texts(self, max_documents: int) -> Batch:
        return self._reload().section(self._at, min(self._at + max_documents, len(self._rows)))

    def pick(self, rows: np.ndarray) -> np.ndarray:
        """Return these of the rows last taken, which `text` then refers to."""
        self._picked = rows
        return self._rows[self._first + rows]

    def text(self, row: int) -> bytes:
        """Return a document of the rows last taken."""
        return self._reload().text(self._first + (row if self._picked is None else self._picked[row]))

    def _reload(self) -> Batch:
        if self._texts is None:  # It is copied, since a loaded chunk is valid only until the next is loaded.
            self._texts = self._chunk.load(Notes()).copy()
        return self._texts

    def sample(self) -> Batch:
        """Return the first SAMPLE_BYTES of the corpus."""
        texts, room = [], SAMPLE_BYTES
        for chunk in self._first_chunks:
            for text in chunk.load(Notes()).to_list():
                texts.append(text[:room])
                room -= len(texts[-1])
        return Batch.of(texts)
