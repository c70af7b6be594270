import itertools
import threading

import numpy as np
import pytest

import bese
from bese.tokenizers.batching import IdCollector
from bpe_fast import Batch
from bpe_fast.batch import BATCH_BYTES
from bpe_fast.threads import run_on_threads


@pytest.mark.parametrize("expected_ids", [0, 100])
def test_parts_are_joined_by_number_whenever_they_arrive(expected_ids):
    parts = [Batch.of(texts) for texts in ([b"to", b""], [], [b"be"], [b"or", b"not"])]
    for order in itertools.permutations(range(len(parts))):
        collector = IdCollector(expected_ids, np.uint8)
        for number in order:
            collector.add(number, (parts[number].data[: parts[number].size], parts[number].offsets))
        ids, offsets = collector.finish()
        assert (ids.tobytes(), offsets.tolist()) == (b"tobeornot", [0, 2, 2, 4, 6, 9])


@pytest.mark.parametrize("caller_fails", [False, True])
def test_a_failure_on_either_thread_reaches_the_caller(caller_fails):
    caller, both_working = threading.current_thread(), threading.Barrier(2, timeout=60)

    def task(number):
        both_working.wait()
        if (threading.current_thread() is caller) == caller_fails:
            raise LookupError(number)

    with pytest.raises(LookupError):
        run_on_threads(task, range(2), threads=2)


@pytest.mark.parametrize("threads", [1, 4])
def test_a_bad_text_late_in_a_large_batch_is_refused(tokenizer, threads):
    with pytest.raises(bese.InputError, match="not NoneType"):
        tokenizer.encode_batch([*["x " * (BATCH_BYTES // 2)] * 5, None, "y"], threads=threads)
