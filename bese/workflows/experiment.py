"""Train a GPT for each tokenizer, arm, preset and seed, at equal compute or for an equal time.

Within an arm every run has the same depth, width and context. Only the MLP's width varies: it takes up the
parameters that a vocabulary saves against REFERENCE_VOCAB. The embedding is also the output head, so equal
parameters make equal arithmetic for each token.

    experiment.json                   what each name stands for, so that later runs are comparable
    TOKENIZER/shards                  with accounting.json beside it
    TOKENIZER/[PRESET-]seedN          the runs of the arm `base`
    TOKENIZER/arms/ARM/[PRESET-]seedN
"""

import contextlib
import dataclasses
import io
import json
import logging
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import bese
from bese import gpt
from bese.corpus.reading import CorpusLike
from bese.errors import AccountingError, InputError, visible, warn
from bese.formats.files import check_version, parse_json_object, read_file, typed_field, write_atomically
from bese.formats.run import CHECKPOINT_NAME, RUN_NAME, WEIGHTS_NAME
from bese.gpt.config import parse_setting
from bese.gpt.data import STARVATION_EPOCHS
from bese.gpt.launch import rehearse
from bese.gpt.model_file import source_digest
from bese.legacy.experiment import upgrade_plan
from bese.workflows.arms import BASE, Settings, folder_name
from bpe_fast.threads import thread_count

REFERENCE_VOCAB = 1024
PLAN_NAME, ACCOUNTING_NAME, PLAN_VERSION = "experiment.json", "accounting.json", 2
PRESETS: dict[str, dict[str, Any]] = {
    "cpu": {"preset": "small", "device": "cpu", "iterations": 2000, "checkpoint_every": 200},
    "h100": {"preset": "baseline", "iterations": 13000, "checkpoint_every": 2000},
}
WIDTH_STEP = {"cpu": 1, "h100": 8}  # Tensor cores want multiples of 8.
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
ENDLESS_STEPS = 1_000_000  # With a time limit, the clock ends each run.

logger = logging.getLogger(__name__)


class Variant(NamedTuple):
    """A variant is a row of the results. Its runs differ only in their seed."""

    tokenizer: str
    arm: str = BASE
    preset: str = ""  # empty for the experiment's own

    def run_folder(self, experiment: Path, seed: int | str) -> Path:
        arm = "" if self.arm == BASE else f"arms/{folder_name(self.arm)}"
        return experiment / self.tokenizer / arm / f"{self.preset}{'-' if self.preset else ''}seed{seed}"

    def find(self, experiment: Path, suffix: str) -> list[Path]:
        """Return each seed's file, such as "/run.json"."""
        pattern = self.run_folder(experiment, "[0-9]*")
        return sorted(pattern.parent.glob(pattern.name + suffix))


@dataclass
class Plan:
    """This is experiment.json."""

    recipes: dict[str, dict[str, dict[str, Any]]] = dataclasses.field(
        default_factory=dict
    )  # by arm and preset
    source_digest: str = ""  # the same as in each export's manifest
    baseline: Variant | None = None

    def variants(self, folder: Path) -> list[Variant]:
        tokenizers = [path.parent.name for path in sorted(folder.glob(f"*/{ACCOUNTING_NAME}"))]
        return [
            Variant(name, arm, preset)
            for name in tokenizers
            for arm, presets in self.recipes.items()
            for preset in presets
        ]

    def save(self, folder: Path) -> None:
        record = {"format": "bese-experiment", "version": PLAN_VERSION, **dataclasses.asdict(self)}
        write_atomically(folder / PLAN_NAME, json.dumps(record, indent=2).encode())

    @classmethod
    def load(cls, folder: Path) -> "Plan":
        path = folder / PLAN_NAME
        if not path.exists():
            return cls()
        try:
            record = parse_json_object(read_file(path, "plan"))
            if record.get("format") != "bese-experiment":
                raise ValueError("`bese experiment` did not write it")
            check_version(record, PLAN_VERSION)
            record = record if record["version"] == PLAN_VERSION else upgrade_plan(record)
            recipes = typed_field(record, "recipes", dict)
            for arm in recipes:
                for preset in typed_field(recipes, arm, dict):
                    typed_field(recipes[arm], preset, dict)
            baseline = Variant(*map(str, record["baseline"])) if record.get("baseline") else None
        except (ValueError, TypeError) as error:
            raise InputError(f"{path}: cannot use it: {error}. Choose another folder.") from None
        return cls(recipes, str(record.get("source_digest", "")), baseline)


@dataclass(frozen=True)
class Run:
    variant: Variant
    folder: Path
    settings: dict[str, Any]

    @property
    def error_file(self) -> Path:
        """This file stays only if the run fails."""
        return self.folder.with_suffix(".stderr")


class Experiment:
    """An experiment's folder has one text, and one recipe for each name. Anything else can be added later."""

    def __init__(
        self,
        folder: Path,
        preset: str,
        overrides: Settings,
        seconds: float | None = None,
        arms: dict[str, Settings] | None = None,
        gpt_presets: Sequence[str] = (),
    ) -> None:
        self.folder, self._width_step, self._seconds = folder, WIDTH_STEP[preset], seconds
        self._plan, self._arms = Plan.load(folder), arms or {BASE: {}}
        if not (folder / PLAN_NAME).exists() and (others := sorted(folder.glob("results.*"))):
            raise InputError(f"{others[0]}: no experiment wrote it. Choose another folder.")
        self._settings = PRESETS[preset] | overrides
        own_preset = self._settings["preset"].lower()
        self._presets = [*dict.fromkeys("" if name == own_preset else name for name in gpt_presets)] or [""]
        config = gpt.make_config(**self._settings_of(BASE, self._presets[0]))
        if not config.tie_embeddings or config.mlp_hidden or float(overrides.get("max_wallclock_seconds", 0)):
            raise InputError(
                "equal compute needs TIE_EMBEDDINGS=1, MLP_HIDDEN=0 and MAX_WALLCLOCK_SECONDS=0. Leave out "
                "that --set, or make it an --arm. --seconds gives every run an equal time."
            )
        self._settings["max_wallclock_seconds"] = 0
        if seconds:
            self._settings |= {"iterations": ENDLESS_STEPS} | overrides | {"max_wallclock_seconds": seconds}
        self._configs: dict[str, gpt.Config] = {}
        # The presets that ran before are checked too, so that all rows share the same --set.
        presets = dict.fromkeys([*self._presets, *self._trained_presets(BASE)])
        for arm in self._arms:
            for gpt_preset in presets if arm == BASE else self._presets:
                self._enter_recipe(arm, gpt_preset)

    def plan_runs(self, vocab_sizes: dict[str, int], seeds: Sequence[int]) -> list[Run]:
        """Return the runs of these tokenizers, seed by seed, so that the first to finish can be compared."""
        if len(set(vocab_sizes.values())) > 1 and "mlp_hidden" in self._configs[BASE].idle_settings():
            raise InputError(
                f"{self._configs[BASE].model_file}: a larger vocabulary would give it more parameters. Take "
                "its width from `config.mlp_hidden`, or compare tokenizers of one size."
            )
        if not self._plan.baseline or self._plan.baseline.tokenizer in vocab_sizes:
            self._plan.baseline = Variant(next(iter(vocab_sizes)), BASE, self._presets[0])
        return [
            self._plan_run(Variant(name, arm, preset), vocab_size, seed)
            for seed in dict.fromkeys(seeds)
            for name, vocab_size in vocab_sizes.items()
            for arm in self._arms
            for preset in self._presets
        ]

    def prepare(
        self,
        name: str,
        tokenizer: bese.Tokenizer,
        corpus: CorpusLike,
        val_docs: int | None,
        val_corpus: CorpusLike | None,
        read: bese.ReadOptions,
    ) -> None:
        """Export the text, prove its accounting, and make sure that every tokenizer has the same text."""
        shards = self.folder / name / "shards"
        manifest = bese.export(corpus, tokenizer, shards, val_docs, val_corpus=val_corpus, read=read)
        read = dataclasses.replace(read, **manifest["reader"])
        report = bese.verify(shards, corpus, val_corpus=val_corpus, read=read)
        if not report.ok:
            raise AccountingError(f"{name}: {report.to_text()}")
        accounting = report.to_dict()
        self._check_same_text(name, accounting, "" if read.legacy else manifest["source_digest"])
        self._plan.save(self.folder)
        for problem in report.problems:
            if problem.code != "lossy_tokenizer":  # The results say so.
                warn(f"{name}: {problem.message}")
        config = self._configs[BASE]
        epochs = config.iterations * config.train_batch_tokens / max(report.splits["train"].tokens, 1)
        if (
            epochs > STARVATION_EPOCHS and not self._seconds
        ):  # With a time limit, the results give the epochs.
            warn(
                f"{name}: each run reads its training text {epochs:.2f} times, so tokenizers get no "
                "verdict. Give more text, or lower ITERATIONS with --set."
            )
        write_atomically(self.folder / name / ACCOUNTING_NAME, json.dumps(accounting, indent=2).encode())

    def rehearse(self, runs: Sequence[Run]) -> None:
        """Try every stage of each new variant at a tiny size, so that none fails hours from now."""
        new = {run.variant: run for run in runs if not run.variant.find(self.folder, f"/{RUN_NAME}")}
        if len({run.variant for run in runs if not (run.folder / RUN_NAME).exists()}) < 2:
            return  # A run begins with its own rehearsal.
        for variant, run in new.items():
            logger.info(visible(f"rehearsing {variant.tokenizer}, arm {variant.arm}"))
            with _blaming(variant.arm), contextlib.redirect_stdout(io.StringIO()):
                rehearse(gpt.make_config(**run.settings))

    def train(self, runs: Sequence[Run], jobs: int, gpus: int) -> list[str]:
        """Train the unfinished runs, `jobs` at a time, each from its last checkpoint. Return the failures.

        An arm may diverge. That ends its own runs, and the others go on.
        """
        waiting, failures = [run for run in runs if not (run.folder / RUN_NAME).exists()], []
        running: dict[subprocess.Popen[bytes], Run] = {}
        try:
            while waiting or running:
                if waiting and len(running) < jobs:
                    run = waiting.pop(0)
                    logger.info(visible(f"training {run.folder}; {len(waiting)} more to go"))
                    running[self._start(run, jobs, gpus)] = run
                    continue
                time.sleep(0.1)
                for process in [process for process in running if process.poll() is not None]:
                    run = running.pop(process)
                    if process.returncode:
                        failures.append(f"{run.folder}: training failed: {_cause(run, process.returncode)}")
                        waiting = [other for other in waiting if other.variant != run.variant]
                    else:
                        run.error_file.unlink()
        finally:
            for process, run in running.items():
                process.terminate()
                run.error_file.unlink()
        return failures

    def _check_same_text(self, name: str, accounting: dict[str, Any], digest: str) -> None:
        """An export of 0.2 has another kind of digest, so the splits' sizes are compared too."""
        self._plan.source_digest = self._plan.source_digest or digest
        for path in self.folder.glob(f"*/{ACCOUNTING_NAME}"):
            other = json.loads(read_file(path, "accounting"))
            ours, theirs = (
                (side["validation_fingerprint"], side["splits"]["train"]["source_bytes"])
                for side in (accounting, other)
            )
            if ours != theirs or digest not in ("", self._plan.source_digest):
                raise InputError(
                    f"{self.folder}: {name} would get another text than {path.parent.name}, which "
                    f"validates on {other['splits']['val']['documents']:,} documents. Give the same corpus "
                    "and --val-docs or --val-corpus, or choose another folder."
                )

    def _trained_presets(self, arm: str) -> list[str]:
        """Return the presets under which the arm has weights."""
        return [
            variant.preset
            for variant in self._plan.variants(self.folder)
            if variant.arm == arm
            and any(
                variant.find(self.folder, f"/{name}") for name in (RUN_NAME, WEIGHTS_NAME, CHECKPOINT_NAME)
            )
        ]

    def _enter_recipe(self, arm: str, preset: str) -> None:
        """Give the name its recipe. A name that has trained weights keeps the one that it had."""
        with _blaming(arm):
            config = gpt.make_config(**self._settings_of(arm, preset))
        self._configs[arm] = config
        code = {"model_file_sha256": source_digest(config.model_source)} if config.model_source else {}
        recipe, recipes = config.recipe() | code, self._plan.recipes.setdefault(arm, {})
        stored = recipes.get(preset, recipe)
        changed = [name for name in stored | recipe if stored.get(name) != recipe.get(name)]
        if changed and preset in self._trained_presets(arm):
            names = ", ".join(name.removesuffix("_sha256").upper() for name in changed)
            raise InputError(
                f"{self.folder}: it holds another recipe for the arm {arm}, which differs in {names}. "
                f"Choose another {'folder' if arm == BASE else 'name for the arm'}."
            )
        recipes[preset] = recipe

    def _settings_of(self, arm: str, preset: str) -> dict[str, Any]:
        settings = self._settings | ({"preset": preset} if preset else {}) | self._arms[arm]
        if (arm, preset) != (BASE, self._presets[0]):
            # A --set must act on the baseline. Another variant may have no use for it.
            idle = _unchecked_config(settings).idle_settings().keys() - self._arms[arm].keys()
            settings = {name: value for name, value in settings.items() if name not in idle}
        is_small = gpt.make_config(**settings).preset == "small"
        if self._seconds and is_small and "warmdown_iters" not in settings:
            # This preset warms down over half of its steps, and their number is not known here.
            return {"warmdown_frac": 0.5} | settings
        return settings

    def _plan_run(self, variant: Variant, vocab_size: int, seed: int) -> Run:
        settings, folder = (
            self._settings_of(variant.arm, variant.preset),
            variant.run_folder(self.folder, seed),
        )
        with _blaming(variant.arm):
            config = gpt.make_config(**settings, seed=seed)
            if "mlp_hidden" not in config.idle_settings():  # A model file may have no such width.
                settings = settings | {"mlp_hidden": config.mlp_hidden or self._mlp_width(config, vocab_size)}
                settings.pop("mlp_mult", None)  # It has gone into that width.
        shards = self.folder / variant.tokenizer / "shards"
        return Run(
            variant, folder, settings | {"data_path": shards, "out_dir": folder, "seed": seed, "resume": 1}
        )

    def _mlp_width(self, config: gpt.Config, vocab_size: int) -> int:
        saved_per_matrix, step = (REFERENCE_VOCAB - vocab_size) / (2 * config.num_layers), self._width_step
        width = step * round((config.mlp_mult * config.model_dim + saved_per_matrix) / step)
        if width < step:
            raise InputError(
                f"the embedding of {vocab_size:,} ids leaves this model no MLP. Raise the budget with "
                "--set MLP_MULT=N."
            )
        return width

    def _start(self, run: Run, jobs: int, gpus: int) -> "subprocess.Popen[bytes]":
        settings: dict[str, Any] = {"threads": max(thread_count(None) // jobs, 1)} | run.settings
        # The trainer also reads its settings from the environment, so none of the user's may slip in.
        names = {field.name.upper() for field in dataclasses.fields(self._configs[run.variant.arm])}
        environment = {name: value for name, value in os.environ.items() if name not in names}
        if source := self._configs[run.variant.arm].model_source:  # The user may edit the file meanwhile.
            settings["model_file"] = self.folder / f"model_{source_digest(source)[:16]}.py"
            write_atomically(settings["model_file"], source.encode())
        environment |= {name.upper(): str(value) for name, value in settings.items()}
        launcher = [*TORCHRUN, f"--nproc_per_node={gpus}"] if gpus > 1 else []
        command = [sys.executable, *launcher, "-m", "bese", "train-gpt"]
        run.folder.parent.mkdir(parents=True, exist_ok=True)
        with run.error_file.open("wb") as errors:
            return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=errors)


def _unchecked_config(settings: dict[str, Any]) -> gpt.Config:
    """Return the config that `make_config` would, even if some of the settings have no effect."""
    config = gpt.make_config(
        **{name: settings[name] for name in ("preset", "model_file") if name in settings}
    )
    specs = [spec for spec in dataclasses.fields(config) if spec.name in settings]
    return dataclasses.replace(
        config, **{spec.name: parse_setting(spec, settings[spec.name]) for spec in specs}
    )


@contextlib.contextmanager
def _blaming(arm: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise (error if arm == BASE else InputError(f"arm {arm}: {error}")) from None


def _cause(run: Run, status: int) -> str:
    """Return the trainer's own message if it gave one. Under torchrun, a long report follows that."""
    messages = re.findall("^error: (.*)", run.error_file.read_text(errors="replace"), re.MULTILINE)
    return messages[0] if messages else f"its exit status is {status}. Read {run.error_file}."
