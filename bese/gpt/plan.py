"""Project the artifact's size before the first step."""

import functools
import math

import torch

from bese.formats.run import SIZE_CAP_BYTES
from bese.gpt.config import Config
from bese.gpt.model import LanguageModel, Role
from bese.gpt.quantize import (
    artifact_budget,
    codec_name,
    compressor_name,
    count_codes,
    is_quantized,
    pack_artifact,
    quantize,
)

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

    return {name: projected(weights.shape, roles[name]) for name, weights in model.stored_weights().items()}


def describe_size(model: LanguageModel, code_bytes: int) -> list[str]:
    config = model.config
    codec, budget = codec_name(config), artifact_budget(config, code_bytes)
    if budget:
        codes, floats = count_codes(model, budget)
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
