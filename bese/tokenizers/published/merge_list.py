"""The BPE model of a byte-level tokenizer.json, in which the merge that is listed first joins first.

Loading counts towards an export's time, so no step here is a Python loop over all tokens.
"""

import itertools
import operator
from typing import Any

import numpy as np

from bese.formats.files import typed_field
from bese.tokenizers.published.vocabulary import BYTE_CHARACTERS, NeedsLibrary, token_bytes
from bpe_fast import Batch, Model, Spelling
from bpe_fast.ranked import model_from_ranks


def parse_merge_list(model: dict[str, Any], split: str) -> Model:
    """With `ignore_merges`, the model leaves out each token that merging its own bytes does not give.

    If the vocabulary lacks some bytes, the model has fewer base symbols, and must never be given those bytes.
    """
    vocab = model["vocab"]
    parts = _merged_parts(typed_field(model, "merges", list))
    made = list(map(operator.add, parts[::2], parts[1::2]))
    present = [byte for byte, name in enumerate(BYTE_CHARACTERS) if name in vocab]
    if not present:
        raise NeedsLibrary("a vocabulary with no bytes")
    byte_ids = _ids_of(vocab, [BYTE_CHARACTERS[byte] for byte in present])
    made_ids, pairs = _ids_of(vocab, made), _ids_of(vocab, parts).reshape(-1, 2)

    ids = np.concatenate([byte_ids, made_ids])
    numbers = np.full(max(vocab.values()) + 1, len(ids))  # each id's place in the merge order
    numbers[ids] = np.arange(len(ids))
    is_in_order = (numbers[pairs] < np.arange(len(byte_ids), len(ids))[:, None]).all()
    is_in_order &= np.array_equal(numbers[ids], np.arange(len(ids)))
    if is_in_order and not model.get("ignore_merges"):
        symbols = {byte: symbol for symbol, byte in enumerate(present)}
        spelling = Spelling(tuple((symbols.get(byte, 0),) for byte in range(256)), len(present))
        return Model(numbers[pairs], spelling, split, ids)
    if len(present) < 256:
        raise NeedsLibrary("merges out of order in a vocabulary that lacks some bytes")
    return _by_rank(made, made_ids, pairs, byte_ids, split)


def _by_rank(
    made: list[str], made_ids: np.ndarray, pairs: np.ndarray, byte_ids: np.ndarray, split: str
) -> Model:
    """Files that were converted from ranks, such as Llama 3's, list every pair that spells a token.

    Only one pair of each token ever joins. If the file lists all of those pairs, in the order of the ranks
    that we give their tokens, then joining by rank gives the library's ids.
    """
    firsts = np.sort(np.unique(made_ids, return_index=True)[1])
    names = list(map(made.__getitem__, firsts.tolist()))
    text = token_bytes("".join(names))
    if text is None or min(map(len, names), default=2) < 2:
        raise NeedsLibrary("merges of tokens that are not bytes")
    tokens = Batch(Batch.of([text]).data, np.array([0, *itertools.accumulate(map(len, names))]))
    bpe = model_from_ranks(tokens, firsts, made_ids[firsts], byte_ids, split)

    joined = bpe.ids[bpe.merges if bpe.ranks is None else bpe.merges[np.argsort(bpe.ranks)]]
    listed, wanted = (some[:, 0] << 32 | some[:, 1] for some in (pairs, joined))
    order = np.argsort(listed, kind="stable")
    places = order[np.searchsorted(listed[order], wanted, "right") - 1]  # a pair's last listing counts
    if not np.array_equal(listed[places], wanted) or (np.diff(places) < 0).any():
        raise NeedsLibrary("merges that are in neither a learned order nor an order of ranks")
    return bpe


def _ids_of(vocab: dict[str, int], names: list[str]) -> np.ndarray:
    try:
        return np.fromiter(map(vocab.__getitem__, names), np.int64, len(names))
    except KeyError as error:
        raise ValueError(
            f"a merge joins or makes {error.args[0]!r:.60}, which is not in the vocabulary"
        ) from None


def _merged_parts(merges: list[Any]) -> list[str]:
    """Return left, right, left, right and so on. Older files write a merge as one string."""
    kinds = set(map(type, merges))
    if kinds == {str} and set(map(str.count, merges, itertools.repeat(" "))) == {1}:
        return " ".join(merges).split(" ")
    if kinds <= {list} and set(map(len, merges)) <= {2}:
        parts = list(itertools.chain.from_iterable(merges))
        if set(map(type, parts)) <= {str}:
            return parts
    raise ValueError("each merge must be two tokens")
