"""A dataset and a model small enough to train in a blink."""

import json
import os
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import torch

from bese.gpt import Config, build_model, make_config, train
from bese.gpt.model import GPT
from bese.gpt.optim import Schedule, Trainer
from bese.gpt.runtime import Runtime
from tests.support import write_shard

ROOT = Path(__file__).parents[2]
FROZEN = ROOT / "tests/fixtures/gpt"
LAUNCHER = ROOT / "train_gpt.py"
TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2"]
CPU = Runtime(torch.device("cpu"), torch.float32)
FULL_RATE = Schedule(progress=0.0, rate_scale=1.0, looped=True, seq_len=16)

# The 38 base ids of a published BESE file, and two merges.
TOKENIZER = {
    "tokenizer_type": "bese_bpe",
    "single_letters": "etaoinsr",
    "groups": ["bcdf", "ghjk", "lmpq", "uvwx", "yz"],
    "merges": [[[4, 5], 38], [[38, 6], 39]],
}
TOKEN_BYTES = np.array([0] * 4 + [1] * 8 + [0] * 5 + [1] * 21 + [2, 3])
VOCAB_SIZE = len(TOKEN_BYTES)
TINY = {
    "device": "cpu",
    "precision": "fp32",
    "threads": 1,
    "num_layers": 2,
    "model_dim": 16,
    "num_heads": 2,
    "num_kv_heads": 1,
    "train_seq_len": 16,
    "train_batch_tokens": 80,
    "iterations": 12,
    "keep_float_max_numel": 0,
}


def stutter(count, seed):
    """Random ids, each said three times: a bigram cannot tell where a run ends, but a GPT can."""
    return np.random.default_rng(seed).integers(4, VOCAB_SIZE, count).repeat(3)[:count]


def write_dataset(folder, seed=0):
    """Bare shards, as the challenge ships them. Returns the settings that name them."""
    folder.mkdir(parents=True)
    write_shard(folder / "fineweb_val_000000.bin", stutter(301, seed))
    write_shard(folder / "fineweb_train_000000.bin", stutter(1500, seed + 1))
    write_shard(folder / "fineweb_train_000001.bin", stutter(18500, seed + 2))
    (folder / "toy.json").write_text(json.dumps(TOKENIZER))
    return {"data_path": folder, "tokenizer_path": folder / "toy.json"}


def tiny_config(**settings):
    return make_config(**(TINY | {"vocab_size": VOCAB_SIZE} | settings))


def train_tiny(out_dir, echo=lambda line: None, **settings):
    return train(make_config(**(TINY | settings), out_dir=out_dir), echo=echo)


def new_trainer(config, runtime=CPU):
    return Trainer(build_model(config, runtime.dtype), runtime)


def random_model(config):
    """A new model's blocks are the identity, which would hide most faults."""
    torch.manual_seed(0)
    model = GPT(config)
    for weights in model.parameters():
        torch.nn.init.normal_(weights, std=0.5)
    return model


def environment(**settings):
    """The test's environment with exactly these settings."""
    names = {spec.name.upper() for spec in fields(Config)}
    inherited = {name: value for name, value in os.environ.items() if name not in names}
    return inherited | {name.upper(): str(value) for name, value in settings.items()}


def launch(*arguments, cwd=None, **settings):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment(**settings), cwd=cwd, capture_output=True, text=True)
