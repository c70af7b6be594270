import json
import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bese
from bese.reports.bigram import FOLDS, held_out_bits
from tests.support import prose, write_jsonl

SIZE = 6


def plain_model(pairs):
    counts = Counter(pairs)
    once, twice = (list(counts.values()).count(times) for times in (1, 2))
    discount = once / (once + 2 * twice) if once and twice else 0.5

    def probability(a, b):
        lower = (sum(y == b for _, y in counts) + 1) / (len(counts) + SIZE + 1)
        after = [count for (x, _), count in counts.items() if x == a]
        kept = max(counts[a, b] - discount, 0)
        return (kept + discount * len(after) * lower) / sum(after) if after else lower

    return probability


@given(st.lists(st.lists(st.integers(0, SIZE - 1), max_size=30), min_size=1, max_size=5))
def test_the_bits_are_those_of_a_plain_model_whose_probabilities_sum_to_one(documents):
    pairs = list(pairwise([SIZE, *(token for document in documents for token in [*document, SIZE])]))
    bits = 0
    for fold in np.array_split(range(len(pairs)), FOLDS):
        model = plain_model([pair for at, pair in enumerate(pairs) if at not in fold])
        assert sum(model(0, b) for b in range(SIZE + 1)) == pytest.approx(1)
        bits -= sum(math.log2(model(*pairs[at])) for at in fold)
    ids = np.array([token for document in documents for token in document], np.uint16)
    assert held_out_bits(ids, np.cumsum([0, *map(len, documents)]), SIZE) == pytest.approx(bits)


def test_random_ids_cost_no_less_than_their_entropy():
    ids = np.random.default_rng(0).integers(64, size=20_000)
    assert 6 < held_out_bits(ids, np.array([0, len(ids)]), 64) / len(ids) < 6.3


def test_compare_gives_the_figure_and_marks_a_lossy_one(command, tmp_path):
    files = [tmp_path / f"{alphabet}.json" for alphabet in ("bytes", "bese")]
    for file in files:
        bese.train(prose(20, seed=1), 280, file.stem).save(file)
    arguments = ["compare", *files, "--corpus", write_jsonl(tmp_path / "a.jsonl", prose(20))]
    lossless, lossy = (
        row["bigram_bpb"] for row in json.loads(command(*arguments, "--json")[1])["tokenizers"]
    )
    table = command(*arguments)[1]
    assert 0 < lossless < 8 and f"{lossless:.4f}  " in table and f"{lossy:.4f} LOSSY" in table
