"""Take one step of training, without ever making the host wait for the GPU."""

from typing import Any

import torch
from torch import Tensor

from bese.gpt.models.contract import LanguageModel
from bese.gpt.models.model import GPT
from bese.gpt.models.model_file import build_model
from bese.gpt.optimization.optimizers import WeightAverage, build_optimizers
from bese.gpt.optimization.schedule import momentum_at
from bese.gpt.runtime import Runtime
from bese.gpt.settings.config import Config


class StepReport:
    """This carries a step's loss and rank 0's clock to the host. They are the same on every rank."""

    def __init__(self, values: Tensor) -> None:
        self.values = values.to("cpu", non_blocking=True, copy=True)
        self.arrival = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def read(self) -> tuple[float, float]:
        if self.arrival:
            self.arrival.synchronize()
        loss, seconds = self.values.tolist()
        return loss, seconds


class Learner:
    """This holds the model, its gradients, its optimizers and the average of its weights."""

    def __init__(self, config: Config, runtime: Runtime, model: LanguageModel | None = None) -> None:
        self.config, self.runtime = config, runtime
        self.model = (build_model(config, runtime.dtype) if model is None else model).to(runtime.device)
        self.training_loss = runtime.compiled(self.model.training_loss)

        # All gradients live in one buffer, followed by the loss and the clock: a step is one all-reduce.
        parameters = list(self.model.parameters())
        sizes = [parameter.numel() for parameter in parameters]
        self.shared = torch.zeros(sum(sizes) + 2, device=runtime.device)
        self.gradients, self.loss, self.clock = self.shared.split([sum(sizes), 1, 1])
        for parameter, gradient in zip(parameters, self.gradients.split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)

        self.optimizers = build_optimizers(self.model, runtime)
        self.average = WeightAverage(self.model, config.ema_decay) if config.ema_decay else None

    def loop_states(self) -> list[bool]:
        """Return the values that `set_looped` takes in the course of the run. Each is compiled apart."""
        loops = isinstance(self.model, GPT) and self.config.loop_passes > 1
        return [False, True] if loops and self.config.loop_start else [True]

    def set_looped(self, looped: bool) -> None:
        if isinstance(self.model, GPT):
            self.model.looped = looped

    def compute_gradients(self, batch: Tensor) -> None:
        """Put this rank's share of the mean loss and of its gradients into the shared buffer."""
        self.shared.zero_()
        self.model.train()
        with self.runtime.fast_attention():
            for ids, targets in batch:
                loss = self.training_loss(ids, targets) / self.config.train_batch_tokens
                loss.backward()
                self.loss += loss.detach()
        self.model.eval()

    def step(self, batch: Tensor, step: int, rate_scale: float = 1.0, seconds: float = 0.0) -> StepReport:
        config = self.config
        self.compute_gradients(batch)
        self.clock.fill_(seconds if self.runtime.rank == 0 else 0.0)
        self.runtime.sum_over_ranks(self.shared)
        if config.grad_clip_norm:
            self.gradients *= (config.grad_clip_norm / (self.gradients.norm() + 1e-6)).clamp(max=1.0)

        for name, optimizer in self.optimizers.items():
            for group in optimizer.param_groups:
                group["lr"] = group["full_lr"] * rate_scale
                if name == "muon":
                    group["momentum"] = momentum_at(config, step)
            optimizer.step()
        if self.average:
            self.average.step()
        return StepReport(self.shared[-2:])

    def final_weights(self) -> dict[str, Tensor]:
        return (self.average or self.model).state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._stateful_parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._stateful_parts().items():
            part.load_state_dict(state[name])

    def _stateful_parts(self) -> dict[str, Any]:
        return {"model": self.model, **self.optimizers} | ({"average": self.average} if self.average else {})
