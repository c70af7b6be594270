"""Causal attention with grouped key and value heads, rotary positions, and two of the record's techniques.

Those are exclusive self-attention (XSA) and a gate on each head's output.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from bese.gpt.models.contract import Linear, Role, at_least_float32, rms_norm
from bese.gpt.models.kernels import prepare_heads
from bese.gpt.settings.config import Config

GATE_INPUTS = 12  # The record's gates read only the first dimensions of the stream.


class PassState(NamedTuple):
    """All the layers of one forward pass share these rotary angles, this mask and this cache."""

    cos: Tensor  # (time, rotated dimensions / 2)
    sin: Tensor
    mask: Tensor | BlockMask | None = None  # None is plain causal attention.
    kv_cache: list[tuple[Tensor, int]] | None = None  # Each layer visit has keys and values, and their count.
    fused: bool = False  # The layers take their `fused_forward` path.


def rotary_tables(config: Config, positions: int, device: torch.device | None = None) -> Tensor:
    """Return the cosines and the sines. They are never computed in bf16, which would be off by radians."""
    size = config.rope_dims or config.model_dim // config.num_heads
    frequencies = config.rope_base ** (-torch.arange(0, size, 2, device=device) / size)
    angles = torch.outer(torch.arange(positions, device=device), frequencies)
    return torch.stack((angles.cos(), angles.sin()))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn the pair of halves (a, b) at the start of each head into (a cos + b sin, b cos - a sin)."""
    half = cos.size(-1)
    a, b, rest = x.split((half, half, x.size(-1) - 2 * half), dim=-1)
    cos, sin = cos[:, None].to(x.dtype), sin[:, None].to(x.dtype)
    return torch.cat((a * cos + b * sin, b * cos - a * sin, rest), dim=-1)


def document_mask(starts: Tensor, sparse: bool) -> Tensor | BlockMask:
    """Let a position see only its own document. `starts` (batch, time) is true at each BOS."""
    documents = starts.cumsum(1)
    rows, length = documents.shape

    def sees(row: Tensor, head: Any, query: Tensor, key: Tensor) -> Tensor:
        return (documents[row, query] == documents[row, key]) & (key <= query)

    if sparse:  # FlexAttention skips the blocks that are masked whole.
        return create_block_mask(sees, rows, None, length, length, device=starts.device)
    return (documents[:, None, :, None] == documents[:, None, None, :]).tril()


def extend_cache(kv_cache: list[tuple[Tensor, int]], k: Tensor, v: Tensor) -> Tensor:
    """Add this layer visit's new keys and values to the cache, and return all of its keys and values."""
    # The list is a queue. Each visit takes its entry from the front and returns it to the back.
    store, start = kv_cache.pop(0)
    new, end = torch.stack((k, v)), start + k.size(2)
    if not start or end > store.size(3):  # Spare room saves copying the whole store for every token.
        store = functional.pad(store[:, :, :, :start] if start else new, (0, 0, 0, 64))
    store[:, :, :, start:end] = new
    kv_cache.append((store, end))
    return store[:, :, :, :end]


def attend(q: Tensor, k: Tensor, v: Tensor, state: PassState) -> Tensor:
    """Attend with queries, keys and values of the shape (batch, time, heads, head size)."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if state.kv_cache is not None:
        k, v = extend_cache(state.kv_cache, k, v)
    if state.mask is None:
        causal = state.kv_cache is None or q.size(2) > 1  # One new query sees every cached key.
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    elif isinstance(state.mask, Tensor):  # The GPU's kernel for masks cannot share key heads.
        k, v = (part.repeat_interleave(q.size(1) // part.size(1), dim=1) for part in (k, v))
        y = functional.scaled_dot_product_attention(q, k, v, state.mask)
    else:
        y = flex_attention(q, k, v, block_mask=state.mask, enable_gqa=True)
    return y.transpose(1, 2)


def exclude_own_value(y: Tensor, v: Tensor) -> Tensor:
    """Remove from each head's output the part that points along its own position's value (XSA).

    The residual stream already carries the token itself, so attention is left to fetch only context.
    """
    grouped, direction = y.unflatten(2, (v.size(2), -1)), functional.normalize(v, dim=-1)[:, :, :, None]
    return (grouped - (grouped * direction).sum(-1, keepdim=True) * direction).flatten(2, 3)


class Attention(nn.Module):
    adapts = True  # Test-time training puts an adapter around this whole module.

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.xsa = config.model_dim, config.xsa
        self.head_dim = width // config.num_heads
        self.c_q = Linear(width, width, Role.ATTENTION)
        self.c_k = Linear(width, config.num_kv_heads * self.head_dim, Role.ATTENTION)
        self.c_v = Linear(width, config.num_kv_heads * self.head_dim, Role.ATTENTION)
        self.proj = Linear(width, width, Role.ATTENTION, zero=True, adapts=False)
        self.q_gain = nn.Parameter(torch.full((config.num_heads,), config.qk_gain_init))
        gate = torch.zeros(config.num_heads, min(GATE_INPUTS, width))
        self.attn_gate_w = nn.Parameter(gate) if config.attention_gate else None

    def forward(self, x: Tensor, state: PassState) -> Tensor:
        q, k, v = (layer(x).unflatten(-1, (-1, self.head_dim)) for layer in (self.c_q, self.c_k, self.c_v))
        if not x.is_cuda:  # The CPU's attention kernel is several times slower in bf16.
            q, k, v = at_least_float32(q), at_least_float32(k), at_least_float32(v)
        q = rotate(rms_norm(q), state.cos, state.sin) * self.q_gain.to(q.dtype)[:, None]
        k = rotate(rms_norm(k), state.cos, state.sin)
        return self.proj(self.head_outputs(x, q, k, v, state))

    def fused_forward(self, x: Tensor, state: PassState, scale: Tensor) -> Tensor:
        """Return `scale * self(x, state)`, with one product for q, k and v and one kernel for their heads.

        The scale goes into the projection's weights, where it needs no saved activation.
        """
        matrices = torch.cat((self.c_q.weight, self.c_k.weight, self.c_v.weight))
        qkv = functional.linear(x, matrices.to(x.dtype)).unflatten(-1, (-1, self.head_dim))
        q, k, v = prepare_heads(qkv, state.cos, state.sin, self.q_gain)
        projection = (scale[:, None] * self.proj.weight).to(x.dtype)
        return functional.linear(self.head_outputs(x, q, k, v, state), projection)

    def head_outputs(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, state: PassState) -> Tensor:
        """Return the heads' outputs side by side, ready for the projection."""
        y = attend(q, k, v, state)
        if self.xsa:
            y = exclude_own_value(y, v)
        if self.attn_gate_w is not None:
            gates = functional.linear(x[..., :GATE_INPUTS], (0.5 * self.attn_gate_w).to(x.dtype))
            y = y * gates.sigmoid()[..., None]
        return y.flatten(2).to(x.dtype)
