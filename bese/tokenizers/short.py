"""A short text, or a short list of ids, goes through all stages in one call: see bpe_fast/chain.py.

Each function here returns None for whatever is unusual, such as an added token or a bad id. The caller then
takes the batch path, which alone warns and refuses.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from bese.tokenizers.pipeline import Pipeline
from bpe_fast.batch import Batch
from bpe_fast.chain import CannotChain, Chain, one_text

MAX_BYTES, MAX_IDS = 4096, 1024
CALLS_BEFORE_CHAINING = 8  # A few calls would not repay the building of a chain.

Function = Callable[[Any], Any]


class ShortPaths:
    """Each of the three functions replaces itself with a chain, once it has been called often enough."""

    encode: Function
    decode: Function
    decode_bytes: Function

    def __init__(self, pipeline: Pipeline, vocab_size: int) -> None:
        self._pipeline, self._vocab_size, self._calls = pipeline, vocab_size, itertools.count(1)
        for name in "encode", "decode", "decode_bytes":
            setattr(self, name, functools.partial(self._count_call, name))

    def _count_call(self, name: str, _: object) -> None:
        if next(self._calls) >= CALLS_BEFORE_CHAINING:
            try:
                function = self._encoder() if name == "encode" else self._decoder(as_str=name == "decode")
            except CannotChain:
                function = _decline
            setattr(self, name, function)

    def _encoder(self) -> Function:
        chain = Chain()
        ids, offsets, finish = self._pipeline.chain(chain, chain.read_text(one_text(MAX_BYTES)))
        if finish is None:
            return chain.return_ids(ids, offsets, self._vocab_size)
        transform = chain.return_text(Batch(ids, offsets), as_str=False)
        return lambda source: None if (text := transform(source)) is None else finish(text)

    def _decoder(self, as_str: bool) -> Function:
        chain, pipeline = Chain(), self._pipeline
        is_allowed = np.ones(self._vocab_size, np.uint8)
        is_allowed[list(pipeline.untransformed)] = False
        return chain.return_text(pipeline.chain_decoding(chain, *chain.read_ids(is_allowed, MAX_IDS)), as_str)


def _decline(_: object) -> None:
    return None
