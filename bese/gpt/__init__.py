"""Train a GPT on shards, quantize it, and score it in bits per byte. This package needs torch.

    result = train(make_config(data_path="shards", out_dir="runs/first"))
    run = load_run(result.folder)

Read model.py, optim.py and train.py first. A record's script is these files joined:

    config  kernels  model  optim  data  quantize  score  checkpoint  checks  train  command_line

with model_file, token_tree and runtime, which they import. The other files serve only the installed package.
"""

from bese.gpt.bigram import bigram_bpb
from bese.gpt.config import Config, make_config
from bese.gpt.launch import load_artifact, train
from bese.gpt.model import GPT, UNSCORED, LanguageModel, Linear, Role, TiedHead, build_model, rms_norm
from bese.gpt.optim import Muon, WeightAverage, default_optimizers
from bese.gpt.quantize import collect_hessians, pack_artifact, quantize
from bese.gpt.saved_run import SavedRun, load_run, load_weights, score_model
from bese.gpt.train import DivergedError, TrainingResult

__all__ = [
    "GPT",
    "UNSCORED",
    "Config",
    "DivergedError",
    "LanguageModel",
    "Linear",
    "Muon",
    "Role",
    "SavedRun",
    "TiedHead",
    "TrainingResult",
    "WeightAverage",
    "bigram_bpb",
    "build_model",
    "collect_hessians",
    "default_optimizers",
    "load_artifact",
    "load_run",
    "load_weights",
    "make_config",
    "pack_artifact",
    "quantize",
    "rms_norm",
    "score_model",
    "train",
]
