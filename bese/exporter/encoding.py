"""Workers run this part of an export. It turns a batch of documents into the ids that go on disk."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bese.corpus.hashing import hash_documents
from bese.corpus.shards.tokenizer import specials_strip_space
from bese.errors import InputError
from bese.formats.shard_formats.base import IndexedFormat
from bese.formats.shard_formats.layout import Layout
from bese.tokenizers import Tokenizer
from bese.tokenizers.loss import Loss
from bese.tokenizers.missing_bytes import drop_bytes
from bpe_fast import Batch


class EncodedDocuments(NamedTuple):
    """Each array of offsets is a running total that starts at 0 and has an entry for each document."""

    ids: np.ndarray  # each document's tokens and marks
    offsets: np.ndarray  # into `ids`
    source_offsets: np.ndarray  # into the text
    unknown_offsets: np.ndarray  # counting <unk> tokens
    dropped_offsets: np.ndarray  # counting the bytes that leave no token behind
    hashes: np.ndarray  # of the text
    source_lengths: np.ndarray | None  # the source bytes of each id, for a sidecar


@dataclass
class BatchEncoder:
    """Workers call this on each batch. They cannot know whether a batch holds validation documents.

    So they count source bytes for every batch, until the exporter turns `with_lengths` off.
    """

    tokenizer: Tokenizer
    layout: Layout
    special_text: str
    with_lengths: bool

    def __call__(self, batch: Batch) -> EncodedDocuments:
        return encode_documents(self.tokenizer, self.layout, self.special_text, self.with_lengths, batch)


def encode_documents(
    tokenizer: Tokenizer, layout: Layout, special_text: str, with_lengths: bool, batch: Batch
) -> EncodedDocuments:
    lengths = None
    if with_lengths:
        ids, offsets, lengths = tokenizer.encode_with_source_lengths(batch, special_text)
        lengths, _ = layout.marks.as_zeros().replace_bos(lengths, offsets)
    else:
        ids, offsets = tokenizer.encode_documents(batch, special_text)
    unknown_offsets = np.zeros_like(offsets)
    if tokenizer.loss & (Loss.UNKNOWN_BYTES | Loss.DROPS_UNKNOWNS):
        unknown_offsets = np.searchsorted(np.flatnonzero(ids == tokenizer.specials.unk), offsets)
    dropped_offsets = batch.offsets - drop_bytes(batch, tokenizer.missing_bytes).offsets
    if (
        special_text == "token"
        and specials_strip_space(tokenizer)
        and (kept := tokenizer.normalize_around_specials(batch))
    ):
        swallowed = np.diff(tokenizer.normalize(batch).offsets - kept.offsets).clip(0)
        dropped_offsets[1:] += np.cumsum(swallowed)
    ids, offsets = layout.marks.replace_bos(ids.astype(layout.dtype, copy=False), offsets)
    _refuse_eos_in_text(layout, ids, batch.texts)
    return EncodedDocuments(
        ids, offsets, batch.offsets.copy(), unknown_offsets, dropped_offsets, hash_documents(batch), lengths
    )


def _refuse_eos_in_text(layout: Layout, ids: np.ndarray, documents: int) -> None:
    """Refuse an EOS inside a document if the format has nothing but EOS to separate documents."""
    only_eos = layout.marks.bos is None and not isinstance(layout.format, IndexedFormat)
    if only_eos and np.count_nonzero(ids == layout.marks.eos) > documents:
        raise InputError(
            f"the tokenizer turns some of a document's text into its EOS (id {layout.marks.eos}), which "
            f"would cut it in two in {layout.format.name} shards. Choose another --shard-format."
        )
