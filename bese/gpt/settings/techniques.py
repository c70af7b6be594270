"""The switches for the techniques of the challenge's record (openai/parameter-golf, PR 1855).

Every default turns its technique off, and must stay that way: a stored run that lacks a setting gets the
default. presets.py turns them on. docs/training.md gives each one's source and gain.
"""

from dataclasses import dataclass

from bese.gpt.settings.setting import setting


@dataclass(frozen=True, kw_only=True)
class ModelTechniques:
    """These change what the model computes, so a run stores them as part of its model."""

    smear: bool = setting(False, "add a gated part of the previous token's embedding")
    rope_dims: int = setting(0, "dimensions of a head that rotate; 0 for all")
    xsa: bool = setting(False, "remove a token's own value from what it attends to")
    attention_gate: bool = setting(False, "gate each head's output by the attention's input")
    mlp_leak: float = setting(0.0, "slope of the activation below zero, before it is squared", below=1)
    norm_scale: bool = setting(False, "scale the norms of layer i by 1 / sqrt(i + 1)")
    skip_gates: bool = setting(False, "blend skip connections in through a gate")
    parallel_layers: int = setting(0, "last layers, in which attention and MLP run side by side")
    loop_passes: int = setting(1, "times that the looped layers run; 1 for no loop", least=1, below=65)
    loop_first_layer: int = setting(0, "first looped layer, counting from 0")
    loop_last_layer: int = setting(0, "last looped layer")
    document_masks: bool = setting(False, "restart attention at each BOS")


@dataclass(frozen=True, kw_only=True)
class TrainingTechniques:
    orthogonal_init: bool = setting(False, "start the block matrices orthogonal")
    loop_start: float = setting(0.0, "share of the training after which the layers loop", below=1)
    muon_row_norm: bool = setting(False, "give each row of Muon's update length 1 before orthogonalizing")
    muon_weight_decay: float = setting(0.0, "weight decay of the block matrices")
    embed_weight_decay: float = setting(0.0, "weight decay of the embedding and the head")
    scalar_weight_decay: float = setting(0.0, "weight decay of gains, gates and scales")
    warmdown_frac: float = setting(0.0, "share of the run over which the rate falls; 0 for WARMDOWN_ITERS")
    min_lr_scale: float = setting(0.0, "share of each rate below which it never falls", below=1)
    ema_decay: float = setting(0.0, "decay of the weights' moving average; 0 keeps the last weights", below=1)
