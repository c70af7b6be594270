"""`Pipeline` runs a tokenizer's stages in this order:

raw added tokens -> normalizing transforms -> normalized added tokens -> other transforms -> splitter -> model

The text of an added token is cut out, so no later stage sees it. Its id is inserted at the end.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from bese.errors import InputError
from bese.tokenizers.added_tokens import NO_TOKEN, AddedToken, Segments, TokenMatcher
from bese.tokenizers.alignment import AlignedTransform, apply_with_origins, source_lengths
from bese.tokenizers.offsets import TokenForms, find_spans, spans_of_lengths, widen_to_characters
from bese.tokenizers.specials import Encoded
from bese.tokenizers.stages import ChainedIds, TokenModel, Transform
from bpe_fast.batch import Batch, Scratch
from bpe_fast.chain import Chain
from bpe_fast.split import PatternError, check_split, split_batch
from bpe_fast.threads import ObjectPool, lazy

SECTION_BYTES = 1 << 20  # The stages take this much text at a time, which bounds each thread's memory.
ALIGNED_SECTION_BYTES = 1 << 17  # Origins take 4 bytes for each byte, and should stay in a core's cache.


class Pipeline:
    """A pipeline turns the special texts in `allowed` into their ids, and treats the others as text."""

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
        return _concatenate(parts)

    def chain(self, chain: Chain, batch: Batch) -> ChainedIds:
        for step in self._steps:
            batch = step.chain(chain, batch)
        return self._model.chain_encoding(chain, batch)

    def chain_decoding(self, chain: Chain, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        text = self._model.chain_decoding(chain, ids, offsets)
        for stage in reversed(self._transforms):
            text = stage.chain_inverse(chain, text)
        return text

    @lazy
    def untransformed(self) -> dict[int, bytes]:
        """Return the text of each token that can be cut out before the transforms, if there are any."""
        tokens = self._model.tokens_to_cut(self._model.specials.tokens) if self._transforms else []
        return {token.id: token.text.encode() for token in tokens if token.id >= 0 and not token.normalized}

    def encode_with_source_lengths(self, batch: Batch, bos: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the ids, their offsets and each id's source bytes."""
        if self._model.added is not None:
            ids, offsets = self.encode(batch, bos)
            lengths = np.zeros(len(ids), np.int64)
            for text, start, stop in zip(batch.to_list(), offsets[:-1] + 1, offsets[1:], strict=True):
                # Text that no token stands for counts with the token before it.
                starts = self._find_spans(text, ids[start:stop])[1:, 0]
                lengths[start:stop] = np.diff([0, *np.maximum.accumulate(starts), len(text)])[: stop - start]
            return ids, offsets, lengths
        segments = self.find_special_text(batch)
        if segments is None:
            return self._encode_aligned(batch, bos)
        ids, offsets, lengths = self._encode_aligned(segments.texts, bos)
        # Each segment has a BOS now, but only whole texts should.
        ids, lengths = np.delete(ids, offsets[:-1]), np.delete(lengths, offsets[:-1])
        offsets = offsets - np.arange(len(offsets))
        # A special token's length is inserted among the lengths in the same way as its id among the ids.
        special_lengths = [len(self._literals.get(token, b"")) for token in segments.tokens_before.tolist()]
        length_segments = segments._replace(tokens_before=np.array(special_lengths, np.int64))
        lengths, _ = length_segments.insert_tokens(lengths, offsets, bos=0)
        return *segments.insert_tokens(ids, offsets, bos), lengths

    def encode_with_spans(self, text: bytes, whole_characters: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids of one text, and their byte spans [ids, 2] in it."""
        batch = Batch.of([text])
        if self._model.added is not None:
            ids = self.encode(batch, None)[0]
            return ids, self._find_spans(text, ids)
        segments = self.find_special_text(batch)
        parts = (
            zip(segments.tokens_before.tolist(), segments.texts.to_list(), strict=True)
            if segments
            else [(NO_TOKEN, text)]
        )
        all_ids, all_spans, start = [], [], 0
        for token, segment in parts:
            if token != NO_TOKEN:
                stop = start + len(self._literals[token])
                all_ids.append(np.array([token]))
                all_spans.append(np.array([[start, stop]]))
                start = stop
            ids, spans = self._trace(Batch.of([segment]), whole_characters)
            all_ids.append(ids)
            all_spans.append(start + spans)
            start += len(segment)
        return np.concatenate(all_ids), np.concatenate(all_spans)

    @lazy
    def token_forms(self) -> TokenForms:
        return self._model.token_forms()

    def keep(self, batch: Batch) -> Batch:
        """Return what is left of each text after the losses that the stages declare."""
        texts, cuts = self.prepare(batch, Scratch())
        texts = self._model.keep(texts)
        for step in reversed(self._steps):
            if isinstance(step, Transform):
                texts = step.invert(texts)
            elif step in cuts:
                texts = cuts[step].join(texts, self._literals)
        return texts

    def find_special_text(self, batch: Batch) -> Segments | None:
        """Return the texts cut at each allowed special text, or None if they hold none."""
        with self._scratches.borrow() as scratch:
            return self._specials[0].cut(batch, scratch) if self._specials else None

    def refuse_special_text(self, batch: Batch) -> None:
        if segments := self.find_special_text(batch):
            first = int((segments.tokens_before != NO_TOKEN).argmax())
            text = next(
                text for text, token in self._allowed.items() if token == segments.tokens_before[first]
            )
            raise InputError(
                f"the text holds the special token {text!r} at byte {len(segments.texts.text(first - 1))}. "
                "Remove it, or allow it with --special-text text or token."
            )

    def prepare(self, batch: Batch, scratch: Scratch) -> tuple[Batch, dict[TokenMatcher, Segments]]:
        """Run the steps before the splitter. Return the texts, and each cut that removed added tokens."""
        cuts = {}
        for step in self._steps:
            if isinstance(step, Transform):
                batch = step.apply(batch, scratch)
            elif segments := step.cut(batch, scratch):
                cuts[step] = segments
                batch = segments.texts
        return batch, cuts

    def _split(self, batch: Batch, scratch: Scratch) -> Batch:
        try:
            return split_batch(batch, self._model.split, scratch)
        except PatternError as error:
            raise InputError(f"{error}.") from None

    def _encode_section(self, batch: Batch, bos: int | None) -> Encoded:
        with self._scratches.borrow() as scratch:
            texts, cuts = self.prepare(batch, scratch)
            pieces = self._split(texts, scratch)
            ids, offsets = self._model.encode(texts, pieces, None if cuts else bos)
        for number, segments in reversed([*enumerate(cuts.values())]):
            ids, offsets = segments.insert_tokens(ids, offsets, None if number else bos)
        return ids, offsets

    def _trace(self, batch: Batch, whole_characters: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and spans of a batch of one text, which holds no added tokens."""
        model, bos = self._model, self._model.specials.bos
        if self._transforms and isinstance(self._transforms[0], AlignedTransform):
            batch, all_origins = apply_with_origins(self._transforms, batch, Scratch())
            ids = model.encode(batch, self._split(batch, Scratch()), bos)[0]
            lengths = model.token_lengths(batch, ids)
        else:  # The byte table counts the source itself, in which a marker is nothing.
            ids, all_origins = self.encode(batch, bos)[0], ()
            lengths = self._lengths_in_source[ids]
        ids, spans = ids[1:], spans_of_lengths(lengths[1:])
        if whole_characters:
            spans[:, 1] += model.ends_inside_byte(ids)
            spans = widen_to_characters(batch.data[: batch.size], spans)
        for origins in all_origins:
            spans = origins[spans].astype(np.int64)
        return ids, spans

    @lazy
    def _lengths_in_source(self) -> np.ndarray:
        markers = "".join(marker for stage in self._transforms for marker in stage.markers)
        return self._model.byte_table(markers.encode()).base_bytes

    def _find_spans(self, text: bytes, ids: np.ndarray) -> np.ndarray:
        def normalize(texts: list[str]) -> list[str]:
            batch = Batch.of([text.encode(errors="surrogateescape") for text in texts])
            for stage in self._transforms:
                batch = stage.apply(batch, Scratch())
            return self._model.normalize([text.decode(errors="surrogateescape") for text in batch.to_list()])

        return find_spans(text, ids.tolist(), self.token_forms, self._model.added or (), normalize)

    def _encode_aligned(self, batch: Batch, bos: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Encode texts that hold no added tokens, and trace each id back to its source bytes."""
        parts, lengths = [], []
        with self._scratches.borrow() as scratch:
            for section in batch.sections(ALIGNED_SECTION_BYTES) if batch.texts else [batch]:
                texts, origins = apply_with_origins(self._transforms, section, scratch)
                ids, offsets = self._model.encode(texts, self._split(texts, scratch), bos)
                parts.append((ids, offsets))
                lengths.append(source_lengths(texts, origins, self._model.token_lengths(texts, ids), offsets))
        return *_concatenate(parts), np.concatenate(lengths)


def check_split_argument(split: str | None) -> None:
    try:
        check_split("none" if split is None else split)
    except ValueError as error:
        raise InputError(f"{error}. Change --split.") from None


def invert(transforms: Sequence[Transform], batch: Batch) -> Batch:
    for stage in reversed(transforms):
        batch = stage.invert(batch)
    return batch


def _concatenate(parts: list[Encoded]) -> Encoded:
    all_offsets, start = [np.zeros(1, np.int64)], 0
    for ids, offsets in parts:
        all_offsets.append(start + offsets[1:])
        start += len(ids)
    return np.concatenate([ids for ids, _ in parts]), np.concatenate(all_offsets)


def _matchers(tokens: list[AddedToken]) -> list[TokenMatcher]:
    """Return one matcher, or none if no token would ever be cut out."""
    return [TokenMatcher(tokens)] if any(token.id != NO_TOKEN for token in tokens) else []
