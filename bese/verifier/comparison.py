"""One pass over the shards and the source together. Only the validation documents' hashes are kept."""

import functools
import sys
from collections.abc import Iterator

import numpy as np

from bese.corpus.hashing import OverlapCounter, random_keys
from bese.corpus.reading import CorpusPass
from bese.corpus.workers import Workers
from bese.progress import Advance
from bese.verifier import unmarked
from bese.verifier.claims import Claims
from bese.verifier.shard_digests import digest_block
from bese.verifier.source import Source
from bese.verifier.source_digests import KEPT
from bese.verifier.tally import Tally


class Comparison:
    def __init__(
        self, claims: Claims, reading: CorpusPass | None, workers: Workers, advance: Advance
    ) -> None:
        self._workers, self._advance, self._keys = workers, advance, random_keys()
        self.source = Source(reading, claims.splits["val"], self._keys) if reading else None
        self.val = Tally("val", claims.splits["val"], may_be_cut=False)
        self.train = Tally("train", claims.splits["train"], may_be_cut=not claims.manifest)
        self._kept: dict[str, list[np.ndarray]] = {
            name: [] for name in ("token_hash", "found", "wanted", "stored_hash")
        }
        self._tokens_done = 0

    def run(self, val_docs: int | None) -> None:
        """With None for `val_docs`, the validation set is as long as its shards are."""
        self._walk_validation(sys.maxsize if val_docs is None else val_docs)
        if self.source:
            if val_docs is None:
                rest = self._take_up_to_total(self.val)
            else:
                rest = self.source.take(val_docs - self.val.source_documents)
            for wanted in rest:
                self.val.add_source(wanted)
                self._keep_source(wanted)
            self.source.digest_with(fingerprints=False)
        self._walk_training()
        for wanted in self._take_up_to_total(self.train):
            self.train.add_source(wanted)
        self.corpus_goes_on = bool(self.source and self.source.has_more())

    def validation(self, name: str) -> np.ndarray:
        """Return a number for each validation document. "found" and "wanted" identify its text."""
        return np.concatenate(
            [np.zeros(0, np.uint64), *(part.astype(np.uint64) for part in self._kept[name])]
        )

    def _walk_validation(self, val_docs: int) -> None:
        marks = len(self.val.claim.stream.marks.ids)
        for found in self._rows(self.val, val_docs):
            self._kept["token_hash"].append(
                found["token_hash"][found["tokens"] > marks]
            )  # Empty ones leak nothing.
            self._kept["found"].append(found["hash" if self.val.claim.tokenizer else "counted"].copy())
            for wanted in self._compare(self.val, found[: val_docs - self.val.source_documents]):
                self._keep_source(wanted)

    def _keep_source(self, wanted: np.ndarray) -> None:
        self._kept["wanted"].append(
            wanted["hashes" if self.val.claim.tokenizer else "lengths"][:, KEPT].copy()
        )
        self._kept["stored_hash"].append(wanted["stored_hash"].copy())

    def _walk_training(self) -> None:
        overlap = OverlapCounter(self.validation("token_hash"))
        for found in self._rows(self.train, sys.maxsize):
            overlap.mark_seen(found["token_hash"])
            for _ in self._compare(self.train, found):
                pass
        self.validation_in_training = overlap.seen

    def _rows(self, tally: Tally, most_documents: int) -> Iterator[np.ndarray]:
        work = functools.partial(digest_block, tally.claim, self._keys, self.source is not None)
        for digest in self._workers.map(work, tally.claim.stream.blocks(self._workers.chunk_bytes // 2)):
            tally.add_block(digest)
            self._tokens_done += digest.tokens
            self._advance(self._tokens_done)
            if tally.claim.has_documents:
                yield digest.rows
        if tally.claim.unmarked and tally.claim.tokenizer and self.source:
            yield from unmarked.locate_documents(tally, self.source, most_documents, self._keys)

    def _take_up_to_total(self, tally: Tally) -> Iterator[np.ndarray]:
        """Where the shards show no documents, their count says how much of the source they hold."""
        if self.source and tally.is_compared_by_total:
            while not unmarked.has_reached_total(tally) and self.source.has_more():
                yield from self.source.take(unmarked.documents_within_total(tally, self.source))

    def _compare(self, tally: Tally, found: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the source's rows that were compared."""
        for wanted in self.source.take(len(found)) if self.source else ():
            assert self.source
            tally.compare(found[: len(wanted)], wanted, self.source)
            found = found[len(wanted) :]
            yield wanted
