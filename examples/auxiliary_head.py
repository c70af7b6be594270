"""An idea to test: a second head that also predicts the token after next, with a schedule of its own.

    MODEL_FILE=examples/auxiliary_head.py AUX_WEIGHT=0.3 DATA_PATH=shards bese train-gpt

It uses each hook that a model file has. docs/training.md states the contract.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from bese.gpt import GPT, UNSCORED, Config, Linear, Role, default_optimizers, rms_norm

# These become AUX_WEIGHT, --aux-weight and config.aux_weight, and so on.
SETTINGS = {"aux_weight": 0.2, "aux_lr": 0.004}


class Model(GPT):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # It is only a training aid, so it costs no bytes in the artifact.
        self.aux_head = Linear(config.model_dim, config.vocab_size, Role.HEAD, zero=True, stored=False)

    def training_loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        states = self.final_states(ids)
        loss = summed_loss(self.masked(self.head(states), ids), targets)
        aux_loss = summed_loss(self.aux_head(rms_norm(states[:, :-1])), targets[:, 1:])
        return loss + self.config.aux_weight * (1 - self.progress) * aux_loss  # The aid fades out.


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    rows = logits.float().flatten(0, 1)
    return functional.cross_entropy(rows, targets.flatten(), ignore_index=UNSCORED, reduction="sum")


def build_optimizers(model: Model, config: Config) -> list[torch.optim.Optimizer]:
    """Give the second head an optimizer of its own, and all else the usual ones."""
    head = model.aux_head.weight
    return [*default_optimizers(model, config, without=[head]), torch.optim.Adam([head], lr=config.aux_lr)]


def rate_scale(progress: float, config: Config) -> float:
    """Fall along a cosine, and not in a line."""
    return (1 + math.cos(math.pi * progress)) / 2
