"""Build a run's model: our GPT, or the class `Model` of a user's MODEL_FILE.

The file travels as text, so that a run's folder and a packed script can each hold it.
"""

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
from torch import nn

from bese.errors import InputError
from bese.formats.files import read_file
from bese.gpt.models.contract import LanguageModel, Linear, Role
from bese.gpt.models.model import GPT
from bese.gpt.settings.config import Config


def read_model_source(path: str) -> str:
    """Return the text of a model file, or "" if `path` is empty."""
    if not path:
        return ""
    try:
        source = importlib.util.decode_source(read_file(Path(path), "model file"))
        ast.parse(source, path)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path}: it is not valid Python: {error}. Correct it.") from None
    if not source.strip():
        raise InputError(f"{path}: it is empty. Give a file that defines `class Model(LanguageModel)`.")
    return source


def source_digest(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest() if source else ""


def build_model(config: Config, dtype: torch.dtype = torch.float32, source: str = "") -> LanguageModel:
    """Return a new model on the CPU. Its weights depend only on the seed, so all ranks start alike."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        if not source:
            return GPT(config, dtype).eval()
        with _reporting_model_errors(config, source):
            model = _model_class(source)(config).eval()
            model.compute_dtype = dtype
            _check_contract(model)
    return model


def _module_name(source: str) -> str:
    return f"model_file_{source_digest(source)[:16]}"


@contextmanager
def _reporting_model_errors(config: Config, source: str) -> Iterator[None]:
    """Report any failure as one message that gives the line of the model file."""
    try:
        yield
    except Exception as error:  # The user's code may raise anything.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == _module_name(source)]
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}. Correct it."
        raise InputError(f"{config.model_file or 'MODEL_FILE'}{''.join(lines[-1:])}: {cause}") from None


@functools.cache
def _model_class(source: str) -> Any:
    name = _module_name(source)
    module = sys.modules[name] = types.ModuleType(name)  # torch.compile and dataclasses look it up there.
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name  # Triton reads this.
    exec(compile(source, name, "exec"), vars(module))
    found = getattr(module, "Model", None)
    if not (isinstance(found, type) and issubclass(found, LanguageModel)):
        raise InputError("it has no `class Model(LanguageModel)`. Define that class.")
    return found


@torch.no_grad()
def _check_contract(model: LanguageModel) -> None:
    for method in "forward", "losses", "predict", "__call__":
        if getattr(type(model), method) not in (getattr(LanguageModel, method), getattr(GPT, method)):
            raise InputError(f"Model overrides `{method}`, which the scorers own. Write `logits` instead.")
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and not isinstance(module, Linear):
            raise InputError(f"{name} has no role. Use `Linear(inputs, outputs, role)` from bese.gpt.")
    roles = model.roles()
    strays = sorted(model.state_dict().keys() - roles.keys())
    if strays:
        raise InputError(
            f"{strays[0]} is a buffer, or a parameter's second name. Make it a parameter, register it with "
            "persistent=False, or share the embedding through `TiedHead`."
        )
    for name, weights in model.named_parameters():
        if weights.dtype != torch.get_default_dtype() or (
            roles[name] is not Role.CONTROL and weights.ndim != 2
        ):
            raise InputError(f"{name} must be float32, and a matrix unless it is a control. Change it.")
    if not roles:
        raise InputError("Model has no parameters, so there is nothing to train. Add some.")
    length = min(3, model.config.train_seq_len)
    shape = tuple(model.logits(torch.zeros(2, length, dtype=torch.int64)).shape)
    if shape != (2, length, model.config.vocab_size):
        raise InputError(f"`logits` gave the shape {shape}. Return (batch, time, config.vocab_size).")
