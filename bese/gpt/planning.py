"""Before the first step, the log gives the planned epochs and the artifact's projected size."""

import functools
import math

import torch

from bese.errors import InputError
from bese.formats.run import SIZE_CAP_BYTES
from bese.gpt.models.contract import LanguageModel, Role
from bese.gpt.quantizing.artifact import pack_artifact
from bese.gpt.quantizing.quantization import (
    artifact_budget,
    codec_name,
    compressor_name,
    is_quantized,
    quantize,
)
from bese.gpt.scoring.ttt import Adapters
from bese.gpt.settings.config import Config

STARVATION_EPOCHS = 4
SIZE_SAMPLE_WEIGHTS = 1 << 17


def project_tensor_bytes(model: LanguageModel, config: Config) -> dict[str, float]:
    """Return the bytes that each tensor is likely to take in an artifact with no budget.

    Long training leaves weights close to Gaussian, so the real codec is run on a Gaussian sample of each
    tensor. A short run comes out smaller, since its small weights use few codes.
    """
    compressor, roles = compressor_name(config), model.roles()
    empty = len(pack_artifact({}, compressor))

    @functools.cache
    def projected(shape: torch.Size, role: Role) -> float:
        sample = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        if is_quantized(sample, role, config):
            sample = sample[: math.ceil(max(SIZE_SAMPLE_WEIGHTS, config.keep_float_max_numel + 1) / shape[1])]
        packed = len(pack_artifact(quantize({"": sample}, {"": role}, config), compressor)) - empty
        return packed * shape.numel() / max(1, sample.numel())

    return {name: projected(weights.shape, roles[name]) for name, weights in model.named_parameters()}


def describe_artifact_plan(config: Config, model: LanguageModel, code_bytes: int) -> list[str]:
    """Return the lines about the artifact's size. Refuse now what could not be packed or scored later."""
    codec, budget = codec_name(config), artifact_budget(config, code_bytes)
    if config.model_file and config.eval_mode == "ttt":
        Adapters(model, config)  # This fails now if the model has no place for them.
    if budget:
        pack_artifact({}, compressor_name(config))  # This fails now if constriction is missing.
        roles, weights = model.roles(), model.state_dict()
        codes = sum(
            tensor.numel() for name, tensor in weights.items() if is_quantized(tensor, roles[name], config)
        )
        floats = 2 * (sum(tensor.numel() for tensor in weights.values()) - codes)
        if budget < floats:
            raise InputError(
                f"ARTIFACT_BYTES leaves {budget:,} bytes, and the weights that stay floats take {floats:,}. "
                "Raise it, or lower KEEP_FLOAT_MAX_NUMEL."
            )
        total, remedy = code_bytes + budget, "Lower ARTIFACT_BYTES."
        note = f"bits_a_weight:{min(config.quant_bits, 8 * (budget - floats) / max(1, codes)):.2f}"
    else:
        sizes = project_tensor_bytes(model, config)
        total, note, remedy = code_bytes + round(sum(sizes.values())), "", "Set ARTIFACT_BYTES=-1."
        if not config.model_file:
            block = sum(size for name, size in sizes.items() if name.startswith("blocks.0."))
            deepest = max(0, config.num_layers + math.floor((SIZE_CAP_BYTES - total) / block))
            note = f"deepest_fit:NUM_LAYERS={deepest} at MODEL_DIM={config.model_dim} "
            note += f"VOCAB_SIZE={config.vocab_size}"
            remedy = f"Set NUM_LAYERS={deepest}, or ARTIFACT_BYTES=-1." if deepest else remedy
    lines = [f"projected_size:{total} of {SIZE_CAP_BYTES} bytes ({codec}, with the code) {note}".strip()]
    if total > SIZE_CAP_BYTES:
        lines.append(f"WARNING: fully trained, this is {total - SIZE_CAP_BYTES:,} bytes too large. {remedy}")
    return lines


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
