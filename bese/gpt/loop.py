"""The training loop: the schedule, the clock, and what happens between steps."""

import copy
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from bese.formats.run import Score
from bese.gpt.checkpoint import CHECKPOINT_NAME, Checkpoint
from bese.gpt.config import Config
from bese.gpt.evaluation import Evaluator
from bese.gpt.journal import Journal
from bese.gpt.learner import Learner, StepReport
from bese.gpt.loader import TrainingBatches

FIRST_STEPS_LOGGED = 10


class DivergedError(ArithmeticError):
    """The loss is no longer a finite number."""


def require_finite(value: float, what: str, step: int) -> None:
    if not math.isfinite(value):
        raise DivergedError(
            f"the {what} is {value} at step {step}, so the run has no score. "
            "Lower the learning rates, or set GRAD_CLIP_NORM."
        )


def rate_scale(config: Config, step: int, step_seconds: float) -> float:
    """1 until WARMDOWN_ITERS steps remain, by count or by clock, whichever is nearer; then down to 0."""
    steps_left: float = config.iterations - step
    if config.max_wallclock_seconds and step_seconds:
        steps_left = min(steps_left, config.max_wallclock_seconds / step_seconds - step)
    return min(1.0, max(0.0, steps_left) / config.warmdown_iters) if config.warmdown_iters else 1.0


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
    journal: Journal
    experiment: dict[str, Any]
    step: int = 0
    banked_seconds: float = 0.0  # training time up to the last pause
    step_seconds: float = 0.0
    running_since: float | None = None
    unread: deque[tuple[int, StepReport]] = field(default_factory=deque)

    def seconds(self) -> float:
        running = 0.0 if self.running_since is None else time.perf_counter() - self.running_since
        return self.banked_seconds + running

    def resume(self, checkpoint: Checkpoint) -> None:
        self.learner.load_state_dict(checkpoint.learner)
        self.step, self.banked_seconds = checkpoint.step, checkpoint.seconds
        self.step_seconds = checkpoint.seconds / checkpoint.step
        self.journal.log(f"resumed_from_step:{self.step}")

    def run(self) -> Score:
        """Train to the end, and return the score of the unquantized weights."""
        config = self.learner.config
        self._prime_compiler()
        if self.step == 0 and config.val_loss_every and config.iterations:
            self._validate()
        self.running_since = time.perf_counter()
        with closing(self.batches.prefetched(self.step)) as batches:
            while not self._is_over():
                scale = rate_scale(config, self.step, self.step_seconds)
                report = self.learner.step(next(batches), self.step, scale, self.seconds())
                self.step += 1
                self.unread.append((self.step, report))
                self._read_reports(leave=0 if self._logs_step() else 1)
                if is_due(self.step, config.val_loss_every) and self.step < config.iterations:
                    with self._clock_stopped():
                        self._validate()
                if is_due(self.step, config.checkpoint_every):
                    with self._clock_stopped():
                        self._save_checkpoint()
        self._stop_clock()
        score = self._validate()
        if self.step < config.iterations:
            self.journal.log(
                f"stopping_early: wallclock_cap train_time:{1000 * self.seconds():.0f}ms "
                f"step:{self.step}/{config.iterations}"
            )
        return score

    def _is_over(self) -> bool:
        config = self.learner.config
        # The next step must end in time, and the host's clock is one step behind the GPU's work.
        out_of_time = 0 < config.max_wallclock_seconds < (self.step + 2) * self.step_seconds
        return self.step >= config.iterations or out_of_time

    def _logs_step(self) -> bool:
        every = self.learner.config.train_log_every
        return every > 0 and (self.step <= FIRST_STEPS_LOGGED or self.step % every == 0)

    def _prime_compiler(self) -> None:
        if steps := self.learner.config.warmup_steps:
            untouched = copy.deepcopy(self.learner.state_dict())
            for step in range(steps):
                self.learner.step(self.batches.batch(step).to(self.learner.runtime.device), step)
            self.learner.load_state_dict(untouched)
            self.learner.runtime.wait_for_device()
            self.journal.log(f"warmup_step:{steps}/{steps}")

    def _read_reports(self, leave: int) -> None:
        while len(self.unread) > leave:
            step, report = self.unread.popleft()
            loss, started = report.read()
            require_finite(loss, "training loss", step)
            self.step_seconds = started / (step - 1) if step > 1 else 0.0
            self._measure("train", step, train_loss=loss)
            if step == self.step and self._logs_step():
                self._log_step(f"train_loss:{loss:.4f}")

    def _stop_clock(self) -> None:
        self._read_reports(leave=0)
        self.banked_seconds, self.running_since = self.seconds(), None

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        self._stop_clock()
        yield
        self.running_since = time.perf_counter()

    def _validate(self) -> Score:
        score = self.evaluator.score(self.learner.summed_loss)
        require_finite(score.val_loss, "validation loss", self.step)
        self._measure("val", self.step, val_loss=score.val_loss, val_bpb=score.val_bpb)
        self._log_step(f"val_loss:{score.val_loss:.4f} val_bpb:{score.val_bpb:.4f}")
        return score

    def _save_checkpoint(self) -> None:
        # Broken weights must not replace the last good ones.
        total = sum(weights.detach().abs().sum() for weights in self.learner.model.parameters())
        require_finite(float(total), "sum of the weights", self.step)
        if self.journal.writes:
            checkpoint = Checkpoint(self.step, self.seconds(), self.experiment, self.learner.state_dict())
            checkpoint.save(self.journal.folder / CHECKPOINT_NAME)
        self.journal.log(f"checkpoint_step:{self.step}")

    def _measure(self, event: str, step: int, **numbers: float) -> None:
        tokens = step * self.learner.config.train_batch_tokens
        self.journal.measure(event, step, tokens=tokens, seconds=round(self.seconds(), 3), **numbers)

    def _log_step(self, figures: str) -> None:
        milliseconds = 1000 * self.seconds()
        self.journal.log(
            f"step:{self.step}/{self.learner.config.iterations} {figures} "
            f"train_time:{milliseconds:.0f}ms step_avg:{milliseconds / max(1, self.step):.2f}ms"
        )
