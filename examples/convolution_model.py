"""A model of your own: gated causal convolutions in place of attention.

    MODEL_FILE=examples/convolution_model.py DATA_PATH=shards python train_gpt.py

The file defines `Model`. bese supplies the loader, the optimizers, checkpoints, the quantizer, the scorers
and the packed script. docs/training.md states the contract.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from bese.gpt import Config, LanguageModel, Linear, Role, TiedHead, rms_norm

REACH = 4  # Each layer looks at this many positions.


class Block(nn.Module):
    def __init__(self, width: int, hidden: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.taps = nn.Parameter(torch.full((REACH, width), 1 / REACH))  # A bare parameter is a control.
        self.up = Linear(width, 2 * hidden, Role.MLP)
        self.down = Linear(hidden, width, Role.MLP, zero=True)

    def forward(self, x: Tensor) -> Tensor:
        # Padding only on the left keeps the model causal.
        padded = functional.pad(rms_norm(x), (0, 0, (REACH - 1) * self.dilation, 0))
        past = [padded[:, tap * self.dilation :][:, : x.size(1)] for tap in range(REACH)]
        mixed = sum(weights * earlier for weights, earlier in zip(self.taps.to(x.dtype), past, strict=True))
        values, gates = self.up(mixed).chunk(2, dim=-1)
        return x + self.down(values * functional.silu(gates))


class Model(LanguageModel):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        width = config.model_dim
        self.embedding = nn.Embedding(config.vocab_size, width)
        nn.init.normal_(self.embedding.weight, std=config.tied_embed_init_std)
        blocks = [
            Block(width, config.mlp_mult * width, 2 ** (layer % 4)) for layer in range(config.num_layers)
        ]
        self.blocks = nn.Sequential(*blocks)
        self.head = TiedHead(self.embedding)

    def logits(self, ids: Tensor) -> Tensor:
        x = rms_norm(self.embedding(ids)).to(self.compute_dtype)
        return self.head(rms_norm(self.blocks(x)))
