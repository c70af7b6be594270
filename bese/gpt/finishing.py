"""The stages that follow training: quantize the weights, write the artifact, and score what was written."""

import math
import time
from dataclasses import dataclass

import torch

from bese.formats.dataset import Dataset
from bese.formats.files import read_file
from bese.formats.run import SIZE_CAP_BYTES, Score
from bese.gpt.artifact import artifact_name, codec_name, load_artifact, pack_artifact
from bese.gpt.config import Config
from bese.gpt.contract import LanguageModel
from bese.gpt.evaluation import Evaluator
from bese.gpt.journal import Journal
from bese.gpt.loader import TrainingBatches
from bese.gpt.loop import require_finite
from bese.gpt.planning import describe_size
from bese.gpt.runtime import Runtime


@dataclass(frozen=True)
class TrainedRun:
    config: Config
    runtime: Runtime
    model: LanguageModel  # It has the averaged float weights, and it has passed the causality check.
    dataset: Dataset
    batches: TrainingBatches
    evaluator: Evaluator
    journal: Journal
    step: int
    train_seconds: float
    unquantized: Score
    code_bytes: int


@dataclass(frozen=True)
class Outcome:
    score: Score
    quantized_score: Score
    codec: str
    artifact_file: str
    artifact: bytes  # Only rank 0 needs it.
    eval_seconds: float
    calibration_seconds: float = 0.0  # These count as training time.


def describe_artifact_plan(config: Config, model: LanguageModel, code_bytes: int) -> list[str]:
    """Return the lines about the artifact's size that are printed before the first step."""
    return describe_size(config, code_bytes)


def finish_run(trained: TrainedRun) -> Outcome:
    """Write and score the artifact. The model is left with the weights that were read back from it."""
    config, log = trained.config, trained.journal.log
    artifact = _write_artifact(trained)
    summed_loss = trained.runtime.compiled(trained.model)

    started = time.perf_counter()
    score = quantized = trained.evaluator.score(summed_loss)
    if trained.runtime.rank == 0 and not math.isfinite(score.val_loss):
        (trained.journal.folder / artifact_name(config)).unlink()
    require_finite(score.val_loss, "quantized model's loss", trained.step)
    log(f"quantization: bpb_before:{trained.unquantized.val_bpb:.6f} bpb_after:{quantized.val_bpb:.6f}")
    if config.eval_stride:
        score = trained.evaluator.score(summed_loss, config.eval_stride)
    eval_seconds = time.perf_counter() - started

    name = f"final_{codec_name(config).replace('+', '_')}_roundtrip"
    stride = f" eval_stride:{config.eval_stride}" if config.eval_stride else ""
    log(
        f"score_label: {trained.dataset.label}",
        f"{name} val_loss:{score.val_loss:.4f} val_bpb:{score.val_bpb:.4f} "
        f"eval_time:{1000 * eval_seconds:.0f}ms{stride}",
        f"{name}_exact val_loss:{score.val_loss:.8f} val_bpb:{score.val_bpb:.8f}{stride}",
    )
    return Outcome(score, quantized, codec_name(config), artifact_name(config), artifact, eval_seconds)


def _write_artifact(trained: TrainedRun) -> bytes:
    config, runtime, model, journal = trained.config, trained.runtime, trained.model, trained.journal
    path, codec = journal.folder / artifact_name(config), codec_name(config)
    artifact = b""
    if runtime.rank == 0:
        journal.save(path.name, pack_artifact(model.state_dict(), config))
        model.load_state_dict(load_artifact(path))
        artifact = read_file(path, "model")
    if runtime.ranks > 1:
        for weights in model.parameters():
            torch.distributed.broadcast(weights.detach(), src=0)
    total = len(artifact) + trained.code_bytes
    journal.log(
        f"Code size: {trained.code_bytes} bytes",
        f"Serialized model {codec}: {len(artifact)} bytes",
        f"Total submission size {codec}: {total} bytes",
    )
    if total > SIZE_CAP_BYTES:
        journal.log(f"WARNING: that is {total - SIZE_CAP_BYTES:,} bytes over the challenge's cap.")
    return artifact
