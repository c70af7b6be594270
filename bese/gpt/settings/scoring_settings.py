"""The settings of the stages that follow training: the quantizer, the artifact and the scorer."""

from dataclasses import dataclass
from typing import Any

from bese.errors import InputError
from bese.gpt.settings.setting import setting

EVAL_MODES = ("stream", "documents", "ttt")


@dataclass(frozen=True, kw_only=True)
class ScoringSettings:
    """`Config` inherits these. Each default must mean what runs did before the setting existed."""

    quantizer: str = setting("nearest", "how weights are rounded", choices=("nearest", "gptq"))
    embed_bits: int = setting(8, "bits an embedding or head weight", least=4, below=9)
    artifact_bytes: int = setting(0, "bytes that the weights fill; -1 for all that the cap leaves", least=-1)
    embed_step: float = setting(
        0.3, "in that budget, an embedding's step over an MLP's", least=0.01, below=100
    )
    calibration_tokens: int = setting(65536, "training tokens that GPTQ reads", least=1)
    calibration_seconds: float = setting(8.0, "time kept for that, up to a tenth of the cap")

    eval_mode: str = setting("stream", "how the final score is taken", choices=EVAL_MODES)
    ttt_chunk: int = setting(48, "tokens scored between two updates", least=1)
    ttt_rank: int = setting(80, "rank of an adapter", least=1)
    ttt_scale: float = setting(1.8, "factor on an adapter's output")
    ttt_lr: float = setting(1e-4, "AdamW rate of the adapters")
    ttt_beta2: float = setting(0.99, "their second decay", below=1)
    ttt_weight_decay: float = setting(0.5, "their weight decay")
    ttt_batch_documents: int = setting(32, "documents adapted at once; lower saves memory", least=1)

    def __post_init__(self: Any) -> None:
        if self.eval_mode == "ttt" and self.eval_stride:
            raise InputError("EVAL_MODE=ttt has no stride: its windows move by TTT_CHUNK. Change the mode.")

    def reserved_seconds(self: Any) -> float:
        """Return the part of MAX_WALLCLOCK_SECONDS that training must leave for calibration."""
        if self.quantizer != "gptq":
            return 0.0
        return min(self.calibration_seconds, self.max_wallclock_seconds / 10)


RECORD_SCORING = {
    "quantizer": "gptq",
    "quant_bits": 6,
    "embed_bits": 7,
    "compressor": "ans",
    "eval_mode": "ttt",
}
SCORING_PRESETS: dict[str, dict[str, Any]] = {
    "record": RECORD_SCORING | {"artifact_bytes": -1, "embed_step": 0.6, "calibration_tokens": 768 * 2048},
    "record-small": RECORD_SCORING | {"calibration_tokens": 32768, "ttt_rank": 16, "ttt_lr": 3e-3},
}
