"""Build a finished run's own model from its folder, or refuse if this code would compute another one."""

from pathlib import Path
from typing import Any

from bese.errors import InputError, warn
from bese.formats.identity import file_sha256
from bese.formats.run import RUN_NAME, SCRIPT_NAME, RunSummary
from bese.gpt.models.contract import LanguageModel
from bese.gpt.models.model_checks import matches_probe, require_causal
from bese.gpt.models.model_file import build_model, read_model_source, source_digest
from bese.gpt.quantizing.artifact import load_artifact
from bese.gpt.runtime import Runtime
from bese.gpt.settings.config import Config
from bese.gpt.settings.setting import convert_setting
from bese.gpt.version1_script import (
    RELEASED_MODEL_DIGESTS,
    RELEASED_SCRIPT_DIGESTS,
    model_digest,
    script_digest,
)
from bese.gpt.weights_file import fit_weights


def run_config(folder: Path, summary: RunSummary, **overrides: Any) -> Config:
    """Return the run's settings. No preset is applied, so a preset that changes later changes no run."""
    specs = Config.__dataclass_fields__
    stored = summary.stored_settings()
    unknown = [name for name in stored if name not in specs]
    if unknown:
        raise InputError(
            f"{folder / RUN_NAME}: it has the setting {unknown[0].upper()}, which this bese lacks. Upgrade "
            f"bese or, if the script was edited, score the run with its own {SCRIPT_NAME}."
        )
    stored["model_file"] = str(folder / summary.model_file) if summary.model_file else ""
    return Config(
        **{name: convert_setting(specs[name], value) for name, value in (stored | overrides).items()}
    )


def run_model_source(folder: Path, summary: RunSummary, run_code: bool) -> str:
    """Return the text of the run's MODEL_FILE, or "" if it used our GPT."""
    if not summary.model_file:
        return ""
    path = folder / summary.model_file
    if not run_code:
        raise InputError(
            f"{path}: this run has its own model, and opening it runs that file. If you trust the file, "
            "give --run-code (in Python, run_code=True)."
        )
    source = read_model_source(str(path))
    if source_digest(source) != summary.model_file_sha256:
        raise InputError(f"{path}: it is not the file that trained this run. Copy the run again.")
    return source


def load_run_model(
    folder: Path, summary: RunSummary, config: Config, runtime: Runtime, run_code: bool = False
) -> LanguageModel:
    """Return the model with the artifact's weights, on the runtime's device."""
    artifact = folder / summary.artifact_file
    if file_sha256(artifact) != summary.artifact_sha256:
        raise InputError(f"{artifact}: damaged, or from another run than {RUN_NAME}. Copy it again.")
    if not summary.probe:
        _check_version_1_script(folder / SCRIPT_NAME)
    model = build_model(config, runtime.dtype, run_model_source(folder, summary, run_code))
    fit_weights(model, load_artifact(artifact), folder / (SCRIPT_NAME if summary.probe else RUN_NAME))
    model.to(runtime.device).requires_grad_(False)
    if summary.model_file:
        require_causal(model)
    if summary.probe and not matches_probe(model, list(summary.probe)):
        raise _edited_script_error(folder / SCRIPT_NAME)
    return model


def _edited_script_error(script: Path) -> InputError:
    return InputError(
        f"{script}: the model that trained this run computes something else than bese's model does with "
        f"these settings, so the script or {RUN_NAME} was edited. Use that script itself, or move the edit "
        "into a MODEL_FILE and give the run as INIT_FROM."
    )


def _check_version_1_script(script: Path) -> None:
    if not script.exists():
        return
    if model_digest(script) not in RELEASED_MODEL_DIGESTS:
        raise _edited_script_error(script)
    if script_digest(script) not in RELEASED_SCRIPT_DIGESTS:
        warn(
            f"{script}: it has bese's model, but no release wrote the rest of it. Any edit there is ignored."
        )
