"""The stages in their order, for one choice of the special texts that become tokens.

raw added tokens -> normalizing transforms -> normalized added tokens -> other transforms -> splitter -> model

The text of an added token is cut out, and passes no later stage. Its id is woven back in at the end.
"""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from bese.errors import InputError
from bese.tokenizers.added_tokens import NO_TOKEN, AddedToken, Stretches, TokenMatcher
from bese.tokenizers.alignment import source_spans
from bese.tokenizers.specials import Encoded
from bese.tokenizers.stages import TokenModel, Transform
from bpe_fast.batch import Batch, Scratch
from bpe_fast.split import split_batch
from bpe_fast.threads import ObjectPool

SECTION_BYTES = 1 << 19  # of text goes through the stages at a time, which bounds each thread's memory


class Pipeline:
    """`allowed` gives the id of each special text that becomes a token."""

    def __init__(
        self, model: TokenModel, transforms: Sequence[Transform], allowed: Mapping[str, int]
    ) -> None:
        self._model, self._transforms = model.allowing(allowed), transforms
        self._allowed, tokens = allowed, model.tokens_to_cut(allowed)
        self._literals = {token.id: token.text.encode() for token in tokens}
        self._steps: list[TokenMatcher | Transform] = [
            *_matchers([token for token in tokens if not token.normalized]),
            *(stage for stage in transforms if stage.normalizes),
            *_matchers([token for token in tokens if token.normalized]),
            *(stage for stage in transforms if not stage.normalizes),
        ]
        self._specials = _matchers([AddedToken(*item) for item in self._allowed.items()])
        self._scratches = ObjectPool(Scratch)

    def encode(self, batch: Batch, bos: int | None) -> Encoded:
        if batch.size < 3 * SECTION_BYTES // 2:
            return self._encode_section(batch, bos)
        parts = [self._encode_section(section, bos) for section in batch.sections(SECTION_BYTES)]
        starts = itertools.accumulate((len(ids) for ids, _ in parts), initial=0)
        offsets = [start + offsets[1:] for start, (_, offsets) in zip(starts, parts, strict=False)]
        return np.concatenate([ids for ids, _ in parts]), np.concatenate([[0], *offsets])

    def keep(self, batch: Batch) -> Batch:
        """Return what the stages declare that they keep of each text."""
        texts, cuts = self._prepare(batch, Scratch())
        texts = invert(self._transforms, self._model.keep(texts))
        for stretches in reversed(cuts):
            texts = stretches.join(texts, self._literals)
        return texts

    def find_special_text(self, batch: Batch) -> Stretches | None:
        with self._scratches.borrow() as scratch:
            return self._specials[0].cut(batch, scratch) if self._specials else None

    def refuse_special_text(self, batch: Batch) -> None:
        if stretches := self.find_special_text(batch):
            first = int((stretches.leaders != NO_TOKEN).argmax())
            text = next(text for text, token in self._allowed.items() if token == stretches.leaders[first])
            raise InputError(
                f"the text holds the special token {text!r} at byte {len(stretches.texts.text(first - 1))}. "
                "Remove it, or allow it with --special-text text or token."
            )

    def source_lengths(self, batch: Batch, ids: np.ndarray, offsets: np.ndarray, bos: int) -> np.ndarray:
        """Return the source bytes of each id that `encode` gave. Every transform must be aligned."""
        stretches = self.find_special_text(batch)
        if stretches is None:
            return self._spans(batch, ids, offsets)
        ids, offsets = self.encode(stretches.texts, bos)
        spans = np.delete(self._spans(stretches.texts, ids, offsets), offsets[:-1])
        lengths = [len(self._literals.get(token, b"")) for token in stretches.leaders.tolist()]
        measured = stretches._replace(leaders=np.array(lengths, np.int64))
        return measured.weave(spans, offsets - np.arange(len(offsets)), 0)[0]

    def _prepare(self, batch: Batch, scratch: Scratch) -> tuple[Batch, list[Stretches]]:
        cuts = []
        for step in self._steps:
            if isinstance(step, Transform):
                batch = step.apply(batch, scratch)
            elif stretches := step.cut(batch, scratch):
                cuts.append(stretches)
                batch = stretches.texts
        return batch, cuts

    def _encode_section(self, batch: Batch, bos: int | None) -> Encoded:
        with self._scratches.borrow() as scratch:
            texts, cuts = self._prepare(batch, scratch)
            pieces = split_batch(texts, self._model.split, scratch)
            ids, offsets = self._model.encode(texts, pieces, None if cuts else bos)
        for stretches in reversed(cuts):
            ids, offsets = stretches.weave(ids, offsets, bos if stretches is cuts[0] else None)
        return ids, offsets

    def _spans(self, batch: Batch, ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        with self._scratches.borrow() as scratch:
            return source_spans(self._transforms, self._model, batch, ids, offsets, scratch)


def invert(transforms: Sequence[Transform], batch: Batch) -> Batch:
    for stage in reversed(transforms):
        batch = stage.invert(batch)
    return batch


def _matchers(tokens: list[AddedToken]) -> list[TokenMatcher]:
    return [TokenMatcher(tokens)] if any(token.id != NO_TOKEN for token in tokens) else []
