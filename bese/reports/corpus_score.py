"""Score a run of ours or a Hugging Face model on any text, so that both divide by the same bytes.

Each document is scored alone, between the model's opening and closing marks. The windows are the trainer's.
Here they are sorted by length and hardly padded, since nothing is compiled for a fixed shape.
"""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import bese
from bese import progress
from bese.arguments import as_path
from bese.corpus.options import ReadOptions
from bese.corpus.reading import Corpus, CorpusLike
from bese.corpus.unlearned import MAX_STREAM_BYTES, has_learned
from bese.corpus.workers import start_workers
from bese.errors import InputError, check_count
from bese.formats.run import RUN_NAME
from bese.gpt.config import make_config
from bese.gpt.runtime import choose_runtime
from bese.gpt.saved_run import load_run
from bese.gpt.score import ScoredWindow, inputs_and_targets, sliding_windows
from bese.reports.hf_model import HuggingFaceModel, read_causal_config
from bese.tokenizers import Tokenizer
from bese.tokenizers.hub import download, hub_name
from bese.tokenizers.published.model_folder import FOLDER_FILES
from bpe_fast import Batch

__all__ = ["CorpusScore", "score_corpus"]

PASS_TOKENS = {"cpu": 1024, "cuda": 16_384}  # A CPU is fastest while a pass fits its cache.
MAX_PADDING = 0.1  # of a row
Window = tuple[np.ndarray, ScoredWindow]  # a document with its marks, and a part of it


@dataclass(frozen=True)
class CorpusScore:
    text_bpb: float  # of the documents' own tokens, as lm-eval counts
    val_bpb: float  # with the mark that ends each document, as the challenge counts
    val_loss: float  # nats a token, with those marks
    tokens: int  # with those marks
    bytes: int  # the source's
    documents: int
    context: int
    eval_stride: int
    label: str


@dataclass(frozen=True)
class OpenModel:
    losses: Callable[[Tensor, Tensor], Tensor]  # from ids and targets, each (batch, time)
    device: torch.device
    tokenizer: Tokenizer
    vocab_size: int
    closing_id: int
    context: int | None  # None if the model states no limit
    stride: int = 0
    special_text: str = "text"


def score_corpus(
    model: str | os.PathLike,
    corpus: CorpusLike,
    *,
    context: int | None = None,
    stride: int | None = None,
    device: str = "auto",
    run_code: bool = False,
    read: ReadOptions | None = None,
) -> CorpusScore:
    """Score each document of `corpus` with a run's folder, a Hugging Face model's, or "hf://ORG/NAME".

    `context` defaults to the model's whole context, and `stride` to a run's own, or else to plain windows.
    """
    check_count("context", context, least=1)
    check_count("stride", stride)
    source = Corpus(corpus, read)
    folder = as_path("model", model)
    name = f"hf://{hub_name(folder)}" if hub_name(folder) else str(folder)
    opened = _open_model(folder, name, device, run_code)
    if not (context := context or opened.context):
        raise InputError(f"{name}: it does not state its context. Give --context.")
    if context > (opened.context or context):
        raise InputError(f"{name}: its context is {opened.context:,} tokens. Give --context up to that.")
    stride = min(opened.stride, context) if stride is None else stride
    if stride > context:
        raise InputError(f"a stride of {stride} would skip tokens. Give --stride from 0 to {context}.")

    was_learned = has_learned(source, MAX_STREAM_BYTES, opened.tokenizer.provenance)
    nats, closing_nats, tokens, size, documents = 0.0, 0.0, 0, 0, 0
    sizes = [part.stored_bytes for part in source.sources]
    with (
        start_workers(1) as workers,
        source.start_pass(workers, None) as reading,
        progress.task("scoring", None if None in sizes else sum(filter(None, sizes))) as advance,
    ):
        done = 0.0
        for chunk, batch in reading.map(Batch.copy):
            spans = _encode(batch, opened, name)
            targets = sum(len(span) - 1 for span in spans)
            for windows in _passes(spans, context, stride, PASS_TOKENS[opened.device.type]):
                all_losses, closing_losses = _score_pass(windows, opened)
                nats, closing_nats = nats + all_losses, closing_nats + closing_losses
                done += chunk.stored_bytes * sum(part.stop - part.first for _, part in windows) / targets
                advance(int(done))
            tokens, size, documents = tokens + targets, size + batch.size, documents + batch.texts
    if not size:
        raise InputError("the corpus holds no text. Give documents that do.")
    if not math.isfinite(nats):
        raise InputError(f"{name}: its loss is not finite on this text. Check its weights.")
    label = (
        f"{'lossless' if opened.tokenizer.lossless else 'LOSSY'} tokenizer ({opened.tokenizer.description})"
    )
    if source.lossy_source:
        label += f", on text that came through a LOSSY tokenizer ({source.lossy_source})"
    if was_learned:
        label += ", on text that is NOT HELD OUT: the tokenizer learned from it"
    text_bpb, val_bpb = (part / math.log(2) / size for part in (nats - closing_nats, nats))
    return CorpusScore(text_bpb, val_bpb, nats / tokens, tokens, size, documents, context, stride, label)


def _open_model(folder: Path, name: str, device: str, run_code: bool) -> OpenModel:
    if repository := hub_name(folder):
        folder = _download_model(repository)
    if (folder / RUN_NAME).exists():
        run = load_run(folder, device=device, run_code=run_code)
        tokenizer, config = bese.load(run.tokenizer_path, transform=run.tokenizer_transform), run.config
        on = next(run.model.parameters()).device
        return OpenModel(
            run.model.losses,
            on,
            tokenizer,
            config.vocab_size,
            tokenizer.bos_id,
            config.context,
            config.eval_stride,
            "token" if run.summary.special_text == "token" else "text",
        )
    if not (folder / "config.json").exists():
        raise InputError(
            f"{name}: it is no folder with a {RUN_NAME} or a config.json. Give a finished run, a Hugging "
            "Face model's folder, or hf://ORG/NAME."
        )
    on = choose_runtime(make_config(device=device, compile="0")).device
    theirs, tokenizer = HuggingFaceModel(folder, name, on), bese.load(folder)
    closing_id = tokenizer.bos_id if tokenizer.eos_id is None else tokenizer.eos_id
    return OpenModel(theirs.losses, on, tokenizer, theirs.vocab_size, closing_id, theirs.context)


def _download_model(repository: str) -> Path:
    # A model that would be refused is not worth the download of its weights.
    read_causal_config(download(repository, ["config.json"]), f"hf://{repository}")
    folder = download(repository, [*FOLDER_FILES, "model*.safetensors", "model.safetensors.index.json"])
    return folder if any(folder.glob("*.safetensors")) else download(repository, ["pytorch_model*.bin*"])


def _encode(batch: Batch, model: OpenModel, name: str) -> list[np.ndarray]:
    """Return each document's ids, from its BOS to its closing mark."""
    ids, offsets = model.tokenizer.encode_documents(batch, model.special_text)
    if (highest := max(int(ids.max(initial=0)), model.closing_id)) >= model.vocab_size:
        raise InputError(
            f"{name}: its tokenizer writes id {highest:,}, but the model has only {model.vocab_size:,} ids. "
            "Put the model's own tokenizer in its folder."
        )
    return [np.append(ids[start:stop], model.closing_id) for start, stop in itertools.pairwise(offsets)]


def _passes(spans: list[np.ndarray], context: int, stride: int, pass_tokens: int) -> Iterator[list[Window]]:
    """Yield windows of like length together, the longest first."""
    windows = [
        (span, window._replace(stop=min(window.stop, len(span) - 1)))
        for span in spans
        for window in sliding_windows(len(span) - 1, context, stride)
    ]
    windows.sort(key=lambda item: item[1].start - item[1].stop)
    batch: list[Window] = []
    length = 0
    for span, window in windows:
        is_full = (len(batch) + 1) * length > pass_tokens
        if batch and (is_full or window.stop - window.start < (1 - MAX_PADDING) * length):
            yield batch
            batch = []
        length = length if batch else window.stop - window.start
        batch.append((span, window))
    if batch:
        yield batch


@torch.no_grad()
def _score_pass(windows: list[Window], model: OpenModel) -> tuple[float, float]:
    """Return the nats of all targets, and those of the closing marks among them."""
    length = windows[0][1].stop - windows[0][1].start
    ids, targets = inputs_and_targets(windows, len(windows), length).to(model.device)
    losses = model.losses(ids, targets).double().cpu().numpy()
    closing = (
        losses[row, stop - start - 1]
        for row, (span, (start, _, stop)) in enumerate(windows)
        if stop == len(span) - 1
    )
    return float(losses.sum()), float(sum(closing))
