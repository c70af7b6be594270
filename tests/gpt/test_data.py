import numpy as np
import pytest
import torch

from bese.gpt.data import TrainingBatches, split_batch
from bese.gpt.runtime import Runtime
from tests.gpt.toy import tiny_config
from tests.support import write_shard


@pytest.fixture
def shards(tmp_path):
    """The tokens 0 to 319, in shards that are short, empty and long."""
    parts = np.split(np.arange(320), [7, 7, 100])
    return [write_shard(tmp_path / f"{number}.bin", part) for number, part in enumerate(parts)]


def loader(shards, rank=0, ranks=1, **settings):
    runtime = Runtime(torch.device("cpu"), torch.float32, rank=rank, ranks=ranks)
    return TrainingBatches(shards, tiny_config(**settings), runtime)


def scored_rows(batch):
    rows = zip(batch[:, 0].flatten(0, 1).tolist(), batch[:, 1].flatten(0, 1).tolist(), strict=True)
    return [(ids, targets) for ids, targets in rows if max(targets) >= 0]


def test_batches_run_through_the_shards_and_start_again(shards):
    batches = torch.stack([loader(shards, shuffle=False).batch(step, 16) for step in range(6)])
    assert batches[:, :, 0].flatten().tolist() == [token % 320 for token in range(480)]
    assert batches[:, :, 1].flatten().tolist() == [token % 320 for token in range(1, 481)]


def test_each_shuffled_epoch_holds_every_token_once(shards):
    batches = loader(shards, shuffle=True)
    epochs = torch.cat([batches.batch(step, 16)[:, 0].flatten() for step in range(8)]).view(2, 320).tolist()
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(320))
    assert sorted(epochs[0]) != epochs[0] != epochs[1]


@pytest.mark.parametrize("ranks", range(2, 9))
@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_share_out_the_batch_of_one(shards, ranks, shuffle):
    for step in 0, 5:
        parts = [
            loader(shards, rank, ranks, shuffle=shuffle, micro_batch_tokens=32).batch(step, 16)
            for rank in range(ranks)
        ]
        whole = loader(shards, shuffle=shuffle).batch(step, 16)
        assert sorted(row for part in parts for row in scored_rows(part)) == sorted(scored_rows(whole))
        assert len({part.shape for part in parts}) == 1


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_the_baseline_accumulates_as_the_challenge_does(ranks):
    config = tiny_config(preset="baseline", train_seq_len=1024, train_batch_tokens=524288)
    assert split_batch(config, ranks, 1024) == (8 // ranks, 64)
