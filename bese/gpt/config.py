"""Every setting of a run, and the presets. `num_layers` is NUM_LAYERS in the environment, or --num-layers."""

import difflib
import keyword
import math
import os
import re
import secrets
import time
from contextlib import suppress
from dataclasses import Field, asdict, dataclass, field, fields, make_dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch

from bese.errors import InputError
from bese.formats.run import read_run_record
from bese.gpt.model_file import model_definitions, read_model_source, reporting_model_errors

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
