"""On a machine's first run, other processes compile the kernels of a job's later stages meanwhile.

Numba compiles on one thread only. Each process here runs its steps on a tiny text, which leaves their kernels
in the cache. The job itself works from the first stage on, so they meet in the middle.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bpe_fast import Batch, Encoder, Model, jit
from bpe_fast.batch import Scratch
from bpe_fast.split import SPLITS, split_batch
from bpe_fast.threads import thread_count

Step = tuple[str, int | str]  # a function below, and its argument


def merge(vocab_size: str) -> None:
    from bpe_fast import train  # An export need not import it.

    train([Batch.of([b"ab"])], int(vocab_size), threads=1)


def encode(id_count: str) -> None:
    text = Batch.of([b"ab"])
    Encoder(Model([], split="gpt2"), int(id_count)).encode_pieces(text, text)


def split(name: str) -> None:
    split_batch(Batch.of([b"ab"]), name, Scratch())


@contextlib.contextmanager
def compiling_ahead(steps: Sequence[Step], threads: int | None) -> Iterator[None]:
    """Start the steps in other processes if this block has to compile anything. They end with the block."""
    steps = [step for step in steps if step[0] != "split" or step[1] in SPLITS]  # A pattern has no kernel.
    children: list[subprocess.Popen] = []
    count = min(thread_count(threads) - 1, thread_count(None) - 1, len(steps))

    def start() -> None:
        folders = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
        options: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        options["env"] = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
        for first in range(count):
            words = [str(word) for step in steps[first::count] for word in step]
            with contextlib.suppress(OSError):  # Then this process compiles them all.
                children.append(subprocess.Popen([sys.executable, "-P", "-m", __name__, *words], **options))

    jit.before_compiling.append(start)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            jit.before_compiling.remove(start)
        for child in children:
            child.kill()
            child.wait()


if __name__ == "__main__":
    for name, argument in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        {"merge": merge, "encode": encode, "split": split}[name](argument)
