"""Train a GPT on shards, quantize it, and score it in bits per byte. This package needs torch.

    result = train(make_config(data_path="shards", out_dir="runs/first"))
    run = load_run(result.folder)

Read training.py first: it calls the stages in order. Then read the part that you want to change:

- settings: config.py, techniques.py and presets.py
- the model: contract.py, model.py and attention.py, then kernels.py (GPU) and model_file.py (your own)
- training: loop.py, learner.py, optimizers.py and schedule.py
- quantizing and scoring: finishing.py, quantization.py and evaluation.py
"""

from bese.gpt.artifact import load_artifact, pack_artifact
from bese.gpt.bigram import bigram_bpb
from bese.gpt.config import Config, make_config
from bese.gpt.contract import LanguageModel, Linear, Role, TiedHead, rms_norm
from bese.gpt.gptq import collect_hessians
from bese.gpt.launch import train
from bese.gpt.loop import DivergedError
from bese.gpt.model import GPT
from bese.gpt.model_file import build_model
from bese.gpt.optimizers import WeightAverage
from bese.gpt.quantization import quantize
from bese.gpt.saved_run import SavedRun, load_run, score_model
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
