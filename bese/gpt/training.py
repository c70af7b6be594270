"""Carry out a whole run: check the inputs, build the model, train, average, quantize and score."""

import hashlib
import importlib.metadata
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import sentencepiece
import torch

from bese.errors import InputError
from bese.formats.dataset import Dataset, open_dataset
from bese.formats.files import lock_folder, read_file
from bese.formats.identity import file_sha256
from bese.formats.run import (
    MODEL_FILE_NAME,
    MODEL_VERSION,
    RUN_NAME,
    RUN_TABLE_NAME,
    RunSummary,
    Score,
    load_run_summary,
)
from bese.formats.shard import SPLITS
from bese.gpt.finishing import FinalScores, TrainedRun, finish_run
from bese.gpt.models.contract import LanguageModel
from bese.gpt.models.model_checks import probe_model, require_causal, with_noisy_weights
from bese.gpt.models.model_file import build_model, source_digest
from bese.gpt.optimization.checkpoint import CHECKPOINT_NAME, load_checkpoint
from bese.gpt.optimization.learner import Learner
from bese.gpt.optimization.loader import TrainingBatches, split_batch
from bese.gpt.optimization.loop import TrainingLoop
from bese.gpt.planning import describe_artifact_plan, describe_epochs
from bese.gpt.run_writer import Echo, RunCode, RunWriter, check_out_dir
from bese.gpt.runtime import Runtime, join_ranks
from bese.gpt.scoring.evaluation import Evaluator
from bese.gpt.settings.config import Config
from bese.gpt.weights_file import WEIGHTS_NAME, load_initial_weights, save_weights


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
    """Open the shards, and return the config with their vocabulary size and BOS id filled in."""
    tokenizer_file = Path(config.tokenizer_path) if config.tokenizer_path else None
    dataset = open_dataset(Path(config.data_path), tokenizer_file)
    size, bos_id = dataset.table.vocab_size, -1 if dataset.bos_id is None else dataset.bos_id
    remedy = "Give the shards that INIT_FROM was trained on." if config.init_from else "Leave it unset."
    if config.vocab_size not in (0, size):
        raise InputError(
            f"VOCAB_SIZE={config.vocab_size}, but {dataset.tokenizer_file} has {size} ids. {remedy}"
        )
    if config.init_from and (source := Path(config.init_from)).is_dir():
        trained_with = source / load_run_summary(source).tokenizer_file
        if file_sha256(trained_with) != file_sha256(dataset.tokenizer_file):
            raise InputError(f"{trained_with}: not the tokenizer that made {dataset.folder}. {remedy}")
    if config.bos_id not in (-1, bos_id):
        raise InputError(
            f"BOS_ID={config.bos_id}, but {dataset.tokenizer_file} has {dataset.bos_id}. {remedy}"
        )
    return replace(config, vocab_size=size, bos_id=bos_id), dataset


def run_training(config: Config, code: RunCode, echo: Echo) -> TrainingResult:
    config, dataset = open_configured_dataset(config)
    folder = Path(config.out_dir)
    with join_ranks(config) as runtime, ExitStack() as cleanup:
        model, notes = _initial_model(config, runtime, code.model_source)
        if runtime.rank == 0:
            cleanup.enter_context(lock_folder(folder))
            check_out_dir(config)
        dataset.check_shards(SPLITS if runtime.rank == 0 else ["val"])
        experiment = config.experiment() | {
            "data_fingerprint": runtime.from_first_rank(dataset.fingerprint() if runtime.rank == 0 else ""),
            "model_file_sha256": source_digest(code.model_source),
        }
        evaluator = Evaluator(dataset.validation_tokens(), dataset.validation_bytes(), config, runtime)
        batches = TrainingBatches(dataset.shards["train"], config, runtime)
        writer = RunWriter(folder, echo, writes=runtime.rank == 0)
        loop = TrainingLoop(Learner(config, runtime, model), batches, evaluator, writer, experiment)
        if config.resume and (folder / CHECKPOINT_NAME).exists():
            loop.resume(load_checkpoint(folder / CHECKPOINT_NAME, experiment))
            notes.append(f"resumed_from_step:{loop.step}")

        plan = _plan_lines(loop, dataset, len(code.script))  # This may still refuse the run.
        writer.begin(code, dataset.label, loop.step)
        writer.save(dataset.tokenizer_copy_name, read_file(dataset.tokenizer_file, "tokenizer"))
        writer.save(RUN_TABLE_NAME, dataset.table.to_npz("run", dataset.tokenizer_file.name))
        writer.log(*plan, *notes)
        loop.run()
        model, unquantized = _final_model(loop, dataset, code.model_source)
        trained = TrainedRun(loop, model, unquantized, dataset, len(code.script))
        final = finish_run(trained)
        score, tokens = final.score, loop.step * config.train_batch_tokens
        writer.measure("final", loop.step, tokens=tokens, val_loss=score.val_loss, val_bpb=score.val_bpb)
        summary = _summarize(trained, final, experiment)
        writer.save(RUN_NAME, summary.to_json())
    return TrainingResult(folder, summary)


def _initial_model(config: Config, runtime: Runtime, source: str) -> tuple[LanguageModel, list[str]]:
    """Return the model before its first step, with lines for the log."""
    model = build_model(config, runtime.dtype, source).to(runtime.device)
    if source:  # A model that looks ahead is refused now, and not after its training.
        with with_noisy_weights(model, std=0.05):
            require_causal(model)
    if not config.init_from:
        return model, []
    if Path(config.init_from).resolve().is_relative_to(Path(config.out_dir).resolve()):
        raise InputError(f"{config.init_from}: the run would overwrite its INIT_FROM. Set another OUT_DIR.")
    return model, load_initial_weights(model, Path(config.init_from))


def _plan_lines(loop: TrainingLoop, dataset: Dataset, code_bytes: int) -> list[str]:
    config, runtime = loop.learner.config, loop.learner.runtime
    small = (
        f"Using the small preset, the default on a CPU: {config.num_layers} layers of width "
        f"{config.model_dim}, {config.train_batch_tokens} tokens a step. PRESET=baseline is full size."
    )
    return [
        *([small] if config.preset == "small" else []),
        "settings: " + " ".join(f"{name.upper()}={value}" for name, value in config.recipe().items()),
        f"seed:{config.seed}",
        f"hardware:{runtime.describe()} dtype:{runtime.dtype} compile:{runtime.compiles:d} "
        f"torch:{torch.__version__}",
        f"world_size:{runtime.ranks} grad_accum_steps:{split_batch(config, runtime.ranks)[0]}",
        f"model_params:{len(loop.learner.gradients)}",
        f"val_loader:shards tokens:{loop.evaluator.targets} bytes:{loop.evaluator.text_bytes}",
        f"score_label: {dataset.label}",
        *describe_epochs(config, dataset.count_tokens("train")),
        *describe_artifact_plan(config, loop.learner.model, code_bytes),
    ]


def _final_model(loop: TrainingLoop, dataset: Dataset, source: str) -> tuple[LanguageModel, Score]:
    """Return a new model with the averaged weights, and its score. Save those weights.

    The model is built again so that nothing but its parameters can carry over from training into the score.
    """
    config, runtime, log = loop.learner.config, loop.learner.runtime, loop.writer.log
    model = build_model(config, runtime.dtype, source).to(runtime.device)
    model.load_state_dict(loop.learner.final_weights())
    if loop.step and (share := config.ema_decay**loop.step) > 0.01:
        log(f"WARNING: the first weights still make up {share:.0%} of the average. Lower EMA_DECAY.")
    score = loop.validate(model)
    if loop.step < config.iterations:
        steps = f"{loop.step}/{config.iterations}"
        log(f"stopping_early: wallclock_cap train_time:{1000 * loop.seconds():.0f}ms step:{steps}")
    tokens = loop.step * config.train_batch_tokens
    speed = tokens / loop.seconds() if tokens else 0
    log(f"tokens_per_second:{speed:.0f} epochs:{tokens / dataset.count_tokens('train'):.2f}")
    if runtime.on_cuda:
        allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        log(f"peak memory allocated: {allocated >> 20} MiB reserved: {reserved >> 20} MiB")
    if runtime.rank == 0:
        save_weights(loop.writer.folder / WEIGHTS_NAME, model)
    return model, score


def _summarize(trained: TrainedRun, final: FinalScores, experiment: dict) -> RunSummary:
    loop, dataset = trained.loop, trained.dataset
    config, runtime = loop.learner.config, loop.learner.runtime
    paths = {"data_path": dataset.folder, "tokenizer_path": dataset.tokenizer_file}
    versions = {library.__name__: str(library.__version__) for library in (torch, np, sentencepiece)}
    for name, used in ("constriction", final.codec.endswith("ans")), ("triton", runtime.on_cuda):
        if used:
            with suppress(importlib.metadata.PackageNotFoundError):  # Some builds of torch rename Triton.
                versions[name] = importlib.metadata.version(name)
    return RunSummary(
        score=final.score,
        unquantized_score=trained.unquantized,
        quantized_score=final.quantized_score,
        label=dataset.label,
        codec=final.codec,
        parameters=sum(weights.numel() for weights in trained.model.parameters()),
        steps=loop.step,
        train_seconds=loop.seconds() + final.calibration_seconds,
        eval_seconds=final.eval_seconds,
        artifact_file=final.artifact_file,
        artifact_bytes=len(final.artifact),
        artifact_sha256=hashlib.sha256(final.artifact).hexdigest(),
        code_bytes=trained.code_bytes,
        tokenizer_file=dataset.tokenizer_copy_name,
        data_fingerprint=experiment["data_fingerprint"],
        hardware=runtime.describe(),
        ranks=runtime.ranks,
        versions=versions,
        settings=asdict(config) | {name: str(path.resolve()) for name, path in paths.items()},
        recipe=config.recipe(),
        model={"version": MODEL_VERSION, **config.model_settings()},
        model_file=MODEL_FILE_NAME if experiment["model_file_sha256"] else "",
        model_file_sha256=experiment["model_file_sha256"],
        probe=probe_model(trained.model),
    )
