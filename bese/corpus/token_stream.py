"""A split's shards as one run of tokens, cut into blocks that any worker can read by itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bese.corpus.chunks import MAX_DOCUMENT_BYTES
from bese.errors import InputError
from bese.formats.shard import HEADER_BYTES, TOKEN_DTYPE, count_shard_tokens


class TokenStream:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = [str(path.absolute()) for path in paths]
        self.starts = np.cumsum([0, *map(count_shard_tokens, paths)])
        self.tokens = int(self.starts[-1])

    def blocks(self, size: int) -> Iterator["TokenBlock"]:
        for shard in range(len(self.paths)):
            start, stop = self.starts[shard : shard + 2].tolist()
            for at in range(start, stop, size):
                yield TokenBlock(self, shard, at, min(at + size, stop))

    def read(self, start: int, stop: int) -> np.ndarray:
        """Read, not mapped, since mapped pages would count as this process's memory."""
        tokens = np.empty(max(min(stop, self.tokens) - start, 0), TOKEN_DTYPE)
        done = 0
        while done < len(tokens):
            shard = int(np.searchsorted(self.starts, start + done, "right")) - 1
            part = tokens[done : self.starts[shard + 1] - start]
            with Path(self.paths[shard]).open("rb") as stream:
                stream.seek(HEADER_BYTES + (start + done - self.starts[shard]) * TOKEN_DTYPE.itemsize)
                if stream.readinto(part.data) != part.nbytes:
                    raise InputError(
                        f"{self.paths[shard]}: it shrank while being read. Run the command again."
                    )
            done += len(part)
        return tokens


@dataclass(frozen=True)
class TokenBlock:
    """Part of one shard. It owns the documents that begin in it, wherever they end."""

    stream: TokenStream
    shard: int
    start: int
    stop: int

    def read(self) -> np.ndarray:
        return self.stream.read(self.start, self.stop)

    def documents(self, tokens: np.ndarray, bos: int) -> tuple[np.ndarray, np.ndarray, int]:
        """Given the block's tokens: its documents' ids, their offsets, and where in the stream they begin.

        Each document opens with its BOS, except the stream's first if that has none.
        """
        starts = np.flatnonzero(tokens == bos)
        if self.start == 0 and tokens[0] != bos:
            starts = np.insert(starts, 0, 0)
        if len(starts) == 0:
            return tokens[:0], np.zeros(1, np.int64), self.stop
        ids = np.concatenate([tokens[starts[0] :], *self._rest_of_document(bos)])
        return ids, np.append(starts - starts[0], len(ids)), self.start + int(starts[0])

    def _rest_of_document(self, bos: int) -> Iterator[np.ndarray]:
        at, step = self.stop, 1 << 12
        while at < self.stream.tokens:
            if at - self.stop > MAX_DOCUMENT_BYTES:
                raise InputError(
                    f"{self.stream.paths[self.shard]}: a document runs past {MAX_DOCUMENT_BYTES:,} tokens "
                    f"with no BOS (id {bos}). Check the tokenizer."
                )
            tokens = self.stream.read(at, at + step)
            ends = np.flatnonzero(tokens == bos)
            yield tokens[: ends[0]] if len(ends) else tokens
            if len(ends):
                return
            at, step = at + step, min(2 * step, 1 << 22)


def without_bos(ids: np.ndarray, offsets: np.ndarray, bos: int) -> tuple[np.ndarray, np.ndarray]:
    """A foreign BOS may decode to text, which is no part of the document."""
    has_bos = ids[offsets[:-1]] == bos
    keep = np.ones(len(ids), bool)
    keep[offsets[:-1][has_bos]] = False
    return ids[keep], offsets - np.concatenate([[0], np.cumsum(has_bos)])
