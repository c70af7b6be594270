"""Compress a text with a run, and restore it. The text is one document, which starts after a BOS.

Compressing and decompressing run the same loop, and it hands the model no token before that token is coded.
A model that looks ahead therefore gains nothing here.

One token at a time is slow in torch, so a long text is cut into segments, which advance side by side as the
rows of a batch. A segment's first token is coded with no context. Test-time training learns from the text
in order, so it always has one segment.
"""

import json
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bese import progress
from bese.compression.container import VERSION, FileHeader, join_file, short_digest, split_file
from bese.compression.range_coder import TOLERANCE, TolerantDecoder, TolerantEncoder
from bese.errors import InputError, warn
from bese.gpt import Config, LanguageModel, SavedRun
from bese.gpt.config import EVAL_MODES
from bese.gpt.score import Adapters, sliding_windows, ttt_windows
from bese.legacy.compressed_file import decompress_version_1
from bese.tokenizers import Tokenizer, load
from bpe_fast import Batch

SHAPE_SETTINGS = ("num_heads", "num_kv_heads", "rope_base", "logit_softcap", "train_seq_len")
TTT_SETTINGS = ("ttt_chunk", "ttt_rank", "ttt_scale", "ttt_lr", "ttt_beta2", "ttt_weight_decay")
MAX_SEGMENTS = 64
MAX_CACHED_TOKENS = 1 << 15  # This bounds the memory for the keys and values of all segments.
OPENING_SHARE = 0.003  # The tokens that open the segments may add this share to the file.
MIN_SLIDING_SEGMENT_WINDOWS = (
    16  # A segment's first window lacks the context that a sliding window would have.
)

# This is the encoder's or the decoder's `code`. It takes logits, and writes or reads an id for each row.
Coder = Callable[[np.ndarray, np.ndarray], None]


def compress(run: SavedRun, text: bytes, stride: int | None = None, mode: str | None = None) -> bytes:
    """Return the compressed file. `stride` and `mode` are the evaluator's, and by default the run's own."""
    config = _coding_config(run, mode, stride)
    tokens, encoder = encode_exactly(run, text), TolerantEncoder()
    segments = choose_segments(run, config, tokens)
    with run.model_in_float64() as model:
        _warn_unless_portable(run, model, config, tokens)
        try:
            code_tokens(model, config, tokens, segments, encoder.code, "compressing")
        except FloatingPointError:
            raise InputError(
                f"{run.folder}: its model gave logits that are not finite. Give another run or mode."
            ) from None
    digests = _model_digest(run, config), short_digest(text)
    header = FileHeader(
        VERSION, config.eval_stride, len(tokens) - 1, *digests, EVAL_MODES.index(config.eval_mode), segments
    )
    return join_file(header, encoder.words())


def decompress(run: SavedRun, content: bytes, name: str) -> bytes:
    """Return the text only if it has the hash that was stored. `name` is for the error messages."""
    header, words = split_file(content, name)
    if header.version == 1:
        return decompress_version_1(run.folder, header, words, name)
    mode = EVAL_MODES[header.mode]
    if header.model_digest != _model_digest(run, _coding_config(run, mode, 0)):
        raise InputError(f"{name}: another model than {run.folder}'s compressed it. Give that run.")
    config, tokenizer = _coding_config(run, mode, header.stride), _load_tokenizer(run)
    tokens = np.zeros(header.tokens + 1, np.int64)
    tokens[0] = tokenizer.bos_id
    # The decoder raises AssertionError when the words are no code under its probabilities.
    with run.model_in_float64() as model, suppress(AssertionError, FloatingPointError):
        code_tokens(model, config, tokens, header.segments, TolerantDecoder(words).code, "decompressing")
        text = tokenizer.decode_bytes(tokens[1:])
        if short_digest(text) == header.text_digest:
            return text
    raise InputError(
        f"{name}: it does not decode to the text that was compressed, so nothing was written. The tokenizer "
        "or the model's arithmetic differs here. Copy the run again, or use the machine that wrote it."
    )


def encode_exactly(run: SavedRun, text: bytes) -> np.ndarray:
    """Return BOS and the text's ids. Refuse a text that those ids would not give back."""
    tokenizer = _load_tokenizer(run)
    ids = tokenizer.encode_documents(Batch.of([text]))[0].astype(np.int64)
    restored = tokenizer.decode_bytes(ids[1:])
    if restored != text:
        at = 0
        while text[at : at + 1] == restored[at : at + 1]:
            at += 1
        raise InputError(
            f"{run.folder}: its tokenizer ({tokenizer.description}) is lossy on this file: at byte {at:,}, "
            f"{text[at : at + 8]!r} would come back as {restored[at : at + 8]!r}. Use a run with a lossless "
            "tokenizer, or compress the text that `bese encode` and `bese decode` leave."
        )
    return ids


def _warn_unless_portable(run: SavedRun, model: LanguageModel, config: Config, tokens: np.ndarray) -> None:
    """Warn if another machine's logits may not come within TOLERANCE of this machine's."""
    if not stays_in_float64(model):
        cause = "its model computes partly in float32 or less"
    elif config.eval_mode == "ttt" and ttt_drift(model, config, tokens) > TOLERANCE / 100:
        cause = f"on this text, TTT_LR={config.ttt_lr} makes rounding errors grow"
    else:
        return
    warn(
        f"{run.folder}: {cause}, so the file may decode only with this processor, torch version and number "
        "of threads. Keep the original."
    )


def _load_tokenizer(run: SavedRun) -> Tokenizer:
    tokenizer = load(run.tokenizer_path, transform=run.tokenizer_transform)
    if tokenizer.vocab_size != run.config.vocab_size:
        raise InputError(
            f"{run.tokenizer_path}: it is not the tokenizer of this run's model. Copy the run again."
        )
    return tokenizer


def _coding_config(run: SavedRun, mode: str | None, stride: int | None) -> Config:
    mode, stride = run.mode_and_stride(mode, stride)
    return replace(run.config, eval_mode=mode, eval_stride=stride)


def _model_digest(run: SavedRun, config: Config) -> bytes:
    """Digest what decides the logits. A setting that a later release adds must not change the result."""
    names = SHAPE_SETTINGS + (TTT_SETTINGS if config.eval_mode == "ttt" else ())
    names += ("eval_seq_len",) if config.eval_seq_len else ()
    settings = dict(run.summary.model) | {name: asdict(config)[name] for name in names}
    described = [run.summary.artifact_sha256, run.summary.model_file_sha256, settings]
    return short_digest(json.dumps(described, sort_keys=True).encode())


# ---- Asking the model, in the windows in which the evaluator would score each token ----


def choose_segments(run: SavedRun, config: Config, tokens: np.ndarray) -> int:
    """Return the most segments whose opening tokens stay within OPENING_SHARE of the file."""
    length = config.context
    least_tokens = length * (MIN_SLIDING_SEGMENT_WINDOWS if config.eval_stride else 1)
    segments = min(MAX_SEGMENTS, MAX_CACHED_TOKENS // length, (len(tokens) - 1) // least_tokens)
    if config.eval_mode == "ttt" or segments < 2:
        return 1
    score = run.score(tokens, mode="stream", stride=0, text_bytes=1)
    affordable = OPENING_SHARE * score.val_loss * score.tokens / math.log(config.vocab_size)
    return int(min(segments, 1 + affordable))


@torch.no_grad()
def code_tokens(
    model: LanguageModel, config: Config, tokens: np.ndarray, segments: int, code: Coder, label: str
) -> None:
    """Pass every token but the first through `code`. A decoder fills `tokens` as it goes."""
    targets, length = len(tokens) - 1, config.context
    if not targets:
        return
    # Each segment holds whole windows, so that plain windows are exactly the evaluator's.
    segment_targets = -(-targets // (segments * length)) * length
    starts = np.arange(0, targets, segment_targets)

    def code_at(places: np.ndarray, logits: np.ndarray) -> None:
        ids = tokens[places]
        code(logits, ids)
        tokens[places] = ids

    def read(start: int, stop: int) -> Tensor:
        """Return these positions of every segment. The last may end early, and then repeats a token."""
        return torch.from_numpy(tokens[np.minimum(starts[:, None] + np.arange(start, stop), targets)])

    if len(starts) > 1:
        code_at(starts[1:], np.zeros((len(starts) - 1, config.vocab_size)))
    with ExitStack() as stack:
        advance, done = stack.enter_context(progress.task(label, targets, "tokens")), len(starts) - 1
        adapters = Adapters(model, config) if config.eval_mode == "ttt" else None
        if adapters:
            stack.enter_context(adapters.attached(documents=1))
            windows = ttt_windows(targets, config)
        else:
            windows = sliding_windows(segment_targets, length, config.eval_stride)
        for start, first, stop in windows:
            cache: dict[str, Any] = {}
            for position in range(first, min(stop, segment_targets, targets)):
                ids = read(start if position == first else position, position + 1)
                logits = (adapters or model).predict(ids, 1, cache)[:, 0].numpy()
                places = starts + position + 1
                # A segment's last target may be the token that opened the next one, which is already known.
                uncoded = (places <= targets) & ~np.isin(places, starts)
                if uncoded.any():
                    code_at(places[uncoded], logits[uncoded])
                done += int(uncoded.sum())
                advance(done)
            if adapters and stop < targets:
                adapters.score_then_learn(read(start, stop), read(first + 1, stop + 1))


def ttt_drift(model: LanguageModel, config: Config, tokens: np.ndarray) -> float:
    """Return how much the losses differ, in nats, when the adapters start one rounding error apart.

    Another machine's rounding errors would grow alike. They stay near 1e-14 unless the rate is so high that
    the learning is chaotic.
    """
    adapters, twice, drift = Adapters(model, config), torch.from_numpy(tokens).expand(2, -1), 0.0
    with adapters.attached(documents=2), progress.task("checking", len(tokens) - 1, "tokens") as advance:
        adapters.values[1] *= 1 + 2**-52
        for start, first, stop in ttt_windows(len(tokens) - 1, config):
            stop = min(stop, len(tokens) - 1)
            losses = adapters.score_then_learn(twice[:, start:stop], twice[:, first + 1 : stop + 1])
            drift = max(drift, float((losses[0] - losses[1]).abs().max()))
            advance(stop)
    return drift


def stays_in_float64(model: LanguageModel) -> bool:
    """Tell whether a forward pass uses no narrower float. A MODEL_FILE that calls `.float()` does use one."""
    with _FloatTypeRecorder() as recorder, torch.no_grad():
        model.predict(torch.zeros(1, 1, dtype=torch.int64), 1, {})
    return recorder.types <= {torch.float64}


class _FloatTypeRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.types: set[torch.dtype] = set()

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        self.types |= {
            value.dtype
            for value in (*args, result)
            if isinstance(value, Tensor) and value.is_floating_point()
        }
        return result
