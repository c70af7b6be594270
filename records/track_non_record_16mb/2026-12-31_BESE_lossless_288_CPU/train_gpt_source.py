"""Train a GPT and score it in bits per byte. `--help` lists the settings.

bese joined the files named below into this one. train_gpt.py is the same program, compressed and without
comments. `bese record check` confirms that the two agree.
"""

import argparse
import ast
import base64
import contextlib
import copy
import difflib
import enum
import fcntl
import functools
import hashlib
import importlib
import importlib.metadata
import importlib.util
import io
import json
import keyword
import linecache
import lzma
import math
import numpy as np
import os
import random
import re
import secrets
import sentencepiece
import string
import struct
import sys
import time
import torch
import traceback
import types
import warnings
import zipfile
import zlib
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import Field, asdict, dataclass, field, fields, make_dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import accumulate, islice, pairwise
from pathlib import Path
from torch import Tensor, distributed, nn
from torch.library import custom_op
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from typing import Any, BinaryIO, ClassVar, NamedTuple


# ---- bese/errors.py ------------------------------------------------------------------------------
# Define the project's exceptions and its warning. A message is escaped, and holds no secret.

class InputError(ValueError):
    """The input or the usage is bad. The message names the place, the cause and the remedy."""

    def __init__(self, message: object) -> None:
        super().__init__(visible(without_secrets(str(message))))


def visible(text: object) -> str:
    """Return `str(text)` with newlines, escape codes and other unprintable characters escaped."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(text))


def without_secrets(text: str) -> str:
    """Return the text without any URL's login or query, and with `~` for the home folder.

    A Path turns the `//` of a URL into `/`, and a typed password may hold `/` or `?`.

    >>> without_secrets("https://me:pass@host/c.jsonl?token=x: no such file")
    'https://host/c.jsonl: no such file'
    """
    login = r"[^/\s?]*@|[^/\s:\[]*:(?!:|\d+\b)[^\s@]*@(?:[^/\s?]*@)?"
    text = re.sub(rf"(\w\w://?)(?:{login})", r"\1", text)
    before_query = r"(?i:https?):/[^\s?#]*|\w:/[^\s?]*(?=\?\S*=)"  # Outside the web, ? may be a glob's.
    text = re.sub(rf"({before_query})[?#]\S*?(?=[:,.'\")]*(\s|$))", r"\1", text)
    home = os.path.expanduser("~").rstrip("/")  # noqa: PTH111 (Path.home may raise.)
    return re.sub(rf"(?<![\w/.~-]){re.escape(home)}(?![\w.-])", "~", text) if home else text


# ---- bese/formats/files.py -----------------------------------------------------------------------
# Read and write small files, and lock folders, so that a failure is clear and leaves nothing half done.

_locked_folders: set[int] = set()  # the descriptors through which this process holds folder locks


@contextmanager
def lock_folder(path: Path) -> Iterator[None]:
    """Make the folder if it is missing, and be its only writer until the block ends.

    The lock is the system's own, on the folder itself. It leaves no file, and it ends when its holder dies.
    """
    try:
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    except FileExistsError:
        raise InputError(f"{path}: it is a file. Give a folder to write into.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot use this folder: {error.strerror}. Give another one.") from None
    _locked_folders.add(descriptor)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"{path}: another export, run or download is writing there. Wait, or choose another folder."
            ) from None
        except OSError:  # Some network file systems have no locks, and work on them must still be possible.
            pass
        yield
    finally:
        if descriptor in _locked_folders:  # A forked child has emptied the set, and must not unlock.
            _locked_folders.remove(descriptor)
            with suppress(OSError):  # A child that was forked a moment ago may still have the descriptor.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _close_inherited_locks() -> None:
    """Close the locks in a forked child, which would otherwise keep them after its parent is killed."""
    while _locked_folders:
        os.close(_locked_folders.pop())


os.register_at_fork(after_in_child=_close_inherited_locks)


@contextmanager
def atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the name `path` only once it is written in full."""
    if path.exists() and not path.is_file():  # A pipe or /dev/stdout must be written to, not replaced.
        with path.open("wb") as stream:
            yield stream
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with unfinished.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def read_file(path: Path, what: str) -> bytes:
    """Return the file's bytes; `what` names its role in the error."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot read the {what}: {error.strerror}. Check the path.") from None


def parse_json_object(content: bytes) -> dict[str, Any]:
    """Parse a JSON object in UTF-8 or UTF-16, with or without a BOM. Raise ValueError with the cause."""
    try:
        parsed = json.loads(content)
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    if not isinstance(parsed, dict):
        raise ValueError("it is not a JSON object")
    return parsed


def typed_field(record: Any, key: str, kind: type) -> Any:
    """Return `record[key]`, or raise ValueError unless it is there and exactly of type `kind`."""
    if not isinstance(record, dict) or key not in record:
        raise ValueError(f'"{key}" is missing')
    if type(record[key]) is not kind:
        raise ValueError(f'"{key}" should be {kind.__name__}, not {type(record[key]).__name__}')
    return record[key]


def check_version(record: dict[str, Any], newest: int) -> None:
    """Raise ValueError unless this release can read the record's format version."""
    version = typed_field(record, "version", int)
    if not 1 <= version <= newest:
        raise ValueError(f"it has format version {version}, and this release of bese reads up to {newest}")


# ---- bese/formats/run.py -------------------------------------------------------------------------
# Read and write a run's files. `run.json` is written last, so its presence means "finished".

RUN_NAME = "run.json"
UNFINISHED_RUN_NAME = "run.json.partial"  # It has what is known before training, and it is written first.
RUN_VERSION = 3
RUN_HEADER = {"format": "bese-run", "version": RUN_VERSION}
CHECKPOINT_NAME = "checkpoint.pt"
WEIGHTS_NAME = "final_model.pt"
MODEL_VERSION = 1  # This rises if a model setting ever changes its meaning.
MODEL_FILE_NAME = "model.py"
TOKEN_TREE_NAME = "token_tree.json"
METRICS_NAME = "metrics.jsonl"
METRICS_HEADER = {"format": "bese-metrics", "version": 1}
METRICS_EVENTS = ("start", "train", "val", "final")
LOG_NAME = "train.log"
SCRIPT_NAME = "train_gpt.py"
RUN_TABLE_NAME = "byte_table.npz"
SIZE_CAP_BYTES = 16_000_000


@dataclass(frozen=True)
class Score:
    val_loss: float  # This is in nats per token.
    val_bpb: float
    tokens: int
    bytes: int


@dataclass(frozen=True)
class RunSummary:
    score: Score  # This is the headline. It comes from the artifact on disk, in the run's mode and stride.
    unquantized_score: Score  # This and the next use plain windows, so their gap is quantization's cost.
    quantized_score: Score
    label: str  # It says whether the tokenizer is lossy.
    codec: str
    parameters: int
    steps: int
    train_seconds: float
    eval_seconds: float
    artifact_file: str
    artifact_bytes: int
    artifact_sha256: str
    code_bytes: int
    tokenizer_file: str  # It is empty if the shards came with only a sidecar.
    data_fingerprint: str
    hardware: str
    ranks: int
    versions: dict  # It has the version of each library that the run used.
    settings: dict  # It has every setting, by its lower-case name.
    recipe: dict  # These settings repeat the run, apart from the paths and the seed.
    model: dict = field(default_factory=dict)  # It has a `version`, and every setting that shapes the model.
    model_file: str = ""  # This names the copy of MODEL_FILE in the run's folder, if the run had one.
    model_file_sha256: str = ""
    probe: list = field(default_factory=list)  # These losses on fixed ids identify the model.
    token_tree_sha256: str = ""  # The script holds that file too, and so counts it.
    tokenizer_sha256: str = ""  # Runs before version 3 stored none.
    tokenizer_transform: str | None = None  # This is `bese.load`'s `transform` for that file.
    special_text: str = "text"  # The export read a special token's text in this way.
    table_counts_bytes: bool = True  # If not, only a sidecar or the text itself can count them.

    def stored_settings(self) -> dict[str, Any]:
        """Return every setting that the run stored. The model's own record has the last word."""
        return self.settings | {name: value for name, value in self.model.items() if name != "version"}

    def to_json(self) -> bytes:
        return json.dumps(RUN_HEADER | asdict(self), indent=2).encode() + b"\n"


def read_run_record(folder: Path) -> dict[str, Any]:
    """Return the JSON of a run, finished or not. It is checked only as far as INIT_FROM needs."""
    path = folder / RUN_NAME
    if not path.exists() and (folder / UNFINISHED_RUN_NAME).exists():
        path = folder / UNFINISHED_RUN_NAME
    if not path.exists():
        raise _not_finished(folder)
    content = read_file(path, "run summary")
    try:
        record = parse_json_object(content)
        if record.get("format") != RUN_HEADER["format"]:
            raise ValueError("train_gpt.py did not write it")
        check_version(record, RUN_VERSION)
        typed_field(record, "settings", dict)
        for key in "tokenizer_file", *(record.keys() & {"artifact_file", "model_file"}):
            if Path(typed_field(record, key, str)).name != record[key]:
                raise ValueError(f"{record[key]!r} is not a plain file name")
    except ValueError as error:
        raise InputError(f"{path}: cannot use this run: {error}. Copy it or train it again.") from None
    return record


def _not_finished(folder: Path) -> InputError:
    is_begun = (folder / UNFINISHED_RUN_NAME).exists()
    remedy = "Repeat its command to finish it." if is_begun else "Give a run's OUT_DIR."
    return InputError(f"{folder}: no {RUN_NAME}, so this is not a finished run. {remedy}")


def load_metrics(folder: Path) -> list[dict[str, Any]]:
    """Return the rows of a run's metrics, finished or not. Each has an `event` and a `step`."""
    path = folder / METRICS_NAME
    lines = read_file(path, "metrics").split(b"\n")
    rows = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = parse_json_object(line)
            if "format" in row:
                check_version(row, newest=1)
                continue
            if typed_field(row, "event", str) not in METRICS_EVENTS:
                raise ValueError(f"the event {row['event']!r} is none of {', '.join(METRICS_EVENTS)}")
            typed_field(row, "step", int)
        except ValueError as error:
            if number == len(lines) > 1:
                break  # A live or killed run may have written half of its last line.
            raise InputError(f"{path}, line {number}: damaged metrics: {error}. Remove that line.") from None
        rows.append(row)
    return rows


# ---- bese/gpt/model_file.py ----------------------------------------------------------------------
# Load a user's MODEL_FILE. It travels as text, so that a run and a packed script can each hold it.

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


# ---- bese/gpt/config.py --------------------------------------------------------------------------
# Every setting of a run, and the presets. `num_layers` is NUM_LAYERS in the environment, or --num-layers.

EVAL_MODES = ("stream", "documents", "ttt")
SWITCH = ("auto", "0", "1")
HOOKS = ("SETTINGS", "build_optimizers", "rate_scale")  # A model file may define these.
# Beside the techniques, these act only in our GPT.
GPT_SETTINGS = (
    *("num_layers", "mlp_mult", "mlp_hidden", "tie_embeddings", "rope_base", "logit_softcap"),
    *("tree_embedding", "qk_gain_init", "tied_embed_init_std", "orthogonal_init"),
)
AUTOMATIC_RUN_ID = r"\d{8}-\d{6}-[0-9a-f]{4}"  # The start time, and a random part.


def declare(
    topic: str, default: Any, meaning: str, *, least: float = 0, below: float = math.inf, choices: tuple = ()
) -> Any:
    """Declare a setting. A number must lie from `least` up to `below`, or be one of `choices`."""
    metadata = {"topic": topic, "meaning": meaning, "least": least, "below": below, "choices": choices}
    return field(default=default, metadata=metadata)


run_setting = partial(declare, "run")  # These say where and how loudly. They do not change the result.
shape_setting = partial(declare, "shape")  # These and the techniques decide what the model computes.
technique_setting = partial(declare, "technique")
training_setting = partial(declare, "training")
optimizer_setting = partial(declare, "optimizer")
schedule_setting = partial(declare, "schedule")
scoring_setting = partial(declare, "scoring")  # These act only after the last step.


@dataclass(frozen=True, kw_only=True)
class Config:
    """The defaults are the challenge's. Build one with `make_config`, which applies the preset.

    A stored run that lacks a setting gets its default, so the default of a new setting must change nothing.
    """

    model_source: ClassVar[str] = ""  # The text of MODEL_FILE. See `config_class`.
    token_tree: ClassVar[str] = ""  # The tokenizer's merges, as JSON, if the model uses them.

    data_path: str = run_setting("./data/datasets/fineweb10B_sp1024", "folder of shards")
    tokenizer_path: str = run_setting("", "SentencePiece or published BESE file, for shards with no manifest")
    model_file: str = run_setting("", "Python file with your own model")
    run_id: str = run_setting("", "name of the run; by default its start time")
    out_dir: str = run_setting("", "where the run is written; by default runs/RUN_ID")
    overwrite: bool = run_setting(False, "replace the run in OUT_DIR")
    resume: bool = run_setting(False, "continue from the checkpoint in OUT_DIR, if there is one")
    checkpoint_every: int = run_setting(0, "steps between checkpoints; 0 for none")
    val_loss_every: int = run_setting(1000, "steps between evaluations; 0 for only at the end")
    train_log_every: int = run_setting(200, "steps between log lines; 0 for none")
    device: str = run_setting("auto", "auto is cuda when there is one", choices=("auto", "cpu", "cuda"))
    threads: int = run_setting(0, "CPU threads a rank; 0 for torch's choice", below=4097)
    kernels: str = run_setting("auto", "Triton kernels; auto is 1 on a Hopper GPU", choices=SWITCH)

    preset: str = training_setting("auto", "defaults: baseline, small, record or record-small")
    seed: int = training_setting(1337, "seed of the weights, the shuffle and any dropout", below=2**63)
    init_from: str = training_setting("", "run folder, .pt or .safetensors file with the first weights")
    iterations: int = training_setting(20000, "optimizer steps")
    max_wallclock_seconds: float = training_setting(600.0, "cap on training time; 0 for none")
    train_batch_tokens: int = training_setting(524288, "tokens a step, over all ranks", least=1)
    micro_batch_tokens: int = training_setting(65536, "most tokens in one pass; lower saves memory", least=1)
    seq_len_schedule: str = training_setting("", "context up to each share of the run: 1024@0.1,2048@1")
    shuffle: bool = training_setting(False, "read the training sequences in random order")
    warmup_steps: int = training_setting(20, "steps that prime the compiler and are then undone")
    loop_start: float = training_setting(0.0, "share of the training after which the layers loop", below=1)
    grad_clip_norm: float = training_setting(0.0, "bound on the gradient's norm; 0 for none")
    ema_decay: float = training_setting(0.0, "decay of the weights' moving average; 0 for none", below=1)
    qk_gain_init: float = training_setting(1.5, "first gain on the queries")
    tied_embed_init_std: float = training_setting(0.005, "standard deviation of a new tied embedding")
    orthogonal_init: bool = training_setting(False, "start the block matrices orthogonal")
    precision: str = training_setting("auto", "auto is bf16 if native", choices=("auto", "bf16", "fp32"))
    compile: str = training_setting("auto", "torch.compile; auto is 1 on cuda", choices=SWITCH)

    vocab_size: int = shape_setting(0, "0 takes the tokenizer's; another value must equal it", below=65537)
    bos_id: int = shape_setting(-1, "-1 takes the tokenizer's; another value must equal it", least=-1)
    train_seq_len: int = shape_setting(1024, "context length", least=1)
    num_layers: int = shape_setting(9, "transformer blocks", least=1)
    model_dim: int = shape_setting(512, "width of the residual stream", least=2)
    num_heads: int = shape_setting(8, "query heads", least=1)
    num_kv_heads: int = shape_setting(4, "key and value heads", least=1)
    mlp_mult: int = shape_setting(2, "MLP width over MODEL_DIM", least=1)
    mlp_hidden: int = shape_setting(0, "MLP width itself, instead of MLP_MULT; 0 for none")
    tie_embeddings: bool = shape_setting(True, "use the embedding as the output head")
    rope_base: float = shape_setting(10000.0, "base of the rotary frequencies", least=1)
    logit_softcap: float = shape_setting(30.0, "bound on the logits", least=1e-3)
    canonical_mask: bool = shape_setting(False, "rule out each id that the tokenizer never writes next")
    tree_embedding: bool = shape_setting(False, "build each token's vectors from the rows of its parts")
    tree_decay: float = shape_setting(0.5, "weight of a part's row, over that of the token above it", below=2)

    # These come from the challenge's record (openai/parameter-golf, PR 1855).
    smear: bool = technique_setting(False, "add a gated part of the previous token's embedding")
    rope_dims: int = technique_setting(0, "dimensions of a head that rotate; 0 for all")
    xsa: bool = technique_setting(False, "remove a token's own value from what it attends to")
    attention_gate: bool = technique_setting(False, "gate each head's output by the attention's input")
    mlp_leak: float = technique_setting(0.0, "slope of the activation below zero, before squaring", below=1)
    norm_scale: bool = technique_setting(False, "scale the norms of layer i by 1 / sqrt(i + 1)")
    skip_gates: bool = technique_setting(False, "blend skip connections in through a gate")
    parallel_layers: int = technique_setting(0, "last layers, in which attention and MLP run side by side")
    loop_passes: int = technique_setting(1, "times that the looped layers run", least=1, below=65)
    loop_first_layer: int = technique_setting(0, "first looped layer, counting from 0")
    loop_last_layer: int = technique_setting(0, "last looped layer")
    document_masks: bool = technique_setting(False, "restart attention at each BOS")

    tied_embed_lr: float = optimizer_setting(0.05, "Adam rate of a tied embedding")
    embed_lr: float = optimizer_setting(0.6, "Adam rate of an untied embedding")
    head_lr: float = optimizer_setting(0.008, "Adam rate of an untied head")
    scalar_lr: float = optimizer_setting(0.04, "Adam rate of gains and scales")
    beta1: float = optimizer_setting(0.9, "Adam's first decay", below=1)
    beta2: float = optimizer_setting(0.95, "Adam's second decay", below=1)
    adam_eps: float = optimizer_setting(1e-8, "Adam's epsilon", least=1e-30)
    embed_weight_decay: float = optimizer_setting(0.0, "weight decay of the embedding and the head")
    scalar_weight_decay: float = optimizer_setting(0.0, "weight decay of gains, gates and scales")
    matrix_lr: float = optimizer_setting(0.04, "Muon rate of the block matrices")
    muon_momentum: float = optimizer_setting(0.95, "Muon's momentum", below=1)
    muon_momentum_warmup_start: float = optimizer_setting(0.85, "that momentum at the first step", below=1)
    muon_momentum_warmup_steps: int = optimizer_setting(500, "steps over which that momentum rises")
    muon_backend_steps: int = optimizer_setting(5, "Newton-Schulz iterations", least=1)
    muon_row_norm: bool = optimizer_setting(False, "give each row of Muon's update length 1 first")
    muon_weight_decay: float = optimizer_setting(0.0, "weight decay of the block matrices")

    warmdown_iters: int = schedule_setting(1200, "last steps, over which the rates fall to zero")
    warmdown_frac: float = schedule_setting(0.0, "share of the run over which they fall, instead; 0 for none")
    min_lr_scale: float = schedule_setting(0.0, "share of each rate below which it never falls", below=1)

    quantizer: str = scoring_setting("nearest", "how weights are rounded", choices=("nearest", "gptq"))
    quant_bits: int = scoring_setting(8, "bits a block weight in the artifact", choices=(4, 5, 6, 7, 8))
    embed_bits: int = scoring_setting(8, "bits an embedding or head weight", least=4, below=9)
    keep_float_max_numel: int = scoring_setting(65536, "tensors up to this size are not quantized")
    compressor: str = scoring_setting(
        "auto", "auto is zlib for 8 bits, else lzma", choices=("auto", "zlib", "lzma", "ans")
    )
    artifact_bytes: int = scoring_setting(0, "bytes to fill; -1 for all that the cap leaves", least=-1)
    embed_step: float = scoring_setting(0.3, "then, an embedding's step over an MLP's", least=0.01, below=100)
    calibration_tokens: int = scoring_setting(65536, "training tokens that GPTQ reads", least=1)
    calibration_seconds: float = scoring_setting(8.0, "time kept for that, up to a tenth of the cap")
    eval_mode: str = scoring_setting("stream", "how the final score is taken", choices=EVAL_MODES)
    eval_seq_len: int = scoring_setting(0, "context for scoring; 0 for TRAIN_SEQ_LEN")
    eval_stride: int = scoring_setting(0, "step of the final score's sliding window; 0 for plain windows")
    val_batch_size: int = scoring_setting(524288, "tokens an evaluation batch, over all ranks", least=1)
    ttt_chunk: int = scoring_setting(48, "tokens scored between two updates", least=1)
    ttt_rank: int = scoring_setting(80, "rank of an adapter", least=1)
    ttt_scale: float = scoring_setting(1.8, "factor on an adapter's output")
    ttt_lr: float = scoring_setting(1e-4, "AdamW rate of the adapters")
    ttt_beta2: float = scoring_setting(0.99, "their second decay", below=1)
    ttt_weight_decay: float = scoring_setting(0.5, "their weight decay")
    ttt_batch_documents: int = scoring_setting(32, "documents adapted at once; lower saves memory", least=1)

    def __post_init__(self) -> None:
        for spec in fields(self):
            check_setting(spec, getattr(self, spec.name))
        lengths, serial_layers = (
            [length for length, _ in self.seq_lens],
            self.num_layers - self.parallel_layers,
        )
        lengths_from = "seq_len_schedule" if self.seq_len_schedule else "train_seq_len"
        context_from = "eval_seq_len" if self.eval_seq_len else "train_seq_len"
        batch_fits = self.train_batch_tokens % math.lcm(*lengths) == 0
        rope_fits = self.rope_dims % 2 == 0 and self.rope_dims * self.num_heads <= self.model_dim
        loop_fits = self.loop_passes == 1 or self.loop_last_layer < serial_layers
        for holds, name, relation, other in [
            (self.model_dim % (2 * self.num_heads) == 0, "model_dim", "a multiple of twice", "num_heads"),
            (self.num_heads % self.num_kv_heads == 0, "num_heads", "a multiple of", "num_kv_heads"),
            (batch_fits, "train_batch_tokens", "a multiple of the context in", lengths_from),
            (self.micro_batch_tokens >= max(lengths), "micro_batch_tokens", "at least", lengths_from),
            (self.val_batch_size >= self.context, "val_batch_size", "at least", context_from),
            (self.eval_stride <= self.context, "eval_stride", "at most", context_from),
            (self.eval_mode != "ttt" or not self.eval_stride, "eval_stride", "0 under", "eval_mode"),
            (not (self.resume and self.overwrite), "resume", "used without", "overwrite"),
            (rope_fits, "rope_dims", "even, and at most a head's share of", "model_dim"),
            (serial_layers >= 0, "parallel_layers", "at most", "num_layers"),
            (self.loop_first_layer <= self.loop_last_layer, "loop_first_layer", "at most", "loop_last_layer"),
            (loop_fits, "loop_last_layer", "below the PARALLEL_LAYERS that end", "num_layers"),
        ]:
            if not holds:
                raise InputError(
                    f"{name.upper()}={getattr(self, name)} must be {relation} "
                    f"{other.upper()}={getattr(self, other)}. Change one of them."
                )

    @property
    def context(self) -> int:
        """The most tokens that the model reads when it is scored."""
        return self.eval_seq_len or self.train_seq_len

    @property
    def max_seq_len(self) -> int:
        """The most tokens that the model ever reads."""
        return max(self.train_seq_len, self.context, *(length for length, _ in self.seq_lens))

    @property
    def seq_lens(self) -> list[tuple[int, float]]:
        """Each training context, with the share of the run at which it ends."""
        try:
            parts = [
                part.split("@") for part in (self.seq_len_schedule or f"{self.train_seq_len}@1").split(",")
            ]
            stages = [(int(length), float(end)) for length, end in parts]
            ends = [end for _, end in stages]
            if (
                min(stages)[0] > 0
                and all(end > 0 for end in ends)
                and ends == sorted({*ends, 1})
                and ends[-1] == 1
            ):
                return stages
        except ValueError:
            pass
        raise InputError(
            f"SEQ_LEN_SCHEDULE={self.seq_len_schedule!r} is not allowed. Give each context with the share of "
            "the run at which it ends, rising to 1, as in 1024@0.1,2048@0.7,3072@1."
        )

    def with_token_tree(self, token_tree: str) -> "Config":
        return type("Config", (type(self),), {"token_tree": token_tree})(**asdict(self))

    def of_topics(self, *topics: str) -> dict[str, Any]:
        return {
            spec.name: getattr(self, spec.name) for spec in fields(self) if spec.metadata["topic"] in topics
        }

    def model_settings(self) -> dict[str, Any]:
        """Return the settings that, with the weights, decide what the model computes."""
        return self.of_topics("shape", "technique", "own")

    def experiment(self) -> dict[str, Any]:
        """Return the settings that decide the result."""
        return {name: value for name, value in asdict(self).items() if name not in self.of_topics("run")}

    def recipe(self) -> dict[str, Any]:
        """Return the fewest settings that repeat this experiment, but for the seed. Records show them."""
        defaults = asdict(Config()) | preset_defaults(self.preset, self.iterations)
        defaults |= {"iterations": None, "seed": self.seed}
        recipe = {name: value for name, value in self.experiment().items() if value != defaults.get(name)}
        return recipe | ({"init_from": Path(self.init_from).resolve().name} if self.init_from else {})

    def idle_settings(self) -> dict[str, str]:
        """Return the settings that have no effect on this run, each with what it would need."""
        own, words = model_definitions(self.model_source), set(re.findall(r"\w+", self.model_source))
        has_gpt = not self.model_source or "GPT" in words or "bese.gpt.model " in self.model_source
        has_our_optimizers = "build_optimizers" not in own or "default_optimizers" in words
        tied = None if self.model_source else self.tie_embeddings
        rules = [
            (self.eval_mode == "ttt", "EVAL_MODE=ttt", [name for name in vars(self) if name[:4] == "ttt_"]),
            (self.quantizer == "gptq", "QUANTIZER=gptq", ["calibration_tokens", "calibration_seconds"]),
            (self.artifact_bytes, "a budget in ARTIFACT_BYTES", ["embed_step"]),
            (
                self.loop_passes > 1,
                "LOOP_PASSES above 1",
                ["loop_first_layer", "loop_last_layer", "loop_start"],
            ),
            (tied is not True, "TIE_EMBEDDINGS=0", ["embed_lr", "head_lr"]),
            (tied is not False, "TIE_EMBEDDINGS=1", ["tied_embed_lr", "tied_embed_init_std"]),
            (self.tree_embedding, "TREE_EMBEDDING=1", ["tree_decay"]),
            (not self.mlp_hidden, "MLP_HIDDEN=0", ["mlp_mult"]),
            (not self.warmdown_frac, "WARMDOWN_FRAC=0", ["warmdown_iters"]),
            (self.muon_momentum_warmup_steps, "MUON_MOMENTUM_WARMUP_STEPS", ["muon_momentum_warmup_start"]),
            (has_gpt, "a MODEL_FILE that reads it", [*self.of_topics("technique"), *GPT_SETTINGS]),
            (has_our_optimizers, "a `build_optimizers` that reads it", [*self.of_topics("optimizer")]),
            ("rate_scale" not in own, "a `rate_scale` that reads it", [*self.of_topics("schedule")]),
        ]
        read = words | set(self.of_topics("own"))
        return {name: need for holds, need, names in rules if not holds for name in names if name not in read}


# ---- Presets: sets of defaults, which the user's own settings override ----

# This takes about 75 seconds on two cores. A larger model would learn less in that time.
SMALL_PRESET = {
    **{"num_layers": 3, "model_dim": 96, "num_heads": 4, "num_kv_heads": 2, "train_seq_len": 128},
    **{"iterations": 750, "max_wallclock_seconds": 0.0, "warmup_steps": 0, "shuffle": True},
    **{"train_batch_tokens": 2048, "micro_batch_tokens": 8192, "val_batch_size": 8192},
    **{"tied_embed_lr": 0.02, "matrix_lr": 0.02, "scalar_lr": 0.02},
    **{"val_loss_every": 0, "train_log_every": 100},
    "keep_float_max_numel": 1024,  # The usual limit would leave so small a model unquantized.
}
# The record also masks documents in training. That gains 0.0004 bits per byte and rules out cuDNN's
# attention, which is faster, so DOCUMENT_MASKS stays off.
RECORD_TECHNIQUES = {
    **{"smear": True, "xsa": True, "attention_gate": True, "mlp_leak": 0.5, "norm_scale": True},
    **{"skip_gates": True, "qk_gain_init": 5.0, "orthogonal_init": True, "loop_start": 0.35},
    **{"matrix_lr": 0.026, "tied_embed_lr": 0.03, "scalar_lr": 0.02, "beta2": 0.99, "muon_row_norm": True},
    **{"muon_weight_decay": 0.095, "embed_weight_decay": 0.085, "scalar_weight_decay": 0.02},
    **{"grad_clip_norm": 0.3, "warmdown_frac": 0.85, "min_lr_scale": 0.1, "val_loss_every": 0},
    **{"quantizer": "gptq", "quant_bits": 6, "embed_bits": 7, "compressor": "ans", "eval_mode": "ttt"},
}
RECORD_PRESET = {
    **RECORD_TECHNIQUES,
    **{"num_layers": 11, "mlp_mult": 4, "rope_dims": 16, "parallel_layers": 3, "train_seq_len": 2048},
    **{"loop_passes": 3, "loop_first_layer": 3, "loop_last_layer": 5, "ema_decay": 0.9965},
    **{"train_batch_tokens": 786432, "micro_batch_tokens": 98304},  # Each of eight GPUs makes one pass.
    **{"muon_momentum": 0.97, "muon_momentum_warmup_start": 0.92, "muon_momentum_warmup_steps": 1500},
    **{"artifact_bytes": -1, "embed_step": 0.6, "calibration_tokens": 768 * 2048},
}
RECORD_SMALL_PRESET = {
    **SMALL_PRESET,
    **RECORD_TECHNIQUES,
    **{"rope_dims": 8, "parallel_layers": 1, "loop_passes": 2, "loop_first_layer": 1, "loop_last_layer": 1},
    **{"ema_decay": 0.97, "calibration_tokens": 32768, "ttt_rank": 16, "ttt_lr": 3e-3},
}
PRESETS: dict[str, dict[str, Any]] = {
    "baseline": {},
    "small": SMALL_PRESET,
    "record": RECORD_PRESET,
    "record-small": RECORD_SMALL_PRESET,
}


def preset_defaults(preset: str, iterations: int | None) -> dict[str, Any]:
    """Return a preset's settings. `iterations` is the user's own, if there is one."""
    defaults = PRESETS.get(preset, {})
    if preset == "small":
        return defaults | {
            "warmdown_iters": (defaults["iterations"] if iterations is None else iterations) // 2
        }
    return defaults


# ---- From what the user typed to a Config ----

# The environment and the flags have these already.
RESERVED_NAMES = {
    "rank",
    "local_rank",
    "world_size",
    "path",
    "home",
    "user",
    "lang",
    "help",
    "plan",
    "rehearse",
}


def make_config(**settings: Any) -> Config:
    """Return the given settings on top of the preset's. Values may be strings, as in the environment."""
    path = str(settings.get("model_file") or "")
    return build_config(config_class(path, read_model_source(path)), settings)


def config_class(path: str, source: str) -> type[Config]:
    """Return Config or, for a model file, a subclass that has the file's text and its SETTINGS."""
    if not source:
        return Config
    with reporting_model_errors(path, source):
        own = dict(model_definitions(source).get("SETTINGS", {}))
    specs = []
    for name, default in own.items():
        if not re.fullmatch("[a-z][a-z0-9_]*", str(name)) or keyword.iskeyword(name):
            raise InputError(f"{path}: SETTINGS has the name {name!r}. Write names like aux_weight.")
        if hasattr(Config, name) or name in RESERVED_NAMES:
            raise InputError(f"{path}: SETTINGS has {name}, but that name is taken. Choose another.")
        if type(default) not in (bool, int, float, str):
            raise InputError(f"{path}: SETTINGS gives {name} {default!r}. Give a bool, int, float or str.")
        specs.append((name, type(default), declare("own", default, "from MODEL_FILE", least=-math.inf)))
    namespace = {"model_source": source}
    return make_dataclass("Config", specs, bases=(Config,), namespace=namespace, frozen=True, kw_only=True)


def build_config(kind: type[Config], settings: dict[str, Any]) -> Config:
    specs = {spec.name: spec for spec in fields(kind)}
    for name in sorted(settings.keys() - specs.keys()):
        nearest = difflib.get_close_matches(name.lower(), specs, n=1, cutoff=0)[0]
        raise InputError(f"{name}: no such setting. The nearest is {nearest}.")
    given = {name: parse_setting(specs[name], value) for name, value in settings.items()}
    given["preset"] = given.get("preset", "auto").strip().lower()
    if given["preset"] == "auto":
        del given["preset"]
    elif given["preset"] not in PRESETS:
        raise InputError(
            f"PRESET={given['preset']!r} is not allowed. It must be one of {', '.join(PRESETS)}."
        )

    device = given.get("device", "auto")
    on_cuda = device == "cuda" or (device == "auto" and torch.cuda.is_available())
    base: dict[str, Any] = {"preset": "baseline" if on_cuda else "small"}
    if given.get("init_from") and Path(given["init_from"]).is_dir():
        base |= _inherited_settings(kind, Path(given["init_from"]))
    base = preset_defaults((base | given)["preset"], given.get("iterations")) | base
    if "warmdown_iters" in given and given["warmdown_iters"] != base.get(
        "warmdown_iters", kind.warmdown_iters
    ):
        base["warmdown_frac"] = 0.0  # The user's way to say it wins over the preset's.
    if given.get("resume") and not (given.get("run_id") or given.get("out_dir")):
        raise InputError("RESUME=1 names no run. Set the RUN_ID or OUT_DIR of the run to continue.")
    run_id = given.get("run_id") or f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    given |= {"run_id": run_id, "out_dir": given.get("out_dir") or f"runs/{run_id}"}
    config = kind(**base | given)

    for name, need in config.idle_settings().items():
        # A run's stored settings may be given whole, so a default value passes. But not a lone TTT_ setting.
        is_lone = name.startswith("ttt_") and "eval_mode" not in given
        if name in given and (is_lone or given[name] not in (specs[name].default, base.get(name))):
            raise InputError(f"{name.upper()} would have no effect: it needs {need}. Add that, or unset it.")
    _refuse_stray_hooks(config)
    if config.ttt_lr * config.ttt_weight_decay >= 1:
        raise InputError(
            f"TTT_LR={config.ttt_lr} times TTT_WEIGHT_DECAY={config.ttt_weight_decay} must be below 1, or "
            "each step would undo the adapters. Lower TTT_LR."
        )
    return config


def _refuse_stray_hooks(config: Config) -> None:
    """Refuse what nothing would use, but was surely meant as a hook: a misspelled one, or a method."""
    source = config.model_source
    absent = {hook.lower(): hook for hook in HOOKS if hook not in model_definitions(source)}
    for function, constant in re.findall(r"^ *def (\w+)|^ *([A-Z_]+) =", source, re.MULTILINE):
        name = function or constant
        meant = difflib.get_close_matches(name.lower(), absent, n=1, cutoff=0.77)
        if meant and len(re.findall(rf"\b{name}\b", source)) == 1:
            raise InputError(
                f"{config.model_file}: nothing would use `{name}`. Define `{absent[meant[0]]}` at the top "
                "level of the file, or remove it."
            )


def _inherited_settings(kind: type[Config], folder: Path) -> dict[str, Any]:
    """Return the preset and the model of the run that INIT_FROM names. Its layers loop from the start."""
    stored, defaults = read_run_record(folder)["settings"], {"preset": "auto"} | kind().model_settings()
    specs = kind.__dataclass_fields__
    inherited = {
        name: parse_setting(specs[name], stored.get(name, value)) for name, value in defaults.items()
    }
    if read_run_record(folder)["tokenizer_file"]:  # The shards' tokenizer may extend that one.
        del inherited["vocab_size"]
    return inherited | {"loop_start": 0.0}


def parse_setting(spec: Field, value: Any) -> Any:
    """Convert what plainly means a value of the setting's type, and refuse anything else."""
    kind: Any = spec.type
    word = str(value).strip().lower()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif (kind is bool or spec.metadata["choices"] == SWITCH) and word in ("0", "1", "false", "true"):
        value = kind(int(word in ("1", "true")))
    elif word in spec.metadata["choices"]:
        value = word
    elif kind is not bool and (isinstance(value, str) or (kind, type(value)) == (float, int)):
        with suppress(ValueError):
            value = kind(value)
    check_setting(spec, value)
    return value


def check_setting(spec: Field, value: Any) -> None:
    kind: Any = spec.type
    least, below, choices = (spec.metadata[key] for key in ("least", "below", "choices"))
    if type(value) is not kind:
        wanted = {bool: "0 or 1", int: "a whole number", float: "a number", str: "text"}[kind]
    elif choices and value not in choices:
        wanted = f"one of {', '.join(map(str, choices))}"
    elif kind is float and not math.isfinite(value):
        wanted = "finite"
    elif kind in (int, float) and not least <= value < below:
        wanted = f"at least {least}" + (f" and below {below}" if below < math.inf else "")
    else:
        return
    raise InputError(f"{spec.name.upper()}={value!r} is not allowed. It must be {wanted}.")


# ---- bese/gpt/kernels.py -------------------------------------------------------------------------
# Two Triton kernels for Hopper GPUs, each wrapped as an operator that `torch.compile` leaves whole.
#
# Both save trips to GPU memory. Their plain twins are in `Attention.heads` and `MLP.forward`, and checks.py
# compares every gradient with those before a run relies on the kernels. To read the model, skip this file.

try:
    import triton.language as tl
    from triton import jit
    from triton.language import constexpr
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError:  # torch for CPUs comes without Triton, and never launches a kernel.
    jit = constexpr = staticmethod

NORM_EPS = torch.finfo(torch.float32).eps
HEAD_KERNEL_TOKENS = 32
MLP_TILE = 128, 256, 64  # rows, columns and depth


@jit
def heads_kernel(  # type: ignore[no-untyped-def]
    qkv, q, k, v, cos, sin, gain, d_qkv, d_gain, tokens, length,
    Q: constexpr, KV: constexpr, SIZE: constexpr, HALF: constexpr,
    BLOCK: constexpr, EPS: constexpr, BACKWARD: constexpr,
):  # fmt: skip
    """Split qkv (tokens, Q + 2 KV, SIZE) into q, k and v. Normalize and rotate q and k, and scale q.

    A program takes BLOCK tokens through all heads. In the backward pass q, k and v hold gradients, and the
    kernel fills d_qkv and its own row of d_gain (programs, Q). cos and sin are (length, HALF).
    """
    token = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    real = token < tokens
    dims = tl.arange(0, SIZE)
    # Dimension j rotates with j + HALF. The hints let the compiler load HALF neighbours at once.
    pair = tl.max_contiguous(tl.multiple_of(dims ^ HALF, HALF), HALF)[None, :]
    angle = token % length * HALF + tl.max_contiguous(tl.multiple_of(dims % HALF, HALF), HALF)[None, :]
    dim = dims[None, :]
    c = tl.where(dim < 2 * HALF, tl.load(cos + angle), 1.0)
    s = tl.load(sin + angle) * tl.where(dim < HALF, 1.0, tl.where(dim < 2 * HALF, -1.0, 0.0))
    for head in tl.static_range(Q + 2 * KV):
        at = (token * (Q + 2 * KV) + head) * SIZE
        if head < Q:
            part = q + (token * Q + head) * SIZE
        elif head < Q + KV:
            part = k + (token * KV + head - Q) * SIZE
        else:
            part = v + (token * KV + head - Q - KV) * SIZE
        if head < Q + KV:
            x = tl.load(qkv + at + dim, real, 0.0).to(tl.float32)
            shrink = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + EPS)
            scale = shrink
            if head < Q:
                scale *= tl.load(gain + head)
            if BACKWARD:
                back = c * tl.load(part + dim, real, 0.0) - s * tl.load(part + pair, real, 0.0)
                overlap = tl.sum(back * x, 1, keep_dims=True) * shrink
                tl.store(d_qkv + at + dim, scale * (back - x * (shrink * overlap / SIZE)), real)
                if head < Q:
                    tl.store(d_gain + tl.program_id(0) * Q + head, tl.sum(overlap))
            else:
                tl.store(part + dim, scale * (c * x + s * tl.load(qkv + at + pair, real, 0.0)), real)
        elif BACKWARD:
            tl.store(d_qkv + at + dim, tl.load(part + dim, real), real)
        else:
            tl.store(part + dim, tl.load(qkv + at + dim, real), real)


def _run_heads_kernel(inputs: tuple, parts: list[Tensor], d_qkv: Tensor | None) -> Tensor:
    qkv, cos, sin, gain = (tensor.contiguous() for tensor in inputs)
    rows, length, kv_heads, size = parts[1].shape
    d_gain = gain.new_empty(-(-rows * length // HEAD_KERNEL_TOKENS), len(gain))
    heads_kernel[(len(d_gain),)](
        qkv, *parts, cos, sin, gain, d_qkv, d_gain, rows * length, length,
        len(gain), kv_heads, size, cos.size(1), HEAD_KERNEL_TOKENS, NORM_EPS, d_qkv is not None,
    )  # fmt: skip
    return d_gain


def _new_heads(qkv: Tensor, cos: Tensor, sin: Tensor, gain: Tensor) -> list[Tensor]:
    rows, length, heads, size = qkv.shape
    kv_heads = (heads - gain.size(0)) // 2
    return [qkv.new_empty(rows, length, count, size) for count in (gain.size(0), kv_heads, kv_heads)]


@custom_op("bese::prepare_heads", mutates_args=())
def prepare_heads(qkv: Tensor, cos: Tensor, sin: Tensor, gain: Tensor) -> list[Tensor]:
    """Turn the projection (batch, time, all heads, head size) into the q, k and v that attention takes."""
    parts = _new_heads(qkv, cos, sin, gain)
    _run_heads_kernel((qkv, cos, sin, gain), parts, None)
    return parts


@custom_op("bese::heads_gradient", mutates_args=())
def heads_gradient(qkv: Tensor, cos: Tensor, sin: Tensor, gain: Tensor, parts: list[Tensor]) -> list[Tensor]:
    d_qkv = qkv.new_empty(qkv.shape)
    d_gain = _run_heads_kernel((qkv, cos, sin, gain), [part.contiguous() for part in parts], d_qkv)
    return [d_qkv, d_gain.sum(0)]


def _heads_backward(ctx: Any, parts: list[Tensor]) -> tuple:
    d_qkv, d_gain = heads_gradient(*ctx.saved_tensors, parts)
    return d_qkv, None, None, d_gain


prepare_heads.register_fake(_new_heads)
heads_gradient.register_fake(lambda qkv, cos, sin, gain, parts: [x.new_empty(x.shape) for x in (qkv, gain)])
prepare_heads.register_autograd(
    _heads_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


@jit
def mlp_kernel(  # type: ignore[no-untyped-def]
    x, w, squares, out, tiles, across, steps,
    ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr, PROGRAMS: constexpr,
    LEAK: constexpr, LAST_BIT: constexpr, BACKWARD: constexpr,
):  # fmt: skip
    """Compute z = x @ w.T tile by tile, and apply the activation before z ever reaches memory.

    The forward pass stores max(z, LEAK z) ** 2. The backward pass multiplies z by the activation's slope,
    which it recovers from those `squares`: the root gives its size, and their last bit holds the old sign.
    """
    for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
        top, left = tile // across * ROWS, tile % across * COLUMNS
        product = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(steps):
            product = tl.dot(x.load([top, step * DEPTH]), w.load([left, step * DEPTH]).T, product)
        # The tile is finished one half at a time, which leaves shared memory for the loads ahead.
        sides = product.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
        for side in tl.static_range(2):
            z = sides[side]
            if BACKWARD:
                square = squares.load([top, left + side * (COLUMNS // 2)]).to(tl.float32)
                z *= 2 * tl.sqrt(square)
                if LEAK > 0:
                    z = tl.where(square.to(tl.int32, bitcast=True) & LAST_BIT != 0, -LEAK * z, z)
            else:
                mark = tl.where(z < 0, LAST_BIT, 0)
                z = tl.maximum(z, LEAK * z)
                z *= z
                if LEAK > 0:  # Round to the nearest number whose last bit is the mark.
                    rounded = (z.to(tl.int32, bitcast=True) + LAST_BIT - mark) & (-2 * LAST_BIT)
                    z = (rounded | mark).to(tl.float32, bitcast=True)
            out.store([top, left + side * (COLUMNS // 2)], z.to(out.dtype))


@custom_op("bese::activated_product", mutates_args=())
def activated_product(x: Tensor, w: Tensor, squares: Tensor | None, leak: float) -> Tensor:
    """Return the activation of x @ w.T or, given the forward pass's `squares`, x @ w.T times its slope."""
    rows, columns, depth = MLP_TILE
    out, backward = x.new_empty(len(x), len(w)), squares is not None
    blocks = [rows, depth], [columns, depth], [rows, columns // 2], [rows, columns // 2]
    tensors = x.contiguous(), w.contiguous(), out if squares is None else squares, out
    programs = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 3
    across = -(-len(w) // columns)
    last_bit = 1 << 16 if x.dtype == torch.bfloat16 else 1  # This is its place within a float32.
    mlp_kernel[(programs,)](
        *map(TensorDescriptor.from_tensor, tensors, blocks), -(-len(x) // rows) * across, across,
        -(-x.size(1) // depth), *MLP_TILE, programs, leak, last_bit, backward,
        num_warps=8, num_stages=3 if backward else 4,
    )  # fmt: skip
    return out


activated_product.register_fake(lambda x, w, squares, leak: x.new_empty(x.size(0), w.size(0)))


class FusedMLP(torch.autograd.Function):
    """This is the whole MLP for x (tokens, width). It keeps one hidden tensor where torch would keep two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, down: Tensor, leak: float) -> Tensor:
        squares = activated_product(x, up, None, leak)
        ctx.leak = leak
        ctx.save_for_backward(x, up, down, squares)
        return squares @ down.T

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        x, up, down, squares = ctx.saved_tensors
        d_hidden = activated_product(d_out, down.T, squares, ctx.leak)
        return d_hidden @ up, d_hidden.T @ x, d_out.T @ squares, None


# ---- bese/gpt/token_tree.py ----------------------------------------------------------------------
# What a model can know of its BPE: each token's parts, and the pairs of ids that the encoder never writes.
#
# A token's right spine is itself, its right part, that part's right part, and so on. The left one is alike.
# bese/tokenizers/token_tree.py describes a tokenizer in a few arrays, which a run's script holds and counts.

MAX_SPINE = 16


def spines(parts: list[int]) -> list[list[int]]:
    """Return each token's spine, given each token's part on that side, or -1."""
    found = [[token] for token in range(len(parts))]
    for spine in found:
        while parts[spine[-1]] >= 0 and len(spine) < MAX_SPINE:
            spine.append(parts[spine[-1]])
    return found


@functools.lru_cache(maxsize=1)
def canonical_mask(token_tree: str) -> np.ndarray:
    """Return (previous id, next id), which is True where the tokenizer can never write that pair.

    While a BPE builds the token a, each token of a's right spine is its last one for a time. So if x on a's
    right spine can merge with y on b's left spine before either is used up, the pair (a, b) never comes out.
    """
    tree = json.loads(token_tree)
    left, right, size = tree["left"], tree["right"], len(tree["left"])
    ranks = [token + offset if left[token] >= 0 else -1 for token, offset in enumerate(tree["rank_offsets"])]

    def tokens_by_edge(parts: list[int]) -> dict[int, np.ndarray]:
        """For each x, list the tokens with x on their spine, each with the rank at which x is used up."""
        found = defaultdict(list)
        for spine in spines(parts):
            for edge, until in zip(spine, [1 << 30, *(ranks[token] for token in spine)], strict=False):
                found[edge].append((spine[0], until))
        return {edge: np.array(entries).T for edge, entries in found.items()}

    @functools.cache
    def symbols(token: int) -> tuple[int, ...]:
        return symbols(left[token]) + symbols(right[token]) if left[token] >= 0 else (token,)

    merges = [(left[token], right[token], ranks[token]) for token in range(size) if left[token] >= 0]
    if tree["any_parts"]:  # SentencePiece joins any two tokens whose texts make a third.
        ids = {symbols(token): token for token in range(size)}
        cuts = (
            (text[:at], text[at:], ranks[token]) for text, token in ids.items() for at in range(len(text))
        )
        merges = [(ids[x], ids[y], rank) for x, y, rank in cuts if x in ids and y in ids]

    # A pair is 1 if some merge would have joined it, and 2 if that merge even crosses the split's pieces.
    conflicts, ending, starting = np.zeros((size, size), np.int8), tokens_by_edge(right), tokens_by_edge(left)
    for x, y, rank in merges:
        if rank > max(ranks[x], ranks[y]):  # Of two merges with one rank, the left one comes first.
            firsts, seconds = ending[x][0, ending[x][1] > rank], starting[y][0, starting[y][1] >= rank]
            conflicts[np.ix_(firsts, seconds)] = 1 + (rank >= tree["crosses_pieces_from"])
    # `needs` gives the conflict that rules a pair out. It is 2 where a piece may end between the two tokens.
    return conflicts >= np.array(tree["needs"], np.int8)[:, tree["start_class"]][tree["end_class"]]


# ---- bese/gpt/model.py ---------------------------------------------------------------------------
# The contract that every model follows, and the GPT. Read `GPT.final_states` first.
#
# With every technique off, the GPT is the challenge's baseline, and with all on it is the record's model. Its
# weights have the names that the challenge's scripts give them.
#
# Weights are float32. Activations take the model's `compute_dtype`, and each weight is cast to it where it is
# used, so the optimizer never loses a small update to bf16's rounding.

UNSCORED = -100  # A target with this value adds no loss. It marks padding, or context in a sliding window.
MASKED = -1000.0  # Added to a logit, this leaves a probability of exactly 0, even in float64.
GATE_INPUTS = 12  # The record's gates read only the first dimensions of the stream.


# ---- The contract. The optimizers, the quantizer and the scorers use nothing else of a model. ----


class Role(enum.Enum):
    """A parameter's role decides its optimizer and the bits with which it is stored."""

    EMBEDDING = "embedding"  # Adam
    HEAD = "head"  # Adam
    ATTENTION = "attention"  # Muon
    MLP = "mlp"  # Muon
    CONTROL = "control"  # Adam. These are gains, gates and scales, and they are stored as floats.


class HookPoint(NamedTuple):
    """GPTQ reads the inputs of such a module, and test-time training adds to its outputs."""

    name: str
    matrix: str  # This names the parameter W if the output is input @ W.T, and is empty otherwise.
    adapts: bool  # Test-time training adds a LoRA adapter from the input to the output.


Hook = Callable[[HookPoint, Tensor, Tensor], Tensor]


def rms_norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, (x.size(-1),), eps=NORM_EPS)


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class TreeSum(nn.Module):
    """This adds to each token's row the rows of its spine, so that rare tokens borrow from common ones."""

    tokens: Tensor
    parts: Tensor
    shares: Tensor

    def __init__(self, config: Config, side: str) -> None:
        super().__init__()
        found = spines(json.loads(config.token_tree)[side])
        entries = [(spine[0], part, depth) for spine in found for depth, part in enumerate(spine) if depth]
        tokens, parts, depths = torch.tensor(entries, dtype=torch.int64).view(-1, 3).T.contiguous()
        for name, values in (
            ("tokens", tokens),
            ("parts", parts),
            ("shares", config.tree_decay ** depths[:, None]),
        ):
            self.register_buffer(name, values, persistent=False)

    def forward(self, matrix: Tensor) -> Tensor:
        return matrix.index_add(0, self.tokens, self.shares * matrix.index_select(0, self.parts))


class Product(nn.Module):
    """This multiplies by a matrix. GPTQ and test-time training attach to its calls."""

    weight: Any  # a parameter, or a property that gives one
    tree: TreeSum | None

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().__call__(x, *args, **kwargs)  # A hook sees only positional arguments.

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, (self.tree(self.weight) if self.tree else self.weight).to(x.dtype))


class Linear(Product, nn.Linear):
    """A matrix with a declared role and no bias. Without `stored`, it is trained but not in the artifact."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        role: Role,
        *,
        zero: bool = False,
        adapts: bool = True,
        stored: bool = True,
    ) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.role, self.stored, self.adapts = role, stored, adapts and stored and role is not Role.CONTROL
        self.tree = None
        if zero:  # A block that starts as the identity needs no learning-rate warm-up.
            nn.init.zeros_(self.weight)


class TiedHead(Product):
    """An output head that multiplies by the embedding's matrix."""

    adapts = True

    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self.tied = (embedding,)  # The tuple keeps torch from listing the matrix under a second name.
        self.tree = None

    @property
    def weight(self) -> Tensor:
        return self.tied[0].weight


class LanguageModel(nn.Module):
    """A model subclasses this, builds its matrices from `Linear`, and writes `logits`."""

    never_next: Tensor  # (previous id, next id), under CANONICAL_MASK

    def __init__(self, config: Config, compute_dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        if (config.canonical_mask or config.tree_embedding) and not config.token_tree:
            raise InputError(
                "this model needs its tokenizer's merges. Use `train`, or a loaded run's `config`."
            )
        if config.canonical_mask:
            self.register_buffer(
                "never_next", torch.from_numpy(canonical_mask(config.token_tree)), persistent=False
            )
        self.config, self.compute_dtype = config, compute_dtype
        # The share of the training that is done. Under torch.compile it is a tensor, so one graph serves all.
        self.progress: float | Tensor = 1.0
        self.fused = False  # Training turns this on once GPT's kernels have passed their check.

    def logits(self, ids: Tensor) -> Tensor:
        """Map ids (batch, time) to logits (batch, time, vocabulary). No position may see a later id."""
        raise NotImplementedError

    def masked(self, logits: Tensor, ids: Tensor) -> Tensor:
        """Under CANONICAL_MASK, rule out what cannot follow each id. `logits` are those of the last `ids`."""
        if not self.config.canonical_mask:
            return logits
        return logits.add(self.never_next[ids[:, -logits.size(1) :]], alpha=MASKED)

    def predict(self, ids: Tensor, last: int = 0, cache: dict[str, Any] | None = None) -> Tensor:
        """Return the logits of the `last` positions, or of all if that is 0.

        A `cache` starts as an empty dict. Each later call with it gives one more id for each row. GPT then
        reuses its keys and values, and other models compute everything again.
        """
        count = last or ids.size(1)
        if cache is not None:
            ids = cache["ids"] = torch.cat((cache["ids"], ids), dim=1) if cache else ids
        return self.masked(at_least_float32(self.logits(ids)[:, -count:]), ids)

    def losses(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Return each target's loss in nats, as (batch, time)."""
        return token_losses(self.masked(self.logits(ids), ids), targets)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Return the summed loss of the targets. Scores are made of these sums."""
        logits = self.masked(at_least_float32(self.logits(ids)), ids).flatten(0, 1)
        return functional.cross_entropy(logits, targets.flatten(), ignore_index=UNSCORED, reduction="sum")

    def training_loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Return the summed loss that training lowers. A model may add terms, or take a faster path."""
        return self.forward(ids, targets)

    def roles(self) -> dict[str, Role]:
        """Return each parameter's role. A parameter of no `Linear` and no embedding is a control."""
        declared = {}
        for module in self.modules():
            if isinstance(module, Linear):
                declared[module.weight] = module.role
            elif isinstance(module, nn.Embedding):
                declared[module.weight] = Role.EMBEDDING
        return {name: declared.get(weights, Role.CONTROL) for name, weights in self.named_parameters()}

    def stored_weights(self) -> dict[str, Tensor]:
        """Return the weights that go into the artifact."""
        unstored = {
            layer.weight for layer in self.modules() if isinstance(layer, Linear) and not layer.stored
        }
        return {
            name: weights.detach() for name, weights in self.named_parameters() if weights not in unstored
        }

    def count_parameters(self) -> int:
        return sum(weights.numel() for weights in self.stored_weights().values())

    def load_stored_weights(self, weights: dict[str, Tensor]) -> None:
        """Load what an artifact holds. The other matrices become zero, so that no score can gain by them."""
        stored = self.stored_weights()
        zeros = {
            name: torch.zeros_like(matrix) for name, matrix in self.state_dict().items() if name not in stored
        }
        self.load_state_dict(weights | zeros)

    def hook_points(self) -> dict[nn.Module, HookPoint]:
        """Return each module that applies a quantized matrix, or that sets `adapts = True`."""
        roles = self.roles()
        names = {
            self.get_parameter(name): name
            for name in self.stored_weights()
            if roles[name] is not Role.CONTROL
        }
        found = {}
        for name, module in self.named_modules():
            matrix = names.get(module.weight, "") if isinstance(module, Product) else ""
            point = HookPoint(name, matrix, getattr(module, "adapts", False))
            if point.matrix or point.adapts:
                found[module] = point
        return found

    @contextmanager
    def hooked(self, hook: Hook) -> Iterator[None]:
        """Replace each hook point's output y with `hook(point, x, y)`, where x is its input."""
        # With `with_kwargs`, torch 2.9 would compile anew for each batch of test-time training.
        with ExitStack() as hooks:
            for module, point in self.hook_points().items():
                hooks.enter_context(module.register_forward_hook(partial(_call_hook, hook, point)))
            yield


def _call_hook(hook: Hook, point: HookPoint, module: nn.Module, inputs: tuple, y: Tensor) -> Tensor:
    if not inputs:
        raise InputError(f"the model gives {point.name} its input by keyword. Give it by position.")
    return hook(point, inputs[0], y)


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    rows = at_least_float32(logits).flatten(0, 1)
    losses = functional.cross_entropy(rows, targets.flatten(), ignore_index=UNSCORED, reduction="none")
    return losses.view_as(targets)


# ---- The GPT ----


class PassState(NamedTuple):
    """All the layers of one forward pass share these rotary angles, this mask and this cache."""

    cos: Tensor  # (time, rotated dimensions / 2)
    sin: Tensor
    mask: Tensor | BlockMask | None = None  # None is plain causal attention.
    kv_cache: list[tuple[Tensor, int]] | None = None  # Each layer visit has keys and values, and their count.
    fused: bool = False  # The layers call the Triton kernels.


def rotary_tables(config: Config, positions: int, device: torch.device | None = None) -> Tensor:
    """Return the cosines and the sines. They are never computed in bf16, which would be off by radians."""
    size = config.rope_dims or config.model_dim // config.num_heads
    frequencies = config.rope_base ** (-torch.arange(0, size, 2, device=device) / size)
    angles = torch.outer(torch.arange(positions, device=device), frequencies)
    return torch.stack((angles.cos(), angles.sin()))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn the pair of halves (a, b) at the start of each head into (a cos + b sin, b cos - a sin)."""
    half = cos.size(-1)
    a, b, rest = x.split((half, half, x.size(-1) - 2 * half), dim=-1)
    cos, sin = cos[:, None].to(x.dtype), sin[:, None].to(x.dtype)
    return torch.cat((a * cos + b * sin, b * cos - a * sin, rest), dim=-1)


def document_mask(starts: Tensor, sparse: bool) -> Tensor | BlockMask:
    """Let a position see only its own document. `starts` (batch, time) is true at each BOS."""
    documents = starts.cumsum(1)
    rows, length = documents.shape

    def sees(row: Tensor, head: Any, query: Tensor, key: Tensor) -> Tensor:
        return (documents[row, query] == documents[row, key]) & (key <= query)

    if sparse:  # FlexAttention skips the blocks that are masked whole.
        return create_block_mask(sees, rows, None, length, length, device=starts.device)
    return (documents[:, None, :, None] == documents[:, None, None, :]).tril()


def extend_cache(kv_cache: list[tuple[Tensor, int]], k: Tensor, v: Tensor) -> Tensor:
    """Add this layer visit's new keys and values to the cache, and return all of its keys and values."""
    # The list is a queue. Each visit takes its entry from the front and returns it to the back.
    store, start = kv_cache.pop(0)
    new, end = torch.stack((k, v)), start + k.size(2)
    if not start or end > store.size(3):  # Spare room saves copying the whole store for every token.
        store = functional.pad(store[:, :, :, :start] if start else new, (0, 0, 0, 64))
    store[:, :, :, start:end] = new
    kv_cache.append((store, end))
    return store[:, :, :, :end]


def attend(q: Tensor, k: Tensor, v: Tensor, state: PassState) -> Tensor:
    """Attend with queries, keys and values of the shape (batch, time, heads, head size)."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if state.kv_cache is not None:
        k, v = extend_cache(state.kv_cache, k, v)
    if state.mask is None:
        causal = state.kv_cache is None or q.size(2) > 1  # One new query sees every cached key.
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    elif isinstance(state.mask, Tensor):  # The GPU's kernel for masks cannot share key heads.
        k, v = (part.repeat_interleave(q.size(1) // part.size(1), dim=1) for part in (k, v))
        y = functional.scaled_dot_product_attention(q, k, v, state.mask)
    else:
        y = flex_attention(q, k, v, block_mask=state.mask, enable_gqa=True)
    return y.transpose(1, 2)


def exclude_own_value(y: Tensor, v: Tensor) -> Tensor:
    """Remove from each head's output the part that points along its own position's value (XSA).

    The residual stream already carries the token itself, so attention is left to fetch only context.
    """
    grouped, direction = y.unflatten(2, (v.size(2), -1)), functional.normalize(v, dim=-1)[:, :, :, None]
    return (grouped - (grouped * direction).sum(-1, keepdim=True) * direction).flatten(2, 3)


class Attention(nn.Module):
    adapts = True  # Test-time training puts an adapter around this whole module.

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.xsa = config.model_dim, config.xsa
        self.head_dim = width // config.num_heads
        self.c_q = Linear(width, width, Role.ATTENTION)
        self.c_k = Linear(width, config.num_kv_heads * self.head_dim, Role.ATTENTION)
        self.c_v = Linear(width, config.num_kv_heads * self.head_dim, Role.ATTENTION)
        self.proj = Linear(width, width, Role.ATTENTION, zero=True, adapts=False)
        self.q_gain = nn.Parameter(torch.full((config.num_heads,), config.qk_gain_init))
        gate = torch.zeros(config.num_heads, min(GATE_INPUTS, width))
        self.attn_gate_w = nn.Parameter(gate) if config.attention_gate else None

    def forward(self, x: Tensor, state: PassState, scale: Tensor | None = None) -> Tensor:
        """Map x (batch, time, width) to the same shape, times `scale` if there is one."""
        q, k, v = self.heads(x, state)
        y = attend(q, k, v, state)  # (batch, time, heads, head size)
        if self.xsa:
            y = exclude_own_value(y, v)
        if self.attn_gate_w is not None:
            gates = functional.linear(x[..., :GATE_INPUTS], (0.5 * self.attn_gate_w).to(x.dtype))
            y = y * gates.sigmoid()[..., None]
        y = y.flatten(2).to(x.dtype)
        if scale is None:
            return self.proj(y)
        # Folded into the weights, the scale needs no saved activation.
        return functional.linear(y, (scale[:, None] * self.proj.weight).to(x.dtype))

    def heads(self, x: Tensor, state: PassState) -> Sequence[Tensor]:
        """Return q, k and v, each (batch, time, heads, head size). q and k are normalized and rotated."""
        if state.fused:  # One product and one kernel do the same as the lines below.
            matrices = torch.cat((self.c_q.weight, self.c_k.weight, self.c_v.weight))
            qkv = functional.linear(x, matrices.to(x.dtype)).unflatten(-1, (-1, self.head_dim))
            return prepare_heads(qkv, state.cos, state.sin, self.q_gain)
        q, k, v = (layer(x).unflatten(-1, (-1, self.head_dim)) for layer in (self.c_q, self.c_k, self.c_v))
        if not x.is_cuda:  # The CPU's attention kernel is several times slower in bf16.
            q, k, v = at_least_float32(q), at_least_float32(k), at_least_float32(v)
        q = rotate(rms_norm(q), state.cos, state.sin) * self.q_gain.to(q.dtype)[:, None]
        return q, rotate(rms_norm(k), state.cos, state.sin), v


class MLP(nn.Module):
    adapts = True

    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, self.leak = config.mlp_hidden or config.mlp_mult * config.model_dim, config.mlp_leak
        self.fc = Linear(config.model_dim, hidden, Role.MLP, adapts=False)
        self.proj = Linear(hidden, config.model_dim, Role.MLP, zero=True, adapts=False)

    def forward(self, x: Tensor, scale: Tensor | None = None) -> Tensor:
        if scale is not None:  # This is the same times `scale`, with the activation inside the first product.
            up, down = self.fc.weight.to(x.dtype), (scale[:, None] * self.proj.weight).to(x.dtype)
            return FusedMLP.apply(x.flatten(0, 1), up, down, self.leak).view_as(x)
        hidden = functional.leaky_relu(self.fc(x), self.leak) if self.leak else self.fc(x).relu()
        return self.proj(hidden * hidden)


class Block(nn.Module):
    """One layer. Its `update` methods return what attention and the MLP add to the residual stream."""

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        width = config.model_dim
        self.attn = Attention(config)
        self.mlp = MLP(config)
        self.attn_scale = nn.Parameter(torch.ones(width))
        self.mlp_scale = nn.Parameter(torch.ones(width))
        self.resid_mix = nn.Parameter(torch.stack((torch.ones(width), torch.zeros(width))))
        self.norm_scale = (layer + 1) ** -0.5 if config.norm_scale else 1.0

    def mix(self, x: Tensor, embedded: Tensor) -> Tensor:
        shares = self.resid_mix.to(x.dtype)
        return shares[0] * x + shares[1] * embedded

    def attention_update(self, x: Tensor, state: PassState) -> Tensor:
        if state.fused:
            return self.attn(self._norm(x), state, self.attn_scale)
        return self.attn_scale.to(x.dtype) * self.attn(self._norm(x), state)

    def mlp_update(self, x: Tensor, state: PassState) -> Tensor:
        if state.fused:
            return self.mlp(self._norm(x), self.mlp_scale)
        return self.mlp_scale.to(x.dtype) * self.mlp(self._norm(x))

    def _norm(self, x: Tensor) -> Tensor:
        return rms_norm(x) if self.norm_scale == 1 else self.norm_scale * rms_norm(x)


def layer_visits(config: Config, looped: bool) -> list[int]:
    """Return the layers in the order in which they run. Each time that a layer runs is one "visit".

    A loop visits some layers several times, which adds depth without adding parameters.
    """
    layers = list(range(config.num_layers))
    first, end = config.loop_first_layer, config.loop_last_layer + 1
    return layers[:first] + layers[first:end] * (config.loop_passes if looped else 1) + layers[end:]


class GPT(LanguageModel):
    """A transformer with U-Net skips: the first half's outputs are added, in reverse order, to the second."""

    blocks: Any  # It is a list of Blocks, which nn.ModuleList cannot tell a type checker.
    rotary: Tensor

    def __init__(self, config: Config, compute_dtype: torch.dtype = torch.float32) -> None:
        super().__init__(config, compute_dtype)
        self.looped = True  # Training turns this off until LOOP_START.
        width, layers = config.model_dim, config.num_layers
        skips = len(layer_visits(config, looped=True)) // 2
        self.tok_emb = nn.Embedding(config.vocab_size, width)
        self.skip_weights = nn.Parameter(torch.ones(skips, width))
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(layers))
        self.lm_head: TiedHead | Linear
        if config.tie_embeddings:
            nn.init.normal_(self.tok_emb.weight, std=config.tied_embed_init_std)
            self.lm_head = TiedHead(self.tok_emb)
        else:
            self.lm_head = Linear(width, config.vocab_size, Role.HEAD, zero=True)
        if (
            config.tree_embedding
        ):  # What follows a token depends on its end, and what predicts it on its start.
            self.input_tree, self.lm_head.tree = TreeSum(config, "right"), TreeSum(config, "left")
        if config.smear:
            self.smear_gate = Linear(min(GATE_INPUTS, width), 1, Role.CONTROL, zero=True)
            self.smear_lambda = nn.Parameter(torch.zeros(1))
        if config.skip_gates:
            self.skip_gates = nn.Parameter(torch.zeros(skips, width))
        if config.parallel_layers:  # The record keeps a row for every layer, though only the last use theirs.
            self.parallel_post_lambdas = nn.Parameter(torch.ones(layers, 2, 2))
            self.parallel_resid_lambdas = nn.Parameter(torch.full((layers, 2), 1.1))
        if config.orthogonal_init:
            for block in self.blocks:
                for matrix in block.attn.c_q, block.attn.c_k, block.attn.c_v, block.mlp.fc:
                    nn.init.orthogonal_(matrix.weight)
        self.register_buffer("rotary", rotary_tables(config, config.max_seq_len), persistent=False)

    def logits(self, ids: Tensor) -> Tensor:
        return self.head(self.final_states(ids))

    def predict(self, ids: Tensor, last: int = 0, cache: dict[str, Any] | None = None) -> Tensor:
        if type(self) is not GPT:  # A subclass may look back in ways that the cache does not cover.
            return super().predict(ids, last, cache)
        return self.masked(self.head(self.final_states(ids, cache)[:, -last:]), ids)

    def training_loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        if not self.fused:
            return self.forward(ids, targets)
        return token_losses(self.masked(self.head(self.final_states(ids, fused=True)), ids), targets).sum()

    def final_states(self, ids: Tensor, cache: dict[str, Any] | None = None, fused: bool = False) -> Tensor:
        """Run the layers, and return the residual stream (batch, time, width) that the head reads."""
        visits = layer_visits(self.config, self.looped)
        half, first_parallel = len(visits) // 2, self.config.num_layers - self.config.parallel_layers
        state = self._pass_state(ids, cache, len(visits), fused)
        x = embedded = self._embed(ids, cache)  # (batch, time, width)
        mlp_stream = None  # In the parallel layers, x is attention's stream and this is the MLP's.
        skips: list[Tensor] = []
        for visit, layer in enumerate(visits):
            block = self.blocks[layer]
            if layer == first_parallel:
                mlp_stream = x
            if visit >= half and skips:
                x = self._add_skip(x, skips.pop(), visit - half)
            if mlp_stream is None:
                x = block.mix(x, embedded)
                x = x + block.attention_update(x, state)
                x = x + block.mlp_update(x, state)
            else:
                x, mlp_stream = self._parallel_layer(layer, x, mlp_stream, embedded, state)
            if visit < half:
                skips.append(x)
        return x if mlp_stream is None else (x + mlp_stream) / 2

    def _pass_state(self, ids: Tensor, cache: dict[str, Any] | None, visits: int, fused: bool) -> PassState:
        seen, kv_cache = ids, None
        if cache is not None:
            seen = cache["ids"] = torch.cat((cache.get("ids", ids[:, :0]), ids), dim=1)
            kv_cache = cache.setdefault("kv", [(torch.empty(0), 0)] * visits)
        start, end = seen.size(1) - ids.size(1), seen.size(1)
        tables = self.rotary if end <= self.rotary.size(1) else rotary_tables(self.config, end, ids.device)
        mask: Any = None
        if self.config.document_masks:
            mask = document_mask(seen == self.config.bos_id, sparse=fused and ids.is_cuda)
            mask = mask[:, :, start:] if start else mask
        return PassState(tables[0, start:end], tables[1, start:end], mask, kv_cache, fused)

    def _embed(self, ids: Tensor, cache: dict[str, Any] | None) -> Tensor:
        embed: Callable[[Tensor], Tensor] = self.tok_emb
        if self.config.tree_embedding:
            embed = partial(functional.embedding, weight=self.input_tree(self.tok_emb.weight))
        embedded = embed(ids)
        if self.config.smear:
            # Each token gets a share of the embedding before it, unless it starts a document.
            if cache and cache["ids"].size(1) > ids.size(1):
                previous = embed(cache["ids"][:, -2:-1])
            else:
                previous = functional.pad(embedded[:, :-1], (0, 0, 1, 0))
            gate = self.smear_lambda * self.smear_gate(embedded[..., :GATE_INPUTS]).sigmoid()
            embedded = embedded + gate * (ids != self.config.bos_id)[..., None] * previous
        return rms_norm(embedded).to(self.compute_dtype)

    def _add_skip(self, x: Tensor, skipped: Tensor, row: int) -> Tensor:
        skipped = self.skip_weights[row].to(x.dtype) * skipped
        if not self.config.skip_gates:
            return x + skipped
        return torch.lerp(skipped, x, self.skip_gates[row].sigmoid().to(x.dtype))

    def _parallel_layer(
        self, layer: int, attention_stream: Tensor, mlp_stream: Tensor, embedded: Tensor, state: PassState
    ) -> tuple[Tensor, Tensor]:
        """Attention and the MLP each read their own stream, and both write to both."""
        block = self.blocks[layer]
        attended = block.attention_update(block.mix(attention_stream, embedded), state)
        fed = block.mlp_update(mlp_stream, state)
        keep = self.parallel_resid_lambdas[layer].to(fed.dtype)
        post = self.parallel_post_lambdas[layer].to(fed.dtype)
        return (
            keep[0] * attention_stream + post[0, 0] * attended + post[1, 0] * fed,
            keep[1] * mlp_stream + post[0, 1] * attended + post[1, 1] * fed,
        )

    def head(self, states: Tensor) -> Tensor:
        """Map (batch, time, width) to the logits, (batch, time, vocabulary)."""
        cap = self.config.logit_softcap
        return cap * torch.tanh(at_least_float32(self.lm_head(rms_norm(states))) / cap)


# ---- Building a run's model ----


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, and put their states back afterwards."""
    on_cuda, states = torch.cuda.is_initialized(), (random.getstate(), np.random.get_state())
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if on_cuda else []):
        torch.default_generator.manual_seed(seed)
        if on_cuda:
            torch.cuda.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def build_model(config: Config, dtype: torch.dtype = torch.float32) -> LanguageModel:
    """Return a new GPT, or the `Model` of MODEL_FILE, on the CPU. Its weights depend only on the seed."""
    source = config.model_source or read_model_source(config.model_file)
    with seeded(config.seed), reporting_model_errors(config.model_file, source):
        if not source:
            return GPT(config, dtype).eval()
        kind = model_definitions(source).get("Model")
        if not (isinstance(kind, type) and issubclass(kind, LanguageModel)):
            raise InputError(
                f"{config.model_file}: it has no `class Model(LanguageModel)`. Define that class."
            )
        model = kind(config).eval()
        model.compute_dtype = dtype
        if breach := _breach_of_contract(model):
            raise InputError(f"{config.model_file}: {breach}")
        return model


@torch.no_grad()
def _breach_of_contract(model: LanguageModel) -> str:
    """Return the first rule that the model breaks, with its remedy, or "" if it keeps them all."""
    for method in "forward", "losses", "predict", "__call__":
        if getattr(type(model), method) not in (getattr(LanguageModel, method), getattr(GPT, method)):
            return f"Model overrides `{method}`, which the scorers own. Write `logits` instead."
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and not isinstance(module, Linear):
            return f"{name} has no role. Use `Linear(inputs, outputs, role)` from bese.gpt."
    roles = model.roles()
    if strays := model.state_dict().keys() - roles.keys():
        return (
            f"{min(strays)} is a buffer, or a parameter's second name. Make it a parameter, register it with "
            "persistent=False, or share the embedding through `TiedHead`."
        )
    for name, weights in model.named_parameters():
        if weights.dtype != torch.get_default_dtype() or (
            roles[name] is not Role.CONTROL and weights.ndim != 2
        ):
            return f"{name} must be float32, and a matrix unless it is a control. Change it."
    if not roles:
        return "Model has no parameters, so there is nothing to train. Add some."
    length, used = min(3, model.config.train_seq_len), []
    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, Linear) and not layer.stored:
                hooks.enter_context(layer.register_forward_hook(lambda *_, name=name: used.append(name)))
        shape = tuple(model.logits(torch.zeros(2, length, dtype=torch.int64)).shape)
    if used:
        return (
            f"`logits` calls {used[0]}, which has stored=False. Call it only in `training_loss`, or store it."
        )
    if shape != (2, length, model.config.vocab_size):
        return f"`logits` gave the shape {shape}. Return (batch, time, config.vocab_size)."
    return ""


# ---- bese/gpt/runtime.py -------------------------------------------------------------------------
# Choose the device and the precision, and find this process's place among the ranks.

FASTEST_ATTENTION_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
MAX_GRAPHS = 64  # Each form of a function is compiled apart, and torch's own limit is 8.


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype
    compiles: bool = False
    rank: int = 0
    ranks: int = 1

    @property
    def on_cuda(self) -> bool:
        return self.device.type == "cuda"

    def describe(self) -> str:
        if self.on_cuda:
            return f"{self.ranks}x {torch.cuda.get_device_name(self.device)}"
        return f"CPU, {self.ranks * torch.get_num_threads()} thread(s)"

    def compiled(self, function: Any) -> Any:
        """Compile the function if the run compiles. A graph break is an error, not a silent loss of speed."""
        return torch.compile(function, dynamic=False, fullgraph=True) if self.compiles else function

    def from_first_rank(self, value: Any) -> Any:
        """Return rank 0's `value` on every rank."""
        values = [value]
        if self.ranks > 1:
            distributed.broadcast_object_list(values, src=0)
        return values[0]

    def sum_over_ranks(self, tensor: Tensor) -> None:
        if self.ranks > 1:
            distributed.all_reduce(tensor)

    def pinned(self, tensor: Tensor) -> Tensor:
        """Return the tensor in pinned memory, which is copied to the GPU while the host goes on."""
        if not self.on_cuda:
            return tensor
        with torch.cuda.device(self.device):  # A new thread would otherwise open a context on GPU 0.
            return tensor.pin_memory()

    def forget_peak_memory(self) -> None:
        if self.on_cuda:
            torch.cuda.reset_peak_memory_stats()

    def wait_for_device(self) -> None:
        if self.on_cuda:
            torch.cuda.synchronize(self.device)


def cudnn_attention(wanted: bool) -> AbstractContextManager:
    """Prefer cuDNN's attention. It is the fastest on an H100, but is slow to plan each new shape."""
    return sdpa_kernel(FASTEST_ATTENTION_FIRST, set_priority=True) if wanted else nullcontext()


def choose_runtime(config: Config, rank: int = 0, ranks: int = 1, local_rank: int = 0) -> Runtime:
    if config.threads:
        torch.set_num_threads(config.threads)
    on_cuda = config.device == "cuda" or (config.device == "auto" and torch.cuda.is_available())
    device = _claim_gpu(local_rank) if on_cuda else torch.device("cpu")
    bf16 = config.precision == "bf16" or (config.precision == "auto" and _has_native_bf16(device))
    if on_cuda:
        torch.backends.cuda.enable_cudnn_sdp(False)  # `cudnn_attention` allows it where the shapes are fixed.
        torch.set_float32_matmul_precision("high")  # TF32
    compiles = on_cuda if config.compile == "auto" else config.compile == "1"
    if compiles:
        torch.compiler.reset()  # Earlier runs in this process would use up torch's limit on recompilations.
        torch._dynamo.config.recompile_limit = MAX_GRAPHS
    return Runtime(device, torch.bfloat16 if bf16 else torch.float32, compiles, rank, ranks)


@contextmanager
def join_ranks(config: Config) -> Iterator[Runtime]:
    """Join the other processes if torchrun started this one."""
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
    place = [int(os.environ[name]) for name in names] if all(name in os.environ for name in names) else []
    runtime = choose_runtime(config, *place)
    if runtime.ranks == 1:
        yield runtime
        return
    # Adam imports this anyway. Imported later, its default arguments would keep the group's threads alive
    # until exit, where they can abort the process.
    importlib.import_module("torch._dynamo")
    if runtime.on_cuda:
        distributed.init_process_group("nccl", device_id=runtime.device)
    else:
        distributed.init_process_group("gloo")
    yield runtime
    # This is reached only after success. A rank that failed must exit, so that torchrun stops the others.
    distributed.destroy_process_group()


def require_suitable_machine(config: Config) -> None:
    """Refuse to train on the CPU in place of the GPUs that the run was meant for."""
    if config.device == "auto":
        require_working_driver()
        if config.preset == "record" and not torch.cuda.is_available():
            raise InputError(
                f"PRESET=record needs a GPU, and torch {torch.__version__} sees none. Check the driver and "
                "torch's build. On a CPU, use PRESET=record-small, or set DEVICE=cpu."
            )


def require_working_driver() -> None:
    """Refuse GPUs that torch can count but not use. It would otherwise train on the CPU in silence."""
    with warnings.catch_warnings(action="ignore"):  # The error below says the same.
        if not torch.cuda.device_count() or torch.cuda.is_available():
            return
    cause = "it finds no usable driver"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).split(". ")[0]
    raise InputError(
        f"torch {torch.__version__} cannot use this machine's {torch.cuda.device_count()} GPUs: {cause}. It "
        f"needs an NVIDIA driver for CUDA {torch.version.cuda}. Update the driver, install a torch that is "
        "built for the CUDA version that nvidia-smi shows, or set DEVICE=cpu."
    )


def _claim_gpu(index: int) -> torch.device:
    require_working_driver()
    if index >= torch.cuda.device_count():
        raise InputError(
            f"DEVICE=cuda needs GPU {index}, but torch sees {torch.cuda.device_count()} GPUs. "
            "Check the driver and torch's build, start at most one process a GPU, or set DEVICE=cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _has_native_bf16(device: torch.device) -> bool:
    """Return True if the hardware has bf16. Emulated bf16 works too, but is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # These functions are private, so they may go away.
    probes = "_is_avx512_bf16_supported", "_is_amx_tile_supported"
    return any(getattr(torch.cpu, probe, lambda: False)() for probe in probes)


# ---- bese/gpt/optim.py ---------------------------------------------------------------------------
# One step of training: the optimizers, the schedule that they follow, and the average of the weights.

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Muon's published coefficients


def orthogonalize(matrices: Tensor, steps: int) -> Tensor:
    """Push every singular value of each matrix in a stack (count, rows, columns) towards one.

    Each step applies a*s + b*s**3 + c*s**5 to the singular values s, and leaves the singular vectors alone.
    """
    a, b, c = NEWTON_SCHULZ
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices  # The Gram matrix of the short side is the cheap one.
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """Muon (Keller Jordan and others, 2024): momentum whose update is made nearly orthogonal.

    Matrices of one shape are updated as one stack, and each rank orthogonalizes its share of the stack.
    Every rank keeps all the momentum. That is cheap, and lets a checkpoint resume on any number of ranks.
    """

    def __init__(
        self,
        matrices: Iterable[Tensor],
        lr: float,
        momentum: float = 0.95,
        *,
        steps: int = 5,
        weight_decay: float = 0.0,
        row_norm: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for matrix in matrices:
            by_shape.setdefault(matrix.shape, []).append(matrix)
        groups = [{"params": same_shape} for same_shape in by_shape.values()]
        super().__init__(groups, {"lr": lr, "momentum": momentum})
        self.steps, self.weight_decay, self.row_norm, self.dtype = steps, weight_decay, row_norm, dtype
        self.momentum_at: Callable[[int], float] | None = None  # If set, it gives each step's momentum.

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            matrices, momentum = group["params"], group["momentum"]
            gradients = torch.stack([matrix.grad for matrix in matrices])
            state = self.state[matrices[0]]
            if not state:
                state["velocity"] = torch.zeros_like(gradients)
            velocity = state["velocity"].mul_(momentum).add_(gradients)
            updates = self._orthogonalize_shared(gradients.add_(velocity, alpha=momentum))  # Nesterov
            rows, columns = matrices[0].shape
            rate = group["lr"] * max(1, rows / columns) ** 0.5
            if self.weight_decay:
                torch._foreach_mul_(matrices, 1 - self.weight_decay * group["lr"])
            torch._foreach_add_(matrices, updates.unbind(), alpha=-rate)

    def _orthogonalize_shared(self, stack: Tensor) -> Tensor:
        rank, ranks = (
            (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
        )
        share = -(-len(stack) // ranks)
        mine = stack[rank * share : (rank + 1) * share]
        if self.row_norm:  # Rows of equal length give Newton-Schulz a better conditioned start.
            mine = functional.normalize(mine, dim=2, eps=1e-7)
        result = orthogonalize(mine.to(self.dtype), self.steps)
        if ranks > 1:
            padded = result.new_zeros(share, *stack.shape[1:])
            padded[: len(result)] = result
            result = result.new_empty(ranks * share, *stack.shape[1:])
            distributed.all_gather(list(result.split(share)), padded)
        # With the weights' own type and layout, one kernel updates all the matrices.
        return result[: len(stack)].contiguous().float()


def default_optimizers(
    model: LanguageModel, config: Config, without: Iterable[Tensor] = ()
) -> list[torch.optim.Optimizer]:
    """Give each parameter, but those in `without`, the optimizer and the rate that its role calls for."""
    roles, others = model.roles(), set(without)

    def having(*wanted: Role) -> list[Tensor]:
        named = ((name, weights) for name, weights in model.named_parameters() if weights not in others)
        return [weights for name, weights in named if roles[name] in wanted and weights.requires_grad]

    # An embedding that is also the head needs a far lower rate, whatever other heads the model has.
    has_own_head = any(roles[name] is Role.HEAD for name in model.stored_weights())
    tied = not has_own_head or any(isinstance(module, TiedHead) for module in model.modules())
    embed_lr = config.tied_embed_lr if tied else config.embed_lr
    groups = [
        {"params": having(Role.EMBEDDING), "lr": embed_lr, "weight_decay": config.embed_weight_decay},
        {"params": having(Role.CONTROL), "lr": config.scalar_lr, "weight_decay": config.scalar_weight_decay},
        {"params": having(Role.HEAD), "lr": config.head_lr, "weight_decay": config.embed_weight_decay},
    ]
    optimizers: list[torch.optim.Optimizer] = []
    if groups := [group for group in groups if group["params"]]:
        betas = config.beta1, config.beta2
        optimizers.append(torch.optim.AdamW(groups, betas=betas, eps=config.adam_eps, fused=True))
    if matrices := having(Role.ATTENTION, Role.MLP):
        muon = Muon(
            matrices,
            config.matrix_lr,
            steps=config.muon_backend_steps,
            weight_decay=config.muon_weight_decay,
            row_norm=config.muon_row_norm,
            dtype=model.compute_dtype,
        )
        muon.momentum_at = partial(muon_momentum, config)
        optimizers.append(muon)
    return optimizers


class WeightAverage:
    """An exponential moving average of the weights (EMA). It smooths out the noise of the last steps.

    Like Adam's moments, it is divided by the `mass` that its steps have brought, so the first weights, which
    are random, have no share in it.
    """

    def __init__(self, model: LanguageModel, decay: float) -> None:
        self.decay, self.mass, self.current = decay, 0.0, model.state_dict()
        self.averaged = {name: weights.clone() for name, weights in self.current.items()}

    def step(self) -> None:
        self.mass += (1 - self.decay) * (1 - self.mass)
        share = (1 - self.decay) / self.mass
        torch._foreach_lerp_(list(self.averaged.values()), list(self.current.values()), share)

    def state_dict(self) -> dict[str, Tensor]:
        return self.averaged


# ---- The schedule: all that changes in the course of a run ----


class Schedule(NamedTuple):
    """What one step does."""

    progress: float  # The share of the run that is done.
    rate_scale: float  # The factor on every learning rate.
    looped: bool
    seq_len: int


def time_budget(config: Config) -> float:
    """Return the seconds that the steps may take, or 0 if there is no cap. Calibration needs some too."""
    cap = config.max_wallclock_seconds
    return cap - min(config.calibration_seconds, cap / 10) if config.quantizer == "gptq" else cap


def schedule_of(config: Config, step: int, step_seconds: float = 0.0) -> Schedule:
    """Follow the step count or the clock, whichever is further along. `step_seconds` is the mean so far."""
    progress, steps_left = step / max(1, config.iterations), float(config.iterations - step)
    if config.max_wallclock_seconds and step_seconds:
        progress = max(progress, step * step_seconds / time_budget(config))
        steps_left = min(steps_left, time_budget(config) / step_seconds - step)
    return schedule_at(config, min(1.0, progress), steps_left)


def schedule_at(config: Config, progress: float, steps_left: float = float("inf")) -> Schedule:
    if own_rate_scale := model_definitions(config.model_source).get("rate_scale"):
        scale = float(own_rate_scale(progress, config))
        if not 0 <= scale < float("inf"):
            raise InputError(
                f"{config.model_file}: `rate_scale` gave {scale} at the progress {progress}. "
                "Return a finite factor of at least 0."
            )
    else:  # The rates stay whole until the warmdown, and then fall in a line.
        if config.warmdown_frac:
            scale = (1 - progress) / config.warmdown_frac
        else:
            scale = steps_left / config.warmdown_iters if config.warmdown_iters else 1.0
        scale = min(1.0, max(config.min_lr_scale, scale))
    seq_len = next(length for length, end in config.seq_lens if progress < end or end == 1)
    return Schedule(progress, scale, config.loop_passes == 1 or progress >= config.loop_start, seq_len)


def schedule_forms(config: Config) -> list[Schedule]:
    """Return one step of each form that the run takes. Each form is compiled apart."""
    changes = sorted({0.0, config.loop_start, *(end for _, end in config.seq_lens[:-1])})
    steps = [schedule_at(config, progress) for progress in changes]
    return list({(step.looped, step.seq_len): step for step in steps}.values())


def muon_momentum(config: Config, step: int) -> float:
    warm = min(1.0, step / config.muon_momentum_warmup_steps) if config.muon_momentum_warmup_steps else 1.0
    return (1 - warm) * config.muon_momentum_warmup_start + warm * config.muon_momentum


# ---- The step. It never makes the host wait for the GPU. ----


class StepReport:
    """This carries a step's loss and rank 0's clock to the host. They are the same on every rank."""

    def __init__(self, values: Tensor) -> None:
        self.values = values.to("cpu", non_blocking=True, copy=True)
        self.arrival = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def read(self) -> tuple[float, float]:
        if self.arrival:
            self.arrival.synchronize()
        loss, seconds = self.values.tolist()
        return loss, seconds


class Trainer:
    """This holds a model, its gradients, its optimizers and the average of its weights."""

    def __init__(self, model: LanguageModel, runtime: Runtime) -> None:
        self.model, self.config, self.runtime = model.to(runtime.device), model.config, runtime
        self.training_loss = runtime.compiled(model.training_loss)
        self.uses_cudnn = runtime.on_cuda
        if runtime.compiles:
            model.progress = torch.ones((), device=runtime.device)

        # All gradients live in one buffer, followed by the loss and the clock: a step is one all-reduce.
        sizes = {weights: weights.numel() for weights in model.parameters()}
        self.shared = torch.zeros(sum(sizes.values()) + 2, device=runtime.device)
        self.gradients, self.loss, self.clock = self.shared.split([sum(sizes.values()), 1, 1])
        parts = zip(sizes, self.gradients.split(list(sizes.values())), strict=True)
        self.gradient_of = {weights: part.view_as(weights) for weights, part in parts}

        self.optimizers = self._new_optimizers()
        self.average = WeightAverage(model, self.config.ema_decay) if self.config.ema_decay else None

    def step(self, batch: Tensor, step: int, schedule: Schedule, seconds: float = 0.0) -> StepReport:
        """Train on a batch of (passes, inputs then targets, sequences, time)."""
        config, runtime = self.config, self.runtime
        self.follow(schedule)
        # Random numbers, such as dropout's, depend only on these, so a resumed run draws the same ones.
        with seeded(abs(hash((config.seed, step, runtime.rank)))):
            self.compute_gradients(batch)
        self.clock.fill_(seconds if runtime.rank == 0 else 0.0)
        runtime.sum_over_ranks(self.shared)
        if config.grad_clip_norm:
            self.gradients *= (config.grad_clip_norm / (self.gradients.norm() + 1e-6)).clamp(max=1.0)

        with seeded(abs(hash((config.seed, step)))):  # All ranks must make the same update.
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = group["full_lr"] * schedule.rate_scale
                    if isinstance(optimizer, Muon) and optimizer.momentum_at:
                        group["momentum"] = optimizer.momentum_at(step)
                optimizer.step()
        if self.average:
            self.average.step()
        return StepReport(self.shared[-2:])

    def follow(self, schedule: Schedule) -> None:
        """Tell the model where the run stands."""
        if isinstance(self.model.progress, Tensor):
            self.model.progress.fill_(schedule.progress)
        else:
            self.model.progress = schedule.progress
        if isinstance(self.model, GPT):
            self.model.looped = schedule.looped

    def compute_gradients(self, batch: Tensor, training: bool = True) -> None:
        """Put this rank's share of the mean loss and of its gradients into the shared buffer."""
        self.zero_gradients()
        self.model.train(training)
        with cudnn_attention(self.uses_cudnn):
            for ids, targets in batch:
                loss = self.training_loss(ids, targets) / self.config.train_batch_tokens
                loss.backward()
                self.loss += loss.detach()
        self.model.eval()

    def zero_gradients(self) -> None:
        self.shared.zero_()
        for weights, gradient in self.gradient_of.items():
            weights.grad = gradient  # A user's optimizer may have dropped it.

    def describe_rates(self) -> list[str]:
        """Return a line for each optimizer's rate, with the role and the number of its weights."""
        role_of = dict(zip(self.model.parameters(), self.model.roles().values(), strict=True))
        rates = dict.fromkeys((weights for weights in role_of if weights.requires_grad), "optimizer:none")
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                rate = f"optimizer:{type(optimizer).__name__} lr:{float(group['full_lr']):g}"
                rates |= dict.fromkeys(group["params"], rate)
        counts: Counter[str] = Counter()
        for weights, rate in rates.items():
            counts[f"{rate} role:{role_of[weights].value}"] += weights.numel()
        return [f"{line} weights:{count}" for line, count in counts.items()]

    def final_weights(self) -> dict[str, Tensor]:
        return (self.average or self.model).state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "buffers": {name: part for name, part in self.model.named_buffers() if name != "never_next"},
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "average": self.average.averaged if self.average else {},
            "average_mass": self.average.mass if self.average else 0.0,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        for name, values in state["buffers"].items():
            self.model.get_buffer(name).detach().copy_(values)
        self.optimizers = self._new_optimizers()  # A user's optimizer may keep more than its state_dict.
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        if self.average:
            self.average.mass = state["average_mass"]
            for name, weights in self.average.averaged.items():
                weights.copy_(state["average"][name])

    def _new_optimizers(self) -> list[torch.optim.Optimizer]:
        """Build ours or the model file's. Each group remembers its undiminished rate as `full_lr`."""
        build = model_definitions(self.config.model_source).get("build_optimizers", default_optimizers)
        with seeded(self.config.seed):
            optimizers = build(self.model, self.config)
        fault = f"{self.config.model_file}: `build_optimizers` must"
        is_list = isinstance(optimizers, list | tuple) and optimizers
        if not is_list or not all(isinstance(one, torch.optim.Optimizer) for one in optimizers):
            raise InputError(f"{fault} return a list of optimizers.")
        taken: set[Tensor] = set()
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                if not taken.isdisjoint(group["params"]):
                    raise InputError(f"{fault} give a parameter to only one. Use `without=` for ours.")
                taken.update(group["params"])
                group["full_lr"] = group["lr"]
        return list(optimizers)


# ---- bese/formats/identity.py --------------------------------------------------------------------
# Identify a tokenizer, a shard or a dataset by its content, so that it may be moved or copied.
#
# The manifest stores each small file's SHA-256 and the CRC-32 of each shard's tokens. A restarted export,
# `verify` and training all check a folder against those. A dataset's fingerprint joins them into one string,
# which checkpoints and runs store.

CRC32_POLYNOMIAL = 0xEDB88320  # bit-reversed, so the highest bit stands for x^0
CRC32_ONE = 1 << 31


def file_sha256(path: Path) -> str:
    return hashlib.sha256(read_file(path, "file")).hexdigest()


def same_data(first: str, second: str) -> bool:
    """Return True if two fingerprints name the same dataset.

    The part after the dash covers every token. Older runs stored only the part before it, which leaves out
    most training tokens, so they are compared by that part.

    >>> same_data("a1-b2", "a1-b2"), same_data("a1", "a1-b2"), same_data("a1-b2", "a1-c3")
    (True, True, False)
    """
    part = 1 if "-" in first and "-" in second else 0
    return first.split("-")[part] == second.split("-")[part]


def join_checksums(parts: Iterable[tuple[int, int]]) -> int:
    """Given each part's CRC-32 and size in bytes, return the CRC-32 of the parts laid end to end.

    Appending n bytes multiplies a CRC by x^(8n). The standard library has no call for that.

    >>> from zlib import crc32
    >>> join_checksums([(crc32(b"sha"), 3), (crc32(b"rd"), 2)]) == crc32(b"shard")
    True
    """
    joined = 0
    for checksum, size in parts:
        power = CRC32_ONE >> 8
        while size:
            if size & 1:
                joined = _multiply_polynomials(joined, power)
            power, size = _multiply_polynomials(power, power), size >> 1
        joined ^= checksum
    return joined


def _multiply_polynomials(left: int, right: int) -> int:
    product = 0
    for degree in range(32):
        if left & (CRC32_ONE >> degree):
            product ^= right
        right = (right >> 1) ^ (CRC32_POLYNOMIAL if right & 1 else 0)
    return product


# ---- bese/formats/shard.py -----------------------------------------------------------------------
# Read the shards of the challenge and of llm.c: a header of 256 little-endian int32, and then the ids.
#
# The header holds a magic number, a version and the token count. The first two say how wide the ids are.
# train_gpt.py reads shards through this module. Other trainers' formats are in `shard_formats`.

SHARD_MAGIC = 20240520
HEADER_BYTES = 1024
TOKEN_DTYPE = np.dtype("<u2")
WIDE_TOKEN_DTYPE = np.dtype("<u4")
HEADER_STARTS: dict[np.dtype, tuple[int, int]] = {
    TOKEN_DTYPE: (SHARD_MAGIC, 1),
    WIDE_TOKEN_DTYPE: (20240801, 7),
}
SPLITS = ("val", "train")  # in corpus order

# Byte sidecars (`fineweb_val_bytes_000000.bin`) match the challenge's glob, but not this pattern.
SHARD_NAME = re.compile(r"(?P<prefix>[^/]+)_(?P<split>train|val)_(?P<number>\d+)\.bin")


@dataclass(frozen=True)
class TokenFile:
    """This says where a file's ids lie, and how wide they are."""

    path: Path
    offset: int  # in bytes
    dtype: np.dtype
    tokens: int


def sidecar_of(shard: Path) -> Path:
    """Return where the challenge's entrants keep a byte count for each of the shard's tokens."""
    return shard.with_name("_bytes_".join(shard.name.rsplit("_", 1)))


def find_shards(folder: Path, split: str) -> list[Path]:
    """List a split's token shards in order."""
    names = (SHARD_NAME.fullmatch(path.name) for path in folder.iterdir())
    wanted = [name for name in names if name and name["split"] == split]
    wanted.sort(key=lambda name: (name["prefix"], int(name["number"])))
    return [folder / name.string for name in wanted]


def damaged_shard(path: Path, cause: str) -> InputError:
    return InputError(f"{path}: damaged shard: {cause}. Copy or export it again.")


def read_file_start(path: Path, length: int) -> tuple[bytes, int]:
    """Return the first bytes of a shard or of its index, and the file's size."""
    try:
        with path.open("rb") as stream:
            return stream.read(length), os.fstat(stream.fileno()).st_size
    except OSError as error:
        raise InputError(
            f"{path}: cannot read the shard: {error.strerror}. Copy or export it again."
        ) from None


def open_shard(path: Path) -> TokenFile:
    """Read a shard's header, and check it against the file's size."""
    header, size = read_file_start(path, HEADER_BYTES)
    if len(header) < HEADER_BYTES:
        raise damaged_shard(path, f"its {size} bytes are fewer than a header's {HEADER_BYTES}")
    magic, version, tokens = struct.unpack_from("<3i", header)
    dtype = next((dtype for dtype, start in HEADER_STARTS.items() if start == (magic, version)), None)
    if dtype is None:
        raise damaged_shard(path, f"its header starts {magic}, {version} instead of {SHARD_MAGIC}, 1")
    expected = HEADER_BYTES + tokens * dtype.itemsize
    if size != expected:
        raise damaged_shard(
            path, f"its header promises {tokens:,} tokens ({expected:,} bytes), but it has {size:,} bytes"
        )
    return TokenFile(path, HEADER_BYTES, dtype, tokens)


def count_shard_tokens(path: Path) -> int:
    return open_shard(path).tokens


def map_shard(path: Path) -> np.ndarray:
    """Return a shard's tokens as a read-only array that is paged in on demand."""
    shard = open_shard(path)
    if shard.tokens == 0:
        return np.empty(0, shard.dtype)
    return np.memmap(path, shard.dtype, mode="r", offset=shard.offset, shape=(shard.tokens,))


# ---- bese/formats/byte_table.py ------------------------------------------------------------------
# A byte table says how many bytes of text each token stands for. Bits per byte divides by their sum.

BYTE_TABLE_VERSION = 1
MAX_TOKEN_BYTES = 2**31 - 1
SENTENCEPIECE_SPACE = "\u2581"
CASEOPS_MARKERS = ("\ue001", "\ue002", "\ue003", "\ue004")


@dataclass(frozen=True, eq=False)
class ByteTable:
    """These are the challenge's three arrays, with an entry for each id.

    A token counts `base_bytes`, plus one if it `has_leading_space` and the token before it is no boundary.
    """

    base_bytes: np.ndarray  # int32
    has_leading_space: np.ndarray  # bool
    is_boundary_token: np.ndarray  # bool

    @classmethod
    def from_lengths(cls, lengths: Any, control_ids: Any) -> "ByteTable":
        """Return the table of a tokenizer whose tokens count the same in every context."""
        base_bytes = np.asarray(lengths, np.int32)
        is_boundary = np.zeros(len(base_bytes), bool)
        is_boundary[list(control_ids)] = True
        return cls(base_bytes, np.zeros_like(is_boundary), is_boundary)

    @classmethod
    def from_sentencepiece(cls, model: Any, *, as_challenge: bool = False) -> "ByteTable":
        """Return the challenge's table for a `SentencePieceProcessor`, with one flaw mended.

        Its script counts a space within a piece as the three bytes of U+2581. `as_challenge` keeps that.
        """
        size = model.vocab_size()
        table = cls(np.zeros(size, np.int32), np.zeros(size, bool), np.zeros(size, bool))
        for token in range(size):
            if model.is_control(token) or model.is_unknown(token) or model.is_unused(token):
                table.is_boundary_token[token] = True
            elif model.is_byte(token):
                table.base_bytes[token] = 1
            else:
                piece = model.id_to_piece(token)
                table.has_leading_space[token] = piece.startswith(SENTENCEPIECE_SPACE)
                rest = piece.removeprefix(SENTENCEPIECE_SPACE)
                table.base_bytes[token] = len(
                    (rest if as_challenge else rest.replace(SENTENCEPIECE_SPACE, " ")).encode()
                )
        return table

    @property
    def vocab_size(self) -> int:
        return len(self.base_bytes)

    def target_bytes(self, previous: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the bytes that each target counts, given the token before it."""
        spaces = self.has_leading_space[targets] & ~self.is_boundary_token[previous]
        return self.base_bytes[targets].astype(np.int64) + spaces

    def to_npz(self, tokenizer_kind: str, source_model_name: str) -> bytes:
        """Serialize in the layout that entrants ship. The same table always gives the same bytes."""
        arrays = {
            "format_version": np.int32(BYTE_TABLE_VERSION),
            "vocab_size": np.int32(self.vocab_size),
            "tokenizer_kind": np.str_(tokenizer_kind),
            "source_model_name": np.str_(source_model_name),
            **vars(self),
        }
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for name, array in arrays.items():
                # Fingerprints hash these bytes, so they must never change. A bare ZipInfo has a fixed date.
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as member:
                    np.save(member, array, allow_pickle=False)
        return content.getvalue()


def load_byte_table(path: Path) -> ByteTable:
    content = read_file(path, "byte table")
    try:
        if not content.startswith(b"PK"):
            raise ValueError("it is not an .npz file")
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return table_from_arrays(arrays)
    except Exception as error:  # zipfile and NumPy raise a dozen unrelated types on damaged input.
        raise InputError(f"{path}: damaged byte table: {error}. Copy or export it again.") from None


def table_from_arrays(arrays: Any) -> ByteTable:
    if "format_version" in arrays and arrays["format_version"].item() != BYTE_TABLE_VERSION:
        raise ValueError(f"its format version is {arrays['format_version']}, not {BYTE_TABLE_VERSION}")
    base_bytes, leading, boundary = columns = [
        arrays[name] for name in ("base_bytes", "has_leading_space", "is_boundary_token")
    ]
    if any(column.shape != (base_bytes.size,) or column.dtype.kind not in "biu" for column in columns):
        raise ValueError("its three arrays must be flat, of equal length, and hold integers or booleans")
    if base_bytes.size == 0 or base_bytes.min() < 0 or int(base_bytes.max()) > MAX_TOKEN_BYTES:
        raise ValueError(f"base_bytes must hold counts from 0 to {MAX_TOKEN_BYTES:,}")
    return ByteTable(base_bytes.astype(np.int32), leading.astype(bool), boundary.astype(bool))


# ---- bese/formats/published_bese.py --------------------------------------------------------------
# This module reads the tokenizer files of BESE's author (openai/parameter-golf, pull requests 973, 1666).

CONTROL_IDS = range(4)  # pad, bos, eos, unk
GROUP_POSITIONS = 4
OTHER_SYMBOLS = 17  # five marks, the quote, the catch-all and ten digits


@dataclass(frozen=True)
class PublishedBese:
    single_letters: str
    groups: tuple[str, ...]
    merges: list[tuple[int, int]]

    def byte_table(self) -> ByteTable:
        """Return the bytes of each id. A group's symbol counts as none, and the position after it as one."""
        lengths = [0] * len(CONTROL_IDS) + [1] * len(self.single_letters) + [0] * len(self.groups)
        lengths += [1] * (GROUP_POSITIONS + OTHER_SYMBOLS)
        for left, right in self.merges:
            lengths.append(lengths[left] + lengths[right])
            if lengths[-1] > MAX_TOKEN_BYTES:
                raise ValueError(f"token {len(lengths) - 1} is longer than {MAX_TOKEN_BYTES:,} bytes")
        return ByteTable.from_lengths(lengths, CONTROL_IDS)


def is_published_bese(record: dict[str, Any]) -> bool:
    return record.get("tokenizer_type") == "bese_bpe"


def parse_published_bese(record: dict[str, Any]) -> PublishedBese:
    """Check a parsed file and return what it describes. Raise ValueError with the cause."""
    singles, groups = typed_field(record, "single_letters", str), typed_field(record, "groups", list)
    if not all(isinstance(group, str) and 0 < len(group) <= GROUP_POSITIONS for group in groups):
        raise ValueError(f"each group must be a string of 1 to {GROUP_POSITIONS} letters")
    if sorted(singles + "".join(groups)) != list(string.ascii_lowercase):
        raise ValueError("its single letters and groups must hold each of a to z once")
    base_size = len(CONTROL_IDS) + len(singles) + len(groups) + GROUP_POSITIONS + OTHER_SYMBOLS

    merges = []
    for token, entry in enumerate(typed_field(record, "merges", list), base_size):
        match entry:
            case [[int(left), int(right)], int(made)] if made == token:
                if not all(len(CONTROL_IDS) <= part < token for part in (left, right)):
                    raise ValueError(f"token {token} joins {left} and {right}, which are not earlier tokens")
                merges.append((left, right))
            case _:
                raise ValueError(f"the merge for token {token} should read [[left, right], {token}]")
    sizes = {"base_vocab_size": base_size, "num_merges": len(merges), "vocab_size": base_size + len(merges)}
    for key, size in sizes.items():
        if record.get(key, size) != size:
            raise ValueError(f'"{key}" is {record[key]!r}, but its contents make {size}')
    return PublishedBese(singles, tuple(groups), merges)


# ---- bese/shards/manifest.py ---------------------------------------------------------------------
# `manifest.json` says what a shard folder holds. It is written last, so its presence means "complete".

MANIFEST_NAME = "manifest.json"
MANIFEST_FORMAT = "bese-shards"
MANIFEST_VERSION = 3


def is_export(folder: Path) -> bool:
    """Return True if `bese export` wrote the folder's manifest.json, or if that file is damaged."""
    if not (folder / MANIFEST_NAME).exists():
        return False
    content = read_file(folder / MANIFEST_NAME, "manifest")
    try:
        return parse_json_object(content).get("format") == MANIFEST_FORMAT
    except ValueError:
        return True


# ---- bese/shards/dataset.py ----------------------------------------------------------------------
# Open a shard folder for training: its shards, their byte count, and the label for a score on them.
#
# A record's script holds this file, so it reads the manifest as plain JSON and needs no tokenizer of ours.

CHALLENGE_TOKENIZER = "./data/tokenizers/fineweb_1024_bpe.model"
READABLE_FORMATS = ("golf", "llmc")  # The others do not open their documents with BOS.
NO_TRANSFORM_NAME = "tokenizer.transform-none.model"  # `bese.load` reads that choice from the name.
BYTE_COUNT_CHUNK = 1 << 22
MAX_OVERCOUNT = 1.001  # Normalization may lengthen a text by this much.
ROUND_TRIP_PROBE = " Two  spaces,\ta tab,\r\nthe \ufb01 ligature, \u2581 and \U0001f600.\n\n"
MARKER_SAMPLE = 1 << 22  # tokens
MAX_LITERAL_MARKERS = 0.001  # Plain text holds a marker's character now and then, up to this share.


def count_target_bytes(tokens: np.ndarray, table: ByteTable) -> int:
    """Count the bytes that every token but the first stands for."""
    chunks = (tokens[at : at + BYTE_COUNT_CHUNK + 1] for at in range(0, len(tokens), BYTE_COUNT_CHUNK))
    return sum(int(table.target_bytes(chunk[:-1], chunk[1:]).sum()) for chunk in chunks)


def _read_whole(paths: list[Path]) -> np.ndarray:
    """Return the shards' tokens as one array. Each is copied, since a mapped shard keeps its file open."""
    return np.concatenate([np.array(map_shard(path)) for path in paths])


class ShardScan(NamedTuple):
    crc32: int
    size: int  # in bytes
    highest_id: int


@dataclass(frozen=True, eq=False)
class Dataset:
    folder: Path
    shards: dict[str, list[Path]]  # by split
    table: ByteTable
    tokenizer_file: Path | None  # None if the shards came with only a sidecar
    tokenizer_copy_name: str  # what a run calls its copy; the suffix says how to load it
    bos_id: int | None  # None if the tokenizer has none
    lossless: bool | None  # None if only the source text could tell
    description: str
    tokenizer_transform: str | None = None  # This is `bese.load`'s `transform` for that file.
    special_text: str = "text"
    source_bytes: int | None = None  # of the validation text, if the manifest has them
    checksums: dict[Path, int] = field(default_factory=dict)  # from the manifest
    sidecars: list[Path] = field(default_factory=list)  # a byte count for each validation token
    _scans: dict[Path, ShardScan] = field(default_factory=dict, init=False, repr=False)

    def count_tokens(self, split: str) -> int:
        return sum(count_shard_tokens(path) for path in self.shards[split])

    def validation_tokens(self) -> np.ndarray:
        return _read_whole(self.shards["val"])

    @property
    def label(self) -> str:
        """This is printed beside every score on these shards."""
        is_capped = not (self.sidecars or self.table_counts_bytes)
        return self.description + (", with the source's size, as the byte table counts too many" * is_capped)

    @property
    def table_counts_bytes(self) -> bool:
        return not self.sidecars and self.validation_bytes == self._counted_bytes

    @property
    def validation_bytes(self) -> int:
        """The score's denominator. It never has more bytes than the source is known to have."""
        if self.source_bytes is not None and self._counted_bytes > MAX_OVERCOUNT * self.source_bytes:
            return self.source_bytes
        return self._counted_bytes

    @cached_property
    def _counted_bytes(self) -> int:
        """Sidecars overrule the table, which may count markers as text."""
        self._scan(self.shards["val"] + self.sidecars)
        if self.sidecars:
            return int(_read_whole(self.sidecars)[1:].sum(dtype=np.int64))
        return count_target_bytes(self.validation_tokens(), self.table)

    def fingerprint(self) -> str:
        """Return a hash of the byte table and of every token. Compare two such hashes with `same_data`.

        The part before the dash is the shorter hash that older runs stored. After `check_shards`, the
        training shards are not read again.
        """
        digest = hashlib.sha256(self.table.to_npz("", ""))
        for path in self.shards["val"] + self.sidecars:
            digest.update(map_shard(path).data)
        train, older_digest = self.shards["train"], digest.copy()
        count = str(self.count_tokens("train")).encode()
        older_digest.update(map_shard(train[0])[:4096].tobytes() + count)
        digest.update(
            b"%s %d" % (count, join_checksums((scan.crc32, scan.size) for scan in self._scan(train)))
        )
        return f"{older_digest.hexdigest()[:16]}-{digest.hexdigest()[:16]}"

    def check_shards(self, splits: Sequence[str] = SPLITS) -> None:
        """Read every shard once, so that damage or a wrong tokenizer is found before training."""
        highest = max(scan.highest_id for split in splits for scan in self._scan(self.shards[split]))
        size, tokens = self.table.vocab_size, sum(map(self.count_tokens, splits))
        if self.tokenizer_file and not self.checksums and highest < size // 2 and tokens > 10 * size:
            raise InputError(
                f"{self.folder}: the shards use no id above {highest}, but {self.tokenizer_file} has "
                f"{size} ids. Set TOKENIZER_PATH to the tokenizer that made them."
            )

    def _scan(self, paths: list[Path]) -> list[ShardScan]:
        unread = [path for path in paths if path not in self._scans]
        with ThreadPoolExecutor(8) as pool:
            self._scans.update(zip(unread, pool.map(self._scan_shard, unread), strict=True))
        return [self._scans[path] for path in paths]

    def _scan_shard(self, path: Path) -> ShardScan:
        tokens = map_shard(path)
        scan = ShardScan(zlib.crc32(tokens.data), tokens.nbytes, int(tokens.max(initial=0)))
        if scan.crc32 != self.checksums.get(path, scan.crc32):
            raise InputError(f"{path}: damaged shard: its checksum is not the manifest's. Export it again.")
        if scan.highest_id >= self.table.vocab_size and path not in self.sidecars:
            if not self.tokenizer_file:
                raise InputError(f"{path}: it holds id {scan.highest_id}. Set VOCAB_SIZE above that.")
            raise InputError(
                f"{path}: it holds id {scan.highest_id}, but {self.tokenizer_file} has only "
                f"{self.table.vocab_size} ids. Set TOKENIZER_PATH to the tokenizer that made it."
            )
        return scan


def open_dataset(
    folder: Path,
    tokenizer_file: Path | None = None,
    *,
    splits: Sequence[str] = SPLITS,
    vocab_size: int = 0,
    bos_id: int = -1,
) -> Dataset:
    """Open what `bese export` wrote, or bare shards. `splits` must not be empty.

    Bare shards need their tokenizer or, if they have sidecars, just `vocab_size` and `bos_id`.
    """
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder. Set DATA_PATH to a folder of shards.")
    if is_export(folder):
        try:
            dataset = _open_export(folder, tokenizer_file)
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(
                f"{folder / MANIFEST_NAME}: cannot use this manifest: {cause}. Copy or export it again."
            ) from None
    else:
        dataset = _open_bare_shards(folder, tokenizer_file, vocab_size, bos_id)
    for split in splits:
        if dataset.count_tokens(split) < 2:
            raise InputError(
                f"{folder}: no tokens to predict in *_{split}_*.bin. Export enough documents for both "
                "splits; --val-docs sets the validation share."
            )
    return dataset


def _open_export(folder: Path, given_tokenizer: Path | None) -> Dataset:
    manifest = parse_json_object(read_file(folder / MANIFEST_NAME, "manifest"))
    check_version(manifest, MANIFEST_VERSION)
    layout = {"shard_format": "golf", "id_type": "uint16"} | (manifest.get("layout") or {})
    if layout["shard_format"] not in READABLE_FORMATS or layout["id_type"] != "uint16":
        raise InputError(
            f"{folder}: train_gpt.py reads no {layout['shard_format']} shards of {layout['id_type']} ids. "
            f"Convert them with `bese export {folder} --tokenizer FILE -o DIR`, "
            "for a tokenizer of up to 65,536 ids."
        )

    def path_of(entry: dict) -> Path:
        if Path(entry["file"]).name != entry["file"]:
            raise ValueError(f"{entry['file']!r} is not a plain file name")
        return folder / entry["file"]

    tokenizer = manifest["tokenizer"]
    for entry in tokenizer, manifest["byte_table"]:
        if file_sha256(path_of(entry)) != entry["sha256"]:
            raise InputError(
                f"{path_of(entry)}: its checksum is not the manifest's. Copy or export it again."
            )
    if given_tokenizer and file_sha256(given_tokenizer) != tokenizer["sha256"]:
        raise InputError(
            f"{given_tokenizer}: not the tokenizer that made {folder}. Export the text with this one. "
            "To train a new model on these shards, leave TOKENIZER_PATH unset."
        )
    entries = {split: manifest["splits"][split]["shards"] for split in SPLITS}
    shards = {split: list(map(path_of, entries[split])) for split in SPLITS}
    sidecars = [shard["sidecar"] for shard in entries["val"] if shard.get("sidecar")]
    lossless, lossy_source = typed_field(tokenizer, "lossless", bool), manifest.get("lossy_source")
    description = f"{'lossless' if lossless else 'LOSSY'} tokenizer ({tokenizer['description']})"
    if lossy_source:
        description += f", on text that came through a LOSSY tokenizer ({lossy_source})"
    markers = [] if sidecars else _caseops_ids(path_of(tokenizer))
    if sidecars:
        description += ", with byte counts from sidecar files"
    elif _is_transformed(shards["val"], markers):
        description += ", with CaseOps markers COUNTED AS TEXT"
    if (manifest.get("selection") or {}).get("leaks") == "keep":
        description += ", with leaks kept: training may hold validation text"
    return Dataset(
        folder,
        shards,
        load_byte_table(path_of(manifest["byte_table"])),
        path_of(tokenizer),
        tokenizer_copy_name=NO_TRANSFORM_NAME
        if markers and tokenizer["file"].endswith(".model")
        else tokenizer["file"],
        bos_id=typed_field(tokenizer, "bos_id", int),
        lossless=lossless and not lossy_source,
        description=description,
        tokenizer_transform="none" if markers else None,
        special_text=str(manifest.get("settings", {}).get("special_text", "text")),
        source_bytes=typed_field(manifest["splits"]["val"], "source_bytes", int),
        checksums={path_of(entry): entry["crc32"] for entry in entries["val"] + entries["train"] + sidecars},
        sidecars=list(map(path_of, sidecars)),
    )


# ---- Without a manifest, only the tokenizer and the sidecars tell about the shards ----


def _open_bare_shards(folder: Path, given_tokenizer: Path | None, vocab_size: int, bos_id: int) -> Dataset:
    shards = {split: find_shards(folder, split) for split in SPLITS}
    prefixes = {path.name.rsplit("_", 2)[0] for paths in shards.values() for path in paths}
    if len(prefixes) != 1:
        found = f"shards of several datasets ({', '.join(sorted(prefixes))})" if prefixes else "no shards"
        raise InputError(f"{folder}: it holds {found}. Set DATA_PATH to one dataset's golf or llmc shards.")
    sidecars, from_sidecars = (
        _find_sidecars(shards["val"]),
        ", with unverified byte counts from sidecar files",
    )
    if sidecars and not given_tokenizer and vocab_size and bos_id >= 0:
        if not any((map_shard(path) == bos_id).any() for path in shards["val"]):
            raise InputError(
                f"{folder}: BOS_ID={bos_id} is in no validation shard. Give the id that starts documents."
            )
        table, description = (
            ByteTable.from_lengths([0] * vocab_size, []),
            f"unverified tokenizer (no file){from_sidecars}",
        )
        return Dataset(folder, shards, table, None, "", bos_id, None, description, sidecars=sidecars)

    tokenizer = given_tokenizer or Path(CHALLENGE_TOKENIZER)
    try:
        table, own_bos_id, lossless = _read_foreign_tokenizer(tokenizer.read_bytes(), counts=not sidecars)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            f"{tokenizer}: cannot use this tokenizer: {cause}. {folder} has no manifest from `bese export`, "
            "so run that, or set TOKENIZER_PATH to its SentencePiece or published BESE file. With byte "
            "sidecars, VOCAB_SIZE and BOS_ID can stand for TOKENIZER_PATH."
        ) from None
    markers = [] if sidecars else _caseops_ids(tokenizer)
    if _is_transformed(shards["val"], markers):
        raise InputError(
            f"{sidecar_of(shards['val'][0])}: it is missing, so the CaseOps markers would count as text. "
            "Copy it, or run `bese export`."
        )
    description = f"{'LOSSY' if lossless is False else 'unverified'} tokenizer ({tokenizer.name})"
    return Dataset(
        folder,
        shards,
        table,
        tokenizer,
        tokenizer_copy_name=NO_TRANSFORM_NAME if markers else f"tokenizer{tokenizer.suffix}",
        bos_id=own_bos_id,
        lossless=lossless,
        description=description + from_sidecars * bool(sidecars),
        tokenizer_transform="none" if markers else None,
        sidecars=sidecars,
    )


def _caseops_ids(tokenizer_file: Path) -> list[int]:
    """Return the ids of the CaseOps markers, if this is a SentencePiece model that has them."""
    content = tokenizer_file.read_bytes()
    with contextlib.suppress(ValueError, KeyError):  # An export may keep the model inside a file of ours.
        content = base64.b64decode(parse_json_object(content)["file"])
    try:
        model = sentencepiece.SentencePieceProcessor(model_proto=content)
    except RuntimeError:
        return []
    ids = [model.piece_to_id(marker) for marker in CASEOPS_MARKERS]
    return [] if model.unk_id() in ids else ids


def _is_transformed(val_shards: list[Path], markers: list[int]) -> bool:
    """Return True if the shards are under CaseOps, which puts a marker in every few words."""
    tokens = map_shard(val_shards[0])[:MARKER_SAMPLE] if val_shards and markers else np.zeros(0)
    return bool(np.isin(tokens, markers).sum() > MAX_LITERAL_MARKERS * len(tokens))


def _find_sidecars(val_shards: list[Path]) -> list[Path]:
    sidecars = [sidecar_of(path) for path in val_shards]
    if not any(path.exists() for path in sidecars):
        return []
    for shard, sidecar in zip(val_shards, sidecars, strict=True):
        if count_shard_tokens(sidecar) != count_shard_tokens(shard):
            raise InputError(f"{sidecar}: it needs one count for each token of {shard.name}. Write it again.")
    return sidecars


def _read_foreign_tokenizer(content: bytes, counts: bool) -> tuple[ByteTable, int | None, bool | None]:
    """Return the byte table, the BOS id and `lossless`, which is False if a probe shows a loss, or None.

    If the table `counts` the score's bytes, one that would count too many is refused.
    """
    model = sentencepiece.SentencePieceProcessor()
    try:
        model.LoadFromSerializedProto(content)
    except RuntimeError:
        try:
            record = parse_json_object(content)
        except ValueError as error:
            raise ValueError(f"it is no SentencePiece model, and {error}") from None
        if not is_published_bese(record):
            raise ValueError("it is JSON, but not a published BESE file") from None
        return parse_published_bese(record).byte_table(), CONTROL_IDS[1], False
    escapes_spaces = SENTENCEPIECE_SPACE in model.normalize("a b")
    if counts and escapes_spaces and model.is_unknown(model.piece_to_id(SENTENCEPIECE_SPACE)):
        raise ValueError("it has no piece for a lone space, so spaces would count 3 bytes and flatter scores")
    round_trips = model.decode(model.encode(ROUND_TRIP_PROBE)) == ROUND_TRIP_PROBE
    bos_id = model.bos_id() if model.bos_id() >= 0 else None
    return ByteTable.from_sentencepiece(model), bos_id, None if round_trips else False


# ---- bese/gpt/data.py ----------------------------------------------------------------------------
# Open a run's shards, and read its batches. A batch depends only on its step, so resuming needs no state.

MAX_OPEN_SHARDS = 128  # Each mapped shard holds a file descriptor, and a process often has only 1,024.
CALIBRATION_PASS_TOKENS = 1 << 15
STARVATION_EPOCHS = 4
CHECKED_TOKENS = 1 << 18


def open_configured_dataset(config: Config) -> tuple[Config, Dataset]:
    """Open the shards, and return the config with their vocabulary size and BOS id filled in."""
    tokenizer_file = Path(config.tokenizer_path) if config.tokenizer_path else None
    dataset = open_dataset(
        Path(config.data_path), tokenizer_file, vocab_size=config.vocab_size, bos_id=config.bos_id
    )
    size, bos_id = dataset.table.vocab_size, -1 if dataset.bos_id is None else dataset.bos_id
    remedy = "Give the shards that INIT_FROM was trained on." if config.init_from else "Leave it unset."
    if config.vocab_size not in (0, size):
        raise InputError(
            f"VOCAB_SIZE={config.vocab_size}, but {dataset.tokenizer_file} has {size} ids. {remedy}"
        )
    if config.bos_id not in (-1, bos_id):
        raise InputError(
            f"BOS_ID={config.bos_id}, but {dataset.tokenizer_file} has {dataset.bos_id}. {remedy}"
        )
    return replace(config, vocab_size=size, bos_id=bos_id), dataset


def add_token_tree(config: Config, dataset: Dataset, token_tree: str) -> Config:
    """Give the config the tokenizer's merges, if its model uses them."""
    if not (config.canonical_mask or config.tree_embedding):
        return config
    tree = json.loads(token_tree or "{}")
    sha256 = file_sha256(dataset.tokenizer_file) if dataset.tokenizer_file else ""
    if tree.get("tokenizer_sha256") != sha256 or (config.canonical_mask and "needs" not in tree):
        raise InputError(
            "CANONICAL_MASK and TREE_EMBEDDING need the tokenizer's merges, which this script does not hold, "
            "so they would go uncounted. Start `bese train-gpt`, which packs them in."
        )
    return config.with_token_tree(token_tree)


def refuse_masked_pairs(tokens: np.ndarray, config: Config, place: object) -> None:
    """Refuse ids to which CANONICAL_MASK gives no probability. Another program's encoder may write them."""
    for start in range(0, len(tokens) if config.canonical_mask else 0, CHECKED_TOKENS):
        chunk = tokens[start : start + CHECKED_TOKENS + 1].astype(np.int64)
        masked = canonical_mask(config.token_tree).take(chunk[:-1] * config.vocab_size + chunk[1:])
        if masked.any():
            at = int(masked.argmax())
            raise InputError(
                f"{place}: at token {start + at + 1:,}, id {chunk[at + 1]} follows id {chunk[at]}. The "
                "tokenizer never writes that, so CANONICAL_MASK rules it out. Encode the text with bese, or "
                "use no mask."
            )


def describe_epochs(config: Config, train_tokens: int) -> list[str]:
    planned = config.iterations * config.train_batch_tokens
    epochs = planned / train_tokens
    cap = " (fewer if the wall-clock cap comes first)" if config.max_wallclock_seconds else ""
    lines = [f"planned_epochs:{epochs:.2f} planned_tokens:{planned} train_tokens:{train_tokens}{cap}"]
    if epochs > STARVATION_EPOCHS:
        lines.append(
            f"WARNING: DATA STARVATION. This run reads its training tokens up to {epochs:,.1f} times, so the "
            "model may memorize them and score badly. Export more text, or lower ITERATIONS: one epoch is "
            f"{train_tokens / config.train_batch_tokens:,.1f} steps."
        )
    return lines


class TokenRing:
    """This reads the shards as one endless stream, in which the first follows the last."""

    def __init__(self, shards: list[Path]) -> None:
        self.shard = lru_cache(MAX_OPEN_SHARDS)(lambda number: map_shard(shards[number]).view(np.ndarray))
        self.starts = list(accumulate(map(count_shard_tokens, shards), initial=0))
        self.size = self.starts[-1]

    def read(self, start: int, length: int) -> np.ndarray:
        pieces = []
        while length:
            start %= self.size
            number = bisect_right(self.starts, start) - 1
            piece = self.shard(number)[start - self.starts[number] :][:length].copy()
            pieces.append(piece)
            start, length = start + len(piece), length - len(piece)
        return np.concatenate(pieces)


def split_batch(config: Config, ranks: int, length: int) -> tuple[int, int]:
    """Return how many forward passes a rank makes in a step, and the sequences of `length` in each."""
    share = -(-config.train_batch_tokens // length // ranks)
    passes = -(-share // (config.micro_batch_tokens // length))
    return passes, -(-share // passes)


class TrainingBatches:
    """Every step covers the same tokens, whatever the number of ranks and the length of the sequences.

    Where they do not divide evenly, the spare rows have unscored targets, so all passes have one shape.
    """

    def __init__(self, shards: list[Path], config: Config, runtime: Runtime) -> None:
        self.ring, self.config, self.runtime = TokenRing(shards), config, runtime
        # SHUFFLE moves blocks of this many tokens, which every context of the run divides.
        self.block = math.lcm(*(length for length, _ in config.seq_lens))
        self.shuffled_epoch, self.order = -1, np.arange(0)
        self.reader = ThreadPoolExecutor(1)
        self.upcoming: dict[tuple[int, int], Future[Tensor]] = {}

    def batch(self, step: int, length: int) -> Tensor:
        """Return this rank's part of a step on the device, while a thread reads the next step's."""
        ready = self.upcoming.get((step, length)) or self.reader.submit(self._read, step, length)
        self.upcoming = {(step + 1, length): self.reader.submit(self._read, step + 1, length)}
        return ready.result().to(self.runtime.device, non_blocking=True)

    def calibration_batches(self, sequences: int) -> Iterator[Tensor]:
        """Yield this rank's share of that many random training sequences, as (sequences, time)."""
        config, runtime, length = self.config, self.runtime, self.config.train_seq_len
        starts = np.random.default_rng(config.seed).integers(self.ring.size, size=sequences)
        mine = starts[runtime.rank :: runtime.ranks]
        pass_tokens = min(CALIBRATION_PASS_TOKENS, config.micro_batch_tokens, config.train_batch_tokens)
        rows = max(1, pass_tokens // length)
        for at in range(0, len(mine), rows):
            ids = np.array([self.ring.read(start, length) for start in mine[at : at + rows]], np.int64)
            yield torch.from_numpy(ids).to(runtime.device)

    def _read(self, step: int, length: int) -> Tensor:
        """Return (passes, inputs then targets, sequences, time)."""
        tokens, (passes, rows) = (
            self.config.train_batch_tokens,
            split_batch(self.config, self.runtime.ranks, length),
        )
        batch = np.zeros((passes, 2, rows, length), np.int64)
        batch[:, 1] = UNSCORED
        mine = range(step * tokens, (step + 1) * tokens, length)[self.runtime.rank :: self.runtime.ranks]
        for slot, start in enumerate(mine):
            sequence = self.ring.read(self._shuffled(start) if self.config.shuffle else start, length + 1)
            batch[slot // rows, :, slot % rows] = sequence[:-1], sequence[1:]
        return self.runtime.pinned(torch.from_numpy(batch))

    def _shuffled(self, start: int) -> int:
        blocks = max(1, self.ring.size // self.block)
        epoch, index = divmod(start // self.block, blocks)
        if epoch != self.shuffled_epoch:
            self.order = np.random.default_rng((self.config.seed, epoch)).permutation(blocks)
            self.shuffled_epoch = epoch
        return (epoch * blocks + int(self.order[index])) * self.block + start % self.block


# ---- bese/gpt/quantize.py ------------------------------------------------------------------------
# Turn trained weights into the artifact that a record ships. Read `quantize` first.
#
# Each weight becomes a small integer, its code, times a step that its row shares. A parameter's declared role
# decides its bits and its share of the budget.

CHALLENGE_STEP = 1 / 127  # The challenge has no finer step, so small weights use few codes and compress well.
SMALLEST_STEP = 2**-24  # This is fp16's smallest positive number.
ATTENTION_STEP = 13 / 11.5  # As in the record, attention's step is this many times an MLP's.
FINEST, COARSEST = -12.0, 6.0  # These bound the coarseness, which is log2(step / the row's RMS).


class StoredTensor(NamedTuple):
    """A matrix as int8 codes with one fp16 step for each row, or any tensor as floats with no steps."""

    values: Tensor
    steps: Tensor | None = None

    def weights(self) -> Tensor:
        return self.values.float() * (1 if self.steps is None else self.steps)


def compressor_name(config: Config) -> str:
    if config.compressor == "auto":
        return "zlib" if config.quant_bits == 8 else "lzma"
    return config.compressor


def codec_name(config: Config) -> str:
    return f"int{config.quant_bits}+{compressor_name(config)}"


def artifact_budget(config: Config, code_bytes: int) -> int:
    """Return the bytes that the artifact is to fill, or 0 if it has no budget."""
    return max(1, SIZE_CAP_BYTES - code_bytes) if config.artifact_bytes < 0 else config.artifact_bytes


def on_coarse_grid(values: Tensor) -> Tensor:
    """Round up to one of eight values in each doubling, so that the rows' steps compress well."""
    return ((8 * values.log2()).ceil() / 8).exp2()


class MatrixGroup:
    """Matrices of one shape and role are quantized as one stack."""

    def __init__(self, matrices: list[Tensor], role: Role, hessians: list[Tensor], config: Config) -> None:
        self.matrices = torch.stack(matrices).float()
        self.feedback = error_feedback(torch.stack(hessians)) if hessians else None
        # The embedding and the head suffer most from rounding, so they have settings of their own.
        in_block = role in (Role.ATTENTION, Role.MLP)
        self.top = 2 ** ((config.quant_bits if in_block else config.embed_bits) - 1) - 1
        self.widest_steps = self.matrices.abs().amax(2, keepdim=True) / self.top  # These clip no weight.
        share = {Role.ATTENTION: ATTENTION_STEP, Role.MLP: 1}.get(role, config.embed_step)
        self.unit_steps = share * on_coarse_grid(self.matrices.square().mean(2, keepdim=True).sqrt())
        self.finest_steps = self._steps_of_least_error()

    def quantize(self, coarseness: float | None) -> list[StoredTensor]:
        """Round in steps of `2 ** coarseness` times each row's RMS, or with None as the challenge does."""
        if coarseness is None:
            steps = self.widest_steps.clamp(min=CHALLENGE_STEP).half()
        else:
            steps = (2**coarseness * self.unit_steps).maximum(self.finest_steps).half()
        values = self.matrices / steps
        if self.feedback:
            codes = round_with_feedback(values, self.top, self.feedback)
        else:
            codes = values.round().clamp(-self.top, self.top)
        return list(map(StoredTensor, codes.to(torch.int8).contiguous().cpu(), steps.cpu()))

    def _steps_of_least_error(self) -> Tensor:
        """Return the steps below which clipping a row's largest weights costs more than it gains."""
        widest = on_coarse_grid(self.widest_steps).clamp(min=2 * SMALLEST_STEP)
        trials = torch.stack([widest * 2 ** (-eighths / 8) for eighths in range(8)])
        errors = [
            ((self.matrices / steps).round().clamp(-self.top, self.top) * steps - self.matrices).norm(dim=2)
            for steps in trials
        ]
        return trials.take_along_dim(torch.stack(errors).argmin(0)[None, ..., None], dim=0)[0]


@torch.no_grad()
def quantize(
    weights: dict[str, Tensor],
    roles: dict[str, Role],
    config: Config,
    hessians: dict[str, Tensor] | None = None,
    budget: int = 0,
) -> dict[str, StoredTensor]:
    """Quantize a model's weights: by GPTQ where a matrix has a Hessian, and to the nearest code elsewhere.

    With a `budget`, the steps are the finest for which `pack_artifact` gives at most that many bytes.
    """
    hessians = hessians or {}
    floats, alike = {}, defaultdict(list)
    for name, tensor in weights.items():
        if is_quantized(tensor, roles[name], config):
            alike[tensor.shape, roles[name], name in hessians].append(name)
        else:  # Every activation passes through the gains and scales, so they stay fp32 unless bytes count.
            precise = roles[name] is Role.CONTROL and not budget
            floats[name] = StoredTensor(tensor.to("cpu", torch.float32 if precise else torch.half, copy=True))
    groups = [
        MatrixGroup(
            [weights[name] for name in names], role, [hessians[name] for name in names if calibrated], config
        )
        for (_, role, calibrated), names in alike.items()
    ]

    def quantize_all(coarseness: float | None) -> dict[str, StoredTensor]:
        tensors = dict(floats)
        for names, group in zip(alike.values(), groups, strict=True):
            tensors.update(zip(names, group.quantize(coarseness), strict=True))
        return tensors

    if not budget:
        return quantize_all(None)
    count = sum(group.matrices.numel() for group in groups)
    return fit_budget(quantize_all, compressor_name(config), budget, count)


def is_quantized(tensor: Tensor, role: Role, config: Config) -> bool:
    return role is not Role.CONTROL and tensor.numel() > config.keep_float_max_numel


def count_codes(model: LanguageModel, budget: int) -> tuple[int, int]:
    """Return how many weights become codes, and the bytes of the others. Refuse a budget below those."""
    roles, weights = model.roles(), model.stored_weights()
    codes = sum(
        part.numel() for name, part in weights.items() if is_quantized(part, roles[name], model.config)
    )
    float_bytes = 2 * (model.count_parameters() - codes)
    if budget < float_bytes:
        raise InputError(
            f"ARTIFACT_BYTES leaves {budget:,} bytes, and the weights that stay floats take {float_bytes:,}. "
            "Raise it, or lower KEEP_FLOAT_MAX_NUMEL."
        )
    return codes, float_bytes


def fit_budget(
    quantize_all: Callable[[float], dict[str, StoredTensor]], compressor: str, budget: int, count: int
) -> dict[str, StoredTensor]:
    """Search for the coarseness at which `count` codes fill the budget. Every trial is really packed.

    Twice the step saves one bit a code, which gives the first guesses. Bisection takes over if they miss.
    """
    slack = min(budget / 400, 4096)
    too_fine, fits = FINEST, COARSEST  # The answer lies between these two.
    best, best_size = None, 0
    guess = 2.05 - 8 * budget / max(1, count)  # This would be right for Gaussian weights.
    for trial in range(24):
        coarseness = guess if trial < 8 and too_fine < guess < fits else (too_fine + fits) / 2
        if guess <= FINEST and too_fine == FINEST:  # The budget may be more than the bits can fill.
            coarseness = FINEST
        tensors = quantize_all(coarseness)
        size = len(pack_artifact(tensors, compressor))
        if size > budget:
            too_fine = coarseness
        else:
            fits = coarseness
            if size == best_size < budget - 1000:  # The bits allow no more. Nearer sizes can tie by chance.
                break
            if size > best_size:
                best, best_size = tensors, size
            if size >= budget - slack:
                break
        guess = coarseness + (size - budget + slack / 2) * 8 / max(1, count)
    if best is None:
        raise InputError(
            f"the weights take {size:,} bytes even with the coarsest steps, and the budget is {budget:,}. "
            "Raise ARTIFACT_BYTES, or lower KEEP_FLOAT_MAX_NUMEL."
        )
    return best


# ---- GPTQ (Frantar et al., 2022): round a matrix so that its outputs on real inputs change little ----
# The columns are rounded one at a time, and each one's error is made up for in the columns that are still to
# come. The Hessian `H = X^T X` of the matrix's inputs `X` says which columns can stand in for which.

GPTQ_BLOCK_COLUMNS = 128
GPTQ_DAMPING = 0.01  # Adding this share of the mean diagonal keeps a Hessian invertible.


class ErrorFeedback(NamedTuple):
    """GPTQ needs only this much of a stack of Hessians."""

    # (matrices, columns). The columns with the largest inputs are rounded first.
    order: Tensor
    # (matrices, columns, columns). Row j says how much of column j's error each later column takes.
    shares: Tensor


@torch.no_grad()
def collect_hessians(
    model: LanguageModel, batches: Iterable[Tensor], seconds: float = math.inf
) -> tuple[dict[str, Tensor], int]:
    """Return `X^T X` for each matrix, summed over the batches of ids, and the number of tokens read.

    A looped layer adds the inputs of all its visits.
    After the first batch, another is read only if it is likely to end within `seconds`.
    """
    hessians: dict[str, Tensor] = {}

    def add_inputs(point: HookPoint, inputs: Tensor, outputs: Tensor) -> Tensor:
        if point.matrix:
            rows = inputs.flatten(0, -2).float()
            hessians[point.matrix] = rows.T @ rows + hessians.get(point.matrix, 0)
        return outputs

    started, tokens = time.perf_counter(), 0
    with model.hooked(add_inputs):
        for done, ids in enumerate(batches, 1):
            model.logits(ids)[0, 0, 0].item()  # Reading a value waits for a GPU, so the clock is true.
            tokens += ids.numel()
            if (time.perf_counter() - started) * (done + 1) / done > seconds:
                break
    return hessians, tokens


def error_feedback(hessians: Tensor) -> ErrorFeedback:
    """Factor a stack of Hessians. The result does not depend on the steps, so one serves a whole search."""
    orders, shares = [], []
    for hessian in hessians:
        order = hessian.diagonal().argsort(descending=True, stable=True)
        damped = hessian[order][:, order].double()
        damped.diagonal().add_(GPTQ_DAMPING * damped.diagonal().mean() + 1e-30)
        factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True)
        orders.append(order)
        shares.append((factor / factor.diagonal()[:, None]).float())
    return ErrorFeedback(torch.stack(orders), torch.stack(shares))


def round_with_feedback(values: Tensor, top: int, feedback: ErrorFeedback) -> Tensor:
    """Round (matrices, rows, columns), given in steps, to whole numbers from -top to top.

    Matrices of one shape are rounded together, because a GPU's time here goes by the number of calls.
    """
    order, shares = feedback
    columns = values.mT.take_along_dim(order[:, :, None], dim=1).contiguous()
    codes = torch.empty_like(columns)
    for start in range(0, order.size(1), GPTQ_BLOCK_COLUMNS):
        stop = min(start + GPTQ_BLOCK_COLUMNS, order.size(1))
        for j in range(start, stop):
            codes[:, j] = columns[:, j].round().clamp(-top, top)
            columns[:, j] -= codes[:, j]  # From here on, the column holds its rounding error.
            columns[:, j + 1 : stop].addcmul_(shares[:, j, j + 1 : stop, None], columns[:, j, None], value=-1)
        # The columns after the block take all of its errors in one product.
        columns[:, stop:] -= shares[:, start:stop, stop:].mT @ columns[:, start:stop]
    return codes.take_along_dim(order.argsort()[:, :, None], dim=1).mT


# ---- The artifact. docs/scoring.md gives its layout. ----
# An index and the raw arrays go through zlib or LZMA. With COMPRESSOR=ans, the matrices' codes go through an
# entropy coder instead, since they are close to independent and only their histogram is worth modelling.

ARTIFACT_FORMAT = "bese-artifact"
ARTIFACT_VERSION = 2
MAX_ARTIFACT_WEIGHTS = 1 << 30  # A damaged index must not ask for all of the memory.
XZ_MAGIC = b"\xfd7zXZ\0"
# A weight says nothing of its neighbour, so LZMA gets no context bits and does little searching.
LZMA_FILTER = {"id": lzma.FILTER_LZMA2, "lc": 0, "lp": 0, "pb": 0, "dict_size": 4096, "mf": lzma.MF_BT4}


def entropy_coding() -> Any:
    """Import constriction, which only the runs that use it need."""
    try:
        import constriction
    except ImportError:
        raise InputError(
            "this needs constriction. Install it with: pip install 'constriction~=0.5.0'"
        ) from None
    return constriction.stream


def code_histogram(symbols: np.ndarray) -> np.ndarray:
    """Return the square roots of the 256 counts as bytes. Rounding them costs no more than chance does."""
    roots = np.sqrt(torch.from_numpy(symbols).bincount(minlength=256).numpy())
    return np.ceil(roots * min(1, 254 / max(1, roots.max()))).astype(np.uint8)


def code_distribution(histogram: np.ndarray) -> Any:
    return entropy_coding().model.Categorical(histogram.astype(np.float64) ** 2, perfect=False)


def pack_artifact(tensors: dict[str, StoredTensor], compressor: str) -> bytes:
    """Return the file's bytes. `compressor` is "zlib", "lzma" or "ans"."""
    if compressor not in ("zlib", "lzma", "ans"):
        raise InputError(f"{compressor!r} is no compressor. Give zlib, lzma or ans.")
    coder = entropy_coding().stack.AnsCoder() if compressor == "ans" else None
    index, arrays = [], []
    for name, (values, steps) in reversed(tensors.items()):  # ANS decodes in reverse order.
        array = values.cpu().numpy()
        kind = "ans" if coder and steps is not None else array.dtype.name
        if coder and steps is not None:
            symbols = array.reshape(-1).view(np.uint8)
            array = code_histogram(symbols)
            coder.encode_reverse(symbols.astype(np.int32), code_distribution(array))
        index.append([name, kind, list(values.shape)])
        arrays.append(array.tobytes() + (b"" if steps is None else steps.cpu().numpy().tobytes()))
    words = coder.get_compressed().tobytes() if coder else b""
    head = {
        "format": ARTIFACT_FORMAT,
        "version": ARTIFACT_VERSION,
        "crc32": zlib.crc32(words),
        "tensors": index[::-1],
    }
    plain = json.dumps(head, separators=(",", ":")).encode() + b"\n" + b"".join(arrays[::-1])
    if compressor == "zlib":
        return zlib.compress(plain, 9)
    return lzma.compress(plain, filters=[LZMA_FILTER]) + words


def unpack_artifact(content: bytes) -> dict[str, StoredTensor]:
    """Undo `pack_artifact`. `read_artifact` turns the errors of a damaged file into an InputError."""
    stream = lzma.LZMADecompressor() if content.startswith(XZ_MAGIC) else zlib.decompressobj()
    payload, words = stream.decompress(content, 5 * MAX_ARTIFACT_WEIGHTS), stream.unused_data
    if not stream.eof:
        raise ValueError("it is cut short")
    if not payload.startswith(b"{"):
        raise ValueError("it has no index. If bese 0.1 wrote it, only an installed bese reads it")
    plain = io.BytesIO(payload)
    head = json.loads(plain.readline())
    check_version(head, ARTIFACT_VERSION)
    if zlib.crc32(words) != head["crc32"]:
        raise ValueError("its checksum is wrong")

    def read(kind: str, *shape: int) -> np.ndarray:
        size = math.prod(shape) * np.dtype(kind).itemsize
        return np.frombuffer(plain.read(size), kind).reshape(shape).copy()

    tensors, coder, count = {}, None, 0
    for name, kind, shape in head["tensors"]:
        count += math.prod(map(int, shape))
        if type(name) is not str or min(shape, default=0) < 0 or count > MAX_ARTIFACT_WEIGHTS:
            raise ValueError("its index is wrong, or has over 2**30 weights")
        if kind == "ans":
            coder = coder or entropy_coding().stack.AnsCoder(np.frombuffer(words, np.uint32))
            symbols = coder.decode(code_distribution(read("uint8", 256)), math.prod(shape))
            values = symbols.astype(np.int8).reshape(shape)
        else:
            values = read(kind, *shape)
        steps = torch.from_numpy(read("float16", shape[0], 1)) if values.dtype == np.int8 else None
        tensors[name] = StoredTensor(torch.from_numpy(values), steps)
    return tensors


def read_artifact(
    path: Path, unpack: Callable[[bytes], dict[str, StoredTensor]] = unpack_artifact
) -> dict[str, Tensor]:
    """Return the float32 weights that an artifact stands for."""
    content = read_file(path, "model")
    try:
        return {name: stored.weights() for name, stored in unpack(content).items()}
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path}: damaged model: {error}. Copy it or train it again.") from None


# ---- bese/gpt/score.py ---------------------------------------------------------------------------
# Bits per byte is the loss of every token but the first, over the bytes that those tokens stand for.
#
# The tokens are cut into spans: one for the whole stream, or one for each document. A span is cut into windows,
# which may overlap as context but never as targets. So every target is scored exactly once, in every mode.

TTT_EPS = 1e-10
Report = Callable[[float], None]
SummedLoss = Callable[[Tensor, Tensor], Tensor]


def ignore_progress(share: float) -> None:
    pass


class ScoredWindow(NamedTuple):
    """The model reads the positions from `start` up to `stop`, and those from `first` on are scored."""

    start: int
    first: int
    stop: int


def sliding_windows(targets: int, length: int, stride: int) -> Iterator[ScoredWindow]:
    """Yield a window every `stride` tokens. Each scores the targets that no earlier one reached."""
    stride = stride or length
    for start in range(0, max(1, targets - length + stride), stride):
        yield ScoredWindow(start, start + length - stride if start else 0, start + length)


def ttt_windows(targets: int, config: Config) -> Iterator[ScoredWindow]:
    """Each window ends with a chunk. Where the document ends has no effect on any context."""
    chunk = min(config.ttt_chunk, config.context)
    for first in range(0, targets, chunk):
        yield ScoredWindow(max(0, first + chunk - config.context), first, first + chunk)


def inputs_and_targets(windows: Sequence[tuple[np.ndarray, ScoredWindow]], rows: int, length: int) -> Tensor:
    """Return (2, rows, length). A window that passes its span's end is padded, not dropped."""
    batch = np.zeros((2, rows, length), np.int64)
    batch[1] = UNSCORED
    for row, (span, (start, first, stop)) in enumerate(windows):
        stop = min(stop, len(span) - 1)
        batch[0, row, : stop - start] = span[start:stop]
        batch[1, row, first - start : stop - start] = span[first + 1 : stop + 1]
    return torch.from_numpy(batch)


def score_from_nats(nats: float, tokens: int, text_bytes: int) -> Score:
    return Score(nats / tokens, nats / math.log(2) / text_bytes, tokens, text_bytes)


class Adapters:
    """Score-first test-time training. Each LoRA adapter adds `TTT_SCALE * B A x` to one module's output.

    A document is cut into chunks. A chunk's losses go into the score first, and only then do the adapters
    take a step on them. Every document starts from the same adapters, so its score depends on no other
    document, and therefore on neither the batch size nor the number of ranks.

    A looped layer has other adapters on each visit. A document's matrices lie end to end in its row of
    `values`, so that one operation updates them all.
    """

    def __init__(self, model: LanguageModel, config: Config, compiles: bool = False) -> None:
        self.model, self.config = model, config
        weights = next(model.parameters())
        random = np.random.RandomState(0)  # NumPy promises that this generator's numbers will never change.
        parts = []

        def add_matrices(point: HookPoint, x: Tensor, y: Tensor) -> Tensor:
            if point.adapts:
                if x.ndim < 3 or len(x) != 3:
                    raise InputError(f"ttt needs (batch, time, width) at {point.name}. Set its adapts=False.")
                parts.append(random.uniform(-1, 1, config.ttt_rank * x.size(-1)) / np.sqrt(x.size(-1)))
                parts.append(np.zeros(config.ttt_rank * y.size(-1)))  # B starts at zero.
            return y

        with torch.no_grad(), model.hooked(add_matrices):
            model.predict(torch.zeros(3, 1, dtype=torch.int64, device=weights.device))
        if not parts:
            raise InputError("the model has nothing that adapts, so ttt cannot score it. Use another mode.")
        self.sizes = [len(part) for part in parts]
        self.initial = torch.from_numpy(np.concatenate(parts)).to(weights)
        self.unused: list[Tensor] = []
        self.compiled: Any = torch.compile(self._losses, fullgraph=True) if compiles else None

    @contextmanager
    def attached(self, documents: int) -> Iterator[None]:
        """Start new adapters for this many documents, and hook them into the model."""
        self.values = self.initial.repeat(documents, 1)
        self.squares, self.steps = torch.zeros_like(self.values), 0
        with self.model.hooked(self._add_adapter):
            yield

    def predict(self, ids: Tensor, last: int, cache: dict[str, Any] | None = None) -> Tensor:
        """Do as the model's `predict` does, with the adapters."""
        return self._predict(self.values, ids, last, cache)

    @torch.enable_grad()
    def score_then_learn(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Return the losses of `targets`, which follow the last ids. Then take one AdamW step on them.

        There may be fewer rows than before: the documents at the end of the batch have then ended.
        """
        config, rows = self.config, len(ids)
        values, squares = self.values[:rows].detach().requires_grad_(), self.squares[:rows]
        # A first chunk has no context, and its shape would need a graph of its own.
        find_losses = self._compiled_losses if self.compiled and self.steps else self._losses
        losses = find_losses(values, ids, targets)
        (gradient,) = torch.autograd.grad(losses.mean(1).sum(), values)
        self.steps += 1
        squares.mul_(config.ttt_beta2).addcmul_(gradient, gradient, value=1 - config.ttt_beta2)
        denominator = (squares / (1 - config.ttt_beta2**self.steps)).sqrt_().add_(TTT_EPS)
        decay = 1 - config.ttt_lr * config.ttt_weight_decay
        # This AdamW has no momentum.
        values.detach().mul_(decay).addcdiv_(gradient, denominator, value=-config.ttt_lr)
        return losses.detach()

    def _compiled_losses(self, *inputs: Tensor) -> Tensor:
        """Use one graph for all lengths and batches. It needs two rows, so a lone row is doubled."""
        rows = len(inputs[0])
        values, ids, targets = (part.repeat(2 if rows == 1 else 1, 1) for part in inputs)
        for tensor, dimensions in (values, [0]), (ids, [0, 1]), (targets, [0]):
            torch._dynamo.maybe_mark_dynamic(tensor, dimensions)
        return self.compiled(values, ids, targets)[:rows]

    def _losses(self, values: Tensor, ids: Tensor, targets: Tensor) -> Tensor:
        return token_losses(self._predict(values, ids, targets.size(1), None), targets)

    def _predict(self, values: Tensor, ids: Tensor, last: int, cache: dict[str, Any] | None) -> Tensor:
        self.unused = list(values.to(self.model.compute_dtype).split(self.sizes, dim=1))
        return self.model.predict(ids, last, cache)

    def _add_adapter(self, point: HookPoint, x: Tensor, y: Tensor) -> Tensor:
        if not point.adapts:
            return y
        a, b = (self.unused.pop(0).unflatten(1, (self.config.ttt_rank, -1)) for _ in range(2))
        low_rank = x.reshape(len(a), -1, x.size(-1)).to(a.dtype) @ a.mT
        return y + (self.config.ttt_scale * low_rank @ b).view_as(y).to(y.dtype)


class Evaluator:
    """This scores one array of tokens. The ranks share the work."""

    def __init__(self, tokens: np.ndarray, text_bytes: int, config: Config, runtime: Runtime) -> None:
        self.tokens, self.config, self.runtime = tokens, config, runtime
        self.targets, self.text_bytes = len(tokens) - 1, text_bytes
        if self.text_bytes == 0:
            raise InputError("the validation tokens stand for no bytes. Give documents that hold text.")
        if config.eval_mode != "stream" and config.bos_id < 0:
            raise InputError("these shards have no BOS to mark their documents. Score them in stream mode.")

    def scorer(self, model: LanguageModel, report: Report = ignore_progress) -> Callable[[], Score]:
        """Compile what the config's mode needs, and return a function that takes the score.

        Test-time training is slow, so it tells `report` what share of this rank's chunks it has scored.
        """
        config = self.config
        if config.eval_mode != "ttt":
            documents = config.eval_mode == "documents"
            summed_loss = self.runtime.compiled(model)
            if self.runtime.compiles:
                self._first_pass(summed_loss, config.eval_stride, documents)
            return partial(self.score, summed_loss, config.eval_stride, documents=documents)
        adapters = Adapters(model, config, self.runtime.compiles)
        if self.runtime.compiles:
            self._first_chunks(adapters)
        return partial(self.score_ttt, adapters, report)

    def rehearse(self, model: LanguageModel) -> None:
        """Make one pass of the largest shape that each of the run's scores needs."""
        config, summed_loss = self.config, self.runtime.compiled(model)
        self._first_pass(summed_loss, 0, documents=False)
        if config.eval_mode == "ttt":
            self._first_chunks(Adapters(model, config, self.runtime.compiles))
        elif config.eval_mode == "documents" or config.eval_stride:
            self._first_pass(summed_loss, config.eval_stride, config.eval_mode == "documents")

    @torch.no_grad()
    def score(self, summed_loss: SummedLoss, stride: int = 0, *, documents: bool = False) -> Score:
        """Score with fixed weights. With `documents`, no window reaches back past its document's BOS."""
        totals = self._new_totals()
        for ids, targets in self._passes(stride, documents):
            totals[0] += summed_loss(ids, targets)
            totals[1] += (targets != UNSCORED).sum()
        return self._score_of(totals)

    def score_ttt(self, adapters: Adapters, report: Report = ignore_progress) -> Score:
        """Score each document while its own adapters learn from it."""
        runtime, size, totals = self.runtime, self.config.ttt_batch_documents, self._new_totals()
        # Documents of like length share a batch, and dealing them out in turn gives the ranks equal work.
        mine = sorted(self._documents(), key=len, reverse=True)[runtime.rank :: runtime.ranks]
        done, chunks = 0, sum(1 for span in mine for _ in ttt_windows(len(span) - 1, self.config))
        for at in range(0, len(mine), size):
            for losses, targets in self._adapt_to(mine[at : at + size], adapters):
                totals[0] += losses.sum(dtype=torch.float64)
                totals[1] += (targets != UNSCORED).sum()
                done += len(targets)
                report(done / chunks)
        score = self._score_of(totals)  # It is the same on every rank, so they all stop or none does.
        if not math.isfinite(score.val_loss):
            raise InputError(f"test-time training diverged with TTT_LR={self.config.ttt_lr}. Lower TTT_LR.")
        return score

    def _passes(self, stride: int, documents: bool) -> Iterator[Tensor]:
        """Yield this rank's windows. All passes are padded to one shape, so one graph serves them."""
        config, runtime, length = self.config, self.runtime, self.config.context
        spans = self._documents() if documents else [self.tokens]
        windows = (
            (span, window) for span in spans for window in sliding_windows(len(span) - 1, length, stride)
        )
        mine = islice(windows, runtime.rank, None, runtime.ranks)
        pass_tokens = min(config.val_batch_size // runtime.ranks, config.micro_batch_tokens)
        batch = list(islice(mine, max(1, pass_tokens // length)))
        rows = len(batch)
        while batch:
            yield self._inputs_and_targets(batch, rows, length)
            batch = list(islice(mine, rows))

    @torch.no_grad()
    def _first_pass(self, summed_loss: SummedLoss, stride: int, documents: bool) -> None:
        for ids, targets in islice(self._passes(stride, documents), 1):
            summed_loss(ids, targets)

    def _first_chunks(self, adapters: Adapters) -> None:
        """Adapt to made-up documents: a first chunk, which is never compiled, and one with full context."""
        config, chunk = self.config, min(self.config.ttt_chunk, self.config.context)
        rows = min(config.ttt_batch_documents, -(-len(self._documents()) // self.runtime.ranks))
        ids = torch.zeros(rows, config.context, dtype=torch.int64, device=self.runtime.device)
        with adapters.attached(rows):
            for length in chunk, config.context:
                adapters.score_then_learn(ids[:, :length], ids[:, :chunk])

    def _adapt_to(self, batch: list[np.ndarray], adapters: Adapters) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the losses and the targets of each chunk. The longest documents must come first."""
        with adapters.attached(len(batch)):
            for window in ttt_windows(len(batch[0]) - 1, self.config):
                unfinished = [(span, window) for span in batch if len(span) - 1 > window.first]
                ids, targets = self._inputs_and_targets(
                    unfinished, len(unfinished), window.stop - window.start
                )
                targets = targets[:, window.first - window.start :]
                yield adapters.score_then_learn(ids, targets), targets

    def _documents(self) -> list[np.ndarray]:
        """Return the documents. Each runs from its BOS to the next BOS, which is its last target."""
        starts = 1 + np.flatnonzero(self.tokens[1:-1] == self.config.bos_id)
        return [self.tokens[start : stop + 1] for start, stop in pairwise([0, *starts, self.targets])]

    def _inputs_and_targets(
        self, windows: Sequence[tuple[np.ndarray, ScoredWindow]], rows: int, length: int
    ) -> Tensor:
        batch = inputs_and_targets(windows, rows, length)
        return self.runtime.pinned(batch).to(self.runtime.device, non_blocking=True)

    def _new_totals(self) -> Tensor:
        """Return room for the nats and for the number of targets that were scored."""
        return torch.zeros(2, dtype=torch.float64, device=self.runtime.device)

    def _score_of(self, totals: Tensor) -> Score:
        self.runtime.sum_over_ranks(totals)
        nats, scored = totals.tolist()
        if scored != self.targets:
            raise RuntimeError(f"scored {scored:.0f} of {self.targets} targets")
        return score_from_nats(nats, self.targets, self.text_bytes)


# ---- bese/gpt/checkpoint.py ----------------------------------------------------------------------
# All that a run writes and reads back: its folder, its checkpoints, its trained weights, and INIT_FROM.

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


# ---- bese/gpt/checks.py --------------------------------------------------------------------------
# Check that a model is causal, that it can be scored, and that its gradients are right.
#
# A costly run should fail in its first minute or not at all, so all of these run before the first step.

CAUSALITY_TOLERANCE = 1e-3  # in nats. A model may round differently when later tokens change its shapes.
PROBE_VALUES = 32
PROBE_TOLERANCE = 2e-3  # in nats


@contextmanager
def in_full_precision(model: LanguageModel) -> Iterator[None]:
    """Compute in true float32, which gives nearly the same result on every device."""
    dtype, precision = model.compute_dtype, torch.get_float32_matmul_precision()
    model.compute_dtype = torch.promote_types(dtype, torch.float32)
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        model.compute_dtype = dtype
        torch.set_float32_matmul_precision(precision)


@contextmanager
def with_noisy_weights(model: LanguageModel, std: float) -> Iterator[None]:
    """Add noise to the weights for a while. A new model's zero matrices would hide every fault."""
    saved = {name: weights.clone() for name, weights in model.state_dict().items()}
    generator = torch.Generator().manual_seed(0)
    for weights in model.state_dict().values():
        weights += std * torch.randn(weights.shape, generator=generator).to(weights)
    try:
        yield
    finally:
        model.load_state_dict(saved)


def made_up_ids(model: LanguageModel, length: int) -> Tensor:
    """Return two rows of ids that look random and never change. The first row has a BOS in its middle."""
    config = model.config
    ids = ((torch.arange(2 * length) + 7) ** 2 * 40503 % 65521 % config.vocab_size).view(2, length)
    ids[0, length // 2] = max(0, config.bos_id)
    return ids.to(next(model.parameters()).device)


@torch.no_grad()
def require_causal(model: LanguageModel) -> None:
    """Refuse a model in which a prediction changes with later tokens or with another row of the batch.

    This catches mistakes, such as a missing mask or a norm over time. The proof is `bese compress`.
    """
    name, length, size = model.config.model_file or "the model", model.config.context, model.config.vocab_size
    ids = made_up_ids(model, length)
    cuts = {1, 2, length // 3, length // 2, length // 2 + 1, length - 2, length - 1}
    with in_full_precision(model):
        expected = model.logits(ids)[0].log_softmax(-1)
        if (model.logits(ids)[0].log_softmax(-1) - expected).abs().max() > CAUSALITY_TOLERANCE:
            raise InputError(
                f"{name}: it gives other logits each time, so it has no one score. Draw random numbers, as "
                "dropout does, only if `self.training`."
            )
        for cut in sorted(cut for cut in cuts if cut > 0):
            changed = (ids + 1 + cut % (size - 1 or 1)) % size
            changed[0, :cut] = ids[0, :cut]
            moved = (model.logits(changed)[0, :cut].log_softmax(-1) - expected[:cut]).abs().amax(-1)
            if moved.max() > CAUSALITY_TOLERANCE:
                raise InputError(
                    f"{name}: it failed the causality check, so it has no score. The prediction at position "
                    f"{int(moved.argmax())} changed with the tokens from position {cut} on, or with another "
                    "row. Let it look only backwards."
                )


@torch.no_grad()
def probe_model(model: LanguageModel) -> list[float]:
    """Return a few losses on fixed ids. Other code that gives the same values is the same model."""
    ids = made_up_ids(model, model.config.train_seq_len + 1)[:1]
    with in_full_precision(model):
        losses = model.losses(ids[:, :-1], ids[:, 1:])[0]
    return [round(loss, 5) for loss in losses.flip(0)[:: -(-len(losses) // PROBE_VALUES)].tolist()]


def matches_probe(model: LanguageModel, stored: list[float]) -> bool:
    found = probe_model(model)
    return len(found) == len(stored) and all(
        abs(now - then) <= PROBE_TOLERANCE for now, then in zip(found, stored, strict=True)
    )


def rehearse_scoring(model: LanguageModel, evaluator: Evaluator, budget: int) -> None:
    """Run every stage that follows training, on little data. `model` must be one that can be thrown away."""
    config, roles = model.config, model.roles()
    with with_noisy_weights(model, std=0.05):
        require_causal(model)
        probe_model(model)
        ids = made_up_ids(model, config.train_seq_len)
        hessians = collect_hessians(model, [ids])[0] if config.quantizer == "gptq" else {}
        weights = model.stored_weights()
        kinds = {(weights[name].shape, roles[name]): name for name in weights if weights[name].ndim == 2}
        sample = {name: weights[name][:8] for name in kinds.values()}
        tensors = quantize(sample, roles, replace(config, keep_float_max_numel=0), hessians)
        unpack_artifact(pack_artifact(tensors, compressor_name(config)))
        del hessians
        if budget:  # Only a tight budget needs the real search to show that it can be met.
            codes, float_bytes = count_codes(model, budget)
            if budget < float_bytes + codes / 4 + 400 * len(weights):
                quantize(weights, roles, config, budget=budget)
        with torch.no_grad():  # Sampling and compressing start from one token.
            model.predict(ids[:1, :1], 1, {})
        evaluator.rehearse(model)


# ---- The gradients ----
# A wrong kernel, or a fault in the compiler, raises no error: the model just learns less. So the loss is
# compiled as training will use it, and every gradient is compared with that of plain torch in float32.

CHECKED_ROWS = 8
FEW_VALUES = 64
# A gradient may be off by this share of its length, plus a multiple of what bf16 costs the plain model.
GRADIENT_TOLERANCE = 0.02
ROUNDING_ALLOWANCE = 3


class Kernels(NamedTuple):
    """One way to compute a step."""

    triton: bool
    cudnn: bool

    def __str__(self) -> str:
        return ("triton" if self.triton else "torch") + ("+cudnn" if self.cudnn else "")


def choose_kernels(trainer: Trainer, first_batch: Callable[[int], Tensor]) -> list[str]:
    """Take the fastest kernels whose gradients are right on every rank, or refuse. Return lines for the log.

    `first_batch` gives a step's batch for a context length.
    """
    config, runtime, model = trainer.config, trainer.runtime, trainer.model
    hopper = runtime.on_cuda and torch.cuda.get_device_capability(runtime.device)[0] == 9
    suits = hopper and runtime.compiles and runtime.dtype == torch.bfloat16 and type(model) is GPT
    fused = [True, False] if config.kernels == "1" or (config.kernels == "auto" and suits) else [False]
    lines: list[str] = []
    for kernels in (
        Kernels(triton, cudnn) for cudnn in sorted({runtime.on_cuda, False})[::-1] for triton in fused
    ):
        model.fused, trainer.uses_cudnn = kernels
        if not (any(kernels) or runtime.compiles):
            return lines  # This is plain torch itself.
        try:
            error, failure = check_gradients(trainer, first_batch)
        except Exception as cause:  # Triton, cuDNN and the compiler raise many unrelated types.
            if not any(kernels) or isinstance(cause, torch.OutOfMemoryError):
                raise
            error, failure = 0.0, f"{type(cause).__name__}: {cause}".splitlines()[0]
        failures = torch.tensor(float(bool(failure)), device=runtime.device)
        runtime.sum_over_ranks(failures)
        if not failures:
            return [*lines, f"kernels:{kernels} worst_gradient_error:{error:.4f}"]
        failure = failure or "another rank failed"
        lines.append(f"NOTICE: the kernels {kernels} failed their check, so they are not used: {failure}")
        torch.compiler.reset()  # No graph of the failed kernels may be used again, even from the disk.
        torch._functorch.config.enable_autograd_cache = False
    raise InputError(
        f"torch {torch.__version__} compiles this model wrongly here: {failure}. Install another version of "
        "torch, or set COMPILE=0."
    )


def check_gradients(trainer: Trainer, first_batch: Callable[[int], Tensor]) -> tuple[float, str]:
    """Return the worst relative error of a large parameter's gradient, and the failure if there is one."""
    config, model = trainer.config, trainer.model
    head, hidden = (
        config.model_dim // config.num_heads,
        config.mlp_hidden or config.mlp_mult * config.model_dim,
    )
    if model.fused and not isinstance(model, GPT):
        return 0.0, "the model is no GPT"
    if model.fused and (
        head.bit_count() > 1 or config.rope_dims.bit_count() > 1 or (config.model_dim | hidden) % 8
    ):
        return 0.0, "they need powers of two for a head's size and ROPE_DIMS, and widths that 8 divides"
    worst = 0.0
    with with_noisy_weights(model, std=0.02):
        for schedule in schedule_forms(config):
            trainer.follow(schedule)
            fast, rounded, exact = _three_gradients(trainer, first_batch(schedule.seq_len)[0])
            for name, allowed in _allowed_errors(exact, rounded).items():
                error, length = (fast[name] - exact[name]).norm(), exact[name].norm()
                if not error <= allowed:  # This also catches NaN.
                    return 0.0, f"the gradient of {name} is off by {error / length:.1%}"
                if length and exact[name].numel() >= FEW_VALUES:
                    worst = max(worst, float(error / length))
    return worst, ""


def _three_gradients(trainer: Trainer, one_pass: Tensor) -> list[dict[str, Tensor]]:
    """Return the gradients as training computes them, from plain torch, and from plain torch in float32."""
    model, fused = trainer.model, trainer.model.fused
    if type(model) is GPT:  # The pass has its full size, but the slow plain model needs only the scored rows.
        rows = torch.linspace(0, one_pass.size(1) - 1, CHECKED_ROWS).long().unique().tolist()
        parts = [one_pass[:, row : row + 1] for row in rows]
        checked = one_pass.clone()
        checked[1] = UNSCORED
        checked[1, rows] = one_pass[1, rows]
    else:  # A user's loss need not be a sum over the rows.
        checked = one_pass[:, :2]
        parts = [checked]

    def gradients() -> dict[str, Tensor]:
        return {name: trainer.gradient_of[weights].clone() for name, weights in model.named_parameters()}

    def plain_gradients(seed: int) -> dict[str, Tensor]:
        trainer.zero_gradients()
        model.fused = False
        with seeded(seed):
            for ids, targets in parts:
                (model.training_loss(ids, targets) / trainer.config.train_batch_tokens).backward()
        model.fused = fused
        return gradients()

    # Compiled dropout draws other numbers than torch's own, so a user's model is checked as it is scored.
    trainer.compute_gradients(checked[None], training=type(model) is GPT)
    fast, rounded = gradients(), plain_gradients(seed=0)
    with in_full_precision(model):  # If the loss is random even so, the other seed widens the allowance.
        return [fast, rounded, plain_gradients(seed=1)]


def _allowed_errors(exact: dict[str, Tensor], rounded: dict[str, Tensor]) -> dict[str, Tensor]:
    rounding = {name: (rounded[name] - exact[name]).norm() for name in exact}
    # A few values can round well by luck, so small parameters all get the largest error among them.
    small = [name for name in exact if exact[name].numel() < FEW_VALUES]
    if small:
        rounding |= dict.fromkeys(small, torch.stack([rounding[name] for name in small]).max())
    return {
        name: GRADIENT_TOLERANCE * exact[name].norm() + ROUNDING_ALLOWANCE * rounding[name] for name in exact
    }


# ---- bese/bundler/packed.py ----------------------------------------------------------------------
# Write and read the packed train_gpt.py: a compressed program in a few lines that unpack and run it.
#
# Packing blanks the comments and docstrings, and changes nothing else. Every statement keeps its line, so a
# traceback points into the readable source.

SOURCE_NAME = "train_gpt_source.py"


# ---- bese/gpt/train.py ---------------------------------------------------------------------------
# A whole run. `run_training` lists its stages, and `Run` has a method for each.

FIRST_STEPS_LOGGED = 10
PROGRESS_SECONDS = 20


class DivergedError(ArithmeticError):
    """The loss is no longer a finite number."""


@dataclass(frozen=True)
class TrainingResult:
    folder: Path
    summary: RunSummary

    @property
    def val_bpb(self) -> float:
        return self.summary.score.val_bpb

    @property
    def label(self) -> str:
        return self.summary.label


def run_training(config: Config, launcher: Launcher, echo: Echo) -> TrainingResult:
    require_suitable_machine(config)
    config, dataset = open_configured_dataset(config)
    blame_model_file = reporting_model_errors(config.model_file, config.model_source, any_error=False)
    with blame_model_file, join_ranks(config) as runtime, ExitStack() as cleanup:
        run = Run(config, dataset, runtime, launcher)
        run.open_folder(echo, cleanup)
        run.rehearse()
        run.begin()
        if (
            run.weights is None
        ):  # Otherwise an earlier attempt failed after its training, and only the rest is due.
            run.train()
            run.save_weights()
        model = run.trained_model()
        unquantized = run.validate(model)
        hessians = run.calibrate(model)
        artifact = run.write_artifact(model, hessians)
        return run.score(model, unquantized, artifact)


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class TrainingClock:
    """This counts training time, and tells when the cap is near.

    Those decisions rest on rank 0's clock, which each step's report carries, so all ranks decide alike.
    """

    def __init__(self, step: int = 0, seconds: float = 0.0) -> None:
        self.seconds_before_pause, self.running_since = seconds, math.inf
        self.step_seconds = seconds / max(1, step)  # This is the mean of all steps so far.
        self.recent_step_seconds = 0.0  # Steps get slower as the run goes on, so the mean is not enough.

    def seconds(self) -> float:
        return self.seconds_before_pause + max(0.0, time.perf_counter() - self.running_since)

    def start(self) -> None:
        self.running_since = time.perf_counter()

    def stop(self) -> None:
        self.seconds_before_pause, self.running_since = self.seconds(), math.inf

    def note_start_of(self, step: int, seconds: float) -> None:
        latest = seconds - self.step_seconds * (step - 2)
        self.recent_step_seconds += 0.1 * (latest - self.recent_step_seconds)
        self.step_seconds = seconds / (step - 1) if step > 1 else 0.0

    def end_of_step_after(self, step: int) -> float:
        # The latest report's clock was read four steps before the next step would end.
        return (step - 2) * self.step_seconds + 4 * max(self.step_seconds, self.recent_step_seconds)


class Run:
    def __init__(self, config: Config, dataset: Dataset, runtime: Runtime, launcher: Launcher) -> None:
        config = add_token_tree(config, dataset, launcher.token_tree)
        self.config, self.dataset, self.runtime, self.launcher = config, dataset, runtime, launcher
        self.step, self.clock, self.is_resumed = 0, TrainingClock(), False
        self.hardware, self.ranks = runtime.describe(), runtime.ranks  # These are what trained the weights.
        self.weights: dict[str, Tensor] | None = None  # Training ends by setting these.
        self.unread: deque[tuple[int, StepReport]] = deque()
        self.notes: list[str] = []  # These lines wait for the log to begin.
        self.experiment = config.experiment() | {
            "model_file_sha256": source_digest(config.model_source),
            "token_tree_sha256": source_digest(config.token_tree),
            "script_sha256": hashlib.sha256(launcher.script).hexdigest(),
        }
        model = build_model(config, runtime.dtype)
        if config.init_from:
            self.experiment["init_from_sha256"], line = load_initial_weights(model, dataset, launcher)
            self.notes.append(line)
        self.trainer = Trainer(model, runtime)

        dataset.check_shards(SPLITS if runtime.rank == 0 else ["val"])
        self.experiment["data_fingerprint"] = runtime.from_first_rank(
            "" if runtime.rank else dataset.fingerprint()
        )
        self.batches = TrainingBatches(dataset.shards["train"], config, runtime)
        self.evaluator = Evaluator(dataset.validation_tokens(), dataset.validation_bytes, config, runtime)
        if config.canonical_mask:
            refuse_masked_pairs(self.evaluator.tokens, config, f"{dataset.folder}, validation")
            with ThreadPoolExecutor(8) as pool:
                mine = dataset.shards["train"][runtime.rank :: runtime.ranks]
                list(pool.map(lambda path: refuse_masked_pairs(map_shard(path), config, path), mine))
            self.notes.append(f"canonical_mask:{canonical_mask(config.token_tree).mean():.2%} of all pairs")
        self.budget = artifact_budget(config, len(launcher.script))

    # ---- Before the first step ----

    def open_folder(self, echo: Echo, cleanup: ExitStack) -> None:
        """Claim the run's folder, and take up what an earlier attempt left there."""
        config, is_first = self.config, self.runtime.rank == 0
        claim = claim_folder(config, self.experiment, cleanup) if is_first else (Path(config.out_dir), "")
        folder, saved_name = self.runtime.from_first_rank(claim)
        self.writer = RunWriter(folder, echo, writes=is_first)
        cleanup.callback(self.writer.remove, RESERVE_NAME)
        if not saved_name:
            return
        path, is_trained = folder / saved_name, saved_name == WEIGHTS_NAME
        saved = read_weights_record(folder) if is_trained else self.launcher.read_checkpoint(path)
        if changes := differences(saved["experiment"], self.experiment, config):
            raise InputError(f"{path}: it was made with {'; '.join(changes)}. Resume with the same settings.")
        try:
            if is_trained:
                self.weights, self.hardware, self.ranks = saved["weights"], saved["hardware"], saved["ranks"]
            else:
                self.trainer.load_state_dict(saved["trainer"])
            model = self._scoring_model(self.weights or self.trainer.model.state_dict())
            is_same_model = not saved["probe"] or matches_probe(model, saved["probe"])
        except RuntimeError:  # The weights have other names or shapes.
            is_same_model = False
        if not is_same_model:
            raise InputError(
                f"{path}: a script with another model made it. Resume with the {SCRIPT_NAME} beside it."
            )
        self.step, self.clock, self.is_resumed = (
            saved["step"],
            TrainingClock(saved["step"], saved["seconds"]),
            True,
        )
        self.notes.append(f"resumed_from_step:{self.step}")

    def rehearse(self) -> None:
        """Try every later stage at a tiny size. This also compiles them, off the clock."""
        config, trainer = self.config, self.trainer
        rehearse_scoring(self._scoring_model(trainer.model.state_dict()), self.evaluator, self.budget)
        if self.weights is None and self.step < config.iterations:
            untouched = copy.deepcopy(trainer.state_dict())
            self.notes += choose_kernels(trainer, partial(self.batches.batch, 0))
            self.runtime.forget_peak_memory()
            for schedule in schedule_forms(config):
                for step in range(max(1, config.warmup_steps)):
                    trainer.step(self.batches.batch(step, schedule.seq_len), step, schedule)
            if config.model_source:  # Its code may act otherwise late in the run.
                late = schedule_at(config, 0.99)
                trainer.step(self.batches.batch(0, late.seq_len), 0, late)
                if config.checkpoint_every:
                    require_savable(trainer.optimizers, config.model_file)
            trainer.load_state_dict(untouched)
            self.runtime.wait_for_device()
            self.notes += [f"warmup_step:{config.warmup_steps}/{config.warmup_steps}"] * bool(
                config.warmup_steps
            )
            for percent in range(100):  # A user's `rate_scale` must not fail late either.
                schedule_at(config, percent / 100)

    def describe(self) -> list[str]:
        config, runtime, model = self.config, self.runtime, self.trainer.model
        passes, _ = split_batch(config, runtime.ranks, config.seq_lens[0][0])
        return [
            "settings: " + " ".join(f"{name.upper()}={value}" for name, value in config.recipe().items()),
            f"seed:{config.seed}",
            f"hardware:{runtime.describe()} dtype:{runtime.dtype} compile:{runtime.compiles:d} "
            f"torch:{torch.__version__}",
            f"world_size:{runtime.ranks} grad_accum_steps:{passes}",
            f"model_params:{model.count_parameters()}",
            *self.trainer.describe_rates(),
            f"val_loader:shards tokens:{self.evaluator.targets} bytes:{self.evaluator.text_bytes}",
            f"score_label: {self.dataset.label}",
            *describe_epochs(config, self.dataset.count_tokens("train")),
            *self.launcher.describe_size(model),
            *self.notes,
        ]

    def begin(self) -> None:
        """Write all that is known before training. Nothing in the folder has changed until now."""
        config, dataset, launcher, lines = self.config, self.dataset, self.launcher, self.describe()
        tokenizer = read_file(dataset.tokenizer_file, "tokenizer") if dataset.tokenizer_file else b""
        paths = {"data_path": dataset.folder, "tokenizer_path": dataset.tokenizer_file}
        self.facts: dict[str, Any] = {  # These go into run.json.
            "label": dataset.label,
            "settings": asdict(config) | {name: str(path.resolve()) for name, path in paths.items() if path},
            "recipe": config.recipe(),
            "model": {"version": MODEL_VERSION, **config.model_settings()},
            "model_file": MODEL_FILE_NAME if config.model_source else "",
            "model_file_sha256": self.experiment["model_file_sha256"],
            "token_tree_sha256": self.experiment["token_tree_sha256"],
            "tokenizer_file": dataset.tokenizer_copy_name,
            "tokenizer_sha256": hashlib.sha256(tokenizer).hexdigest() if tokenizer else "",
            "tokenizer_transform": dataset.tokenizer_transform,
            "special_text": dataset.special_text,
            "table_counts_bytes": dataset.table_counts_bytes,
            "data_fingerprint": self.experiment["data_fingerprint"],
        }
        files = {
            SCRIPT_NAME: launcher.script,
            SOURCE_NAME: launcher.readable,
            MODEL_FILE_NAME: config.model_source.encode(),
            TOKEN_TREE_NAME: config.token_tree.encode(),
            dataset.tokenizer_copy_name: tokenizer,
            RUN_TABLE_NAME: dataset.table.to_npz("run", dataset.tokenizer_copy_name),
        }
        if not launcher.readable:
            self.writer.remove(SOURCE_NAME)
        record = json.dumps(RUN_HEADER | self.facts | {"experiment": self.experiment}, indent=2).encode()
        files = {name: content for name, content in files.items() if content}
        self.writer.begin(record, files, dataset.label, self.step if self.is_resumed else None)
        if self.weights is None:  # This holds the disk space that the trained weights will need.
            self.writer.save_tensors(RESERVE_NAME, self.trainer.final_weights() | {"": torch.ones(1 << 14)})
        self.writer.log(*lines)

    # ---- Training ----

    def train(self) -> None:
        """Train until the steps or the time are used up.

        A step's report is read only once the next step is queued, so the GPU always has work.
        """
        config, clock = self.config, self.clock
        schedule = schedule_at(config, 0.0)
        self.trainer.follow(schedule)
        if self.step == 0 and config.val_loss_every and config.iterations:
            self.validate(self.trainer.model)
        clock.start()
        while self.step < config.iterations and not 0 < time_budget(config) < clock.end_of_step_after(
            self.step
        ):
            schedule = self._next_schedule(schedule)
            batch = self.batches.batch(self.step, schedule.seq_len)
            report = self.trainer.step(batch, self.step, schedule, clock.seconds())
            self.step += 1
            self.unread.append((self.step, report))
            self._read_reports(leave=0 if self._logs_step() else 1)
            if is_due(self.step, config.val_loss_every) and self.step < config.iterations:
                with self._clock_stopped():
                    self.validate(self.trainer.model)
            if is_due(self.step, config.checkpoint_every):
                with self._clock_stopped():
                    self._save_checkpoint()
        self._read_reports(leave=0)
        clock.stop()

    def validate(self, model: LanguageModel) -> Score:
        """Score the model in plain windows and log the result. A model that looks ahead is refused first."""
        require_causal(model)
        score = self.evaluator.score(self.runtime.compiled(model))
        self._require_finite(score.val_loss, "validation loss", self.step)
        self._measure("val", self.step, val_loss=score.val_loss, val_bpb=score.val_bpb)
        self._log_step(f"val_loss:{score.val_loss:.4f} val_bpb:{score.val_bpb:.4f}")
        return score

    def save_weights(self) -> None:
        """Save the averaged weights before anything else can fail. The same command then finishes the run."""
        self.weights = {name: tensor.cpu() for name, tensor in self.trainer.final_weights().items()}
        record = {"format": WEIGHTS_FORMAT, "version": WEIGHTS_VERSION, "weights": self.weights}
        record |= {"hardware": self.hardware, "ranks": self.ranks} | self._state_of(self.weights)
        self.writer.remove(RESERVE_NAME)
        self.writer.save_tensors(WEIGHTS_NAME, record)

        config, seconds, log = self.config, self.clock.seconds(), self.writer.log
        if self.step < config.iterations:
            log(
                f"stopping_early: wallclock_cap train_time:{1000 * seconds:.0f}ms "
                f"step:{self.step}/{config.iterations}"
            )
        tokens = self.step * config.train_batch_tokens
        log(f"tokens_per_second:{tokens / (seconds or 1):.0f} epochs:{tokens / self.batches.ring.size:.2f}")
        if self.runtime.on_cuda:
            allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
            log(f"peak memory allocated: {allocated >> 20} MiB reserved: {reserved >> 20} MiB")

    # ---- After the last step ----

    def trained_model(self) -> LanguageModel:
        del self.trainer  # Scoring may need the optimizers' memory.
        return self._scoring_model(self.weights or {})

    def calibrate(self, model: LanguageModel) -> dict[str, Tensor]:
        """Return GPTQ's Hessians, summed over the ranks. This reads training text, so the clock runs."""
        config, runtime = self.config, self.runtime
        if config.quantizer != "gptq":
            return {}
        count, before = (
            max(runtime.ranks, config.calibration_tokens // config.train_seq_len),
            self.clock.seconds(),
        )
        self.clock.start()
        # A fifth of the time that the cap leaves is kept for the sum over the ranks.
        allowed = 0.8 * ((config.max_wallclock_seconds or math.inf) - before)
        hessians, tokens = collect_hessians(model, self.batches.calibration_batches(count), allowed)
        tokens_read = torch.tensor(tokens, device=runtime.device)
        for tensor in *hessians.values(), tokens_read:
            runtime.sum_over_ranks(tensor)
        tokens = int(tokens_read)
        self.clock.stop()
        self.writer.log(
            f"calibration: tokens:{tokens}/{count * config.train_seq_len} calibration_time:"
            f"{1000 * (self.clock.seconds() - before):.0f}ms train_time:{1000 * self.clock.seconds():.0f}ms"
        )
        return hessians

    def write_artifact(self, model: LanguageModel, hessians: dict[str, Tensor]) -> bytes:
        """Write the artifact on rank 0, and give every rank the weights that are read back from that file."""
        config, artifact = self.config, b""
        if self.runtime.rank == 0:
            tensors = quantize(model.stored_weights(), model.roles(), config, hessians, self.budget)
            artifact = pack_artifact(tensors, compressor_name(config))
            self.writer.save(self._artifact_name(), artifact)
            model.load_stored_weights(read_artifact(self.writer.folder / self._artifact_name()))
        if self.runtime.ranks > 1:
            for weights in model.parameters():
                torch.distributed.broadcast(weights.detach(), src=0)
        hessians.clear()
        codec, total, log = codec_name(config), len(artifact) + len(self.launcher.script), self.writer.log
        log(
            f"Code size: {len(self.launcher.script)} bytes",
            f"Serialized model {codec}: {len(artifact)} bytes",
        )
        log(f"Total submission size {codec}: {total} bytes")
        if len(artifact) < 0.99 * self.budget:
            log(f"budget_filled:{len(artifact) / self.budget:.1%} (raise QUANT_BITS to fill more)")
        if total > SIZE_CAP_BYTES:
            log(f"WARNING: that is {total - SIZE_CAP_BYTES:,} bytes over the challenge's cap.")
        return artifact

    def score(self, model: LanguageModel, unquantized: Score, artifact: bytes) -> TrainingResult:
        """Take the headline score in the run's mode, and write run.json."""
        config, log, started = self.config, self.writer.log, time.perf_counter()
        score = quantized = self.evaluator.score(self.runtime.compiled(model))
        seconds = time.perf_counter() - started
        if not math.isfinite(score.val_loss):
            self.writer.remove(self._artifact_name())
        self._require_finite(score.val_loss, "quantized model's loss", self.step)
        log(f"quantization: bpb_before:{unquantized.val_bpb:.6f} bpb_after:{quantized.val_bpb:.6f}")

        how = f" eval_mode:{config.eval_mode}" if config.eval_mode != "stream" else ""
        how += f" eval_stride:{config.eval_stride}" if config.eval_stride else ""
        if how:
            take_score = self.evaluator.scorer(model, progress_logger(log))  # This compiles, off the clock.
            started = time.perf_counter()
            score = take_score()
            seconds += time.perf_counter() - started
            self._require_finite(score.val_loss, "final loss", self.step)
        name = f"final_{codec_name(config).replace('+', '_')}_roundtrip"
        log(
            f"score_label: {self.dataset.label}",
            f"{name} val_loss:{score.val_loss:.4f} val_bpb:{score.val_bpb:.4f} "
            f"eval_time:{1000 * seconds:.0f}ms{how}",
            f"{name}_exact val_loss:{score.val_loss:.8f} val_bpb:{score.val_bpb:.8f}{how}",
        )
        tokens = self.step * config.train_batch_tokens
        self.writer.measure("final", self.step, tokens=tokens, val_loss=score.val_loss, val_bpb=score.val_bpb)
        summary = RunSummary(
            score=score,
            unquantized_score=unquantized,
            quantized_score=quantized,
            codec=codec_name(config),
            parameters=model.count_parameters(),
            steps=self.step,
            train_seconds=self.clock.seconds(),
            eval_seconds=seconds,
            artifact_file=self._artifact_name(),
            artifact_bytes=len(artifact),
            artifact_sha256=hashlib.sha256(artifact).hexdigest(),
            code_bytes=len(self.launcher.script),
            hardware=self.hardware,
            ranks=self.ranks,
            versions=library_versions(config, self.runtime),
            probe=probe_model(model),
            **self.facts,
        )
        self.writer.save(RUN_NAME, summary.to_json())
        self.writer.remove(UNFINISHED_RUN_NAME)
        return TrainingResult(self.writer.folder, summary)

    # ---- The stages' helpers ----

    def _scoring_model(self, weights: dict[str, Tensor]) -> LanguageModel:
        """Build the model anew, so that nothing but its stored weights can carry over into a score."""
        model = build_model(self.config, self.runtime.dtype).requires_grad_(False)
        model.load_stored_weights(weights)
        return model.to(self.runtime.device)

    def _next_schedule(self, last: Schedule) -> Schedule:
        schedule = schedule_of(self.config, self.step, self.clock.step_seconds)
        if schedule.progress < last.progress:  # The mean step may get shorter, but the run never goes back.
            schedule = schedule._replace(progress=last.progress, looped=last.looped, seq_len=last.seq_len)
        if schedule.looped != last.looped:
            self.writer.log(f"layer_loop_from_step:{self.step}")
        if schedule.seq_len != last.seq_len:
            self.writer.log(f"seq_len:{schedule.seq_len} from_step:{self.step}")
        return schedule

    def _read_reports(self, leave: int) -> None:
        while len(self.unread) > leave:
            step, report = self.unread.popleft()
            loss, started = report.read()
            self._require_finite(loss, "training loss", step)
            self.clock.note_start_of(step, started)
            self._measure("train", step, train_loss=loss)
            if step == self.step and self._logs_step():
                self._log_step(f"train_loss:{loss:.4f}")

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        self._read_reports(leave=0)
        self.clock.stop()
        yield
        self.clock.start()

    def _save_checkpoint(self) -> None:
        record = {
            "format": CHECKPOINT_FORMAT,
            "version": CHECKPOINT_VERSION,
            "trainer": self.trainer.state_dict(),
        }
        self.writer.save_tensors(CHECKPOINT_NAME, record | self._state_of(self.trainer.model.state_dict()))
        self.writer.log(f"checkpoint_step:{self.step}")

    def _state_of(self, weights: dict[str, Tensor]) -> dict[str, Any]:
        """Return what `open_folder` needs to go on from these weights. Broken ones must replace no file."""
        self._require_finite(
            float(sum(part.abs().sum() for part in weights.values())), "sum of the weights", self.step
        )
        probe = probe_model(self._scoring_model(weights)) if self.writer.writes else []
        return {
            "step": self.step,
            "seconds": self.clock.seconds(),
            "experiment": self.experiment,
            "probe": probe,
        }

    def _artifact_name(self) -> str:
        return f"final_model.int{self.config.quant_bits}.ptz"

    def _require_finite(self, value: float, what: str, step: int) -> None:
        if not math.isfinite(value):
            raise DivergedError(
                f"the {what} is {value} at step {step}, so the run has no score. "
                "Lower the learning rates, or set GRAD_CLIP_NORM."
            )

    def _logs_step(self) -> bool:
        every = self.config.train_log_every
        return every > 0 and (self.step <= FIRST_STEPS_LOGGED or self.step % every == 0)

    def _measure(self, event: str, step: int, **numbers: float) -> None:
        tokens = step * self.config.train_batch_tokens
        self.writer.measure(event, step, tokens=tokens, seconds=round(self.clock.seconds(), 3), **numbers)

    def _log_step(self, figures: str) -> None:
        milliseconds = 1000 * self.clock.seconds()
        self.writer.log(
            f"step:{self.step}/{self.config.iterations} {figures} "
            f"train_time:{milliseconds:.0f}ms step_avg:{milliseconds / max(1, self.step):.2f}ms"
        )


def progress_logger(log: Callable[[str], None]) -> Callable[[float], None]:
    """Return a function that takes the share done, and logs it at most once in PROGRESS_SECONDS."""
    last_logged = time.perf_counter()

    def report(share: float) -> None:
        nonlocal last_logged
        if time.perf_counter() - last_logged > PROGRESS_SECONDS:
            last_logged = time.perf_counter()
            log(f"ttt_progress:{share:.0%}")

    return report


def library_versions(config: Config, runtime: Runtime) -> dict[str, str]:
    versions = {library.__name__: str(library.__version__) for library in (torch, np, sentencepiece)}
    for name, used in ("constriction", compressor_name(config) == "ans"), ("triton", runtime.on_cuda):
        if used:
            with suppress(importlib.metadata.PackageNotFoundError):  # Some builds of torch rename Triton.
                versions[name] = importlib.metadata.version(name)
    return versions


# ---- bese/gpt/command_line.py --------------------------------------------------------------------
# Read the settings from the environment and from flags, and turn a failure into one message and a status.

# The challenge's records read these variables. Each pattern has our setting for the job, or "" if we lack it.
RECORD_VARIABLES = {
    "MUON_WD|WEIGHT_DECAY": "MUON_WEIGHT_DECAY",
    "EMBED_WD": "EMBED_WEIGHT_DECAY",
    "ADAM_(WD|WEIGHT_DECAY)": "SCALAR_WEIGHT_DECAY",
    "ADAM_BETA[12]": "BETA1 and BETA2",
    "MIN_LR": "MIN_LR_SCALE",
    "GRAD_CLIP": "GRAD_CLIP_NORM",
    "EMBEDDING_LR": "TIED_EMBED_LR",
    "MAX_WALLCLOCK.*": "MAX_WALLCLOCK_SECONDS",
    "MUON_ROW_NORMALIZE": "MUON_ROW_NORM",
    "EMA_ENABLED|SWA_.+": "EMA_DECAY",
    "(PHASED_|LORA_)?TTT_ENABLED": "EVAL_MODE=ttt",
    "TTT_CHUNK_.+": "TTT_CHUNK",
    "TTT_LORA_RANK": "TTT_RANK",
    "TTT_LORA_LR": "TTT_LR",
    "TTT_LORA_ALPHA": "TTT_SCALE",
    "TTT_BATCH_.+": "TTT_BATCH_DOCUMENTS",
    "TTT_EVAL_SEQ_LEN": "EVAL_SEQ_LEN",
    "TRAIN_SEQ_SCHEDULE": "SEQ_LEN_SCHEDULE",
    "SLIDING_WINDOW_.+": "EVAL_STRIDE",
    "VAL_BATCH_TOKENS|EVAL_BATCH_SEQS": "VAL_BATCH_SIZE",
    "GRAD_ACCUM_STEPS": "MICRO_BATCH_TOKENS",
    "MATRIX_BITS": "QUANT_BITS",
    ".+_CLIP_SIGMAS": "ARTIFACT_BYTES and EMBED_STEP",
    "GPTQ_RESERVE_.+": "CALIBRATION_SECONDS",
    "GPTQ_CALIB.+": "CALIBRATION_TOKENS",
    "GPTQ_ENABLED": "QUANTIZER=gptq",
    "SMEAR_GATE.*": "SMEAR",
    "XSA_.+": "XSA",
    "LN_SCALE": "NORM_SCALE",
    "SKIP_GATES_ENABLED": "SKIP_GATES",
    "(SPARSE|GATED)_ATTN_.+|ATTN_OUT_GATE.*|GATE_WINDOW": "ATTENTION_GATE",
    "PARALLEL_(START_LAYER|RESIDUAL.*|FINAL_LANE)": "PARALLEL_LAYERS",
    "NUM_LOOPS|LOOP_END|RECUR_.+": "LOOP_PASSES, LOOP_FIRST_LAYER and LOOP_LAST_LAYER",
    "ENABLE_LOOPING_AT": "LOOP_START",
    "FUSED_(CE|MLP)_.+": "KERNELS",
    "CASEOPS_.+": "DATA_PATH to shards that have byte sidecars",
    "(PHASED_|GLOBAL_)?TTT_.+|(MUON|GPTQ|LQER|AWQ_LITE|ROPE|WARMDOWN|BIGRAM|NGRAM)_.+|(LATE_)?QAT(_.+)?": "",
    "VE_(ENABLED|DIM|LAYERS)": "",
}
# These are one slip away from a setting, but other programs use them.
OTHERS_VARIABLES = re.compile(
    r".*(_DIR|THREADS?)|OS_ID|RUN_UID|SEEDS|SPEED|COMPILER|KERNEL|DEVICES|RESET|OUTDIR|RUNID"
)


def refuse_stray_variables(config: Config, given: dict[str, Any]) -> None:
    """Refuse a variable that was surely meant for this script, but that it would ignore."""
    ours = [spec.name.upper() for spec in fields(config)]
    known = {
        *ours,
        *re.findall(r"[\"'](\w+)[\"']", config.model_source),
    }  # A model may read variables itself.
    faults = []
    for name in sorted(name for name, value in os.environ.items() if value and name not in known):
        ours_instead = (
            setting for pattern, setting in RECORD_VARIABLES.items() if re.fullmatch(pattern, name)
        )
        instead = next(ours_instead, None)
        if name == "DATA_DIR" and "data_path" not in given and not os.path.isdir(config.data_path):  # noqa: PTH112
            instead = "DATA_PATH"
        elif not instead and not OTHERS_VARIABLES.fullmatch(name.upper()):
            instead = _misspelled_setting(name, ours) or instead
        if instead is not None:
            faults.append(f"{name} (set {instead})" if instead else f"{name} (we have no such setting)")
    if faults:
        raise InputError(
            f"this script would ignore {', '.join(faults)}. Unset each; --help lists the settings."
        )


def _misspelled_setting(variable: str, settings: list[str]) -> str:
    name = variable.upper()
    if any(name.endswith(f"_{setting}") for setting in settings) or (name != variable and "_" not in name):
        return ""  # A prefix names another program, and a lower-case word is a shell script's own.
    swaps = (name[:at] + name[at + 1] + name[at] + name[at + 2 :] for at in range(len(name) - 1))
    swapped = [swap for swap in swaps if swap in settings]
    return next(iter(swapped + difflib.get_close_matches(name, settings, n=1, cutoff=0.87)), "")


def build_parser(kind: type[Config]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Train a GPT on shards and score it in bits per byte. Each setting is a flag and an "
        "environment variable (--num-layers, NUM_LAYERS); the flag wins.",
        usage="%(prog)s [--setting VALUE ...]",
        allow_abbrev=False,
    )
    groups = {
        topic: parser.add_argument_group(topic)
        for topic in {spec.metadata["topic"]: 0 for spec in fields(kind)}
    }
    for spec in fields(kind):
        choices = spec.metadata["choices"]
        notes = [f"one of {', '.join(map(str, choices))}"] if choices else []
        notes += [f"default {spec.default}".replace("%", "%%")] if spec.default != "" else []
        notes += [f"{name} {preset[spec.name]}" for name, preset in PRESETS.items() if spec.name in preset]
        groups[spec.metadata["topic"]].add_argument(
            f"--{spec.name.replace('_', '-')}",
            default=os.environ.get(spec.name.upper()) or None,
            nargs="?" if spec.type is bool else None,
            const="1" if spec.type is bool else None,
            help=spec.metadata["meaning"] + (f" ({'; '.join(notes)})" if notes else ""),
        )
    return parser


def config_from_arguments(kind: type[Config], arguments: dict[str, Any]) -> Config:
    given = {name: value for name, value in arguments.items() if value is not None}
    config = build_config(kind, given)
    refuse_stray_variables(config, given)
    return config


def print_now(line: str) -> None:
    print(line, flush=True)


def exit_status(work: Callable[[], object]) -> int:
    try:
        work()
    except (InputError, OSError, DivergedError) as error:
        print(f"error: {InputError(error)}", file=sys.stderr)
        return 1 if isinstance(error, DivergedError) else 2
    except torch.OutOfMemoryError:
        remedy = (
            "Lower MICRO_BATCH_TOKENS for training, or VAL_BATCH_SIZE or TTT_BATCH_DOCUMENTS for scoring."
        )
        print(f"error: the GPU is out of memory. {remedy}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted; RESUME=1 goes on from the last checkpoint, if there is one", file=sys.stderr)
        return 130
    return 0


def main(script: bytes, model_source: str = "", readable: bytes = b"", token_tree: str = "") -> int:
    """Run the packed script, which holds `model_source`, and return its exit status."""

    def work() -> None:
        kind = config_class(MODEL_FILE_NAME, model_source)
        arguments = vars(build_parser(kind).parse_args())
        if (path := arguments["model_file"]) and read_model_source(path) != model_source:
            raise InputError(
                f"{path}: this script does not hold that model, so its code would go uncounted. Leave "
                "MODEL_FILE unset, or start `bese train-gpt`, which packs the file in."
            )
        arguments["model_file"] = path or (MODEL_FILE_NAME if model_source else None)
        run_training(
            config_from_arguments(kind, arguments), Launcher(script, readable, token_tree), print_now
        )

    return exit_status(work)


# ---- The model of MODEL_FILE, if there is one ----------------------------------------------------

MODEL_SOURCE = ""


if __name__ == "__main__":
    _script = Path(__file__)
    _source = _script.with_name("train_gpt_source.py")
    sys.exit(main(_script.read_bytes(), MODEL_SOURCE, _source.read_bytes() if _source.is_file() else b""))
