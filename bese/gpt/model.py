"""The challenge's baseline GPT, with the same weight names.

Weights are float32. Activations take the model's `compute_dtype`, and each weight is cast to it where it is
used, so the optimizer never loses a small update to bf16's rounding.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from bese.gpt.config import Config

UNSCORED = -100  # a target that adds no loss: padding, or context in a sliding window
NORM_EPS = torch.finfo(torch.float32).eps


def rms_norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, (x.size(-1),), eps=NORM_EPS)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn the halves (a, b) of each head into (a cos + b sin, b cos - a sin)."""
    a, b = x.chunk(2, dim=-1)
    return torch.cat((a * cos + b * sin, b * cos - a * sin), dim=-1)


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, *, zero: bool = False) -> None:
        super().__init__(inputs, outputs, bias=False)
        if zero:  # a block that starts as the identity needs no learning-rate warm-up
            nn.init.zeros_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.to(x.dtype))


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.model_dim
        self.head_dim = width // config.num_heads
        self.c_q = Linear(width, width)
        self.c_k = Linear(width, config.num_kv_heads * self.head_dim)
        self.c_v = Linear(width, config.num_kv_heads * self.head_dim)
        self.proj = Linear(width, width, zero=True)
        self.q_gain = nn.Parameter(torch.full((config.num_heads,), config.qk_gain_init))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(-1, (-1, self.head_dim)) for layer in (self.c_q, self.c_k, self.c_v))
        if not x.is_cuda:  # the CPU's attention kernel is several times slower in bf16
            q, k, v = q.float(), k.float(), v.float()
        cos, sin = cos.to(q.dtype), sin.to(q.dtype)
        q = rotate(rms_norm(q), cos, sin) * self.q_gain.to(q.dtype)[:, None]
        k = rotate(rms_norm(k), cos, sin)
        heads = functional.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True, enable_gqa=True
        )
        return self.proj(heads.transpose(1, 2).flatten(2).to(x.dtype))


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden = config.mlp_hidden or config.mlp_mult * config.model_dim
        self.fc = Linear(config.model_dim, hidden)
        self.proj = Linear(hidden, config.model_dim, zero=True)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.fc(x).relu()
        return self.proj(hidden * hidden)


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.model_dim
        self.attn = Attention(config)
        self.mlp = MLP(config)
        self.attn_scale = nn.Parameter(torch.ones(width))
        self.mlp_scale = nn.Parameter(torch.ones(width))
        self.resid_mix = nn.Parameter(torch.stack((torch.ones(width), torch.zeros(width))))

    def forward(self, x: Tensor, embedded: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        mix = self.resid_mix.to(x.dtype)
        x = mix[0] * x + mix[1] * embedded
        x = x + self.attn_scale.to(x.dtype) * self.attn(rms_norm(x), cos, sin)
        return x + self.mlp_scale.to(x.dtype) * self.mlp(rms_norm(x))


class GPT(nn.Module):
    """A U-shaped transformer: each block of the second half also sees its mirror image's output."""

    cos: Tensor
    sin: Tensor

    def __init__(self, config: Config, compute_dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.compute_dtype = compute_dtype
        self.softcap = config.logit_softcap
        self.tok_emb = nn.Embedding(config.vocab_size, config.model_dim)
        self.skip_weights = nn.Parameter(torch.ones(config.num_layers // 2, config.model_dim))
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_layers))
        self.lm_head = None
        if config.tie_embeddings:
            nn.init.normal_(self.tok_emb.weight, std=config.tied_embed_init_std)
        else:
            self.lm_head = Linear(config.model_dim, config.vocab_size, zero=True)

        # Computed once and in float32: bf16 frequencies would be off by radians at the far positions.
        head_dim = config.model_dim // config.num_heads
        frequencies = config.rope_base ** (-torch.arange(0, head_dim, 2) / head_dim)
        angles = torch.outer(torch.arange(config.train_seq_len), frequencies)[:, None]
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def logits(self, ids: Tensor) -> Tensor:
        """Map ids (batch, time) to float32 logits (batch, time, vocabulary); time <= TRAIN_SEQ_LEN."""
        cos, sin = self.cos[: ids.size(1)], self.sin[: ids.size(1)]
        x = embedded = rms_norm(self.tok_emb(ids)).to(self.compute_dtype)
        half = len(self.blocks) // 2
        skips: list[Tensor] = []
        for depth, block in enumerate(self.blocks):
            if depth >= half and skips:
                x = x + self.skip_weights[depth - half].to(x.dtype) * skips.pop()
            x = block(x, embedded, cos, sin)
            if depth < half:
                skips.append(x)
        head = self.tok_emb if self.lm_head is None else self.lm_head
        logits = functional.linear(rms_norm(x), head.weight.to(x.dtype)).float()
        return self.softcap * torch.tanh(logits / self.softcap)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Return the summed loss of the targets, in nats."""
        logits = self.logits(ids).flatten(0, 1)
        return functional.cross_entropy(logits, targets.flatten(), ignore_index=UNSCORED, reduction="sum")
