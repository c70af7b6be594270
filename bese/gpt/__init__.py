"""Train a GPT on shards, quantize it, and score it in bits per byte. This package needs torch.

    result = train(make_config(data_path="shards", out_dir="runs/first"))
    run = load_run(result.folder)

Read training.py first: it calls the stages in order. Each stage has a folder: `settings`, `models`,
`optimization`, `quantizing` and `scoring`. saved_run.py opens a finished run.
"""

from bese.gpt.launch import train
from bese.gpt.models.contract import LanguageModel, Linear, Role, TiedHead, rms_norm
from bese.gpt.models.model import GPT
from bese.gpt.models.model_file import build_model
from bese.gpt.optimization.loop import DivergedError
from bese.gpt.optimization.optimizers import WeightAverage
from bese.gpt.quantizing.artifact import load_artifact, pack_artifact
from bese.gpt.quantizing.gptq import collect_hessians
from bese.gpt.quantizing.quantization import quantize
from bese.gpt.saved_run import SavedRun, load_run, score_model
from bese.gpt.scoring.bigram import bigram_bpb
from bese.gpt.settings.config import Config, make_config
from bese.gpt.training import TrainingResult
from bese.gpt.weights_file import load_weights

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
    "WeightAverage",
    "bigram_bpb",
    "build_model",
    "collect_hessians",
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
