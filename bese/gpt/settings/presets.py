"""The presets. Each is a set of defaults, which the user's own settings override."""

from typing import Any

from bese.gpt.settings.scoring_settings import SCORING_PRESETS

# This takes about 75 seconds on two cores. A larger model would learn less in that time.
SMALL_PRESET = {
    "num_layers": 3,
    "model_dim": 96,
    "num_heads": 4,
    "num_kv_heads": 2,
    "iterations": 750,
    "warmup_steps": 0,
    "train_batch_tokens": 2048,
    "train_seq_len": 128,
    "micro_batch_tokens": 8192,
    "shuffle": True,
    "max_wallclock_seconds": 0.0,
    "tied_embed_lr": 0.02,
    "matrix_lr": 0.02,
    "scalar_lr": 0.02,
    "val_batch_size": 8192,
    "val_loss_every": 0,
    "train_log_every": 100,
    "keep_float_max_numel": 1024,  # The usual limit would leave so small a model unquantized.
}

# Both record presets turn on all of these.
RECORD_TECHNIQUES = {
    "qk_gain_init": 5.0,
    "smear": True,
    "xsa": True,
    "attention_gate": True,
    "mlp_leak": 0.5,
    "norm_scale": True,
    "skip_gates": True,
    "orthogonal_init": True,
    "loop_start": 0.35,
    "matrix_lr": 0.026,
    "tied_embed_lr": 0.03,
    "scalar_lr": 0.02,
    "muon_row_norm": True,
    "muon_weight_decay": 0.095,
    "embed_weight_decay": 0.085,
    "scalar_weight_decay": 0.02,
    "beta2": 0.99,
    "grad_clip_norm": 0.3,
    "warmdown_frac": 0.85,
    "min_lr_scale": 0.1,
    "val_loss_every": 0,
}

# The record also masks documents in training. That gains 0.0004 bits per byte and rules out cuDNN's
# attention, which is faster, so DOCUMENT_MASKS stays off.
RECORD_PRESET = RECORD_TECHNIQUES | {
    "num_layers": 11,
    "mlp_mult": 4,
    "rope_dims": 16,
    "parallel_layers": 3,
    "loop_passes": 3,
    "loop_first_layer": 3,
    "loop_last_layer": 5,
    "train_batch_tokens": 786432,
    "train_seq_len": 2048,
    "micro_batch_tokens": 98304,  # Each of eight GPUs makes one pass a step.
    "muon_momentum": 0.97,
    "muon_momentum_warmup_start": 0.92,
    "muon_momentum_warmup_steps": 1500,
    "ema_decay": 0.9965,
}

# The shape and the horizons of the momentum and the average are scaled down to 750 steps.
RECORD_SMALL_PRESET = (
    SMALL_PRESET
    | RECORD_TECHNIQUES
    | {
        "rope_dims": 8,
        "parallel_layers": 1,
        "loop_passes": 2,
        "loop_first_layer": 1,
        "loop_last_layer": 1,
        "ema_decay": 0.97,
    }
)

PRESETS: dict[str, dict[str, Any]] = {
    "baseline": {},
    "small": SMALL_PRESET,
    "record": RECORD_PRESET | SCORING_PRESETS["record"],
    "record-small": RECORD_SMALL_PRESET | SCORING_PRESETS["record-small"],
}


def preset_defaults(preset: str, iterations: int | None) -> dict[str, Any]:
    """Return a preset's settings. `iterations` is the user's own, if there is one."""
    defaults = PRESETS.get(preset, {})
    if preset == "small":
        steps = iterations if isinstance(iterations, int) else defaults["iterations"]
        return defaults | {"warmdown_iters": steps // 2}
    return defaults
