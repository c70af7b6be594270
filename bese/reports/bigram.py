"""Screen a tokenizer in seconds, by how well a Kneser-Ney bigram model predicts its ids."""

import numpy as np

FOLDS = 10


def held_out_bits(ids: np.ndarray, offsets: np.ndarray, vocab_size: int) -> float:
    """Return the bits that these documents cost, with the mark that ends each. They have no marks yet.

    The ids are cut into FOLDS stretches, and each is predicted from the counts of the others. So every
    tokenizer is scored on all of the text, and no id is predicted by a model that has counted it.
    """
    size = vocab_size + 1  # The last id marks the ends of the documents.
    stream = np.insert(ids.astype(np.int64), offsets, vocab_size)
    pairs = stream[:-1] * size + stream[1:]
    folds = [np.unique(fold, return_counts=True) for fold in np.array_split(pairs, FOLDS)]
    known, places = np.unique(np.concatenate([fold for fold, _ in folds]), return_inverse=True)
    counts = np.bincount(places, np.concatenate([times for _, times in folds]))
    first, second = np.divmod(known, size)
    bits = 0.0
    for fold, times in folds:
        asked, others = np.searchsorted(known, fold), counts.copy()
        others[asked] -= times
        bits -= times @ np.log2(_kneser_ney(first, second, others, size)[asked])
    return float(bits)


def _kneser_ney(first: np.ndarray, second: np.ndarray, counts: np.ndarray, size: int) -> np.ndarray:
    """Return P(second | first) for each pair, by interpolated Kneser-Ney with Ney's estimate of the discount.

    Each pair that was seen gives up the discount. That mass is shared among all ids by how many different
    ids each was seen after, plus one, so that an id that was never seen keeps a probability.
    """
    is_seen, once, twice = counts > 0, (counts == 1).sum(), (counts == 2).sum()
    discount = once / (once + 2 * twice) if once and twice else 0.5
    continuation = (np.bincount(second, is_seen, size) + 1) / (is_seen.sum() + size)
    totals, followers = (np.bincount(first, weights, size)[first] for weights in (counts, is_seen))
    shared = np.where(totals, discount * followers, 1) * continuation[second]
    return (np.maximum(counts - discount, 0) + shared) / np.maximum(totals, 1)
