"""The model with its optimizers, and one step of training that never makes the host wait for the GPU."""

from typing import Any

import torch
from torch import Tensor

from bese.gpt.config import Config
from bese.gpt.model import GPT
from bese.gpt.muon import Muon
from bese.gpt.runtime import Runtime


class StepReport:
    """A step's loss and rank 0's clock, on their way to the host. They are the same on every rank."""

    def __init__(self, values: Tensor) -> None:
        self.values = values.to("cpu", non_blocking=True, copy=True)
        self.arrival = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def read(self) -> tuple[float, float]:
        if self.arrival:
            self.arrival.synchronize()
        loss, seconds = self.values.tolist()
        return loss, seconds


class Learner:
    def __init__(self, config: Config, runtime: Runtime) -> None:
        self.config, self.runtime = config, runtime
        with torch.random.fork_rng(devices=[]):  # built on the CPU, so every rank and device starts alike
            torch.default_generator.manual_seed(config.seed)
            self.model = GPT(config, runtime.dtype).to(runtime.device)
        self.summed_loss = runtime.compiled(self.model)

        # All gradients live in one buffer, followed by the loss and the clock: a step is one all-reduce.
        parameters = list(self.model.parameters())
        sizes = [parameter.numel() for parameter in parameters]
        self.shared = torch.zeros(sum(sizes) + 2, device=runtime.device)
        self.gradients, self.loss, self.clock = self.shared.split([sum(sizes), 1, 1])
        for parameter, gradient in zip(parameters, self.gradients.split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)

        named = dict(self.model.named_parameters())
        matrices = [named[name] for name in named if name.startswith("blocks.") and name.endswith(".weight")]
        scalars = [named[name] for name in named if not name.endswith(".weight")]
        embed_lr = config.tied_embed_lr if config.tie_embeddings else config.embed_lr
        rates = [([self.model.tok_emb.weight], embed_lr), (scalars, config.scalar_lr)]
        if self.model.lm_head is not None:
            rates.append(([self.model.lm_head.weight], config.head_lr))
        groups = [{"params": members, "lr": rate} for members, rate in rates]
        self.adam = torch.optim.Adam(
            groups, betas=(config.beta1, config.beta2), eps=config.adam_eps, fused=True
        )
        self.muon = Muon(matrices, config.matrix_lr, config.muon_momentum, config.muon_backend_steps, runtime)
        for group in self.adam.param_groups + self.muon.param_groups:
            group["full_lr"] = group["lr"]

    def step(self, batch: Tensor, step: int, rate_scale: float = 1.0, seconds: float = 0.0) -> StepReport:
        config = self.config
        self.shared.zero_()
        for ids, targets in batch:
            loss = self.summed_loss(ids, targets) / config.train_batch_tokens
            loss.backward()
            self.loss += loss.detach()
        self.clock.fill_(seconds if self.runtime.rank == 0 else 0.0)
        self.runtime.sum_over_ranks(self.shared)
        if config.grad_clip_norm:
            self.gradients *= (config.grad_clip_norm / (self.gradients.norm() + 1e-6)).clamp(max=1.0)

        warm = (
            min(1.0, step / config.muon_momentum_warmup_steps) if config.muon_momentum_warmup_steps else 1.0
        )
        for group in self.muon.param_groups:
            group["momentum"] = (1 - warm) * config.muon_momentum_warmup_start + warm * config.muon_momentum
        for group in self.adam.param_groups + self.muon.param_groups:
            group["lr"] = group["full_lr"] * rate_scale
        self.adam.step()
        self.muon.step()
        return StepReport(self.shared[-2:])

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name).state_dict() for name in ("model", "adam", "muon")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in ("model", "adam", "muon"):
            getattr(self, name).load_state_dict(state[name])
