import math
from collections import Counter
from itertools import pairwise

import pytest
import torch

from bese.gpt import bigram, bigram_bpb
from bese.gpt.runtime import Runtime
from bese.gpt.score import Evaluator
from tests.gpt.toy import TOKEN_BYTES, VOCAB_SIZE, random_model, stutter, tiny_config
from tests.support import read_shard

CPU = Runtime(torch.device("cpu"), torch.float32)


@torch.no_grad()
def nats_token_by_token(model, tokens, length, stride):
    """Each target alone, with the context of the first window that reaches it."""
    nats = 0.0
    for place in range(1, len(tokens)):
        start = max(0, math.ceil((place - length) / stride)) * stride
        logits = model.logits(torch.tensor(tokens[start:place])[None])[0, -1]
        nats -= logits.log_softmax(0)[tokens[place]].item()
    return nats


@pytest.mark.parametrize("stride", [0, 1, 5, 16])
@pytest.mark.parametrize("count", [2, 16, 17, 18, 33, 60])
def test_every_target_is_scored_exactly_once(count, stride):
    config, tokens = tiny_config(val_batch_size=48), stutter(count, seed=count)
    model = random_model(config)
    score = Evaluator(tokens, 100, config, CPU).score(model, stride)
    nats = nats_token_by_token(model, tokens, 16, stride or 16)
    assert score.tokens == count - 1
    assert score.val_loss == pytest.approx(nats / (count - 1), rel=1e-5)
    assert score.val_bpb == pytest.approx(nats / math.log(2) / 100, rel=1e-5)


def test_the_bigram_score_equals_a_plain_count(data, monkeypatch):
    monkeypatch.setattr(bigram, "PAIR_CHUNK", 1000)
    train, val = (
        [
            token
            for path in sorted(data["data_path"].glob(f"*_{split}_*"))
            for token in read_shard(path).tolist()
        ]
        for split in ("train", "val")
    )
    pairs = Counter(pairwise(train))
    firsts = Counter(train[:-1])
    seconds = Counter(train[1:])
    followers = Counter(first for first, _ in pairs)
    bits = 0.0
    for first, second in pairwise(val):
        unigram = (seconds[second] + 1) / (len(train) - 1 + VOCAB_SIZE)
        bits -= math.log2(
            (pairs[first, second] + followers[first] * unigram) / (firsts[first] + followers[first])
        )
    assert bigram_bpb(**data) == pytest.approx(bits / TOKEN_BYTES[val[1:]].sum())
