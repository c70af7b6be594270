"""Open the artifacts of version 1, and the checkpoints of versions 1 and 2.

Later runs and checkpoints store a probe of their model. Version 1 did not, so the model in its script is
compared with those that bese wrote then.
"""

import ast
import hashlib
import io
import lzma
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bese.errors import InputError
from bese.formats.files import check_version, read_file
from bese.formats.run import SCRIPT_NAME

MAX_ARTIFACT_BYTES = 5 << 30
MODEL_NAMES = ("NORM_EPS", "rms_norm", "rotate", "Linear", "Attention", "MLP", "Block", "GPT")
RELEASED_MODEL_DIGESTS = ("9f94e13b8796d0a8", "b97453495cc306cf", "e8c3d91700da22a2")


def unpack_version_1(content: bytes) -> dict[str, tuple[Tensor, ...]] | None:
    """Return each tensor's codes and steps, or None if the artifact is a later one."""

    def decompressor() -> Any:
        return lzma.LZMADecompressor() if content.startswith(b"\xfd7zXZ") else zlib.decompressobj()

    if decompressor().decompress(content, 1) in (b"{", b""):
        return None
    payload = (stream := decompressor()).decompress(content, MAX_ARTIFACT_BYTES)
    try:
        record = torch.load(io.BytesIO(payload), map_location="cpu", weights_only=True)
    except Exception:  # torch raises many unrelated types on damaged input.
        record = None
    if not (stream.eof and isinstance(record, dict) and record.get("format") == "bese-artifact"):
        raise ValueError("it is cut short, or holds more than tensors")
    check_version(record, newest=1)
    return record["tensors"]


def upgrade_checkpoint(record: dict[str, Any], path: Path) -> dict[str, Any]:
    # A first resume replaces the script with a packed one, which shows no model.
    digest = "" if "probe" in record else model_digest(path.with_name(SCRIPT_NAME))
    if digest and digest not in RELEASED_MODEL_DIGESTS:
        raise InputError(
            f"{path}: a script with another model made it. Resume with the {SCRIPT_NAME} beside it."
        )
    old = record["learner"]
    trainer = {
        "model": old["model"],
        "buffers": {},
        "optimizers": [old[name] for name in ("adam", "muon") if name in old],
        "average": old.get("average", {}),
        "average_mass": 1.0,  # The run goes on as it began, with the first weights in its average.
    }
    experiment = {"model_file_sha256": ""} | record["experiment"]
    return {"probe": []} | record | {"trainer": trainer, "experiment": experiment}


def model_digest(script: Path) -> str:
    """Return the digest of the script's model, or "" if it shows none, as a packed script does not."""
    model = [node for node in _statements(script) if _defined_name(node) in MODEL_NAMES]
    return _digest(model) if model else ""


def _statements(script: Path) -> list[ast.stmt]:
    """Parse the script, so that comments and layout do not count. A broken script has no statements."""
    content = read_file(script, "script")
    try:
        return ast.parse(content).body
    except (SyntaxError, ValueError, RecursionError):
        return []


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
