"""Check that a model is causal, and that it still computes what the model of a stored run did."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from bese.errors import InputError
from bese.gpt.models.contract import LanguageModel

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
    length = model.config.train_seq_len
    ids = made_up_ids(model, length)
    cuts = {1, 2, length // 3, length // 2, length // 2 + 1, length - 2, length - 1}
    with in_full_precision(model):
        expected = model.logits(ids)[0].log_softmax(-1)
        for cut in sorted(cut for cut in cuts if cut > 0):
            changed = (ids + 1 + cut % (model.config.vocab_size - 1 or 1)) % model.config.vocab_size
            changed[0, :cut] = ids[0, :cut]
            moved = (model.logits(changed)[0, :cut].log_softmax(-1) - expected[:cut]).abs().amax(-1)
            if moved.max() > CAUSALITY_TOLERANCE:
                raise InputError(
                    f"{model.config.model_file or 'the model'}: it failed the causality check, so it has no "
                    f"score. The prediction at position {int(moved.argmax())} changed with the tokens from "
                    f"position {cut} on, or with another row. Let it look only backwards."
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
