"""Workers run this part of an export. It turns a batch of documents into the ids that go on disk."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bese.corpus.hashing import hash_documents
from bese.corpus.leaks import LeakFinder
from bese.errors import InputError
from bese.formats.shard_formats.base import IndexedFormat
from bese.shards.layout import Layout
from bese.shards.tokenizer import specials_strip_space
from bese.tokenizers import Tokenizer
from bese.tokenizers.loss import Loss
from bese.tokenizers.missing_bytes import drop_bytes
from bpe_fast import Batch
from bpe_fast.intrinsics import get, put
from bpe_fast.jit import kernel


class EncodedDocuments(NamedTuple):
    ids: np.ndarray  # each document's tokens and marks
    offsets: np.ndarray  # into `ids`
    source_lengths: np.ndarray | None  # the source bytes of each id, for a sidecar
    # These have an entry for each document.
    source_bytes: np.ndarray
    unknown_tokens: np.ndarray
    dropped_bytes: np.ndarray  # that leave no token behind
    hashes: np.ndarray  # of the text
    is_leak: np.ndarray


class Documents(NamedTuple):
    """These training documents have been chosen, and are on their way to the shards."""

    ids: np.ndarray
    offsets: np.ndarray
    origins: np.ndarray  # each one's source and its number there; see ORIGIN_BITS


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    layout: Layout
    special_text: str
    with_lengths: bool = False
    find_leaks: LeakFinder | None = None

    def __call__(self, batch: Batch) -> EncodedDocuments:
        return encode_documents(self, batch)


def encode_documents(encoder: Encoder, batch: Batch) -> EncodedDocuments:
    tokenizer, layout, special_text = encoder.tokenizer, encoder.layout, encoder.special_text
    is_leak = encoder.find_leaks(batch) if encoder.find_leaks else np.zeros(batch.texts, bool)
    hashes, lengths = hash_documents(batch), None
    if encoder.with_lengths:
        ids, offsets, lengths = tokenizer.encode_with_source_lengths(batch, special_text)
        lengths, _ = layout.marks.as_zeros().replace_bos(lengths, offsets)
    else:
        ids, offsets = tokenizer.encode_documents(batch, special_text)
    unknown = np.zeros(batch.texts, np.int64)
    if tokenizer.loss & (Loss.UNKNOWN_BYTES | Loss.DROPS_UNKNOWNS):
        unknown = np.diff(np.searchsorted(np.flatnonzero(ids == tokenizer.specials.unk), offsets))
    dropped = np.diff(batch.offsets - drop_bytes(batch, tokenizer.missing_bytes).offsets)
    if (
        special_text == "token"
        and specials_strip_space(tokenizer)
        and (kept := tokenizer.normalize_around_specials(batch))
    ):
        dropped += np.diff(tokenizer.normalize(batch).offsets - kept.offsets).clip(0)
    ids, offsets = layout.marks.replace_bos(ids.astype(layout.dtype, copy=False), offsets)
    _refuse_eos_in_text(layout, ids, batch.texts)
    return EncodedDocuments(ids, offsets, lengths, np.diff(batch.offsets), unknown, dropped, hashes, is_leak)


def _refuse_eos_in_text(layout: Layout, ids: np.ndarray, documents: int) -> None:
    """Refuse an EOS inside a document if the format has nothing but EOS to separate documents."""
    only_eos = layout.marks.bos is None and not isinstance(layout.format, IndexedFormat)
    if only_eos and np.count_nonzero(ids == layout.marks.eos) > documents:
        raise InputError(
            f"the tokenizer turns some of a document's text into its EOS (id {layout.marks.eos}), which "
            f"would cut it in two in {layout.format.name} shards. Choose another --shard-format."
        )


@kernel
def copy_documents(
    ids: np.ndarray, starts: np.ndarray, target: np.ndarray, places: np.ndarray, lengths: np.ndarray
) -> None:
    """Copy each document from its start in `ids` to its place in `target`."""
    for document in range(len(lengths)):
        start, place = get(starts, document), get(places, document)
        for at in range(get(lengths, document)):
            put(target, place + at, get(ids, start + at))
