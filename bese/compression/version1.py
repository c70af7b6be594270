"""Open a compressed file of version 1. Nothing writes that version any more."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from bese import progress
from bese.compression.container import FileHeader, short_digest
from bese.compression.version1_model import Version1Predictor
from bese.errors import InputError
from bese.formats.identity import file_sha256
from bese.formats.run import load_run_summary
from bese.gpt.quantizing.artifact import entropy_coding, load_artifact
from bese.gpt.run_model import run_config
from bese.tokenizers import load

VERSION_1_MODEL_SETTINGS = ("num_heads", "num_kv_heads", "rope_base", "logit_softcap", "train_seq_len")


def decompress_version_1(folder: Path, header: FileHeader, words: np.ndarray, name: str) -> bytes:
    """Return the text. Version 1 used the baseline model whatever the run's script said."""
    summary = load_run_summary(folder)
    config, artifact = run_config(folder, summary), folder / summary.artifact_file
    tokenizer = load(folder / summary.tokenizer_file, transform=None if summary.model else "none")
    settings = repr([getattr(config, setting) for setting in VERSION_1_MODEL_SETTINGS])
    digest = short_digest(f"{file_sha256(artifact)}{settings}".encode() + tokenizer.file_content)
    if summary.model or digest != header.model_digest or header.stride > config.train_seq_len:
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
