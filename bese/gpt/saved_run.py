"""A finished run, opened again to score or to write text."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from bese.errors import InputError
from bese.formats.byte_table import ByteTable, load_byte_table
from bese.formats.dataset import count_target_bytes, open_dataset
from bese.formats.run import RUN_TABLE_NAME, RunSummary, Score, load_run_summary
from bese.gpt.config import Config
from bese.gpt.contract import LanguageModel
from bese.gpt.evaluation import Evaluator
from bese.gpt.run_model import load_run_model, run_config
from bese.gpt.runtime import Runtime, choose_runtime


@dataclass(frozen=True, eq=False)
class SavedRun:
    folder: Path
    summary: RunSummary
    config: Config
    model: LanguageModel  # with the quantized weights
    byte_table: ByteTable
    tokenizer_path: Path
    _runtime: Runtime

    def score(self, ids: Sequence[int] | np.ndarray, *, stride: int | None = None) -> Score:
        """Score every id but the first. `stride` defaults to the run's EVAL_STRIDE; 0 is plain windows."""
        tokens = self._checked(ids)
        evaluator = Evaluator(tokens, count_target_bytes(tokens, self.byte_table), self.config, self._runtime)
        return evaluator.score(self.model, self._stride(stride))  # not compiled: each length is a new shape

    def evaluate(
        self, data_path: str | os.PathLike | None = None, *, stride: int | None = None
    ) -> tuple[Score, str]:
        """Return the score and its label on the validation split of `data_path`, or of the run's own."""
        folder = Path(data_path or self.config.data_path)
        if not folder.is_dir():
            raise InputError(f"{folder}: no such folder. Say where the run's shards are now.")
        dataset = open_dataset(folder, self.tokenizer_path, splits=["val"])
        dataset.check_shards(["val"])
        tokens, text_bytes = dataset.validation_tokens(), dataset.validation_bytes()
        evaluator = Evaluator(tokens, text_bytes, self.config, self._runtime)
        return evaluator.score(self._runtime.compiled(self.model), self._stride(stride)), dataset.label

    @torch.no_grad()
    def generate(
        self, prompt: Sequence[int], count: int, *, temperature: float = 0.8, top_k: int = 0, seed: int = 0
    ) -> list[int]:
        """Return `count` ids that follow `prompt`, which should start with BOS. Temperature 0 is greedy."""
        if not 0 <= temperature < math.inf or top_k < 0 or count < 0:
            raise InputError("the temperature, top-k and number of tokens must be finite and not negative.")
        ids = self._checked(prompt).tolist()
        generator = torch.Generator().manual_seed(seed)
        for _ in range(count):
            context = torch.tensor([ids[-self.config.train_seq_len :]], device=self._runtime.device)
            logits = self.model.logits(context)[0, -1].cpu().double()
            best, candidates = logits.topk(min(top_k or len(logits), len(logits)) if temperature else 1)
            chances = ((best - best[0]) / (temperature or 1)).softmax(0)
            ids.append(int(candidates[torch.multinomial(chances, 1, generator=generator)]))
        return ids[len(prompt) :]

    def _stride(self, asked: int | None) -> int:
        if asked is not None and not 0 <= asked <= self.config.train_seq_len:
            raise InputError(f"a stride of {asked} is not allowed. Give 0 to {self.config.train_seq_len}.")
        return self.config.eval_stride if asked is None else asked

    def _checked(self, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        array = np.asarray(ids)
        if array.size == 0 or array.min() < 0 or array.max() >= self.config.vocab_size:
            raise InputError(f"the model needs at least one id, each from 0 to {self.config.vocab_size - 1}.")
        return array


def load_run(
    folder: str | os.PathLike, *, device: str = "auto", precision: str | None = None, run_code: bool = False
) -> SavedRun:
    """Open a run's folder. `precision` is "bf16", "fp32" or "auto", and by default the run's own setting."""
    folder = Path(folder)
    summary = load_run_summary(folder)
    here = {"device": device, "threads": 0, "compile": "auto"} | (
        {"precision": precision} if precision else {}
    )
    config = run_config(folder, summary, **here)
    runtime = choose_runtime(config)
    model = load_run_model(folder, summary, config, runtime, run_code)
    table = load_byte_table(folder / RUN_TABLE_NAME)
    return SavedRun(folder, summary, config, model, table, folder / summary.tokenizer_file, runtime)
