"""What a worker makes of a batch of documents."""

from typing import NamedTuple

import numpy as np

from bese.corpus.hashing import hash_documents
from bese.formats.shard import TOKEN_DTYPE
from bese.tokenizers import Tokenizer
from bpe_fast import Batch


class EncodedDocuments(NamedTuple):
    ids: np.ndarray  # each document's BOS and tokens
    offsets: np.ndarray  # into `ids`
    source_offsets: np.ndarray  # into the text
    hashes: np.ndarray  # of the text
    unknowns: np.ndarray  # the places of <unk> in `ids`


def encode_documents(tokenizer: Tokenizer, special_text: str, batch: Batch) -> EncodedDocuments:
    ids, offsets = tokenizer.encode_documents(batch, special_text)
    may_be_unknown = tokenizer.loses_only_unknowns or tokenizer.drops_unknowns
    unknowns = np.flatnonzero(ids == tokenizer.specials.unk) if may_be_unknown else offsets[:0]
    return EncodedDocuments(
        ids.astype(TOKEN_DTYPE, copy=False), offsets, batch.offsets.copy(), hash_documents(batch), unknowns
    )
