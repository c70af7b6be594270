"""Compress a text with a run, and restore it. The text is one document, which starts after a BOS."""

import json
from contextlib import suppress
from dataclasses import asdict, replace

import numpy as np

from bese.compression.container import VERSION, FileHeader, join_file, short_digest, split_file
from bese.compression.prediction import choose_lanes, code_tokens, stays_in_float64, ttt_drift
from bese.compression.range_coder import TOLERANCE, TolerantDecoder, TolerantEncoder
from bese.errors import InputError, warn
from bese.gpt import Config, LanguageModel, SavedRun
from bese.gpt.config import EVAL_MODES
from bese.legacy.compressed_file import decompress_version_1
from bese.tokenizers import Tokenizer, load
from bpe_fast import Batch

SHAPE_SETTINGS = ("num_heads", "num_kv_heads", "rope_base", "logit_softcap", "train_seq_len")
TTT_SETTINGS = ("ttt_chunk", "ttt_rank", "ttt_scale", "ttt_lr", "ttt_beta2", "ttt_weight_decay")


def compress(run: SavedRun, text: bytes, stride: int | None = None, mode: str | None = None) -> bytes:
    """Return the compressed file. `stride` and `mode` are the evaluator's, and by default the run's own."""
    config = _coding_config(run, mode, stride)
    tokens, encoder = encode_exactly(run, text), TolerantEncoder()
    lanes = choose_lanes(run, config, tokens)
    with run.model_in_float64() as model:
        _warn_unless_portable(run, model, config, tokens)
        try:
            code_tokens(model, config, tokens, lanes, encoder.code, "compressing")
        except FloatingPointError:
            raise InputError(
                f"{run.folder}: its model gave logits that are not finite. Give another run or mode."
            ) from None
    digests = _model_digest(run, config), short_digest(text)
    header = FileHeader(
        VERSION, config.eval_stride, len(tokens) - 1, *digests, EVAL_MODES.index(config.eval_mode), lanes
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
        code_tokens(model, config, tokens, header.lanes, TolerantDecoder(words).code, "decompressing")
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
