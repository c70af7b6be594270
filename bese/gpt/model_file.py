"""Load a user's MODEL_FILE. It travels as text, so that a run and a packed script can each hold it."""

import ast
import functools
import hashlib
import importlib.util
import linecache
import sys
import traceback
import types
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from bese.errors import InputError
from bese.formats.files import read_file


def read_model_source(path: str) -> str:
    """Return the text of a model file, or "" if `path` is empty."""
    if not path:
        return ""
    content = read_file(Path(path), "model file")
    try:
        source = importlib.util.decode_source(content)
        ast.parse(source, path)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path}: it is not valid Python: {error}. Correct it.") from None
    if not source.strip():
        raise InputError(f"{path}: it is empty. Give a file that defines `class Model(LanguageModel)`.")
    return source


def source_digest(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest() if source else ""


@functools.cache
def model_definitions(source: str) -> dict[str, Any]:
    """Run a model file, once, and return what it defines."""
    name = _module_name(source)
    module = sys.modules[name] = types.ModuleType(name)  # torch.compile and dataclasses look it up there.
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name  # Triton reads this.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # A random constant must be the same in every process.
        exec(compile(source, name, "exec"), vars(module))
    return vars(module)


@contextmanager
def reporting_model_errors(path: str, source: str, *, any_error: bool = True) -> Iterator[None]:
    """Report a failure as one message that gives the line of the model file, if the run has one.

    Without `any_error`, only a failure that passed through the file's own code is blamed on it.
    """
    try:
        yield
    except Exception as error:  # The user's code may raise anything.
        # torch.compile keeps the user's frames apart from its own.
        frames = [*traceback.extract_tb(error.__traceback__), *(getattr(error, "real_stack", None) or [])]
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == _module_name(source)]
        is_clear = isinstance(error, InputError | torch.OutOfMemoryError)
        if not source or is_clear or not (lines or any_error):
            raise
        cause = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
        compiling = type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
        remedy = "Correct it, or set COMPILE=0." if compiling else "Correct it."
        raise InputError(f"{path}{''.join(lines[-1:])}: {cause}. {remedy}") from error


def _module_name(source: str) -> str:
    return f"model_file_{source_digest(source)[:16]}"
