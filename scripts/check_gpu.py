"""Check and time a preset's training step on one GPU, with made-up tokens. Exits 1 if a check fails."""

import argparse
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from bese.errors import InputError
from bese.gpt import GPT, Config, build_model, make_config
from bese.gpt.checks import choose_kernels
from bese.gpt.config import PRESETS
from bese.gpt.data import split_batch
from bese.gpt.optim import Schedule, Trainer, schedule_forms
from bese.gpt.runtime import Runtime, choose_runtime

COMPILING_STEPS = 3
LOSS_TOLERANCE = 0.01  # This is relative, between bf16 and float32.
# The record's batch is cut to one GPU's share of eight.
SHAPES = {"record": {"vocab_size": 8192, "train_batch_tokens": 98304}}


def counting_batch(config: Config) -> Tensor:
    """Return rows that count upwards from a random id, which any working model soon learns."""
    passes, rows = split_batch(config, 1, config.train_seq_len)
    firsts = torch.randint(
        config.vocab_size, (passes, 1, rows, 1), generator=torch.Generator().manual_seed(0)
    )
    ids = firsts + torch.arange(config.train_seq_len)
    return torch.cat((ids, ids + 1), dim=1) % config.vocab_size


@contextmanager
def host_waits_forbidden(runtime: Runtime) -> Iterator[None]:
    if runtime.on_cuda:
        torch.cuda.set_sync_debug_mode("error")
    yield
    if runtime.on_cuda:
        torch.cuda.set_sync_debug_mode("default")


@torch.no_grad()
def gap_to_cpu(trainer: Trainer, ids: Tensor) -> float:
    """Compare the model's loss with plain float32 on the CPU, on targets that it cannot foresee."""
    targets = ids.flip(1)
    reference = GPT(trainer.config)
    reference.load_state_dict(trainer.model.state_dict())
    return abs(trainer.model(ids, targets).item() / reference(ids.cpu(), targets.cpu()).item() - 1)


def time_steps(trainer: Trainer, batch: Tensor, schedule: Schedule, steps: int) -> tuple[float, float]:
    """Return the seconds that a step takes, and the last loss."""
    for step in range(COMPILING_STEPS):  # A graph break raises here.
        trainer.step(batch, step, schedule).read()
    started = time.perf_counter()
    with host_waits_forbidden(trainer.runtime):
        reports = [trainer.step(batch, COMPILING_STEPS + step, schedule) for step in range(steps)]
    loss, _ = reports[-1].read()
    return (time.perf_counter() - started) / steps, loss


def check(config: Config, steps: int) -> bool:
    runtime = choose_runtime(config)
    trainer, batch = (
        Trainer(build_model(config, runtime.dtype), runtime),
        counting_batch(config).to(runtime.device),
    )
    print(f"{runtime.describe()}, {runtime.dtype}, compile:{runtime.compiles:d}, torch {torch.__version__}")
    checks = {line: not line.startswith("NOTICE") for line in choose_kernels(trainer, lambda length: batch)}
    for schedule in schedule_forms(config):
        seconds, loss = time_steps(trainer, batch, schedule._replace(rate_scale=1.0), steps)
        form = "" if config.loop_passes == 1 else " with the loop" if schedule.looped else " before the loop"
        speed = config.train_batch_tokens / seconds
        memory = f", {torch.cuda.max_memory_allocated() >> 20:,} MiB" if runtime.on_cuda else ""
        print(f"{1000 * seconds:.1f} ms a step{form}, {speed:,.0f} tokens a second{memory}")

    gap = gap_to_cpu(trainer, batch[0, 0, :1])
    checks[f"the loss fell to {loss:.3f}"] = loss < 0.9 * math.log(config.vocab_size)
    checks[f"the loss is {gap:.3%} from the CPU's in float32"] = gap < LOSS_TOLERANCE
    for finding, passed in checks.items():
        print("ok    " if passed else "FAILED", finding)
    return all(checks.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30, help="steps to time")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu: the small preset")
    parser.add_argument("--preset", choices=("auto", *PRESETS), default="auto")
    parser.add_argument("--kernels", choices=("auto", "0", "1"), default="auto", help="0: plain torch")
    settings = vars(parser.parse_args())
    steps = settings.pop("steps")
    if steps < 1:
        parser.error("--steps must be at least 1")
    settings |= {"vocab_size": 1024, "bos_id": 1} | SHAPES.get(settings["preset"], {})
    try:
        return 0 if check(make_config(**settings), steps) else 1
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
