"""The compressed file: a header, the range coder's 32-bit words, and a CRC-32 of all that."""

import contextlib
import hashlib
import struct
import zlib
from typing import Any, NamedTuple

import numpy as np

from bese import progress
from bese.compression.predictor import Predictor
from bese.errors import InputError
from bese.extras import require
from bese.gpt import SavedRun
from bese.tokenizers import Tokenizer, load
from bpe_fast import Batch

MAGIC, VERSION = b"BESZ", 1
HEADER = struct.Struct("<4sBIQ8s8s")
CHECKSUM = struct.Struct("<I")
MOST_TOKENS_IN_A_WORD = 2**22  # the coder leaves every other id a little probability, so no token is free
# What shapes the model, and is not in its weights.
MODEL_SETTINGS = ("num_heads", "num_kv_heads", "rope_base", "logit_softcap", "train_seq_len")


class Header(NamedTuple):
    magic: bytes
    version: int
    stride: int
    tokens: int
    model_digest: bytes
    text_digest: bytes


def compress(run: SavedRun, text: bytes, stride: int | None = None) -> bytes:
    """The text is one document. `stride` is the evaluator's, and by default the run's own."""
    stream, tokenizer = require("constriction", extra="gpt").stream, load(run.tokenizer_path)
    stride = run.config.eval_stride if stride is None else stride
    if stride > run.config.train_seq_len:
        raise InputError(
            f"a stride of {stride} is longer than the context. Give 0 to {run.config.train_seq_len}."
        )
    ids = _encode_exactly(run, tokenizer, text)
    encoder, predictor = stream.queue.RangeEncoder(), Predictor(run, stride)
    with progress.task("compressing", len(ids) - 1, "tokens") as advance:
        for done in range(1, len(ids)):
            encoder.encode(ids[done], _model(stream, predictor.after(ids[done - 1])))
            advance(done)
    header = Header(MAGIC, VERSION, stride, len(ids) - 1, _model_digest(run, tokenizer), _digest(text))
    content = HEADER.pack(*header) + encoder.get_compressed().astype("<u4").tobytes()
    return content + CHECKSUM.pack(zlib.crc32(content))


def decompress(run: SavedRun, content: bytes, name: str) -> bytes:
    stream, tokenizer = require("constriction", extra="gpt").stream, load(run.tokenizer_path)
    header, words = _parse(content, name)
    if header.model_digest != _model_digest(run, tokenizer):
        raise InputError(
            f"{name}: another model or tokenizer than {run.folder}'s compressed it. Give that run."
        )
    decoder, predictor = stream.queue.RangeDecoder(words), Predictor(run, header.stride)
    ids, text = [tokenizer.bos_id], None
    with (
        progress.task("decompressing", header.tokens, "tokens") as advance,
        contextlib.suppress(AssertionError),
    ):
        for done in range(header.tokens):  # the decoder asserts that the words are a code at all
            ids.append(int(decoder.decode(_model(stream, predictor.after(ids[-1])))))
            advance(done)
        text = tokenizer.decode_bytes(ids[1:])
    if text is None or _digest(text) != header.text_digest:
        raise InputError(
            f"{name}: it does not decode to the text that was compressed, so nothing was written. Copy it "
            "again."
        )
    return text


def _model(stream: Any, chances: np.ndarray) -> Any:
    return stream.model.Categorical(chances, perfect=False)


def _encode_exactly(run: SavedRun, tokenizer: Tokenizer, text: bytes) -> list[int]:
    if tokenizer.vocab_size != run.config.vocab_size:
        raise InputError(
            f"{run.tokenizer_path}: it is not the tokenizer of this run's model. Copy the run again."
        )
    if tokenizer.lossless or tokenizer.loses_only_unknowns:
        ids = tokenizer.encode_documents(Batch.of([text]))[0].tolist()
        if tokenizer.decode_bytes(ids[1:]) == text:
            return ids
    raise InputError(
        f"{run.folder}: its tokenizer ({tokenizer.description}) is lossy, so the file could not be restored. "
        "Use a run with a lossless one, such as bese-lossless."
    )


def _parse(content: bytes, name: str) -> tuple[Header, np.ndarray]:
    if not content.startswith(MAGIC):
        raise InputError(f"{name}: `bese compress` did not write it. Give a file that it wrote.")
    body, words = content[: -CHECKSUM.size], content[HEADER.size : -CHECKSUM.size]
    if len(body) < HEADER.size or len(words) % 4 or content[len(body) :] != CHECKSUM.pack(zlib.crc32(body)):
        raise InputError(f"{name}: it is damaged or cut short: its checksum is wrong. Copy it again.")
    header = Header(*HEADER.unpack_from(body))
    if header.version != VERSION:
        raise InputError(
            f"{name}: it has format version {header.version}, and this bese reads {VERSION}. Upgrade bese."
        )
    if header.tokens > MOST_TOKENS_IN_A_WORD * (len(words) // 4):
        raise InputError(
            f"{name}: it is damaged: it is too short for {header.tokens:,} tokens. Copy it again."
        )
    return header, np.frombuffer(words, "<u4").astype(np.uint32)


def _model_digest(run: SavedRun, tokenizer: Tokenizer) -> bytes:
    settings = repr([getattr(run.config, name) for name in MODEL_SETTINGS])
    return _digest(f"{run.summary.artifact_sha256}{settings}".encode() + tokenizer.file_content)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:8]
