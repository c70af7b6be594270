"""Tell whether the script of a version 1 run was edited.

Later runs and checkpoints store a probe of their model. Version 1 did not, so its script is compared with
those that bese wrote then.
"""

import ast
import hashlib
from pathlib import Path

from bese.formats.files import read_file

MODEL_NAMES = ("NORM_EPS", "rms_norm", "rotate", "Linear", "Attention", "MLP", "Block", "GPT")
RELEASED_MODEL_DIGESTS = ("9f94e13b8796d0a8", "b97453495cc306cf", "e8c3d91700da22a2")
RELEASED_SCRIPT_DIGESTS = ("b9bae0bcf4969790", "fbf31f2e6f37f7f3")


def model_digest(script: Path) -> str:
    """Return the digest of the script's model, or "" if it shows none, as a packed script does not."""
    model = [node for node in _statements(script) if _defined_name(node) in MODEL_NAMES]
    return _digest(model) if model else ""


def script_digest(script: Path) -> str:
    return _digest(_statements(script))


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
