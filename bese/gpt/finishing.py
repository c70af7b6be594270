"""After training, calibrate, quantize, write the artifact, and score what was written."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bese.formats.dataset import Dataset
from bese.formats.run import SIZE_CAP_BYTES, Score
from bese.gpt.models.contract import LanguageModel
from bese.gpt.optimization.loop import TrainingLoop, require_finite
from bese.gpt.quantizing.artifact import load_artifact, pack_artifact
from bese.gpt.quantizing.gptq import collect_hessians
from bese.gpt.quantizing.quantization import artifact_budget, codec_name, compressor_name, quantize

CALIBRATION_PASS_TOKENS = 1 << 15
PROGRESS_SECONDS = 20


@dataclass(frozen=True)
class TrainedRun:
    loop: TrainingLoop  # It has ended.
    model: LanguageModel  # It has the averaged float weights, and it has passed the causality check.
    unquantized: Score
    dataset: Dataset
    code_bytes: int


@dataclass(frozen=True)
class FinalScores:
    score: Score
    quantized_score: Score
    codec: str
    artifact_file: str
    artifact: bytes  # Only rank 0 needs it.
    eval_seconds: float
    calibration_seconds: float = 0.0  # These count as training time.


def finish_run(trained: TrainedRun) -> FinalScores:
    """Write and score the artifact. The model is left with the weights that were read back from it."""
    loop, model = trained.loop, trained.model
    config, runtime, log = loop.learner.config, loop.learner.runtime, loop.writer.log
    codec, file_name = codec_name(config), f"final_model.int{config.quant_bits}.ptz"
    hessians, calibration_seconds = _calibrate(trained) if config.quantizer == "gptq" else ({}, 0.0)
    artifact = _write_artifact(trained, hessians, file_name)
    del hessians

    started = time.perf_counter()
    score = quantized = loop.evaluator.score(runtime.compiled(model))
    eval_seconds = time.perf_counter() - started
    if runtime.rank == 0 and not math.isfinite(score.val_loss):
        (loop.writer.folder / file_name).unlink()
    require_finite(score.val_loss, "quantized model's loss", loop.step)
    log(f"quantization: bpb_before:{trained.unquantized.val_bpb:.6f} bpb_after:{quantized.val_bpb:.6f}")

    how = f" eval_mode:{config.eval_mode}" if config.eval_mode != "stream" else ""
    how += f" eval_stride:{config.eval_stride}" if config.eval_stride else ""
    if how:
        if config.eval_mode == "ttt":
            model.requires_grad_(False)  # A compiled pass would otherwise compute the weights' gradients too.
        # As in training, compiling is off the clock.
        take_score = loop.evaluator.scorer(model, _progress_logger(log))
        started = time.perf_counter()
        score = take_score()
        eval_seconds += time.perf_counter() - started
        require_finite(score.val_loss, "final loss", loop.step)

    name = f"final_{codec.replace('+', '_')}_roundtrip"
    log(
        f"score_label: {trained.dataset.label}",
        f"{name} val_loss:{score.val_loss:.4f} val_bpb:{score.val_bpb:.4f} "
        f"eval_time:{1000 * eval_seconds:.0f}ms{how}",
        f"{name}_exact val_loss:{score.val_loss:.8f} val_bpb:{score.val_bpb:.8f}{how}",
    )
    return FinalScores(score, quantized, codec, file_name, artifact, eval_seconds, calibration_seconds)


def _progress_logger(log: Callable[[str], None]) -> Callable[[float], None]:
    """Return a function that takes the share done, and logs it at most once in PROGRESS_SECONDS."""
    last_logged = time.perf_counter()

    def report(share: float) -> None:
        nonlocal last_logged
        if time.perf_counter() - last_logged > PROGRESS_SECONDS:
            last_logged = time.perf_counter()
            log(f"ttt_progress:{share:.0%}")

    return report


def _calibrate(trained: TrainedRun) -> tuple[dict[str, Tensor], float]:
    """Return the Hessians of random training sequences, summed over the ranks, and the seconds taken."""
    loop = trained.loop
    config, runtime, ring = loop.learner.config, loop.learner.runtime, loop.batches.ring
    started, length = time.perf_counter(), config.train_seq_len
    count = max(runtime.ranks, config.calibration_tokens // length)
    mine = np.random.default_rng(config.seed).integers(ring.size, size=count)[runtime.rank :: runtime.ranks]
    pass_tokens = min(CALIBRATION_PASS_TOKENS, config.micro_batch_tokens, config.train_batch_tokens)
    rows = max(1, pass_tokens // length)

    def read_batch(starts: np.ndarray) -> Tensor:
        ids = np.array([ring.read(start, length) for start in starts], np.int64)
        return torch.from_numpy(ids).to(runtime.device)

    batches = (read_batch(mine[at : at + rows]) for at in range(0, len(mine), rows))
    # A fifth of the time that the cap leaves is kept for the sum over the ranks.
    allowed = 0.8 * ((config.max_wallclock_seconds or math.inf) - loop.seconds())
    hessians, tokens = collect_hessians(trained.model, batches, allowed)
    tokens_read = torch.tensor(tokens, device=runtime.device)
    for tensor in *hessians.values(), tokens_read:
        runtime.sum_over_ranks(tensor)
    tokens, seconds = int(tokens_read), time.perf_counter() - started
    loop.writer.log(
        f"calibration: tokens:{tokens}/{count * length} calibration_time:{1000 * seconds:.0f}ms "
        f"train_time:{1000 * (loop.seconds() + seconds):.0f}ms"
    )
    return hessians, seconds


def _write_artifact(trained: TrainedRun, hessians: dict[str, Tensor], file_name: str) -> bytes:
    """Write the artifact on rank 0, and give every rank the weights that are read back from that file."""
    model, learner, writer = trained.model, trained.loop.learner, trained.loop.writer
    config, runtime = learner.config, learner.runtime
    artifact, budget, codec = b"", artifact_budget(config, trained.code_bytes), codec_name(config)
    if runtime.rank == 0:
        tensors = quantize(model.state_dict(), model.roles(), config, hessians, budget)
        artifact = pack_artifact(tensors, compressor_name(config))
        writer.save(file_name, artifact)
        model.load_state_dict(load_artifact(writer.folder / file_name))
    if runtime.ranks > 1:
        for weights in model.parameters():
            torch.distributed.broadcast(weights.detach(), src=0)
    total = len(artifact) + trained.code_bytes
    writer.log(
        f"Code size: {trained.code_bytes} bytes",
        f"Serialized model {codec}: {len(artifact)} bytes",
        f"Total submission size {codec}: {total} bytes",
    )
    if len(artifact) < 0.99 * budget:
        writer.log(
            f"WARNING: the weights fill {len(artifact) / budget:.1%} of their budget. "
            "Raise QUANT_BITS, or the model's size."
        )
    if total > SIZE_CAP_BYTES:
        writer.log(f"WARNING: that is {total - SIZE_CAP_BYTES:,} bytes over the challenge's cap.")
    return artifact
