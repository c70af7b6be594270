"""The training loop keeps the clock, and logs, validates and saves checkpoints between the steps."""

import copy
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from bese.formats.run import Score
from bese.gpt.models.contract import LanguageModel
from bese.gpt.models.kernel_check import choose_kernels
from bese.gpt.models.model_checks import matches_probe, probe_model, require_causal
from bese.gpt.optimization.checkpoint import CHECKPOINT_NAME, Checkpoint, other_model_error
from bese.gpt.optimization.learner import Learner, StepReport
from bese.gpt.optimization.loader import TrainingBatches
from bese.gpt.optimization.schedule import rate_scale, share_done, time_budget
from bese.gpt.run_writer import RunWriter
from bese.gpt.scoring.evaluation import Evaluator

FIRST_STEPS_LOGGED = 10


class DivergedError(ArithmeticError):
    """The loss is no longer a finite number."""


def require_finite(value: float, what: str, step: int) -> None:
    if not math.isfinite(value):
        raise DivergedError(
            f"the {what} is {value} at step {step}, so the run has no score. "
            "Lower the learning rates, or set GRAD_CLIP_NORM."
        )


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


@dataclass
class TrainingLoop:
    """A step's report is read only once the next step is queued, so the GPU always has work.

    Decisions that depend on time use the clock in those reports. All ranks therefore decide alike.
    """

    learner: Learner
    batches: TrainingBatches
    evaluator: Evaluator
    writer: RunWriter
    experiment: dict[str, Any]
    step: int = 0
    seconds_before_pause: float = 0.0
    step_seconds: float = 0.0  # This is the mean of all steps so far.
    recent_step_seconds: float = 0.0  # Steps get slower once the layers loop, so the mean is not enough.
    looped: bool = False
    running_since: float | None = None
    unread: deque[tuple[int, StepReport]] = field(default_factory=deque)

    def seconds(self) -> float:
        running = 0.0 if self.running_since is None else time.perf_counter() - self.running_since
        return self.seconds_before_pause + running

    def resume(self, checkpoint: Checkpoint) -> None:
        """Take up the checkpoint's state, unless the model's code has changed since it was written."""
        try:
            self.learner.load_state_dict(checkpoint.learner)
            same_model = not checkpoint.probe or matches_probe(self.learner.model, checkpoint.probe)
        except RuntimeError:  # The weights have other names or shapes.
            same_model = False
        if not same_model:
            raise other_model_error(self.writer.folder / CHECKPOINT_NAME)
        self.step, self.seconds_before_pause = checkpoint.step, checkpoint.seconds
        self.step_seconds = checkpoint.seconds / checkpoint.step

    def run(self) -> None:
        """Train until the steps or the time are used up."""
        config = self.learner.config
        if self.step < config.iterations:
            self._prime_compiler()
        self.looped = len(self.learner.loop_states()) == 1
        self.learner.set_looped(self.looped)
        if self.step == 0 and config.val_loss_every and config.iterations:
            self.validate(self.learner.model)
        self.running_since = time.perf_counter()
        with closing(self.batches.prefetched(self.step)) as batches:
            while not self._is_over():
                self._start_loop_if_due()
                scale = rate_scale(config, self.step, self.step_seconds)
                report = self.learner.step(next(batches), self.step, scale, self.seconds())
                self.step += 1
                self.unread.append((self.step, report))
                self._read_reports(leave=0 if self._logs_step() else 1)
                if is_due(self.step, config.val_loss_every) and self.step < config.iterations:
                    with self._clock_stopped():
                        self.validate(self.learner.model)
                if is_due(self.step, config.checkpoint_every):
                    with self._clock_stopped():
                        self._save_checkpoint()
        self._stop_clock()
        self.learner.set_looped(True)

    def validate(self, model: LanguageModel) -> Score:
        """Score the model and log the result. A model that looks ahead is refused first."""
        require_causal(model)
        score = self.evaluator.score(self.learner.runtime.compiled(model))
        require_finite(score.val_loss, "validation loss", self.step)
        self._measure("val", self.step, val_loss=score.val_loss, val_bpb=score.val_bpb)
        self._log_step(f"val_loss:{score.val_loss:.4f} val_bpb:{score.val_bpb:.4f}")
        return score

    def _start_loop_if_due(self) -> None:
        config = self.learner.config
        if not self.looped and share_done(config, self.step, self.step_seconds) >= config.loop_start:
            self.looped = True
            self.learner.set_looped(True)
            self.writer.log(f"layer_loop_from_step:{self.step}")

    def _is_over(self) -> bool:
        config = self.learner.config
        # The latest report's clock was read four steps before the next step would end.
        next_end = (self.step - 2) * self.step_seconds + 4 * max(self.step_seconds, self.recent_step_seconds)
        return self.step >= config.iterations or 0 < time_budget(config) < next_end

    def _logs_step(self) -> bool:
        every = self.learner.config.train_log_every
        return every > 0 and (self.step <= FIRST_STEPS_LOGGED or self.step % every == 0)

    def _prime_compiler(self) -> None:
        """Compile each form of the model and take a few steps that are then undone, all off the clock."""
        device = self.learner.runtime.device
        self.writer.log(*choose_kernels(self.learner, self.batches.batch(0).to(device)))
        if steps := self.learner.config.warmup_steps:
            untouched = copy.deepcopy(self.learner.state_dict())
            for looped in self.learner.loop_states():
                self.learner.set_looped(looped)
                for step in range(steps):
                    self.learner.step(self.batches.batch(step).to(device), step)
            self.learner.load_state_dict(untouched)
            self.learner.runtime.wait_for_device()
            self.writer.log(f"warmup_step:{steps}/{steps}")

    def _read_reports(self, leave: int) -> None:
        while len(self.unread) > leave:
            step, report = self.unread.popleft()
            loss, started = report.read()
            require_finite(loss, "training loss", step)
            latest = started - self.step_seconds * (step - 2)
            self.recent_step_seconds += 0.1 * (latest - self.recent_step_seconds)
            self.step_seconds = started / (step - 1) if step > 1 else 0.0
            self._measure("train", step, train_loss=loss)
            if step == self.step and self._logs_step():
                self._log_step(f"train_loss:{loss:.4f}")

    def _stop_clock(self) -> None:
        self._read_reports(leave=0)
        self.seconds_before_pause, self.running_since = self.seconds(), None

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        self._stop_clock()
        yield
        self.running_since = time.perf_counter()

    def _save_checkpoint(self) -> None:
        # Broken weights must not replace the last good ones.
        total = sum(weights.detach().abs().sum() for weights in self.learner.model.parameters())
        require_finite(float(total), "sum of the weights", self.step)
        if self.writer.writes:
            self.learner.set_looped(True)  # `resume` probes the model in this form.
            probe = probe_model(self.learner.model)
            self.learner.set_looped(self.looped)
            checkpoint = Checkpoint(
                self.step, self.seconds(), self.experiment, self.learner.state_dict(), probe
            )
            checkpoint.save(self.writer.folder / CHECKPOINT_NAME)
        self.writer.log(f"checkpoint_step:{self.step}")

    def _measure(self, event: str, step: int, **numbers: float) -> None:
        tokens = step * self.learner.config.train_batch_tokens
        self.writer.measure(event, step, tokens=tokens, seconds=round(self.seconds(), 3), **numbers)

    def _log_step(self, figures: str) -> None:
        milliseconds = 1000 * self.seconds()
        self.writer.log(
            f"step:{self.step}/{self.learner.config.iterations} {figures} "
            f"train_time:{milliseconds:.0f}ms step_avg:{milliseconds / max(1, self.step):.2f}ms"
        )
