"""A whole run. `run_training` lists its stages, and `Run` has a method for each."""

import copy
import hashlib
import importlib.metadata
import json
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
import torch
from torch import Tensor

from bese.bundler.packed import SOURCE_NAME
from bese.errors import InputError
from bese.formats.files import read_file
from bese.formats.run import (
    CHECKPOINT_NAME,
    MODEL_FILE_NAME,
    MODEL_VERSION,
    RUN_HEADER,
    RUN_NAME,
    RUN_TABLE_NAME,
    SCRIPT_NAME,
    SIZE_CAP_BYTES,
    TOKEN_TREE_NAME,
    UNFINISHED_RUN_NAME,
    WEIGHTS_NAME,
    RunSummary,
    Score,
)
from bese.formats.shard import SPLITS, map_shard
from bese.gpt.checkpoint import (
    CHECKPOINT_FORMAT,
    CHECKPOINT_VERSION,
    RESERVE_NAME,
    WEIGHTS_FORMAT,
    WEIGHTS_VERSION,
    Echo,
    Launcher,
    RunWriter,
    claim_folder,
    differences,
    load_initial_weights,
    read_weights_record,
    require_savable,
)
from bese.gpt.checks import choose_kernels, matches_probe, probe_model, rehearse_scoring, require_causal
from bese.gpt.config import Config
from bese.gpt.data import (
    TrainingBatches,
    add_token_tree,
    describe_epochs,
    open_configured_dataset,
    refuse_masked_pairs,
    split_batch,
)
from bese.gpt.model import LanguageModel, build_model
from bese.gpt.model_file import reporting_model_errors, source_digest
from bese.gpt.optim import (
    Schedule,
    StepReport,
    Trainer,
    schedule_at,
    schedule_forms,
    schedule_of,
    time_budget,
)
from bese.gpt.quantize import (
    artifact_budget,
    codec_name,
    collect_hessians,
    compressor_name,
    pack_artifact,
    quantize,
    read_artifact,
)
from bese.gpt.runtime import Runtime, join_ranks, require_suitable_machine
from bese.gpt.score import Evaluator
from bese.gpt.token_tree import canonical_mask
from bese.shards.dataset import Dataset

FIRST_STEPS_LOGGED = 10
PROGRESS_SECONDS = 20


class DivergedError(ArithmeticError):
    """The loss is no longer a finite number."""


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


def run_training(config: Config, launcher: Launcher, echo: Echo) -> TrainingResult:
    require_suitable_machine(config)
    config, dataset = open_configured_dataset(config)
    blame_model_file = reporting_model_errors(config.model_file, config.model_source, any_error=False)
    with blame_model_file, join_ranks(config) as runtime, ExitStack() as cleanup:
        run = Run(config, dataset, runtime, launcher)
        run.open_folder(echo, cleanup)
        run.rehearse()
        run.begin()
        if (
            run.weights is None
        ):  # Otherwise an earlier attempt failed after its training, and only the rest is due.
            run.train()
            run.save_weights()
        model = run.trained_model()
        unquantized = run.validate(model)
        hessians = run.calibrate(model)
        artifact = run.write_artifact(model, hessians)
        return run.score(model, unquantized, artifact)


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class TrainingClock:
    """This counts training time, and tells when the cap is near.

    Those decisions rest on rank 0's clock, which each step's report carries, so all ranks decide alike.
    """

    def __init__(self, step: int = 0, seconds: float = 0.0) -> None:
        self.seconds_before_pause, self.running_since = seconds, math.inf
        self.step_seconds = seconds / max(1, step)  # This is the mean of all steps so far.
        self.recent_step_seconds = 0.0  # Steps get slower as the run goes on, so the mean is not enough.

    def seconds(self) -> float:
        return self.seconds_before_pause + max(0.0, time.perf_counter() - self.running_since)

    def start(self) -> None:
        self.running_since = time.perf_counter()

    def stop(self) -> None:
        self.seconds_before_pause, self.running_since = self.seconds(), math.inf

    def note_start_of(self, step: int, seconds: float) -> None:
        latest = seconds - self.step_seconds * (step - 2)
        self.recent_step_seconds += 0.1 * (latest - self.recent_step_seconds)
        self.step_seconds = seconds / (step - 1) if step > 1 else 0.0

    def end_of_step_after(self, step: int) -> float:
        # The latest report's clock was read four steps before the next step would end.
        return (step - 2) * self.step_seconds + 4 * max(self.step_seconds, self.recent_step_seconds)


class Run:
    def __init__(self, config: Config, dataset: Dataset, runtime: Runtime, launcher: Launcher) -> None:
        config = add_token_tree(config, dataset, launcher.token_tree)
        self.config, self.dataset, self.runtime, self.launcher = config, dataset, runtime, launcher
        self.step, self.clock, self.is_resumed = 0, TrainingClock(), False
        self.hardware, self.ranks = runtime.describe(), runtime.ranks  # These are what trained the weights.
        self.weights: dict[str, Tensor] | None = None  # Training ends by setting these.
        self.unread: deque[tuple[int, StepReport]] = deque()
        self.notes: list[str] = []  # These lines wait for the log to begin.
        self.experiment = config.experiment() | {
            "model_file_sha256": source_digest(config.model_source),
            "token_tree_sha256": source_digest(config.token_tree),
            "script_sha256": hashlib.sha256(launcher.script).hexdigest(),
        }
        model = build_model(config, runtime.dtype)
        if config.init_from:
            self.experiment["init_from_sha256"], line = load_initial_weights(model, dataset, launcher)
            self.notes.append(line)
        self.trainer = Trainer(model, runtime)

        dataset.check_shards(SPLITS if runtime.rank == 0 else ["val"])
        self.experiment["data_fingerprint"] = runtime.from_first_rank(
            "" if runtime.rank else dataset.fingerprint()
        )
        self.batches = TrainingBatches(dataset.shards["train"], config, runtime)
        self.evaluator = Evaluator(dataset.validation_tokens(), dataset.validation_bytes, config, runtime)
        if config.canonical_mask:
            refuse_masked_pairs(self.evaluator.tokens, config, f"{dataset.folder}, validation")
            with ThreadPoolExecutor(8) as pool:
                mine = dataset.shards["train"][runtime.rank :: runtime.ranks]
                list(pool.map(lambda path: refuse_masked_pairs(map_shard(path), config, path), mine))
            self.notes.append(f"canonical_mask:{canonical_mask(config.token_tree).mean():.2%} of all pairs")
        self.budget = artifact_budget(config, len(launcher.script))

    # ---- Before the first step ----

    def open_folder(self, echo: Echo, cleanup: ExitStack) -> None:
        """Claim the run's folder, and take up what an earlier attempt left there."""
        config, is_first = self.config, self.runtime.rank == 0
        claim = claim_folder(config, self.experiment, cleanup) if is_first else (Path(config.out_dir), "")
        folder, saved_name = self.runtime.from_first_rank(claim)
        self.writer = RunWriter(folder, echo, writes=is_first)
        cleanup.callback(self.writer.remove, RESERVE_NAME)
        if not saved_name:
            return
        path, is_trained = folder / saved_name, saved_name == WEIGHTS_NAME
        saved = read_weights_record(folder) if is_trained else self.launcher.read_checkpoint(path)
        if changes := differences(saved["experiment"], self.experiment, config):
            raise InputError(f"{path}: it was made with {'; '.join(changes)}. Resume with the same settings.")
        try:
            if is_trained:
                self.weights, self.hardware, self.ranks = saved["weights"], saved["hardware"], saved["ranks"]
            else:
                self.trainer.load_state_dict(saved["trainer"])
            model = self._scoring_model(self.weights or self.trainer.model.state_dict())
            is_same_model = not saved["probe"] or matches_probe(model, saved["probe"])
        except RuntimeError:  # The weights have other names or shapes.
            is_same_model = False
        if not is_same_model:
            raise InputError(
                f"{path}: a script with another model made it. Resume with the {SCRIPT_NAME} beside it."
            )
        self.step, self.clock, self.is_resumed = (
            saved["step"],
            TrainingClock(saved["step"], saved["seconds"]),
            True,
        )
        self.notes.append(f"resumed_from_step:{self.step}")

    def rehearse(self) -> None:
        """Try every later stage at a tiny size. This also compiles them, off the clock."""
        config, trainer = self.config, self.trainer
        rehearse_scoring(self._scoring_model(trainer.model.state_dict()), self.evaluator, self.budget)
        if self.weights is None and self.step < config.iterations:
            untouched = copy.deepcopy(trainer.state_dict())
            self.notes += choose_kernels(trainer, partial(self.batches.batch, 0))
            self.runtime.forget_peak_memory()
            for schedule in schedule_forms(config):
                for step in range(max(1, config.warmup_steps)):
                    trainer.step(self.batches.batch(step, schedule.seq_len), step, schedule)
            if config.model_source:  # Its code may act otherwise late in the run.
                late = schedule_at(config, 0.99)
                trainer.step(self.batches.batch(0, late.seq_len), 0, late)
                if config.checkpoint_every:
                    require_savable(trainer.optimizers, config.model_file)
            trainer.load_state_dict(untouched)
            self.runtime.wait_for_device()
            self.notes += [f"warmup_step:{config.warmup_steps}/{config.warmup_steps}"] * bool(
                config.warmup_steps
            )
            for percent in range(100):  # A user's `rate_scale` must not fail late either.
                schedule_at(config, percent / 100)

    def describe(self) -> list[str]:
        config, runtime, model = self.config, self.runtime, self.trainer.model
        passes, _ = split_batch(config, runtime.ranks, config.seq_lens[0][0])
        return [
            "settings: " + " ".join(f"{name.upper()}={value}" for name, value in config.recipe().items()),
            f"seed:{config.seed}",
            f"hardware:{runtime.describe()} dtype:{runtime.dtype} compile:{runtime.compiles:d} "
            f"torch:{torch.__version__}",
            f"world_size:{runtime.ranks} grad_accum_steps:{passes}",
            f"model_params:{model.count_parameters()}",
            *self.trainer.describe_rates(),
            f"val_loader:shards tokens:{self.evaluator.targets} bytes:{self.evaluator.text_bytes}",
            f"score_label: {self.dataset.label}",
            *describe_epochs(config, self.dataset.count_tokens("train")),
            *self.launcher.describe_size(model),
            *self.notes,
        ]

    def begin(self) -> None:
        """Write all that is known before training. Nothing in the folder has changed until now."""
        config, dataset, launcher, lines = self.config, self.dataset, self.launcher, self.describe()
        tokenizer = read_file(dataset.tokenizer_file, "tokenizer") if dataset.tokenizer_file else b""
        paths = {"data_path": dataset.folder, "tokenizer_path": dataset.tokenizer_file}
        self.facts: dict[str, Any] = {  # These go into run.json.
            "label": dataset.label,
            "settings": asdict(config) | {name: str(path.resolve()) for name, path in paths.items() if path},
            "recipe": config.recipe(),
            "model": {"version": MODEL_VERSION, **config.model_settings()},
            "model_file": MODEL_FILE_NAME if config.model_source else "",
            "model_file_sha256": self.experiment["model_file_sha256"],
            "token_tree_sha256": self.experiment["token_tree_sha256"],
            "tokenizer_file": dataset.tokenizer_copy_name,
            "tokenizer_sha256": hashlib.sha256(tokenizer).hexdigest() if tokenizer else "",
            "tokenizer_transform": dataset.tokenizer_transform,
            "special_text": dataset.special_text,
            "table_counts_bytes": dataset.table_counts_bytes,
            "data_fingerprint": self.experiment["data_fingerprint"],
        }
        files = {
            SCRIPT_NAME: launcher.script,
            SOURCE_NAME: launcher.readable,
            MODEL_FILE_NAME: config.model_source.encode(),
            TOKEN_TREE_NAME: config.token_tree.encode(),
            dataset.tokenizer_copy_name: tokenizer,
            RUN_TABLE_NAME: dataset.table.to_npz("run", dataset.tokenizer_copy_name),
        }
        if not launcher.readable:
            self.writer.remove(SOURCE_NAME)
        record = json.dumps(RUN_HEADER | self.facts | {"experiment": self.experiment}, indent=2).encode()
        files = {name: content for name, content in files.items() if content}
        self.writer.begin(record, files, dataset.label, self.step if self.is_resumed else None)
        if self.weights is None:  # This holds the disk space that the trained weights will need.
            self.writer.save_tensors(RESERVE_NAME, self.trainer.final_weights() | {"": torch.ones(1 << 14)})
        self.writer.log(*lines)

    # ---- Training ----

    def train(self) -> None:
        """Train until the steps or the time are used up.

        A step's report is read only once the next step is queued, so the GPU always has work.
        """
        config, clock = self.config, self.clock
        schedule = schedule_at(config, 0.0)
        self.trainer.follow(schedule)
        if self.step == 0 and config.val_loss_every and config.iterations:
            self.validate(self.trainer.model)
        clock.start()
        while self.step < config.iterations and not 0 < time_budget(config) < clock.end_of_step_after(
            self.step
        ):
            schedule = self._next_schedule(schedule)
            batch = self.batches.batch(self.step, schedule.seq_len)
            report = self.trainer.step(batch, self.step, schedule, clock.seconds())
            self.step += 1
            self.unread.append((self.step, report))
            self._read_reports(leave=0 if self._logs_step() else 1)
            if is_due(self.step, config.val_loss_every) and self.step < config.iterations:
                with self._clock_stopped():
                    self.validate(self.trainer.model)
            if is_due(self.step, config.checkpoint_every):
                with self._clock_stopped():
                    self._save_checkpoint()
        self._read_reports(leave=0)
        clock.stop()

    def validate(self, model: LanguageModel) -> Score:
        """Score the model in plain windows and log the result. A model that looks ahead is refused first."""
        require_causal(model)
        score = self.evaluator.score(self.runtime.compiled(model))
        self._require_finite(score.val_loss, "validation loss", self.step)
        self._measure("val", self.step, val_loss=score.val_loss, val_bpb=score.val_bpb)
        self._log_step(f"val_loss:{score.val_loss:.4f} val_bpb:{score.val_bpb:.4f}")
        return score

    def save_weights(self) -> None:
        """Save the averaged weights before anything else can fail. The same command then finishes the run."""
        self.weights = {name: tensor.cpu() for name, tensor in self.trainer.final_weights().items()}
        record = {"format": WEIGHTS_FORMAT, "version": WEIGHTS_VERSION, "weights": self.weights}
        record |= {"hardware": self.hardware, "ranks": self.ranks} | self._state_of(self.weights)
        self.writer.remove(RESERVE_NAME)
        self.writer.save_tensors(WEIGHTS_NAME, record)

        config, seconds, log = self.config, self.clock.seconds(), self.writer.log
        if self.step < config.iterations:
            log(
                f"stopping_early: wallclock_cap train_time:{1000 * seconds:.0f}ms "
                f"step:{self.step}/{config.iterations}"
            )
        tokens = self.step * config.train_batch_tokens
        log(f"tokens_per_second:{tokens / (seconds or 1):.0f} epochs:{tokens / self.batches.ring.size:.2f}")
        if self.runtime.on_cuda:
            allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
            log(f"peak memory allocated: {allocated >> 20} MiB reserved: {reserved >> 20} MiB")

    # ---- After the last step ----

    def trained_model(self) -> LanguageModel:
        del self.trainer  # Scoring may need the optimizers' memory.
        return self._scoring_model(self.weights or {})

    def calibrate(self, model: LanguageModel) -> dict[str, Tensor]:
        """Return GPTQ's Hessians, summed over the ranks. This reads training text, so the clock runs."""
        config, runtime = self.config, self.runtime
        if config.quantizer != "gptq":
            return {}
        count, before = (
            max(runtime.ranks, config.calibration_tokens // config.train_seq_len),
            self.clock.seconds(),
        )
        self.clock.start()
        # A fifth of the time that the cap leaves is kept for the sum over the ranks.
        allowed = 0.8 * ((config.max_wallclock_seconds or math.inf) - before)
        hessians, tokens = collect_hessians(model, self.batches.calibration_batches(count), allowed)
        tokens_read = torch.tensor(tokens, device=runtime.device)
        for tensor in *hessians.values(), tokens_read:
            runtime.sum_over_ranks(tensor)
        tokens = int(tokens_read)
        self.clock.stop()
        self.writer.log(
            f"calibration: tokens:{tokens}/{count * config.train_seq_len} calibration_time:"
            f"{1000 * (self.clock.seconds() - before):.0f}ms train_time:{1000 * self.clock.seconds():.0f}ms"
        )
        return hessians

    def write_artifact(self, model: LanguageModel, hessians: dict[str, Tensor]) -> bytes:
        """Write the artifact on rank 0, and give every rank the weights that are read back from that file."""
        config, artifact = self.config, b""
        if self.runtime.rank == 0:
            tensors = quantize(model.stored_weights(), model.roles(), config, hessians, self.budget)
            artifact = pack_artifact(tensors, compressor_name(config))
            self.writer.save(self._artifact_name(), artifact)
            model.load_stored_weights(read_artifact(self.writer.folder / self._artifact_name()))
        if self.runtime.ranks > 1:
            for weights in model.parameters():
                torch.distributed.broadcast(weights.detach(), src=0)
        hessians.clear()
        codec, total, log = codec_name(config), len(artifact) + len(self.launcher.script), self.writer.log
        log(
            f"Code size: {len(self.launcher.script)} bytes",
            f"Serialized model {codec}: {len(artifact)} bytes",
        )
        log(f"Total submission size {codec}: {total} bytes")
        if len(artifact) < 0.99 * self.budget:
            log(f"budget_filled:{len(artifact) / self.budget:.1%} (raise QUANT_BITS to fill more)")
        if total > SIZE_CAP_BYTES:
            log(f"WARNING: that is {total - SIZE_CAP_BYTES:,} bytes over the challenge's cap.")
        return artifact

    def score(self, model: LanguageModel, unquantized: Score, artifact: bytes) -> TrainingResult:
        """Take the headline score in the run's mode, and write run.json."""
        config, log, started = self.config, self.writer.log, time.perf_counter()
        score = quantized = self.evaluator.score(self.runtime.compiled(model))
        seconds = time.perf_counter() - started
        if not math.isfinite(score.val_loss):
            self.writer.remove(self._artifact_name())
        self._require_finite(score.val_loss, "quantized model's loss", self.step)
        log(f"quantization: bpb_before:{unquantized.val_bpb:.6f} bpb_after:{quantized.val_bpb:.6f}")

        how = f" eval_mode:{config.eval_mode}" if config.eval_mode != "stream" else ""
        how += f" eval_stride:{config.eval_stride}" if config.eval_stride else ""
        if how:
            take_score = self.evaluator.scorer(model, progress_logger(log))  # This compiles, off the clock.
            started = time.perf_counter()
            score = take_score()
            seconds += time.perf_counter() - started
            self._require_finite(score.val_loss, "final loss", self.step)
        name = f"final_{codec_name(config).replace('+', '_')}_roundtrip"
        log(
            f"score_label: {self.dataset.label}",
            f"{name} val_loss:{score.val_loss:.4f} val_bpb:{score.val_bpb:.4f} "
            f"eval_time:{1000 * seconds:.0f}ms{how}",
            f"{name}_exact val_loss:{score.val_loss:.8f} val_bpb:{score.val_bpb:.8f}{how}",
        )
        tokens = self.step * config.train_batch_tokens
        self.writer.measure("final", self.step, tokens=tokens, val_loss=score.val_loss, val_bpb=score.val_bpb)
        summary = RunSummary(
            score=score,
            unquantized_score=unquantized,
            quantized_score=quantized,
            codec=codec_name(config),
            parameters=model.count_parameters(),
            steps=self.step,
            train_seconds=self.clock.seconds(),
            eval_seconds=seconds,
            artifact_file=self._artifact_name(),
            artifact_bytes=len(artifact),
            artifact_sha256=hashlib.sha256(artifact).hexdigest(),
            code_bytes=len(self.launcher.script),
            hardware=self.hardware,
            ranks=self.ranks,
            versions=library_versions(config, self.runtime),
            probe=probe_model(model),
            **self.facts,
        )
        self.writer.save(RUN_NAME, summary.to_json())
        self.writer.remove(UNFINISHED_RUN_NAME)
        return TrainingResult(self.writer.folder, summary)

    # ---- The stages' helpers ----

    def _scoring_model(self, weights: dict[str, Tensor]) -> LanguageModel:
        """Build the model anew, so that nothing but its stored weights can carry over into a score."""
        model = build_model(self.config, self.runtime.dtype).requires_grad_(False)
        model.load_stored_weights(weights)
        return model.to(self.runtime.device)

    def _next_schedule(self, last: Schedule) -> Schedule:
        schedule = schedule_of(self.config, self.step, self.clock.step_seconds)
        if schedule.progress < last.progress:  # The mean step may get shorter, but the run never goes back.
            schedule = schedule._replace(progress=last.progress, looped=last.looped, seq_len=last.seq_len)
        if schedule.looped != last.looped:
            self.writer.log(f"layer_loop_from_step:{self.step}")
        if schedule.seq_len != last.seq_len:
            self.writer.log(f"seq_len:{schedule.seq_len} from_step:{self.step}")
        return schedule

    def _read_reports(self, leave: int) -> None:
        while len(self.unread) > leave:
            step, report = self.unread.popleft()
            loss, started = report.read()
            self._require_finite(loss, "training loss", step)
            self.clock.note_start_of(step, started)
            self._measure("train", step, train_loss=loss)
            if step == self.step and self._logs_step():
                self._log_step(f"train_loss:{loss:.4f}")

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        self._read_reports(leave=0)
        self.clock.stop()
        yield
        self.clock.start()

    def _save_checkpoint(self) -> None:
        record = {
            "format": CHECKPOINT_FORMAT,
            "version": CHECKPOINT_VERSION,
            "trainer": self.trainer.state_dict(),
        }
        self.writer.save_tensors(CHECKPOINT_NAME, record | self._state_of(self.trainer.model.state_dict()))
        self.writer.log(f"checkpoint_step:{self.step}")

    def _state_of(self, weights: dict[str, Tensor]) -> dict[str, Any]:
        """Return what `open_folder` needs to go on from these weights. Broken ones must replace no file."""
        self._require_finite(
            float(sum(part.abs().sum() for part in weights.values())), "sum of the weights", self.step
        )
        probe = probe_model(self._scoring_model(weights)) if self.writer.writes else []
        return {
            "step": self.step,
            "seconds": self.clock.seconds(),
            "experiment": self.experiment,
            "probe": probe,
        }

    def _artifact_name(self) -> str:
        return f"final_model.int{self.config.quant_bits}.ptz"

    def _require_finite(self, value: float, what: str, step: int) -> None:
        if not math.isfinite(value):
            raise DivergedError(
                f"the {what} is {value} at step {step}, so the run has no score. "
                "Lower the learning rates, or set GRAD_CLIP_NORM."
            )

    def _logs_step(self) -> bool:
        every = self.config.train_log_every
        return every > 0 and (self.step <= FIRST_STEPS_LOGGED or self.step % every == 0)

    def _measure(self, event: str, step: int, **numbers: float) -> None:
        tokens = step * self.config.train_batch_tokens
        self.writer.measure(event, step, tokens=tokens, seconds=round(self.clock.seconds(), 3), **numbers)

    def _log_step(self, figures: str) -> None:
        milliseconds = 1000 * self.clock.seconds()
        self.writer.log(
            f"step:{self.step}/{self.config.iterations} {figures} "
            f"train_time:{milliseconds:.0f}ms step_avg:{milliseconds / max(1, self.step):.2f}ms"
        )


def progress_logger(log: Callable[[str], None]) -> Callable[[float], None]:
    """Return a function that takes the share done, and logs it at most once in PROGRESS_SECONDS."""
    last_logged = time.perf_counter()

    def report(share: float) -> None:
        nonlocal last_logged
        if time.perf_counter() - last_logged > PROGRESS_SECONDS:
            last_logged = time.perf_counter()
            log(f"ttt_progress:{share:.0%}")

    return report


def library_versions(config: Config, runtime: Runtime) -> dict[str, str]:
    versions = {library.__name__: str(library.__version__) for library in (torch, np, sentencepiece)}
    for name, used in ("constriction", compressor_name(config) == "ans"), ("triton", runtime.on_cuda):
        if used:
            with suppress(importlib.metadata.PackageNotFoundError):  # Some builds of torch rename Triton.
                versions[name] = importlib.metadata.version(name)
    return versions
