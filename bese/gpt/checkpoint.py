"""Everything that an interrupted run needs to go on as if it had not been."""

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bese.errors import InputError
from bese.formats.files import atomic_writer, read_file
from bese.gpt.artifact import load_tensor_record

CHECKPOINT_NAME = "checkpoint.pt"
CHECKPOINT_FORMAT = "bese-checkpoint"
CHECKPOINT_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    step: int
    seconds: float
    experiment: dict[str, Any]  # the settings, and the fingerprint of the data
    learner: dict[str, Any]

    def save(self, path: Path) -> None:
        with atomic_writer(path) as stream:
            torch.save({"format": CHECKPOINT_FORMAT, "version": CHECKPOINT_VERSION, **vars(self)}, stream)


def load_checkpoint(path: Path, experiment: dict[str, Any]) -> Checkpoint:
    """Read a checkpoint, and refuse it unless it comes from this very experiment."""
    content = read_file(path, "checkpoint")
    try:
        record = load_tensor_record(content, CHECKPOINT_FORMAT, CHECKPOINT_VERSION)
        if zipfile.ZipFile(io.BytesIO(content)).testzip():  # torch writes checksums, but does not read them
            raise ValueError("a checksum is wrong")
    except (ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: damaged checkpoint: {error}. Start again with OVERWRITE=1.") from None
    saved = record["experiment"]
    changes = [
        f"{name.upper()}={value}, not {experiment.get(name)}"
        for name, value in saved.items()
        if experiment.get(name) != value
    ]
    if changes:
        raise InputError(f"{path}: it was made with {'; '.join(changes)}. Resume with the same settings.")
    return Checkpoint(record["step"], record["seconds"], saved, record["learner"])
