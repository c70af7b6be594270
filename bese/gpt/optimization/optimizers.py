"""Give each parameter the optimizer, the rate and the weight decay that its role calls for."""

import torch
from torch import Tensor

from bese.gpt.models.contract import LanguageModel, Role
from bese.gpt.optimization.muon import Muon
from bese.gpt.runtime import Runtime


def build_optimizers(model: LanguageModel, runtime: Runtime) -> dict[str, torch.optim.Optimizer]:
    """Return AdamW and Muon by name. Each group remembers its undiminished rate as `full_lr`."""
    config, roles = model.config, model.roles()

    def having(*wanted: Role) -> list[Tensor]:
        named = model.named_parameters()
        return [weights for name, weights in named if roles[name] in wanted and weights.requires_grad]

    embed_lr = config.embed_lr if having(Role.HEAD) else config.tied_embed_lr
    groups = [
        {"params": having(Role.EMBEDDING), "lr": embed_lr, "weight_decay": config.embed_weight_decay},
        {"params": having(Role.CONTROL), "lr": config.scalar_lr, "weight_decay": config.scalar_weight_decay},
        {"params": having(Role.HEAD), "lr": config.head_lr, "weight_decay": config.embed_weight_decay},
    ]
    optimizers: dict[str, torch.optim.Optimizer] = {}
    if groups := [group for group in groups if group["params"]]:
        betas = config.beta1, config.beta2
        optimizers["adam"] = torch.optim.AdamW(groups, betas=betas, eps=config.adam_eps, fused=True)
    if matrices := having(Role.ATTENTION, Role.MLP):
        optimizers["muon"] = Muon(
            matrices,
            config.matrix_lr,
            config.muon_momentum,
            config.muon_backend_steps,
            runtime,
            weight_decay=config.muon_weight_decay,
            row_norm=config.muon_row_norm,
        )
    for optimizer in optimizers.values():
        for group in optimizer.param_groups:
            group["full_lr"] = group["lr"]
    return optimizers


class WeightAverage:
    """An exponential moving average of the weights (EMA), which starts from their first values.

    It smooths out the noise of the last steps. In one run of the record it gained 0.012 bits per byte.
    """

    def __init__(self, model: LanguageModel, decay: float) -> None:
        self.decay, self.current = decay, model.state_dict()
        self.averaged = {name: weights.clone() for name, weights in self.current.items()}

    def step(self) -> None:
        torch._foreach_lerp_(list(self.averaged.values()), list(self.current.values()), 1 - self.decay)

    def state_dict(self) -> dict[str, Tensor]:
        return self.averaged

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, weights in self.averaged.items():
            weights.copy_(state[name])
