"""Open a finished run again, to score it or to write text with it."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bese import progress
from bese.errors import InputError, check_count
from bese.formats.byte_table import ByteTable, load_byte_table
from bese.formats.identity import file_sha256
from bese.formats.run import (
    RUN_NAME,
    RUN_TABLE_NAME,
    SCRIPT_NAME,
    TOKEN_TREE_NAME,
    RunSummary,
    Score,
    load_run_summary,
)
from bese.gpt.checkpoint import fit_weights, read_weights
from bese.gpt.checks import matches_probe, require_causal
from bese.gpt.config import EVAL_MODES, Config, config_class, parse_setting
from bese.gpt.data import refuse_masked_pairs
from bese.gpt.launch import InstalledLauncher, load_artifact
from bese.gpt.model import LanguageModel, build_model
from bese.gpt.model_file import read_model_source, source_digest
from bese.gpt.runtime import Runtime, choose_runtime, join_ranks
from bese.gpt.score import Evaluator
from bese.legacy.checkpoint import RELEASED_MODEL_DIGESTS, model_digest
from bese.shards.dataset import count_target_bytes, open_dataset


@dataclass(frozen=True, eq=False)
class SavedRun:
    folder: Path
    summary: RunSummary
    config: Config
    model: LanguageModel  # It has the quantized weights.
    byte_table: ByteTable
    _runtime: Runtime

    @property
    def tokenizer_path(self) -> Path:
        """The run's copy of its tokenizer. It is refused if it is not the one that made the shards."""
        if not self.summary.tokenizer_file:
            raise InputError(
                f"{self.folder}: it was trained without a tokenizer file, so it cannot read or write text. "
                "Train with TOKENIZER_PATH, or on shards from `bese export`."
            )
        path = self.folder / self.summary.tokenizer_file
        if self.summary.tokenizer_sha256 and file_sha256(path) != self.summary.tokenizer_sha256:
            raise InputError(f"{path}: it is not the tokenizer that this run was trained with. Restore it.")
        return path

    @property
    def tokenizer_transform(self) -> str | None:
        """Give this to `bese.load` as `transform`."""
        return self.summary.tokenizer_transform

    def score(
        self,
        ids: Sequence[int] | np.ndarray,
        *,
        stride: int | None = None,
        mode: str | None = None,
        text_bytes: int | None = None,
    ) -> Score:
        """Score every id but the first. `stride` and `mode` default to the run's own.

        The bytes are counted by the run's table. Give `text_bytes` where no table can count them (CaseOps).
        """
        tokens = _checked_ids(ids, self.config)
        check_count("text_bytes", text_bytes, least=0)
        if text_bytes is None and not self.summary.table_counts_bytes:
            raise InputError(
                f"{self.folder}: no table can count its bytes. Give the text's size as `text_bytes`."
            )
        if text_bytes is None or len(tokens) == 1:
            text_bytes = count_target_bytes(tokens, self.byte_table)
        config = self._scoring_config(mode, stride, bos_id=int(tokens[0]))
        runtime = replace(self._runtime, compiles=False)  # Each length of text would be compiled anew.
        return _score_with_progress(Evaluator(tokens, text_bytes, config, runtime), self.model)

    def evaluate(
        self,
        data_path: str | os.PathLike | None = None,
        *,
        stride: int | None = None,
        mode: str | None = None,
    ) -> tuple[Score, str]:
        """Return the score and its label on the validation split of `data_path`, or of the run's own."""
        folder = Path(data_path or self.config.data_path)
        if not folder.is_dir():
            raise InputError(f"{folder}: no such folder. Say where the run's shards are now.")
        tokenizer, size = self.tokenizer_path if self.summary.tokenizer_file else None, self.config.vocab_size
        dataset = open_dataset(folder, tokenizer, splits=["val"], vocab_size=size, bos_id=self.config.bos_id)
        if dataset.table.vocab_size != size:
            raise InputError(
                f"{folder}: it has other ids than the run's {size:,}. Give shards of its tokenizer."
            )
        config = self._scoring_config(mode, stride, dataset.bos_id)
        dataset.check_shards(["val"])
        evaluator = Evaluator(dataset.validation_tokens(), dataset.validation_bytes, config, self._runtime)
        return _score_with_progress(evaluator, self.model), dataset.label

    def mode_and_stride(self, mode: str | None, stride: int | None) -> tuple[str, int]:
        """Check a mode and a stride, and put the run's own in the place of None."""
        config = self.config
        if mode is not None and mode not in EVAL_MODES:
            raise InputError(f"{mode!r} is no way to score. Give one of {', '.join(EVAL_MODES)}.")
        if stride is not None and not 0 <= stride <= config.context:
            raise InputError(f"a stride of {stride} is not allowed. Give 0 to {config.context}.")
        if (mode or config.eval_mode) != "ttt":
            return mode or config.eval_mode, config.eval_stride if stride is None else int(stride)
        if stride:
            raise InputError(
                "the mode ttt has no stride. Leave it out, or give the mode documents or stream."
            )
        return "ttt", 0

    @contextmanager
    def model_in_float64(self) -> Iterator[LanguageModel]:
        """Give a copy of the model on the CPU. Inside the block, torch's default type is float64 too."""
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            model = build_model(self.config, torch.float64)
            model.load_state_dict(self.model.state_dict())
            yield model.requires_grad_(False)
        finally:
            torch.set_default_dtype(default)

    @torch.no_grad()
    def generate(
        self,
        prompt: Sequence[int],
        count: int,
        *,
        temperature: float = 0.8,
        top_k: int = 0,
        seed: int = 0,
        stop: int | None = None,
    ) -> list[int]:
        """Return `count` ids that follow `prompt`, which should start with BOS. Temperature 0 is greedy.

        The id `stop` ends them early, and is the last one.
        """
        if not 0 <= temperature < math.inf or top_k < 0 or count < 0:
            raise InputError("the temperature, top-k and number of tokens must be finite and not negative.")
        ids = _checked_ids(prompt, self.config).tolist()
        generator = torch.Generator().manual_seed(seed)
        for _ in range(count):
            context = torch.tensor([ids[-self.config.context :]], device=self._runtime.device)
            logits = self.model.predict(context, 1)[0, 0].cpu().double()
            best, candidates = logits.topk(min(top_k or len(logits), len(logits)) if temperature else 1)
            probabilities = ((best - best[0]) / (temperature or 1)).softmax(0)
            ids.append(int(candidates[torch.multinomial(probabilities, 1, generator=generator)]))
            if ids[-1] == stop:
                break
        return ids[len(prompt) :]

    def _scoring_config(self, mode: str | None, stride: int | None, bos_id: int | None) -> Config:
        """Return the settings for a score. `bos_id` serves runs of version 1, which stored none."""
        mode, stride = self.mode_and_stride(mode, stride)
        if bos_id is None or self.config.bos_id >= 0:
            bos_id = self.config.bos_id
        return replace(self.config, eval_mode=mode, eval_stride=stride, bos_id=bos_id)


def score_model(
    model: LanguageModel, ids: Sequence[int] | np.ndarray, text_bytes: int, config: Config | None = None
) -> Score:
    """Score any model on every id but the first, in the mode and stride of `config` or of the model's own.

    `text_bytes` is the size of the text behind those ids. A model that looks ahead is refused.
    """
    config = config or model.config
    tokens = _checked_ids(ids, config)
    check_count("text_bytes", text_bytes, least=1)
    require_causal(model)
    runtime = Runtime(next(model.parameters()).device, model.compute_dtype)
    scored_bytes = text_bytes if len(tokens) > 1 else 0  # The evaluator refuses a text of no bytes.
    return _score_with_progress(Evaluator(tokens, scored_bytes, config, runtime), model)


def _score_with_progress(evaluator: Evaluator, model: LanguageModel) -> Score:
    refuse_masked_pairs(evaluator.tokens, model.config, "the ids to score")
    shown = evaluator.config.eval_mode == "ttt" and evaluator.runtime.rank == 0
    with progress.task("scoring" if shown else None, evaluator.targets, "tokens") as advance:
        return evaluator.scorer(model, lambda share: advance(int(share * evaluator.targets)))()


def _checked_ids(ids: Sequence[int] | np.ndarray, config: Config) -> np.ndarray:
    array = np.asarray(ids)
    if array.size and (array.ndim != 1 or array.dtype.kind not in "iu"):
        raise InputError(f"the ids are {ids!r:.60}. Give one flat list of whole numbers.")
    if array.size == 0 or array.min() < 0 or array.max() >= config.vocab_size:
        raise InputError(f"the model needs at least one id, each from 0 to {config.vocab_size - 1}.")
    return array


def load_run(
    folder: str | os.PathLike, *, device: str = "auto", precision: str | None = None, run_code: bool = False
) -> SavedRun:
    """Open a run's folder. `precision` is "bf16", "fp32" or "auto", and by default the run's own setting.

    A run with a MODEL_FILE opens only with `run_code=True`, since opening it runs that file.
    """
    folder, summary, config = _read_settings(folder, device, precision, run_code)
    return _open_run(folder, summary, config, choose_runtime(config))


@contextmanager
def load_run_on_ranks(folder: Path, device: str, run_code: bool) -> Iterator[tuple[SavedRun, int]]:
    """Give the run and this process's rank. Processes that torchrun started share the work of scoring."""
    folder, summary, config = _read_settings(folder, device, None, run_code)
    with join_ranks(config) as runtime:
        yield _open_run(folder, summary, config, runtime), runtime.rank


def load_weights(path: str | os.PathLike) -> dict[str, Tensor]:
    """Return the weights of a .pt file, a .safetensors file or a run, as INIT_FROM does."""
    return read_weights(Path(path), InstalledLauncher(b""))


def run_config(folder: Path, summary: RunSummary, run_code: bool = False, **overrides: str | int) -> Config:
    """Return the run's settings. No preset is applied, so a preset that changes later changes no run."""
    path = str(folder / summary.model_file) if summary.model_file else ""
    if path and not run_code:
        raise InputError(
            f"{path}: this run has its own model, and opening it runs that file. If you trust the file, "
            "give --run-code (in Python, run_code=True)."
        )
    source = read_model_source(path)
    if source_digest(source) != summary.model_file_sha256:
        raise InputError(f"{path or folder}: it is not the file that trained this run. Copy the run again.")
    kind, stored = config_class(path, source), summary.stored_settings() | {"model_file": path} | overrides
    specs = {spec.name: spec for spec in fields(kind)}
    if unknown := stored.keys() - specs.keys():
        raise InputError(
            f"{folder / RUN_NAME}: it has the setting {min(unknown).upper()}, which this bese lacks. Upgrade "
            f"bese or, if the script was edited, score the run with its own {SCRIPT_NAME}."
        )
    config = kind(**{name: parse_setting(specs[name], value) for name, value in stored.items()})
    if not summary.token_tree_sha256:
        return config
    if file_sha256(folder / TOKEN_TREE_NAME) != summary.token_tree_sha256:
        raise InputError(
            f"{folder / TOKEN_TREE_NAME}: it is not the file that trained this run. Copy it again."
        )
    return config.with_token_tree((folder / TOKEN_TREE_NAME).read_text())


def _read_settings(
    folder: str | os.PathLike, device: str, precision: str | None, run_code: bool
) -> tuple[Path, RunSummary, Config]:
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"folder is {folder!r:.60}. Give the path of a run's folder.")
    folder = Path(folder)
    summary = load_run_summary(folder)
    precision = precision or summary.settings.get("precision", "auto")
    config = run_config(
        folder, summary, run_code, device=device, threads=0, compile="auto", precision=precision
    )
    return folder, summary, config


def _open_run(folder: Path, summary: RunSummary, config: Config, runtime: Runtime) -> SavedRun:
    """Build the run's own model with the artifact's weights, or refuse if this code computes another one."""
    artifact, script = folder / summary.artifact_file, folder / SCRIPT_NAME
    if file_sha256(artifact) != summary.artifact_sha256:
        raise InputError(f"{artifact}: damaged, or from another run than {RUN_NAME}. Copy it again.")
    edited = InputError(
        f"{script}: the model that trained this run computes something else than bese's model does with "
        f"these settings, so the script or {RUN_NAME} was edited. Use that script itself, or move the edit "
        "into a MODEL_FILE and give the run as INIT_FROM."
    )
    if not summary.probe and script.exists() and model_digest(script) not in RELEASED_MODEL_DIGESTS:
        raise edited
    model, weights = build_model(config, runtime.dtype), load_artifact(artifact)
    fit_weights(model, weights, script if summary.probe else folder / RUN_NAME)
    model.load_stored_weights(weights)
    model.to(runtime.device).requires_grad_(False)
    if summary.model_file:
        require_causal(model)
    if summary.probe and not matches_probe(model, list(summary.probe)):
        raise edited
    return SavedRun(folder, summary, config, model, load_byte_table(folder / RUN_TABLE_NAME), runtime)
