"""The contract that every model follows, and the GPT. Read `GPT.final_states` first.

With every technique off, the GPT is the challenge's baseline, and with all on it is the record's model. Its
weights have the names that the challenge's scripts give them.

Weights are float32. Activations take the model's `compute_dtype`, and each weight is cast to it where it is
used, so the optimizer never loses a small update to bf16's rounding.
"""

import enum
import json
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from bese.errors import InputError
from bese.gpt.config import Config
from bese.gpt.kernels import NORM_EPS, FusedMLP, prepare_heads
from bese.gpt.model_file import model_definitions, read_model_source, reporting_model_errors
from bese.gpt.token_tree import canonical_mask, spines

UNSCORED = -100  # A target with this value adds no loss. It marks padding, or context in a sliding window.
MASKED = -1000.0  # Added to a logit, this leaves a probability of exactly 0, even in float64.
GATE_INPUTS = 12  # The record's gates read only the first dimensions of the stream.


# ---- The contract. The optimizers, the quantizer and the scorers use nothing else of a model. ----


class Role(enum.Enum):
    """A parameter's role decides its optimizer and the bits with which it is stored."""

    EMBEDDING = "embedding"  # Adam
    HEAD = "head"  # Adam
    ATTENTION = "attention"  # Muon
    MLP = "mlp"  # Muon
    CONTROL = "control"  # Adam. These are gains, gates and scales, and they are stored as floats.


class HookPoint(NamedTuple):
    """GPTQ reads the inputs of such a module, and test-time training adds to its outputs."""

    name: str
    matrix: str  # This names the parameter W if the output is input @ W.T, and is empty otherwise.
    adapts: bool  # Test-time training adds a LoRA adapter from the input to the output.


Hook = Callable[[HookPoint, Tensor, Tensor], Tensor]


def rms_norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, (x.size(-1),), eps=NORM_EPS)


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class TreeSum(nn.Module):
    """This adds to each token's row the rows of its spine, so that rare tokens borrow from common ones."""

    tokens: Tensor
    parts: Tensor
    shares: Tensor

    def __init__(self, config: Config, side: str) -> None:
        super().__init__()
        found = spines(json.loads(config.token_tree)[side])
        entries = [(spine[0], part, depth) for spine in found for depth, part in enumerate(spine) if depth]
        tokens, parts, depths = torch.tensor(entries, dtype=torch.int64).view(-1, 3).T.contiguous()
        for name, values in (
            ("tokens", tokens),
            ("parts", parts),
            ("shares", config.tree_decay ** depths[:, None]),
        ):
            self.register_buffer(name, values, persistent=False)

    def forward(self, matrix: Tensor) -> Tensor:
        return matrix.index_add(0, self.tokens, self.shares * matrix.index_select(0, self.parts))


class Product(nn.Module):
    """This multiplies by a matrix. GPTQ and test-time training attach to its calls."""

    weight: Any  # a parameter, or a property that gives one
    tree: TreeSum | None

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().__call__(x, *args, **kwargs)  # A hook sees only positional arguments.

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, (self.tree(self.weight) if self.tree else self.weight).to(x.dtype))


class Linear(Product, nn.Linear):
    """A matrix with a declared role and no bias. Without `stored`, it is trained but not in the artifact."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        role: Role,
        *,
        zero: bool = False,
        adapts: bool = True,
        stored: bool = True,
    ) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.role, self.stored, self.adapts = role, stored, adapts and stored and role is not Role.CONTROL
        self.tree = None
        if zero:  # A block that starts as the identity needs no learning-rate warm-up.
            nn.init.zeros_(self.weight)


class TiedHead(Product):
    """An output head that multiplies by the embedding's matrix."""

    adapts = True

    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self.tied = (embedding,)  # The tuple keeps torch from listing the matrix under a second name.
        self.tree = None

    @property
    def weight(self) -> Tensor:
        return self.tied[0].weight


class LanguageModel(nn.Module):
    """A model subclasses this, builds its matrices from `Linear`, and writes `logits`."""

    never_next: Tensor  # (previous id, next id), under CANONICAL_MASK

    def __init__(self, config: Config, compute_dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        if (config.canonical_mask or config.tree_embedding) and not config.token_tree:
            raise InputError(
                "this model needs its tokenizer's merges. Use `train`, or a loaded run's `config`."
            )
        if config.canonical_mask:
            self.register_buffer(
                "never_next", torch.from_numpy(canonical_mask(config.token_tree)), persistent=False
            )
        self.config, self.compute_dtype = config, compute_dtype
        # The share of the training that is done. Under torch.compile it is a tensor, so one graph serves all.
        self.progress: float | Tensor = 1.0
        self.fused = False  # Training turns this on once GPT's kernels have passed their check.

    def logits(self, ids: Tensor) -> Tensor:
        """Map ids (batch, time) to logits (batch, time, vocabulary). No position may see a later id."""
        raise NotImplementedError

    def masked(self, logits: Tensor, ids: Tensor) -> Tensor:
        """Under CANONICAL_MASK, rule out what cannot follow each id. `logits` are those of the last `ids`."""
        if not self.config.canonical_mask:
            return logits
        return logits.add(self.never_next[ids[:, -logits.size(1) :]], alpha=MASKED)

    def predict(self, ids: Tensor, last: int = 0, cache: dict[str, Any] | None = None) -> Tensor:
        """Return the logits of the `last` positions, or of all if that is 0.

        A `cache` starts as an empty dict. Each later call with it gives one more id for each row. GPT then
        reuses its keys and values, and other models compute everything again.
        """
        count = last or ids.size(1)
        if cache is not None:
            ids = cache["ids"] = torch.cat((cache["ids"], ids), dim=1) if cache else ids
        return self.masked(at_least_float32(self.logits(ids)[:, -count:]), ids)

    def losses(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Return each target's loss in nats, as (batch, time)."""
        return token_losses(self.masked(self.logits(ids), ids), targets)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Return the summed loss of the targets. Scores are made of these sums."""
        logits = self.masked(at_least_float32(self.logits(ids)), ids).flatten(0, 1)
        return functional.cross_entropy(logits, targets.flatten(), ignore_index=UNSCORED, reduction="sum")

    def training_loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Return the summed loss that training lowers. A model may add terms, or take a faster path."""
        return self.forward(ids, targets)

    def roles(self) -> dict[str, Role]:
        """Return each parameter's role. A parameter of no `Linear` and no embedding is a control."""
        declared = {}
        for module in self.modules():
            if isinstance(module, Linear):
                declared[module.weight] = module.role
            elif isinstance(module, nn.Embedding):
                declared[module.weight] = Role.EMBEDDING
        return {name: declared.get(weights, Role.CONTROL) for name, weights in self.named_parameters()}

    def stored_weights(self) -> dict[str, Tensor]:
        """Return the weights that go into the artifact."""
        unstored = {
            layer.weight for layer in self.modules() if isinstance(layer, Linear) and not layer.stored
        }
        return {
            name: weights.detach() for name, weights in self.named_parameters() if weights not in unstored
        }

    def count_parameters(self) -> int:
        return sum(weights.numel() for weights in self.stored_weights().values())

    def load_stored_weights(self, weights: dict[str, Tensor]) -> None:
        """Load what an artifact holds. The other matrices become zero, so that no score can gain by them."""
        stored = self.stored_weights()
        zeros = {
            name: torch.zeros_like(matrix) for name, matrix in self.state_dict().items() if name not in stored
        }
        self.load_state_dict(weights | zeros)

    def hook_points(self) -> dict[nn.Module, HookPoint]:
        """Return each module that applies a quantized matrix, or that sets `adapts = True`."""
        roles = self.roles()
        names = {
            self.get_parameter(name): name
            for name in self.stored_weights()
            if roles[name] is not Role.CONTROL
        }
        found = {}
        for name, module in self.named_modules():
            matrix = names.get(module.weight, "") if isinstance(module, Product) else ""
            point = HookPoint(name, matrix, getattr(module, "adapts", False))
            if point.matrix or point.adapts:
                found[module] = point
        return found

    @contextmanager
    def hooked(self, hook: Hook) -> Iterator[None]:
        """Replace each hook point's output y with `hook(point, x, y)`, where x is its input."""
        # With `with_kwargs`, torch 2.9 would compile anew for each batch of test-time training.
        with ExitStack() as hooks:
            for module, point in self.hook_points().items():
                hooks.enter_context(module.register_forward_hook(partial(_call_hook, hook, point)))
            yield


def _call_hook(hook: Hook, point: HookPoint, module: nn.Module, inputs: tuple, y: Tensor) -> Tensor:
    if not inputs:
        raise InputError(f"the model gives {point.name} its input by keyword. Give it by position.")
    return hook(point, inputs[0], y)


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    rows = at_least_float32(logits).flatten(0, 1)
    losses = functional.cross_entropy(rows, targets.flatten(), ignore_index=UNSCORED, reduction="none")
    return losses.view_as(targets)


# ---- The GPT ----


class PassState(NamedTuple):
    """All the layers of one forward pass share these rotary angles, this mask and this cache."""

    cos: Tensor  # (time, rotated dimensions / 2)
    sin: Tensor
    mask: Tensor | BlockMask | None = None  # None is plain causal attention.
    kv_cache: list[tuple[Tensor, int]] | None = None  # Each layer visit has keys and values, and their count.
    fused: bool = False  # The layers call the Triton kernels.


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

    def forward(self, x: Tensor, state: PassState, scale: Tensor | None = None) -> Tensor:
        """Map x (batch, time, width) to the same shape, times `scale` if there is one."""
        q, k, v = self.heads(x, state)
        y = attend(q, k, v, state)  # (batch, time, heads, head size)
        if self.xsa:
            y = exclude_own_value(y, v)
        if self.attn_gate_w is not None:
            gates = functional.linear(x[..., :GATE_INPUTS], (0.5 * self.attn_gate_w).to(x.dtype))
            y = y * gates.sigmoid()[..., None]
        y = y.flatten(2).to(x.dtype)
        if scale is None:
            return self.proj(y)
        # Folded into the weights, the scale needs no saved activation.
        return functional.linear(y, (scale[:, None] * self.proj.weight).to(x.dtype))

    def heads(self, x: Tensor, state: PassState) -> Sequence[Tensor]:
        """Return q, k and v, each (batch, time, heads, head size). q and k are normalized and rotated."""
        if state.fused:  # One product and one kernel do the same as the lines below.
            matrices = torch.cat((self.c_q.weight, self.c_k.weight, self.c_v.weight))
            qkv = functional.linear(x, matrices.to(x.dtype)).unflatten(-1, (-1, self.head_dim))
            return prepare_heads(qkv, state.cos, state.sin, self.q_gain)
        q, k, v = (layer(x).unflatten(-1, (-1, self.head_dim)) for layer in (self.c_q, self.c_k, self.c_v))
        if not x.is_cuda:  # The CPU's attention kernel is several times slower in bf16.
            q, k, v = at_least_float32(q), at_least_float32(k), at_least_float32(v)
        q = rotate(rms_norm(q), state.cos, state.sin) * self.q_gain.to(q.dtype)[:, None]
        return q, rotate(rms_norm(k), state.cos, state.sin), v


class MLP(nn.Module):
    adapts = True

    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, self.leak = config.mlp_hidden or config.mlp_mult * config.model_dim, config.mlp_leak
        self.fc = Linear(config.model_dim, hidden, Role.MLP, adapts=False)
        self.proj = Linear(hidden, config.model_dim, Role.MLP, zero=True, adapts=False)

    def forward(self, x: Tensor, scale: Tensor | None = None) -> Tensor:
        if scale is not None:  # This is the same times `scale`, with the activation inside the first product.
            up, down = self.fc.weight.to(x.dtype), (scale[:, None] * self.proj.weight).to(x.dtype)
            return FusedMLP.apply(x.flatten(0, 1), up, down, self.leak).view_as(x)
        hidden = functional.leaky_relu(self.fc(x), self.leak) if self.leak else self.fc(x).relu()
        return self.proj(hidden * hidden)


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

    def mix(self, x: Tensor, embedded: Tensor) -> Tensor:
        shares = self.resid_mix.to(x.dtype)
        return shares[0] * x + shares[1] * embedded

    def attention_update(self, x: Tensor, state: PassState) -> Tensor:
        if state.fused:
            return self.attn(self._norm(x), state, self.attn_scale)
        return self.attn_scale.to(x.dtype) * self.attn(self._norm(x), state)

    def mlp_update(self, x: Tensor, state: PassState) -> Tensor:
        if state.fused:
            return self.mlp(self._norm(x), self.mlp_scale)
        return self.mlp_scale.to(x.dtype) * self.mlp(self._norm(x))

    def _norm(self, x: Tensor) -> Tensor:
        return rms_norm(x) if self.norm_scale == 1 else self.norm_scale * rms_norm(x)


def layer_visits(config: Config, looped: bool) -> list[int]:
    """Return the layers in the order in which they run. Each time that a layer runs is one "visit".

    A loop visits some layers several times, which adds depth without adding parameters.
    """
    layers = list(range(config.num_layers))
    first, end = config.loop_first_layer, config.loop_last_layer + 1
    return layers[:first] + layers[first:end] * (config.loop_passes if looped else 1) + layers[end:]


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
        if (
            config.tree_embedding
        ):  # What follows a token depends on its end, and what predicts it on its start.
            self.input_tree, self.lm_head.tree = TreeSum(config, "right"), TreeSum(config, "left")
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
                for matrix in block.attn.c_q, block.attn.c_k, block.attn.c_v, block.mlp.fc:
                    nn.init.orthogonal_(matrix.weight)
        self.register_buffer("rotary", rotary_tables(config, config.max_seq_len), persistent=False)

    def logits(self, ids: Tensor) -> Tensor:
        return self.head(self.final_states(ids))

    def predict(self, ids: Tensor, last: int = 0, cache: dict[str, Any] | None = None) -> Tensor:
        if type(self) is not GPT:  # A subclass may look back in ways that the cache does not cover.
            return super().predict(ids, last, cache)
        return self.masked(self.head(self.final_states(ids, cache)[:, -last:]), ids)

    def training_loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        if not self.fused:
            return self.forward(ids, targets)
        return token_losses(self.masked(self.head(self.final_states(ids, fused=True)), ids), targets).sum()

    def final_states(self, ids: Tensor, cache: dict[str, Any] | None = None, fused: bool = False) -> Tensor:
        """Run the layers, and return the residual stream (batch, time, width) that the head reads."""
        visits = layer_visits(self.config, self.looped)
        half, first_parallel = len(visits) // 2, self.config.num_layers - self.config.parallel_layers
        state = self._pass_state(ids, cache, len(visits), fused)
        x = embedded = self._embed(ids, cache)  # (batch, time, width)
        mlp_stream = None  # In the parallel layers, x is attention's stream and this is the MLP's.
        skips: list[Tensor] = []
        for visit, layer in enumerate(visits):
            block = self.blocks[layer]
            if layer == first_parallel:
                mlp_stream = x
            if visit >= half and skips:
                x = self._add_skip(x, skips.pop(), visit - half)
            if mlp_stream is None:
                x = block.mix(x, embedded)
                x = x + block.attention_update(x, state)
                x = x + block.mlp_update(x, state)
            else:
                x, mlp_stream = self._parallel_layer(layer, x, mlp_stream, embedded, state)
            if visit < half:
                skips.append(x)
        return x if mlp_stream is None else (x + mlp_stream) / 2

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
        embed: Callable[[Tensor], Tensor] = self.tok_emb
        if self.config.tree_embedding:
            embed = partial(functional.embedding, weight=self.input_tree(self.tok_emb.weight))
        embedded = embed(ids)
        if self.config.smear:
            # Each token gets a share of the embedding before it, unless it starts a document.
            if cache and cache["ids"].size(1) > ids.size(1):
                previous = embed(cache["ids"][:, -2:-1])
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
        self, layer: int, attention_stream: Tensor, mlp_stream: Tensor, embedded: Tensor, state: PassState
    ) -> tuple[Tensor, Tensor]:
        """Attention and the MLP each read their own stream, and both write to both."""
        block = self.blocks[layer]
        attended = block.attention_update(block.mix(attention_stream, embedded), state)
        fed = block.mlp_update(mlp_stream, state)
        keep = self.parallel_resid_lambdas[layer].to(fed.dtype)
        post = self.parallel_post_lambdas[layer].to(fed.dtype)
        return (
            keep[0] * attention_stream + post[0, 0] * attended + post[1, 0] * fed,
            keep[1] * mlp_stream + post[0, 1] * attended + post[1, 1] * fed,
        )

    def head(self, states: Tensor) -> Tensor:
        """Map (batch, time, width) to the logits, (batch, time, vocabulary)."""
        cap = self.config.logit_softcap
        return cap * torch.tanh(at_least_float32(self.lm_head(rms_norm(states))) / cap)


# ---- Building a run's model ----


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, and put their states back afterwards."""
    on_cuda, states = torch.cuda.is_initialized(), (random.getstate(), np.random.get_state())
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if on_cuda else []):
        torch.default_generator.manual_seed(seed)
        if on_cuda:
            torch.cuda.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def build_model(config: Config, dtype: torch.dtype = torch.float32) -> LanguageModel:
    """Return a new GPT, or the `Model` of MODEL_FILE, on the CPU. Its weights depend only on the seed."""
    source = config.model_source or read_model_source(config.model_file)
    with seeded(config.seed), reporting_model_errors(config.model_file, source):
        if not source:
            return GPT(config, dtype).eval()
        kind = model_definitions(source).get("Model")
        if not (isinstance(kind, type) and issubclass(kind, LanguageModel)):
            raise InputError(
                f"{config.model_file}: it has no `class Model(LanguageModel)`. Define that class."
            )
        model = kind(config).eval()
        model.compute_dtype = dtype
        if breach := _breach_of_contract(model):
            raise InputError(f"{config.model_file}: {breach}")
        return model


@torch.no_grad()
def _breach_of_contract(model: LanguageModel) -> str:
    """Return the first rule that the model breaks, with its remedy, or "" if it keeps them all."""
    for method in "forward", "losses", "predict", "__call__":
        if getattr(type(model), method) not in (getattr(LanguageModel, method), getattr(GPT, method)):
            return f"Model overrides `{method}`, which the scorers own. Write `logits` instead."
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and not isinstance(module, Linear):
            return f"{name} has no role. Use `Linear(inputs, outputs, role)` from bese.gpt."
    roles = model.roles()
    if strays := model.state_dict().keys() - roles.keys():
        return (
            f"{min(strays)} is a buffer, or a parameter's second name. Make it a parameter, register it with "
            "persistent=False, or share the embedding through `TiedHead`."
        )
    for name, weights in model.named_parameters():
        if weights.dtype != torch.get_default_dtype() or (
            roles[name] is not Role.CONTROL and weights.ndim != 2
        ):
            return f"{name} must be float32, and a matrix unless it is a control. Change it."
    if not roles:
        return "Model has no parameters, so there is nothing to train. Add some."
    length, used = min(3, model.config.train_seq_len), []
    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, Linear) and not layer.stored:
                hooks.enter_context(layer.register_forward_hook(lambda *_, name=name: used.append(name)))
        shape = tuple(model.logits(torch.zeros(2, length, dtype=torch.int64)).shape)
    if used:
        return (
            f"`logits` calls {used[0]}, which has stored=False. Call it only in `training_loss`, or store it."
        )
    if shape != (2, length, model.config.vocab_size):
        return f"`logits` gave the shape {shape}. Return (batch, time, config.vocab_size)."
    return ""
