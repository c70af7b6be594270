"""A checkpoint holds everything that an interrupted run needs to go on as if it had never stopped."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bese.errors import InputError
from bese.formats.identity import same_data
from bese.formats.run import SCRIPT_NAME
from bese.gpt.settings.config import Config
from bese.gpt.version1_script import RELEASED_MODEL_DIGESTS, model_digest
from bese.gpt.weights_file import load_tensor_file, save_tensor_file

CHECKPOINT_NAME = "checkpoint.pt"
CHECKPOINT_FORMAT = "bese-checkpoint"
CHECKPOINT_VERSION = 2  # Version 1 has no probe, no weight average and none of the record's settings.


@dataclass(frozen=True)
class Checkpoint:
    step: int
    seconds: float
    experiment: dict[str, Any]  # This has the settings, and the fingerprints of the data and the model file.
    learner: dict[str, Any]
    probe: list[float] = field(default_factory=list)  # See `probe_model`.

    def save(self, path: Path) -> None:
        save_tensor_file(path, {"format": CHECKPOINT_FORMAT, "version": CHECKPOINT_VERSION, **vars(self)})


def other_model_error(path: Path) -> InputError:
    return InputError(
        f"{path}: a script with another model made it. Resume with the {SCRIPT_NAME} beside it."
    )


def load_checkpoint(path: Path, experiment: dict[str, Any]) -> Checkpoint:
    """Read a checkpoint, and refuse it unless it comes from this very experiment."""
    remedy = "Start again with OVERWRITE=1."
    record = load_tensor_file(path, "checkpoint", CHECKPOINT_FORMAT, CHECKPOINT_VERSION, remedy)
    # A setting that is newer than the checkpoint had, in effect, its default.
    saved = Config().experiment() | {"model_file_sha256": ""} | record["experiment"]
    if not same_data(saved["data_fingerprint"], experiment["data_fingerprint"]):
        raise InputError(
            f"{path}: it was made with other shards (DATA_FINGERPRINT={saved['data_fingerprint']}, not "
            f"{experiment['data_fingerprint']}). Resume with the same shards."
        )
    changes = [
        f"{name.upper()}={value}, not {experiment.get(name)}"
        for name, value in saved.items()
        if experiment.get(name) != value and name != "data_fingerprint"
    ]
    if changes:
        raise InputError(f"{path}: it was made with {'; '.join(changes)}. Resume with the same settings.")
    # Version 1 has only its script to show its model. A first resume checks and replaces that script.
    digest = "" if "probe" in record else model_digest(path.with_name(SCRIPT_NAME))
    if digest and digest not in RELEASED_MODEL_DIGESTS:
        raise other_model_error(path)
    return Checkpoint(record["step"], record["seconds"], saved, record["learner"], record.get("probe", []))
