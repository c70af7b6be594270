"""Check and time the baseline shape on one GPU, with made-up tokens. Exits 1 if a check fails."""

import argparse
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from bese.errors import InputError
from bese.gpt import Config, make_config
from bese.gpt.learner import Learner
from bese.gpt.loader import split_batch
from bese.gpt.model import GPT
from bese.gpt.runtime import Runtime, choose_runtime

VOCAB_SIZE = 1024
COMPILING_STEPS = 3
CHALLENGE_STEP_MS = 441  # the challenge's own script on one H100, as BESE's author reported it
LOSS_TOLERANCE = 0.01  # relative, between bf16 and float32


def counting_batch(config: Config) -> Tensor:
    """Rows that count upwards from a random id, which any working model soon learns."""
    passes, rows = split_batch(config, ranks=1)
    firsts = torch.randint(VOCAB_SIZE, (passes, 1, rows, 1), generator=torch.Generator().manual_seed(0))
    ids = firsts + torch.arange(config.train_seq_len)
    return torch.cat((ids, ids + 1), dim=1) % VOCAB_SIZE


@contextmanager
def host_waits_forbidden(runtime: Runtime) -> Iterator[None]:
    if runtime.on_cuda:
        torch.cuda.set_sync_debug_mode("error")
    yield
    if runtime.on_cuda:
        torch.cuda.set_sync_debug_mode("default")


@torch.no_grad()
def gap_to_cpu(learner: Learner, ids: Tensor) -> float:
    """The compiled model's loss against plain float32 on the CPU, on targets that it cannot foresee."""
    targets = ids.flip(1)
    reference = GPT(learner.config)
    reference.load_state_dict(learner.model.state_dict())
    loss = learner.summed_loss(ids, targets).item()
    torch.backends.cuda.enable_math_sdp(True)  # the switch holds for the CPU too
    return abs(loss / reference(ids.cpu(), targets.cpu()).item() - 1)


def check(config: Config, steps: int) -> bool:
    runtime = choose_runtime(config)
    learner, batch = Learner(config, runtime), counting_batch(config).to(runtime.device)
    print(f"{runtime.describe()}, {runtime.dtype}, compile:{runtime.compiles:d}, torch {torch.__version__}")
    for step in range(COMPILING_STEPS):  # a graph break or a missing flash kernel raises here
        learner.step(batch, step).read()
    started = time.perf_counter()
    with host_waits_forbidden(runtime):
        reports = [learner.step(batch, COMPILING_STEPS + step) for step in range(steps)]
    loss, _ = reports[-1].read()
    seconds = (time.perf_counter() - started) / steps
    print(f"{1000 * seconds:.1f} ms a step, {config.train_batch_tokens / seconds:,.0f} tokens a second")
    if runtime.on_cuda:
        print(f"the challenge's script takes about {CHALLENGE_STEP_MS} ms on one H100")

    gap = gap_to_cpu(learner, batch[0, 0, :2].contiguous())
    checks = {
        f"the loss fell to {loss:.3f}": loss < 0.9 * math.log(VOCAB_SIZE),
        f"the loss is {gap:.3%} from the CPU's in float32": gap < LOSS_TOLERANCE,
    }
    for finding, passed in checks.items():
        print("ok    " if passed else "FAILED", finding)
    return all(checks.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30, help="steps to time")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu: the small preset")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        return 0 if check(make_config(device=arguments.device, vocab_size=VOCAB_SIZE), arguments.steps) else 1
    except InputError:
        print("error: torch sees no GPU. --device cpu tries the script without one.", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
