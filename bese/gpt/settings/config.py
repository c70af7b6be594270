"""Every setting of a run. `num_layers` here is NUM_LAYERS in the environment and --num-layers as a flag."""

import difflib
import secrets
import time
from dataclasses import KW_ONLY, asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch

from bese.errors import InputError
from bese.formats.run import load_run_summary
from bese.gpt.settings.presets import PRESETS, preset_defaults
from bese.gpt.settings.scoring_settings import ScoringSettings
from bese.gpt.settings.setting import check_setting, convert_setting, setting
from bese.gpt.settings.techniques import ModelTechniques, TrainingTechniques


@dataclass(frozen=True)
class Config(ScoringSettings, TrainingTechniques, ModelTechniques):
    """The defaults are the challenge's. Build one with `make_config`, which applies the preset."""

    data_path: str = setting("./data/datasets/fineweb10B_sp1024", "folder of shards")
    tokenizer_path: str = setting("", "SentencePiece or published BESE file, for shards with no manifest")
    run_id: str = setting("", "name of the run; by default its start time")
    out_dir: str = setting("", "where the run is written; by default runs/RUN_ID")
    seed: int = setting(1337, "seed of the weights and the shuffle", below=2**63)
    preset: str = setting("auto", "defaults; auto is small on a CPU", choices=("auto", *PRESETS))

    vocab_size: int = setting(0, "0 takes the tokenizer's; any other value must equal it", below=2**16 + 1)
    num_layers: int = setting(9, "transformer blocks", least=1)
    model_dim: int = setting(512, "width of the residual stream", least=2)
    num_heads: int = setting(8, "query heads", least=1)
    num_kv_heads: int = setting(4, "key and value heads", least=1)
    mlp_mult: int = setting(2, "MLP width over MODEL_DIM", least=1)
    mlp_hidden: int = setting(0, "MLP width itself, instead of MLP_MULT; 0 for none")
    tie_embeddings: bool = setting(True, "use the embedding as the output head")
    rope_base: float = setting(10000.0, "base of the rotary frequencies", least=1)
    logit_softcap: float = setting(30.0, "bound on the logits", least=1e-3)
    qk_gain_init: float = setting(1.5, "first gain on the queries")

    iterations: int = setting(20000, "optimizer steps")
    warmdown_iters: int = setting(1200, "last steps, over which the rate falls to zero")
    warmup_steps: int = setting(20, "steps that prime the compiler and are then undone")
    train_batch_tokens: int = setting(524288, "tokens a step, over all ranks", least=1)
    train_seq_len: int = setting(1024, "context length", least=1)
    micro_batch_tokens: int = setting(65536, "most tokens in one forward pass; lower saves memory", least=1)
    shuffle: bool = setting(False, "read the training sequences in random order")
    max_wallclock_seconds: float = setting(600.0, "cap on training time; 0 for none")

    embed_lr: float = setting(0.6, "Adam rate of an untied embedding")
    head_lr: float = setting(0.008, "Adam rate of an untied head")
    tied_embed_lr: float = setting(0.05, "Adam rate of a tied embedding")
    tied_embed_init_std: float = setting(0.005, "standard deviation of a new tied embedding")
    matrix_lr: float = setting(0.04, "Muon rate of the block matrices")
    scalar_lr: float = setting(0.04, "Adam rate of gains and scales")
    muon_momentum: float = setting(0.95, "Muon's momentum", below=1)
    muon_momentum_warmup_start: float = setting(0.85, "Muon's momentum at the first step", below=1)
    muon_momentum_warmup_steps: int = setting(500, "steps over which that momentum rises")
    muon_backend_steps: int = setting(5, "Newton-Schulz iterations", least=1)
    beta1: float = setting(0.9, "Adam's first decay", below=1)
    beta2: float = setting(0.95, "Adam's second decay", below=1)
    adam_eps: float = setting(1e-8, "Adam's epsilon", least=1e-30)
    grad_clip_norm: float = setting(0.0, "bound on the gradient's norm; 0 for none")

    val_batch_size: int = setting(524288, "tokens an evaluation batch, over all ranks", least=1)
    val_loss_every: int = setting(1000, "steps between evaluations; 0 for only at the end")
    train_log_every: int = setting(200, "steps between log lines; 0 for none")
    eval_stride: int = setting(0, "step of the sliding window for the final score; 0 for plain windows")
    quant_bits: int = setting(8, "bits a block weight in the artifact", choices=(4, 5, 6, 7, 8))
    compressor: str = setting(
        "auto", "auto is zlib for 8 bits, else lzma", choices=("auto", "zlib", "lzma", "ans")
    )
    keep_float_max_numel: int = setting(65536, "tensors up to this size are not quantized")

    device: str = setting("auto", "auto is cuda when there is one", choices=("auto", "cpu", "cuda"))
    precision: str = setting("auto", "auto is bf16 where it is native", choices=("auto", "bf16", "fp32"))
    compile: str = setting("auto", "torch.compile; auto is 1 on cuda", choices=("auto", "0", "1"))
    threads: int = setting(0, "CPU threads a rank; 0 for torch's choice", below=4097)
    checkpoint_every: int = setting(0, "steps between checkpoints; 0 for none")
    resume: bool = setting(False, "continue from the checkpoint in OUT_DIR, if there is one")
    overwrite: bool = setting(False, "replace the run in OUT_DIR")

    _: KW_ONLY  # The settings above may be given by position, so their order is fixed.
    bos_id: int = setting(-1, "-1 takes the tokenizer's; any other value must equal it", least=-1)
    model_file: str = setting("", "Python file with your own model")
    init_from: str = setting("", "run folder or .safetensors file with the first weights")
    kernels: str = setting("auto", "Triton kernels; auto is 1 on a Hopper GPU", choices=("auto", "0", "1"))

    def __post_init__(self) -> None:
        for spec in fields(self):
            check_setting(spec, getattr(self, spec.name))
        length, serial_layers = self.train_seq_len, self.num_layers - self.parallel_layers
        rope_fits = self.rope_dims % 2 == 0 and self.rope_dims * self.num_heads <= self.model_dim
        loop_fits = self.loop_passes == 1 or self.loop_last_layer < serial_layers
        rules = [
            (self.model_dim % (2 * self.num_heads) == 0, "model_dim", "a multiple of twice", "num_heads"),
            (self.num_heads % self.num_kv_heads == 0, "num_heads", "a multiple of", "num_kv_heads"),
            (self.train_batch_tokens % length == 0, "train_batch_tokens", "a multiple of", "train_seq_len"),
            (self.micro_batch_tokens >= length, "micro_batch_tokens", "at least", "train_seq_len"),
            (self.val_batch_size >= length, "val_batch_size", "at least", "train_seq_len"),
            (self.eval_stride <= length, "eval_stride", "at most", "train_seq_len"),
            (not (self.resume and self.overwrite), "resume", "used without", "overwrite"),
            (rope_fits, "rope_dims", "even, and at most a head's share of", "model_dim"),
            (serial_layers >= 0, "parallel_layers", "at most", "num_layers"),
            (self.loop_first_layer <= self.loop_last_layer, "loop_first_layer", "at most", "loop_last_layer"),
            (loop_fits, "loop_last_layer", "below the PARALLEL_LAYERS that end", "num_layers"),
        ]
        for holds, name, relation, other in rules:
            if not holds:
                raise InputError(
                    f"{name.upper()}={getattr(self, name)} must be {relation} "
                    f"{other.upper()}={getattr(self, other)}. Change one of them."
                )
        super().__post_init__()
        if 0 < self.max_wallclock_seconds <= self.reserved_seconds():
            raise InputError(
                f"MAX_WALLCLOCK_SECONDS={self.max_wallclock_seconds} leaves no time to train. "
                f"Raise it, or lower CALIBRATION_SECONDS={self.reserved_seconds()}."
            )

    def model_settings(self) -> dict[str, Any]:
        """Return the settings that, with the weights, decide what the model computes."""
        return {name: getattr(self, name) for name in MODEL_SETTINGS}

    def experiment(self) -> dict[str, Any]:
        """Return the settings that decide the result, without those that say where it is written."""
        return {name: value for name, value in asdict(self).items() if name not in HOUSEKEEPING}

    def recipe(self) -> dict[str, Any]:
        """Return the fewest settings from which `make_config` gives this experiment, but for the seed."""
        usual = preset_defaults(self.preset, self.iterations) | {"iterations": None, "seed": self.seed}
        defaults = asdict(Config()) | usual
        return {name: value for name, value in self.experiment().items() if value != defaults[name]}


HOUSEKEEPING = (
    *("data_path", "tokenizer_path", "run_id", "out_dir", "device", "threads"),
    *("val_loss_every", "train_log_every", "checkpoint_every", "resume", "overwrite"),
    *("bos_id", "model_file", "kernels"),
)
MODEL_SETTINGS = (
    *("vocab_size", "bos_id", "num_layers", "model_dim", "num_heads", "num_kv_heads", "mlp_mult"),
    *("mlp_hidden", "tie_embeddings", "rope_base", "logit_softcap", "train_seq_len"),
    *(spec.name for spec in fields(ModelTechniques)),
)


def make_config(**settings: Any) -> Config:
    """Return the given settings on top of the preset's. Values may be strings, as in the environment."""
    specs = {spec.name: spec for spec in fields(Config)}
    unknown = [name for name in settings if name not in specs]
    if unknown:
        nearest = difflib.get_close_matches(unknown[0].lower(), specs, n=1, cutoff=0)[0]
        raise InputError(f"{unknown[0]}: no such setting. The nearest is {nearest}.")
    given = {name: convert_setting(specs[name], value) for name, value in settings.items()}
    for name, value in given.items():
        check_setting(specs[name], value)
    if given.get("preset") == "auto":
        del given["preset"]
    if given.get("init_from") and Path(given["init_from"]).is_dir():
        given = _inherited_settings(Path(given["init_from"])) | given
    device = given.get("device", "auto")
    on_cuda = device == "cuda" or (device == "auto" and torch.cuda.is_available())
    given.setdefault("preset", "baseline" if on_cuda else "small")
    if given.get("resume") and not (given.get("run_id") or given.get("out_dir")):
        raise InputError("RESUME=1 names no run. Set the RUN_ID or OUT_DIR of the run to continue.")
    given["run_id"] = given.get("run_id") or f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    given["out_dir"] = given.get("out_dir") or f"runs/{given['run_id']}"
    return Config(**(preset_defaults(given["preset"], given.get("iterations")) | given))


def _inherited_settings(folder: Path) -> dict[str, Any]:
    """Return the preset and the model of the run that INIT_FROM names. Its layers loop from the start."""
    stored = load_run_summary(folder).stored_settings()
    inherited = {name: stored.get(name, getattr(Config, name)) for name in ("preset", *MODEL_SETTINGS)}
    return inherited | {"loop_start": 0.0}
