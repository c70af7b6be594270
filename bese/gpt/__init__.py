"""Train the challenge's baseline GPT on shards, and score it in bits per byte. Needs torch.

result = train(make_config(data_path="shards", out_dir="runs/first"))
run = load_run(result.folder)
"""

from bese.gpt.bigram import bigram_bpb
from bese.gpt.config import Config, make_config
from bese.gpt.contract import LanguageModel, Linear, Role, TiedHead, rms_norm
from bese.gpt.launch import train
from bese.gpt.loop import DivergedError
from bese.gpt.model import GPT
from bese.gpt.saved_run import SavedRun, load_run
from bese.gpt.training import TrainingResult

__all__ = [
    "GPT",
    "Config",
    "DivergedError",
    "LanguageModel",
    "Linear",
    "Role",
    "SavedRun",
    "TiedHead",
    "TrainingResult",
    "bigram_bpb",
    "load_run",
    "make_config",
    "rms_norm",
    "train",
]
