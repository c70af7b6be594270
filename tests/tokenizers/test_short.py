"""`encode` and `decode` of a short text must give what the batch path gives."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bese
from bese.tokenizers.short import CALLS_BEFORE_CHAINING, MAX_BYTES, MAX_IDS
from tests.support import texts, unpack

pytestmark = pytest.mark.filterwarnings("ignore::bese.BeseWarning")


def warmed_up(tokenizer):
    for _ in range(CALLS_BEFORE_CHAINING + 1):
        tokenizer.decode(tokenizer.encode("we")), tokenizer.decode_bytes([])
    assert tokenizer._short.decode(tokenizer._short.encode("we")) == "we"
    return tokenizer


def check(tokenizer, some_texts):
    ids, offsets = tokenizer.encode_batch(some_texts)
    rows = unpack(ids, offsets)
    assert list(map(tokenizer.encode, some_texts)) == rows
    decoded = tokenizer.decode_documents(ids, offsets).to_list()
    assert list(map(tokenizer.decode_bytes, rows)) == decoded
    assert list(map(tokenizer.decode, rows)) == [text.decode(errors="replace") for text in decoded]


@settings(max_examples=50)
@given(st.lists(texts, min_size=1, max_size=4), st.lists(st.integers(0, 10**6), max_size=20))
def test_each_kind_gives_the_batch_paths_results(any_kind, some_texts, numbers):
    check(warmed_up(any_kind), some_texts)
    ids = np.array(numbers, int) % any_kind.vocab_size
    assert any_kind.decode_bytes(ids) == any_kind.decode_documents(ids, np.array([0, len(ids)])).text(0)


def test_texts_at_the_limits(any_kind):
    parts = "A", "aB", " ", "\ue001", "語", "the nation "
    sizes = MAX_IDS - 1, MAX_IDS, MAX_IDS + 1, MAX_BYTES, MAX_BYTES + 1
    check(warmed_up(any_kind), [(part * size).encode()[:size] for part in parts for size in sizes])


@pytest.mark.parametrize(
    "name",
    ["gpt2", "pythia-70m", "SmolLM2-135M-Instruct", "llama4", "llama2.model", "fineweb_8192_caseops.model"],
)
def test_published_tokenizers_give_the_batch_paths_results(models, test_data, real_texts, name):
    tokenizer = bese.load(test_data / "sentencepiece" / name if name.endswith(".model") else models / name)
    hard = ["", "a\x04b", "two    spaces", "e\u0301", "ﷺ" * 1300, "A" * 4000, "aB" * 2000, "=" * 4096]
    check(warmed_up(tokenizer), hard + [line for text in real_texts for line in text.splitlines()[:5]])


@pytest.mark.parametrize(
    "ids", [[320], [65_541], [-1], [5.0], ["5"], [[5]], [None], np.array([[5]]), [2**70]]
)
def test_a_bad_id_is_still_refused(tokenizer, ids):
    with pytest.raises(bese.InputError):
        warmed_up(tokenizer).decode(ids)


def test_no_object_is_leaked_or_freed_twice(tokenizer):
    text, number = "the nation, naïve", max(warmed_up(tokenizer).encode("the nation"))
    before = np.array([sys.getallocatedblocks(), *map(sys.getrefcount, (None, text, number))])
    for _ in range(20_000):
        (
            tokenizer.decode(tokenizer.encode(text)),
            tokenizer._short.encode("\ud800"),
            tokenizer._short.decode([2**70]),
        )
    after = np.array([sys.getallocatedblocks(), *map(sys.getrefcount, (None, text, number))])
    assert np.abs(after - before).max() < 1000 and gc.isenabled()


def test_threads_and_forked_children_share_a_tokenizer(tokenizer, documents):
    expected, interval = unpack(*warmed_up(tokenizer).encode_batch(documents)), sys.getswitchinterval()

    def agrees(_=None):
        rows = list(map(tokenizer.encode, documents * 20))
        return rows == expected * 20 and list(map(tokenizer.decode, rows)) == documents * 20

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            results = threads.map(agrees, range(8))
            if not (child := os.fork()):
                os._exit(not agrees())
            assert all(results) and os.waitpid(child, 0)[1] == 0
    finally:
        sys.setswitchinterval(interval)
