"""The GPT, one token at a time, with the same result to the last bit on every machine.

A range decoder needs exactly the encoder's probabilities, and torch's vary with processor, threads and
version. So this uses only +, -, *, / and the square root, which IEEE 754 fixes, in a fixed order. It is also
a second opinion on the evaluator: it cannot see a later token, and its probabilities sum to one.

Compressed files depend on every operation here. A change needs a new format version.
"""

import math
from decimal import Context, Decimal
from typing import NamedTuple

import numpy as np

from bese.gpt import SavedRun
from bpe_fast.jit import helper, kernel

NORM_EPS = 2.0**-23
LN2 = 0.6931471805599453
HALVINGS = np.ldexp(1.0, -np.arange(128))


class Weights(NamedTuple):
    """float32. A matrix is (inputs, outputs), and a block's arrays are stacked by layer."""

    embedding: np.ndarray
    head: np.ndarray
    skip: np.ndarray
    resid_mix: np.ndarray
    query_key_value: np.ndarray
    q_gain: np.ndarray
    attention_out: np.ndarray
    attn_scale: np.ndarray
    mlp_in: np.ndarray
    mlp_out: np.ndarray
    mlp_scale: np.ndarray
    cos: np.ndarray  # (positions, head_dim / 2)
    sin: np.ndarray
    softcap: float


class State(NamedTuple):
    keys: np.ndarray  # (layers, kv_heads, head_dim, positions)
    values: np.ndarray  # (layers, kv_heads, positions, head_dim)
    outputs: np.ndarray  # (layers, dim): for the skip connections
    vectors: np.ndarray  # (4, dim)
    wide: np.ndarray  # room for the widest product
    chances: np.ndarray  # float64 (vocabulary,)


class Predictor:
    """Sees each token in the window that the evaluator would score it in."""

    def __init__(self, run: SavedRun, stride: int) -> None:
        config = run.config
        self._length, self._stride = config.train_seq_len, stride or config.train_seq_len
        self._weights = weights = _gather_weights(run)
        shape = config.num_layers, config.num_kv_heads, config.model_dim // config.num_heads, self._length
        widest = max(3 * config.model_dim + self._length, weights.mlp_in.shape[2], config.vocab_size)
        self._state = State(
            np.zeros(shape, np.float32),
            np.zeros(shape, np.float32).reshape(*shape[:2], self._length, -1),
            np.zeros((config.num_layers, config.model_dim), np.float32),
            np.zeros((4, config.model_dim), np.float32),
            np.zeros(widest, np.float32),
            np.zeros(config.vocab_size),
        )
        self._window: list[int] = []

    def after(self, token: int) -> np.ndarray:
        """The next token's probabilities, which are valid until the next call."""
        if len(self._window) == self._length:
            self._window = self._window[self._stride :]
            for position, earlier in enumerate(self._window):
                _step(self._weights, self._state, earlier, position)
        _step(self._weights, self._state, token, len(self._window))
        self._window.append(token)
        _predict(self._weights, self._state)
        return self._state.chances


def _gather_weights(run: SavedRun) -> Weights:
    config = run.config
    named = {name: tensor.float().numpy() for name, tensor in run.model.state_dict().items()}

    def stacked(*names: str) -> np.ndarray:
        layers = [
            np.concatenate([named[f"blocks.{layer}.{name}"] for name in names])
            for layer in range(config.num_layers)
        ]
        return np.ascontiguousarray([array.T if names[0].endswith(".weight") else array for array in layers])

    return Weights(
        np.array(named["tok_emb.weight"]),
        np.ascontiguousarray(named.get("lm_head.weight", named["tok_emb.weight"]).T),
        np.array(named["skip_weights"]),
        stacked("resid_mix"),
        stacked("attn.c_q.weight", "attn.c_k.weight", "attn.c_v.weight"),
        stacked("attn.q_gain"),
        stacked("attn.proj.weight"),
        stacked("attn_scale"),
        stacked("mlp.fc.weight"),
        stacked("mlp.proj.weight"),
        stacked("mlp_scale"),
        *_rotations(config.rope_base, config.model_dim // config.num_heads, config.train_seq_len),
        config.logit_softcap,
    )


def _rotations(base: float, head_dim: int, positions: int) -> tuple[np.ndarray, np.ndarray]:
    """Without the C library's pow, cos and sin, whose last bit differs between systems."""
    exact = Context(prec=40)
    powers = (exact.power(Decimal(base), exact.divide(-index, head_dim)) for index in range(0, head_dim, 2))
    angle = np.array([float(power) for power in powers])  # at most 1, so the series ends soon
    step, term = np.zeros((2, len(angle))), np.ones_like(angle)
    for order in range(24):
        step[order % 2] += term if order % 4 < 2 else -term
        term = term * angle / (order + 1)
    cos, sin = np.ones((positions, len(angle))), np.zeros((positions, len(angle)))
    for at in range(1, positions):
        cos[at] = cos[at - 1] * step[0] - sin[at - 1] * step[1]
        sin[at] = sin[at - 1] * step[0] + cos[at - 1] * step[1]
    return cos.astype(np.float32), sin.astype(np.float32)


@helper
def _exp_of_minus(x: float) -> float:
    """For x >= 0: whole halvings from a table, and a series for the rest."""
    x = min(x, 80.0) if x > 0 else 0.0
    halvings = int(x / LN2 + 0.5)
    rest, result = halvings * LN2 - x, 1.0
    for order in range(8, 0, -1):
        result = 1.0 + result * (rest * (1.0 / order))
    return result * HALVINGS[halvings]


@kernel
def _multiply(vector: np.ndarray, matrix: np.ndarray, out: np.ndarray) -> None:
    """Row by row, so that vector instructions of any width add in the same order."""
    for column in range(len(out)):
        out[column] = 0
    for row in range(len(vector)):
        factor = vector[row]
        for column in range(len(out)):
            out[column] += factor * matrix[row, column]


@kernel
def _normalize(vector: np.ndarray, out: np.ndarray) -> None:
    squares = 0.0
    for value in vector:
        squares += np.float64(value) * np.float64(value)
    scale = 1.0 / math.sqrt(squares / len(vector) + NORM_EPS)
    for at in range(len(vector)):
        out[at] = vector[at] * scale


@kernel
def _softmax(scores: np.ndarray) -> None:
    highest, total = scores[0], 0.0
    for score in scores:
        highest = max(highest, score)
    for at in range(len(scores)):
        scores[at] = _exp_of_minus(np.float64(highest) - scores[at])
        total += scores[at]
    for at in range(len(scores)):
        scores[at] /= total


@kernel
def _add_scaled(vector: np.ndarray, scale: np.ndarray, addend: np.ndarray) -> None:
    for at in range(len(vector)):
        vector[at] += scale[at] * addend[at]


@kernel
def _attend(weights: Weights, state: State, layer: int, position: int, vector: np.ndarray) -> None:
    """Replace `vector` with the heads' outputs, and add this position's keys and values to the state."""
    heads, (kv_heads, size) = weights.q_gain.shape[1], state.keys.shape[1:3]
    end = (heads + 2 * kv_heads) * size
    projected, scores = state.wide[:end], state.wide[end : end + position + 1]
    _multiply(vector, weights.query_key_value[layer], projected)
    for head in range(heads + kv_heads):
        part = projected[head * size : (head + 1) * size]
        _normalize(part, part)
        gain = weights.q_gain[layer, head] / math.sqrt(size) if head < heads else 1.0
        for at in range(size // 2):
            a = part[at]
            b = part[at + size // 2]
            cos = weights.cos[position, at]
            sin = weights.sin[position, at]
            part[at], part[at + size // 2] = (a * cos + b * sin) * gain, (b * cos - a * sin) * gain
    for head in range(kv_heads):
        for at in range(size):
            state.keys[layer, head, at, position] = projected[(heads + head) * size + at]
            state.values[layer, head, position, at] = projected[(heads + kv_heads + head) * size + at]
    for head in range(heads):
        shared = head // (heads // kv_heads)
        _multiply(projected[head * size : (head + 1) * size], state.keys[layer, shared], scores)
        _softmax(scores)
        _multiply(scores, state.values[layer, shared], vector[head * size : (head + 1) * size])


@kernel
def _step(weights: Weights, state: State, token: int, position: int) -> None:
    """Run the blocks. Their output is left in `state.vectors[0]`."""
    x, embedded, normed, update = state.vectors[0], state.vectors[1], state.vectors[2], state.vectors[3]
    _normalize(weights.embedding[token], embedded)
    _normalize(weights.embedding[token], x)
    half, hidden = len(weights.skip), state.wide[: weights.mlp_in.shape[2]]
    for layer in range(len(weights.mlp_in)):
        if half <= layer < 2 * half:
            _add_scaled(x, weights.skip[layer - half], state.outputs[2 * half - 1 - layer])
        for at in range(len(x)):
            x[at] = weights.resid_mix[layer, 0, at] * x[at] + weights.resid_mix[layer, 1, at] * embedded[at]
        _normalize(x, normed)
        _attend(weights, state, layer, position, normed)
        _multiply(normed, weights.attention_out[layer], update)
        _add_scaled(x, weights.attn_scale[layer], update)
        _normalize(x, normed)
        _multiply(normed, weights.mlp_in[layer], hidden)
        for at in range(len(hidden)):
            hidden[at] = hidden[at] * hidden[at] if hidden[at] > 0 else 0
        _multiply(hidden, weights.mlp_out[layer], update)
        _add_scaled(x, weights.mlp_scale[layer], update)
        for at in range(len(x)):
            state.outputs[layer, at] = x[at]


@kernel
def _predict(weights: Weights, state: State) -> None:
    logits = state.wide[: len(state.chances)]
    _normalize(state.vectors[0], state.vectors[2])
    _multiply(state.vectors[2], weights.head, logits)
    for token in range(len(logits)):
        decay = _exp_of_minus(2 * abs(logits[token]) / weights.softcap)
        state.chances[token] = math.copysign(
            weights.softcap * (1 - decay) / (1 + decay), logits[token]
        )  # tanh
    _softmax(state.chances)
