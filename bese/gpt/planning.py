"""What can be told before the first step: the epochs, and the size of the artifact."""

from dataclasses import replace

import torch

from bese.formats.run import SIZE_CAP_BYTES
from bese.gpt.artifact import codec_name, compress_payload, store_tensor
from bese.gpt.config import Config
from bese.gpt.model import GPT

STARVATION_EPOCHS = 4
SIZE_SAMPLE_WEIGHTS = 1 << 17
TENSOR_OVERHEAD_BYTES = 60  # a stored tensor's name and archive entry, once compressed


def project_weight_bytes(config: Config) -> tuple[int, int]:
    """Return the artifact's projected bytes outside the blocks, and for each block.

    Long training leaves weights close to Gaussian, so the real codec is run on a Gaussian sample of each
    tensor. A short run comes out smaller, since its small weights use few levels.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        weights = GPT(replace(config, num_layers=1)).state_dict()
        weights["blocks.0.skip"] = torch.empty(config.model_dim // 2)  # two blocks share one skip weight
        outside, block = 0.0, 0.0
        for name, tensor in weights.items():
            size = 0.0
            for part in store_tensor(name, tensor.normal_(), config):
                sample = part.flatten()[:SIZE_SAMPLE_WEIGHTS].numpy()
                packed = len(compress_payload(sample.tobytes(), config)) - len(compress_payload(b"", config))
                size += packed * part.numel() / max(1, len(sample)) + TENSOR_OVERHEAD_BYTES
            outside, block = (
                (outside, block + size) if name.startswith("blocks.") else (outside + size, block)
            )
    return round(outside), round(block)


def describe_size(config: Config, code_bytes: int) -> list[str]:
    outside, block = project_weight_bytes(config)
    total = code_bytes + outside + config.num_layers * block
    deepest = max(0, (SIZE_CAP_BYTES - code_bytes - outside) // block)
    lines = [
        f"projected_size:{total} of {SIZE_CAP_BYTES} bytes ({codec_name(config)}, with the code) "
        f"deepest_fit:NUM_LAYERS={deepest} at MODEL_DIM={config.model_dim} VOCAB_SIZE={config.vocab_size}"
    ]
    if total > SIZE_CAP_BYTES:
        remedy = f"Set NUM_LAYERS={deepest}" if deepest else "Lower MODEL_DIM or the vocabulary"
        remedy += ", or QUANT_BITS=6." if config.quant_bits == 8 else "."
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
