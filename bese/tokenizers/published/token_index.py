"""`TokenIndex` looks up many tokens at once. With a dict, that would take most of a file's loading time."""

import numpy as np

from bpe_fast.batch import PADDING, Batch
from bpe_fast.encoding.piece_store import PieceStore, add_piece, copy_ids, empty_store
from bpe_fast.intrinsics import get, put
from bpe_fast.jit import kernel


class TokenIndex:
    """A TokenIndex finds the place of a token in a list.

    >>> index = TokenIndex(Batch.of([b"to", b"be", b"to"]))
    >>> index.firsts.tolist(), index.find(Batch.of([b"be", b"or"])).tolist()
    ([0, 1, 0], [1, -1])
    """

    def __init__(self, tokens: Batch) -> None:
        self._store = empty_store(tokens.texts, tokens.size + 4 * tokens.texts + PADDING)
        self.firsts = self._run(tokens, adds=True)  # where each token's bytes are first listed

    def find(self, texts: Batch) -> np.ndarray:
        """Return each text's place among the tokens, or -1. An empty text is never found."""
        return self._run(texts, adds=False)

    def _run(self, texts: Batch, adds: bool) -> np.ndarray:
        places = np.empty(texts.texts + PADDING, np.int32)
        _find_or_add(self._store, texts, adds, places)
        return places[: texts.texts]


@kernel
def _find_or_add(store: PieceStore, texts: Batch, adds: bool, places: np.ndarray) -> None:
    data, offsets = texts
    for index in range(len(offsets) - 1):
        start, length = get(offsets, index), get(offsets, index + 1) - get(offsets, index)
        if length == 0 or not copy_ids(store, data, start, length, places, index):
            put(places, index, index if adds else -1)
            if adds and length:
                add_piece(store, data, start, length, places, index, 1)
