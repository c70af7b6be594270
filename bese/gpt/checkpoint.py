"""All that a run writes and reads back: its folder, its checkpoints, its trained weights, and INIT_FROM."""

import hashlib
import io
import json
import re
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bese.errors import InputError, visible, without_secrets
from bese.formats.files import atomic_writer, check_version, lock_folder, read_file
from bese.formats.identity import file_sha256, same_data
from bese.formats.run import (
    CHECKPOINT_NAME,
    LOG_NAME,
    METRICS_HEADER,
    METRICS_NAME,
    RUN_NAME,
    SCRIPT_NAME,
    UNFINISHED_RUN_NAME,
    WEIGHTS_NAME,
    load_metrics,
    read_run_record,
)
from bese.gpt.config import AUTOMATIC_RUN_ID, Config
from bese.gpt.model import LanguageModel
from bese.gpt.quantize import read_artifact
from bese.shards.dataset import Dataset

CHECKPOINT_FORMAT, CHECKPOINT_VERSION = "bese-checkpoint", 3
WEIGHTS_FORMAT, WEIGHTS_VERSION = "bese-weights", 1
RESERVE_NAME = ".reserve.tmp"
HALF_WRITTEN = re.compile(r"\..+\.[0-9a-f]{8}\.tmp|\.reserve\.tmp")  # A kill leaves these.
Echo = Callable[[str], object]


@dataclass(frozen=True)
class Launcher:
    """What started the run: here, the packed script. launch.py adds what only the installed package does."""

    script: bytes  # This is the file that a record ships, and its size counts.
    readable: bytes = b""  # This is the same program before it was packed.
    token_tree: str = ""  # The script holds this if the model needs it.

    def describe_size(self, model: LanguageModel) -> list[str]:
        return []

    def read_artifact(self, path: Path) -> dict[str, Tensor]:
        return read_artifact(path)

    def parts_of_new_ids(self, old_tokenizer: Path, new_tokenizer: Path) -> list[list[int]]:
        return []

    def read_checkpoint(self, path: Path) -> dict[str, Any]:
        record = load_tensor_file(path, "checkpoint", CHECKPOINT_FORMAT, CHECKPOINT_VERSION)
        return record if record["version"] == CHECKPOINT_VERSION else self.upgrade_checkpoint(record, path)

    def upgrade_checkpoint(self, record: dict[str, Any], path: Path) -> dict[str, Any]:
        raise InputError(f"{path}: an earlier release wrote it. Resume with `bese train-gpt`.")


# ---- Files of tensors ----


def load_tensors(content: bytes) -> Any:
    """Undo `torch.save` without running any code from the file, or raise ValueError with the cause."""
    try:
        record = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception:  # torch raises many unrelated types on damaged input.
        raise ValueError("it is cut short, or holds more than tensors") from None
    with suppress(zipfile.BadZipFile):  # torch writes checksums, but does not read them.
        if zipfile.ZipFile(io.BytesIO(content)).testzip():
            raise ValueError("a checksum is wrong")
    return record


def require_savable(optimizers: list[torch.optim.Optimizer], model_file: str) -> None:
    """Refuse a model file's optimizer if a checkpoint of it could not be written, or not be read."""
    try:
        torch.save([optimizer.state_dict() for optimizer in optimizers], content := io.BytesIO())
        load_tensors(content.getvalue())
    except Exception:  # pickle raises many unrelated types.
        raise InputError(
            f"{model_file}: a checkpoint cannot hold its optimizers' state. Keep only tensors and plain "
            "Python values there, not functions or NumPy's numbers, or unset CHECKPOINT_EVERY."
        ) from None


def load_tensor_file(path: Path, what: str, expected_format: str, version: int) -> dict[str, Any]:
    content = read_file(path, what)
    try:
        record = load_tensors(content)
        if not isinstance(record, dict) or record.get("format") != expected_format:
            raise ValueError("another program wrote it")
        check_version(record, version)
    except ValueError as error:
        raise InputError(
            f"{path}: damaged {what}: {error}. Copy it again, or train with OVERWRITE=1."
        ) from None
    return record


def read_weights_record(folder: Path) -> dict[str, Any]:
    return load_tensor_file(folder / WEIGHTS_NAME, "weights", WEIGHTS_FORMAT, WEIGHTS_VERSION)


# ---- INIT_FROM ----


def read_weights(path: Path, launcher: Launcher) -> dict[str, Tensor]:
    """Return the weights of a file or of a run. A run without floats gives its artifact's."""
    if path.is_dir():
        record = read_run_record(path)
        if "artifact_file" in record and not (path / WEIGHTS_NAME).exists():
            return launcher.read_artifact(path / record["artifact_file"])
        return read_weights_record(path)["weights"]
    content = read_file(path, "weights")
    try:
        weights = _load_safetensors(content) if content[8:9] == b"{" else load_tensors(content)
        if isinstance(weights, dict):  # Trainers often save the weights beside other things.
            nested = (weights[key] for key in ("weights", "model", "state_dict") if key in weights)
            weights = next((part for part in nested if isinstance(part, dict)), weights)
        if not isinstance(weights, dict) or not all(isinstance(part, Tensor) for part in weights.values()):
            raise ValueError("it holds more than named tensors")
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"{path}: {error}. Give INIT_FROM a run folder, a .pt or a .safetensors file."
        ) from None
    # torch.compile and DistributedDataParallel put these before every name.
    wrappers = re.compile(r"^((_orig_mod|module)\.)+")
    is_wrapped = all(wrappers.match(str(name)) for name in weights)
    return {wrappers.sub("", name) if is_wrapped else str(name): part for name, part in weights.items()}


def _load_safetensors(content: bytes) -> dict[str, Tensor]:
    try:
        import safetensors.torch
    except ModuleNotFoundError:
        raise InputError("this needs safetensors. Install it with: pip install safetensors") from None
    try:
        return safetensors.torch.load(content)
    except safetensors.SafetensorError as error:
        raise ValueError(error) from None


def fit_weights(model: LanguageModel, weights: dict[str, Tensor], source: Path) -> None:
    """Load the weights, or name the first one that is missing, spare or of another shape."""
    wanted = model.state_dict()
    for name in sorted(model.stored_weights().keys() | weights.keys()):
        ours, theirs = (tuple(side[name].shape) if name in side else "absent" for side in (wanted, weights))
        if ours != theirs:
            raise InputError(
                f"{source}: its weights do not fit the model: {name} is {theirs} there, and {ours} in the "
                "model. Use the settings and the code that made them."
            )
        if (
            not weights[name].is_floating_point()
            or weights[name].is_meta
            or weights[name].layout != torch.strided
        ):
            raise InputError(f"{source}: {name} is no dense tensor of floats. Give weights that are.")
    model.load_state_dict(weights, strict=False)


def add_rows(weights: dict[str, Tensor], model: LanguageModel, parts: list[list[int]]) -> dict[str, Tensor]:
    """Give each table of the vocabulary a row for each new id: the mean of the rows of its parts."""
    for name, wanted in model.state_dict().items():
        if parts and name in weights and wanted.shape[:1] == (model.config.vocab_size,):
            old = weights[name]
            if old.shape[:1] == (len(wanted) - len(parts),):
                weights[name] = torch.cat([old, *(old[ids].mean(0, keepdim=True) for ids in parts)])
    return weights


def load_initial_weights(model: LanguageModel, dataset: Dataset, launcher: Launcher) -> tuple[str, str]:
    """Put the weights that INIT_FROM names into the model. Return their digest, and a line for the log."""
    path = Path(model.config.init_from)
    line = f"init_from:{path.resolve().name}"
    parts: list[list[int]] = []
    if path.resolve().is_relative_to(Path(model.config.out_dir).resolve()):
        raise InputError(f"{path}: the run would overwrite its INIT_FROM. Set another OUT_DIR.")
    if path.is_dir():
        record = read_run_record(path)
        if record.get("model_file") and not model.config.model_file:
            raise InputError(
                f"{path}: it has its own model. Set MODEL_FILE={path / record['model_file']} too."
            )
        if name := record["tokenizer_file"]:
            trained_with = record.get("tokenizer_sha256") or file_sha256(path / name)
            if dataset.tokenizer_file and trained_with != file_sha256(dataset.tokenizer_file):
                if trained_with == file_sha256(path / name):
                    parts = launcher.parts_of_new_ids(path / name, dataset.tokenizer_file)
                if not parts:
                    raise InputError(
                        f"{path / name}: not the tokenizer that made {dataset.folder}. Give the shards that "
                        "INIT_FROM was trained on, or those of a tokenizer from `bese train --extend`."
                    )
                line += f", with {len(parts)} new ids that start from their parts"
        if not (path / WEIGHTS_NAME).exists():
            line += f", which has no {WEIGHTS_NAME}, so these are its quantized weights"
    fit_weights(model, add_rows(read_weights(path, launcher), model, parts), path)
    digest = hashlib.sha256()
    for name, weights in model.state_dict().items():
        if not weights.isfinite().all():
            raise InputError(f"{path}: {name} holds values that are not finite. Give other weights.")
        digest.update(weights.cpu().numpy().tobytes())
    return digest.hexdigest(), line


# ---- Is this the run that the folder holds? ----


def differences(saved: dict[str, Any], experiment: dict[str, Any], config: Config) -> list[str]:
    """List how a stored experiment differs from this one in what decides the trained weights.

    The settings of scoring may differ, since changing one is often the remedy for a failure there.
    """
    ignored = {"script_sha256", "bos_id", *config.idle_settings(), *config.of_topics("scoring")}
    if config.max_wallclock_seconds:
        ignored -= {"quantizer", "calibration_seconds"}  # They shorten the training.
    saved = Config().experiment() | saved  # A setting that is newer than the run had, in effect, its default.
    if same_data(saved["data_fingerprint"], experiment["data_fingerprint"]):
        ignored.add("data_fingerprint")
    return [
        f"{'other shards: ' * (name == 'data_fingerprint')}{name.upper()}={value}, not {experiment.get(name)}"
        for name, value in saved.items()
        if experiment.get(name) != value and name not in ignored
    ]


def claim_folder(config: Config, experiment: dict[str, Any], cleanup: ExitStack) -> tuple[Path, str]:
    """Lock the run's folder, or refuse one in which something would be lost unasked.

    Return it, and the name of the file to go on from: the trained weights, a checkpoint, or "" for none.
    """

    def is_repeat(folder: Path) -> bool:
        with suppress(InputError):
            saved = read_run_record(folder).get("experiment", {})
            is_same_code = saved.get("script_sha256") == experiment["script_sha256"]
            return is_same_code and not differences(saved, experiment, config)
        return False

    folder = Path(config.out_dir)
    if re.fullmatch(AUTOMATIC_RUN_ID, folder.name) and not folder.exists():
        # The command names no folder, so the run that it has to finish has another start time.
        for earlier in sorted(path.parent for path in folder.parent.glob(f"*/{UNFINISHED_RUN_NAME}")):
            if (
                re.fullmatch(AUTOMATIC_RUN_ID, earlier.name)
                and (earlier / WEIGHTS_NAME).exists()
                and is_repeat(earlier)
            ):
                with suppress(InputError):  # It may still be running.
                    cleanup.enter_context(lock_folder(earlier))
                    return earlier, WEIGHTS_NAME
    if not folder.exists():
        cleanup.callback(_remove_if_empty, folder)
    cleanup.enter_context(lock_folder(folder))
    names = {path.name for path in folder.iterdir() if not HALF_WRITTEN.fullmatch(path.name)}
    if names and not (UNFINISHED_RUN_NAME in names or {METRICS_NAME, SCRIPT_NAME} <= names):
        raise InputError(f"{folder}: it is neither an empty folder nor a run. Set another OUT_DIR.")
    if RUN_NAME not in names and WEIGHTS_NAME in names and is_repeat(folder):
        return folder, WEIGHTS_NAME
    if config.overwrite:
        return folder, ""
    others = "OVERWRITE=1 to replace it, or another OUT_DIR."
    if RUN_NAME in names:
        raise InputError(f"{folder}: it holds a finished run. Set {others}")
    if config.resume and {WEIGHTS_NAME, UNFINISHED_RUN_NAME} <= names:
        return folder, WEIGHTS_NAME
    if config.resume and CHECKPOINT_NAME in names:
        return folder, CHECKPOINT_NAME
    if WEIGHTS_NAME in names:
        raise InputError(
            f"{folder}: it holds an unfinished run with trained weights, from other settings or code. Repeat "
            f"its command to finish it, give its {WEIGHTS_NAME} as INIT_FROM, or set {others}"
        )
    has_steps = METRICS_NAME in names and any(row["step"] for row in load_metrics(folder))
    if CHECKPOINT_NAME in names or (has_steps and not config.resume and not is_repeat(folder)):
        raise InputError(f"{folder}: it holds an unfinished run. Set RESUME=1 to go on, {others}")
    return folder, ""


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


class RunWriter:
    """This writes the run's folder, its log and its metrics. Only rank 0 writes."""

    def __init__(self, folder: Path, echo: Echo, writes: bool) -> None:
        self.folder, self.echo, self.writes = folder, echo, writes

    def begin(self, record: bytes, files: dict[str, bytes], label: str, resumed_step: int | None) -> None:
        """Clear away what an earlier attempt wrote after `resumed_step`, and write the run's first files."""
        if not self.writes:
            return
        # The log leaves the folder out, since a record publishes the log.
        self.echo(visible(without_secrets(f"out_dir:{self.folder}")))
        stale = [RUN_NAME, *(path.name for path in self.folder.glob("final_model.*.ptz"))]
        stale += [path.name for path in self.folder.iterdir() if HALF_WRITTEN.fullmatch(path.name)]
        rows: list[dict[str, Any]] = [{"event": "start", "step": 0, "label": label}]
        if resumed_step is None:
            stale += [WEIGHTS_NAME, CHECKPOINT_NAME, LOG_NAME]
        else:
            rows = [
                row
                for row in load_metrics(self.folder)
                if row["step"] <= resumed_step and row["event"] != "final"
            ]
        for name in stale:
            (self.folder / name).unlink(missing_ok=True)
        self.save(UNFINISHED_RUN_NAME, record)  # It comes first, since it marks the folder as a run's.
        self.save(METRICS_NAME, "".join(json.dumps(row) + "\n" for row in [METRICS_HEADER, *rows]).encode())
        for name, content in files.items():
            self.save(name, content)

    def save(self, name: str, content: bytes | memoryview) -> None:
        """Replace the file in one step. If the disk is full, the file that was there stays whole."""
        if not self.writes:
            return
        try:
            with atomic_writer(self.folder / name) as stream:
                stream.write(content)
        except OSError as error:
            raise InputError(
                f"{self.folder / name}: cannot write it: {error.strerror or error}. Make room, and repeat "
                "the command. RESUME=1 goes on from the last checkpoint, if there is one."
            ) from None

    def save_tensors(self, name: str, record: dict[str, Any]) -> None:
        if self.writes:
            content = io.BytesIO()  # Writing to a file, torch would hide the system's error behind its own.
            torch.save(record, content)
            self.save(name, content.getbuffer())

    def remove(self, name: str) -> None:
        if self.writes:
            (self.folder / name).unlink(missing_ok=True)

    def log(self, *lines: str) -> None:
        if self.writes:
            for line in map(visible, map(without_secrets, lines)):
                self._append(LOG_NAME, line)
                self.echo(line)

    def measure(self, event: str, step: int, **numbers: float) -> None:
        if self.writes:
            self._append(METRICS_NAME, json.dumps({"event": event, "step": step, **numbers}))

    def _append(self, name: str, line: str) -> None:
        with (self.folder / name).open("a", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write(line + "\n")
