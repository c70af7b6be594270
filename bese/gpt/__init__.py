"""Train the challenge's baseline GPT on shards, and score it in bits per byte. Needs torch.

result = train(make_config(data_path="shards", out_dir="runs/first"))
run = load_run(result.folder)
"""

from collections.abc import Callable

from bese.gpt.bigram import bigram_bpb
from bese.gpt.config import Config, make_config
from bese.gpt.loop import DivergedError
from bese.gpt.saved_run import SavedRun, load_run
from bese.gpt.script import build_script
from bese.gpt.training import TrainingResult, run_training

__all__ = [
    "Config",
    "DivergedError",
    "SavedRun",
    "TrainingResult",
    "bigram_bpb",
    "load_run",
    "make_config",
    "train",
]


def train(config: Config, *, echo: Callable[[str], object] = print) -> TrainingResult:
    """Train, write the run to `config.out_dir`, and score it. `echo` gets each line of output."""
    return run_training(config, build_script(), echo)
