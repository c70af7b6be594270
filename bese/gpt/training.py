"""A whole run: check the inputs, say the plan, train, write the artifact, and score what was written."""

import hashlib
import math
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import sentencepiece
import torch

from bese.errors import InputError
from bese.formats.dataset import Dataset, open_dataset
from bese.formats.files import read_file
from bese.formats.run import RUN_NAME, RUN_TABLE_NAME, SIZE_CAP_BYTES, RunSummary, Score
from bese.formats.shard import SPLITS
from bese.gpt.artifact import artifact_name, codec_name, load_artifact, pack_artifact
from bese.gpt.checkpoint import CHECKPOINT_NAME, load_checkpoint
from bese.gpt.config import Config
from bese.gpt.evaluation import Evaluator
from bese.gpt.journal import Echo, Journal, check_out_dir
from bese.gpt.learner import Learner
from bese.gpt.loader import TrainingBatches, split_batch
from bese.gpt.loop import TrainingLoop, require_finite
from bese.gpt.planning import describe_epochs, describe_size
from bese.gpt.runtime import join_ranks


@dataclass(frozen=True)
class TrainingResult:
    folder: Path
    summary: RunSummary

    @property
    def val_bpb(self) -> float:
        return self.summary.score.val_bpb

    @property
    def label(self) -> str:
        return self.summary.label


def open_configured_dataset(config: Config) -> tuple[Config, Dataset]:
    """Open the shards, and return the config with their vocabulary size filled in."""
    tokenizer_file = Path(config.tokenizer_path) if config.tokenizer_path else None
    dataset = open_dataset(Path(config.data_path), tokenizer_file)
    size = dataset.table.vocab_size
    if config.vocab_size not in (0, size):
        raise InputError(
            f"VOCAB_SIZE={config.vocab_size}, but {dataset.tokenizer_file} has {size} ids. Leave it unset."
        )
    return replace(config, vocab_size=size), dataset


def run_training(config: Config, script: bytes, echo: Echo) -> TrainingResult:
    """`script` is the single file that a submission ships: it is kept with the run, and its size counts."""
    config, dataset = open_configured_dataset(config)
    folder = Path(config.out_dir)
    experiment = config.experiment() | {"data_fingerprint": dataset.fingerprint()}
    with join_ranks(config) as runtime:
        if runtime.rank == 0:
            check_out_dir(config)
        dataset.check_shards(SPLITS if runtime.rank == 0 else ["val"])
        resumes = config.resume and (folder / CHECKPOINT_NAME).exists()
        checkpoint = load_checkpoint(folder / CHECKPOINT_NAME, experiment) if resumes else None
        evaluator = Evaluator(dataset.validation_tokens(), dataset.validation_bytes(), config, runtime)
        batches = TrainingBatches(dataset.shards["train"], config, runtime)
        journal = Journal(folder, echo, writes=runtime.rank == 0)
        loop = TrainingLoop(Learner(config, runtime), batches, evaluator, journal, experiment)

        journal.begin(script, dataset.label, checkpoint.step if checkpoint else 0)
        journal.save(_tokenizer_copy_name(dataset), read_file(dataset.tokenizer_file, "tokenizer"))
        journal.save(RUN_TABLE_NAME, dataset.table.to_npz("run", dataset.tokenizer_file.name))
        _log_plan(loop, dataset, len(script))
        if checkpoint:
            loop.resume(checkpoint)
        unquantized = loop.run()
        summary = _finish(loop, dataset, unquantized, len(script))
        journal.save(RUN_NAME, summary.to_json())
    return TrainingResult(folder, summary)


def _tokenizer_copy_name(dataset: Dataset) -> str:
    return f"tokenizer{dataset.tokenizer_file.suffix}"


def _log_plan(loop: TrainingLoop, dataset: Dataset, code_bytes: int) -> None:
    config, runtime, log = loop.learner.config, loop.learner.runtime, loop.journal.log
    if config.preset == "small":
        log(
            f"Using the small preset, the default on a CPU: {config.num_layers} layers of width "
            f"{config.model_dim}, {config.train_batch_tokens} tokens a step. PRESET=baseline is full size."
        )
    log(
        "settings: " + " ".join(f"{name.upper()}={value}" for name, value in config.recipe().items()),
        f"seed:{config.seed}",
        f"hardware:{runtime.describe()} dtype:{runtime.dtype} compile:{runtime.compiles:d} "
        f"torch:{torch.__version__}",
        f"world_size:{runtime.ranks} grad_accum_steps:{split_batch(config, runtime.ranks)[0]}",
        f"model_params:{len(loop.learner.gradients)}",
        f"val_loader:shards tokens:{loop.evaluator.targets} bytes:{loop.evaluator.text_bytes}",
        f"score_label: {dataset.label}",
        *describe_epochs(config, dataset.count_tokens("train")),
        *describe_size(config, code_bytes),
    )


def _write_artifact(loop: TrainingLoop, code_bytes: int) -> bytes:
    """Write the artifact, and replace the model's weights with those read back from it."""
    config, runtime, model = loop.learner.config, loop.learner.runtime, loop.learner.model
    path, codec = loop.journal.folder / artifact_name(config), codec_name(config)
    artifact = b""
    if runtime.rank == 0:
        loop.journal.save(path.name, pack_artifact(model.state_dict(), config))
        model.load_state_dict(load_artifact(path))
        artifact = read_file(path, "model")
    if runtime.ranks > 1:
        for weights in model.parameters():
            torch.distributed.broadcast(weights.detach(), src=0)
    total = len(artifact) + code_bytes
    loop.journal.log(
        f"Code size: {code_bytes} bytes",
        f"Serialized model {codec}: {len(artifact)} bytes",
        f"Total submission size {codec}: {total} bytes",
    )
    if total > SIZE_CAP_BYTES:
        loop.journal.log(f"WARNING: that is {total - SIZE_CAP_BYTES:,} bytes over the challenge's cap.")
    return artifact


def _finish(loop: TrainingLoop, dataset: Dataset, unquantized: Score, code_bytes: int) -> RunSummary:
    config, runtime, log = loop.learner.config, loop.learner.runtime, loop.journal.log
    tokens = loop.step * config.train_batch_tokens
    speed = tokens / loop.seconds() if tokens else 0
    log(f"tokens_per_second:{speed:.0f} epochs:{tokens / dataset.count_tokens('train'):.2f}")
    if runtime.on_cuda:
        allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        log(f"peak memory allocated: {allocated >> 20} MiB reserved: {reserved >> 20} MiB")
    artifact = _write_artifact(loop, code_bytes)

    started = time.perf_counter()
    score = quantized = loop.evaluator.score(loop.learner.summed_loss)
    if runtime.rank == 0 and not math.isfinite(score.val_loss):
        (loop.journal.folder / artifact_name(config)).unlink()
    require_finite(score.val_loss, "quantized model's loss", loop.step)
    log(f"quantization: bpb_before:{unquantized.val_bpb:.6f} bpb_after:{quantized.val_bpb:.6f}")
    if config.eval_stride:
        score = loop.evaluator.score(loop.learner.summed_loss, config.eval_stride)
    eval_seconds = time.perf_counter() - started

    name = f"final_{codec_name(config).replace('+', '_')}_roundtrip"
    stride = f" eval_stride:{config.eval_stride}" if config.eval_stride else ""
    log(
        f"score_label: {dataset.label}",
        f"{name} val_loss:{score.val_loss:.4f} val_bpb:{score.val_bpb:.4f} "
        f"eval_time:{1000 * eval_seconds:.0f}ms{stride}",
        f"{name}_exact val_loss:{score.val_loss:.8f} val_bpb:{score.val_bpb:.8f}{stride}",
    )
    loop.journal.measure("final", loop.step, tokens=tokens, val_loss=score.val_loss, val_bpb=score.val_bpb)
    paths = {"data_path": dataset.folder, "tokenizer_path": dataset.tokenizer_file}
    return RunSummary(
        score=score,
        unquantized_score=unquantized,
        quantized_score=quantized,
        label=dataset.label,
        codec=codec_name(config),
        parameters=len(loop.learner.gradients),
        steps=loop.step,
        train_seconds=loop.seconds(),
        eval_seconds=eval_seconds,
        artifact_file=artifact_name(config),
        artifact_bytes=len(artifact),
        artifact_sha256=hashlib.sha256(artifact).hexdigest(),
        code_bytes=code_bytes,
        tokenizer_file=_tokenizer_copy_name(dataset),
        data_fingerprint=loop.experiment["data_fingerprint"],
        hardware=runtime.describe(),
        ranks=runtime.ranks,
        versions={library.__name__: str(library.__version__) for library in (torch, np, sentencepiece)},
        settings=asdict(config) | {name: str(path.resolve()) for name, path in paths.items()},
        recipe=config.recipe(),
    )
