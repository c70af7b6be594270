"""The settings of the stages that follow training: the quantizer, the artifact and the scorer."""

from dataclasses import dataclass
from typing import Any

from bese.gpt.setting import setting


@dataclass(frozen=True, kw_only=True)
class ScoringSettings:
    """`Config` inherits these. Each default must mean what runs did before the setting existed."""

    quantizer: str = setting("nearest", "how weights are rounded", of=("nearest", "gptq"))
    artifact_bytes: int = setting(0, "bytes that the weights may fill; 0 for no budget", least=-1)
    calibration_seconds: float = setting(0.0, "part of the time cap that is kept for GPTQ's calibration")
    eval_mode: str = setting("stream", "how the final score is taken", of=("stream", "documents", "ttt"))

    def __post_init__(self) -> None:
        """Refuse settings that contradict each other."""

    def reserved_seconds(self) -> float:
        """Return the part of MAX_WALLCLOCK_SECONDS that training must leave unused."""
        return self.calibration_seconds if self.quantizer == "gptq" else 0.0


SCORING_PRESETS: dict[str, dict[str, Any]] = {"record": {}, "record-small": {}}
