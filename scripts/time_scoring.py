"""Check and time the stages that follow training, at the record's size. It needs no data.

    python scripts/time_scoring.py COMPILE=0

Each argument overrides a setting of PRESET=record. The weights and the tokens are random, so only the times,
the sizes and the agreement between the scores mean anything. The exit status is 1 if a check fails.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from bese.errors import InputError
from bese.gpt import GPT, Config, make_config
from bese.gpt.data import CALIBRATION_PASS_TOKENS
from bese.gpt.quantize import collect_hessians, compressor_name, pack_artifact, quantize, unpack_artifact
from bese.gpt.runtime import Runtime, choose_runtime
from bese.gpt.score import Evaluator, ttt_windows

BITS_A_WEIGHT = 3.55


@contextmanager
def timed(label: str, runtime: Runtime) -> Iterator[None]:
    started = time.perf_counter()
    yield
    runtime.wait_for_device()
    memory = f", peak {torch.cuda.max_memory_allocated() >> 20} MiB" if runtime.on_cuda else ""
    print(f"{label}: {time.perf_counter() - started:.2f} s{memory}", flush=True)


def check_artifact(model: GPT, config: Config, runtime: Runtime) -> bool:
    rows = max(1, min(CALIBRATION_PASS_TOKENS, config.calibration_tokens) // config.train_seq_len)
    passes = max(1, config.calibration_tokens // (rows * config.train_seq_len))
    batches = torch.randint(config.vocab_size, (passes, rows, config.train_seq_len), device=runtime.device)
    with timed(f"calibration on {batches.numel():,} tokens", runtime):
        hessians, _ = collect_hessians(model, batches)
    budget = int(BITS_A_WEIGHT / 8 * sum(weights.numel() for weights in model.parameters()))
    with timed("GPTQ and the search for the budget", runtime):
        tensors = quantize(model.state_dict(), model.roles(), config, hessians, budget)
    with timed("packing and unpacking", runtime):
        artifact = pack_artifact(tensors, compressor_name(config))
        model.load_state_dict({name: stored.weights() for name, stored in unpack_artifact(artifact).items()})
    print(f"the artifact has {len(artifact):,} of {budget:,} bytes")
    return 0.99 * budget <= len(artifact) <= budget


def check_scores(model: GPT, config: Config, runtime: Runtime) -> bool:
    """Score documents that repeat a few ids, so that test-time training has something to learn."""
    documents = np.random.default_rng(0).integers(
        2, 20, (config.ttt_batch_documents, config.train_seq_len + 96)
    )
    documents[:, 0] = config.bos_id
    documents[1:] = documents[0]  # Every document then has the same score, in a batch or alone.
    batch, alone = (np.append(part, config.bos_id) for part in (documents, documents[0]))
    eager = replace(runtime, compiles=False)
    with timed("documents mode, not compiled", runtime):
        fixed = Evaluator(batch, 1, config, eager).score(model, documents=True).val_loss
    with timed("the compiler's warm-up for ttt", runtime):
        take_score = Evaluator(batch, 1, config, runtime).scorer(model)
    read = len(documents) * sum(stop - start for start, _, stop in ttt_windows(documents.shape[1], config))
    with timed(f"ttt on {documents.size:,} targets, which reads {read:,} tokens", runtime):
        adapted = take_score().val_loss
    with timed("ttt on one of those documents, not compiled", runtime):
        expected = Evaluator(alone, 1, config, eager).scorer(model)().val_loss
    print(f"loss with fixed weights {fixed:.5f}, with ttt {adapted:.5f}, and for one document {expected:.5f}")
    return adapted < fixed and abs(adapted - expected) < 0.05 * (fixed - adapted)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("settings", metavar="NAME=VALUE", nargs="*")
    pairs = (setting.partition("=") for setting in parser.parse_args().settings)
    given = {name.lower(): value for name, _, value in pairs}
    try:
        config = make_config(**{"preset": "record", "vocab_size": 8192, "bos_id": 1} | given)
        runtime = choose_runtime(config)
    except InputError as error:
        parser.error(str(error))
    torch.manual_seed(0)
    model = GPT(config, runtime.dtype).to(runtime.device).requires_grad_(False)
    for weights in model.parameters():
        weights.add_(0.02 * torch.randn_like(weights))  # A new model's zero matrices would take no bytes.
    print(f"{runtime.describe()}, {runtime.dtype}, compile:{runtime.compiles:d}")
    passed = [check_artifact(model, config, runtime), check_scores(model, config, runtime)]
    print("passed" if all(passed) else "FAILED")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
