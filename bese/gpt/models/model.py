"""The GPT. With every technique off it is the challenge's baseline, and with all on it is the record's model.

The weights have the names that the challenge's scripts give them. Read `GPT.final_states` first.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bese.gpt.models.attention import GATE_INPUTS, Attention, PassState, document_mask, rotary_tables
from bese.gpt.models.contract import (
    LanguageModel,
    Linear,
    Role,
    TiedHead,
    at_least_float32,
    rms_norm,
    token_losses,
)
from bese.gpt.models.kernels import FusedMLP
from bese.gpt.settings.config import Config


def layer_visits(config: Config, looped: bool) -> list[int]:
    """Return the layers in the order in which they run. Each time that a layer runs is one "visit".

    A loop visits some layers several times, which adds depth without adding parameters.
    """
    layers = list(range(config.num_layers))
    first, end = config.loop_first_layer, config.loop_last_layer + 1
    return layers[:first] + layers[first:end] * (config.loop_passes if looped else 1) + layers[end:]


class MLP(nn.Module):
    adapts = True

    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, self.leak = config.mlp_hidden or config.mlp_mult * config.model_dim, config.mlp_leak
        self.fc = Linear(config.model_dim, hidden, Role.MLP, adapts=False)
        self.proj = Linear(hidden, config.model_dim, Role.MLP, zero=True, adapts=False)

    def forward(self, x: Tensor) -> Tensor:
        hidden = functional.leaky_relu(self.fc(x), self.leak) if self.leak else self.fc(x).relu()
        return self.proj(hidden * hidden)

    def fused_forward(self, x: Tensor, scale: Tensor) -> Tensor:
        """Return `scale * self(x)`, with the activation inside the first product."""
        up, down = self.fc.weight.to(x.dtype), (scale[:, None] * self.proj.weight).to(x.dtype)
        return FusedMLP.apply(x.flatten(0, 1), up, down, self.leak).view_as(x)


class Block(nn.Module):
    """One layer. Its `update` methods return what attention and the MLP add to the residual stream."""

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        width = config.model_dim
        self.attn = Attention(config)
        self.mlp = MLP(config)
        self.attn_scale = nn.Parameter(torch.ones(width))
        self.mlp_scale = nn.Parameter(torch.ones(width))
        self.resid_mix = nn.Parameter(torch.stack((torch.ones(width), torch.zeros(width))))
        self.norm_scale = (layer + 1) ** -0.5 if config.norm_scale else 1.0

    def start_orthogonal(self) -> None:
        for matrix in self.attn.c_q, self.attn.c_k, self.attn.c_v, self.mlp.fc:
            nn.init.orthogonal_(matrix.weight)

    def mix(self, x: Tensor, embedded: Tensor) -> Tensor:
        shares = self.resid_mix.to(x.dtype)
        return shares[0] * x + shares[1] * embedded

    def attention_update(self, x: Tensor, state: PassState) -> Tensor:
        if state.fused:
            return self.attn.fused_forward(self._norm(x), state, self.attn_scale)
        return self.attn_scale.to(x.dtype) * self.attn(self._norm(x), state)

    def mlp_update(self, x: Tensor, state: PassState) -> Tensor:
        if state.fused:
            return self.mlp.fused_forward(self._norm(x), self.mlp_scale)
        return self.mlp_scale.to(x.dtype) * self.mlp(self._norm(x))

    def _norm(self, x: Tensor) -> Tensor:
        return rms_norm(x) if self.norm_scale == 1 else self.norm_scale * rms_norm(x)


class GPT(LanguageModel):
    """A transformer with U-Net skips: the first half's outputs are added, in reverse order, to the second."""

    blocks: Any  # It is a list of Blocks, which nn.ModuleList cannot tell a type checker.
    rotary: Tensor

    def __init__(self, config: Config, compute_dtype: torch.dtype = torch.float32) -> None:
        super().__init__(config, compute_dtype)
        self.looped = True  # Training turns this off until LOOP_START.
        width, layers = config.model_dim, config.num_layers
        skips = len(layer_visits(config, looped=True)) // 2
        self.tok_emb = nn.Embedding(config.vocab_size, width)
        self.skip_weights = nn.Parameter(torch.ones(skips, width))
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(layers))
        self.lm_head: TiedHead | Linear
        if config.tie_embeddings:
            nn.init.normal_(self.tok_emb.weight, std=config.tied_embed_init_std)
            self.lm_head = TiedHead(self.tok_emb)
        else:
            self.lm_head = Linear(width, config.vocab_size, Role.HEAD, zero=True)
        if config.smear:
            self.smear_gate = Linear(min(GATE_INPUTS, width), 1, Role.CONTROL, zero=True)
            self.smear_lambda = nn.Parameter(torch.zeros(1))
        if config.skip_gates:
            self.skip_gates = nn.Parameter(torch.zeros(skips, width))
        if config.parallel_layers:  # The record keeps a row for every layer, though only the last use theirs.
            self.parallel_post_lambdas = nn.Parameter(torch.ones(layers, 2, 2))
            self.parallel_resid_lambdas = nn.Parameter(torch.full((layers, 2), 1.1))
        if config.orthogonal_init:
            for block in self.blocks:
                block.start_orthogonal()
        self.register_buffer("rotary", rotary_tables(config, config.train_seq_len), persistent=False)

    def logits(self, ids: Tensor) -> Tensor:
        return self._head(self.final_states(ids))

    def predict(self, ids: Tensor, last: int = 0, cache: dict[str, Any] | None = None) -> Tensor:
        if type(self) is not GPT:  # A subclass may look back in ways that the cache does not cover.
            return super().predict(ids, last, cache)
        return self._head(self.final_states(ids, cache)[:, -last:])

    def training_loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        if not self.fused:
            return self.forward(ids, targets)
        return token_losses(self._head(self.final_states(ids, fused=True)), targets).sum()

    def final_states(self, ids: Tensor, cache: dict[str, Any] | None = None, fused: bool = False) -> Tensor:
        """Run the layers, and return the residual stream (batch, time, width) that the head reads."""
        visits = layer_visits(self.config, self.looped)
        half, first_parallel = len(visits) // 2, self.config.num_layers - self.config.parallel_layers
        state = self._pass_state(ids, cache, len(visits), fused)
        x = embedded = self._embed(ids, cache)
        mlp_lane = None  # In the parallel layers, x is attention's lane and this is the MLP's.
        skips: list[Tensor] = []
        for visit, layer in enumerate(visits):
            block = self.blocks[layer]
            if layer == first_parallel:
                mlp_lane = x
            if visit >= half and skips:
                x = self._add_skip(x, skips.pop(), visit - half)
            if mlp_lane is None:
                x = block.mix(x, embedded)
                x = x + block.attention_update(x, state)
                x = x + block.mlp_update(x, state)
            else:
                x, mlp_lane = self._parallel_layer(layer, x, mlp_lane, embedded, state)
            if visit < half:
                skips.append(x)
        return x if mlp_lane is None else (x + mlp_lane) / 2

    def _pass_state(self, ids: Tensor, cache: dict[str, Any] | None, visits: int, fused: bool) -> PassState:
        seen, kv_cache = ids, None
        if cache is not None:
            seen = cache["ids"] = torch.cat((cache.get("ids", ids[:, :0]), ids), dim=1)
            kv_cache = cache.setdefault("kv", [(torch.empty(0), 0)] * visits)
        start, end = seen.size(1) - ids.size(1), seen.size(1)
        tables = self.rotary if end <= self.rotary.size(1) else rotary_tables(self.config, end, ids.device)
        mask: Any = None
        if self.config.document_masks:
            mask = document_mask(seen == self.config.bos_id, sparse=fused and ids.is_cuda)
            mask = mask[:, :, start:] if start else mask
        return PassState(tables[0, start:end], tables[1, start:end], mask, kv_cache, fused)

    def _embed(self, ids: Tensor, cache: dict[str, Any] | None) -> Tensor:
        embedded = self.tok_emb(ids)
        if self.config.smear:
            # Each token gets a share of the embedding before it, unless it starts a document.
            if cache and cache["ids"].size(1) > ids.size(1):
                previous = self.tok_emb(cache["ids"][:, -2:-1])
            else:
                previous = functional.pad(embedded[:, :-1], (0, 0, 1, 0))
            gate = self.smear_lambda * self.smear_gate(embedded[..., :GATE_INPUTS]).sigmoid()
            embedded = embedded + gate * (ids != self.config.bos_id)[..., None] * previous
        return rms_norm(embedded).to(self.compute_dtype)

    def _add_skip(self, x: Tensor, skipped: Tensor, row: int) -> Tensor:
        skipped = self.skip_weights[row].to(x.dtype) * skipped
        if not self.config.skip_gates:
            return x + skipped
        return torch.lerp(skipped, x, self.skip_gates[row].sigmoid().to(x.dtype))

    def _parallel_layer(
        self, layer: int, attention_lane: Tensor, mlp_lane: Tensor, embedded: Tensor, state: PassState
    ) -> tuple[Tensor, Tensor]:
        """Attention and the MLP each read their own lane, and both write to both lanes."""
        block = self.blocks[layer]
        attended = block.attention_update(block.mix(attention_lane, embedded), state)
        fed = block.mlp_update(mlp_lane, state)
        keep = self.parallel_resid_lambdas[layer].to(fed.dtype)
        post = self.parallel_post_lambdas[layer].to(fed.dtype)
        return (
            keep[0] * attention_lane + post[0, 0] * attended + post[1, 0] * fed,
            keep[1] * mlp_lane + post[0, 1] * attended + post[1, 1] * fed,
        )

    def _head(self, states: Tensor) -> Tensor:
        cap = self.config.logit_softcap
        return cap * torch.tanh(at_least_float32(self.lm_head(rms_norm(states))) / cap)
