"""This module reads the BPE of a byte-level tokenizer.json, in which the merge listed first applies first.

Loading counts towards an export's time, so the work on all tokens is done with arrays.
"""

import itertools
from typing import Any

import numpy as np

from bese.formats.files import typed_field
from bese.tokenizers.published.token_index import TokenIndex
from bese.tokenizers.published.vocabulary import BYTE_CHARACTERS, JsonVocabulary, NeedsLibrary, token_bytes
from bpe_fast import Batch, Model, Spelling
from bpe_fast.encoding.ranked import model_from_ranks


def parse_merge_list(model: dict[str, Any], vocabulary: JsonVocabulary, split: str) -> Model:
    """Return the BPE that the file's merges describe.

    With `ignore_merges`, it leaves out each token that merging its own bytes does not give.
    If the vocabulary lacks some bytes, the model has fewer base symbols, and must never be given those bytes.
    """
    vocab = vocabulary.model_ids
    present = [byte for byte, name in enumerate(BYTE_CHARACTERS) if name in vocab]
    if not present:
        raise NeedsLibrary("a vocabulary with no bytes")
    byte_ids = np.array([vocab[BYTE_CHARACTERS[byte]] for byte in present])
    parts = _merged_parts(typed_field(model, "merges", list))
    index = TokenIndex(Batch.of([name.encode() for name in vocab]))
    pairs = vocabulary.id_array[_places_of(parts, index)].reshape(-1, 2)
    made_ids = vocabulary.id_array[_places_of(Batch(parts.data, parts.offsets[::2].copy()), index)]

    ids = np.concatenate([byte_ids, made_ids])
    numbers = np.full(vocabulary.id_array.max() + 1, len(ids))  # each id's place in the merge order
    numbers[ids] = np.arange(len(ids))
    is_in_order = (numbers[pairs] < np.arange(len(byte_ids), len(ids))[:, None]).all()
    is_in_order &= np.array_equal(numbers[ids], np.arange(len(ids)))
    if is_in_order and not model.get("ignore_merges"):
        symbols = {byte: symbol for symbol, byte in enumerate(present)}
        spelling = Spelling(tuple((symbols.get(byte, 0),) for byte in range(256)), len(present))
        return Model(numbers[pairs], spelling, split, ids)
    if len(present) < 256:
        raise NeedsLibrary("merges out of order in a vocabulary that lacks some bytes")
    return _by_rank(vocab, made_ids, pairs, byte_ids, split)


def _by_rank(
    vocab: dict[str, int], made_ids: np.ndarray, pairs: np.ndarray, byte_ids: np.ndarray, split: str
) -> Model:
    """Files that were converted from ranks, such as Llama 3's, list every pair that spells a token.

    Only one pair of each token ever joins. If the file lists all of those pairs, in the order of the ranks
    that we give their tokens, then joining by rank gives the library's ids.
    """
    firsts = np.sort(np.unique(made_ids, return_index=True)[1])
    name_of = {token: name for name, token in vocab.items()}
    names = [name_of[token] for token in made_ids[firsts].tolist()]
    text = token_bytes("".join(names))
    if text is None:
        raise NeedsLibrary("merges of tokens that are not bytes")
    tokens = Batch(Batch.of([text]).data, np.array([0, *itertools.accumulate(map(len, names))]))
    bpe = model_from_ranks(tokens, firsts, made_ids[firsts], byte_ids, split)

    joined = bpe.ids[bpe.merges if bpe.ranks is None else bpe.merges[np.argsort(bpe.ranks)]]
    listed, wanted = pairs[:, 0] << 32 | pairs[:, 1], joined[:, 0] << 32 | joined[:, 1]
    order = np.argsort(listed, kind="stable")
    places = order[np.searchsorted(listed[order], wanted, "right") - 1]  # A pair's last listing counts.
    if not np.array_equal(listed[places], wanted) or (np.diff(places) < 0).any():
        raise NeedsLibrary("merges that are in neither a learned order nor an order of ranks")
    return bpe


def _places_of(names: Batch, index: TokenIndex) -> np.ndarray:
    places = index.find(names)
    if (places < 0).any():
        name = names.text(int(places.argmin())).decode()
        raise ValueError(f"a merge joins or makes {name!r:.60}, which is not in the vocabulary")
    return places


def _merged_parts(merges: list[Any]) -> Batch:
    """Return left, right, left, right and so on. Older files write a merge as one string, with a space."""
    kinds = set(map(type, merges))
    try:
        text = "\n".join([*(map(" ".join, merges) if kinds == {list} else merges), ""]).encode()
    except TypeError:
        raise ValueError("each merge must be two tokens") from None
    data = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(data <= ord(" "))  # No byte-level name holds such a character.
    if data[ends].tobytes() != b" \n" * len(merges):
        raise NeedsLibrary("a merge that is not two byte-level tokens")
    offsets = np.pad(ends - np.arange(len(ends)), (1, 0))
    return Batch(Batch.of([text.translate(None, b" \n")]).data, offsets)
