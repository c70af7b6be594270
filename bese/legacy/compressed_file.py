"""Open a compressed file of version 1.

It was coded with its own copy of the baseline GPT, and its decoder needs that copy's results to the last bit.
So every operation here, its type and its order are frozen.
"""

import math
from contextlib import suppress
from decimal import Context, Decimal
from pathlib import Path
from typing import Any

import numpy as np

from bese import progress
from bese.compression.container import FileHeader, short_digest
from bese.errors import InputError
from bese.formats.identity import file_sha256
from bese.formats.run import load_run_summary
from bese.gpt import Config, load_artifact
from bese.gpt.quantize import entropy_coding
from bese.gpt.saved_run import run_config
from bese.tokenizers import load
from bpe_fast.jit import kernel

VERSION_1_MODEL_SETTINGS = ("num_heads", "num_kv_heads", "rope_base", "logit_softcap", "train_seq_len")
LN2 = 0.6931471805599453
BLOCK_WEIGHTS = ("resid_mix", "attn_scale", "mlp_scale", "attn.q_gain")
BLOCK_MATRICES = ("attn.c_q", "attn.c_k", "attn.c_v", "attn.proj", "mlp.fc", "mlp.proj")


def decompress_version_1(folder: Path, header: FileHeader, words: np.ndarray, name: str) -> bytes:
    """Return the text. Version 1 used the baseline model whatever the run's script said."""
    summary = load_run_summary(folder)
    if summary.model:
        raise InputError(f"{name}: another model than {folder}'s compressed it. Give that run.")
    config, artifact = run_config(folder, summary), folder / summary.artifact_file
    tokenizer = load(folder / summary.tokenizer_file, transform="none")
    settings = repr([getattr(config, setting) for setting in VERSION_1_MODEL_SETTINGS])
    digest = short_digest(
        f"{file_sha256(artifact)}{settings}".encode() + (tokenizer.foreign_file or tokenizer.file_content)
    )
    if digest != header.model_digest or header.stride > config.train_seq_len:
        raise InputError(f"{name}: another model or tokenizer than {folder}'s compressed it. Give that run.")
    weights = {key: tensor.numpy() for key, tensor in load_artifact(artifact).items()}
    predictor, stream = Version1Predictor(weights, config, header.stride), entropy_coding()
    decoder, ids = stream.queue.RangeDecoder(words), [tokenizer.bos_id]
    with progress.task("decompressing", header.tokens, "tokens") as advance, suppress(AssertionError):
        for done in range(header.tokens):
            ids.append(int(decoder.decode(stream.model.Categorical(predictor.after(ids[-1]), perfect=False))))
            advance(done)
        text = tokenizer.decode_bytes(ids[1:])
        if short_digest(text) == header.text_digest:
            return text
    raise InputError(
        f"{name}: it does not decode to the text that was compressed, so nothing was written. Copy it again."
    )


class Version1Predictor:
    def __init__(self, weights: dict[str, np.ndarray], config: Config, stride: int) -> None:
        layers, self.length = config.num_layers, config.train_seq_len
        names = [*BLOCK_WEIGHTS, *(f"{name}.weight" for name in BLOCK_MATRICES)]
        known = {f"blocks.{layer}.{name}" for layer in range(layers) for name in names}
        if weights.keys() - {"lm_head.weight"} != known | {"tok_emb.weight", "skip_weights"}:
            raise InputError("a file of version 1 needs the baseline model. Give the run that compressed it.")
        self.embedding, self.skips = weights["tok_emb.weight"], weights["skip_weights"]
        self.head = weights.get("lm_head.weight", self.embedding).T.copy()
        self.blocks = [[weights[f"blocks.{at}.{name}"].T.copy() for name in names] for at in range(layers)]
        self.size = config.model_dim // config.num_heads
        self.cos, self.sin = _rotations(config.rope_base, self.size, self.length)
        self.keys = np.zeros((layers, config.num_kv_heads, self.size, self.length), np.float32)
        self.values = self.keys.swapaxes(2, 3).copy()
        self.softcap, self.stride = config.logit_softcap, stride or self.length
        self.window: list[int] = []

    def after(self, token: int) -> np.ndarray:
        """Return the next token's probabilities."""
        start = len(self.window)
        if start == self.length:
            self.window, start = self.window[self.stride :], 0
        self.window.append(token)
        logits = _product(_normalize(self._run_blocks(start)[-1:]), self.head)[0].astype(np.float64)
        decay = _exp_of_minus(2 * abs(logits) / self.softcap)
        return _softmax(np.copysign(self.softcap * (1 - decay) / (1 + decay), logits))

    def _run_blocks(self, start: int) -> np.ndarray:
        x = embedded = _normalize(self.embedding[self.window[start:]])
        outputs: list[np.ndarray] = []
        for layer, (mix, attn_scale, mlp_scale, gain, q, k, v, out, up, down) in enumerate(self.blocks):
            if 0 <= (skip := layer - len(self.skips)) < len(self.skips):
                x = x + self.skips[skip] * outputs[len(self.skips) - 1 - skip]
            x = mix[:, 0] * x + mix[:, 1] * embedded
            normed = _normalize(x)
            heads = [_product(normed, matrix).reshape(len(x), -1, self.size) for matrix in (q, k, v)]
            x = x + attn_scale * _product(self._attend(layer, start, gain, *heads), out)
            hidden = np.maximum(_product(_normalize(x), up), 0)
            x = x + mlp_scale * _product(hidden * hidden, down)
            outputs.append(x)
        return x

    def _attend(self, layer: int, start: int, gain: np.ndarray, q: Any, k: Any, v: Any) -> np.ndarray:
        end, keys, values = len(self.window), self.keys[layer], self.values[layer]
        a, b = np.split(_normalize(np.concatenate((q, k), axis=1)), 2, axis=2)
        cos, sin = self.cos[start:end, None], self.sin[start:end, None]
        q, k = np.split(np.concatenate((a * cos + b * sin, b * cos - a * sin), axis=2), [len(gain)], axis=1)
        q = (q * (gain.astype(np.float64) / math.sqrt(self.size))[:, None]).astype(np.float32)
        keys[:, :, start:end], values[:, start:end] = k.transpose(1, 2, 0), v.swapaxes(0, 1)
        scores = _product(q.swapaxes(0, 1).reshape(len(keys), -1, self.size), keys, end)
        seen = np.arange(end) <= np.tile(np.arange(start, end), len(gain) // len(keys))[:, None]
        mixed = _product(_softmax(np.where(seen, scores, -np.inf), seen), values)
        return mixed.reshape(len(gain), -1, self.size).swapaxes(0, 1).reshape(end - start, -1)


def _rotations(base: float, head_dim: int, positions: int) -> tuple[np.ndarray, np.ndarray]:
    """Return cosines and sines without the C library, whose last bit differs between systems."""
    exact = Context(prec=40)
    powers = (exact.power(Decimal(base), exact.divide(-index, head_dim)) for index in range(0, head_dim, 2))
    angle = np.array([float(power) for power in powers])
    step, term = np.zeros((2, len(angle))), np.ones_like(angle)
    for order in range(24):
        step[order % 2] += term if order % 4 < 2 else -term
        term = term * angle / (order + 1)
    cos, sin = np.ones((positions, len(angle))), np.zeros((positions, len(angle)))
    for at in range(1, positions):
        cos[at] = cos[at - 1] * step[0] - sin[at - 1] * step[1]
        sin[at] = sin[at - 1] * step[0] + cos[at - 1] * step[1]
    return cos.astype(np.float32), sin.astype(np.float32)


def _exp_of_minus(x: np.ndarray) -> np.ndarray:
    x = np.minimum(x, 80.0)
    halvings = (x / LN2 + 0.5).astype(np.int32)
    rest, result = halvings * LN2 - x, np.ones_like(x)
    for order in range(8, 0, -1):
        result = 1.0 + result * (rest * (1.0 / order))
    return np.ldexp(result, -halvings)


def _sum_in_order(x: np.ndarray) -> np.ndarray:
    return x.cumsum(-1, dtype=np.float64)[..., -1:]


def _normalize(x: np.ndarray) -> np.ndarray:
    mean_square = _sum_in_order(np.square(x, dtype=np.float64)) / x.shape[-1]
    return (x * (1.0 / np.sqrt(mean_square + 2.0**-23))).astype(np.float32)


def _softmax(scores: np.ndarray, seen: np.ndarray | bool = True) -> np.ndarray:
    powers = (
        _exp_of_minus(scores.max(-1, keepdims=True).astype(np.float64) - scores).astype(scores.dtype) * seen
    )
    return (powers / _sum_in_order(powers)).astype(scores.dtype)


def _product(left: np.ndarray, right: np.ndarray, columns: int = 0) -> np.ndarray:
    """Multiply two matrices, or two stacks of them. `right` may have spare rows and columns."""
    if left.ndim == 2:
        return _product(left[None], right[None])[0]
    out = np.zeros((*left.shape[:2], columns or right.shape[2]), np.float32)
    _add_products(np.ascontiguousarray(left), right, out)
    return out


@kernel
def _add_products(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """Add row by row, so that vector instructions of any width add in the same order."""
    for stack in range(len(left)):
        for row in range(left.shape[1]):
            for inner in range(left.shape[2]):
                factor = left[stack, row, inner]
                for column in range(out.shape[2]):
                    out[stack, row, column] += factor * right[stack, inner, column]
