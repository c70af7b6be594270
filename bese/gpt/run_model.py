"""Build a finished run's own model from its folder, or refuse if this code would compute another one."""

import ast
import hashlib
from pathlib import Path
from typing import Any

from bese.errors import InputError, warn
from bese.formats.files import read_file
from bese.formats.identity import file_sha256
from bese.formats.run import RUN_NAME, SCRIPT_NAME, RunSummary
from bese.gpt.models.contract import LanguageModel
from bese.gpt.models.model_checks import matches_probe, require_causal
from bese.gpt.models.model_file import build_model, read_model_source, source_digest
from bese.gpt.quantizing.artifact import load_artifact
from bese.gpt.runtime import Runtime
from bese.gpt.settings.config import Config
from bese.gpt.settings.setting import convert_setting
from bese.gpt.weights_file import fit_weights

# Runs of format version 1 have no probe, so their script is compared with those that bese wrote then.
VERSION_1_MODEL_NAMES = ("NORM_EPS", "rms_norm", "rotate", "Linear", "Attention", "MLP", "Block", "GPT")
VERSION_1_MODEL_DIGESTS = ("9f94e13b8796d0a8", "b97453495cc306cf", "e8c3d91700da22a2")
VERSION_1_SCRIPT_DIGESTS = ("b9bae0bcf4969790", "fbf31f2e6f37f7f3")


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
    try:
        whole, model = code_digests(read_file(script, "script"))
    except (SyntaxError, ValueError, RecursionError):
        raise _edited_script_error(script) from None
    if model not in VERSION_1_MODEL_DIGESTS:
        raise _edited_script_error(script)
    if whole not in VERSION_1_SCRIPT_DIGESTS:
        warn(
            f"{script}: it has bese's model, but no release wrote the rest of it. Any edit there is ignored."
        )


def code_digests(script: bytes) -> tuple[str, str]:
    """Return digests of the whole script and of its model. Comments and layout do not count."""
    statements = ast.parse(script).body
    model = [node for node in statements if _defined_name(node) in VERSION_1_MODEL_NAMES]
    return _digest(statements), _digest(model)


def _defined_name(node: ast.stmt) -> str:
    return ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", "")


def _digest(statements: list[ast.stmt]) -> str:
    """Digest the syntax trees' node types, names and constants, which Python's versions agree on."""
    digest = hashlib.sha256()
    for statement in statements:
        for node in ast.walk(statement):
            leaves = [
                value for _, value in ast.iter_fields(node) if isinstance(value, str | bytes | int | float)
            ]
            if leaves != [""]:  # Some versions leave empty text in f-strings.
                digest.update(ascii((type(node).__name__, leaves)).encode())
    return digest.hexdigest()[:16]
