"""Save a run's float weights, and load those that INIT_FROM names, from a run or a .safetensors file."""

import io
import os
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bese.errors import InputError
from bese.formats.files import atomic_writer, read_file
from bese.formats.run import load_run_summary
from bese.gpt.models.contract import LanguageModel
from bese.gpt.quantizing.artifact import load_artifact, load_tensor_record

WEIGHTS_NAME = "final_model.pt"
WEIGHTS_FORMAT = "bese-weights"
WEIGHTS_VERSION = 1


def save_tensor_file(path: Path, record: dict[str, Any]) -> None:
    """Replace the file in one step. If the disk is full, the file that was there stays whole."""
    content = io.BytesIO()  # Writing to a file, torch would hide the system's error behind its own.
    torch.save(record, content)
    try:
        with atomic_writer(path) as stream:
            stream.write(content.getbuffer())
    except OSError as error:
        raise InputError(
            f"{path}: cannot write it: {error.strerror or error}. Make room. RESUME=1 then goes on from the "
            "last checkpoint, if there is one."
        ) from None


def load_tensor_file(
    path: Path, what: str, expected_format: str, version: int, remedy: str
) -> dict[str, Any]:
    content = read_file(path, what)
    try:
        record = load_tensor_record(content, expected_format, version)
        if zipfile.ZipFile(io.BytesIO(content)).testzip():  # torch writes checksums, but does not read them.
            raise ValueError("a checksum is wrong")
    except (ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: damaged {what}: {error}. {remedy}") from None
    return record


def save_weights(path: Path, model: LanguageModel) -> None:
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    save_tensor_file(path, {"format": WEIGHTS_FORMAT, "version": WEIGHTS_VERSION, "weights": weights})


def load_weights(path: str | os.PathLike) -> dict[str, Tensor]:
    """Return the weights of a .safetensors file or a run. A run without floats gives its artifact's."""
    path = Path(path)
    if not path.is_dir():
        return _read_safetensors(path)
    summary = load_run_summary(path)
    if (path / WEIGHTS_NAME).exists():
        remedy = "Copy it again."
        record = load_tensor_file(path / WEIGHTS_NAME, "weights", WEIGHTS_FORMAT, WEIGHTS_VERSION, remedy)
        return record["weights"]
    return load_artifact(path / summary.artifact_file)


def load_initial_weights(model: LanguageModel, path: Path) -> list[str]:
    """Put the weights that INIT_FROM names into the model, and return lines for the log."""
    line = f"init_from:{path.name}"
    if path.is_dir():
        own_model = load_run_summary(path).model_file
        if own_model and not model.config.model_file:
            raise InputError(f"{path}: it has its own model. Set MODEL_FILE={path / own_model} as well.")
        if not (path / WEIGHTS_NAME).exists():
            line += f", which has no {WEIGHTS_NAME}, so these are its quantized weights"
    fit_weights(model, load_weights(path), path)
    return [line]


def fit_weights(model: LanguageModel, weights: dict[str, Tensor], source: Path) -> None:
    """Load the weights, or name the first one that is missing, spare or of another shape."""
    wanted = model.state_dict()
    for name in sorted(wanted.keys() | weights.keys()):
        ours, theirs = (tuple(side[name].shape) if name in side else "absent" for side in (wanted, weights))
        if ours != theirs:
            raise InputError(
                f"{source}: its weights do not fit the model: {name} is {theirs} there, and {ours} in the "
                "model. Use the settings and the code that made them."
            )
        if not weights[name].is_floating_point():
            raise InputError(f"{source}: {name} holds {weights[name].dtype}. Give weights that are floats.")
    model.load_state_dict(weights)


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    content = read_file(path, "weights")
    try:
        import safetensors.torch
    except ModuleNotFoundError:
        raise InputError("this needs safetensors. Install it with: pip install safetensors") from None
    try:
        return safetensors.torch.load(content)
    except safetensors.SafetensorError as error:
        raise InputError(f"{path}: {error}. Give INIT_FROM a run folder or a .safetensors file.") from None
