"""Shuffle more documents than memory holds, with one pass that writes a spill file and one that reads it.

Each document's key is a hash of its number and the seed, and the shuffled order is that of the keys. The
spill file holds runs of documents, each sorted by key. The second pass takes one range of keys from every
run at a time. Neither the runs' sizes nor the ranges' change the result.
"""

import math
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from bese.exporter.appending import Appender, GrowingFile
from bese.exporter.encoding import Documents, copy_documents

RUN_BYTES = 1 << 24
MAX_PARTS = 2048  # Beyond this many runs or ranges they grow, since each range is read from each run.
ROW = np.dtype([("key", "<u8"), ("origin", "<i8"), ("tokens", "<i8")])
HEADER = np.dtype([("documents", "<i8"), ("tokens", "<i8")])


class Run(NamedTuple):
    """A run is stored as a HEADER, a ROW for each document, and the documents' ids."""

    rows_at: int
    documents: int
    ids_at: int


class Shuffler:
    def __init__(self, seed: int, dtype: np.dtype, file: GrowingFile, appender: Appender) -> None:
        self.file, self._seed, self._dtype, self._appender = file, seed, dtype, appender
        self._spilled = sum(run.documents for run in self._runs())
        self._held: list[Documents] = []
        self._held_bytes = 0

    @property
    def can_spill(self) -> bool:
        """Return False if what is held is too little for a run. Early runs are short, to save early."""
        return not self._held or self._held_bytes >= min(self.file.size / 8, self._run_bytes)

    @property
    def _run_bytes(self) -> float:
        return max(RUN_BYTES, self.file.size / MAX_PARTS)

    def add(self, documents: Documents) -> None:
        if len(documents.origins):
            self._held.append(documents)
            self._held_bytes += documents.ids.nbytes + ROW.itemsize * len(documents.origins)
        if self._held_bytes >= self._run_bytes:
            self.spill()

    def spill(self) -> None:
        """Write the documents that are held as a run."""
        if not self._held:
            return
        rows = np.empty(sum(len(documents.origins) for documents in self._held), ROW)
        rows["key"] = shuffle_keys(self._seed, self._spilled, len(rows))
        rows["origin"] = np.concatenate([documents.origins for documents in self._held])
        rows["tokens"] = np.concatenate([np.diff(documents.offsets) for documents in self._held])
        rows, ids = _sort(rows, np.concatenate([documents.ids for documents in self._held]))
        self._spilled, self._held, self._held_bytes = self._spilled + len(rows), [], 0
        self._appender.wait()  # Otherwise several runs could wait in memory.
        for part in np.array([(len(rows), len(ids))], HEADER), rows, ids:
            self._appender.append(self.file, part.view(np.uint8))

    def origins(self) -> Iterator[np.ndarray]:
        yield from (documents.origins for documents in self._held)
        for run in self._runs():
            yield np.fromfile(self.file.path, ROW, run.documents, offset=run.rows_at)["origin"]

    def shuffled(self, done: int) -> Iterator[Documents]:
        """Yield the documents in their new order, without the first `done`. Call `spill` first."""
        if not (runs := list(self._runs())):
            return
        ranges = min(math.ceil(self.file.size / RUN_BYTES), MAX_PARTS)
        least_keys = np.arange(ranges, dtype=np.uint64) * np.uint64((2**64 - 1) // ranges)
        # For each run, these say where the rows and the ids of each range begin.
        row_cuts, id_cuts = np.empty((2, len(runs), ranges + 1), np.int64)
        for number, run in enumerate(runs):
            rows = np.fromfile(self.file.path, ROW, run.documents, offset=run.rows_at)
            cuts = np.append(np.searchsorted(rows["key"], least_keys), len(rows))
            row_cuts[number] = run.rows_at + ROW.itemsize * cuts
            id_cuts[number] = (
                run.ids_at + self._dtype.itemsize * np.append(0, np.cumsum(rows["tokens"]))[cuts]
            )
        with self.file.path.open("rb") as stream:
            for number in range(ranges):
                rows = _read_parts(stream, row_cuts[:, number : number + 2]).view(ROW)
                if done < len(rows):
                    rows, ids = _sort(
                        rows, _read_parts(stream, id_cuts[:, number : number + 2]).view(self._dtype)
                    )
                    offsets = np.append(0, np.cumsum(rows["tokens"]))[done:]
                    yield Documents(ids[offsets[0] :], offsets - offsets[0], rows["origin"][done:].copy())
                done = max(done - len(rows), 0)

    def _runs(self) -> Iterator[Run]:
        self._appender.wait()
        at = 0
        while at < self.file.size:
            documents, tokens = np.fromfile(self.file.path, HEADER, 1, offset=at)[0].tolist()
            run = Run(at + HEADER.itemsize, documents, at + HEADER.itemsize + ROW.itemsize * documents)
            yield run
            at = run.ids_at + self._dtype.itemsize * tokens


def shuffle_keys(seed: int, first: int, count: int) -> np.ndarray:
    """Return the keys of `count` documents from number `first` on. No two numbers have the same key."""
    numbers = np.arange(first, first + count, dtype=np.uint64)
    return _scramble(_scramble(numbers) ^ _scramble(np.array([~seed], np.int64).view(np.uint64)))


def _scramble(values: np.ndarray) -> np.ndarray:
    """Map 64-bit numbers one to one. The constants are those of Steele, Lea and Flood's SplitMix64."""
    values = (values + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values


def _sort(rows: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order, sorted_ids = np.argsort(rows["key"]), np.empty_like(ids)
    starts, lengths = np.cumsum(rows["tokens"]) - rows["tokens"], rows["tokens"][order]
    copy_documents(ids, starts[order], sorted_ids, np.cumsum(lengths) - lengths, lengths)
    return rows[order], sorted_ids


def _read_parts(stream: BinaryIO, bounds: np.ndarray) -> np.ndarray:
    """Return the bytes between each pair of bounds, joined."""
    content, at = np.empty(np.diff(bounds).sum(), np.uint8), 0
    for start, stop in bounds.tolist():
        stream.seek(start)
        at += stream.readinto(content[at : at + stop - start].data)  # type: ignore[attr-defined]
    return content
