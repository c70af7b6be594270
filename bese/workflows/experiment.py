"""Train a GPT for several tokenizers, presets and seeds, at equal compute or for an equal time.

Under one preset every run has the same depth, width and context. Only the MLP's width varies: it takes up
the parameters that a vocabulary saves against REFERENCE_VOCAB. The embedding is also the output head, so
equal parameters make equal arithmetic for each token.
"""

import dataclasses
import json
import logging
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import bese
from bese import gpt
from bese.corpus.reading import CorpusLike
from bese.errors import AccountingError, InputError, warn
from bese.formats.files import check_version, parse_json_object, read_file, write_atomically
from bese.formats.run import RUN_NAME
from bese.gpt.model_file import read_model_source, source_digest
from bpe_fast.threads import thread_count

REFERENCE_VOCAB = 1024
PLAN_NAME, ACCOUNTING_NAME = "experiment.json", "accounting.json"
PRESETS: dict[str, dict[str, Any]] = {
    "cpu": {"preset": "small", "device": "cpu", "iterations": 2000, "checkpoint_every": 200},
    "h100": {"preset": "baseline", "iterations": 13000, "max_wallclock_seconds": 0, "checkpoint_every": 2000},
}
WIDTH_STEP = {"cpu": 1, "h100": 8}  # Tensor cores want multiples of 8.
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
ENDLESS_STEPS = 1_000_000  # With a time limit, the clock ends each run.
FIXED_SETTINGS = {
    "data_path",
    "tokenizer_path",
    "out_dir",
    "run_id",
    "seed",
    "vocab_size",
    "mlp_hidden",
    "resume",
    "overwrite",
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: dict[str, Any]


class Experiment:
    """An experiment's folder has one recipe and one text. Tokenizers and seeds can be added later."""

    def __init__(
        self, folder: Path, preset: str, overrides: dict[str, str], seconds: float | None = None
    ) -> None:
        if fixed := FIXED_SETTINGS & overrides.keys():
            raise InputError(f"the experiment chooses {min(fixed).upper()} itself. Leave out that --set.")
        self.folder, self._preset, self._seconds = folder, preset, seconds
        self._settings = PRESETS[preset] | overrides
        config = gpt.make_config(**self._settings)
        if not config.tie_embeddings or config.max_wallclock_seconds:
            raise InputError(
                "equal compute needs TIE_EMBEDDINGS=1 and MAX_WALLCLOCK_SECONDS=0. Leave out that --set. "
                "--seconds gives every run an equal time."
            )
        if seconds:
            self._settings |= {"iterations": ENDLESS_STEPS} | overrides | {"max_wallclock_seconds": seconds}
        self._config = gpt.make_config(**self._settings)
        self._model_source = read_model_source(config.model_file)
        code = {"model_file_sha256": source_digest(self._model_source)} if self._model_source else {}
        self._record_or_check("recipe", self._config.recipe() | code)

    def settings_for(self, gpt_preset: str | None) -> dict[str, Any]:
        """Return the settings of the runs under one of train_gpt.py's presets, or under the experiment's."""
        settings = self._settings | ({"preset": gpt_preset} if gpt_preset else {})
        config = gpt.make_config(**settings)
        if self._seconds and config.preset == "small" and "warmdown_iters" not in settings:
            # This preset warms down over half of its steps, and their number is not known here.
            return {"warmdown_frac": 0.5} | settings
        return settings

    def mlp_width(self, vocab_size: int, gpt_preset: str | None = None) -> int:
        config, step = gpt.make_config(**self.settings_for(gpt_preset)), WIDTH_STEP[self._preset]
        saved_per_matrix = (REFERENCE_VOCAB - vocab_size) / (2 * config.num_layers)
        width = step * round((config.mlp_mult * config.model_dim + saved_per_matrix) / step)
        if width < step:
            raise InputError(
                f"the embedding of {vocab_size:,} ids leaves this model no MLP. Raise the budget with "
                "--set MLP_MULT=N."
            )
        return width

    def prepare(
        self,
        name: str,
        tokenizer: bese.Tokenizer,
        corpus: CorpusLike,
        val_docs: int | None,
        read: bese.ReadOptions,
    ) -> None:
        """Export the text and prove its accounting."""
        shards = self.folder / name / "shards"
        manifest = bese.export(corpus, tokenizer, shards, val_docs, read=read)
        self._record_or_check("text", [manifest["source_digest"], manifest["splits"]["val"]["documents"]])
        report = bese.verify(shards, corpus, read=dataclasses.replace(read, **manifest["reader"]))
        if not report.ok:
            raise AccountingError(f"{name}: {report.to_text()}")
        for problem in report.problems:
            if problem.code != "lossy_tokenizer":  # The results say so.
                warn(f"{name}: {problem.message}")
        epochs = (
            self._config.iterations * self._config.train_batch_tokens / max(report.splits["train"].tokens, 1)
        )
        if epochs > 1 and not self._seconds:  # With a time limit, the results give the epochs.
            warn(
                f"{name}: each run reads its training text {epochs:.2f} times. Give more text for a fair "
                "comparison."
            )
        write_atomically(
            self.folder / name / ACCOUNTING_NAME, json.dumps(report.to_dict(), indent=2).encode()
        )

    def plan_run(self, name: str, vocab_size: int, seed: int, gpt_preset: str | None = None) -> Run:
        settings, prefix = self.settings_for(gpt_preset), ""
        if gpt_preset not in (None, self._config.preset):
            self._record_or_check(f"recipe for {gpt_preset}", gpt.make_config(**settings).recipe())
            prefix = f"{gpt_preset}-"
        folder = self.folder / name / f"{prefix}seed{seed}"
        settings = {name: value for name, value in settings.items() if name != "mlp_mult"}
        own = {"data_path": folder.parent / "shards", "out_dir": folder, "seed": seed, "resume": 1}
        return Run(folder, settings | own | {"mlp_hidden": self.mlp_width(vocab_size, gpt_preset)})

    def train(self, runs: Sequence[Run], jobs: int, gpus: int) -> None:
        """Train the unfinished runs, `jobs` at a time, each from its last checkpoint."""
        launcher = [*TORCHRUN, f"--nproc_per_node={gpus}"] if gpus > 1 else []
        waiting = [run for run in runs if not (run.folder / RUN_NAME).exists()]
        running: dict[subprocess.Popen[bytes], Run] = {}
        try:
            while waiting or running:
                if waiting and len(running) < jobs:
                    run = waiting.pop(0)
                    logger.info(f"training {run.folder}; {len(waiting)} more to go")
                    running[_start([sys.executable, *launcher, "-m", "bese", "train-gpt"], run, jobs)] = run
                    continue
                time.sleep(0.2)
                for process in [process for process in running if process.poll() is not None]:
                    run = running.pop(process)
                    if process.returncode:
                        raise InputError(f"{run.folder}: training failed: {_cause(run, process.returncode)}")
                    _stderr_file(run).unlink()
        finally:
            for process in running:
                process.terminate()

    def _record_or_check(self, key: str, value: Any) -> None:
        """Record the value, or check that it is the one recorded."""
        path = self.folder / PLAN_NAME
        try:
            plan = (
                parse_json_object(read_file(path, "plan"))
                if path.exists()
                else {"format": "bese-experiment", "version": 1}
            )
            check_version(plan, newest=1)
        except ValueError as error:
            raise InputError(f"{path}: cannot use it: {error}. Choose another folder.") from None
        if plan.setdefault(key, value) != value:
            raise InputError(
                f"{self.folder}: it holds an experiment with another {key}. Choose another folder."
            )
        write_atomically(path, json.dumps(plan, indent=2).encode())


def _stderr_file(run: Run) -> Path:
    return run.folder.with_suffix(".stderr")


def _cause(run: Run, status: int) -> str:
    """Return the trainer's own message if it gave one. Under torchrun, a long report follows that."""
    messages = re.findall("^error: (.*)", _stderr_file(run).read_text(errors="replace"), re.MULTILINE)
    return messages[0] if messages else f"its exit status is {status}. Read {_stderr_file(run)}."


def _start(command: list[str], run: Run, jobs: int) -> "subprocess.Popen[bytes]":
    # The script reads its settings from the environment, so none of the user's may slip in.
    settings = {field.name.upper() for field in dataclasses.fields(gpt.Config)}
    environment = {name: value for name, value in os.environ.items() if name not in settings}
    environment["THREADS"] = str(max(thread_count(None) // jobs, 1))
    environment |= {name.upper(): str(value) for name, value in run.settings.items()}
    with _stderr_file(run).open("wb") as errors:
        return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=errors)
